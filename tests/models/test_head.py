"""Heads that are not a plain weight give their own loss and signals, in chunks."""

from collections import namedtuple

import fastexit as fx
import pytest
import torch
from fastexit.models import head as heads
from fastexit.models.head import plain_weights, read_out
from fastexit.models.objective import token_loss
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from benchmarks.memory import peak_bytes
from tests.models.by_hand import tiny_model
from tests.ranks import run_on_ranks

HIDDEN, VOCABULARY, ROUNDS = 32, 50, 3
OBJECTIVE = {"exit_entropy_weight": 0.1, "round_cost": 0.02}
Packed = namedtuple("Packed", "states gate_logits")


class Adapted(nn.Linear):
    def __init__(self, dropout=0.0):
        super().__init__(HIDDEN, VOCABULARY)
        self.adapter = nn.Sequential(
            nn.Dropout(dropout), nn.Linear(HIDDEN, 2), nn.Linear(2, VOCABULARY)
        )

    def forward(self, x):
        return super().forward(x) + self.adapter(x)


def make_head(kind, vocabulary=VOCABULARY):
    head = Adapted() if kind == "adapted" else nn.Linear(HIDDEN, vocabulary)
    if kind == "hooked":
        head.register_forward_hook(lambda _, __, logits: 2 * (logits / 2).tanh())
    elif kind == "normalizing":
        head.register_forward_pre_hook(lambda _, x: x[0] / x[0].norm(dim=-1, keepdim=True))
    elif kind == "patched":
        head.forward = lambda x: nn.Linear.forward(head, x) / 8
    elif kind == "parametrized":
        nn.utils.parametrizations.weight_norm(head)
    elif kind == "spectral":
        nn.utils.spectral_norm(head).eval()
    elif kind == "sequence":
        head = nn.Sequential(head, nn.Tanh())
    elif kind == "torchao":
        quantization = pytest.importorskip("torchao.quantization")
        quantization.quantize_(head, quantization.Int8WeightOnlyConfig())
    return head


KINDS = [
    "plain",
    "hooked",
    "normalizing",
    "patched",
    "parametrized",
    "spectral",
    "sequence",
    "adapted",
    "torchao",
]


def make_batch(tokens=300):
    states = torch.randn(tokens, ROUNDS, HIDDEN, requires_grad=True)
    gates = torch.randn(tokens, ROUNDS, requires_grad=True)
    targets = torch.randint(VOCABULARY, (tokens,)).masked_fill(torch.rand(tokens) < 0.2, -100)
    return states, gates, torch.randint(ROUNDS, (tokens,)), targets


def after_exit(last):
    return torch.arange(ROUNDS) > last[:, None]


def loss_of(head, states, gates, last, targets, count=None):
    states = states.masked_fill(after_exit(last)[..., None], torch.nan)
    gates = None if gates is None else gates.masked_fill(after_exit(last), torch.nan)
    packed = Packed(states, gates)
    return token_loss(head, packed, last, targets, {} if gates is None else OBJECTIVE, count)


def from_all_logits(head, states, gates, last, targets):
    logits = head(states).float().transpose(1, 2)
    losses = cross_entropy(logits, targets[:, None].expand(-1, ROUNDS), reduction="none")
    counted = targets != -100
    if gates is None:
        return losses.gather(1, last[:, None])[counted].mean(), losses
    options = {"mask": counted, "max_rounds": last + 1, **OBJECTIVE}
    return fx.reference.expected_loss(losses, logits=gates, **options), losses


def gradients(loss, head, *inputs):
    leaves = [x for x in (*head.parameters(), *inputs) if x is not None and x.requires_grad]
    return torch.autograd.grad(loss, leaves)


@pytest.mark.parametrize("has_gate", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_the_loss_is_that_of_the_heads_own_logits(kind, has_gate):
    head, (states, gates, last, targets) = make_head(kind), make_batch(400)
    gates = gates if has_gate else None
    loss, losses = loss_of(head, states, gates, last, targets)
    expected, all_losses = from_all_logits(head, states, gates, last, targets)
    assert_close(loss, expected)
    assert_close(gradients(loss, head, states, gates), gradients(expected, head, states, gates))
    unread = after_exit(last) if has_gate else torch.arange(ROUNDS) != last[:, None]
    all_losses = all_losses.masked_fill(unread & (targets != -100)[:, None], torch.nan)
    assert_close(losses, all_losses.detach(), equal_nan=True)
    assert (plain_weights(head) is not None) == (kind in ("plain", "parametrized"))


@pytest.mark.parametrize("kind", KINDS)
def test_the_readout_is_that_of_the_heads_own_logits(kind):
    head, (states, gates, last, targets) = make_head(kind), make_batch()
    logits, unrun = head(states).detach(), after_exit(last)
    expected = fx.reference.readout_signals(logits, logits.roll(1, 1))
    expected.kl[:, 0] = torch.nan
    given = states.masked_fill(unrun[..., None], torch.nan)
    found = read_out(head, given, targets)
    for name, values in vars(expected).items():
        values = values.masked_fill(unrun, -1 if name == "answer" else torch.nan)
        assert_close(getattr(found.signals, name), values, equal_nan=True)
    losses = from_all_logits(head, states, gates, last, targets)[1].detach()
    losses = losses.masked_fill(unrun & (targets != -100)[:, None], torch.nan)
    assert_close(found.loss, losses, equal_nan=True)
    assert not found.loss.requires_grad and read_out(head, given).loss is None
    assert read_out(head, given[:0], targets[:0]).loss.shape == (0, ROUNDS)
    with pytest.raises(ValueError, match="targets must be from 0 to 49"):
        read_out(head, given, targets + 200)


def test_a_model_with_a_hook_on_its_head():
    model, ids = tiny_model(), torch.randint(64, (2, 6))
    model.lm_head.register_forward_hook(lambda _, __, logits: logits / 8)
    found = model(ids, labels=ids, logits=True)
    targets = ids[:, 1:, None].expand(-1, -1, 4)
    losses = cross_entropy(found.logits[:, :-1].movedim(-1, 1), targets, reduction="none")
    assert_close(found.loss, fx.losses.expected_loss(losses, logits=found.gate_logits[:, :-1]))


def test_all_logits_are_never_held():
    head, (states, *rest) = make_head("hooked", 2000), make_batch(3000)
    all_logits = 3000 * ROUNDS * 2000 * 4
    assert peak_bytes(lambda: loss_of(head, states, *rest)[0].backward(), "cpu") < all_logits / 4
    assert peak_bytes(lambda: read_out(head, states, rest[-1]), "cpu") < all_logits / 4


def test_the_gradient_sees_the_dropout_that_the_loss_saw(monkeypatch):
    head, batch = Adapted(dropout=0.5), make_batch()

    def step():
        torch.manual_seed(1)
        loss = loss_of(head, *batch)[0]
        return loss, gradients(loss, head, *batch[:2])

    recomputed = step()
    monkeypatch.setattr(heads, "checkpoint", lambda run, *args, **_: run(*args))
    assert_close(recomputed, step())
    assert (recomputed[0] - loss_of(head.eval(), *batch)[0]).abs() > 1e-4


def test_under_autocast():
    head, batch = make_head("adapted"), make_batch()
    with torch.autocast("cpu", torch.bfloat16):
        loss, expected = loss_of(head, *batch)[0], from_all_logits(head, *batch)[0]
    assert_close(loss, expected, rtol=1e-4, atol=0)
    for found, wanted in zip(gradients(loss, head), gradients(expected, head), strict=True):
        assert (found - wanted).norm() < 0.02 * wanted.norm()


@pytest.mark.parametrize("kind", ["plain", "hooked", "adapted"])
def test_in_one_graph(kind):
    torch.compiler.reset()
    head, batch = make_head(kind), make_batch(100)
    compiled = torch.compile(loss_of, fullgraph=True, backend="aot_eager")
    loss, expected = compiled(head, *batch)[0], from_all_logits(head, *batch)[0]
    assert_close(loss, expected)
    assert_close(gradients(loss, head, *batch[:2]), gradients(expected, head, *batch[:2]))


class Headed(nn.Module):
    def __init__(self, kind):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head = nn.Linear(HIDDEN, HIDDEN), make_head(kind)

    def forward(self, states, *rest):
        return loss_of(self.head, self.body(states), *rest, 100)[0]


def step_on_ranks(rank, kind, layout, batch):
    model, mesh = Headed(kind), init_device_mesh("cpu", (2,))
    if layout == "ddp":
        wrapped = DistributedDataParallel(model)
    else:
        if layout == "own shard":
            fully_shard(model.head, mesh=mesh)
        wrapped = fully_shard(model, mesh=mesh)
    found = []
    for cut in (390, 400):  # In the second step, one rank has no token.
        model.zero_grad()
        wrapped(*(x[cut:] if rank else x[:cut] for x in batch)).backward()
        grads = [weight.grad for weight in model.parameters()]
        found.append([2 * (grad if layout == "ddp" else grad.full_tensor()) for grad in grads])
    return found


@pytest.mark.parametrize(
    "kind, layout",
    [("adapted", "ddp"), ("adapted", "root"), ("adapted", "own shard"), ("plain", "own shard")],
)
def test_on_ranks_with_different_numbers_of_tokens(kind, layout):
    batch, model = [x.detach() for x in make_batch(400)], Headed(kind)
    expected = list(gradients(model(*batch), model))
    found = run_on_ranks(step_on_ranks, kind, layout, batch, timeout=300)
    assert_close(found, [[expected] * 2] * 2)
