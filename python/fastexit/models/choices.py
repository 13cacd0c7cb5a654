"""Multiple-choice questions. A prompt runs once for all its choices, and for all rounds."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from operator import index as as_index
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from fastexit._core.autocast import without_autocast, without_gradients
from fastexit._core.results import pytree
from fastexit._core.signals import Signals, present
from fastexit.engine.arguments import as_seeds
from fastexit.engine.scales import rows_share_a_scale
from fastexit.evaluation.recording import Recording
from fastexit.looped.loop import Loop
from fastexit.looped.observer import READOUT_SIGNALS, STATE_SIGNALS, Observer
from fastexit.looped.prefix_tree import PrefixTree, shared_length
from fastexit.looped.rules import RULES
from fastexit.looped.stages import Model, State, in_eval_mode, like_state, tensors_of
from fastexit.looped.unroll import Unroll
from fastexit.models.head import read_out
from fastexit.models.trajectory import Unrolling
from fastexit.ops.sharding import is_dtensor

BATCH_TOKENS = 2048
"""The most tokens that a batch holds beyond those of its first question."""
_NAN_ADVICE = "In float16, try bfloat16 or float32"

Prompts = Sequence[Sequence[int]]
Choices = Sequence[Sequence[Sequence[int]]]
Question = tuple[list[int], list[list[int]]]


@pytree
@dataclass(frozen=True, eq=False)
class Chosen:
    """The result of `choose`."""

    answer: Tensor
    """[questions]: the likeliest choice at the exit round."""
    index: Tensor
    """[questions]: the round at which each one exited."""


def _as_list(name: str, values: Any) -> list[Any]:
    values = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(values, Sequence) or isinstance(values, str | bytes):
        raise TypeError(f"{name} must be a list, got {values!r:.60}")
    return list(values)


def _as_int_below(name: str, value: Any, limit: int) -> int:
    try:
        number = as_index(value)
    except TypeError:
        raise TypeError(f"{name} must be an int, got {value!r:.60}") from None
    if isinstance(value, bool) or not 0 <= number < limit:
        raise ValueError(f"{name} must be from 0 to {limit - 1}, got {value}")
    return number


def _as_ids(name: str, ids: Any, vocabulary: int) -> list[int]:
    if not (ids := _as_list(f"{name}, as token ids,", ids)):
        raise ValueError(f"{name} is empty, and must have at least one token")
    each = f"each token of {name}"
    return [_as_int_below(each, token, vocabulary) for token in ids]


def _one_for_each(name: str, values: Any, count: int) -> list[Any]:
    if len(values := _as_list(name, values)) != count:
        raise ValueError(
            f"{name} must have an entry for each of {count} prompts, got {len(values)}"
        )
    return list(values)


def _as_questions(model: Model, prompts: Prompts, choices: Choices) -> list[Question]:
    if not (prompts := _as_list("prompts", prompts)):
        raise ValueError("prompts must have at least one question, got none")
    questions, vocabulary = [], model.vocab_size
    for number, own in enumerate(_one_for_each("choices", choices, len(prompts))):
        name = f"question {number}"
        prompt = _as_ids(f"the prompt of {name}", prompts[number], vocabulary)
        own = _as_list(f"the choices of {name}", own)
        if len(own) < 2:
            raise ValueError(f"{name} must have at least two choices, got {len(own)}")
        own = [_as_ids(f"choice {k} of {name}", ids, vocabulary) for k, ids in enumerate(own)]
        length = len(prompt) + max(map(len, own)) - 1
        if model.max_positions is not None and length > model.max_positions:
            raise ValueError(
                f"{name} needs {length} positions for its prompt and longest choice, and the "
                f"model's max_positions is {model.max_positions}"
            )
        questions.append((prompt, own))
    return questions


def _in_batches(
    questions: Sequence[Question], max_tokens: int, label: str, progress: bool
) -> Iterator[list[int]]:
    """Batches of question indices, sorted by prompt so that shared few-shot examples run once."""
    from tqdm.auto import tqdm

    order = sorted(range(len(questions)), key=questions.__getitem__)
    batch: list[int] = []
    tokens = 0
    with tqdm(None, label, len(order), leave=False, disable=None if progress else True) as bar:
        for number in order:
            prompt, choices = questions[number]
            if batch:
                tokens += len(prompt) - shared_length(prompt, questions[batch[-1]][0])
                tokens += sum(map(len, choices))
            if tokens > max_tokens:
                yield batch
                bar.update(len(batch))
                batch, tokens = [], 0
            batch.append(number)
        if batch:
            yield batch


@contextmanager
def _scoring(model: Any) -> Iterator[None]:
    """Turns off gradients and dropout, and refuses sharded weights."""
    if any(map(is_dtensor, model.parameters())):
        raise TypeError(
            "questions cannot be scored with sharded weights: save the model, and load it whole"
        )
    with in_eval_mode(model.modules()), without_gradients():
        yield


@contextmanager
def _seeded(generator: torch.Generator | None, device: torch.device) -> Iterator[None]:
    """Seeds the device's default generator, which `ctx.rand` uses, and restores it afterwards."""
    if generator is None:
        yield
        return
    state = torch.Generator(device).manual_seed(as_seeds(generator, 1)[0]).get_state()
    is_cpu = device.type == "cpu"
    with torch.random.fork_rng([] if is_cpu else [device], device_type=device.type):
        if is_cpu:
            torch.set_rng_state(state)
        else:
            torch.get_device_module(device).set_rng_state(state, device)
        yield


class _Batch:
    """Questions as a prefix tree. A choice's last token is only a target, so it is left out."""

    def __init__(self, every: Sequence[Question], numbers: list[int], device: torch.device) -> None:
        self.numbers, questions = numbers, [every[number] for number in numbers]
        sequences = [prompt + one[:-1] for prompt, choices in questions for one in choices]
        self.tree = PrefixTree(sequences, device)
        self.shape = len(questions), max(len(choices) for _, choices in questions)
        paths, scored, self._paths, prompt_ends = iter(self.tree.paths), [], [], []
        for row, (prompt, choices) in enumerate(questions):
            own = [next(paths) for _ in choices]
            self._paths.append(torch.tensor([*set().union(*own)], device=device))
            prompt_ends.append(own[0][len(prompt) - 1])
            for column, (choice, path) in enumerate(zip(choices, own, strict=True)):
                pairs = zip(path[len(prompt) - 1 :], choice, strict=True)
                scored += [(predictor, target, row, column) for predictor, target in pairs]
        self.prompt_ends = torch.tensor(prompt_ends, device=device)
        # For each token of each choice: its predictor's index, its id, its question and choice.
        self.predictors, self.targets, self.rows, self.columns = torch.tensor(
            scored, device=device
        ).T

    def tokens_of(self, wanted: Tensor) -> Tensor:
        """The sorted indices of the tokens that belong to the `wanted` questions."""
        paths = [self._paths[row] for row in wanted.nonzero()[:, 0].tolist()]
        tokens: Tensor = torch.cat(paths).unique()
        return tokens


def _take(state: State, rows: Tensor) -> State:
    return like_state(state, [x[rows] for x in tensors_of(state)])


class _BatchRun:
    """The rounds of one batch. A question's tokens exit together, so no other is affected."""

    def __init__(self, model: Model, loop: Loop, batch: _Batch) -> None:
        self._model, self._batch, self._round = model, batch, -1
        self._shares_first = not loop.rule.stores_every_round
        self._unroll = Unroll(model, batch.tree, loop.rule if self._shares_first else RULES["skip"])
        self._state: State = self._unroll.run("prelude", batch.tree.ids)
        self._tokens = torch.arange(len(batch.tree.ids), device=model.device)
        self.at_prompt_ends = _take(self._state, batch.prompt_ends)

    def _select(self, wanted: Tensor) -> tuple[Tensor, State, Tensor | None]:
        """The tokens of these questions, their state, and `running` for the unroll."""
        tokens, state = self._batch.tokens_of(wanted), self._state
        if len(tokens) < len(self._tokens):
            state = _take(state, torch.searchsorted(self._tokens, tokens))
        return tokens, state, tokens if len(tokens) < len(self._batch.tree.ids) else None

    def advance(self, wanted: Tensor) -> None:
        """Runs one more round of these questions, and drops the others."""
        self._round += 1
        self._tokens, state, running = self._select(wanted)
        self._state = self._unroll.run("round", state, self._round, running)
        rows = torch.searchsorted(self._tokens, self._batch.prompt_ends.where(wanted, 0))
        self.at_prompt_ends = _take(self._state, rows)

    @property
    def must_read_out(self) -> bool:
        """Whether this round's coda must run, because later ones read its keys and values."""
        return self._shares_first and self._round == 0

    def scores(self, wanted: Tensor) -> Tensor:
        """[questions, choices]: summed log-probabilities, or -inf if absent or not `wanted`."""
        batch, (tokens, state, running) = self._batch, self._select(wanted)
        hidden = self._unroll.run("coda", state, self._round, running)
        kept = wanted[batch.rows]
        hidden = hidden[torch.searchsorted(tokens, batch.predictors[kept])]
        losses = read_out(self._model.lm_head, hidden[:, None], batch.targets[kept]).loss
        assert losses is not None
        cells = batch.rows[kept], batch.columns[kept]
        scores = losses.new_full(batch.shape, -torch.inf).index_put_(cells, losses.new_zeros(()))
        scores.index_put_(cells, -losses[:, 0], accumulate=True)
        if failed := scores.isnan().any(1).nonzero()[:, 0].tolist():
            raise ValueError(
                f"the model's logits are NaN at round {self._round + 1} of question "
                f"{batch.numbers[failed[0]]}. {_NAN_ADVICE}"
            )
        return scores


def _for_each_batch(
    model: Any,
    questions: Sequence[Question],
    job: Callable[[_Batch], dict[str, Tensor]],
    label: str,
    progress: bool,
    generator: torch.Generator | None = None,
) -> dict[str, Tensor]:
    """Runs `job` on each batch, and returns one row for each question, in the given order."""
    parts, order = [], []
    with _scoring(model):
        # With one activation scale for all rows, other questions would change a score.
        max_tokens = 0 if rows_share_a_scale(model, model.device) else BATCH_TOKENS
        for numbers in _in_batches(questions, max_tokens, label, progress):
            with _seeded(generator, model.device):
                parts.append(job(_Batch(questions, numbers, model.device)))
            order += numbers
    rows = torch.tensor(order, device=model.device).argsort()
    with without_autocast(rows):
        return {name: torch.cat([part[name] for part in parts])[rows] for name in parts[0]}


def _record_batch(model: Model, loop: Loop, answers: Tensor, batch: _Batch) -> dict[str, Tensor]:
    observe, run = (
        Observer(model, None, READOUT_SIGNALS | STATE_SIGNALS),
        _BatchRun(model, loop, batch),
    )
    every_question, rounds = torch.ones_like(batch.prompt_ends).bool(), []
    scores: Tensor | None = None
    for round_index in range(loop.rounds):
        previous, earlier = tensors_of(run.at_prompt_ends)[0], scores
        run.advance(every_question)
        scores = run.scores(every_question)
        signals = observe(run.at_prompt_ends, previous, scores, earlier, round_index == 0)
        loss = cross_entropy(scores, answers[batch.numbers], reduction="none")
        rounds.append(present(signals) | {"loss": loss})
    with without_autocast(answers):
        return {name: torch.stack([x[name] for x in rounds], 1) for name in rounds[0]}


def record_choices(
    model: Model,
    loop: Loop,
    prompts: Prompts,
    choices: Choices,
    answers: Sequence[int],
    progress: bool,
    generator: torch.Generator | None,
) -> Recording:
    questions = _as_questions(model, prompts, choices)
    counts = [len(own) for _, own in questions]
    answers = [
        _as_int_below(f"the answer of question {number}", answer, counts[number])
        for number, answer in enumerate(_one_for_each("answers", answers, len(questions)))
    ]
    right, sizes = torch.tensor([answers, counts], device=model.device)
    job = partial(_record_batch, model, loop, right)
    found = _for_each_batch(model, questions, job, "recording questions", progress, generator)
    loss, correct = found.pop("loss"), found["answer"] == right[:, None]
    return Recording(Signals(**found), correct, loss=loss, choices=sizes)


def _choose_batch(model: Model, loop: Loop, batch: _Batch) -> dict[str, Tensor]:
    policy, run, observe = loop.policy, _BatchRun(model, loop, batch), Observer(model, loop.policy)
    answer, index = torch.zeros_like(batch.prompt_ends), torch.zeros_like(batch.prompt_ends)
    memory = None if policy is None else policy.start(len(index), index.device)
    waiting, scores = torch.ones_like(index).bool(), None
    for round_index in range(loop.rounds):
        previous, earlier = tensors_of(run.at_prompt_ends)[0], scores
        run.advance(waiting)
        # A coda may be most of a round's work, so it runs only for the questions that need it.
        scores = run.scores(waiting) if observe.needs_logits or run.must_read_out else None
        exits = waiting & (round_index == loop.rounds - 1)
        if policy is not None:
            seen = scores if observe.needs_logits else None
            signals = observe(run.at_prompt_ends, previous, seen, earlier, round_index == 0)
            memory, stop = policy.step(memory, signals, round_index)
            exits |= waiting & stop
        if exits.any():
            best = (run.scores(exits) if scores is None else scores).argmax(1)
            answer, index = best.where(exits, answer), index.masked_fill(exits, round_index)
            if not (waiting := waiting & ~exits).any():
                break
    return {"answer": answer, "index": index}


def choose(
    model: Model,
    loop: Loop,
    prompts: Prompts,
    choices: Choices,
    progress: bool,
    generator: torch.Generator | None,
) -> Chosen:
    if loop.policy is not None and not loop.policy.is_live:
        raise TypeError(
            f"{loop.policy!r} chooses in hindsight and cannot run live: give its decide the "
            "signals of record_choices"
        )
    questions, job = _as_questions(model, prompts, choices), partial(_choose_batch, model, loop)
    found = _for_each_batch(model, questions, job, "answering questions", progress, generator)
    return Chosen(**found)


def _continue_batch(model: Model, loop: Loop, batch: _Batch) -> dict[str, Tensor]:
    unrolling = Unrolling(model, loop, batch.tree, None, False)
    run, _ = unrolling.run(batch.tree.ids, only_loss=True)
    hidden = run.states[batch.predictors, run.index[batch.predictors]]
    read = read_out(model.lm_head, hidden[:, None], batch.targets)
    assert read.loss is not None and read.signals.answer is not None
    found = {"scores": -read.loss[:, 0], "misses": read.signals.answer[:, 0] != batch.targets}
    sums, cells = read.loss.new_zeros(batch.shape), (batch.rows, batch.columns)
    with without_autocast(sums):
        return {k: sums.index_put(cells, x.to(sums), accumulate=True) for k, x in found.items()}


def score_continuations(
    model: Model, loop: Loop, pairs: Sequence[tuple[list[int], list[int]]], progress: bool
) -> list[tuple[float, bool]]:
    """Each continuation's log-probability after its context, and whether it is the greedy text.

    Here each token exits on its own, as in decoding.
    """
    if not pairs:
        return []
    for number, (context, continuation) in enumerate(pairs):
        _as_ids(f"request {number}", context + continuation, model.vocab_size)
    questions = [(context, [continuation]) for context, continuation in pairs]
    job = partial(_continue_batch, model, loop)
    found = _for_each_batch(model, questions, job, "scoring", progress)
    scores, is_greedy = found["scores"][:, 0], found["misses"][:, 0] == 0
    if failed := scores.isnan().nonzero()[:, 0].tolist():
        raise ValueError(f"the model's logits are NaN in request {failed[0]}. {_NAN_ADVICE}")
    return list(zip(scores.tolist(), is_greedy.tolist(), strict=True))
