"""Fine-tunes ALBERT on SST-2, freezes stopping rules on dev, then tests and times them."""

import argparse
import json
import random
from pathlib import Path

import fastexit as fx
import torch
from fastexit import policies
from safetensors.torch import load_file, load_model, save_file, save_model
from transformers import AutoTokenizer

from examples.albert import exits, report
from examples.albert.finetune import finetune
from examples.albert.model import Classifier
from examples.albert.sentences import read_sentences
from examples.albert.timing import time_policies
from examples.findings import markdown_table

STAGES = ("finetune", "hasten", "encode", "choose", "test", "time", "report")
KINDS = {
    "fixed depth": policies.FixedDepth,
    "entropy": policies.EntropyBelow,
    "patience": policies.Patience,
    "gate": policies.CdfThreshold,
}
GATE_SENTENCES, TIMED_BATCH_ROWS = 3200, (1, 32)


class Study:
    """Each stage leaves its work in the output folder, where a later run can take it up."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.folder = options, options.output
        self.model = Classifier(options.model).eval()
        self.gate = exits.new_gate(self.model)
        tokenizer = AutoTokenizer.from_pretrained(options.model)
        most = self.model.albert.config.max_position_embeddings
        self.sentences = {
            split: read_sentences(options.data / f"{split}.tsv", tokenizer, most)
            for split in ("train", "dev", "test")
        }

    def finetune(self) -> None:
        """Later rounds weigh more, as the pretrained model is made for its last one."""
        finetune(self.model, self.sentences["train"], torch.arange(1.0, self.model.rounds + 1))
        save_model(self.model, str(self.folder / "first-epoch.safetensors"))

    def hasten(self) -> None:
        """A second epoch, in which earlier rounds weigh more."""
        load_model(self.model, self.folder / "first-epoch.safetensors")
        finetune(self.model, self.sentences["train"], torch.arange(float(self.model.rounds), 0, -1))
        save_model(self.model, str(self.folder / "model.safetensors"))

    def encode(self) -> None:
        load_model(self.model, self.folder / "model.safetensors")
        train = self.sentences["train"]
        some = random.sample(train, min(len(train), GATE_SENTENCES))
        for split, sentences in ("train", some), ("dev", self.sentences["dev"]):
            states = exits.encode(self.model, sentences)
            save_file(states, self.folder / f"{split}-states.safetensors")

    def choose(self) -> None:
        """Every choice is made here, and none sees a test sentence."""
        load_model(self.model, self.folder / "model.safetensors")
        gate = exits.train_gate(self.model, **load_file(self.folder / "train-states.safetensors"))
        save_model(gate, str(self.folder / "gate.safetensors"))
        dev = exits.record(self.model, gate, **load_file(self.folder / "dev-states.safetensors"))
        rules = {report.FULL: policies.FixedDepth(self.model.rounds)}
        for name, kind in KINDS.items():
            rules[name] = fx.calibrate(
                kind, dev, max_accuracy_drop=self.options.drop, confidence=None
            )
            rules[name].save(self.folder / f"{name}.json")
        self.score("dev", rules, dev)

    def test(self) -> None:
        rules = self.frozen()
        states = exits.encode(self.model, self.sentences["test"])
        test = exits.record(self.model, self.gate, **states)
        test.save(self.folder / "test.safetensors")
        self.score("test", rules, test)

    def time(self) -> None:
        rules, test = self.frozen(), self.sentences["test"]
        timings = {
            rows: time_policies(self.model, self.gate, rules, test, rows)
            for rows in TIMED_BATCH_ROWS
        }
        self.write("timing", timings)

    def report(self) -> None:
        print(report.table(self.folder))
        test = fx.Recording.load(self.folder / "test.safetensors")
        report.plot(self.folder, self.frozen(), test)

    def frozen(self) -> dict[str, policies.Policy]:
        load_model(self.model, self.folder / "model.safetensors")
        load_model(self.gate, self.folder / "gate.safetensors")
        chosen = {name: policies.load(self.folder / f"{name}.json") for name in KINDS}
        return {report.FULL: policies.FixedDepth(self.model.rounds), **chosen}

    def score(self, split: str, rules: dict[str, policies.Policy], data: fx.Recording) -> None:
        results = {name: fx.compare(one, rules[report.FULL], data) for name, one in rules.items()}
        print(f"\n# On {split}\n\n{markdown_table([*results.values()])}")
        self.write(split, {name: report.figures(one) for name, one in results.items()})

    def write(self, name: str, results: dict) -> None:
        (self.folder / f"{name}.json").write_text(json.dumps(results, indent=1) + "\n")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.albert", description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with train.tsv, dev.tsv and test.tsv")
    parser.add_argument("--model", default="albert/albert-base-v2")
    parser.add_argument("--drop", type=float, default=0.0025, help="accuracy to give up on dev")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, default=Path("build/albert"))
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES, help="default: all")
    options = parser.parse_args(arguments)
    if not 0 <= options.drop < 1:
        parser.error("--drop must be a share of the sentences, in [0, 1)")

    torch.manual_seed(options.seed)
    study = Study(options)
    options.output.mkdir(parents=True, exist_ok=True)
    for stage in sorted(set(options.stages), key=STAGES.index):
        # A stage gives the same result alone as after the others.
        random.seed(options.seed)
        torch.manual_seed(options.seed)
        getattr(study, stage)()


if __name__ == "__main__":
    main()
