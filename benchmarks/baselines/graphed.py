"""Full-depth decoding on a GPU in plain PyTorch: compiled layers in one CUDA graph."""

import torch
from fastexit.models.layers import rotary
from torch.nn.functional import scaled_dot_product_attention


class LayerCache:
    def __init__(self, keys, values, position, mask):
        self.keys, self.values, self.position, self.mask = keys, values, position, mask

    def attend(self, _, query, key, value):
        self.keys[:, :, self.position] = key[:, :, None]
        self.values[:, :, self.position] = value[:, :, None]
        read = scaled_dot_product_attention(query[:, :, None], self.keys, self.values, self.mask)
        return read[:, :, 0]


def run_layer(layer, hidden, tables, *cache):
    return layer(hidden, tables, 0, LayerCache(*cache))


class GraphedDecoder:
    """Greedy, for prompts of one length. A replay makes a token, and the host never waits."""

    def __init__(self, model, batch, max_tokens, compiled_layer):
        config, like = model.config, model.lm_head.weight
        self.model, self.layer = model, compiled_layer
        shape = batch, config.kv_heads, max_tokens, config.head_dim
        self.caches = [
            (layer, like.new_zeros(shape), like.new_zeros(shape))
            for _ in range(config.rounds)
            for layer in model.model.layers
        ]
        self.ids = torch.zeros(batch, max_tokens + 1, dtype=torch.int64, device=like.device)
        self.position = self.ids.new_zeros(1)
        self.columns = torch.arange(max_tokens, device=like.device)
        self.next_token()
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            self.next_token()

    @torch.no_grad()
    def next_token(self):
        model, position = self.model, self.position
        hidden = model.model.embed_tokens(self.ids[:, position][:, 0])
        tables = rotary(model.config, position, hidden)
        mask = torch.where(self.columns <= position, 0, -torch.inf).to(hidden.dtype)[
            None, None, None
        ]
        for layer, *cache in self.caches:
            hidden = self.layer(layer, hidden, tables, *cache, position, mask)
            if layer is model.model.layers[-1]:
                hidden = model.model.norm(hidden)
        self.ids[:, position.add_(1)] = model.lm_head(hidden).argmax(1, keepdim=True)

    def read(self, prompts):
        """Also makes the first new token."""
        self.position.zero_()
        for position, column in enumerate(prompts.T):
            self.ids[:, position] = column
            self.graph.replay()

    def decode(self, new_tokens):
        for _ in range(new_tokens):
            self.graph.replay()
        return self.ids.tolist()
