"""Trains a small looped model, freezes stopping policies on validation rows, and tests them."""

import argparse
import json
from functools import partial
from pathlib import Path
from time import process_time

import fastexit as fx
import torch
from fastexit import policies
from safetensors.torch import load_model, save_model

from examples.findings import LABEL_FREE, freeze, markdown_table, save_plots
from examples.study.model import LoopedModel
from examples.study.objectives import OBJECTIVES
from examples.study.observing import (
    TEST_SEED,
    VALIDATION_SEED,
    held_out,
    is_right,
    observed_step,
    record,
)
from examples.study.slots import train_in_slots
from examples.study.tasks import TASKS, Batch
from examples.study.training import train

DEPTH_FACTOR = 4
TIMED_ROWS, TIMED_BATCH_SIZES = 512, (32, 512)


def parse_options(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m examples.study", description=__doc__)
    parser.add_argument("--task", choices=TASKS, default="parity")
    parser.add_argument("--objective", choices=OBJECTIVES, default="ouro")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, help="batches to train on; default: the task's own")
    parser.add_argument("--rows", type=int, default=3000, help="for validation, and for test")
    parser.add_argument("--drop", type=float, default=0.003, help="accuracy that a policy may lose")
    parser.add_argument("--weights", type=Path, help="a saved model, in place of the first stage")
    parser.add_argument("--output", type=Path, default=Path("build/study"))
    options = parser.parse_args(arguments)
    if options.rows < 1 or (options.steps is not None and options.steps < 1):
        parser.error("--rows and --steps must be at least 1")
    if not 0 <= options.drop < 1:
        parser.error("--drop must be a share of the rows, in [0, 1)")
    return options


def trained_model(options: argparse.Namespace) -> LoopedModel:
    task, objective = TASKS[options.task], OBJECTIVES[options.objective]
    steps = options.steps or task.steps
    torch.manual_seed(options.seed)
    model = LoopedModel(task)
    if options.weights:
        load_model(model, options.weights)
    else:
        print(
            f"Training on {options.task} with the {options.objective} objective, {steps} batches."
        )
        if objective.loss:
            train(model, task, objective.loss, steps, options.seed)
        else:
            train_in_slots(model, task, steps, options.seed, objective.halts_in_training)
    if objective.gate_loss:
        train(model, task, objective.gate_loss, max(steps // 2, 1), options.seed)
    return model.eval()


@torch.no_grad()
def run_live(model: LoopedModel, policy, data: Batch, rounds: int, fixed_rounds: int) -> dict:
    """Runs the frozen policy for real, on unfinished rows only, and times it."""
    step = model.step if policy.needs == {"gate"} else partial(observed_step, model)
    mix = (lambda state: state.hidden) if isinstance(policy, policies.Act) else None
    run = fx.run_adaptive(step, model.start(data.tokens), policy, rounds, mix)
    live = {
        "accuracy": is_right(model, run.state.hidden, data).double().mean().item(),
        "mean_rounds": run.index.double().mean().item() + 1,
    }
    print(f"Accuracy {live['accuracy']:.2%} at {live['mean_rounds']:.2f} rounds.")
    if mix:
        live["mixed_accuracy"] = is_right(model, run.mixed, data).double().mean().item()
        print(f"Reading out ACT's mix of the states instead: {live['mixed_accuracy']:.2%}.")
    for batch_size in TIMED_BATCH_SIZES:
        timing = fx.time_policy(
            step,
            model.start(data.tokens[:TIMED_ROWS]),
            policy,
            rounds,
            batch_size=batch_size,
            fixed_step=lambda state, _: model.advance(state),
            fixed_rounds=fixed_rounds,
            repeats=3,
        )
        print(timing)
    return live


def main(arguments: list[str] | None = None) -> None:
    options = parse_options(arguments)
    task, objective = TASKS[options.task], OBJECTIVES[options.objective]
    folder = options.output / f"{options.task}-{options.objective}-{options.seed}"
    folder.mkdir(parents=True, exist_ok=True)
    start = process_time()
    model = trained_model(options)
    training_seconds = process_time() - start
    print(f"That took {training_seconds:.0f} s of CPU time.")
    save_model(model, str(folder / "model.safetensors"))

    # Every choice is made here, before a test row exists.
    validation = record(model, task.rounds, held_out(task.sample, options.rows, VALIDATION_SEED))
    kinds = dict.fromkeys([policies.FixedDepth, objective.kind, *LABEL_FREE])
    frozen = freeze(kinds, validation, options.drop)
    if not objective.loss:
        # A model that halts in training rarely learns to keep an answer once it has it. No fixed
        # depth is then a fair standard, so its gate takes the most accurate threshold.
        frozen[1] = fx.calibrate(objective.kind, validation)
    fixed = frozen[0]
    frozen[1].save(folder / "policy.json")
    policy = policies.load(folder / "policy.json")

    data = held_out(task.sample, options.rows, TEST_SEED)
    test = record(model, task.rounds, data)
    test.save(folder / "test.safetensors")
    report = fx.evaluate(policy, test)
    print(f"\n# The frozen policy on test rows, also by {task.difficulty}\n\n{report}")
    results = [fx.compare(one, fixed, test) for one in (*frozen, *objective.as_published)]
    print(f"\n# Every policy, frozen on validation rows\n\n{markdown_table(results)}")

    deep_rounds = DEPTH_FACTOR * task.rounds
    deep = fx.evaluate(policy, record(model, deep_rounds, data.split(1000)[0]))
    print(f"\n# Past the {task.rounds} trained rounds, on {deep.rows:,} test rows\n")
    for rounds in range(task.rounds, deep_rounds + 1, task.rounds):
        print(f"{rounds:3} rounds: {deep.round_accuracy[rounds - 1]:.1%}")
    print(f"The frozen policy: {deep.accuracy:.1%} at {deep.mean_rounds:.2f} rounds")

    longer = None
    if task.sample_longer:
        data_beyond = held_out(task.sample_longer, options.rows, TEST_SEED)
        longer = fx.evaluate(policy, record(model, deep_rounds, data_beyond))
        print(f"\n# Longer than any instance in training\n\n{longer}")

    print("\n# The frozen policy, live\n")
    live = run_live(model, policy, data, task.rounds, fixed.rounds)
    findings = {
        **{name: getattr(options, name) for name in ("task", "objective", "seed")},
        "policies": [result.policy.to_dict() for result in results],
        "deep": deep.to_dict(),
        "longer": longer and longer.to_dict(),
        "live": live,
        "training_seconds": None if options.weights else training_seconds,
    }
    (folder / "findings.json").write_text(json.dumps(findings))
    save_plots(policy, frozen, test, folder / "plots.png")


if __name__ == "__main__":
    main()
