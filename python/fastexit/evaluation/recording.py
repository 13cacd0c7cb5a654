"""Labelled trajectories: what a policy may see, beside what only evaluation may see."""

import json
from collections.abc import Callable, Iterable, Sequence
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
from fastexit.evaluation import clusters
from fastexit.evaluation.names import Names, from_list, sorted_names
from fastexit.evaluation.unrun import infer_rounds_run
from fastexit.ops.sharding import is_dtensor
from fastexit.policies import Policy, json_format
from fastexit.policies.base import as_policy, describe

FORMAT = "fastexit.recording"
# Version 2 added score, loss, cluster and rounds_run; version 3, policy, choices and names in by.
VERSION = 3
LABELS = ("correct", "mask", "by", "loss", "cluster", "rounds_run", "choices")
FLAG_DTYPES = (torch.bool, *INTEGER_DTYPES, *FLOAT_DTYPES)

_Batch = TypeVar("_Batch")


def _as_flags(name: str, values: Tensor, counted: Tensor | None = None) -> Tensor:
    """Refuses values other than 0 and 1, since a score or a weight would be read as true."""
    if values.dtype is not torch.bool:
        shown = values if counted is None else values.masked_fill(~counted, 0)
        check_values(f"{name} must hold bools, or 0 and 1", shown, lambda x: (x != 0) & (x != 1))
    return values.bool()


def _check_per_round(name: str, values: Tensor, like: Tensor) -> None:
    # A bool loss is probably `correct` passed by mistake, which would invert the figures.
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

    Index it to split it: `data[:100]` takes the first 100 entries, and `data[data.cluster < 100]`
    takes whole documents from joined batches. A round that a row never ran has no outcome: a call
    that needs it raises, and a report leaves out the figures that would read it.

    >>> signals = Signals(entropy=torch.tensor([[0.9, 0.2], [0.4, 0.3]]))
    >>> Recording(signals, torch.tensor([[False, True], [True, True]]), cache_rule="full")
    Recording([2, 2] of entropy, cache_rule='full')
    >>> _[1:]
    Recording([1, 2] of entropy, cache_rule='full')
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
    """An integer a row. Rows that share one, as a document's tokens do, count as one sample.

    With several row axes, the default is one cluster for each entry of the first.
    """
    _: KW_ONLY
    by: Tensor | Names | Sequence[str] | None = None
    """The groups that `evaluate` also reports apart: an integer a row, such as its difficulty, or a
    list with a name for each entry of the first axis. `by.tolist()` gives either back."""
    cache_rule: str | None = None
    """The cache rule that made these trajectories, or None if rows do not depend on each other."""
    rounds_run: Tensor | None = None
    """How many rounds each row ran, [...], or one number for all. Later rounds are unknown.

    By default a row ran until its signals turn to NaN for good, as `trajectory` marks it.
    """
    policy: Policy | str | None = None
    """The policy that ran, if one did. A file keeps only the name of one that is not built in."""
    choices: Tensor | int | None = None
    """How many answers are possible in each row, or one number for all. With it, a report shows
    what blind guesses would score beside the oracle. It needs `Signals.answer`."""

    def __post_init__(self) -> None:
        like = recorded_like(self.signals)
        if self.correct is None and self.loss is None:
            raise TypeError("a Recording needs correct, loss or both, got neither")
        if not isinstance(self.cache_rule, str | None):
            raise TypeError(f"cache_rule must be a name or None, got {self.cache_rule!r}")
        if not isinstance(self.policy, str | None):
            self._set("policy", as_policy("policy", self.policy))
        rows, rounds = like.shape[:-1], like.shape[-1]
        if not isinstance(self.by, Tensor | Names | None):
            self._set("by", from_list(self.by, rows, like.device))
        for name in ("rounds_run", "choices"):
            if not isinstance(count := getattr(self, name), Tensor | None):
                self._set(name, torch.tensor(as_int(name, count), device=like.device))
        if self.cluster is None and len(rows) > 1:
            self._set("cluster", clusters.along_first_axis(rows, like.device))
        for name, values in _tensors(self):
            if is_dtensor(values):
                raise TypeError(
                    f"{name} must be a plain tensor, got a DTensor: give each rank's own rows, "
                    "from to_local(), and pass group="
                )
        for name, values in _labels(self).items():
            if name in ("correct", "loss"):
                _check_per_round(name, values, like)
                continue
            special = {"mask": FLAG_DTYPES, "rounds_run": INTEGER_DTYPES, "choices": INTEGER_DTYPES}
            dtypes = special.get(name, (*INTEGER_DTYPES, torch.bool))
            check_per_row(name, as_tensor(name, values), rows, like.device, dtypes)
            values = _as_flags(name, values) if name == "mask" else values.long()
            self._set(name, _as_label(self, name, values.expand(rows)))
        if isinstance(self.choices, Tensor):
            if self.signals.answer is None or self.correct is None:
                raise TypeError("choices= needs correct, and each round's Signals(answer=)")
            check_values(
                "choices must be at least 1",
                self.choices if self.mask is None else self.choices.where(self.mask, 1),
                lambda count: count < 1,
            )
        if self.rounds_run is not None:
            check_values(
                f"rounds_run must be a count from 1 to {rounds}, an exit's index plus 1",
                self.rounds_run if self.mask is None else self.rounds_run.where(self.mask, 1),
                lambda count: (count < 1) | (count > rounds),
            )
        if self.correct is not None and self.correct.dtype is not torch.bool:
            self._set("correct", _as_flags("correct", self.correct, self._is_read(like)))

    def _set(self, name: str, values: object) -> None:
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
        policy = "" if self.policy is None else f", policy={policy_name(self.policy)}"
        return f"Recording({shape} of {names}, cache_rule={self.cache_rule!r}{policy})"

    def __len__(self) -> int:
        return len(recorded_like(self.signals)[..., 0])

    def __getitem__(self, index: Any) -> "Recording":
        """Some of the rows, with all their rounds. `index` applies to the row axes, as in torch."""
        like = recorded_like(self.signals)
        rows = like.shape[:-1]
        chosen = torch.arange(rows.numel(), device=like.device).view(rows)[index]
        return _with_tensors(
            self, (x[None].flatten(0, len(rows))[chosen] for _, x in _tensors(self))
        )

    # Indexing alone would make Python iterate.
    __iter__ = None

    def save(self, path: AnyPath) -> None:
        """Writes a safetensors file, atomically."""
        if own := sorted(present(self.signals).keys() - set(NAMES)):
            raise TypeError(
                f"a file has no place for {type(self.signals).__name__}.{own[0]}: "
                "keep a signal of your own in Signals(score=)"
            )
        # Copies, since safetensors refuses tensors that share memory.
        tensors = {name: _own_copy(x) for name, x in _tensors(self)}
        metadata = {
            "format": FORMAT,
            "version": VERSION,
            "cache_rule": self.cache_rule,
            "policy": _policy_to_json(self.policy),
            "by_names": self.by.names if isinstance(self.by, Names) else None,
            "local_clusters": clusters.is_local(self.cluster),
        }
        with replacing(path) as temporary:
            write_tensors(temporary, tensors, {"fastexit": json.dumps(metadata)})

    @staticmethod
    def load(path: AnyPath, *, cache_rule: str | None = None) -> "Recording":
        """Reads what `save` wrote, onto the CPU.

        Give the `cache_rule` that you deploy, and a recording made under another is refused.
        """
        from safetensors import SafetensorError, safe_open

        as_path(path).open("rb").close()  # safetensors reports a folder as "No such device".
        try:
            with safe_open(as_path(path), "pt") as file:
                header = _read_header(file.metadata() or {})
                if cache_rule is not None:
                    check_one_cache_rule([header["cache_rule"], cache_rule])
                names = file.keys()
                if unknown := [name for name in names if name not in (*NAMES, *LABELS)]:
                    raise ValueError(f"it has an unknown tensor, {unknown[0]!r:.60}")
                if "correct" not in names and "loss" not in names:
                    raise ValueError("it has no tensor named correct or loss")
                # Copies, since a mapped tensor would change with the file.
                tensors = {name: file.get_tensor(name).clone() for name in names}
                return _from_file(header, tensors)
        except SafetensorError as error:
            cause = f"it is not a safetensors file, or is cut short ({error})"
        except (TypeError, ValueError, RecursionError) as error:
            cause = str(error)
        raise ValueError(f"cannot load a recording from {path}: {cause}")


def policy_name(policy: Policy | str | None) -> str:
    return policy if isinstance(policy, str) else describe(policy)


def _policy_to_json(policy: Policy | str | None) -> Any:
    try:
        return None if policy is None else json.loads(json_format.to_json(policy))
    except (TypeError, ValueError):  # Only built-in policies have a format.
        return policy_name(policy)


def _read_header(metadata: dict[str, str]) -> dict[str, Any]:
    header = json.loads(metadata.get("fastexit", "{}"))
    if not isinstance(header, dict) or header.get("format") != FORMAT:
        raise ValueError("it is a safetensors file, but not one that Recording.save wrote")
    check_version(header.get("version"), VERSION)
    if "cache_rule" not in header:
        raise ValueError("it does not say which cache rule made it")
    return header


def _from_file(header: dict[str, Any], tensors: dict[str, Any]) -> Recording:
    signals = Signals(**{name: tensors.pop(name) for name in NAMES if name in tensors})
    if not isinstance(policy := header.get("policy"), str | None):
        policy = json_format.from_json(json.dumps(policy).encode())
    if header.get("local_clusters") and "cluster" in tensors:
        clusters.as_local(tensors["cluster"])
    if (names := header.get("by_names")) is not None:
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise ValueError(f"its by_names must be a list of names, got {names!r:.60}")
        codes = tensors.get("by")
        if codes is None or ((codes < 0) | (codes >= len(names))).any():
            raise ValueError(f"its tensor by must give each row one of its {len(names)} names")
        tensors["by"] = Names(codes, tuple(names))
    return Recording(signals, **tensors, cache_rule=header["cache_rule"], policy=policy)


def _labels(recording: Recording) -> dict[str, Tensor]:
    found = {name: x for name in LABELS if (x := getattr(recording, name)) is not None}
    return {name: x.codes if isinstance(x, Names) else x for name, x in found.items()}


def _as_label(like: Recording, name: str, values: Tensor) -> Tensor | Names:
    """New values for a label of `like`, which keep its names or its mark as local clusters."""
    if name == "by" and isinstance(like.by, Names):
        return Names(values, like.by.names)
    is_local = name == "cluster" and clusters.is_local(like.cluster)
    return clusters.as_local(values) if is_local else values


def _tensors(recording: Recording) -> list[tuple[str, Tensor]]:
    return [*present(recording.signals).items(), *_labels(recording).items()]


def _with_tensors(like: Recording, tensors: Iterable[Tensor]) -> Recording:
    """A copy of `like` with new tensors, given in the order of `_tensors`."""
    supply = iter(tensors)
    signals = with_fields(like.signals, {name: next(supply) for name in present(like.signals)})
    labels: dict[str, Any] = {name: _as_label(like, name, next(supply)) for name in _labels(like)}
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
    return _with_tensors(
        unmasked, (x[None].flatten(0, axes) if mask is None else x[mask] for x in tensors)
    )


def _layout(batch: Recording) -> str:
    fields = ", ".join(name for name, _ in _tensors(batch))
    named = " with names in by" * isinstance(batch.by, Names)
    policy = "" if batch.policy is None else f" from {policy_name(batch.policy)}"
    return f"{recorded_like(batch.signals).shape[-1]} rounds of {fields}{named}{policy}"


def _joined(batches: list[Recording]) -> Recording:
    """Empties `batches`, so that each field's pieces are freed once they are joined."""
    like, count = copy(batches[0]), len(_tensors(batches[0]))
    if isinstance(like.by, Names):
        each = [batch.by for batch in batches if isinstance(batch.by, Names)]
        names = sorted_names(by.names for by in each)
        for batch, by in zip((like, *batches), (like.by, *each), strict=True):
            batch._set("by", Names(by.codes_in(names), names))
    if like.cluster is not None and not all(clusters.is_local(x.cluster) for x in batches):
        like._set("cluster", like.cluster.clone())  # Without the mark.
    columns = list(zip(*([x for _, x in _tensors(batch)] for batch in batches), strict=True))
    batches.clear()
    with without_autocast(columns[0][0]):
        return _with_tensors(like, (torch.cat(columns.pop(0)) for _ in range(count)))


def record(
    trace: Callable[[_Batch], Recording], batches: Iterable[_Batch], *, progress: bool = True
) -> Recording:
    """Calls `trace` on each batch, without gradients, and joins the results on the CPU.

    Only signals and labels outlive a call, so memory holds the logits of one batch at most. Masked
    rows are dropped and the rest flattened to [rows, rounds], so batches may differ in shape.
    Clusters that the library numbered stay apart from those of other batches. A `cluster` number of
    your own names the same document in every batch, so one document may span several.
    """
    from tqdm.auto import tqdm

    chunks: list[Recording] = []
    next_cluster = 0
    # With disable=None the bar shows on a terminal, and stays out of logs.
    for batch in tqdm(batches, "recording", leave=False, disable=None if progress else True):
        with without_gradients():
            chunk = trace(batch)
        if not isinstance(chunk, Recording):
            raise TypeError(
                f"trace must return a fastexit.Recording(signals, correct), "
                f"got {type(chunk).__name__}"
            )
        numbers, offset = chunk.cluster, next_cluster
        chunk = counted_rows(chunk)
        # A signal may be a view that keeps a whole batch of logits alive.
        chunk = _with_tensors(chunk, (_own_copy(values) for _, values in _tensors(chunk)))
        if clusters.is_local(numbers) and numbers is not None and chunk.cluster is not None:
            next_cluster += int(numbers.max()) + 1 if numbers.numel() else 0
            chunk._set("cluster", clusters.as_local(chunk.cluster + offset))
        chunks.append(chunk)
        check_one_cache_rule([chunks[0].cache_rule, chunk.cache_rule])
        if _layout(chunk) != _layout(chunks[0]):
            raise ValueError(
                f"every batch must give the same rounds, fields and policy, but the first gave "
                f"{_layout(chunks[0])} and batch {len(chunks)} gave {_layout(chunk)}"
            )
    if not chunks:
        raise ValueError("batches must hold at least one batch, which may have no rows, got none")
    return _joined(chunks)
