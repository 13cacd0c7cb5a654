"""A save that is killed leaves the old file or model, or the new one. The next one tidies up."""

import json
import os
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest
import torch
from fastexit.models import LoopedDecoder
from safetensors.torch import load_file, save_file

from tests.test_paths import FILES, Kind, decoder, everything

pytestmark = [
    pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork"),
    pytest.mark.filterwarnings("ignore:.*fork"),
]
CHANGES = ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.chmod")


def save_model(size, path):
    """Every file tells its size."""
    model = decoder(size)
    model.eos_token_id = [size % 2] * size
    torch.nn.init.constant_(model.lm_head.weight, size)
    model.save_pretrained(path)


def load_model(path):
    model = LoopedDecoder.from_pretrained(path)
    assert model.config.rounds == len(model.eos_token_id) == model.lm_head.weight[0, 0]
    return model.config.rounds


MODEL = Kind(save_model, load_model)


def was_killed(save, size, path, operation):
    """Saves in a process that is killed just before that operation on a file."""
    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, -signal.SIGKILL)
        return status != 0
    seen = count()

    def watch(event, _):
        if event in CHANGES and next(seen) == operation:
            os.kill(os.getpid(), signal.SIGKILL)

    try:
        sys.addaudithook(watch)
        save(size, path)
        os._exit(0)
    finally:
        os._exit(1)


def listing(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


def into_a_shard(folder):
    weights, name = load_file(folder / "model.safetensors"), "model-00001-of-00001.safetensors"
    save_file(weights, folder / name)
    index = {"weight_map": dict.fromkeys(weights, name)}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "model.safetensors").unlink()


@pytest.mark.parametrize("name", [*FILES, "model", "shards"])
def test_a_kill_at_each_operation(tmp_path, name):
    kind, path, found = FILES.get(name, MODEL), tmp_path / "saved", []
    kind.save(4, path)
    tidy = listing(tmp_path)
    for operation in count():
        if name == "shards":
            into_a_shard(path)
        killed = was_killed(kind.save, 8, path, operation)
        found.append(kind.load(path))
        kind.save(4, path)
        assert listing(tmp_path) == tidy and kind.load(path) == 4
        if not killed:
            break
    assert found == sorted(found) and set(found[:-1]) == {4, 8}


def test_what_follows_a_kill(tmp_path):
    """Another kill loses nothing, and a config.json that is there is the one that counts."""
    path, copy, recovered = tmp_path / "saved", tmp_path / "copy", 0
    for first in count():
        save_model(4, path)
        if not was_killed(save_model, 8, path, first):
            break
        if (config := path / "config.json").exists():
            config.write_text(json.dumps(json.loads(config.read_text()) | {"total_ut_steps": 3}))
            assert LoopedDecoder.from_pretrained(path).config.rounds == 3
        elif (recovered := recovered + 1) == 1:
            for second in count():
                killed = was_killed(save_model, 5, shutil.copytree(path, copy), second)
                assert load_model(copy) in (8, 5)
                shutil.rmtree(copy)
                if not killed:
                    break
    assert recovered


@everything
def test_writers_at_once(tmp_path, kind):
    """As when every rank saves to one path."""
    kind.save(3, tmp_path / "saved")
    tidy = listing(tmp_path)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda size: kind.save(size, tmp_path / "saved"), [4, 5] * 8))
    assert kind.load(tmp_path / "saved") in (4, 5) and listing(tmp_path) == tidy
