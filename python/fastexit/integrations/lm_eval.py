"""A looped model for lm-evaluation-harness. It needs the `lm-eval` extra."""

from collections.abc import Callable, Sequence
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import (
    handle_stop_sequences,
    has_bos_prefix,
    normalize_gen_kwargs,
    postprocess_generated_text,
)
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from torch import Tensor
from tqdm.auto import tqdm

from fastexit._core.limits import as_size
from fastexit.engine import Engine, Request
from fastexit.engine.arguments import decoding_loop
from fastexit.models.base import LoopedModel
from fastexit.models.choices import score_continuations

_DEFAULT_LENGTH, _DEFAULT_NEW_TOKENS = 2048, 256  # Those of the harness's own HFLM.
# Settings that change nothing. The last two are how transformers and vLLM turn top-k off.
_NEUTRAL = ("num_beams", 1), ("repetition_penalty", 1), ("top_k", 0), ("top_k", -1)
_SAMPLING = ("temperature", "top_k", "top_p")


class LoopedLM(TemplateLM):  # type: ignore[misc]
    """Pass it as `model=` to `lm_eval.simple_evaluate`.

    Each token is scored at the round where `generate` would exit, under the model's cache rule.
    Generation takes a task's `temperature`, `top_k` and `top_p`, and refuses other settings.

    Args:
        model: Or a peft model that wraps one. It is put in eval mode.
        tokenizer: A transformers tokenizer.
        policy: Chooses each token's round. Default: the checkpoint's exit, or the last round.
        max_rounds: The depth. Default: the model's rounds.
        max_length: Longer texts lose their start. Default: the model's `max_positions`.
        max_sequences: How many texts are generated at once.
    """

    def __init__(
        self,
        model: LoopedModel,
        tokenizer: Any,
        policy: object = None,
        max_rounds: int | None = None,
        *,
        max_length: int | None = None,
        max_sequences: int = 16,
    ) -> None:
        super().__init__()
        self._engine = Engine(
            model, policy=policy, max_rounds=max_rounds, max_sequences=max_sequences
        )
        self._loop = decoding_loop(model, policy, None, max_rounds)
        self.model, self.tokenizer, self._device = model.eval(), tokenizer, model.device
        self._max_sequences, limit = max_sequences, model.max_positions
        if max_length is None:
            max_length = limit or _DEFAULT_LENGTH
        self.max_length = as_size("max_length", max_length, limit or 2**62)

    @property
    def eot_token_id(self) -> int | None:
        token: int | None = self.tokenizer.eos_token_id
        return token

    @property
    def prefix_token_id(self) -> int:
        for token in (self.tokenizer.bos_token_id, self.eot_token_id):
            if token is not None:
                return int(token)
        raise ValueError("the tokenizer needs a bos_token or an eos_token, to start a text with")

    @property
    def tokenizer_name(self) -> str:
        return str(self.tokenizer.name_or_path).replace("/", "__")

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **kwargs: Any
    ) -> list[int]:
        if add_special_tokens is None:  # A chat template may have begun the text already.
            add_special_tokens = not has_bos_prefix(string, self.tokenizer.bos_token)
        return list(self.tokenizer.encode(string, add_special_tokens=add_special_tokens))

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        text: str = self.tokenizer.apply_chat_template(
            chat_history,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
        )
        return text

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[Any, list[int], list[int]]], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        pairs = []
        for texts, context, continuation in requests:
            if not context or not 0 < len(continuation) <= self.max_length:
                raise ValueError(
                    f"a request needs a context, and a continuation of 1 to {self.max_length} "
                    f"tokens, got {len(context)} and {len(continuation)} from {texts!r:.200}"
                )
            pairs.append((context[-(self.max_length + 1 - len(continuation)) :], continuation))
        return score_continuations(self.model, self._loop, pairs, not disable_tqdm)

    def loglikelihood_rolling(
        self, requests: Sequence[Instance], disable_tqdm: bool = False
    ) -> list[float]:
        windows: list[Any] = [
            (number, *make_disjoint_window(window))
            for number, request in enumerate(requests)
            for window in get_rolling_token_windows(
                self.tok_encode(request.args[0]), self.prefix_token_id, self.max_length, 1
            )
        ]
        totals = [0.0] * len(requests)
        scores = self._loglikelihood_tokens(windows, disable_tqdm)
        for (number, _, _), (score, _) in zip(windows, scores, strict=True):
            totals[number] += score
        return totals

    def generate_until(self, requests: Sequence[Instance], disable_tqdm: bool = False) -> list[str]:
        texts, running = [""] * len(requests), dict[Request, tuple[int, list[str]]]()
        waiting = list(enumerate(requests))[::-1]
        try:
            with tqdm(None, "generating", len(requests), disable=disable_tqdm or None) as bar:
                while waiting or running:
                    # A finished request holds its cache while we refer to it, so add few at once.
                    while waiting and len(running) < self._max_sequences:
                        number, instance = waiting.pop()
                        request, until = self._add(*instance.args)
                        running[request] = number, until
                    self._engine.step()
                    for request in [one for one in running if one.done]:
                        number, until = running.pop(request)
                        if request.error is not None:
                            raise request.error
                        text = self.tokenizer.decode(request.tokens, skip_special_tokens=True)
                        texts[number] = postprocess_generated_text(text, until, None)
                        self.cache_hook.add_partial(
                            "generate_until", requests[number].args, texts[number]
                        )
                        bar.update()
        finally:
            for request in running:
                request.cancel()
        return texts

    def _add(self, context: str, settings: dict[str, Any]) -> tuple[Request, list[str]]:
        options = dict(normalize_gen_kwargs(settings, _DEFAULT_NEW_TOKENS))
        until = handle_stop_sequences(options.pop("until"), self.tokenizer.eos_token)
        new = options.pop("max_gen_toks")
        options.pop("do_sample")  # The harness has set the temperature to match.
        options = {k: x for k, x in options.items() if x is not None and (k, x) not in _NEUTRAL}
        if unknown := sorted(options.keys() - _SAMPLING):
            raise ValueError(f"LoopedLM does not support the generation setting {unknown[0]!r}")
        if new >= self.max_length:
            raise ValueError(f"max_gen_toks must be below max_length, {self.max_length}, got {new}")
        if not options.get("temperature"):  # top_k and top_p do not change greedy decoding.
            options = {}
        ids = (self.tok_encode(context) or [self.prefix_token_id])[new - self.max_length :]
        criterion = self._stops_at([text for text in until if text], len(ids))
        return self._engine.add(ids, new, stopping_criteria=criterion, **options), until

    def _stops_at(self, until: list[str], prompt: int) -> Callable[[Tensor, Tensor], bool]:
        # Enough tokens to hold a stop string: each has a byte, but the first may lose its space.
        latest = max((len(text.encode()) for text in until), default=0) + 2

        def has_stopped(ids: Tensor, _: Tensor) -> bool:
            text = self.tokenizer.decode(ids[0, prompt:][-latest:].tolist())
            return any(stop in text for stop in until)

        return has_stopped
