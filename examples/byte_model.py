"""Trains a byte-level looped language model on Python's own help text, calibrates a stopping
policy, tests it on held-out text, and decodes with it.

python examples/byte_model.py                          # under two minutes on one core
python examples/byte_model.py --steps 5000 --save lm   # a better model, kept in the folder lm
"""

import argparse
from math import log
from pydoc_data.topics import topics

import fastexit as fx
import torch
from fastexit.models import DecoderConfig, LoopedDecoder
from tqdm import trange

CONFIG = DecoderConfig(vocab_size=256, hidden_size=96, mlp_size=256, layers=2, heads=3, rounds=4)
STEPS, BATCH, WINDOW = 400, 8, 128
VALIDATION_BYTES, HELD_OUT_BYTES = 16384, 16384
PROMPT, NEW_BYTES = "The return value of ", 100
MAX_LOSS_INCREASE = 0.01  # In nats a byte, which is 1% of perplexity.


def as_ids(text: str) -> torch.Tensor:
    return torch.tensor(list(text.encode()))


def as_text(ids: torch.Tensor) -> str:
    return bytes(ids.tolist()).decode(errors="replace")


def help_text() -> torch.Tensor:
    """Each paragraph once: the topics quote each other, which would leak into the held-out text."""
    paragraphs = (part for name in sorted(topics) for part in topics[name].split("\n\n"))
    return as_ids("\n".join(dict.fromkeys(" ".join(part.split()) for part in paragraphs)))


def split_text() -> tuple[torch.Tensor, ...]:
    """Token ids to train on, to calibrate on, and to test on."""
    text = help_text()
    return text.tensor_split([-VALIDATION_BYTES - HELD_OUT_BYTES, -HELD_OUT_BYTES])


def held_out_text() -> torch.Tensor:
    return split_text()[2]


def train(steps: int = STEPS, device: str = "cpu", seed: int = 0) -> LoopedDecoder:
    torch.manual_seed(seed)
    model = LoopedDecoder(CONFIG).to(device)
    # Without the entropy term the gate settles on one round, and the others learn nothing.
    model.objective = {"exit_entropy_weight": 0.1}
    model.cache_rule = "copy_exit"  # A byte that exits runs no more rounds.
    windows = split_text()[0].to(device).unfold(0, WINDOW, 1)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 30, 1, 3 * (1 - step / steps))
    )
    for _ in (bar := trange(steps, desc="training", unit="step")):
        ids = windows[torch.randint(len(windows), (BATCH,))]
        found = model(ids, labels=ids)
        optimizer.zero_grad()
        found.loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        bar.set_postfix_str(f"bits a byte by round: {bits_by_round(found)}", refresh=False)
    return model.eval()


def bits_by_round(found: fx.models.Trajectory) -> str:
    bits = found.round_losses[:, :-1].mean((0, 1)) / log(2)  # A row's last byte predicts nothing.
    return " ".join(f"{value:.2f}" for value in bits.tolist())


def calibrate_and_test(model: LoopedDecoder) -> fx.policies.Policy:
    validation, test = (text.view(-1, WINDOW).to(model.device) for text in split_text()[1:])
    policy = fx.calibrate(
        fx.policies.CdfThreshold,
        lambda policy: model.record(validation, policy=policy),
        max_loss_increase=MAX_LOSS_INCREASE,
    )
    full = fx.evaluate(fx.policies.FixedDepth(model.rounds), model.record(test))
    early = fx.evaluate(policy, model.record(test, policy=policy))
    print(f"calibrated on validation text: {policy}")
    print(f"held-out loss in nats a byte: {full.loss:.4f} at full depth, {early.loss:.4f} with it")
    print(f"increase: {early.loss - full.loss:+.4f}, limit: {MAX_LOSS_INCREASE:+.4f}")
    print(f"mean rounds: {early.mean_rounds:.2f} of {model.rounds}")
    return policy


def show_decoding(model: LoopedDecoder, policy: fx.policies.Policy) -> None:
    prompt = as_ids(PROMPT)[None].to(model.device)
    ways = {
        "every round in turn": {"speculate": False},
        "with speculation, the same bytes": {},
        "with the policy too": {"policy": policy},
    }
    for name, options in ways.items():
        generator = torch.Generator(model.device).manual_seed(0)
        made = model.generate(prompt, NEW_BYTES, temperature=0.6, generator=generator, **options)
        # The first byte comes from the prompt.
        print(f"\n{name}: {made.passes / (NEW_BYTES - 1):.2f} passes a byte")
        print(ascii(as_text(made.tokens[0])))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=STEPS, help=f"default: {STEPS}")
    parser.add_argument("--save", metavar="FOLDER", help="write the trained model there")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args(arguments)
    if options.steps < 1:
        parser.error(f"--steps must be at least 1, got {options.steps}")
    model = train(options.steps, options.device)
    if options.save:
        model.save_pretrained(options.save)
    show_decoding(model, calibrate_and_test(model))
    print(f"\n{fx.build_info()}")


if __name__ == "__main__":
    # The ops are so small that threads mostly wait for each other, and stall if a core is busy.
    torch.set_num_threads(1)
    main()
