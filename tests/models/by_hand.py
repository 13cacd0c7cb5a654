"""The decoder on one sequence with no cache, written from its weights alone."""

from pathlib import Path

import fastexit as fx
import torch
from fastexit.models import LoopedDecoder

TINY = Path(__file__).parents[1] / "data" / "ouro-tiny"
RULES = ["full", "copy_exit", "skip", "share_first"]


def tiny_model(device="cpu"):
    """In float64, so that rounding moves no exit and no token. No token ends its texts."""
    model = LoopedDecoder.from_pretrained(TINY, dtype=torch.float64, device=device)
    model.eos_token_id = []
    return model


def trained_model(device="cpu"):
    """Most of its early guesses are right."""
    return LoopedDecoder.from_pretrained(
        TINY.with_name("trained-lm"), dtype=torch.float64, device=device
    )


def run_by_hand(model, ids, rule, policy, forced=0):
    """Logits [tokens, rounds, vocabulary] and exits. The first `forced` tokens run every round."""
    config, count = model.config, len(ids)
    weights = {name.removeprefix("model."): x.cpu() for name, x in model.named_parameters()}

    def linear(name, x):
        return x @ weights[f"{name}.weight"].T

    def norm(name, x):
        scale = (x.square().mean(-1, keepdim=True) + config.norm_eps).rsqrt()
        return weights[f"{name}.weight"] * x * scale

    def heads(name, x, turn):
        x = linear(name, x).view(count, -1, config.head_dim)
        if turn:
            rates = config.rope_theta ** -(
                torch.arange(0, config.head_dim, 2.0).double() / x.shape[2]
            )
            angles = torch.arange(count)[:, None, None] * rates
            x = torch.complex(*x.chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles)
            x = torch.cat([x.real, x.imag], -1)
        return x.repeat_interleave(config.heads // x.shape[1], 1)

    hidden, entries, logits = weights["embed_tokens.weight"][ids], {}, []
    index, memory = torch.full((count,), config.rounds - 1), policy.start(count)
    for now in range(config.rounds):
        runs = (index >= now) | (torch.arange(count) < forced) | (rule == "full")
        previous = hidden
        for layer in range(config.layers):
            at = f"layers.{layer}"
            x = norm(f"{at}.input_layernorm", hidden)
            query, key, value = (heads(f"{at}.self_attn.{c}_proj", x, c != "v") for c in "qkv")
            entry, seen = torch.stack([key, value]), torch.ones(count, count).tril().bool()
            if now and rule == "share_first":
                entry = entries[layer]
            elif now and rule == "copy_exit":
                entry = torch.where(runs[:, None, None], entry, entries[layer])
            elif rule == "skip":
                seen &= runs | torch.eye(count).bool()
            entries[layer] = entry
            scores = torch.einsum("qhd,khd->hqk", query, entry[0]) / config.head_dim**0.5
            chances = scores.masked_fill(~seen, -torch.inf).softmax(-1)
            read = torch.einsum("hqk,khd->qhd", chances, entry[1]).flatten(1)
            hidden = hidden + norm(
                f"{at}.input_layernorm_2", linear(f"{at}.self_attn.o_proj", read)
            )
            x = norm(f"{at}.post_attention_layernorm", hidden)
            x = torch.nn.functional.silu(linear(f"{at}.mlp.gate_proj", x)) * linear(
                f"{at}.mlp.up_proj", x
            )
            hidden = hidden + norm(
                f"{at}.post_attention_layernorm_2", linear(f"{at}.mlp.down_proj", x)
            )
        hidden = norm("norm", hidden)
        logits.append(linear("lm_head", hidden))
        new, old = logits[-1].log_softmax(1), logits[max(now - 1, 0)].log_softmax(1)
        signals = fx.Signals(
            gate_logits=linear("early_exit_gate", hidden)[:, 0] + weights["early_exit_gate.bias"],
            answer=new.argmax(1),
            kl=(old.exp() * (old - new)).sum(1),
            cosine=torch.cosine_similarity(hidden, previous),
        )
        memory, stop = policy.step(memory, signals, now)
        index = torch.where(stop, index.clamp(max=now), index)
    return torch.stack(logits, 1), index


@torch.no_grad()
def generate_by_hand(model, prompt, new_tokens, rule, policy, prefill):
    ids, indices = prompt.tolist(), []
    for _ in range(new_tokens):
        forced = len(prompt) if prefill == "full" else 0
        logits, index = run_by_hand(model, torch.tensor(ids), rule, policy, forced)
        indices.append(int(index[-1]))
        ids.append(int(logits[-1, index[-1]].argmax()))
    return ids[len(prompt) :], indices


def padded_prompts(lengths, device="cpu"):
    """Ids and their mask. The padding is not even in the vocabulary."""
    mask = torch.arange(max(lengths)) >= max(lengths) - torch.tensor(lengths)[:, None]
    ids = torch.randint(64, mask.shape).masked_fill(~mask, -100)
    return ids.to(device), mask.to(device)
