"""One pass: every token in flight runs a round, and some are read out."""

import torch
from torch import Tensor

from fastexit.engine.exits import Decision, ExitRule
from fastexit.engine.request import Token
from fastexit.engine.rows import regroup, take
from fastexit.engine.runner import Runner
from fastexit.engine.sampling import choose_each, log_probabilities
from fastexit.looped.cache import as_indices
from fastexit.looped.loop import Loop
from fastexit.looped.stages import Model, State, like_state, tensors_of


class Passes:
    """Holds the state of the tokens in flight."""

    def __init__(self, model: Model, loop: Loop, runner: Runner) -> None:
        self._rounds, self._runner, self._device = loop.rounds, runner, model.device
        self.exit_rule = None if loop.policy is None else ExitRule(model, loop)
        self._state: State = ()

    def run(self, tokens: list[Token], stride: int) -> list[Token]:
        """Returns the tokens with a new choice: at their exit, or as a draft every `stride` rounds.

        `tokens` are sorted by sequence, and then by position.
        """
        before = self._gather(tokens)
        self._state = self._runner.run("round", tokens, before)
        rows = [row for row, token in enumerate(tokens) if token.is_open]
        decision, hidden, logits = self._decide(tokens, rows, tensors_of(before)[0])

        chosen = []  # Indices into `rows`.
        for k, (row, stops, index) in enumerate(zip(rows, *decision[:2], strict=True)):
            token = tokens[row]
            token.is_open, token.index = not stops, index
            drafts = token.position >= token.sequence.prompt and (token.round + 1) % stride == 0
            if token.chooses and (stops or drafts):
                chosen.append(k)
        choosers = [tokens[rows[k]] for k in chosen]
        if hidden is None:
            hidden = self._run_coda(tokens, [rows[k] for k in chosen])
        elif chosen and logits is None:
            (hidden,) = take([hidden], chosen)
        if chosen:
            assert hidden is not None
            own = self._runner.logits(hidden) if logits is None else take([logits], chosen)[0]
            self._choose(choosers, own)
        for row, token in enumerate(tokens):
            token.row, token.round = row, token.round + 1
            token.runs = token.is_open or token.round < token.least_rounds
        return choosers

    def _gather(self, tokens: list[Token]) -> State:
        """The state of the last pass's tokens that go on, with that of new ones among them."""
        fresh, like = [], self._state
        if new := [token for token in tokens if not token.round]:
            ids = as_indices([token.sequence.ids[token.position] for token in new], self._device)
            like = self._runner.run("prelude", new, ids)
            fresh.append(tensors_of(like))
        rows = [token.row for token in tokens]
        return like_state(like, regroup(tensors_of(self._state), [*fresh], rows))

    def _rows_of_state(self, rows: list[int]) -> State:
        return like_state(self._state, take(tensors_of(self._state), rows))

    def _decide(
        self, tokens: list[Token], rows: list[int], previous: Tensor
    ) -> tuple[Decision, Tensor | None, Tensor | None]:
        """Also returns the coda's result and the logits for `rows`, if the decision took them."""
        rule, own = self.exit_rule, [tokens[row] for row in rows]
        if rule is None or not rows:
            rounds = [token.round for token in own]
            return Decision([now == self._rounds - 1 for now in rounds], rounds), None, None
        hidden = logits = None
        if rule.needs_logits or rule.in_hindsight:
            hidden = self._run_coda(tokens, rows)
        if hidden is not None and rule.needs_logits:
            logits = self._runner.logits(hidden)
        decision = rule(own, self._rows_of_state(rows), take([previous], rows)[0], hidden, logits)
        return (
            (decision, decision.hidden, None) if rule.in_hindsight else (decision, hidden, logits)
        )

    def _run_coda(self, tokens: list[Token], wanted: list[int]) -> Tensor | None:
        """Of the `wanted` rows. Others take part only if a later token may read their keys."""
        rows = wanted
        if (cache := self._runner.caches.get("coda")) is not None:
            last = self._rounds - 1
            stored = range(last, last + 1) if self._runner.has_one_coda else range(cache.lines)
            rows = sorted({row for row, x in enumerate(tokens) if x.round in stored}.union(wanted))
        if not rows:
            return None
        own = [tokens[row] for row in rows]
        hidden: Tensor = self._runner.run("coda", own, self._rows_of_state(rows))
        index_of = {row: k for k, row in enumerate(rows)}
        return take([hidden], [index_of[row] for row in wanted])[0] if wanted else None

    def _choose(self, tokens: list[Token], logits: Tensor) -> None:
        keys = [token.noise_key() for token in tokens]
        choices = choose_each(logits, [token.sequence.sampling for token in tokens], keys)
        exits = [row for row, token in enumerate(tokens) if not token.is_open]
        found = choices
        if exits:  # Joined, for one host sync. Float32 holds every token of a vocabulary exactly.
            logs = log_probabilities(*take([logits, choices], exits))
            found = torch.cat([choices.to(logs.dtype), logs])
        listed = found.tolist()
        for token, choice in zip(tokens, listed, strict=False):
            token.choice = int(choice)
            if token.is_open:
                token.drafts.append((token.round + 1, token.choice))
        for row, logprob in zip(exits, listed[len(tokens) :], strict=True):
            token = tokens[row]
            token.logprob = logprob
            if token.sequence.processors or token.sequence.criteria:
                token.logits = logits[row].clone()
