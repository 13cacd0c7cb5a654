"""Early exit and fixed depth as one would write them in plain PyTorch."""

import torch

from benchmarks.baselines.training import Causal


def fixed_depth(advance, state, rounds):
    for _ in range(rounds):
        state = advance(state)
    return state


def compacting_loop(step, state, threshold, rounds):
    """`run_adaptive` with `CdfThreshold`, for a named tuple. It checks nothing."""
    rows = torch.arange(len(state[0]), device=state[0].device)
    results, index = [torch.empty_like(x) for x in state], torch.empty_like(rows)
    survival = torch.ones(len(rows), device=rows.device)
    for round_index in range(rounds):
        state, signals = step(state, round_index)
        if round_index == rounds - 1:
            break
        survival = survival * torch.sigmoid(-signals.gate_logits)
        stop = survival <= 1 - threshold
        done = stop.nonzero()[:, 0]
        if len(done) == len(rows):
            break
        if len(done):
            places, kept = rows.index_select(0, done), (~stop).nonzero()[:, 0]
            index.index_fill_(0, places, round_index)
            for result, x in zip(results, state, strict=True):
                result.index_copy_(0, places, x.index_select(0, done))
            state = state._make(x.index_select(0, kept) for x in state)
            rows, survival = rows.index_select(0, kept), survival.index_select(0, kept)
    for result, x in zip(results, state, strict=True):
        result.index_copy_(0, rows, x)
    return state._make(results), index.index_fill_(0, rows, round_index)


class StaticCache(Causal):
    """The least that full-depth decoding needs, for prompts of one length: slices and no mask."""

    def __init__(self, config, batch, max_tokens, like):
        shape = (config.rounds, config.layers, 2, batch, config.kv_heads, max_tokens)
        self.entries = like.new_empty(*shape, config.head_dim)
        self.batch, self.round, self.start, self.end = batch, 0, 0, 0

    def attend(self, layer, *packed):
        query, key, value = (x.unflatten(0, (self.batch, -1)).transpose(1, 2) for x in packed)
        keys, values = self.entries[self.round, layer, :, :, :, : self.end]
        keys[:, :, self.start :], values[:, :, self.start :] = key, value
        read = torch.nn.functional.scaled_dot_product_attention(
            query, keys, values, is_causal=self.start == 0
        )
        return read.transpose(1, 2).flatten(0, 1)


@torch.no_grad()
def generate_at_full_depth(model, ids, new_tokens):
    (batch, length), made = ids.shape, [ids]
    cache = StaticCache(model.config, batch, length + new_tokens - 1, model.lm_head.weight)
    for _ in range(new_tokens):
        cache.start, cache.end = cache.end, cache.end + made[-1].shape[1]
        hidden = model.model.embed_tokens(made[-1].flatten())
        cache.positions = torch.arange(cache.start, cache.end, device=ids.device).repeat(batch)
        for cache.round in range(model.config.rounds):
            hidden = model.run_round(hidden, cache)
        made.append(model.lm_head(hidden.unflatten(0, (batch, -1))[:, -1:]).argmax(-1))
    return torch.cat(made, 1)
