"""`LoopedDecoder.trajectory` against the published code's output and the uncached reference."""

from itertools import combinations

import fastexit as fx
import pytest
import torch
import torch.distributed as dist
from fastexit import policies
from fastexit.models import LoopedDecoder
from safetensors.torch import load_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

from tests.models.by_hand import RULES, TINY, padded_prompts, run_by_hand, tiny_model
from tests.ranks import run_on_ranks

GATE = policies.CdfThreshold(0.6)


@pytest.fixture
def expected(device):
    return load_file(TINY / "expected.safetensors", device)


@torch.no_grad()
def test_reproduces_the_published_code(device, expected):
    model, ids = LoopedDecoder.from_pretrained(TINY, device=device), expected["input_ids"]
    found = model.trajectory(ids)
    close = {"rtol": 1e-4, "atol": 1e-4}
    assert_close(found.logits, expected["round_logits"], **close)
    assert_close(found.gate_logits, expected["gate_logits"], **close)
    weighted = fx.mix_states(found.logits, fx.exit_mass(logits=found.gate_logits))
    assert_close(weighted, expected["logits_weighted"], **close)
    for threshold in (0.5, 0.8):
        index = model.trajectory(ids, policy=policies.CdfThreshold(threshold)).index
        assert index.equal(expected[f"index_threshold_{threshold}"])
        chosen = fx.select_states(found.logits, index)
        assert_close(chosen, expected[f"logits_threshold_{threshold}"], **close)
    assert model.generate(ids, 10).tokens.equal(expected["greedy_full_depth"])


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16(device, expected, rule, autocast):
    model = LoopedDecoder.from_pretrained(
        TINY, dtype=None if autocast else torch.bfloat16, device=device
    )
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        found = model.trajectory(expected["input_ids"], policy=GATE, cache_rule=rule)
        made = model.generate(expected["input_ids"], 3, policy=GATE, cache_rule=rule)
    first = expected["round_logits"][:, :, 0]
    assert found.logits.dtype == torch.bfloat16 and made.index.min() >= 0
    assert (found.logits[:, :, 0] - first).norm() < 0.05 * first.norm()


@pytest.mark.parametrize("rule", RULES)
def test_values_and_gradients_equal_one_sequence_at_a_time(device, rule):
    model, (ids, mask) = tiny_model(device), padded_prompts([9, 1, 6], device)
    mask[0, 4] = mask[2, -1] = False
    found = model.trajectory(ids, mask, policy=GATE, cache_rule=rule)
    ours = theirs = 0
    for row in range(3):
        logits, index = run_by_hand(model, ids[row, mask[row]].cpu(), rule, GATE)
        ran = (torch.arange(4) <= index[:, None]) | (rule == "full")
        own = found.logits[row, mask[row]].cpu()
        assert found.index[row, mask[row]].tolist() == index.tolist()
        assert_close(own[ran], logits[ran])
        assert own[~ran].isnan().all()
        ours, theirs = ours + own[ran].sin().sum(), theirs + logits[ran].sin().sum()
    assert found.index[mask].unique().numel() > 2
    assert (found.index[~mask] == -1).all() and not found.logits[~mask].any()
    assert GATE.decide(found.signals)[mask].equal(found.index[mask])
    weights = [x for name, x in model.named_parameters() if "exit_gate" not in name]
    assert_close(torch.autograd.grad(ours, weights), torch.autograd.grad(theirs, weights))


@torch.no_grad()
def test_the_rules_give_different_trajectories():
    model, ids = tiny_model(), torch.randint(64, (4, 12))
    found = [model.trajectory(ids, policy=GATE, cache_rule=rule).logits for rule in RULES]
    for first, second in combinations(found, 2):
        assert_close(first[:, :, 0], second[:, :, 0])
        assert (first - second).nan_to_num().abs().max() > 0.1


@torch.no_grad()
def test_signals():
    model, ids = tiny_model(), torch.randint(64, (2, 5))
    found = model.trajectory(ids, max_rounds=6)
    logs, states = found.logits.log_softmax(-1), found.states
    assert found.signals.answer.equal(logs.argmax(-1)) and (found.index == 5).all()
    assert_close(found.signals.kl[..., 1:], -(logs[:, :, :-1].exp() * logs.diff(dim=2)).sum(-1))
    assert_close(found.signals.distance[..., 1:], states.diff(dim=2).norm(dim=-1))
    assert found.signals.kl[..., 0].isnan().all() and found.signals.cosine[..., 0].isnan().all()

    model.lm_head.register_forward_hook(lambda *_: pytest.fail("the readout ran"))
    lean = model.trajectory(ids, logits=False, max_rounds=6)
    assert lean.logits is lean.signals.entropy is None and lean.states.equal(states)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("shape", [(0, 3), (2, 0)])
def test_nothing_to_run(shape, rule):
    found = tiny_model().trajectory(torch.zeros(shape).long(), policy=GATE, cache_rule=rule)
    assert found.logits.shape == (*shape, 4, 64) and found.index.shape == shape


def test_it_trains():
    shape = {"vocab_size": 8, "hidden_size": 16, "mlp_size": 32, "layers": 1, "heads": 2}
    model = LoopedDecoder(fx.models.DecoderConfig(**shape, rounds=2, tie_embeddings=True))
    optimizer, ids = torch.optim.Adam(model.parameters(), 0.02), torch.arange(17)[None] % 8
    for _ in range(40):
        found = model(ids[:, :-1])
        losses = -found.logits.log_softmax(-1)[0, torch.arange(16), :, ids[0, 1:]]
        optimizer.zero_grad()
        (fx.exit_mass(logits=found.gate_logits[0]) * losses).mean().backward()
        optimizer.step()
    assert all(weight.grad.any() for weight in model.parameters())
    assert model.generate(ids[:, :3], 14, policy=GATE).tokens.equal(ids)


def train(model, ids, mask, rule, group=None):
    found = model.trajectory(ids, mask, policy=GATE, cache_rule=rule, group=group)
    (found.logits.nan_to_num().sin().sum() + found.gate_logits.nansum()).backward()


def train_sharded(rank, ids, mask, rule):
    model, mesh = tiny_model(), init_device_mesh("cpu", (2,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    train(model, ids[rank, None], mask[rank, None], rule, dist.group.WORLD)
    return [2 * weight.grad.full_tensor() for weight in model.parameters()]


@pytest.mark.parametrize("rule", ["copy_exit", "share_first"])
def test_ranks_that_want_different_depths_train_under_fsdp(rule):
    model, (ids, mask) = tiny_model(), padded_prompts([1, 12])
    ids[0, -1] = model.trajectory(torch.arange(64)[:, None], policy=GATE).index.argmin()
    depths = model.trajectory(ids, mask, policy=GATE, cache_rule=rule).index.amax(1)
    assert depths[0] < depths[1]
    train(model, ids, mask, rule)
    for grads in run_on_ranks(train_sharded, ids, mask, rule):
        assert_close(grads, [weight.grad for weight in model.parameters()])


@pytest.mark.parametrize("rule", RULES)
def test_selecting_the_exits_of_a_padded_trajectory(device, rule):
    model, (ids, mask) = tiny_model(device), padded_prompts([9, 1, 6], device)
    found = model.trajectory(ids, mask, policy=GATE, cache_rule=rule)
    # Padding is 0 already, which would hide a read of it.
    states = found.states.masked_fill(~mask[..., None, None], torch.nan)
    selected = fx.select_states(states, found.index)
    assert found.index[~mask].eq(-1).all() and selected[~mask].eq(0).all()
    assert selected[mask].equal(states[mask][torch.arange(16), found.index[mask]])
    (grad,) = torch.autograd.grad(selected.sum(), states)
    assert grad.sum((2, 3)).equal(mask.double() * states.shape[-1])
