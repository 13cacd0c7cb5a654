"""Mixture-of-Recursions' routers (arXiv 2507.10524): each token gets its own number of rounds."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.module_tracker import ModuleTracker

from fastexit._core.autocast import without_autocast
from fastexit._core.checks import as_float, as_tensor, result_dtype
from fastexit._core.compiling import one_graph_per_round
from fastexit._core.limits import as_size
from fastexit._core.objective import check_finite
from fastexit._core.results import pytree
from fastexit.runtime.arguments import as_rounds
from fastexit.runtime.packing import PackedTokens

# (the routed tokens [tokens, hidden], round_index, rows [tokens], positions [tokens]) -> as many
Block = Callable[[Tensor, int, Tensor, Tensor], Tensor]


@pytree
@dataclass(frozen=True, eq=False)
class RouterResult:
    """What a router returns."""

    state: Tensor
    """[batch, tokens, hidden]. Masked tokens are as they came."""
    index: Tensor
    """[batch, tokens]: the last round that each token ran, or -1 for a masked token."""
    loss: Tensor
    """The router's own losses, already weighted. Add it to the task's."""


class _Tokens(PackedTokens):
    def __init__(self, state: Tensor, mask: Tensor | None, hidden_size: int, rounds: int) -> None:
        if as_tensor("state", state).dim() != 3 or state.shape[2] != hidden_size:
            raise ValueError(
                f"state must have shape [batch, tokens, {hidden_size}], got {list(state.shape)}"
            )
        super().__init__("mask", mask, state)
        self.state, self.packed, self._rounds = state, self.pack(state), rounds

    def run(self, block: Block, routed: Tensor, round_index: int, chosen: Tensor) -> Tensor:
        with one_graph_per_round(self._rounds):
            result = block(routed, round_index, self.rows[chosen], self.positions[chosen])
        if as_tensor("what block returns", result).shape != routed.shape:
            raise ValueError(
                f"block must return the shape that it is given, {list(routed.shape)}, "
                f"got {list(result.shape)}"
            )
        return result.to(routed.dtype)

    def result(self, packed: Tensor, index: Tensor, loss: Tensor) -> RouterResult:
        with without_autocast(packed):
            state = self.unpack(packed.to(self.state.dtype), self.state)
        return RouterResult(state, self.unpack(index, -1), loss)


def _can_stop(chosen: Tensor) -> bool:
    """Never with several ranks: one that still has tokens would hang in a sharded block."""
    return not len(chosen) and not (dist.is_available() and dist.is_initialized())


def _replace_rows(packed: Tensor, chosen: Tensor, routed: Tensor) -> Tensor:
    with without_autocast(packed):
        return packed.index_copy(0, chosen, routed)


def _widen(scores: Tensor) -> Tensor:
    return scores.to(result_dtype(scores.dtype))


class ExpertChoiceRouter(nn.Module):
    """Each round picks tokens from those that ran the round before.

    A picked token becomes x + scale * sigmoid(score) * block(x). Every token runs the first round.
    In a training step, round index r keeps the max(1, tokens * (rounds - r) // rounds) best tokens
    of each sequence, which looks at later tokens. Without gradients or after `eval()`, a token goes
    on when sigmoid(score) > 0.5, which is causal. The loss, `auxiliary_weight` times the mean of
    BCE(score, was picked) over all scores, teaches the second rule to imitate the first.
    """

    def __init__(
        self, hidden_size: int, rounds: int, *, scale: float = 0.1, auxiliary_weight: float = 0.001
    ) -> None:
        super().__init__()
        self.rounds = as_rounds("rounds", rounds)
        self.scale = as_float("scale", scale)
        self.auxiliary_weight = as_float("auxiliary_weight", auxiliary_weight)
        check_finite("scale", self.scale)
        check_finite("auxiliary_weight", self.auxiliary_weight)
        self._was_causal = False
        self.score = nn.Linear(as_size("hidden_size", hidden_size), rounds, bias=False)

    def forward(self, state: Tensor, block: Block, mask: Tensor | None = None) -> RouterResult:
        """Loops `block(x, round_index, rows, positions)` over `state`, [batch, tokens, hidden].

        `x` is the routed tokens, packed as [tokens, hidden] in order. `rows` is each one's
        sequence, and `positions` counts the real tokens before it. `mask` is false at padding.
        """
        tokens = _Tokens(state, mask, self.score.in_features, self.rounds)
        output = routed = tokens.packed
        chosen = torch.arange(len(routed), device=state.device)
        index = torch.zeros_like(chosen)
        errors, is_causal = [], self._is_causal()
        for round_index in range(self.rounds):
            scores = _widen(self.score(routed)[:, round_index])
            picked = self._pick(scores.detach(), round_index, tokens, chosen, is_causal)
            errors.append(
                functional.binary_cross_entropy_with_logits(
                    scores, picked.to(scores.dtype), reduction="none"
                )
            )
            if round_index:
                kept = picked.nonzero()[:, 0]
                routed, scores, chosen = routed[kept], scores[kept], chosen[kept]
            if _can_stop(chosen):
                break
            gate = (self.scale * scores.sigmoid()[:, None]).to(routed.dtype)
            routed = routed + gate * tokens.run(block, routed, round_index, chosen)
            output = _replace_rows(output, chosen, routed) if round_index else routed
            index = index.index_fill(0, chosen, round_index)
        error = torch.cat(errors)
        return tokens.result(
            output, index, self.auxiliary_weight * error.sum() / max(len(error), 1)
        )

    def _is_causal(self) -> bool:
        is_causal = not (self.training and torch.is_grad_enabled())
        if self._was_causal and not is_causal and ModuleTracker().is_bw:
            raise RuntimeError(
                "reentrant checkpointing runs the forward pass without gradients, where expert "
                "choice routes by another rule. Checkpoint with use_reentrant=False"
            )
        self._was_causal = is_causal
        return is_causal

    def _pick(
        self, scores: Tensor, round_index: int, tokens: _Tokens, chosen: Tensor, is_causal: bool
    ) -> Tensor:
        if not round_index:
            return torch.ones_like(scores, dtype=torch.bool)
        if is_causal:
            return scores > 0
        quotas = (tokens.lengths * (self.rounds - round_index) // self.rounds).clamp(min=1)
        rows = tokens.rows[chosen]
        # A NaN goes first, so that it shows in the loss. CUDA would sort it by its sign bit.
        scores = scores.nan_to_num(nan=torch.inf, posinf=torch.inf, neginf=-torch.inf)
        # By sequence, and within it by falling score. Ties go to the earlier token.
        order = scores.argsort(descending=True, stable=True)
        order = order[rows[order].argsort(stable=True)]
        ranks = torch.arange(len(rows), device=rows.device) - torch.searchsorted(rows, rows)
        return torch.empty_like(scores, dtype=torch.bool).index_put_((order,), ranks < quotas[rows])


class TokenChoiceRouter(nn.Module):
    """Each token picks its depth before the loop, from its own state alone, so it is causal.

    With p = softmax(scores), a token runs 1 + argmax(p) rounds and becomes its input plus max(p)
    times its final state. The loss is `balance_weight` * rounds * sum(share of tokens * mean p),
    plus `z_weight` * mean(logsumexp(scores)²).
    """

    def __init__(
        self, hidden_size: int, rounds: int, *, balance_weight: float = 0.1, z_weight: float = 0.001
    ) -> None:
        super().__init__()
        self.rounds = as_rounds("rounds", rounds)
        self.balance_weight = as_float("balance_weight", balance_weight)
        self.z_weight = as_float("z_weight", z_weight)
        self.score = nn.Linear(as_size("hidden_size", hidden_size), rounds, bias=False)

    def forward(self, state: Tensor, block: Block, mask: Tensor | None = None) -> RouterResult:
        """As `ExpertChoiceRouter.forward`."""
        tokens = _Tokens(state, mask, self.score.in_features, self.rounds)
        final = routed = tokens.packed
        scores = _widen(self.score(routed))
        probs = scores.softmax(1)
        chosen_prob, index = probs.max(1)
        chosen = torch.arange(len(routed), device=state.device)
        for round_index in range(self.rounds):
            if round_index:
                kept = (index[chosen] >= round_index).nonzero()[:, 0]
                routed, chosen = routed[kept], chosen[kept]
            if _can_stop(chosen):
                break
            routed = tokens.run(block, routed, round_index, chosen)
            final = _replace_rows(final, chosen, routed) if round_index else routed

        count = max(len(index), 1)
        shares = functional.one_hot(index, self.rounds).sum(0).to(probs.dtype) / count
        balance = self.rounds * (shares * probs.sum(0)).sum() / count
        z_loss = scores.logsumexp(1).square().sum() / count
        loss = self.balance_weight * balance + self.z_weight * z_loss
        return tokens.result(tokens.packed + chosen_prob[:, None] * final, index, loss)
