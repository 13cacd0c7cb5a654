"""Five-shot questions: all depths at once, against each choice alone at the deepest."""

from functools import partial

import torch
from fastexit.models import DecoderConfig, LoopedDecoder
from torch.testing import assert_close

from benchmarks.turns import time_in_turns

CONFIG = DecoderConfig(
    vocab_size=49152, hidden_size=512, mlp_size=1408, layers=2, heads=4, rounds=4
)
QUESTIONS, SHOT_TOKENS, QUESTION_TOKENS, TURNS = 4, 350, 70, 3
LETTERS = [[10], [11], [12], [13]]


def all_depths(model, prompts):
    data = model.record_choices(prompts, [LETTERS] * QUESTIONS, [0] * QUESTIONS, progress=False)
    return data.loss[:, -1]


@torch.no_grad()
def at_the_deepest(model, prompts, copies):
    """`copies` is how often each prompt is read. Only the last token and round meet the head."""
    ids = prompts.repeat_interleave(copies, 0)
    logits = model.lm_head(model(ids, logits=False).states[::copies, -1, -1])
    return -logits[:, [letter for (letter,) in LETTERS]].log_softmax(1)[:, 0]


def test_five_shot(benchmark, device):
    with torch.device(device):
        model = LoopedDecoder(CONFIG).eval()
        own = torch.randint(CONFIG.vocab_size, (QUESTIONS, SHOT_TOKENS + QUESTION_TOKENS))
    shared = torch.cat([own[:1, :SHOT_TOKENS].expand(QUESTIONS, -1), own[:, SHOT_TOKENS:]], 1)
    calls = {
        "own examples": partial(all_depths, model, own),
        "shared examples": partial(all_depths, model, shared),
        "each choice": partial(at_the_deepest, model, own, len(LETTERS)),
        "each prompt": partial(at_the_deepest, model, own, 1),
    }
    for prompts in (own, shared):
        expected = at_the_deepest(model, prompts, 1)
        assert_close(all_depths(model, prompts), expected, rtol=1e-3, atol=1e-3)
    if not benchmark.enabled:
        return
    figures = time_in_turns(benchmark, device, calls, TURNS)
    benchmark.extra_info["jobs"] = {
        f"five-shot | {examples}, against {baseline}": {
            "fastexit": figures[examples],
            baseline: figures[baseline],
        }
        for examples in ("own examples", "shared examples")
        for baseline in ("each choice", "each prompt")
    }
