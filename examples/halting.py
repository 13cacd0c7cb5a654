"""The worked example, three ways to execute its gates, and a large batch beside the reference."""

from timeit import repeat

import fastexit as fx
import torch


def worked_example() -> None:
    gates = torch.tensor([0.2, 0.5, 0.75, 1.0])
    correct = torch.tensor([False, True, True, False])
    h = fx.halt(probs=gates, act_eps=0.01)
    print("Four rounds, whose readouts are wrong, right, right, wrong (constructed values):\n")
    print(h, end="\n\n")

    for threshold in (0.8, 0.95):
        index = fx.threshold_exit(probs=gates, threshold=threshold)
        print(
            f"threshold {threshold:<6} {index + 1} rounds, {'right' if correct[index] else 'wrong'}"
        )
    accuracy = h.mass[correct].sum()
    print(f"sampling         {h.expected_rounds:.1f} rounds, accuracy {accuracy:.1f}, on average")
    mix = " + ".join(f"{w:.1f} s{t}" for t, w in enumerate(h.act_weights.tolist(), 1) if w)
    print(f"ACT              {h.act_index + 1} rounds, state {mix}")


def large_batch(device: str) -> None:
    options = {"logits": torch.randn(64, 4096, 4, device=device), "threshold": 0.8, "act_eps": 0.01}
    found, wanted = fx.halt(**options), fx.reference.halt(**options)
    error = ((found.mass - wanted.mass).abs() / wanted.mass).max()
    same = (found.threshold_index == wanted.threshold_index).sum()
    print(f"\nGates [64, 4096, 4] on {device}, beside the plain PyTorch reference:")
    print(f"  largest relative difference in mass {error:.1e}")
    print(f"  {same} of {found.threshold_index.numel()} exits agree")

    # Reading a result waits for the device.
    ours, plain = (
        min(repeat(lambda ops=ops: ops.halt(**options).mass[0, 0, 0].item(), number=1, repeat=10))
        for ops in (fx, fx.reference)
    )
    print(f"  {ours * 1e3:.2f} ms against {plain * 1e3:.2f} ms: {plain / ours:.0f}x faster")
    print("  (The reference is written to be read. `make bench` runs against torch.compile.)")


if __name__ == "__main__":
    torch.manual_seed(0)
    print(fx.build_info(), end="\n\n")
    worked_example()
    large_batch("cuda" if torch.cuda.is_available() else "cpu")
