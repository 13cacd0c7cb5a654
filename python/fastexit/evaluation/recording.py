"""Labelled trajectories: what a policy may see, beside what only evaluation may see."""

import json
from collections.abc import Callable, Iterable
from copy import copy
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from fastexit._core.autocast import without_autocast, without_gradients
from fastexit._core.checks import (
    FLOAT_DTYPES,
    INTEGER_DTYPES,
    as_int,
    as_tensor,
    check_device,
    check_dtype,
    check_per_row,
    check_values,
)
from fastexit._core.files import AnyPath, as_path, check_version, replacing, write_tensors
from fastexit._core.signals import NAMES, Signals, present, recorded_like, with_fields
from fastexit.evaluation.unrun import infer_rounds_run
from fastexit.ops.sharding import is_dtensor

FORMAT = "fastexit.recording"
VERSION = 2  # Version 1 has no score, loss, cluster or rounds_run.
LABELS = ("correct", "mask", "by", "loss", "cluster", "rounds_run")
FLAG_DTYPES = (torch.bool, *INTEGER_DTYPES, *FLOAT_DTYPES)

_Batch = TypeVar("_Batch")


def _as_flags(name: str, values: Tensor, counted: Tensor | None = None) -> Tensor:
    """A score or a weight would otherwise be read as true."""
    if values.dtype is not torch.bool:
        shown = values if counted is None else values.masked_fill(~counted, 0)
        check_values(f"{name} must hold bools, or 0 and 1", shown, lambda x: (x != 0) & (x != 1))
    return values.bool()


def _check_per_round(name: str, values: Tensor, like: Tensor) -> None:
    # A bool loss is more likely `correct` in the wrong place, which would turn the figures over.
    dtypes = FLAG_DTYPES if name == "correct" else (*FLOAT_DTYPES, *INTEGER_DTYPES)
    check_dtype(name, as_tensor(name, values), dtypes)
    check_device(name, values, like.device)
    if values.shape != like.shape:
        raise ValueError(
            f"{name} must have the signals' shape {list(like.shape)}, got {list(values.shape)}"
        )


@dataclass(frozen=True, eq=False, repr=False)
class Recording:
    """Every round of some rows. It can stand for `signals, correct, mask` wherever they are taken.

    >>> signals = Signals(entropy=torch.tensor([[0.9, 0.2], [0.4, 0.3]]))
    >>> Recording(signals, torch.tensor([[False, True], [True, True]]), cache_rule="full")
    Recording([2, 2] of entropy, cache_rule='full')
    """

    signals: Signals
    """Each field is [..., rounds]."""
    correct: Tensor | None = None
    """Whether each round's answer is right, [..., rounds]."""
    mask: Tensor | None = None
    """Which rows count, [...]."""
    loss: Tensor | None = None
    """Each round's loss, [..., rounds], where lower is better. Give `correct`, `loss` or both."""
    cluster: Tensor | None = None
    """An integer a row. Rows that share one, as the tokens of a document do, are one draw."""
    _: KW_ONLY
    by: Tensor | None = None
    """An integer a row, such as its difficulty. `evaluate` also reports each value's rows apart."""
    cache_rule: str | None = None
    """The cache rule that made these trajectories, or None if rows do not depend on each other."""
    rounds_run: Tensor | None = None
    """How many rounds each row ran, [...], or one number for all. Later rounds are unknown.

    By default a row ran until its signals turn to NaN for good, as `trajectory` marks it.
    """

    def __post_init__(self) -> None:
        like = recorded_like(self.signals)
        if self.correct is None and self.loss is None:
            raise TypeError("a Recording needs correct, loss or both, got neither")
        if not isinstance(self.cache_rule, str | None):
            raise TypeError(f"cache_rule must be a name or None, got {self.cache_rule!r}")
        for name, values in _tensors(self):
            if is_dtensor(values):
                raise TypeError(
                    f"{name} must be a plain tensor, got a DTensor: give each rank's own rows, "
                    "from to_local(), and pass group="
                )
        if self.rounds_run is not None and not isinstance(self.rounds_run, Tensor):
            count = as_int("rounds_run", self.rounds_run)
            self._set("rounds_run", torch.tensor(count, device=like.device))
        rows, rounds = like.shape[:-1], like.shape[-1]
        for name, values in _labels(self).items():
            if name in ("correct", "loss"):
                _check_per_round(name, values, like)
                continue
            special = {"mask": FLAG_DTYPES, "rounds_run": INTEGER_DTYPES}
            dtypes = special.get(name, (*INTEGER_DTYPES, torch.bool))
            check_per_row(name, as_tensor(name, values), rows, like.device, dtypes)
            values = _as_flags(name, values) if name == "mask" else values.long()
            self._set(name, values.expand(rows))
        if self.rounds_run is not None:
            check_values(
                f"rounds_run must be a count from 1 to {rounds}, an exit's index plus 1",
                self.rounds_run if self.mask is None else self.rounds_run.where(self.mask, 1),
                lambda count: (count < 1) | (count > rounds),
            )
        if self.correct is not None and self.correct.dtype is not torch.bool:
            self._set("correct", _as_flags("correct", self.correct, self._is_read(like)))

    def _set(self, name: str, values: Tensor) -> None:
        object.__setattr__(self, name, values)

    def _is_read(self, like: Tensor) -> Tensor:
        """The rounds that ran, in the rows that count."""
        rounds, count = like.shape[-1], self.rounds_run
        if count is None:
            flat = {name: x.reshape(-1, rounds) for name, x in present(self.signals).items()}
            count = infer_rounds_run(with_fields(self.signals, flat), self.cache_rule)
        number = torch.arange(rounds, device=like.device)
        ran = number < (rounds if count is None else count.reshape(*like.shape[:-1], 1))
        return ran if self.mask is None else ran & self.mask[..., None]

    def __repr__(self) -> str:
        shape, names = list(recorded_like(self.signals).shape), ", ".join(present(self.signals))
        return f"Recording({shape} of {names}, cache_rule={self.cache_rule!r})"

    def save(self, path: AnyPath) -> None:
        """Writes a safetensors file, atomically."""
        if own := sorted(present(self.signals).keys() - set(NAMES)):
            raise TypeError(
                f"a file has no place for {type(self.signals).__name__}.{own[0]}: "
                "keep a signal of your own in Signals(score=)"
            )
        # Copies, since safetensors refuses tensors that share memory.
        tensors = {name: _own_copy(x) for name, x in _tensors(self)}
        metadata = {"format": FORMAT, "version": VERSION, "cache_rule": self.cache_rule}
        with replacing(path) as draft:
            write_tensors(draft, tensors, {"fastexit": json.dumps(metadata)})

    @staticmethod
    def load(path: AnyPath, *, cache_rule: str | None = None) -> "Recording":
        """Reads what `save` wrote, onto the CPU.

        Give the `cache_rule` that you deploy, and a recording made under another is refused.
        """
        from safetensors import SafetensorError, safe_open

        as_path(path).open("rb").close()  # safetensors reports a folder as "No such device".
        try:
            with safe_open(as_path(path), "pt") as file:
                found = _read_cache_rule(file.metadata() or {})
                if cache_rule is not None:
                    check_one_cache_rule([found, cache_rule])
                names = file.keys()
                if unknown := [name for name in names if name not in (*NAMES, *LABELS)]:
                    raise ValueError(f"it has an unknown tensor, {unknown[0]!r:.60}")
                if "correct" not in names and "loss" not in names:
                    raise ValueError("it has no tensor named correct or loss")
                # Copies, since a mapped tensor would change with the file.
                tensors = {name: file.get_tensor(name).clone() for name in names}
                signals = Signals(**{name: tensors.pop(name) for name in names if name in NAMES})
                return Recording(signals, **tensors, cache_rule=found)
        except SafetensorError as error:
            cause = f"it is not a safetensors file, or is cut short ({error})"
        except (TypeError, ValueError, RecursionError) as error:
            cause = str(error)
        raise ValueError(f"cannot load a recording from {path}: {cause}")


def _read_cache_rule(metadata: dict[str, str]) -> Any:
    header = json.loads(metadata.get("fastexit", "{}"))
    if not isinstance(header, dict) or header.get("format") != FORMAT:
        raise ValueError("it is a safetensors file, but not one that Recording.save wrote")
    check_version(header.get("version"), VERSION)
    if "cache_rule" not in header:
        raise ValueError("it does not say which cache rule made it")
    return header["cache_rule"]


def _labels(recording: Recording) -> dict[str, Tensor]:
    return {name: x for name in LABELS if (x := getattr(recording, name)) is not None}


def _tensors(recording: Recording) -> list[tuple[str, Tensor]]:
    return [*present(recording.signals).items(), *_labels(recording).items()]


def _remade(like: Recording, tensors: Iterable[Tensor]) -> Recording:
    """With new tensors, in the order of `_tensors`."""
    supply = iter(tensors)
    signals = with_fields(like.signals, {name: next(supply) for name in present(like.signals)})
    labels: dict[str, Any] = {name: next(supply) for name in _labels(like)}
    return replace(like, signals=signals, **labels)


def _own_copy(values: Tensor) -> Tensor:
    return values.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)


def check_one_cache_rule(rules: Iterable[str | None]) -> None:
    if len(found := list(dict.fromkeys(rules))) > 1:
        raise ValueError(
            f"the cache rules {found[0]!r} and {found[1]!r} make different trajectories, so the "
            "oracle of one is no bound for the other: record under the rule that you deploy"
        )


def counted_rows(recording: Recording) -> Recording:
    """The rows that the mask keeps, as [rows, rounds]."""
    mask, axes = recording.mask, recorded_like(recording.signals).dim() - 1
    unmasked = copy(recording)  # Not checked again: masked rows may hold anything.
    object.__setattr__(unmasked, "mask", None)
    tensors = (values.detach() for _, values in _tensors(unmasked))
    return _remade(
        unmasked, (x[None].flatten(0, axes) if mask is None else x[mask] for x in tensors)
    )


def record(
    trace: Callable[[_Batch], Recording], batches: Iterable[_Batch], *, progress: bool = True
) -> Recording:
    """Calls `trace` on each batch, without gradients, and joins the results on the CPU.

    Only signals and labels outlive a call, so memory holds the logits of one batch at most. Masked
    rows are dropped and the rest flattened to [rows, rounds], so batches may differ in shape.
    A `cluster` names the same one in every batch, so number documents through the whole data.
    """
    from tqdm.auto import tqdm

    columns: list[list[Tensor]] = []  # Each tensor's pieces.
    # With disable=None the bar shows on a terminal, and stays out of logs.
    for batch in tqdm(batches, "recording", leave=False, disable=None if progress else True):
        with without_gradients():
            chunk = trace(batch)
        if not isinstance(chunk, Recording):
            raise TypeError(
                f"trace must return a fastexit.Recording(signals, correct), "
                f"got {type(chunk).__name__}"
            )
        chunk = counted_rows(chunk)
        # A signal may be a view that keeps a whole batch of logits alive.
        chunk = _remade(chunk, (_own_copy(values) for _, values in _tensors(chunk)))
        names, pieces = zip(*_tensors(chunk), strict=True)
        layout = f"{pieces[0].shape[-1]} rounds of {', '.join(names)}"
        if not columns:
            first, first_layout, columns = chunk, layout, [[] for _ in names]
        check_one_cache_rule([first.cache_rule, chunk.cache_rule])
        if layout != first_layout:
            raise ValueError(
                f"every batch must give the same rounds and fields, but the first gave "
                f"{first_layout} and batch {len(columns[0]) + 1} gave {layout}"
            )
        for column, piece in zip(columns, pieces, strict=True):
            column.append(piece)
    if not columns:
        raise ValueError("batches must hold at least one batch, which may have no rows, got none")
    with without_autocast(columns[0][0]):
        return _remade(first, (torch.cat(columns.pop(0)) for _ in range(len(columns))))
