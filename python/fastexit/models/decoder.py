"""A looped decoder in the architecture of Ouro or Nanbeige."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fastexit._core.checks import (
    as_int,
    as_tensor,
    check_choice,
    check_device,
    check_dtype,
    check_values,
)
from fastexit._core.gates import MAX_ROUNDS
from fastexit._core.limits import as_size
from fastexit._core.signals import GATE
from fastexit.models.config import DecoderConfig
from fastexit.models.documents import Documents
from fastexit.models.generation import Decoding, Generation, Streamer
from fastexit.models.layers import Stack
from fastexit.models.objective import check_objective, token_loss
from fastexit.models.observer import READOUT_SIGNALS, STATE_SIGNALS, Observer
from fastexit.models.passes import Pass, observe_all
from fastexit.models.pretrained import Pretrained
from fastexit.models.sampling import Sampler
from fastexit.models.trajectory import Recorder, Trajectory, unpacked
from fastexit.models.uncached import Recomputation, Uncached
from fastexit.policies.base import Policy, as_policy
from fastexit.runtime.arguments import as_count
from fastexit.runtime.cache import CACHE_RULES, CacheRule
from fastexit.runtime.packing import PackedTokens

_GATES = (GATE, "gate_logits", "gate_probs")


class LoopedDecoder(Pretrained):
    """A Llama-style decoder whose layers run for several rounds, with an exit gate after each.

    Calling the module is `trajectory`. A Nanbeige model has no gate.

    >>> from fastexit.policies import CdfThreshold
    >>> config = DecoderConfig(
    ...     vocab_size=50, hidden_size=16, mlp_size=32, layers=2, heads=2, rounds=4
    ... )
    >>> model, prompt = LoopedDecoder(config), torch.tensor([[1, 2, 3]])
    >>> model.trajectory(prompt).logits.shape
    torch.Size([1, 3, 4, 50])
    >>> model.generate(prompt, max_new_tokens=5, policy=CdfThreshold(0.7)).tokens.shape
    torch.Size([1, 8])
    """

    objective: dict[str, Any]
    """The `exit_entropy_weight`, `prior`, `prior_weight` and `round_cost` of the loss that `labels`
    give, as in `expected_loss`. It starts empty, and is saved with the model."""

    # For transformers' Trainer: pass num_items_in_batch, and count the labels after their shift.
    accepts_loss_kwargs, loss_type = True, "ForCausalLM"
    _keys_to_ignore_on_save = None
    _no_split_modules = ("Layer",)  # What its FSDP gathers one at a time.

    config: DecoderConfig
    config_class, embedding_name = DecoderConfig, "model.embed_tokens"

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.config, self.objective = self.as_config(config), {}
        self._recomputation: Recomputation | None = None
        self.model = Stack(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        for module in self.modules():
            if isinstance(module, (nn.Linear, nn.Embedding)) and not module.weight.is_meta:
                nn.init.normal_(module.weight, std=0.02)
        if self.model.early_exit_gate is not None:
            nn.init.zeros_(self.model.early_exit_gate.bias)
        self.tie_weights()

    @property
    def device(self) -> torch.device:
        return self.model.embed_tokens.weight.device

    @property
    def dtype(self) -> torch.dtype:
        return self.model.embed_tokens.weight.dtype

    def gradient_checkpointing_enable(
        self,
        gradient_checkpointing_kwargs: Mapping[str, Any] | None = None,
        every_n_layers: int = 1,
    ) -> None:
        """Runs each layer again in the backward pass, in place of keeping its activations.

        The keywords are those of `torch.utils.checkpoint.checkpoint`. `use_reentrant` has no
        effect, since that kind cannot give the gradients of every cache rule.
        """
        options = dict(gradient_checkpointing_kwargs or {})
        options.pop("use_reentrant", None)
        self._recomputation = Recomputation(as_size("every_n_layers", every_n_layers), options)

    def gradient_checkpointing_disable(self) -> None:
        self._recomputation = None

    def activation_checkpointing_enable(
        self,
        activation_checkpointing_kwargs: Mapping[str, Any] | None = None,
        every_n_layers: int = 1,
        offload: bool = False,
    ) -> None:
        """The name by which newer versions of transformers call `gradient_checkpointing_enable`."""
        if offload:
            raise ValueError("offload=True is not supported: use torch.autograd.graph.save_on_cpu")
        self.gradient_checkpointing_enable(activation_checkpointing_kwargs, every_n_layers)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        *,
        policy: object = None,
        cache_rule: CacheRule = "full",
        logits: bool | None = None,
        max_rounds: int | None = None,
        group: "dist.ProcessGroup | None" = None,
        labels: Tensor | None = None,
        position_ids: Tensor | None = None,
        num_items_in_batch: Tensor | int | None = None,
    ) -> Trajectory:
        """See `trajectory`."""
        rule, rounds = self._check_loop(policy, cache_rule, max_rounds)
        # A graph's shapes cannot follow the data, so it masks what is otherwise left out.
        is_traced = torch.compiler.is_compiling()
        tokens, embedded = self._embed(input_ids, attention_mask, 0, position_ids, is_traced)
        documents, targets = Documents(tokens, position_ids, self.config.max_positions), None
        if labels is not None:
            check_objective(self.objective, self.config.has_gate)
            targets = documents.targets(labels, self.config.vocab_size)
        logits = labels is None if logits is None else logits
        needs = [
            *STATE_SIGNALS,
            *(READOUT_SIGNALS if logits else ()),
            *(rule.needs if rule else ()),
        ]
        observe = self._observer(needs)
        recorder = Recorder(tokens, rounds, self.model.for_readout, logits)
        if rule is None and cache_rule != "share_first":
            cache_rule = "full"  # Where no token leaves, these rules agree.
        memory = Uncached(cache_rule, documents, self._recomputation)
        run = Pass(self.model, self.config, embedded, tokens.rows, documents.positions, memory)
        last = None
        if rule is None or cache_rule == "full":
            observe_all(run.every_round(rounds), observe, recorder.record)
        elif is_traced:
            last = run.masking_exits(rounds, rule, observe, recorder.record)
        else:
            _, last = run.until_exit(rounds, rule, observe, recorder.record, group)

        found = recorder.packed(last)
        if rule is not None and last is None:
            found = replace(found, index=rule.decide(found.signals))
        if targets is not None:
            loss, losses = token_loss(
                self.lm_head, found, last, targets, self.objective, num_items_in_batch
            )
            found = replace(found, loss=loss, round_losses=losses)
        return unpacked(found, tokens)

    def trajectory(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        *,
        policy: object = None,
        cache_rule: CacheRule = "full",
        logits: bool | None = None,
        max_rounds: int | None = None,
        group: "dist.ProcessGroup | None" = None,
        labels: Tensor | None = None,
        position_ids: Tensor | None = None,
        num_items_in_batch: Tensor | int | None = None,
    ) -> Trajectory:
        """The states, logits and signals of each round, with gradients.

        Args:
            input_ids: [batch, tokens].
            attention_mask: False or 0 at padding, which may be anywhere and is not computed.
            policy: Gives `.index`. Under any rule but "full", a token runs no round after its exit.
            cache_rule: What later tokens see of one that has left. See `KVCache`.
            logits: False leaves them out, with the readout's signals unless `policy` needs one.
                Default: True, unless there are `labels`.
            max_rounds: Default: the config's rounds.
            group: As in `run_adaptive`, for sharded weights when tokens leave early.
            labels: [batch, tokens], which give `.loss` by `objective`. Each token predicts the
                label of the next real token of its document, unless that label is -100.
            position_ids: [batch, tokens] or [1, tokens]. A 0 starts a new document, which sees
                nothing of the one before. Default: each row is one document.
            num_items_in_batch: Divides the summed loss, in place of this batch's count of labels,
                so that accumulated batches add up to their mean.
        """
        result: Trajectory = self(
            input_ids,
            attention_mask,
            policy=policy,
            cache_rule=cache_rule,
            logits=logits,
            max_rounds=max_rounds,
            group=group,
            labels=labels,
            position_ids=position_ids,
            num_items_in_batch=num_items_in_batch,
        )
        return result

    @torch.no_grad()
    def generate(
        self,
        input_ids: Tensor,
        max_new_tokens: int,
        *,
        policy: object = None,
        cache_rule: CacheRule = "copy_exit",
        prefill: Literal["full", "policy"] = "full",
        attention_mask: Tensor | None = None,
        eos_token_id: int | Sequence[int] | None = None,
        max_rounds: int | None = None,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        generator: torch.Generator | None = None,
        speculate: bool | None = None,
        streamer: Streamer | None = None,
        compile: bool | None = None,
    ) -> Generation:
        """Continues each prompt. Under any rule but "full", a token runs no round after its exit.

        Args:
            policy: Chooses each token's round. Default: the last.
            cache_rule: What later tokens see of one that has left. See `KVCache`.
            prefill: "full" runs every round on the prompt. "policy" lets its tokens exit too.
            attention_mask: False or 0 at padding, which goes on the left.
            eos_token_id: The token, or tokens, that end a sequence. Default: none does.
            max_rounds: Default: the config's rounds.
            temperature: 0 is greedy. Above it, tokens are drawn with `generator` from the `top_k`
                likeliest, cut to the fewest whose chances sum to `top_p`.
            speculate: True overlaps the rounds of successive tokens, which changes the time and
                not the tokens. Default: where that pays, unless the policy is your own.
            streamer: As in transformers: `put` gets the prompt, then each column of tokens once it
                is final, and `end` is called last.
            compile: True runs the passes through `torch.compile`. On CUDA they are replayed as
                graphs, unless this is False or, by default, the policy is your own.
        """
        if streamer is not None and not (hasattr(streamer, "put") and hasattr(streamer, "end")):
            raise TypeError(f"streamer must have put and end, got a {type(streamer).__name__}")
        with ExitStack() as cleanup:
            if streamer is not None:
                cleanup.callback(streamer.end)  # After an error too: another thread may be waiting.
            rule, rounds = self._check_loop(policy, cache_rule, max_rounds)
            check_choice("prefill", prefill, ("full", "policy"))
            for name, value in (("speculate", speculate), ("compile", compile)):
                if not isinstance(value, bool | None):
                    raise TypeError(f"{name} must be True, False or None, got {value!r:.80}")
            decoding = Decoding(
                stack=self.model,
                config=self.config,
                policy=rule,
                observe=self._observer(rule.needs if rule else ()),
                sample=Sampler(temperature, top_k, top_p, generator),
                rule=cache_rule,
                rounds=rounds,
                new=as_count("max_new_tokens", max_new_tokens, 0),
                end_tokens=self._end_tokens(eos_token_id),
                speculate=speculate,
                compile=compile,
                streamer=streamer,
            )
            prompt, embedded = self._embed(input_ids, attention_mask, decoding.new)
            batch, width = prompt.shape
            if not width or (attention_mask is not None and not attention_mask[:, -1].all()):
                raise ValueError("each prompt must end in a real token: pad on the left")
            if streamer is not None:
                streamer.put(input_ids.cpu())
            if batch and decoding.new:
                made = decoding.run(prompt, embedded, prefill == "policy")
            else:
                nothing = input_ids.new_zeros(batch, decoding.new, dtype=torch.int64)
                made = Generation(nothing, nothing)
        return replace(made, tokens=torch.cat([input_ids, made.tokens], 1))

    def _observer(self, needs: Collection[str]) -> Observer:
        return Observer(self.model.early_exit_gate, self._read_out, needs)

    def _read_out(self, state: Tensor) -> Tensor:
        logits: Tensor = self.lm_head(self.model.for_readout(state))
        return logits

    def _check_loop(
        self, policy: object, cache_rule: str, max_rounds: int | None
    ) -> tuple[Policy | None, int]:
        check_choice("cache_rule", cache_rule, CACHE_RULES)
        rule = None if policy is None else as_policy("policy", policy)
        if rule and not self.config.has_gate and any(name in _GATES for name in rule.needs):
            raise ValueError(
                f"{rule!r} needs an exit gate, and a {self.config.model_type} model has none. Use "
                "a policy on the readout or the states, such as EntropyBelow, or none"
            )
        if rule is not None and cache_rule != "full":
            rule.start(0, self.device)  # One that chooses in hindsight refuses.
        rounds = self.config.rounds if max_rounds is None else max_rounds
        return rule, as_size("max_rounds", rounds, MAX_ROUNDS)

    def _embed(
        self,
        ids: Tensor,
        mask: Tensor | None,
        new: int,
        position_ids: Tensor | None = None,
        keeps_padding: bool = False,
    ) -> tuple[PackedTokens, Tensor]:
        check_dtype("input_ids", as_tensor("input_ids", ids), (torch.int64, torch.int32))
        check_device("input_ids", ids, self.device)
        if ids.dim() != 2:
            raise ValueError(f"input_ids must have shape [batch, tokens], got {list(ids.shape)}")
        tokens = PackedTokens("attention_mask", mask, ids, keeps_padding)
        size, limit = self.config.vocab_size, self.config.max_positions
        if position_ids is None and ids.shape[1] + new > limit and len(ids):
            check_values(
                f"a sequence may have {limit} tokens, the config's max_positions",
                tokens.lengths.max() + new,
                lambda length: length > limit,
            )
        ids = ids if tokens.mask is None else ids.where(tokens.mask, 0)
        check_values(f"input_ids must be in [0, {size})", ids, lambda x: (x < 0) | (x >= size))
        return tokens, self.model.embed_tokens(tokens.pack(ids))

    def _end_tokens(self, given: int | Sequence[int] | None) -> list[int]:
        listed = [] if given is None else given if isinstance(given, Sequence) else [given]
        for token in listed:
            if not 0 <= as_int("eos_token_id", token) < self.config.vocab_size:
                raise ValueError(
                    f"eos_token_id must be in [0, {self.config.vocab_size}), got {token}"
                )
        return [int(token) for token in listed]
