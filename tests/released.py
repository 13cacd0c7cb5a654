"""What a release wrote, and its answers on those files, for `test_released.py`.

tests/data/release-0.1 comes from `python -m tests.released FOLDER`, with the package of commit
b03a33c first on PYTHONPATH. It is never written again: a new release gets a folder of its own.
"""

import json
import sys
from pathlib import Path

import fastexit as fx
import torch
from fastexit import policies as p
from fastexit.models import DecoderConfig, LoopedDecoder

from tests import signatures
from tests.evaluation.rows import hard_rows

RELEASED = Path(__file__).parent / "data" / "release-0.1"
EVERY_LIVE_POLICY = p.AnyOf(
    p.CdfThreshold(0.8, min_rounds=2),
    p.Sampled(),
    p.Act(0.01),
    p.GateAbove(0.5),
    p.FixedDepth(8),
    p.AllOf(
        p.EntropyBelow(0.25),
        p.ConfidenceAtLeast(0.9),
        p.MarginAtLeast(0.5),
        p.Patience(2),
        p.KlBelow(0.001),
        p.EntropyChangeBelow(0.002),
        p.DistanceBelow(1.5),
        p.RelativeChangeBelow(0.03),
        p.CosineAtLeast(0.999, min_rounds=3),
    ),
)
# Nothing is left at its default, so a setting that is lost on the way shows.
CONFIG = DecoderConfig(
    vocab_size=11, hidden_size=8, mlp_size=12, layers=2, heads=2, rounds=3, kv_heads=1, head_dim=6,
    max_positions=40, rope_theta=500.0, norm_eps=1e-4, tie_embeddings=True,
)  # fmt: skip


def answers(folder):
    """What the installed package makes of the files in `folder`, as plain values."""
    policy, rows = (
        p.load(folder / "policy.json"),
        fx.Recording.load(folder / "recording.safetensors"),
    )
    members = [*policy.policies[:-1], *policy.policies[-1].policies]
    report = fx.evaluate(policy.policies[0], rows)
    model = LoopedDecoder.from_pretrained(folder / "checkpoint", dtype=torch.float64)
    prompt = torch.tensor([[1, 7, 4]])
    run, made = model(prompt), model.generate(prompt, 6, policy=p.CdfThreshold(0.7))
    return {
        **{
            f"exits of {one}": one.decide(rows.signals).tolist()
            for one in members
            if one != p.Sampled()
        },
        "report": [report.rows, report.accuracy, report.mean_rounds, report.oracle_accuracy],
        "rows by": [[value, part.rows] for value, part in report.by.items()],
        "logits": run.logits[0, -1].tolist(),
        "gate logits": run.gate_logits[0].tolist(),
        "tokens": made.tokens.tolist(),
        "token exits": made.index.tolist(),
    }


def write_lines(path, entries):
    lines = [f"{json.dumps(name)}: {json.dumps(value)}" for name, value in entries.items()]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")


def write(folder):
    torch.manual_seed(0)
    model = LoopedDecoder(CONFIG)
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.5)
    model.save_pretrained(folder / "checkpoint")
    EVERY_LIVE_POLICY.save(folder / "policy.json")
    rows, mask, by = hard_rows(12), torch.arange(12) % 5 > 0, torch.arange(12) % 3
    recording = fx.Recording(rows.signals, rows.correct, mask, by=by, cache_rule="copy_exit")
    recording.save(folder / "recording.safetensors")
    write_lines(folder / "signatures.json", signatures.describe())
    write_lines(folder / "answers.json", answers(folder))


if __name__ == "__main__":
    write(Path(sys.argv[1]))
