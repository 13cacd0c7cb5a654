"""`labels=`, packed documents, recomputed layers and the compiled forward pass."""

from dataclasses import replace
from functools import partial

import fastexit as fx
import pytest
import torch
import torch.distributed as dist
from fastexit import policies
from fastexit.models import LoopedDecoder
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import cross_entropy
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from benchmarks.memory import peak_bytes
from tests.models.by_hand import RULES, TINY, padded_prompts, tiny_model
from tests.ranks import run_on_ranks

GATE = policies.CdfThreshold(0.6)


def gradients(model, loss):
    found = torch.autograd.grad(loss, list(model.parameters()))
    return dict(zip(dict(model.named_parameters()), found, strict=True))


def with_holes(device="cpu"):
    ids, mask = padded_prompts([9, 1, 6], device)
    mask[0, 4] = mask[2, -1] = False
    labels = torch.randint(64, ids.shape, device=device)
    labels[0, 2] = -100
    return ids, mask, labels


def summed_by_hand(model, ids, labels, rule, policy):
    """Of one document, from its logits: entropy weight 0.1 and round cost 0.02."""
    found, total = model(ids[None], policy=policy, cache_rule=rule), 0
    for token, label in enumerate(labels[1:]):
        reach, last = 1, 3 if rule == "full" else int(found.index[0, token])
        for k in range(last + 1 if label != -100 else 0):
            mass = reach * (found.gate_logits[0, token, k].sigmoid() if k < last else 1)
            reach, mass = reach - mass, torch.as_tensor(mass, dtype=torch.float64)
            loss = cross_entropy(found.logits[0, token, k], label)
            total = total + mass * (loss + 0.1 * mass.log() + 0.02 * (k + 1))
    return total


@pytest.mark.parametrize("rule", RULES)
def test_the_loss_and_its_gradients(device, rule):
    model, (ids, mask, labels) = tiny_model(device), with_holes(device)
    model.objective = {"exit_entropy_weight": 0.1, "round_cost": 0.02}
    found = model(ids, mask, labels=labels, policy=GATE, cache_rule=rule)
    rows = [(ids[row, mask[row]], labels[row, mask[row]]) for row in range(3)]
    expected = sum(summed_by_hand(model, *row, rule, GATE) for row in rows) / 10
    assert found.logits is None and found.index[mask].unique().numel() > 2
    assert_close(found.loss, expected)
    assert_close(gradients(model, found.loss), gradients(model, expected))


@pytest.mark.parametrize("rule", ["full", "copy_exit"])
def test_the_losses_of_the_rounds_and_the_logits_on_request(rule):
    model, ids = tiny_model(), torch.randint(64, (2, 6))
    found = model(ids, labels=ids, logits=True, policy=GATE, cache_rule=rule)
    targets = ids[:, 1:, None].expand(-1, -1, 4)
    expected = cross_entropy(found.logits[:, :-1].movedim(-1, 1), targets, reduction="none")
    assert_close(found.round_losses[:, :-1], expected, equal_nan=True)
    assert not found.round_losses[:, -1].any() and not found.round_losses.requires_grad
    assert found[0] is found["loss"] is found.loss and found[1] is found.logits


def test_a_prior_and_a_scheduled_weight():
    model, ids = tiny_model(), torch.randint(64, (2, 6))
    prior = fx.losses.geometric_prior(0.3, 4)
    model.objective = {"prior": prior, "prior_weight": torch.tensor(0.5)}
    found = model(ids, labels=ids)
    losses, gates = found.round_losses[:, :-1], found.gate_logits[:, :-1]
    assert_close(found.loss, fx.losses.expected_loss(losses, logits=gates, **model.objective))
    model.objective = {"entropy_weight": 0.1}
    with pytest.raises(ValueError, match=r"'exit_entropy_weight', .* got 'entropy_weight'"):
        model(ids, labels=ids)


@pytest.mark.parametrize("exits", [False, True])
def test_without_a_gate_the_last_round_is_trained(exits):
    config = LoopedDecoder.from_pretrained(TINY.with_name("nanbeige-tiny")).config
    model = LoopedDecoder(replace(config, rounds=3, skip_loop_final_norm=True)).double()
    ids = torch.randint(64, (2, 7))
    policy = policies.EntropyBelow(model(ids).signals.entropy.median().item()) if exits else None
    found = model(ids, labels=ids, logits=True, policy=policy, cache_rule="copy_exit")
    chosen = model.lm_head(fx.select_states(found.states, found.index))
    expected = cross_entropy(chosen[:, :-1].transpose(1, 2), ids[:, 1:])
    assert (found.index.unique().numel() > 1) == exits
    assert_close([found.loss, found.round_losses.nansum() / 12], [expected] * 2)
    ours = torch.autograd.grad(found.loss, list(model.parameters()), retain_graph=True)
    assert_close(ours, tuple(gradients(model, expected).values()))
    model.objective["round_cost"] = 0.1
    with pytest.raises(ValueError, match="round_cost needs an exit gate"):
        model(ids, labels=ids)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("shape", [(2, 5), (2, 1), (2, 0), (0, 3)], ids=str)
@pytest.mark.parametrize("count", [None, torch.tensor(0)], ids=["mean", "sum"])
def test_nothing_to_learn(rule, shape, count):
    model, ids = tiny_model(), torch.randint(64, shape)
    model.objective["exit_entropy_weight"] = 0.1
    options = {"policy": GATE, "cache_rule": rule, "num_items_in_batch": count}
    loss = model(ids, ids >= 0, labels=ids * 0 - 100, position_ids=ids * 0, **options).loss
    assert loss == 0 and not any(grad.any() for grad in gradients(model, loss).values())


@pytest.mark.parametrize(
    "name, values, message",
    [
        ("labels", [[1, -1, 2]], r"labels must be in \[0, 64\), or -100, got -1 at \[0, 1\]"),
        ("labels", [[1, 2, 64]], r"got 64 at \[0, 2\]"),
        ("labels", [[1, 2]], r"labels must have the shape of input_ids, \[1, 3\]"),
        ("labels", [[1.0, 2, 3]], "labels must have one of the dtypes"),
        ("position_ids", [[0, -1, 0]], r"position_ids must be in \[0, 65536\)"),
        ("position_ids", [[0, 1, 65536]], "max_positions"),
        ("position_ids", [[2, 3, 2]], r"may fall only to 0, .* got 2 at \[0, 2\]"),
        ("position_ids", [0, 1, 2], "position_ids must have the shape"),
    ],
)
def test_bad_input(name, values, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tiny_model()(torch.tensor([[1, 2, 3]]), **{name: torch.tensor(values)})


def test_the_count_of_labels():
    model, ids = tiny_model(), torch.randint(64, (1, 3))

    def loss_over(count):
        return model(ids, labels=ids, num_items_in_batch=count).loss

    for half in (0.5, torch.tensor(0.5), torch.tensor([0.5])):
        assert_close(loss_over(half), 4 * loss_over(None))
    for bad in (-3, torch.tensor(-3), float("nan"), "3", torch.tensor([5, 6])):
        with pytest.raises((TypeError, ValueError), match="num_items_in_batch must be"):
            loss_over(bad)


def test_loss_scaling(device):
    model = LoopedDecoder.from_pretrained(TINY, device=device)
    ids = torch.randint(64, (8, 32), device=device)
    expected = gradients(model, model(ids, labels=ids).loss)
    tripled = gradients(model, 3 * model(ids, labels=ids).loss)
    assert_close(tripled, {name: 3 * grad for name, grad in expected.items()})
    with torch.autocast(device, torch.float16):
        loss = model(ids, labels=ids).loss
    scaled = gradients(model, torch.amp.GradScaler(device, 65536.0).scale(loss))
    for name, grad in expected.items():
        assert (scaled[name] / 65536 - grad).norm() < 0.05 * grad.norm(), name


def packed(lengths, device="cpu"):
    return torch.cat([torch.arange(length, device=device) for length in lengths])


@pytest.mark.parametrize("rule", RULES)
def test_packed_documents_are_each_alone(device, rule):
    model, lengths = tiny_model(device), [[9, 1, 3, 4], [2, 13]]
    ids = torch.randint(64, (2, 17), device=device)
    mask = torch.ones_like(ids, dtype=torch.bool)
    mask[1, 0] = mask[1, 7] = False
    positions = torch.zeros_like(ids).masked_scatter(mask, packed(lengths[0] + lengths[1], device))
    run = partial(model, policy=GATE, cache_rule=rule, logits=True)
    found = run(ids, mask, labels=ids, position_ids=positions)
    alone = [
        run(one[None], labels=one[None], num_items_in_batch=32 - 6)
        for one in ids[mask].split(lengths[0] + lengths[1])
    ]
    assert_close(found.logits[mask], torch.cat([x.logits[0] for x in alone]), equal_nan=True)
    assert_close(found.loss, total := sum(x.loss for x in alone))
    assert_close(gradients(model, found.loss), gradients(model, total))


@torch.no_grad()
def test_positions_turn_the_heads_and_bound_the_length():
    model = tiny_model()
    model.config, ids = replace(model.config, max_positions=6), torch.randint(64, (2, 8))
    assert model(ids, position_ids=packed([6, 2])[None]).logits.isfinite().all()
    plain, later, spread = (
        model(ids[:, :3], position_ids=torch.tensor([row])).logits
        for row in ([0, 1, 2], [3, 4, 5], [0, 1, 5])
    )
    assert_close(later, plain)
    assert (spread - plain)[:, 2].abs().max() > 0.01


def test_short_documents_beside_a_long_one_cost_no_more_than_it():
    model, ids = tiny_model(), torch.randint(64, (1, 600))
    whole, mixed = (
        peak_bytes(partial(model, ids, labels=ids, position_ids=packed(lengths)[None]), "cpu")
        for lengths in ([600], [300] + [2] * 150)
    )
    assert mixed < 1.3 * whole


@pytest.mark.parametrize("rule", RULES)
def test_recomputed_layers(rule):
    model, (ids, mask, labels) = tiny_model(), with_holes()
    calls = []
    model.model.layers[1].register_forward_pre_hook(lambda *_: calls.append(1))

    def train():
        calls.clear()
        model.zero_grad()
        model(ids, mask, labels=labels, policy=GATE, cache_rule=rule).loss.backward()
        return [weight.grad for weight in model.parameters()], len(calls)

    expected, count = train()
    model.gradient_checkpointing_enable({"use_reentrant": True})
    assert_close(train(), (expected, 2 * count))
    model.gradient_checkpointing_enable(every_n_layers=2)
    assert_close(train(), (expected, count))
    model.gradient_checkpointing_disable()

    layer = model.model.layers[1]
    model.model.layers[1] = checkpoint_wrapper(layer)
    assert_close(train(), (expected, 2 * count))
    model.model.layers[1] = checkpoint_wrapper(layer, checkpoint_fn=checkpoint, use_reentrant=True)
    if rule in ("full", "skip"):
        assert_close(train(), (expected, 2 * count))
    else:
        with pytest.raises(RuntimeError, match="use_reentrant=False"):
            train()


def small_model(device="cpu"):
    """Tracing takes time for each layer of each round."""
    model = LoopedDecoder(replace(tiny_model().config, layers=1, rounds=3)).to(device).double()
    model.load_state_dict(tiny_model().state_dict(), strict=False)
    model.objective["exit_entropy_weight"] = 0.1
    return model


@pytest.mark.parametrize(
    "rule, given",
    [
        ("full", "logits"),
        ("full", "attention_mask"),
        ("copy_exit", "attention_mask position_ids recomputed"),
        ("skip", "position_ids"),
        ("share_first", "attention_mask position_ids"),
    ],
)
def test_one_graph_for_any_batch_of_a_shape(device, rule, given):
    torch.compiler.reset()
    model, graphs = small_model(device), []
    if "recomputed" in given:
        model.gradient_checkpointing_enable()
    compiled = torch.compile(model, fullgraph=True, backend=lambda x, _: graphs.append(x) or x)
    for lengths in ([5, 1, 2, 4], [12]):
        ids = torch.randint(64, (3, 12), device=device)
        mask = torch.rand(3, 12, device=device) < 0.8
        offered = {"attention_mask": mask, "position_ids": packed(lengths, device).repeat(3, 1)}
        options = {name: x for name, x in (offered | {"logits": True}).items() if name in given}
        options |= {"labels": ids, "policy": GATE, "cache_rule": rule}
        options["num_items_in_batch"] = {"copy_exit": 30, "skip": mask.sum()}.get(rule)
        ids = ids.where(mask, -100) if "attention_mask" in given else ids.clone()
        found, expected = compiled(ids, **options), model(ids, **options)
        for name in ("loss", "index", "states", "gate_logits", "round_losses"):
            assert_close(getattr(found, name), getattr(expected, name), equal_nan=True)
        assert_close(gradients(model, found.loss), gradients(model, expected.loss))
    assert len(graphs) == 1


def train_sharded(rank, ids, mask, labels):
    model, mesh = tiny_model(), init_device_mesh("cpu", (2,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    model.gradient_checkpointing_enable()
    options = {"policy": GATE, "cache_rule": "copy_exit", "group": dist.group.WORLD}
    own = slice(rank, rank + 1) if rank else slice(0, None, 2)
    model(ids[own], mask[own], labels=labels[own], num_items_in_batch=10, **options).loss.backward()
    return [2 * weight.grad.full_tensor() for weight in model.parameters()]


def test_under_fsdp_with_a_rank_that_has_nothing_to_learn():
    model, (ids, mask, labels) = tiny_model(), with_holes()
    loss = model(ids, mask, labels=labels, policy=GATE, cache_rule="copy_exit").loss
    expected = list(gradients(model, loss).values())
    assert_close(run_on_ranks(train_sharded, ids, mask, labels), [expected] * 2)
