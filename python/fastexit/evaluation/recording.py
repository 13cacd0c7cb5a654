"""Labelled trajectories: what a policy may see, beside what only evaluation may see."""

import json
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from fastexit._core.autocast import without_autocast
from fastexit._core.checks import (
    FLOAT_DTYPES,
    INTEGER_DTYPES,
    as_tensor,
    check_device,
    check_dtype,
    check_per_row,
    check_values,
)
from fastexit._core.files import AnyPath, as_path, check_version, replacing, write_tensors
from fastexit._core.signals import NAMES, Signals, present, recorded_like
from fastexit.ops.sharding import is_dtensor

FORMAT = "fastexit.recording"
VERSION = 1
LABELS = ("correct", "mask", "by")
FLAG_DTYPES = (torch.bool, *INTEGER_DTYPES, *FLOAT_DTYPES)

_Batch = TypeVar("_Batch")


def _as_flags(name: str, values: Tensor, counted: Tensor | None = None) -> Tensor:
    """A score or a weight would otherwise be read as true."""
    if values.dtype is not torch.bool:
        shown = values if counted is None else values.masked_fill(~counted, 0)
        check_values(f"{name} must hold bools, or 0 and 1", shown, lambda x: (x != 0) & (x != 1))
    return values.bool()


@dataclass(frozen=True, eq=False, repr=False)
class Recording:
    """Every round of some rows. It can stand for `signals, correct, mask` wherever they are taken.

    >>> signals = Signals(entropy=torch.tensor([[0.9, 0.2], [0.4, 0.3]]))
    >>> Recording(signals, torch.tensor([[False, True], [True, True]]), cache_rule="full")
    Recording([2, 2] of entropy, cache_rule='full')
    """

    signals: Signals
    """Each field is [..., rounds]."""
    correct: Tensor
    """Whether each round's answer is right, [..., rounds]."""
    mask: Tensor | None = None
    """Which rows count, [...]."""
    _: KW_ONLY
    by: Tensor | None = None
    """An integer a row, such as its difficulty. `evaluate` also reports each value's rows apart."""
    cache_rule: str | None = None
    """The cache rule that made these trajectories, or None if rows do not depend on each other."""

    def __post_init__(self) -> None:
        like = recorded_like(self.signals)
        for name, values in _tensors(self).items():
            if is_dtensor(values):
                raise TypeError(
                    f"{name} must be a plain tensor, got a DTensor: give each rank's own rows, "
                    "from to_local(), and pass group="
                )
        rows = like.shape[:-1]
        if self.mask is not None:
            check_per_row("mask", as_tensor("mask", self.mask), rows, like.device, FLAG_DTYPES)
            object.__setattr__(self, "mask", _as_flags("mask", self.mask).expand(rows))
        if self.by is not None:
            dtypes = (*INTEGER_DTYPES, torch.bool)
            check_per_row("by", as_tensor("by", self.by), rows, like.device, dtypes)
            object.__setattr__(self, "by", self.by.long().expand(rows))
        check_dtype("correct", as_tensor("correct", self.correct), FLAG_DTYPES)
        check_device("correct", self.correct, like.device)
        if self.correct.shape != like.shape:
            raise ValueError(
                f"correct must have the signals' shape {list(like.shape)}, "
                f"got {list(self.correct.shape)}"
            )
        counted = None if self.mask is None else self.mask[..., None]
        object.__setattr__(self, "correct", _as_flags("correct", self.correct, counted))
        if not isinstance(self.cache_rule, str | None):
            raise TypeError(f"cache_rule must be a name or None, got {self.cache_rule!r}")

    def __repr__(self) -> str:
        names = ", ".join(present(self.signals))
        return f"Recording({list(self.correct.shape)} of {names}, cache_rule={self.cache_rule!r})"

    def save(self, path: AnyPath) -> None:
        """Writes a safetensors file, atomically."""
        # Copies, since safetensors refuses tensors that share memory.
        tensors = {name: _own_copy(values) for name, values in _tensors(self).items()}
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
                if "correct" not in names:
                    raise ValueError("it has no tensor named correct")
                # Copies, since a mapped tensor would change with the file.
                return _assemble({name: file.get_tensor(name).clone() for name in names}, found)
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


def _tensors(recording: Recording) -> dict[str, Tensor]:
    labels = {name: getattr(recording, name) for name in LABELS}
    return present(recording.signals) | {name: x for name, x in labels.items() if x is not None}


def _assemble(tensors: dict[str, Tensor], cache_rule: str | None) -> Recording:
    signals = Signals(**{name: values for name, values in tensors.items() if name in NAMES})
    labels = {name: values for name, values in tensors.items() if name in LABELS}
    return Recording(signals, **labels, cache_rule=cache_rule)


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
    tensors = _tensors(recording)
    mask, axes = tensors.pop("mask", None), recording.correct.dim() - 1
    for name, values in tensors.items():
        values = values.detach()
        tensors[name] = values[None].flatten(0, axes) if mask is None else values[mask]
    return _assemble(tensors, recording.cache_rule)


def as_rows(
    signals: Signals | Recording,
    correct: Tensor | None,
    mask: Tensor | None,
    by: Tensor | None = None,
) -> Recording:
    """The counted rows of a call that was given either a recording or its parts."""
    if not isinstance(signals, Recording):
        if correct is None:
            raise TypeError("give signals and correct, or a Recording in place of both")
        return counted_rows(Recording(signals, correct, mask, by=by))
    if correct is not None:
        raise TypeError("a Recording holds its own correct, but another was given too")
    by = signals.by if by is None else by
    given = Recording(signals.signals, signals.correct, mask, by=by, cache_rule=signals.cache_rule)
    if signals.mask is not None:
        both = signals.mask if given.mask is None else signals.mask & given.mask
        object.__setattr__(given, "mask", both)
    return counted_rows(given)


def record(
    trace: Callable[[_Batch], Recording], batches: Iterable[_Batch], *, progress: bool = True
) -> Recording:
    """Calls `trace` on each batch, without gradients, and joins the results on the CPU.

    Only signals and labels outlive a call, so memory holds the logits of one batch at most. Masked
    rows are dropped and the rest flattened to [rows, rounds], so batches may differ in shape.
    """
    from tqdm.auto import tqdm

    chunks: list[dict[str, Tensor]] = []
    # With disable=None the bar shows on a terminal, and stays out of logs.
    for batch in tqdm(batches, "recording", leave=False, disable=None if progress else True):
        with torch.no_grad():
            chunk = trace(batch)
        if not isinstance(chunk, Recording):
            raise TypeError(
                f"trace must return a fastexit.Recording(signals, correct), "
                f"got {type(chunk).__name__}"
            )
        # A signal may be a view that keeps a whole batch of logits alive.
        tensors = {name: _own_copy(x) for name, x in _tensors(counted_rows(chunk)).items()}
        layout = f"{chunk.correct.shape[-1]} rounds of {', '.join(tensors)}"
        if not chunks:
            first_layout, cache_rule = layout, chunk.cache_rule
        check_one_cache_rule([cache_rule, chunk.cache_rule])
        if layout != first_layout:
            raise ValueError(
                f"every batch must give the same rounds and fields, but the first gave "
                f"{first_layout} and batch {len(chunks) + 1} gave {layout}"
            )
        chunks.append(tensors)
        del chunk
    if not chunks:
        raise ValueError("batches must hold at least one batch, which may have no rows, got none")
    with without_autocast(chunks[0]["correct"]):
        joined = {name: torch.cat([one.pop(name) for one in chunks]) for name in list(chunks[0])}
    return _assemble(joined, cache_rule)
