"""llama.cpp on a model of the same shape. It runs Nanbeige's loops natively, each in turn.

It needs `gguf` and `llama-cpp-python`. pip builds the second from source, for this processor. A
binary without vector instructions would flatter us.
"""

import ctypes
from collections.abc import Iterator
from pathlib import Path

import gguf
import llama_cpp
import torch
from fastexit.models import LoopedDecoder

_NAMES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "q_proj": "attn_q",
    "k_proj": "attn_k",
    "v_proj": "attn_v",
    "o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "gate_proj": "ffn_gate",
    "up_proj": "ffn_up",
    "down_proj": "ffn_down",
}


def write_gguf(model: LoopedDecoder, path: Path) -> None:
    """Of a bfloat16 model. Nanbeige lacks two of Ouro's four norms, so only the cost is alike."""
    config, writer = model.config, gguf.GGUFWriter(path, "nanbeige")
    writer.add_uint32("nanbeige.num_loops", config.rounds)
    writer.add_block_count(config.layers)
    writer.add_context_length(4096)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.mlp_size)
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_layer_norm_rms_eps(config.norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    for name, weight in model.state_dict().items():
        *owners, module, kind = name.split(".")
        if module not in _NAMES or kind != "weight":
            continue
        block = f"blk.{owners[2]}." if "layers" in owners else ""
        key = f"{block}{_NAMES[module]}.weight"
        if weight.dim() == 1:
            writer.add_tensor(key, weight.float().numpy())
        else:
            bits = weight.view(torch.uint8).numpy()
            writer.add_tensor(key, bits, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def quantize(source: Path, target: Path, kind: str) -> None:
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if llama_cpp.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(options)):
        raise RuntimeError(f"llama.cpp could not write {target}")


class LlamaCpp:
    """With llama.cpp's default settings, on torch's number of threads."""

    def __init__(self, path: Path) -> None:
        llama_cpp.llama_backend_init()
        options = llama_cpp.llama_model_default_params()
        self._model = llama_cpp.llama_model_load_from_file(bytes(path), options)
        if not self._model:
            raise RuntimeError(f"llama.cpp could not load {path}")

    def close(self) -> None:
        llama_cpp.llama_model_free(self._model)

    def steps(self, prompts: list[list[int]], new: int, temperature: float) -> Iterator[None]:
        """Yields when it is ready, and then after each step, which gives every sequence a token."""
        options = llama_cpp.llama_context_default_params()
        options.n_threads = options.n_threads_batch = torch.get_num_threads()
        options.n_seq_max = len(prompts)
        options.n_ctx = len(prompts) * (len(prompts[0]) + new)
        context = llama_cpp.llama_init_from_model(self._model, options)
        sampler = llama_cpp.llama_sampler_chain_init(llama_cpp.llama_sampler_chain_default_params())
        llama_cpp.llama_sampler_chain_add(sampler, llama_cpp.llama_sampler_init_temp(temperature))
        llama_cpp.llama_sampler_chain_add(sampler, llama_cpp.llama_sampler_init_dist(0))
        batch, position, fresh = llama_cpp.llama_batch_init(options.n_ctx, 0, 1), 0, prompts
        try:
            yield
            for _ in range(new):
                length = len(fresh[0])
                batch.n_tokens = len(fresh) * length
                for row in range(batch.n_tokens):
                    sequence, k = divmod(row, length)
                    batch.token[row], batch.pos[row] = fresh[sequence][k], position + k
                    batch.n_seq_id[row], batch.seq_id[row][0] = 1, sequence
                    batch.logits[row] = k == length - 1
                if status := llama_cpp.llama_decode(context, batch):
                    raise RuntimeError(f"llama_decode returned {status}")
                lasts = range(length - 1, batch.n_tokens, length)
                fresh = [[llama_cpp.llama_sampler_sample(sampler, context, row)] for row in lasts]
                position += length
                yield
        finally:
            llama_cpp.llama_batch_free(batch)
            llama_cpp.llama_sampler_free(sampler)
            llama_cpp.llama_free(context)
