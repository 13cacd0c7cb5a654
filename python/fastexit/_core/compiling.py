"""Settings of torch.compile for a loop that passes its step `round_index` as a plain int."""

from typing import Any

import torch

from fastexit._core.torch_internals import dynamo_config


class one_graph_per_round:
    """Inside, torch.compile takes ints as constants, and each round has its own recompile limit.

    By default it makes an int symbolic once its value has changed, and `f"{round_index}"` then
    gives a wrong string. With `dynamic=False` it would hit its recompile limit at the ninth round.
    A step that never reads its index still has one graph.
    """

    _SETTINGS = "specialize_int", "recompile_limit", "accumulated_recompile_limit"

    def __init__(self, rounds: int) -> None:
        self._rounds = rounds
        # In a loop that is traced whole, the index is a constant already.
        self._config = None if torch.compiler.is_compiling() else dynamo_config()

    def __enter__(self) -> None:
        if self._config is not None:  # `config.patch` takes twice as long.
            self._before = [getattr(self._config, name) for name in self._SETTINGS]
            self._set([True, *(limit * self._rounds for limit in self._before[1:])])

    def __exit__(self, *exception: object) -> None:
        if self._config is not None:
            self._set(self._before)

    def _set(self, values: list[Any]) -> None:
        for name, value in zip(self._SETTINGS, values, strict=True):
            setattr(self._config, name, value)
