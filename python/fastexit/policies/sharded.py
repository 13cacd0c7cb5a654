"""Policies on DTensor signals."""

from collections.abc import Callable
from functools import wraps
from typing import Any, NoReturn, TypeVar, cast

from torch import Tensor

from fastexit._core.signals import Signals, present, recorded_like, with_fields
from fastexit.ops.sharding import accepting_dtensors, is_dtensor

_Decide = TypeVar("_Decide", bound=Callable[..., Tensor])


def on_local_rows(decide: _Decide) -> _Decide:
    """For a `decide` that is not random: each rank decides on the rows that it holds."""

    @wraps(decide)
    def call(self: Any, signals: Signals) -> Tensor:
        recorded_like(signals)
        if not any(map(is_dtensor, present(signals).values())):
            return decide(self, signals)
        # The first argument says where the rows are.
        found = dict(sorted(present(signals).items(), key=lambda field: not is_dtensor(field[1])))

        def on_fields(*values: Tensor) -> Tensor:
            return decide(self, with_fields(signals, dict(zip(found, values, strict=True))))

        index: Tensor = accepting_dtensors(on_fields)(*found.values())
        return index

    return cast(_Decide, call)


def refuse_dtensors(policy: object) -> NoReturn:
    raise TypeError(
        f"{type(policy).__name__} takes no DTensors when it runs round by round: "
        "give it each rank's own rows, from to_local()"
    )
