"""The engine's scheduler. A pass is a list of tokens, each at a round of its own.

Prompts, drafts, exits and requests that join are all ways to fill that list. Every token in flight
runs one round in each pass, and tokens start in order. So by the time that a token runs a round,
each earlier one has run that round or has exited, and it reads what it would read without overlap.
"""

from collections import deque
from collections.abc import Callable, Iterable
from threading import get_ident
from typing import Literal, cast

import torch
from torch import Tensor, nn

from fastexit._core.autocast import without_gradients
from fastexit._core.checks import check_choice
from fastexit._core.limits import as_size
from fastexit.engine import arguments
from fastexit.engine.costs import Costs
from fastexit.engine.drafts import MOST_COPIES, Stride
from fastexit.engine.matmul import few_row_matmuls
from fastexit.engine.mixing import check_tokens_are_independent
from fastexit.engine.passes import Passes
from fastexit.engine.request import MOST_DRAFTS, Request, Sequence, Token
from fastexit.engine.reuse import Prefixes, describe_weights
from fastexit.engine.runner import Runner
from fastexit.engine.sampling import NO_TOKEN, Sampling
from fastexit.engine.scales import rows_share_a_scale
from fastexit.looped.rules import CacheRule
from fastexit.looped.stages import Model, in_eval_mode
from fastexit.runtime.arguments import as_count

PROMPT_TOKENS = 512
"""So many tokens of prompts are in flight at most, which bounds the time and memory of a pass."""
_MOST_UNREAD = 4 * PROMPT_TOKENS


class Engine:
    """Decodes requests that join and leave between passes (continuous batching).

    A request's tokens do not depend on what else runs, on when it joined, or on speculation:
    exactly in float64, and otherwise up to the rounding of a matmul.

    Args:
        model: A `LoopedModel`.
        policy: Chooses each token's round. Default: the checkpoint's exit, or the last round.
        cache_rule: What later tokens see of one that has exited. Default: the model's.
        max_sequences: So many requests run at once, and the others wait.
        max_rounds: Default: the model's rounds.
        prefill: With "policy" a prompt's tokens exit as they do in training and recording.
            "full" runs every round on them.
        speculate: True always drafts, and False runs every round in turn. It changes the time and
            not the tokens. Default: drafts where they pay, if the policy `allows_drafts`.
        compile: True runs the model through `torch.compile`. On CUDA, passes are replayed as
            graphs unless this is False or the model has hooks.
        max_reuse_bytes: Finished requests keep so much of the cache for `reuse=`, or that of the
            latest `max_sequences` if it is more. 0 keeps none.
    """

    passes: int
    """How many there have been. In each, every token in flight runs one round."""
    prompt_passes: int
    """How many of them held nothing but prompts."""

    def __init__(
        self,
        model: Model,
        *,
        policy: object = None,
        cache_rule: CacheRule | None = None,
        max_sequences: int = 16,
        max_rounds: int | None = None,
        prefill: Literal["policy", "full"] = "policy",
        speculate: bool | None = None,
        compile: bool | None = None,
        max_reuse_bytes: int = 2**31,
    ) -> None:
        self._model, self._loop = (
            model,
            arguments.decoding_loop(model, policy, cache_rule, max_rounds),
        )
        self._max_sequences = as_size("max_sequences", max_sequences)
        check_choice("prefill", prefill, ("full", "policy"))
        arguments.check_switches(speculate=speculate, compile=compile)
        rule, rounds = self._loop.rule, self._loop.rounds
        self._speculate, self._overlaps = speculate, speculate is not False
        if speculate is None and self._loop.policy and not self._loop.policy.allows_drafts:
            self._speculate = False
        self._runs_alone = False
        self._weights = describe_weights(cast(nn.Module, model), model.device)
        self._inspect_model()
        can_exit = self._loop.policy is not None and rule.exits_change_others
        self._prompts_exit = can_exit and prefill == "policy"
        self._prompts_differ = can_exit and prefill == "full"
        self._least_rounds = rounds if rule.runs_every_round else 1
        self._prompt_rounds = rounds if rule.stores_every_round and not self._prompts_exit else 1

        self._runner = Runner.kept_or_new(model, self._loop, self._max_sequences, compile)
        reuse_bytes = as_count("max_reuse_bytes", max_reuse_bytes, 0)
        self._prefixes = Prefixes(self._runner, reuse_bytes, self._max_sequences)
        self._stepping_thread: int | None = None
        self._has_worked = False
        self._passes = Passes(model, self._loop, self._runner)
        self._costs = Costs(self._runner.meters, model.device, model.vocab_size)
        self._stride = Stride(rounds, rule.runs_every_round)
        self._waiting: deque[Sequence] = deque()
        self._active: list[Sequence] = []
        self._free_batch_indices: list[int] = []
        self._is_stride_stale = True
        self._identity = object()  # For requests, which must not keep the engine alive.
        self.passes = self.prompt_passes = 0

    def _inspect_model(self) -> None:
        """Runs again when the weights have changed, as after adding adapters or quantizing."""
        model = cast(nn.Module, self._model)
        self._modules, self._matmuls = list(model.modules()), few_row_matmuls(model)
        self._inspected_weights = self._weights
        with without_gradients(), in_eval_mode(self._modules):
            if rows_share_a_scale(model, self._model.device):
                self._runs_alone, self._max_sequences = True, 1
                self._speculate = self._overlaps = False
        with self._matmuls:
            check_tokens_are_independent(self._model, "decoding")

    def add(
        self,
        ids: list[int] | Tensor,
        max_new_tokens: int,
        *,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
        eos_token_id: int | Iterable[int] | None = None,
        logits_processor: arguments.Callables = None,
        stopping_criteria: arguments.Callables = None,
        reuse: Request | None = None,
    ) -> Request:
        """Queues a prompt. It joins at the next pass that has room for it.

        Args:
            temperature: 0 is greedy. Above it, a token is sampled from the `top_k` likeliest, cut
                to the fewest whose chances sum to `top_p`.
            seed: Fixes the samples, `Sampled`'s exits and `ctx.rand`. Default: one from torch's
                default generator.
            eos_token_id: The token, or tokens, that end it. Default: the model's. [] never ends.
            logits_processor: As in transformers, `(input_ids, scores) -> scores`, or a list. It is
                called once for each final token, in order, and never on a draft.
            stopping_criteria: The same, `(input_ids, scores) -> bool`, after each final token.
            reuse: A finished request of this engine. The start that this prompt shares with its
                prompt and tokens is not run again, and no token changes.
        """
        new = as_count("max_new_tokens", max_new_tokens, 0)
        prompt = arguments.as_prompt(self._model, ids, new)
        arguments.check_reuse(reuse, self._identity)
        own_seed = arguments.as_seed(seed)
        model_seed = reuse._model_seed if reuse and seed is None else own_seed
        sequence = Sequence(
            request=Request(self._identity, model_seed),
            ids=prompt,
            prompt=len(prompt),
            limit=len(prompt) + new,
            sampling=Sampling.checked(temperature, top_k, top_p),
            seed=own_seed,
            model_seed=model_seed,
            end_tokens=arguments.as_end_tokens(self._model, eos_token_id),
            processors=arguments.as_callables("logits_processor", logits_processor),
            criteria=arguments.as_callables("stopping_criteria", stopping_criteria),
            reused=reuse,
        )
        if new:
            self._waiting.append(sequence)
        sequence.request.done = not new
        return sequence.request

    def step(self) -> list[Request]:
        """Runs one pass, if there is work. Returns the requests that gained tokens or failed."""
        with torch.inference_mode(False), without_gradients():
            return self._step()

    def run(self) -> None:
        """Runs until every request is done. Then it raises the first failure, if there was one."""
        errors: list[Exception] = []
        self._run(lambda changed: errors.extend(one.error for one in changed if one.error))
        if errors:
            raise errors[0]

    def _run(self, watch: Callable[[list[Request]], None]) -> None:
        with torch.inference_mode(False), without_gradients():
            while self._waiting or self._active:
                watch(self._step())

    def _step(self) -> list[Request]:
        if self._stepping_thread == get_ident():
            raise RuntimeError("step and run cannot be called from inside a pass of their engine")
        with self._prefixes.lock:
            self._stepping_thread = get_ident()
            try:
                self._retire()
                self._follow_model()
                with in_eval_mode(self._modules):
                    self._admit()
                    changed = self._run_pass_or_find_culprit() if self._active else []
                self._has_worked |= any(request.tokens for request in changed)
                self._retire()
            finally:
                self._stepping_thread = None
        return changed

    def _run_pass_or_find_culprit(self) -> list[Request]:
        """If the model raises, each sequence goes on alone for a token, and fails only alone."""
        active, changed = self._active, []
        try:
            return self._run_pass()
        except BaseException as error:
            for sequence in active:
                self._restart(sequence)
            if not isinstance(error, Exception):  # An interrupt. The next pass runs them again.
                raise
        for sequence in active:
            self._active, request = [sequence], sequence.request
            try:
                while not (request.done or self._run_pass()):
                    pass
            except Exception as error:
                request.error, request.done = error, True
            finally:
                self._restart(sequence)
                self._active = active
            changed.append(request)
        if not self._has_worked and all(request.error for request in changed):
            raise cast(Exception, changed[0].error)  # The fault is the model's, and no request's.
        return changed

    def _restart(self, sequence: Sequence) -> None:
        self._roll_back(sequence, sequence.complete)
        del sequence.ids[sequence.final :]

    def _follow_model(self) -> None:
        """Between two busy periods, the user may have trained, cast or wrapped the model."""
        if self._waiting and not self._active:
            self._note_weights()
            if self._weights is not self._inspected_weights:
                self._prefixes.clear()
                self._runner.forget_dtypes()
                self._inspect_model()
            with in_eval_mode(self._modules):
                self._runner.follow_model()

    def _admit(self) -> None:
        # Prompts that no pass has room for yet wait outside, where they cost no time.
        unread = sum(map(_unread, self._active)) if self._waiting else 0
        while self._waiting and len(self._active) < self._max_sequences and unread < _MOST_UNREAD:
            sequence = self._waiting[0]
            if not sequence.request.done:
                if self._passes.exit_rule is not None:
                    self._passes.exit_rule.admit(sequence)
                if sequence.reused is not None and self._active:
                    self._note_weights()
                sequence.batch_index = (
                    self._free_batch_indices.pop()
                    if self._free_batch_indices
                    else len(self._active)
                )
                sequence.weights, earlier, sequence.reused = self._weights, sequence.reused, None
                if earlier is not None:
                    self._prefixes.start(sequence, earlier)
                self._active.append(sequence)
                unread, self._is_stride_stale = unread + _unread(sequence), True
            self._waiting.popleft()

    def _note_weights(self) -> None:
        """The description stays the same object while it holds, so others compare it with `is`."""
        now = describe_weights(cast(nn.Module, self._model), self._model.device)
        self._weights = self._weights if now == self._weights else now

    def _retire(self) -> None:
        done = dict.fromkeys(one for one in self._active if one.request.done)
        self._active = [one for one in self._active if one not in done]
        for sequence in done:
            # Keeps only what a new request would compute alike from the same ids.
            length = sequence.complete
            if self._prompts_differ:
                length = min(length, sequence.prompt)
            draws_exits = self._prompts_exit and sequence.policy is not self._loop.policy
            if not (draws_exits or self._runs_alone or sequence.request.error):
                self._prefixes.keep(sequence, length)
            self._roll_back(sequence, 0)
            self._free_batch_indices.append(sequence.batch_index)
            self._is_stride_stale = True
            del sequence.request  # Tokens of the last pass still refer to the sequence.
        self._prefixes.collect()

    def _run_pass(self) -> list[Request]:
        self._start_prompts()
        self._start_new_tokens()
        tokens = [token for sequence in self._active for token in sequence.tokens if token.runs]
        with self._matmuls:
            choosers = self._passes.run(tokens, self._stride.rounds)
        self.passes += 1
        self.prompt_passes += all(token.position < token.sequence.prompt for token in tokens)
        for token in choosers:
            # A choice for the token before may have rolled this one back.
            if token.position < token.sequence.started:
                self._follow(token)
        return [sequence.request for sequence in self._active if self._finalize(sequence)]

    def _start(self, sequence: Sequence, count: int) -> None:
        last_final = sequence.final - 1
        for position in range(sequence.started, sequence.started + count):
            in_prompt = position < sequence.prompt
            is_open = position >= last_final or self._prompts_exit or not in_prompt
            least = self._prompt_rounds if in_prompt else self._least_rounds
            sequence.tokens.append(
                Token(sequence, position, position >= last_final, is_open, least)
            )
        sequence.started += count

    def _start_prompts(self) -> None:
        """The oldest gets half of the room, so that it ends. Then the shortest go first."""
        if not (reading := [one for one in self._active if one.started < one.prompt]):
            return
        in_flight = (x for one in self._active for x in one.tokens if not x.chooses)
        room = max(PROMPT_TOKENS - sum(token.runs for token in in_flight), 0)
        room -= self._read_prompt(reading[0], (room + 1) // 2)
        for sequence in sorted(reading, key=lambda one: one.prompt - one.started):
            room -= self._read_prompt(sequence, room)

    def _read_prompt(self, sequence: Sequence, room: int) -> int:
        """Returns the room that it takes. A prompt's last token, like a new one, takes none."""
        left = sequence.prompt - sequence.started
        self._start(sequence, left if left <= room + 1 else room)
        return max(min(left - 1, room), 0)

    def _start_new_tokens(self) -> None:
        decoding = [one for one in self._active if one.request.tokens]
        may_draft = self._speculate is not False and bool(decoding)
        if may_draft and self._is_stride_stale:
            length = sum(one.final for one in decoding) / len(decoding)
            cache = self._runner.caches.get("round")
            self._costs.update(length * (cache.slot_bytes if cache else 0), decoding[0].sampling)
            self._stride.choose(self._costs, len(decoding), MOST_DRAFTS, bool(self._speculate))
            self._is_stride_stale = False
        ready = []
        for sequence in decoding:
            if not self._overlaps and any(token.runs for token in sequence.tokens):
                continue
            if sequence.room_for_drafts and sequence.can_start(sequence.started):
                self._start(sequence, 1)
                ready.append(sequence)
        if may_draft and ready:
            self._start_copies(ready, decoding)

    def _start_copies(self, ready: list[Sequence], decoding: list[Sequence]) -> None:
        """Each row makes the next one dearer, so each copy needs a better chance than the last."""
        rows = sum(token.runs for one in decoding for token in one.tokens)
        least_chance = self._stride.least_chance_of_a_copy(self._costs, len(decoding), rows)
        for sequence in ready:
            if least_chance >= 1 or sequence.started < len(sequence.ids):
                continue
            sequence.copies.observe(sequence.ids, sequence.prompt, sequence.final)
            most = min(sequence.room_for_drafts, MOST_COPIES)
            for token, chance in sequence.copies.propose(sequence.ids, most, least_chance):
                if chance < least_chance:
                    break
                sequence.ids.append(token)
                if not sequence.can_start(sequence.started):
                    break
                self._start(sequence, 1)
                rows += 1
                least_chance = self._stride.least_chance_of_a_copy(self._costs, len(decoding), rows)

    def _follow(self, token: Token) -> None:
        """Makes the token's choice the next id, and rolls back what followed another."""
        sequence, after = token.sequence, token.position + 1
        if sequence.ids[after : after + 1] != [token.choice]:
            self._roll_back(sequence, after)
            sequence.ids[after:] = [] if token.choice == NO_TOKEN else [token.choice]

    def _roll_back(self, sequence: Sequence, length: int) -> None:
        if length < sequence.started:
            sequence.tokens = [token for token in sequence.tokens if token.position < length]
            sequence.started = length
            self._runner.truncate(sequence.batch_index, length)

    def _finalize(self, sequence: Sequence) -> bool:
        """A choice is final once its token has exited, and is itself final."""
        request, has_changed = sequence.request, False
        for token in list(sequence.tokens):
            if token.position != sequence.final - 1:
                continue
            if token.is_open or request.done or token.position >= sequence.started:
                break
            has_changed = True
            try:
                self._append(sequence, token)
            except Exception as error:
                request.error, request.done = error, True
        sequence.drop_finished_tokens()
        return has_changed

    def _append(self, sequence: Sequence, token: Token) -> None:
        request = sequence.request
        scores = None if token.logits is None else sequence.process(token)
        if token.choice == NO_TOKEN:
            raise RuntimeError(
                f"cannot choose the token at position {token.position + 1}: the model's logits "
                f"hold nan or inf{', or the processors allow none' if sequence.processors else ''}"
            )
        self._follow(token)
        request.index.append(token.index)
        request.logprobs.append(token.logprob)
        request.tokens.append(token.choice)
        if token.position >= sequence.prompt:
            self._stride.observe(token.drafts, token.choice, token.round)
            self._is_stride_stale = True
        is_stopped = scores is not None and sequence.meets_criteria(scores)
        if is_stopped or token.choice in sequence.end_tokens or sequence.final == sequence.limit:
            request.done = True


def _unread(sequence: Sequence) -> int:
    """A long prompt counts little, since shorter ones may overtake it."""
    return max(min(sequence.prompt - sequence.started - 1, 32), 0)
