"""A model of the user's own: its contract, its defaults, and torch's ways of training it."""

import fastexit as fx
import pytest
import torch
from fastexit import policies
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from examples.byte_model import held_out_text
from tests.engine.plain_loop import run_plainly
from tests.models.by_hand import RULES, padded_prompts, tiny_model, trained_model
from tests.models.families import Sandwich, sandwich
from tests.ranks import run_on_ranks

GATE, IDS = policies.CdfThreshold(0.7), torch.tensor([[5, 9, 2, 7], [1, 1, 3, 8]])
CALLS = {"forward": lambda x: x(IDS), "generate": lambda x: x.generate(IDS, 3, policy=GATE)}


def twice(_, state, ctx):
    heads = state[0].view(-1, 2, 8)
    return ctx.attend(0, heads, heads, heads) + ctx.attend(0, heads, heads, heads)


def attending(*shapes, layer=0, **options):
    def run_round(_, state, ctx):
        ctx.attend(layer, *(state[0].view(*shape) for shape in shapes), **options)
        return state

    return run_round


def in_some_rounds(self, state, ctx):
    return state if ctx.round_index.any() else Sandwich.run_round(self, state, ctx)


HEADS = (-1, 2, 8)


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(
    "name, method, message",
    [
        ("run_prelude", fx.LoopedModel.run_prelude, "must define run_prelude"),
        ("run_prelude", lambda s, ids, _: s.embed(ids)[None], r"\[\d, ...\].*got \[1, \d, 16\]"),
        ("run_prelude", lambda s, ids, _: (s.embed(ids), 3), r"got \(\[\d, 16\], int\)"),
        ("run_round", lambda _, state, __: state[0], "a state like the one that it gets"),
        ("run_round", lambda _, state, __: (state[0].add_(1), state[1]), "its input in place"),
        ("run_coda", lambda s, state, _: s.lm_head(state[0]), r"16\] for . tokens, which lm_head"),
        ("run_round", twice, "twice with layer 0"),
        (
            "run_round",
            in_some_rounds,
            r"same layer numbers, but one gave \[0, 1\] and another \[\]",
        ),
        (
            "run_round",
            attending((-1, 16), HEADS, HEADS),
            r"query must have shape \[\d, heads, size\]",
        ),
        ("run_round", attending(HEADS, (-1, 4, 4), HEADS), "key must have shape"),
        ("run_round", attending(HEADS, HEADS, (-1, 1, 16)), "value must have shape"),
        ("run_round", attending(HEADS, HEADS, HEADS, layer=-1), "layer of ctx.attend must be"),
        ("run_round", attending(HEADS, HEADS, HEADS, window=0), "window must be at least 1"),
        ("run_coda", lambda _, state, __: state, "run_coda must return a tensor"),
        ("exit_signals", lambda s, state: s.gate(state[0]), "must return fastexit.Signals"),
        ("exit_signals", lambda s, x: fx.Signals(gate_logits=s.gate(x[0])), "one value a token"),
        ("exit_signals", lambda _, x: fx.Signals(gate_probs=x[0][:, 0]), "may give gate_logits"),
    ],
)
def test_a_broken_contract_says_how(call, name, method, message):
    with pytest.raises((ValueError, TypeError, NotImplementedError), match=message):
        CALLS[call](type("Broken", (Sandwich,), {name: method})())


@pytest.mark.parametrize("call", [*CALLS.values(), fx.Engine, lambda model: model.record(IDS)])
def test_no_head(call):
    model = sandwich()
    del model.lm_head
    with pytest.raises(TypeError, match="Sandwich needs a module named lm_head"):
        call(model)


@pytest.mark.parametrize(
    "policy", [policies.FixedDepth(8), policies.EntropyBelow(1, min_rounds=8)], ids=str
)
def test_a_depth_beyond_the_loop(policy):
    model = sandwich()
    for call in (model, model.record, lambda ids, **x: model.generate(ids, 2, **x)):
        with pytest.raises(ValueError, match="pass max_rounds=8"):
            call(IDS, policy=policy)
    model.default_policy = policy
    with pytest.raises(ValueError, match="pass max_rounds=8"):
        model.generate(IDS, 2)
    assert model.generate(IDS, 2, policy=policy, max_rounds=8).index.eq(7).all()


def test_rounds_that_no_exit_can_reach_are_not_run():
    made = sandwich().generate(IDS, 5, policy=policies.FixedDepth(2), speculate=False)
    assert made.passes == 2 * 4 and made.index.eq(1).all()


def test_a_coda_runs_only_where_it_can_change_a_result():
    model, rows = sandwich(gate=False), []
    model.coda.register_forward_hook(lambda _, __, output: rows.append(len(output)))
    loss = model(IDS, labels=IDS).loss
    model.generate(IDS, 3, speculate=False)
    assert rows == [8, 8, 2, 2]
    assert_close(loss, model(IDS, labels=IDS, logits=True).loss)


def test_a_window_longer_than_one_mask():
    model, ids = sandwich(), torch.randint(64, (1, 300))
    assert_close(model(ids).logits[0], run_plainly(model, ids[0], "full")[0])


@pytest.mark.parametrize("rule", ["full", "copy_exit"])
def test_the_calibrated_limit_is_what_decoding_costs(rule):
    model = trained_model().float()
    model.cache_rule, ids = rule, held_out_text()[:6400].view(100, 64).clamp(max=127)

    def recorded(policy):
        return model.record(ids, policy=policy)

    data = recorded if rule == "copy_exit" else recorded(None)
    policy = fx.calibrate(policies.EntropyBelow, data, max_loss_increase=0.01)
    report, full = (fx.evaluate(x, recorded(x)) for x in (policy, policies.FixedDepth(4)))
    assert report.loss - full.loss < 0.01 and report.mean_rounds < 3.99

    def forced(row):
        return lambda given, scores: scores.index_fill(1, row[given.shape[1], None], 1e9)

    engine = fx.Engine(model, policy=policy, max_sequences=100)
    requests = [engine.add(row[:1], 63, logits_processor=forced(row)) for row in ids]
    engine.run()
    decoded = -sum(sum(request.logprobs) for request in requests) / 6300
    assert decoded == pytest.approx(report.loss, abs=1e-3)


def test_a_policy_decodes_only_under_the_rule_of_its_calibration(tmp_path):
    model = sandwich()
    calibrated = fx.calibrate(policies.EntropyBelow, model.record(IDS), max_mean_rounds=2)
    policies.AnyOf(calibrated).save(tmp_path / "policy.json")
    loaded, model.cache_rule = policies.load(tmp_path / "policy.json"), "copy_exit"
    for policy in (calibrated, loaded):
        with pytest.raises(ValueError, match="calibrated under the cache rule 'full'"):
            model.generate(IDS, 2, policy=policy)
        assert model.generate(IDS, 2, policy=policy, cache_rule="full").index.min() >= 0
    assert model.generate(IDS, 2, policy=calibrated.for_rule(None)).index.min() >= 0


def test_a_tied_model_of_ones_own_under_trainer_and_peft(tmp_path):
    import peft
    import transformers

    model = sandwich().float()
    model.vocab_size, model.device, model.lm_head.weight = 64, "cpu", model.embed.weight
    model.load_state_dict({k: x.clone() for k, x in model.state_dict().items()}, assign=True)
    assert model.lm_head.weight is model.embed.weight
    arguments = transformers.TrainingArguments(tmp_path, max_steps=1, report_to=[], use_cpu=True)
    data = [{"input_ids": row, "labels": row} for row in IDS]
    lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["query"])
    for wrap in (lambda x: x, lambda x: peft.get_peft_model(x, lora)):
        trainer = transformers.Trainer(wrapped := wrap(model), arguments, train_dataset=data)
        assert trainer.train().training_loss > 1
        trainer.save_model(tmp_path)
    assert wrapped.generate(IDS, 2).tokens.shape == (2, 6)
    assert {"model.safetensors", "adapter_model.safetensors"} < {x.name for x in tmp_path.iterdir()}


def test_a_recording_leaves_out_padding_and_keeps_documents_apart(monkeypatch):
    monkeypatch.setattr("fastexit.models.recording._TOKENS", 20)
    model, (ids, mask) = tiny_model(), padded_prompts([9, 1, 6, 4])
    data, run = model.record(ids, mask), model(ids, mask, labels=ids, logits=True)
    assert data.mask.sum(1).tolist() == [8, 0, 5, 3] and data.cache_rule == "full"
    assert_close(data.loss[data.mask], run.round_losses[data.mask])
    assert_close(data.signals.kl[data.mask], run.signals.kl[data.mask], equal_nan=True)
    assert data.correct[0, :-1].equal(run.signals.answer[0, :-1] == ids[0, 1:, None])
    joined = fx.record(lambda batch: model.record(*batch), [(ids, mask)] * 2, progress=False)
    assert joined.cluster.unique().numel() == 6
    packed = model.record(IDS, position_ids=torch.tensor([[0, 1, 0, 1]]))
    assert packed.mask.sum() == packed.cluster.unique().numel() == 4


def test_recording_and_decoding_have_no_dropout_and_leave_the_mode_alone():
    model = sandwich()
    expected, tokens = model.record(IDS).loss, model.generate(IDS, 9).tokens
    model.core[0].mlp.append(torch.nn.Dropout(0.5))
    assert_close(model.train().record(IDS).loss, expected)
    assert model.generate(IDS, 9).tokens.equal(tokens)
    assert all(module.training for module in model.modules())


@pytest.mark.parametrize("rule", RULES)
def test_autocast(rule):
    model = sandwich(cache_rule=rule).float()
    expected = model(IDS, labels=IDS, policy=GATE).loss
    with torch.autocast("cpu", torch.bfloat16):
        assert model.generate(IDS, 6, policy=GATE).index.min() >= 0
        model.record(IDS, policy=GATE)
        loss = model(IDS, labels=IDS, policy=GATE).loss
    loss.backward()
    assert_close(loss, expected, rtol=0.05, atol=0)
    assert all(weight.grad is not None for weight in model.parameters())


def test_a_compiled_model_is_one_graph_and_checks_its_inputs():
    torch.compiler.reset()
    model, mask = sandwich(rounds=2, cache_rule="copy_exit"), torch.tensor([[1, 0, 1, 1]] * 2)
    model.gradient_checkpointing_enable()
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    options = {"labels": IDS, "policy": GATE}
    found, expected = (x(IDS, mask, **options).loss for x in (compiled, model))
    assert_close(*(torch.autograd.grad(x, list(model.parameters())) for x in (found, expected)))
    with pytest.raises(RuntimeError, match="attention_mask must hold only 0 and 1"):
        compiled(IDS, torch.tensor([[1, 1, 2, 2]] * 2), **options)


def train_on_two_ranks(rank, ids, mask):
    grads = []
    for is_sharded in (False, True):
        wrapped = model = sandwich(cache_rule="copy_exit")
        if is_sharded:
            mesh = init_device_mesh("cpu", (2,))
            for module in (model.prelude, *model.core, model.coda, model):
                fully_shard(module, mesh=mesh)
        else:
            wrapped = DistributedDataParallel(model)
        options = {"labels": ids[rank, None], "policy": GATE, "num_items_in_batch": 6}
        wrapped(ids[rank, None], mask[rank, None], **options).loss.backward()
        grads.append([x.grad.full_tensor() if is_sharded else x.grad for x in model.parameters()])
    return grads


def test_ddp_and_fsdp_with_ranks_that_want_different_depths():
    model, (ids, mask) = sandwich(cache_rule="copy_exit"), padded_prompts([1, 13])
    ids[0, -1] = model(torch.arange(64)[:, None], policy=GATE).index.argmin()
    run = model(ids, mask, labels=ids, policy=GATE)
    assert run.index[0].max() < run.index[1].max()
    expected = list(torch.autograd.grad(run.loss, list(model.parameters())))
    assert_close(run_on_ranks(train_on_two_ranks, ids, mask), [[expected] * 2] * 2)


def test_a_state_dict_holds_only_weights_and_leaves_the_cache_rule_to_the_constructor():
    saved, model = sandwich().state_dict(), sandwich(cache_rule="copy_exit")
    assert model.state_dict().keys() == dict(model.named_parameters()).keys()
    model.load_state_dict(saved, strict=True)
    assert model.cache_rule == model.record(IDS).cache_rule == "copy_exit"
