"""A looped decoder in Ouro's architecture."""

from collections.abc import Collection, Sequence
from typing import Literal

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
from fastexit._core.files import AnyPath, as_path
from fastexit._core.gates import MAX_ROUNDS
from fastexit._core.limits import as_size
from fastexit._core.signals import GATE
from fastexit.models import checkpoint
from fastexit.models.config import DecoderConfig
from fastexit.models.generation import Decoding, Generation
from fastexit.models.layers import Stack
from fastexit.models.observer import READOUT_SIGNALS, STATE_SIGNALS, Observer
from fastexit.models.passes import Pass, new_cache, observe_all
from fastexit.models.sampling import Sampler
from fastexit.models.trajectory import Recorder, Trajectory
from fastexit.policies.base import Policy, as_policy
from fastexit.runtime.arguments import as_count, check_float_dtype
from fastexit.runtime.cache import CACHE_RULES, CacheRule, KVCache
from fastexit.runtime.packing import PackedTokens
from fastexit.runtime.token_grid import DenseGrid, TokenGrid

_EMBEDDING, _READOUT = "model.embed_tokens.weight", "lm_head.weight"
_GATES = (GATE, "gate_logits", "gate_probs")


class LoopedDecoder(nn.Module):
    """A Llama-style decoder whose layers run for several rounds, with an exit gate after each.

    Calling the module is `trajectory`.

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

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        if not isinstance(config, DecoderConfig):
            raise TypeError(f"config must be a DecoderConfig, got {type(config).__name__}")
        self.config = config
        self.model = Stack(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        for module in self.modules():
            if isinstance(module, (nn.Linear, nn.Embedding)) and not module.weight.is_meta:
                nn.init.normal_(module.weight, std=0.02)
        if self.model.early_exit_gate is not None:
            nn.init.zeros_(self.model.early_exit_gate.bias)
        self._tie_embeddings()

    def _tie_embeddings(self) -> None:
        if self.config.tie_embeddings:
            self.lm_head.weight = self.model.embed_tokens.weight

    @classmethod
    def from_pretrained(
        cls,
        folder_or_hub_id: AnyPath,
        *,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        revision: str | None = None,
    ) -> "LoopedDecoder":
        """Loads an Ouro checkpoint in eval mode, by default in the dtype of its embedding.

        Only config.json and safetensors files are read or downloaded: no code and no pickle.
        """
        check_float_dtype(dtype)
        folder = checkpoint.find_folder(folder_or_hub_id, revision)
        config, weights = checkpoint.read_config(folder), checkpoint.read_weights(folder)
        if config.layers > len(weights):  # Before time goes into building that many.
            raise ValueError(
                f"the checkpoint has {len(weights)} weights, too few for its num_hidden_layers, "
                f"{config.layers}"
            )
        if config.tie_embeddings and _EMBEDDING in weights:
            embedding = weights[_EMBEDDING]
            if not weights.setdefault(_READOUT, embedding).equal(embedding):
                raise ValueError(f"tie_word_embeddings is set, but {_READOUT} is not the embedding")
        with torch.device("meta"):
            model = cls(config)
        checkpoint.check_weights(weights, model.state_dict())
        dtype = dtype or weights[_EMBEDDING].dtype
        # Copies, since a mapped file may be replaced or cut while the model lives.
        weights = {name: x.to(device, dtype, copy=True) for name, x in weights.items()}
        model.load_state_dict(weights, assign=True)
        model._tie_embeddings()
        return model.eval()

    def save_pretrained(self, folder: AnyPath) -> None:
        """Writes config.json and model.safetensors, as `from_pretrained` reads them."""
        weights = self.state_dict()
        if self.config.tie_embeddings:
            del weights[_READOUT]
        checkpoint.write(as_path(folder), self.config, weights)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        *,
        policy: object = None,
        cache_rule: CacheRule = "full",
        logits: bool = True,
        max_rounds: int | None = None,
        group: "dist.ProcessGroup | None" = None,
    ) -> Trajectory:
        """See `trajectory`."""
        rule, rounds = self._check_loop(policy, cache_rule, max_rounds)
        tokens, embedded = self._embed(input_ids, attention_mask, 0)
        memory: KVCache | TokenGrid
        skips_rounds = rule is not None and cache_rule != "full"
        if skips_rounds or cache_rule == "share_first":
            memory = new_cache(
                self.config, cache_rule, rounds, len(input_ids), tokens.shape[1], embedded
            )
        elif tokens.is_dense:
            memory = DenseGrid(*tokens.shape)
        else:
            memory = TokenGrid(tokens.rows.cpu(), embedded.device)
        run = Pass(self.model, self.config, embedded, tokens.rows, tokens.positions, memory)
        needs = [
            *STATE_SIGNALS,
            *(READOUT_SIGNALS if logits else ()),
            *(rule.needs if rule else ()),
        ]
        observe = self._observer(needs)
        recorder = Recorder(tokens, rounds, self.model.for_readout, logits)
        if skips_rounds:
            _, index = run.until_exit(rounds, rule, observe, recorder.record, group)
        else:
            observe_all(run.every_round(rounds), observe, recorder.record)
            last = torch.full_like(tokens.rows, rounds - 1)
            index = last if rule is None else rule.decide(recorder.signals())
        return recorder.trajectory(index)

    def trajectory(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        *,
        policy: object = None,
        cache_rule: CacheRule = "full",
        logits: bool = True,
        max_rounds: int | None = None,
        group: "dist.ProcessGroup | None" = None,
    ) -> Trajectory:
        """The states, logits and signals of each round, with gradients.

        Args:
            input_ids: [batch, tokens].
            attention_mask: False or 0 at padding, which may be anywhere and is not computed.
            policy: Gives `.index`. Under any rule but "full", a token runs no round after its exit.
            cache_rule: What later tokens see of one that has left. See `KVCache`.
            logits: False leaves them out, with the readout's signals unless `policy` needs one.
            max_rounds: Default: the config's rounds.
            group: As in `run_adaptive`, for sharded weights when tokens leave early.
        """
        result: Trajectory = self(
            input_ids,
            attention_mask,
            policy=policy,
            cache_rule=cache_rule,
            logits=logits,
            max_rounds=max_rounds,
            group=group,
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
        """
        rule, rounds = self._check_loop(policy, cache_rule, max_rounds)
        check_choice("prefill", prefill, ("full", "policy"))
        new = as_count("max_new_tokens", max_new_tokens, 0)
        sample, ends = Sampler(temperature, top_k, top_p, generator), self._end_tokens(eos_token_id)
        prompt, embedded = self._embed(input_ids, attention_mask, new)
        batch, width = prompt.shape
        if not width or (attention_mask is not None and not attention_mask[:, -1].all()):
            raise ValueError("each prompt must end in a real token: pad on the left")
        if not batch or not new:
            nothing = input_ids.new_zeros(batch, new, dtype=torch.int64)
            return Generation(torch.cat([input_ids, nothing], 1), nothing)
        # The last new token is never read back.
        length = int(prompt.lengths.max()) + new - 1
        cache = new_cache(self.config, cache_rule, rounds, batch, length, embedded)
        observe = self._observer(rule.needs if rule else ())
        decoding = Decoding(self.model, self.config, cache, rule, observe, sample, ends, new)
        made = decoding.run(prompt, embedded, prefill == "policy")
        return Generation(torch.cat([input_ids, made.tokens], 1), made.index)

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
        has_gate = self.model.early_exit_gate is not None
        if rule is not None and not has_gate and any(name in _GATES for name in rule.needs):
            raise ValueError(
                f"{rule!r} needs an exit gate, and a {self.config.model_type} model has none. Use "
                "a policy on the readout or the states, such as EntropyBelow, or none"
            )
        if rule is not None and cache_rule != "full":
            rule.start(0, self.lm_head.weight.device)  # One that chooses in hindsight refuses.
        rounds = self.config.rounds if max_rounds is None else max_rounds
        return rule, as_size("max_rounds", rounds, MAX_ROUNDS)

    def _embed(self, ids: Tensor, mask: Tensor | None, new: int) -> tuple[PackedTokens, Tensor]:
        check_dtype("input_ids", as_tensor("input_ids", ids), (torch.int64, torch.int32))
        check_device("input_ids", ids, self.model.embed_tokens.weight.device)
        if ids.dim() != 2:
            raise ValueError(f"input_ids must have shape [batch, tokens], got {list(ids.shape)}")
        tokens, size = PackedTokens("attention_mask", mask, ids), self.config.vocab_size
        if ids.shape[1] + new > self.config.max_positions and len(ids):
            length = int(tokens.lengths.max()) + new
            if length > self.config.max_positions:
                raise ValueError(
                    f"a sequence may have {self.config.max_positions} tokens, the config's "
                    f"max_positions, got {length}"
                )
        check_values(
            f"input_ids must be in [0, {size})",
            ids if mask is None else ids.masked_fill(mask == 0, 0),
            lambda values: (values < 0) | (values >= size),
        )
        return tokens, self.model.embed_tokens(tokens.pack(ids))

    def _end_tokens(self, given: int | Sequence[int] | None) -> Tensor:
        listed = [] if given is None else given if isinstance(given, Sequence) else [given]
        for token in listed:
            if not 0 <= as_int("eos_token_id", token) < self.config.vocab_size:
                raise ValueError(
                    f"eos_token_id must be in [0, {self.config.vocab_size}), got {token}"
                )
        return torch.tensor(listed, dtype=torch.int64, device="cpu")
