"""`record_choices` and `choose`, against a forward call for each choice."""

import random

import fastexit as fx
import pytest
import torch
from fastexit import policies
from fastexit.looped import prefix_tree
from fastexit.models import choices as module
from torch import nn
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

from tests.models.by_hand import RULES, tiny_model
from tests.models.families import sandwich


class Block(nn.Module):
    def __init__(self, window):
        super().__init__()
        self.qkv, self.window = nn.Linear(16, 32), window

    def forward(self, x, ctx):
        query, key, value = self.qkv(x).view(-1, 8, 4).split([4, 2, 2], 1)
        return (x + ctx.attend(0, query, key, value, window=self.window).flatten(1)).tanh()


class Sandwich(fx.LoopedModel):
    """Attention in every stage, windows, and a state of two tensors."""

    def __init__(self, cache_rule="full"):
        super().__init__(rounds=4, cache_rule=cache_rule, max_positions=40)
        self.embed, self.place = nn.Embedding(64, 16), nn.Embedding(40, 16)
        self.first, self.middle, self.last = Block(None), Block(3), Block(5)
        self.gate, self.lm_head = nn.Linear(16, 1), nn.Linear(16, 64)
        self.dropout, self.tokens = nn.Dropout(), {"prelude": 0, "round": 0, "coda": 0}
        self.double().eval()

    def run_prelude(self, ids, ctx):
        self.tokens["prelude"] += len(ids)
        x = self.first(self.dropout(self.embed(ids)) + self.place(ctx.positions), ctx)
        return x, x

    def run_round(self, state, ctx):
        self.tokens["round"] += len(state[0])
        return self.middle(3 * state[0].roll(1, 1) + state[1], ctx), state[1]

    def run_coda(self, state, ctx):
        self.tokens["coda"] += len(state[0])
        return 4 * self.last(state[0], ctx)

    def exit_signals(self, state):
        return fx.Signals(gate_logits=4 * self.gate(state[0])[:, 0])


def make_questions(count=12):
    """Few different tokens, so that prompts and choices often start alike, or are equal."""
    draw = random.Random(0)

    def text(most):
        return [draw.randrange(3) for _ in range(draw.randint(1, most))]

    prompts = [text(draw.choice([2, 20])) for _ in range(count)]
    choices = [[text(4) for _ in range(draw.randint(2, 5))] for _ in range(count)]
    choices = [[list(one) for one in dict.fromkeys(map(tuple, [*own, [9]]))] for own in choices]
    return prompts, choices, [draw.randrange(len(own)) for own in choices]


@torch.no_grad()
def scored_alone(model, prompt, choice, rounds):
    run = model(torch.tensor([prompt + choice]), max_rounds=rounds)
    chances = run.logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    return chances[torch.arange(len(choice)), :, choice].sum(0), run


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(module, "BATCH_TOKENS", 50)
    monkeypatch.setattr(prefix_tree, "MASK_ROWS", 7)


@pytest.mark.parametrize("rule", [*RULES, "ouro"])
def test_every_round_is_that_of_each_choice_alone(device, rule):
    model = tiny_model() if rule == "ouro" else Sandwich(rule)
    questions = make_questions()
    data = model.to(device).record_choices(*questions, max_rounds=5)
    model.cpu()
    for row, (prompt, choices, answer) in enumerate(zip(*questions, strict=True)):
        alone = [scored_alone(model, prompt, choice, 5) for choice in choices]
        scores = torch.stack([score for score, _ in alone], 1)
        expected = vars(fx.reference.readout_signals(scores, scores.roll(1, 0)))
        expected["kl"][0] = torch.nan
        for name in ("gate_logits", "distance", "relative_change", "cosine"):
            expected[name] = getattr(alone[0][1].signals, name)[0, len(prompt) - 1]
        found = {name: getattr(data.signals, name)[row].cpu() for name in expected}
        assert_close(found, expected, equal_nan=True)
        loss = cross_entropy(scores, torch.tensor([answer] * 5), reduction="none")
        assert_close(data.loss[row].cpu(), loss)
        assert data.correct[row].tolist() == (scores.argmax(1) == answer).tolist()
    assert data.choices.tolist() == [len(own) for own in questions[1]]


def test_what_questions_share_is_read_once():
    model, shots = Sandwich(), list(range(20))
    model.record_choices([[*shots, 30, 31], [*shots, 40]], [[[1], [2], [3, 4]]] * 2, [0, 1])
    assert model.tokens == {"prelude": 25, "round": 4 * 25, "coda": 4 * 25}


def test_a_hooked_head_tensors_and_training_mode():
    model, (prompts, choices, answers) = Sandwich(), make_questions()
    expected = model.record_choices(prompts, choices, answers)
    model.lm_head.weight.data *= 2
    model.lm_head.bias.data *= 2
    model.lm_head.register_forward_hook(lambda _, __, logits: logits / 2)
    given = [torch.tensor(one) for one in prompts], choices, torch.tensor(answers)
    found = model.train().record_choices(*given)
    assert_close(found.loss, expected.loss)
    assert model.dropout.training and not found.loss.requires_grad


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("kind", ["gate", "entropy", "kl", "distance", "patience"])
def test_a_rule_runs_as_it_was_recorded(rule, kind):
    model, questions = Sandwich(rule), make_questions(20)
    signals = model.record_choices(*questions).signals
    policy = {
        "gate": policies.CdfThreshold(0.6),
        "entropy": policies.EntropyBelow(signals.entropy.mean().item()),
        "kl": policies.KlBelow(signals.kl.nanquantile(0.4).item() * 1.001),
        "distance": policies.DistanceBelow(signals.distance.nanmean().item()),
        "patience": policies.Patience(1),
    }[kind]
    whole, index = dict(model.tokens), policy.decide(signals)
    found = model.choose(*questions[:2], policy=policy)
    assert index.unique().numel() > 1 and found.index.equal(index)
    assert found.answer.equal(signals.answer.gather(1, index[:, None])[:, 0])
    assert model.tokens["round"] < 2 * whole["round"]


def test_a_fixed_depth_runs_the_coda_once():
    model, questions = Sandwich(), make_questions()
    for depth, options in (2, {"policy": policies.FixedDepth(2)}), (4, {}):
        model.tokens = dict.fromkeys(model.tokens, 0)
        found = model.choose(*questions[:2], **options)
        assert (
            model.tokens["round"] == depth * model.tokens["coda"] == depth * model.tokens["prelude"]
        )
        assert found.answer.equal(model.record_choices(*questions).signals.answer[:, depth - 1])
    with pytest.raises(TypeError, match="hindsight"):
        model.choose(*questions[:2], policy=policies.MostConfident())


@pytest.mark.parametrize(
    "prompt, choices, answer, message",
    [
        ([], [[1], [2]], 0, "the prompt of question 1 is empty"),
        ([1], [[1], []], 0, "choice 1 of question 1 is empty"),
        ([1], [[1]], 0, "question 1 must have at least two choices"),
        ([1], [1, 2], 0, "choice 0 of question 1, as token ids, must be a list"),
        ("Why?", [[1], [2]], 0, "the prompt of question 1, as token ids, must be a list"),
        ([1], [[1], [64]], 0, "each token of choice 1 of question 1 must be from 0 to 63"),
        ([1.0], [[1], [2]], 0, "each token of the prompt of question 1 must be an int"),
        ([1], [[1], [2]], 2, "the answer of question 1 must be from 0 to 1, got 2"),
        ([1], [[1], [2]], -1, "the answer of question 1 must be from 0 to 1, got -1"),
        ([1], [[1], [2]], "B", "the answer of question 1 must be an int"),
        ([1] * 40, [[1], [2, 3]], 0, "question 1 needs 41 positions"),
    ],
)
def test_an_error_names_the_question(prompt, choices, answer, message):
    model = Sandwich()
    with pytest.raises((TypeError, ValueError), match=message):
        model.record_choices([[5], prompt], [[[1], [2]], choices], [0, answer])
    assert model.tokens["prelude"] == 0


def test_lists_of_other_lengths():
    for given, message in [
        (([], [], []), "at least one question"),
        (([[1]], [], [0]), "choices must have an entry for each of 1 prompts, got 0"),
        (([[1]], [[[1], [2]]], [0, 1]), "answers must have an entry"),
    ]:
        with pytest.raises(ValueError, match=message):
            Sandwich().record_choices(*given)


def test_nan_is_no_answer():
    model = Sandwich()
    model.lm_head.weight.data[3] = torch.nan
    with pytest.raises(ValueError, match="NaN at round 1 of question 0"):
        model.record_choices([[5]], [[[1], [2]]], [0])
    with pytest.raises(ValueError, match="NaN at round 4 of question 0"):
        model.choose([[5]], [[[1], [2]]])


@pytest.mark.filterwarnings("ignore")
def test_a_scale_that_rows_share_does_not_reach_other_questions():
    model = torch.ao.quantization.quantize_dynamic(tiny_model().float(), {nn.Linear})
    questions = make_questions(5)
    alone = [model.record_choices([x], [y], [z]).loss for x, y, z in zip(*questions, strict=True)]
    assert model.record_choices(*questions).loss.equal(torch.cat(alone))
    ids = torch.randint(64, (3, 5))
    assert model.record(ids).loss.equal(torch.cat([model.record(x[None]).loss for x in ids]))


def test_a_generator_fixes_a_random_start_state(device):
    model, questions = sandwich(device, noise=5.0), make_questions()

    def seeded(seed):
        return {"generator": torch.Generator().manual_seed(seed)}

    before = torch.get_rng_state()
    data, same, other = (model.record_choices(*questions, **seeded(k)) for k in (0, 0, 1))
    assert data.loss.equal(same.loss) and not data.loss.equal(other.loss)
    assert torch.get_rng_state().equal(before)
    policy = policies.EntropyBelow(data.signals.entropy.mean().item())
    chosen = model.choose(*questions[:2], policy=policy, **seeded(0))
    assert chosen.index.equal(policy.decide(data.signals))
    assert not chosen.index.equal(policy.decide(other.signals))
    with pytest.raises(TypeError, match=r"generator must be a torch\.Generator"):
        model.record_choices(*questions, generator=0)
