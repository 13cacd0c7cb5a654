"""Compares the label-free policies on a pretrained language model, with each layer as a round.

This is not a looped model. Its layers have their own weights, and only the last was trained to be
read out, so this shows the evaluation on real signals and says nothing of looped models. A row is
one token of real text, and a round is right when its top token is the text's next one.

    python -m examples.pretrained_layers [--model openai-community/gpt2] [--text book.txt]
"""

import argparse
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import fastexit as fx
import torch
from fastexit import policies
from transformers import AutoModelForCausalLM, AutoTokenizer

from examples.findings import LABEL_FREE, freeze, markdown_table, save_plots

PASSAGE_TOKENS = 64


def trace(model, passages):
    """Reads every layer out through the final norm and head, with two layers' logits alive."""
    body, states = model.base_model, []
    # The model's own `hidden_states` has the final norm applied to the last layer alone.
    layers, norm = (body.h, body.ln_f) if hasattr(body, "ln_f") else (body.layers, body.norm)
    hooks = [layer.register_forward_hook(lambda *call: states.append(call[2])) for layer in layers]
    body(passages[:, :-1], use_cache=False)
    for hook in hooks:
        hook.remove()

    rounds, logits = [], None
    for k, state in enumerate(states):
        previous, logits = logits, model.lm_head(norm(state))
        change = vars(fx.state_change(state, states[k - 1])) if k else {}
        rounds.append(fx.Signals(**vars(fx.readout_signals(logits, previous)), **change))
    signals = fx.Signals.stack(rounds)
    # Every layer ran on every token, so an exit here only selects.
    return fx.Recording(signals, signals.answer == passages[:, 1:, None], cache_rule="full")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, help="UTF-8 (default: Python's language reference)")
    parser.add_argument("--passages", type=int, default=24, help="for validation, and for test")
    parser.add_argument("--drop", type=float, default=0.02, help="accuracy that a policy may lose")
    parser.add_argument("--output", type=Path, default=Path("build/pretrained"))
    options = parser.parse_args()

    if options.text:
        text = options.text.read_text(encoding="utf-8-sig")
    else:
        text = " ".join(" ".join(dict.fromkeys(topics.values())).split())
    tokens = AutoTokenizer.from_pretrained(options.model)(text, verbose=False).input_ids
    if not 0 < 2 * options.passages * (PASSAGE_TOKENS + 1) <= len(tokens):
        most = len(tokens) // (2 * (PASSAGE_TOKENS + 1))
        parser.error(f"--passages must be at least 1, and this text has enough for {most}")
    passages = torch.tensor(tokens).unfold(0, PASSAGE_TOKENS + 1, PASSAGE_TOKENS + 1)
    order = torch.randperm(len(passages), generator=torch.Generator().manual_seed(0))
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).eval()
    validation, test = (
        fx.record(partial(trace, model), passages[half].split(4))
        for half in order[: 2 * options.passages].chunk(2)
    )
    options.output.mkdir(parents=True, exist_ok=True)
    validation.save(options.output / "validation.safetensors")
    test.save(options.output / "test.safetensors")

    full_depth = policies.FixedDepth(test.correct.shape[-1])
    frozen = freeze([policies.FixedDepth, *LABEL_FREE], validation, options.drop)
    results = [fx.compare(one, full_depth, test) for one in [*frozen, policies.MostConfident()]]
    best = min(frozen, key=lambda policy: fx.evaluate(policy, validation).mean_rounds)
    print(f"{options.model} is not a looped model: a round here is one of its layers.\n")
    print(markdown_table(results))
    print(f"\nThe one with the fewest rounds on validation:\n{fx.evaluate(best, test)}")
    save_plots(best, frozen, test, options.output / "plots.png")


if __name__ == "__main__":
    main()
