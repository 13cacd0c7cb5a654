"""Rounds that a row did not run. Their outcome is unknown, whatever the labels there say."""

import torch
from torch import Tensor

from fastexit._core.signals import MAY_START_LATE, NAMES, Signals, present

REMEDY = "Record at full depth, with no policy, or record once for each policy."
# Under these rules rows do exit early, so a NaN or -1 is always taken as a round that did not run.
SKIPPING_RULES = ("copy_exit", "skip", "share_first")


def _before_marks(marked: Tensor, is_certain: bool) -> Tensor | None:
    """The rounds before each row's closing run of marks. The first round always runs."""
    marked = marked[:, 1:]
    # A row cannot resume after its exit. If one seems to, NaN and -1 are ordinary values here.
    if not is_certain and (marked[:, :-1] & ~marked[:, 1:]).any():
        return None
    return marked.shape[1] + 1 - marked.flip(1).cummin(1).values.sum(1)


def _from_nan(floats: dict[str, Tensor], answer: Tensor | None, is_certain: bool) -> Tensor | None:
    # Most recordings ran every round, which the last column of one signal is enough to show.
    if not floats or not next(iter(floats.values()))[:, -1].sum().isnan():
        return None
    first, *others = floats.values()
    marked = first.isnan()
    for values in others:
        marked &= values.isnan()
    if answer is not None:
        marked &= answer <= 0  # 0 is the argmax of NaN logits.
        is_certain = is_certain or bool((marked & (answer < 0)).any())
    if floats.keys() - MAY_START_LATE:  # NaN from the start is a row that failed.
        marked = marked & ~marked[:, :1]
    return _before_marks(marked, is_certain)


def _from_answer(answer: Tensor, is_certain: bool) -> Tensor | None:
    if not answer.is_signed():
        return None
    marked = answer == -1
    return None if marked[:, 0].any() else _before_marks(marked, is_certain)


def infer_rounds_run(signals: Signals, cache_rule: str | None) -> Tensor | None:
    """How many rounds each row of [rows, rounds] ran, or None if nothing says that any left early.

    `trajectory` marks the others with NaN in every signal, and -1 in `answer`.
    """
    if cache_rule == "full":
        return None
    found = {name: x for name, x in present(signals).items() if name in NAMES}
    is_certain, answer = cache_rule in SKIPPING_RULES, found.pop("answer", None)
    floats = {name: x for name, x in found.items() if x.is_floating_point()}
    if floats.keys() - {"score"}:
        floats.pop("score", None)  # The user's own may have a value in any round.
        return _from_nan(floats, answer, is_certain)
    counts = [_from_nan(floats, answer, is_certain)]
    counts.append(None if answer is None else _from_answer(answer, is_certain))
    known = [count for count in counts if count is not None]
    return torch.stack(known).amin(0) if known else None


def refusal(reader: str, lacking: Tensor, is_inferred: bool, advice: str = "") -> ValueError:
    """`lacking` says in which rows `reader` would read a round that did not run."""
    doubt = (
        " A round counts as not run when the signals are NaN, or the answer -1, from there on: "
        "if yours did run, say so with Recording(..., rounds_run=)."
    )
    return ValueError(
        f"{reader} needs rounds that never ran, in {int(lacking.sum()):,} of {len(lacking):,} "
        f"rows, and their outcome is unknown. {REMEDY}{advice}{doubt * is_inferred}"
    )
