"""Argument checks for the engine, its requests and `generate`."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, cast

import torch
from torch import Tensor

from fastexit._core.checks import INTEGER_DTYPES, as_int, check_dtype
from fastexit._core.limits import as_size
from fastexit.engine.request import Request
from fastexit.looped.loop import Loop, resolve_loop
from fastexit.looped.rules import RULES, CacheRule
from fastexit.looped.stages import Model
from fastexit.policies.base import Policy

Callables = Callable[..., object] | Iterable[Callable[..., object]] | None

_PROCESSORS = {
    "bad_words_ids": "NoBadWordsLogitsProcessor",
    "min_length": "MinLengthLogitsProcessor",
    "min_new_tokens": "MinNewTokensLengthLogitsProcessor",
    "min_p": "MinPLogitsWarper",
    "no_repeat_ngram_size": "NoRepeatNGramLogitsProcessor",
    "prefix_allowed_tokens_fn": "PrefixConstrainedLogitsProcessor",
    "repetition_penalty": "RepetitionPenaltyLogitsProcessor",
    "sequence_bias": "SequenceBiasLogitsProcessor",
    "suppress_tokens": "SuppressTokensLogitsProcessor",
    "typical_p": "TypicalLogitsWarper",
}
_CRITERIA = {"max_time": "MaxTimeCriteria", "stop_strings": "StopStringCriteria"}
# What to do in place of each keyword of transformers' generate, or of vLLM's.
_ALTERNATIVES = {
    **{key: f"Pass logits_processor=transformers.{x}(...)" for key, x in _PROCESSORS.items()},
    **{key: f"Pass stopping_criteria=transformers.{x}(...)" for key, x in _CRITERIA.items()},
    **dict.fromkeys(
        ("num_beams", "early_stopping", "length_penalty"), "Leave it out: there is no beam search"
    ),
    **dict.fromkeys(
        ("assistant_model", "prompt_lookup_num_tokens"), "Leave it out: the model drafts for itself"
    ),
    **dict.fromkeys(
        ("output_logits", "output_scores"), "For log-probabilities, use an Engine's logprobs"
    ),
    "do_sample": "To sample, pass a temperature above 0, such as temperature=1.0. 0 is greedy",
    "generation_config": "Pass its settings as keywords, such as temperature= and top_p=",
    "max_length": "Pass max_new_tokens, which does not count the prompt",
    "max_tokens": "Pass max_new_tokens",
    "num_return_sequences": "Repeat each prompt with input_ids.repeat_interleave(n, 0)",
    "pad_token_id": "Leave it out: a finished row is padded with an end token, at index -1",
    "past_key_values": "To continue from a cached prefix, use Engine.add(reuse=)",
    "return_dict_in_generate": "Leave it out, and read the result's .tokens",
    "seed": "Pass generator=torch.Generator().manual_seed(seed)",
    "token_type_ids": "Give the tokenizer return_token_type_ids=False",
    "use_cache": "Leave it out: the KV cache is always used",
}


def refuse_keywords(unknown: Mapping[str, object]) -> None:
    """Raises for the keywords that `generate` does not take, with what to pass instead."""
    problems = [
        f"generate() got an unexpected keyword argument {name!r}"
        + (f". {_ALTERNATIVES[name]}" if name in _ALTERNATIVES else "")
        for name in unknown
    ]
    if problems:
        raise TypeError("\n".join(problems))


def decoding_loop(
    model: Model, policy: object, cache_rule: CacheRule | None, max_rounds: int | None
) -> Loop:
    """The loop that decoding runs. It leaves out rounds after the policy's deepest exit."""
    if not hasattr(model, "run_round"):
        raise TypeError(f"model must be a fastexit.LoopedModel, got a {type(model).__name__}")
    loop = resolve_loop(model, policy, cache_rule, max_rounds)
    if (chosen := loop.policy or model.default_policy) is None:
        return loop
    # With max_rounds, a default policy that is deeper is cut to it and not refused.
    if max_rounds is None:
        loop = resolve_loop(model, chosen, cache_rule, None)
        chosen = cast(Policy, loop.policy)
    fewest, most = (1, loop.rounds) if chosen.has_own_decide else chosen.depths
    for rule in sorted(chosen.calibrated_under & RULES.keys() - {loop.rule.name}):
        # At a fixed depth, all the rules that store every round give the same result.
        if fewest < most or RULES[rule].stores_every_round != loop.rule.stores_every_round:
            raise ValueError(
                f"{chosen!r} was calibrated under the cache rule {rule!r}, and its limit does not "
                f"hold under {loop.rule.name!r}. Calibrate it under {loop.rule.name!r}, or decode "
                f"with cache_rule={rule!r}. To run it with no limit, pass policy.for_rule(None)"
            )
    rounds = int(min(most, loop.rounds))
    return Loop(None if fewest >= rounds else chosen, loop.rule, rounds)


def check_switches(**switches: object) -> None:
    for name, value in switches.items():
        if not isinstance(value, bool | None):
            raise TypeError(f"{name} must be True, False or None, got {value!r:.80}")


def _as_tokens(name: str, model: Model, given: Iterable[object]) -> list[int]:
    tokens, size = [as_int(f"each of {name}", token) for token in given], model.vocab_size
    for position, token in enumerate(tokens):
        if not 0 <= token < size:
            raise ValueError(f"{name} must be in [0, {size}), got {token} at [{position}]")
    return tokens


def as_prompt(model: Model, ids: object, new: int) -> list[int]:
    if isinstance(ids, Tensor):
        check_dtype("ids", ids, INTEGER_DTYPES)
        if ids.dim() != 1:
            raise ValueError(f"ids must be one prompt, of shape [tokens], got {list(ids.shape)}")
    elif not isinstance(ids, list | tuple):
        raise TypeError(f"ids must be a list or a tensor of token ids, got {type(ids).__name__}")
    if not len(ids):
        raise ValueError("ids must hold at least one token, got none")
    if model.max_positions is not None and len(ids) + new > model.max_positions:
        raise ValueError(
            f"a sequence may have {model.max_positions} tokens, the model's max_positions, "
            f"got a prompt of {len(ids)} and max_new_tokens={new}"
        )
    return _as_tokens("ids", model, ids.tolist() if isinstance(ids, Tensor) else ids)


def as_end_tokens(model: Model, given: Any) -> list[int]:
    if given is None:  # Unchecked, since a checkpoint may name a token outside its vocabulary.
        own = model.eos_token_id
        return list(own) if isinstance(own, Iterable) else [] if own is None else [own]
    given = given.tolist() if isinstance(given, Tensor) else given
    return _as_tokens("eos_token_id", model, given if isinstance(given, Iterable) else [given])


def as_seeds(generator: torch.Generator | None, count: int) -> list[int]:
    if not isinstance(generator, torch.Generator | None):
        raise TypeError(
            f"generator must be a torch.Generator or None, got {type(generator).__name__}"
        )
    device = "cpu" if generator is None else generator.device
    return torch.randint(2**62, (count,), generator=generator, device=device).tolist()


def as_seed(seed: int | None) -> int:
    return as_seeds(None, 1)[0] if seed is None else as_size("seed", seed, 2**64 - 1, 0) % 2**63


def as_callables(name: str, given: object) -> list[Callable[..., Any]]:
    """One callable or several. transformers' callable lists are unpacked like any list."""
    listed: list[Any] = (
        [] if given is None else list(given) if isinstance(given, Iterable) else [given]
    )
    for one in listed:
        if not callable(one):
            raise TypeError(f"{name} must be callable, or a list of such, got {type(one).__name__}")
    return listed


def check_reuse(reuse: Request | None, owner: object) -> None:
    if reuse is None:
        return
    if not isinstance(reuse, Request):
        raise TypeError(f"reuse must be a request that add returned, got {type(reuse).__name__}")
    if reuse._owner is not owner:
        raise ValueError("reuse must be a request of this engine, got one of another")
    if not reuse.done:
        raise ValueError("reuse must be a request that is done: run or cancel it first")
