"""A looped decoder in the architecture of Ouro or Nanbeige."""

from torch import Tensor, nn

from fastexit._core.signals import Signals
from fastexit.looped.context import Context
from fastexit.models.config import DecoderConfig
from fastexit.models.layers import Stack, rotary
from fastexit.models.pretrained import Pretrained


class LoopedDecoder(Pretrained):
    """A Llama-style decoder whose layers run for several rounds, with an exit gate after each.

    A Nanbeige model has no gate.

    >>> import torch
    >>> from fastexit.policies import CdfThreshold
    >>> config = DecoderConfig(
    ...     vocab_size=50, hidden_size=16, mlp_size=32, layers=2, heads=2, rounds=4
    ... )
    >>> model, prompt = LoopedDecoder(config), torch.tensor([[1, 2, 3]])
    >>> model(prompt).logits.shape
    torch.Size([1, 3, 4, 50])
    >>> model.generate(prompt, max_new_tokens=5, policy=CdfThreshold(0.7)).tokens.shape
    torch.Size([1, 8])
    """

    config_class, embedding_name = DecoderConfig, "model.embed_tokens"
    checkpoints_by_layer = True
    _no_split_modules = ("Layer",)  # What transformers' FSDP gathers one at a time.

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__(config)
        self.model = Stack(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        for module in self.modules():
            if isinstance(module, (nn.Linear, nn.Embedding)) and not module.weight.is_meta:
                nn.init.normal_(module.weight, std=0.02)
        if self.model.early_exit_gate is not None:
            nn.init.zeros_(self.model.early_exit_gate.bias)
        self.tie_weights()

    def run_prelude(self, ids: Tensor, ctx: Context) -> Tensor:
        embedded: Tensor = self.model.embed_tokens(ids)
        return embedded

    def run_round(self, state: Tensor, ctx: Context) -> Tensor:
        positions = rotary(self.config, ctx.positions, state)
        for number, layer in enumerate(self.model.layers):
            state = ctx.checkpoint(layer, state, positions, number)
        return state if self.model.skip_loop_final_norm else self.model.norm(state)

    def run_coda(self, state: Tensor, ctx: Context) -> Tensor:
        return self.model.norm(state) if self.model.skip_loop_final_norm else state

    def exit_signals(self, state: Tensor) -> Signals | None:
        gate = self.model.early_exit_gate
        return None if gate is None else Signals(gate_logits=gate(state)[:, 0])
