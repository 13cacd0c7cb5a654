"""The loss that int8 weights add to a real model, on 3,072 tokens of Python's help text."""

import pytest
import torch
from fastexit.engine.matmul import few_row_matmuls
from torch.nn.functional import cross_entropy

from examples import byte_model

NAME, WINDOWS, WINDOW = "HuggingFaceTB/SmolLM2-135M-Instruct", 6, 512


@torch.no_grad()
def test_added_loss(benchmark, device):
    """The rest of the model is float32, so that no other rounding shows."""
    if device != "cpu":
        pytest.skip("the int8 matmul is for CPUs")
    transformers = pytest.importorskip("transformers")
    ao = pytest.importorskip("torchao.quantization")
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    text = byte_model.as_text(byte_model.held_out_text())
    ids = transformers.AutoTokenizer.from_pretrained(NAME)(text, return_tensors="pt").input_ids
    windows, losses, choices = ids[0, : WINDOWS * WINDOW].view(WINDOWS, WINDOW), {}, {}

    def score(name):
        logits = torch.cat([model(window[None]).logits[0, :-1] for window in windows])
        losses[name] = cross_entropy(logits, windows[:, 1:].flatten()).item()
        choices[name] = logits.argmax(1)

    def score_all():
        score("float32")
        ao.quantize_(model, ao.Int8WeightOnlyConfig(set_inductor_config=False))
        score("int8, torchao's matmul")
        with few_row_matmuls(model):
            score("int8, our matmul")

    benchmark.pedantic(score_all, rounds=1)
    benchmark.extra_info["jobs"] = {
        f"SmolLM2's loss | {name}": {
            "fastexit": {
                "loss": round(loss, 4),
                "added": round(loss - losses["float32"], 4),
                "same first choice": round(
                    (choices[name] == choices["float32"]).float().mean().item(), 3
                ),
            }
        }
        for name, loss in losses.items()
    }
