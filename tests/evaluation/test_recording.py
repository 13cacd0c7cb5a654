import json
import os
import weakref
from dataclasses import replace

import fastexit as fx
import pytest
import torch
from fastexit import policies as p
from safetensors.torch import save_file

from tests.evaluation.rows import hard_rows


def test_record_joins_batches_and_keeps_no_logits(device):
    alive = []

    def trace(tokens):
        assert not torch.is_grad_enabled() and not any(ref() for ref in alive)
        logits = tokens[..., None, None] + torch.zeros(3, 50, device=device)
        alive.append(weakref.ref(logits.untyped_storage()))
        signals = fx.Signals(gate_logits=logits[..., 0])
        mask = None if tokens.all() else tokens > 0
        labels = logits[..., 1] > 2, mask, logits[..., 2], -tokens
        return fx.Recording(signals, *labels, by=tokens, cache_rule="full")

    batches = [[[1, 2], [3, 0]], [[4, 5, 6]], [[0]]]
    recording = fx.record(trace, (torch.tensor(batch, device=device) for batch in batches))
    assert recording.by.tolist() == recording.signals.gate_logits[:, 2].tolist() == [*range(1, 7)]
    assert recording.loss[:, 0].tolist() == (-recording.cluster).tolist() == [*range(1, 7)]
    assert recording.correct.sum() == 12 and recording.cache_rule == "full"
    assert not any(ref() for ref in alive)


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (lambda r: fx.Recording(r.signals, r.correct, cache_rule="skip"), "None and 'skip'"),
        (lambda r: fx.Recording(r.signals[:, :2], r.correct[:, :2]), "batch 2 gave 2 rounds"),
        (lambda r: fx.Recording(fx.Signals(kl=r.signals.kl), r.correct), "5 rounds of kl, correct"),
        (lambda r: replace(r, policy=p.Act()), r"batch 2 gave .* from Act"),
        (lambda r: (r.signals, r.correct), "must return a fastexit.Recording"),
    ],
)
def test_batches_must_fit_together(second, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fx.record(lambda chunk: chunk, [hard_rows(3), second(hard_rows(3))])


def test_no_batches():
    with pytest.raises(ValueError, match="at least one batch"):
        fx.record(hard_rows, [])
    assert fx.record(hard_rows, [0]).correct.shape == (0, 5)


def test_round_trip(tmp_path, device):
    shared = torch.rand(4, 6, 2, device=device).bfloat16().permute(2, 1, 0)
    mask, by = shared[..., 0] < 0.8, torch.tensor([[3], [5]], device=device)
    signals = fx.Signals(entropy=shared, gate_probs=shared)
    saved = fx.Recording(signals, shared > 0.3, mask, shared, -by, by=by, cache_rule="full")
    saved.save(tmp_path / "run.safetensors")
    loaded = fx.Recording.load(tmp_path / "run.safetensors", cache_rule="full")
    assert torch.equal(loaded.signals.entropy, shared.cpu())
    assert fx.evaluate(p.Act(), loaded) == fx.evaluate(p.Act(), saved)
    assert fx.evaluate(p.Act(), loaded).clusters == 2 and loaded.loss.dtype is torch.bfloat16
    assert b'version\\": 3' in (tmp_path / "run.safetensors").read_bytes()
    assert os.listdir(tmp_path) == ["run.safetensors"]
    with pytest.raises(ValueError, match="'full' and 'skip' make different trajectories"):
        fx.Recording.load(tmp_path / "run.safetensors", cache_rule="skip")


def write(path, tensors=(), **changes):
    """A file of version 1, made without `save`."""
    header = {"format": "fastexit.recording", "version": 1, "cache_rule": "full"} | changes
    tensors = {"kl": torch.ones(2, 3), "correct": torch.ones(2, 3).bool(), **dict(tensors)}
    kept = {name: x for name, x in tensors.items() if x is not None}
    save_file(kept, path, {"fastexit": json.dumps(header)})


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-3]), "cut short"),
        (lambda path: path.write_bytes(b""), "cut short"),
        (lambda path: torch.save({}, path), "not a safetensors file"),
        (lambda path: save_file({"weight": torch.ones(1)}, path), "not one that Recording.save"),
        (lambda path: write(path, version=4), "version 4.*upgrade"),
        (lambda path: write(path, policy={"type": "Mine"}), "not a policy file"),
        (lambda path: write(path, by_names=[1]), "a list of names"),
        (lambda path: write(path, {"by": torch.arange(2)}, by_names=["a"]), "one of its 1 names"),
        (lambda path: write(path, cache_rule=3), "cache_rule must be a name"),
        (lambda path: write(path, {"logits": torch.ones(1)}), "unknown tensor, 'logits'"),
        (lambda path: write(path, {"correct": None}), "no tensor named correct"),
        (lambda path: write(path, {"kl": torch.ones(3)}), "signals' shape"),
    ],
)
def test_a_wrong_file_is_refused_with_its_cause(tmp_path, spoil, message):
    write(tmp_path / "run")
    spoil(tmp_path / "run")
    with pytest.raises(ValueError, match=f"run: .*{message}"):
        fx.Recording.load(tmp_path / "run")


def test_a_saved_file_has_the_usual_permissions(tmp_path):
    plain, saved = tmp_path / "plain", tmp_path / "saved"
    plain.touch()
    hard_rows(3).save(saved)
    assert saved.stat().st_mode == plain.stat().st_mode
    for path in (plain, saved):
        path.chmod(0o640)
    hard_rows(3).save(saved)
    assert saved.stat().st_mode == plain.stat().st_mode


def test_a_folder_is_not_a_file(tmp_path):
    for attempt in (hard_rows(3).save, fx.Recording.load):
        with pytest.raises((IsADirectoryError, PermissionError), match=tmp_path.name):
            attempt(tmp_path)


def test_training_after_a_recording_in_one_autocast_block_gets_gradients():
    layer, x = torch.nn.Linear(3, 2), torch.ones(4, 3)

    def trace(batch):
        return fx.Recording(fx.Signals(score=layer(batch)), loss=layer(batch))

    with torch.autocast("cpu", torch.bfloat16):
        fx.record(trace, [x])
        # Shows a cached cast on the versions of torch that do keep its gradient.
        layer.weight.data.zero_()
        output = layer(x)
    output.sum().backward()
    assert torch.equal(output[0], layer.bias.bfloat16())
    assert torch.equal(layer.weight.grad, torch.full((2, 3), 4.0))


def documents(count, **labels):
    loss = torch.rand(count, 3, 2)
    return fx.Recording(fx.Signals(kl=loss), loss=loss, **labels)


def test_the_default_clusters_of_batches_stay_apart(tmp_path):
    fx.record(documents, [2, 1]).save(tmp_path / "run")
    parts = [fx.Recording.load(tmp_path / "run"), documents(0), documents(5)[:2]]
    parts.append(replace(documents(1), cache_rule=None))
    joined = fx.record(lambda part: part, parts)
    assert joined.cluster.tolist() == torch.arange(6).repeat_interleave(3).tolist()


@pytest.mark.parametrize("numbers", [[[0, 1], [1, 2]], [[0, 1], [0, 1]]])
def test_a_document_with_a_number_may_span_batches(numbers):
    joined = fx.record(
        lambda own: replace(documents(2), cluster=own[:, None]), torch.tensor(numbers)
    )
    assert joined.cluster[::3].tolist() == numbers[0] + numbers[1]


def test_names_are_joined_saved_and_sliced(tmp_path):
    batches = [["law", "é"], [], ["art", "law"]]
    fx.record(lambda names: documents(len(names), by=names), batches).save(tmp_path / "run")
    loaded = fx.Recording.load(tmp_path / "run")
    assert loaded[::3].by.tolist() == ["law", "é", "art", "law"]
    assert {name: x.clusters for name, x in fx.evaluate(None, loaded[3:]).by.items()} == {
        "art": 1,
        "law": 1,
        "é": 1,
    }


@pytest.mark.parametrize(
    "index", [slice(1, 3), [3, 0], torch.tensor([True, False, True, False]), 2, (..., slice(2))]
)
def test_a_slice_takes_rows_and_never_rounds(index):
    whole = documents(4, mask=torch.rand(4, 3) < 0.5, cache_rule="skip", policy=p.Act())
    part = whole[index]
    assert len(whole) == 4 and (part.cache_rule, part.policy) == ("skip", p.Act())
    assert part.loss.equal(torch.stack([x[index] for x in whole.loss.unbind(-1)], -1))
    assert part.signals.kl.equal(part.loss)
    assert part.mask.equal(whole.mask[index]) and part.cluster.equal(whole.cluster[index])
