"""When expert choice may look at later tokens."""

import fastexit as fx
import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint


@pytest.mark.parametrize("training", [False, True])
def test_expert_choice_is_causal_wherever_it_does_not_train(training):
    router = fx.ExpertChoiceRouter(1, 2).train(training)
    torch.nn.init.ones_(router.score.weight)
    with torch.set_grad_enabled(not training):
        for later in (0.1, 9.0):
            routed = router(torch.tensor([[[0.5], [later]]]), lambda x, *_: x)
            assert routed.index.tolist() == [[1, 1]]


def test_expert_choice_refuses_to_recompute_by_another_rule():
    router, state = fx.ExpertChoiceRouter(2, 3), torch.randn(2, 8, 2, requires_grad=True)

    def forward(state):
        return router(state, lambda x, *_: x.sin()).state.sum()

    (expected,) = torch.autograd.grad(forward(state), state)
    checkpoint(forward, state, use_reentrant=False).backward()
    assert_close(state.grad, expected)
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        checkpoint(forward, state, use_reentrant=True).backward()
