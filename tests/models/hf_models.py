"""Small transformers models with random weights, in float64."""

from copy import deepcopy

import pytest
import torch

MIXED = {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"] * 2}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
SETTINGS = {
    "llama": {"attention_bias": True, "rope_parameters": YARN | {"rope_theta": 100.0}},
    "mistral": {"sliding_window": 3},
    "phi3": {"sliding_window": 4, "partial_rotary_factor": 0.5},
    "smollm3": MIXED | {"use_sliding_window": True, "no_rope_layers": [1, 1, 0, 1]},
    **dict.fromkeys(("qwen2", "qwen3"), MIXED | {"use_sliding_window": True}),
    **dict.fromkeys(("gemma3_text", "ministral", "olmo3"), MIXED),
}


def hf_model(model_type="llama", **changes):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 4}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
    sizes |= {"max_position_embeddings": 64, "initializer_range": 0.2}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
    settings = deepcopy(sizes | tokens | SETTINGS.get(model_type, {}) | changes)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(model_type, **settings)
        return transformers.AutoModelForCausalLM.from_config(config).double().eval()
