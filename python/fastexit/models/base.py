"""The base class of any looped language model: training, recording and decoding."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from fastexit._core.checks import as_tensor, assert_values, check_device, check_dtype
from fastexit._core.limits import as_size
from fastexit._core.signals import Signals
from fastexit.engine.arguments import (
    Callables,
    as_callables,
    as_end_tokens,
    as_seeds,
    refuse_keywords,
)
from fastexit.engine.generation import Generation, LockstepEngine, Streamer, complete
from fastexit.engine.mixing import check_tokens_are_independent
from fastexit.engine.scheduler import Engine
from fastexit.evaluation.recording import Recording
from fastexit.looped.context import Context
from fastexit.looped.documents import IGNORED, Documents
from fastexit.looped.loop import resolve_loop
from fastexit.looped.rules import CacheRule, as_rule
from fastexit.looped.stages import tensors_of
from fastexit.looped.unroll import Recomputation
from fastexit.models import ties
from fastexit.models.choices import Choices, Chosen, Prompts, choose, record_choices
from fastexit.models.objective import check_objective, token_loss
from fastexit.models.recording import record_tokens
from fastexit.models.trainer import TrainerSupport, check_library_inputs
from fastexit.models.trajectory import Trajectory, Unrolling, unpacked
from fastexit.policies.base import Policy
from fastexit.runtime.arguments import as_count, as_rounds
from fastexit.runtime.packing import PackedTokens


class LoopedModel(TrainerSupport):
    """A language model that runs a prelude, the same round several times, and a coda.

    A subclass sets `lm_head`, and writes `run_prelude` and `run_round`. It may add `run_coda` and
    `exit_signals`. They get packed tokens, [tokens, ...], which may interact only in `ctx.attend`.

    >>> from torch import nn
    >>> class Mine(LoopedModel):
    ...     def __init__(self):
    ...         super().__init__(rounds=3)
    ...         self.embed, self.qkv = nn.Embedding(50, 8), nn.Linear(8, 24)
    ...         self.lm_head = nn.Linear(8, 50)
    ...     def run_prelude(self, ids, ctx):
    ...         return self.embed(ids)
    ...     def run_round(self, x, ctx):
    ...         query, key, value = self.qkv(x).view(-1, 3, 2, 4).unbind(1)
    ...         return x + ctx.attend(0, query, key, value).flatten(1)
    >>> model, prompt = Mine(), torch.tensor([[1, 2, 3]])
    >>> model(prompt).logits.shape, model.generate(prompt, 5).tokens.shape
    (torch.Size([1, 3, 3, 50]), torch.Size([1, 8]))
    """

    rounds: int
    cache_rule: CacheRule
    """What later tokens see of one that has exited, in training, recording and decoding alike.
    Like `rounds`, it is a setting and not in the `state_dict`. `save_pretrained` stores it."""
    max_positions: int | None
    """The most tokens that a sequence may have."""
    objective: dict[str, Any]
    """The `exit_entropy_weight`, `prior`, `prior_weight` and `round_cost` of the loss that `labels`
    give, as in `expected_loss`. It starts empty."""
    eos_token_id: list[int]
    """The tokens that end a text in decoding."""
    default_policy: Policy | None
    """The exit rule in decoding, unless another is given. A checkpoint may name one."""
    checkpoints_by_layer = False
    """True if the model runs each of its layers through `ctx.checkpoint`."""
    _is_built_in = False

    def __init__(
        self, rounds: int, *, cache_rule: CacheRule = "full", max_positions: int | None = None
    ) -> None:
        super().__init__()
        self.rounds = as_rounds("rounds", rounds)
        self.cache_rule = as_rule("cache_rule", cache_rule).name
        self.max_positions = max_positions and as_count("max_positions", max_positions)
        self.objective, self.eos_token_id, self.default_policy = {}, [], None
        self._recomputation: Recomputation | None = None
        ties.keep_through_loading(self)

    def run_prelude(self, ids: Tensor, ctx: Context) -> Any:
        """From token ids [tokens] to the first state.

        A state is a tensor with tokens first, or a tuple of them that starts with the looped one.
        """
        raise NotImplementedError(f"{type(self).__name__} must define run_prelude(self, ids, ctx)")

    def run_round(self, state: Any, ctx: Context) -> Any:
        """The next state, of the same shapes. It must not change `state` in place."""
        raise NotImplementedError(f"{type(self).__name__} must define run_round(self, state, ctx)")

    def run_coda(self, state: Any, ctx: Context) -> Tensor:
        """The input of `lm_head`, [tokens, hidden], after any round. Default: the looped tensor."""
        return tensors_of(state)[0]

    def exit_signals(self, state: Any) -> Signals | None:
        """`Signals(gate_logits=...)` or `score=`, each [tokens], after any round. Default: none."""
        return None

    # Model code often assigns these three names, so each has a setter.
    _device: torch.device | None = None
    _dtype: torch.dtype | None = None
    _vocab_size: int | None = None

    @property
    def device(self) -> torch.device:
        """The device that it runs on, even if accelerate has offloaded its weights."""
        device = self._device or next(self.parameters()).device
        return self._execution_device() or device if device.type == "meta" else device

    @device.setter
    def device(self, device: torch.device | str | None) -> None:
        self._device = None if device is None else torch.empty(0, device=device).device

    @property
    def dtype(self) -> torch.dtype:
        return self._dtype or next(self.parameters()).dtype

    @dtype.setter
    def dtype(self, dtype: torch.dtype | None) -> None:
        self._dtype = dtype

    @property
    def vocab_size(self) -> int:
        """The number of token ids. Default: `out_features` of `lm_head`, or of its last layer."""
        if self._vocab_size is not None:
            return self._vocab_size
        for module in (self.lm_head, *reversed(list(self.lm_head.modules()))):
            if isinstance(size := getattr(module, "out_features", None), int):
                return size
        raise TypeError("lm_head has no out_features, so the model must set vocab_size")

    @vocab_size.setter
    def vocab_size(self, size: int) -> None:
        self._vocab_size = as_size("vocab_size", size)

    def gradient_checkpointing_enable(
        self,
        gradient_checkpointing_kwargs: Mapping[str, Any] | None = None,
        every_n_layers: int = 1,
    ) -> None:
        """Runs each round, or each layer, again in the backward pass, to keep fewer activations.

        The keywords are those of `torch.utils.checkpoint.checkpoint`. `use_reentrant` has no
        effect, because reentrant checkpointing loses gradients under some cache rules.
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
        cache_rule: CacheRule | None = None,
        logits: bool | None = None,
        max_rounds: int | None = None,
        group: "dist.ProcessGroup | None" = None,
        labels: Tensor | None = None,
        position_ids: Tensor | None = None,
        num_items_in_batch: Tensor | int | None = None,
        **library_inputs: Any,
    ) -> Trajectory:
        """The states, logits and signals of each round, with gradients.

        `torch.compile` makes the call one graph of fixed shapes, which computes padding and exited
        tokens and then masks them.

        Args:
            input_ids: [batch, tokens].
            attention_mask: False or 0 at padding, which may be anywhere and is not computed.
            policy: Gives `.index`. Under any rule but "full", a token runs no round after its exit.
            cache_rule: Default: the model's.
            logits: False leaves them out, with the readout's signals unless `policy` needs one.
                Default: True, unless there are `labels`.
            max_rounds: Default: the model's rounds.
            group: As in `run_adaptive`.
            labels: [batch, tokens], which give `.loss` by `objective`. Each token predicts the
                label of the next real token of its document, unless that label is -100. A head
                with an adapter, a hook or a quantized weight is called on chunks of tokens, and
                again in the backward pass.
            position_ids: [batch, tokens] or [1, tokens]. A 0 starts a new document, which sees
                nothing of the one before. Default: each row is one document.
            num_items_in_batch: Divides the summed loss, in place of this batch's count of labels,
                so that accumulated batches add up to their mean.
        """
        check_library_inputs(library_inputs, position_ids)
        loop = resolve_loop(self, policy, cache_rule, max_rounds)
        # A compiled graph has fixed shapes, so it computes padding and masks it afterwards.
        is_traced = torch.compiler.is_compiling()
        tokens, ids = self._pack(input_ids, attention_mask, position_ids is None, is_traced)
        if not (is_traced or self._is_built_in):
            check_tokens_are_independent(self, "forward")
        documents, targets = Documents(tokens, position_ids, self.max_positions), None
        if labels is not None:
            targets = documents.targets(labels, self.vocab_size)
        keeps_logits = labels is None if logits is None else logits
        model = self._with_neftune(tokens.shape[1])
        unrolling = Unrolling(model, loop, documents, self._recomputation, keeps_logits)
        found, last = unrolling.run(ids, group, only_loss=targets is not None and not keeps_logits)
        if targets is not None:
            check_objective(self.objective, found.gate_logits is not None)
            loss, losses = token_loss(
                self.lm_head, found, last, targets, self.objective, num_items_in_batch
            )
            found = replace(found, loss=loss, round_losses=losses)
        return unpacked(found, tokens)

    def trajectory(self, *arguments: Any, **options: Any) -> Trajectory:
        """The same as calling the model."""
        result: Trajectory = self(*arguments, **options)
        return result

    def record(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        *,
        policy: object = None,
        cache_rule: CacheRule | None = None,
        max_rounds: int | None = None,
        position_ids: Tensor | None = None,
    ) -> Recording:
        """The signals, loss and correctness of each predicted token at each round.

        The arguments are those of a forward call, and `labels` default to `input_ids`. Each row, or
        each packed document, is one cluster. `policy` matters only under "copy_exit" and "skip",
        where its exits change later tokens. The logits of all rounds are never held.
        """
        loop = resolve_loop(self, policy, cache_rule, max_rounds)
        tokens, _ = self._pack(input_ids, attention_mask, position_ids is None)
        documents = Documents(tokens, position_ids, self.max_positions)
        targets = documents.targets(input_ids if labels is None else labels, self.vocab_size)
        inputs = {"attention_mask": attention_mask, "position_ids": position_ids}
        return record_tokens(
            self, loop, input_ids, inputs, tokens.unpack(targets, IGNORED), documents.numbers()
        )

    def record_choices(
        self,
        prompts: Prompts,
        choices: Choices,
        answers: Sequence[int],
        *,
        max_rounds: int | None = None,
        generator: torch.Generator | None = None,
        progress: bool = True,
    ) -> Recording:
        """Multiple-choice questions at every depth, with one row for each question.

        A choice's score at a round is its summed log-probability. The readout signals and the loss
        are those of the softmax over a question's choices. The gate and state signals are those of
        its prompt's last token. A prompt runs once for all its choices, and a prefix that prompts
        share runs once for each batch. Sharded weights are refused.

        Args:
            prompts: For each question, a list of token ids.
            choices: For each question, two or more lists of token ids.
            answers: For each question, the index of the right choice.
            generator: Seeds `ctx.rand`, such as Huginn's start state. Default: torch's own.
        """
        loop = resolve_loop(self, None, None, max_rounds)
        return record_choices(self, loop, prompts, choices, answers, progress, generator)

    def choose(
        self,
        prompts: Prompts,
        choices: Choices,
        *,
        policy: object = None,
        max_rounds: int | None = None,
        generator: torch.Generator | None = None,
        progress: bool = True,
    ) -> Chosen:
        """Answers questions, and runs each only until `policy` exits. Default: the last round.

        The policy sees the signals of `record_choices`, so it exits where it does on a recording.
        For a model whose prelude calls `ctx.rand`, that takes the same questions and a `generator`
        with the same seed. Noise in a round or a coda may differ between the two calls.
        """
        loop = resolve_loop(self, policy, None, max_rounds)
        return choose(self, loop, prompts, choices, progress, generator)

    def generate(
        self,
        input_ids: Tensor,
        max_new_tokens: int | None = None,
        *,
        policy: object = None,
        cache_rule: CacheRule | None = None,
        prefill: Literal["policy", "full"] = "policy",
        attention_mask: Tensor | None = None,
        eos_token_id: int | Iterable[int] | None = None,
        max_rounds: int | None = None,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        generator: torch.Generator | None = None,
        logits_processor: Callables = None,
        stopping_criteria: Callables = None,
        speculate: bool | None = None,
        streamer: Streamer | None = None,
        compile: bool | None = None,
        **unsupported: object,
    ) -> Generation:
        """Continues each row of `input_ids` through an `Engine`, which explains most arguments.

        Args:
            max_new_tokens: Required.
            attention_mask: False or 0 at padding, which goes on the left.
            generator: Gives each row its seed. Default: torch's default generator.
            logits_processor: As in transformers, it is called once for each column of tokens, on
                the whole batch with its padding. So are the `stopping_criteria`. Rows wait for each
                other at each column, and a finished row has scores of 0.
            streamer: As in transformers: `put` gets the prompt, then each column of tokens once it
                is final, and `end` is called last.
            unsupported: Any other keyword raises. For one of transformers', such as `do_sample`,
                the error says what to pass instead.
        """
        if streamer is not None and not (hasattr(streamer, "put") and hasattr(streamer, "end")):
            raise TypeError(f"streamer must have put and end, got a {type(streamer).__name__}")
        with ExitStack() as cleanup:
            if streamer is not None:
                cleanup.callback(streamer.end)  # Even after an error, for a waiting thread.
            refuse_keywords(unsupported)
            resolve_loop(self, policy, cache_rule, max_rounds)  # Names a missing lm_head first.
            tokens, ids = self._pack(input_ids, attention_mask, False)
            batch, width = tokens.shape
            if not width or (tokens.mask is not None and not tokens.mask[:, -1].all()):
                raise ValueError("each prompt must end in a real token: pad on the left")
            new = as_size("max_new_tokens", max_new_tokens, least=0)
            processors = as_callables("logits_processor", logits_processor)
            criteria = as_callables("stopping_criteria", stopping_criteria)
            end_tokens = as_end_tokens(self, eos_token_id)
            options: dict[str, Any] = {
                "policy": policy,
                "cache_rule": cache_rule,
                "max_sequences": max(batch, 1),
                "max_rounds": max_rounds,
                "prefill": prefill,
                "speculate": speculate,
                "compile": compile,
                "max_reuse_bytes": 0,
            }
            engine: Engine
            if processors or criteria:
                # Padding may hold any number, and processors index the scores with these ids.
                shown = input_ids.long().clamp(0, self.vocab_size - 1)
                engine = LockstepEngine(self, shown, processors, criteria, end_tokens, **options)
            else:
                engine = Engine(self, **options)
            prompts = ids.cpu().split(tokens.lengths.tolist())
            requests = [
                engine.add(
                    prompt,
                    new,
                    temperature=temperature,
                    top_k=top_k,
                    top_p=top_p,
                    seed=seed,
                    eos_token_id=eos_token_id,
                )
                for prompt, seed in zip(prompts, as_seeds(generator, batch), strict=False)
            ]
            if streamer is not None:
                streamer.put(input_ids.cpu())
            return complete(engine, requests, input_ids, new, end_tokens, streamer)

    def _pack(
        self, ids: Tensor, mask: Tensor | None, checks_length: bool, keeps_padding: bool = False
    ) -> tuple[PackedTokens, Tensor]:
        check_dtype("input_ids", as_tensor("input_ids", ids), (torch.int64, torch.int32))
        check_device("input_ids", ids, self.device)
        if ids.dim() != 2:
            raise ValueError(f"input_ids must have shape [batch, tokens], got {list(ids.shape)}")
        tokens = PackedTokens("attention_mask", mask, ids, keeps_padding)
        size, limit = self.vocab_size, self.max_positions
        if checks_length and limit is not None and ids.shape[1] > limit and len(ids):
            assert_values(
                f"a sequence may have {limit} tokens, the model's max_positions",
                tokens.lengths.max(),
                lambda length: length > limit,
            )
        ids = ids if tokens.mask is None else ids.where(tokens.mask, 0)
        assert_values(f"input_ids must be in [0, {size})", ids, lambda x: (x < 0) | (x >= size))
        return tokens, tokens.pack(ids).long()

    # On CUDA, `generate` leaves its graphs and cache in `_runner` for the next call.
    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        return {name: value for name, value in state.items() if name != "_runner"}

    def train(self, mode: bool = True) -> Any:
        if mode:
            vars(self).pop("_runner", None)
        return super().train(mode)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        vars(self).pop("_runner", None)
        self._device = self._dtype = None  # After a move or a cast, both are read from the weights.
        return super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
