"""The tiny Ouro checkpoint, written again with changes."""

import json

from safetensors.torch import load_file, save_file

from tests.models.by_hand import TINY

CONFIG = json.loads((TINY / "config.json").read_text())
WEIGHTS = load_file(TINY / "model.safetensors")


def write(folder, config=None, weights=None):
    """The tiny checkpoint with these changes. A weight of None is left out."""
    (folder / "config.json").write_text(json.dumps(CONFIG | (config or {})))
    kept = {name: x for name, x in (WEIGHTS | (weights or {})).items() if x is not None}
    save_file(kept, folder / "model.safetensors")
    return folder


def shard(folder, weights):
    (write(folder) / "model.safetensors").unlink()
    places = {name: f"model-0000{k % 2 + 1}-of-00002.safetensors" for k, name in enumerate(weights)}
    for file in set(places.values()):
        save_file({name: x for name, x in weights.items() if places[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder
