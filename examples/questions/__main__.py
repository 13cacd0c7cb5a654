"""Scores questions at every depth, freezes stopping rules on some, and tests and times them."""

import argparse
import json
import random
from dataclasses import replace
from pathlib import Path

import fastexit as fx
import torch
from fastexit import policies
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, PretrainedConfig

from examples.questions import report
from examples.questions.finetune import finetune
from examples.questions.prompts import Encoded, check_lengths, encode
from examples.questions.reading import Question, read_questions
from examples.questions.timing import time_rules

STAGES = ("finetune", "record", "choose", "test", "time", "report")
# The file that each stage writes last, and the stages whose files each one reads.
OUTPUTS = {
    "finetune": "trained.safetensors",
    "record": "test.safetensors",
    "choose": "validation.json",
    "test": "test.json",
    "time": "timing.json",
}
NEEDS = {
    "record": ("finetune",),
    "choose": ("record",),
    "test": ("record", "choose"),
    "time": ("finetune", "choose"),
    "report": ("choose", "test", "time"),
}
LOOPED_TYPES = ("ouro", "nanbeige", "huginn_raven", "looped_layers")
KINDS = {
    report.BEST: policies.FixedDepth,
    "entropy": policies.EntropyBelow,
    "margin": policies.MarginAtLeast,
    "patience": policies.Patience,
    "KL": policies.KlBelow,
    "gate": policies.CdfThreshold,
}


def split(options: argparse.Namespace) -> dict[str, list[Question]]:
    """No question is in two parts. Given --test and --validation, --train changes neither."""

    def identity(question: Question) -> tuple[str, ...]:
        return question.text, *sorted(question.choices)

    shuffle = random.Random(options.seed).shuffle
    test = read_questions(options.test_file) if options.test_file else []
    taken = set(map(identity, test))
    different = {identity(question): question for question in read_questions(options.questions)}
    rest = [question for key, question in different.items() if key not in taken]
    shuffle(rest)
    shuffle(test)
    if not test:
        cut = options.test or (len(rest) - options.train) // 2
        test, rest = rest[:cut], rest[cut:]
    cut = options.validation or len(rest) - options.train
    if cut < 1 or cut + options.train > len(rest) or len(test) < (options.test or 1):
        raise ValueError(
            f"too few questions: {len(test)} for --test, and {len(rest)} other, different ones for "
            "--validation and --train"
        )
    train = rest[cut : cut + options.train]
    return {"test": test[: options.test], "validation": rest[:cut], "train": train}


def check_loop(options: argparse.Namespace) -> None:
    """Compares --loop with the model's config.json, before any weights are loaded."""
    config, _ = PretrainedConfig.get_config_dict(options.model)
    kind, layers = config.get("model_type"), config.get("num_hidden_layers")
    if options.loop is None:
        if kind is not None and kind not in LOOPED_TYPES:
            raise ValueError(
                f"{options.model} is a {kind} model, which does not loop: choose the layers to "
                "repeat with --loop FIRST LAST"
            )
    elif kind in LOOPED_TYPES:
        raise ValueError(f"{options.model} is already a looped model: leave out --loop")
    elif layers is not None and not 0 <= options.loop[0] <= options.loop[1] < layers:
        raise ValueError(
            f"--loop FIRST LAST needs 0 <= FIRST <= LAST <= {layers - 1}, since the model has "
            f"{layers} layers, got {options.loop[0]} {options.loop[1]}"
        )


def check_stages(options: argparse.Namespace) -> None:
    """Each stage needs the files of earlier ones, from this run or from one before it."""
    ready = set(options.stages) if options.train else {"finetune", *options.stages}
    ready |= {stage for stage, name in OUTPUTS.items() if (options.output / name).exists()}
    for stage in options.stages:
        if missing := [one for one in NEEDS.get(stage, ()) if one not in ready]:
            raise ValueError(
                f"the stage {stage} needs the results of {' and '.join(missing)}, which are not in "
                f"{options.output}. The stages run in this order: {', '.join(STAGES)}"
            )


def load_model(options: argparse.Namespace) -> fx.LoopedModel:
    dtype = getattr(torch, options.dtype)
    if options.loop is None:
        return fx.models.from_pretrained(options.model, dtype=dtype, device=options.device)
    plain = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype, use_safetensors=True)
    layers = range(options.loop[0], options.loop[1] + 1)
    model = fx.models.loop_layers(plain, layers, rounds=options.rounds, gate=options.train > 0)
    # A fine-tune changes only the looped layers and the gate.
    plain.requires_grad_(False)
    plain.model.layers[layers.start : layers.stop].requires_grad_(True)
    return model.to(options.device).eval()


class Study:
    """Each stage leaves its work in the output folder, so that a later run can continue from it."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.folder, parts = options, options.output, split(options)
        solved = options.solved and read_questions(options.solved)
        source = options.tokenizer or options.model
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        self.encoded = {name: encode(part, tokenizer, solved) for name, part in parts.items()}
        self.subjects = [question.subject for question in parts["test"]]
        self.model = load_model(options)
        for name, part in parts.items():
            check_lengths(part, self.encoded[name], self.model.max_positions)
        self.max_rounds = options.max_rounds or 2 * self.model.rounds
        if self.max_rounds < self.model.rounds:
            raise ValueError(
                f"--max-rounds must be at least the model's {self.model.rounds} rounds"
            )

    def finetune(self) -> None:
        if self.options.train:
            finetune(self.model, self.encoded["train"])
            weights = {name: x for name, x in self.model.named_parameters() if x.requires_grad}
            save_file(weights, self.folder / "trained.safetensors")

    def record(self) -> None:
        model = self.trained()
        for name in ("validation", "test"):
            data = model.record_choices(*self.encoded[name], max_rounds=self.max_rounds)
            data.save(self.folder / f"{name}.safetensors")

    def choose(self) -> None:
        """Each rule is the most accurate of its class. No choice sees a test question."""
        data = fx.Recording.load(self.folder / "validation.safetensors")
        rules = {report.TRAINED: policies.FixedDepth(self.model.rounds)}
        for name, kind in KINDS.items():
            if name != "gate" or data.signals.gate_logits is not None:
                rules[name] = fx.calibrate(kind, data)
        for name, rule in rules.items():
            rule.save(self.folder / f"{name}.json")
        self.write("validation", report.figures(rules, data))

    def test(self) -> None:
        rules, data = self.frozen(), fx.Recording.load(self.folder / "test.safetensors")
        self.write("test", report.figures(rules, data))
        by = self.subjects if len(set(self.subjects)) > 1 else None
        print(fx.evaluate(rules[report.TRAINED], replace(data, by=by)))

    def time(self) -> None:
        timed = Encoded(*(part[: self.options.timed] for part in self.encoded["test"]))
        self.write("timing", time_rules(self.trained(), self.frozen(), timed, self.max_rounds))

    def report(self) -> None:
        print(f"\n{report.table(self.folder)}")
        report.plot({"Test questions": self.folder}, self.folder / "plots.png")

    def trained(self) -> fx.LoopedModel:
        if self.options.train:
            self.model.load_state_dict(load_file(self.folder / "trained.safetensors"), strict=False)
        return self.model

    def frozen(self) -> dict[str, policies.Policy]:
        names = report.read(self.folder, "validation")["rules"]
        return {name: policies.load(self.folder / f"{name}.json") for name in names}

    def write(self, name: str, results: dict) -> None:
        (self.folder / f"{name}.json").write_text(json.dumps(results, indent=1) + "\n")


def claim_folder(options: argparse.Namespace) -> None:
    """A run of only some stages may use an earlier run's files if the settings are the same."""
    free = ("output", "stages", "timed", "device")
    settings = {name: str(value) for name, value in vars(options).items() if name not in free}
    path = options.output / "settings.json"
    if path.exists() and set(options.stages) != set(STAGES):
        before = json.loads(path.read_text())
        if changed := [name for name in settings if before.get(name) != settings[name]]:
            raise ValueError(
                f"{options.output} holds a run with another {changed[0]}: run every stage, or give "
                "another --output"
            )
    options.output.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(settings, indent=1) + "\n")


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m examples.questions", description=__doc__)
    add = parser.add_argument
    add("model", help="a folder or hub id: a looped model, or with --loop a transformers one")
    add("questions", type=Path, help='JSONL with "question", "choices" and "answer"')
    add("--test-file", type=Path, help="the test questions. Default: some of the others")
    add("--solved", type=Path, help="five questions of each subject, for the letter form")
    add(
        "--loop",
        type=int,
        nargs=2,
        metavar=("FIRST", "LAST"),
        help="layers to loop, from 0, inclusive",
    )
    add("--rounds", type=count, default=4, help="with --loop, the depth to train. Default: 4")
    add("--max-rounds", type=count, help="the deepest to score. Default: twice the trained depth")
    add("--train", type=count, default=0, help="how many questions to fine-tune on. Default: none")
    add("--validation", type=count, help="how many choose the rules. Default: the rest")
    add("--test", type=count, help="how many test them. Default: --test-file's, or half")
    add("--timed", type=count, default=64, help="how many of those to time. Default: 64")
    add("--tokenizer", help="default: the model's")
    add("--dtype", choices=("float32", "bfloat16"), default="float32")
    add("--device", default="cpu")
    add("--seed", type=int, default=0)
    add("--output", type=Path, default=Path("build/questions"))
    add(
        "--stages",
        nargs="+",
        choices=STAGES,
        default=STAGES,
        help="they run in the order shown. Default: all",
    )
    return parser


def main(arguments: list[str] | None = None) -> None:
    parser = make_parser()
    options = parser.parse_args(arguments)
    torch.manual_seed(options.seed)
    try:
        check_stages(options)
        check_loop(options)
        study = Study(options)
        claim_folder(options)
    except (OSError, ValueError) as error:
        parser.exit(2, f"{parser.prog}: error: {error}\n")
    for stage in sorted(set(options.stages), key=STAGES.index):
        torch.manual_seed(options.seed)  # A stage gives the same result alone as after the others.
        getattr(study, stage)()


if __name__ == "__main__":
    main()
