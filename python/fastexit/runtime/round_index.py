"""The int that a step gets as its `round_index`."""

from functools import cache

from torch.fx.experimental.sym_node import DynamicInt


class RoundIndex(DynamicInt):
    """torch.compile takes it as a variable, so one graph serves every round, even the first."""

    __slots__ = ()


# To other code it is an int. torch's class prints its own name, and is slow to compute with.
for _name in vars(DynamicInt).keys() & vars(int).keys() - {"__new__", "__doc__"}:
    setattr(RoundIndex, _name, vars(int)[_name])

as_round_index = cache(RoundIndex)
