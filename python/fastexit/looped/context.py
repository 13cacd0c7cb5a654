"""What a model's prelude, round and coda are given beside the tokens."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Literal

from torch import Tensor

from fastexit._core.checks import as_float, as_tensor
from fastexit._core.limits import MAX_LAYERS, as_size

Stage = Literal["prelude", "round", "coda"]


class Context(ABC):
    """The `ctx` of one call of `run_prelude`, `run_round` or `run_coda`.

    The call's tokens are packed, from any sequences. They may meet only in `attend`.
    """

    positions: Tensor
    """[tokens]: each one's position in its sequence. The model applies its own encoding."""
    round_index: Tensor
    """[tokens]: the zero-based round that each one runs or reads out. In the prelude it is 0."""

    def __init__(self, stage: Stage, positions: Tensor, round_index: Tensor) -> None:
        self.stage, self.positions, self.round_index = stage, positions, round_index
        self.layers: list[int] = []

    def attend(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *,
        scale: float | None = None,
        window: int | None = None,
    ) -> Tensor:
        """Causal attention over each token's own sequence, under the model's cache rule.

        Args:
            layer: Counted from 0 within the prelude, the round or the coda.
            query: [tokens, heads, size]. The result has this shape, with the size of `value`.
            key: [tokens, key heads, size]. `heads` must be a multiple of the key heads.
            value: [tokens, key heads, any size].
            scale: Of the scores. Default: 1 / √size.
            window: How many of the latest positions a token sees, counting its own. Default: all.
        """
        self._claim(as_size("the layer of ctx.attend", layer, MAX_LAYERS - 1, 0))
        check_heads(self.positions.shape[0], query, key, value)
        scale = query.shape[2] ** -0.5 if scale is None else as_float("scale", scale)
        window = None if window is None else as_size("window", window, 2**62)
        return self._attend(int(layer), query, key, value, scale, window)

    @abstractmethod
    def rand(self, *shape: int) -> Tensor:
        """[tokens, *shape] of float32, uniform in [0, 1).

        In decoding it is fixed by the request's seed and the position, so drafts change nothing.
        """

    def checkpoint(self, function: Callable[..., Any], *inputs: Any) -> Any:
        """Calls `function(*inputs, ctx)`, and with gradient checkpointing again in backward.

        A model that runs each layer through this sets `checkpoints_by_layer = True`. Otherwise
        gradient checkpointing recomputes a whole round at once.
        """
        return function(*inputs, self)

    @abstractmethod
    def _attend(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None,
    ) -> Tensor: ...

    def _claim(self, layer: int) -> None:
        if layer in self.layers:
            raise ValueError(
                f"run_{self.stage} called ctx.attend twice with layer {layer}. Give each call its "
                "own number, also where layers share weights"
            )
        self.layers.append(layer)


def check_heads(tokens: int, query: Tensor, key: Tensor, value: Tensor) -> None:
    queries = as_tensor("query", query).shape
    keys, values = as_tensor("key", key).shape, as_tensor("value", value).shape
    if len(queries) != 3 or queries[0] != tokens:
        raise ValueError(f"query must have shape [{tokens}, heads, size], got {list(queries)}")
    if len(keys) != 3 or keys[::2] != queries[::2] or not keys[1] or queries[1] % keys[1]:
        raise ValueError(
            f"key must have shape [{tokens}, a divisor of {queries[1]}, {queries[2]}] for a query "
            f"of {list(queries)}, got {list(keys)}"
        )
    if len(values) != 3 or values[:2] != keys[:2]:
        raise ValueError(f"value must have shape [{tokens}, {keys[1]}, size], got {list(values)}")
