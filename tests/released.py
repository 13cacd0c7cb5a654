"""What a release wrote, and its answers on those files, for `test_released.py`.

tests/data/release-9b41fe0 comes from `python -m tests.released FOLDER`, with the package of that
commit first on PYTHONPATH, and tests/data/release-0.1 likewise from b03a33c. Neither is ever
written again: a new release gets a folder of its own.
"""

import json
import sys
from dataclasses import replace
from pathlib import Path

import fastexit as fx
import torch
from fastexit import policies as p
from fastexit.models import DecoderConfig, LoopedDecoder

from tests.evaluation.rows import hard_rows

DATA = Path(__file__).parent / "data"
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
WITH_SCORE = p.AnyOf(*EVERY_LIVE_POLICY.policies, p.ScoreAtLeast(0.75, min_rounds=2))
OBJECTIVE = {"exit_entropy_weight": 0.1, "round_cost": 0.05}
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
    members = [one for part in policy.policies for one in getattr(part, "policies", [part])]
    # Under the file's own rule, only the exits that were recorded can be scored.
    report = fx.evaluate(policy.policies[0], replace(rows, cache_rule=None, rounds_run=5))
    recorded = fx.evaluate(None, rows)
    model = LoopedDecoder.from_pretrained(folder / "checkpoint", dtype=torch.float64)
    prompt = torch.tensor([[1, 7, 4]])
    options = {"policy": p.CdfThreshold(0.7), "cache_rule": "copy_exit", "prefill": "full"}
    run, made = model(prompt), model.generate(prompt, 6, **options)
    return {
        **{
            f"exits of {one}": one.decide(rows.signals).tolist()
            for one in members
            if one != p.Sampled()
        },
        "report": [report.rows, report.accuracy, report.mean_rounds, report.oracle_accuracy],
        "recorded": [recorded.loss, recorded.mean_rounds, recorded.clusters],
        "objective": model(prompt, labels=prompt).loss.item(),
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
    model.objective.update(OBJECTIVE)
    model.save_pretrained(folder / "checkpoint")
    WITH_SCORE.save(folder / "policy.json")
    rows, mask, by = hard_rows(12), torch.arange(12) % 5 > 0, torch.arange(12) % 3
    signals = fx.Signals.of(rows.signals, score=torch.rand(12, 5))
    labels = rows.correct, mask, torch.rand(12, 5), torch.arange(12) // 2
    ran = torch.arange(12) % 5 + 1
    recording = fx.Recording(signals, *labels, by=by, cache_rule="copy_exit", rounds_run=ran)
    recording.save(folder / "recording.safetensors")
    write_lines(folder / "answers.json", answers(folder))


if __name__ == "__main__":
    write(Path(sys.argv[1]))
