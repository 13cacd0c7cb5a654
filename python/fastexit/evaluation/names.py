"""A name for each row, by which a report is split."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Names:
    """Categorical values: a row's name is `names[code]`."""

    codes: Tensor
    names: tuple[str, ...]

    def tolist(self) -> Any:
        """Each row's name, nested as `Tensor.tolist` nests numbers."""

        def named(codes: Any) -> Any:
            return list(map(named, codes)) if isinstance(codes, list) else self.names[codes]

        return named(self.codes.tolist())

    def codes_in(self, names: Sequence[str]) -> Tensor:
        """Each row's position in `names`, which must have all of these."""
        position = {name: k for k, name in enumerate(names)}
        return self.codes.new_tensor([position[name] for name in self.names])[self.codes]


def sorted_names(parts: Iterable[Iterable[str]]) -> tuple[str, ...]:
    return tuple(sorted({name for part in parts for name in part}))


def from_list(by: Any, rows: torch.Size, device: torch.device) -> Tensor | Names:
    """`by` has a name, or an integer, for each entry of the first axis."""
    if isinstance(by, str | bytes | set | dict) or not isinstance(by, Iterable):
        raise TypeError(f"by must be a tensor of integers or a list of names, got {by!r:.60}")
    values, count = list(by), rows[0] if rows else 1
    if len(values) != count:
        raise ValueError(
            f"by must have one name for each of the {count} entries of the first axis, "
            f"got {len(values)}"
        )
    shape = (count, *[1] * (len(rows) - 1)) if rows else ()
    if values and all(isinstance(value, Integral) for value in values):
        return torch.tensor(list(map(int, values)), device=device).view(shape)
    for k, value in enumerate(values):
        if not isinstance(value, str):
            raise TypeError(f"by must hold only names or only integers, got {value!r:.60} at {k}")
    each = Names(torch.arange(count, device=device).view(shape), tuple(map(str, values)))
    names = sorted_names([each.names])
    return Names(each.codes_in(names), names)
