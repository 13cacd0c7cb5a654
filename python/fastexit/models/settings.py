"""The keys of an Ouro or Nanbeige config.json: which are applied, refused, or only kept."""

from collections.abc import Collection, Mapping
from typing import Any

from fastexit._core.checks import check_choice

MODEL_TYPES = ("ouro", "nanbeige")

_COMMON_KEYS = {
    "model_type": "model_type",
    "vocab_size": "vocab_size",
    "hidden_size": "hidden_size",
    "mlp_size": "intermediate_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "max_positions": "max_position_embeddings",
    "rope_theta": "rope_theta",
    "norm_eps": "rms_norm_eps",
    "tie_embeddings": "tie_word_embeddings",
}
# The key of each field of `DecoderConfig`.
KEYS = {
    "ouro": _COMMON_KEYS | {"rounds": "total_ut_steps"},
    "nanbeige": _COMMON_KEYS
    | {"rounds": "num_loops", "skip_loop_final_norm": "skip_loop_final_norm"},
}
_REQUIRED = ("vocab_size", "hidden_size", "mlp_size", "layers", "heads", "rounds")

# Settings that change what the model computes, each with the one value that the decoder has.
_COMMON_FIXED = {
    "hidden_act": "silu",
    "attention_bias": False,
    "attention_dropout": 0.0,
    "mlp_bias": False,
    "partial_rotary_factor": 1.0,
    "quantization_config": None,
    "use_sliding_window": False,
}
_FIXED = {
    "ouro": _COMMON_FIXED,
    "nanbeige": _COMMON_FIXED
    | {
        "emb_neighbor_num": None,
        "enable_depth_attention": False,
        "enable_double_loop_split": False,
        "enable_hyper_connection": False,
        "enable_mhc": False,
        "loop_share_kv": False,
        "qk_layernorm": False,
    },
}
# transformers 5 renamed the first to the second, and moved rope_theta inside.
_ROPES = ("rope_scaling", "rope_parameters")
_PLAIN_ROPE = {"rope_type": "default", "type": "default", "partial_rotary_factor": 1.0}

# Bookkeeping, and defaults for generation: the model computes the same whatever they are.
_HARMLESS = """
    add_cross_attention architectures attn_implementation auto_map bad_words_ids
    begin_suppress_tokens chunk_size_feed_forward diversity_penalty do_sample dtype early_stopping
    encoder_no_repeat_ngram_size finetuning_task id2label initializer_range is_decoder
    is_encoder_decoder keys_to_ignore_at_inference label2id length_penalty max_length min_length
    name_or_path no_repeat_ngram_size num_beam_groups num_beams num_return_sequences
    output_attentions output_hidden_states output_scores pretraining_tp problem_type pruned_heads
    remove_invalid_values repetition_penalty return_dict return_dict_in_generate suppress_tokens
    task_specific_params temperature tf_legacy_loss tie_encoder_decoder tokenizer_class top_k top_p
    torch_dtype torchscript transformers_version typical_p use_bfloat16 use_cache
"""
# These only tune what `_FIXED` keeps switched off, or say again what another key does.
_NO_EFFECT = {
    "ouro": "max_window_layers sliding_window",
    "nanbeige": """
        depth_attention_recent_window depth_attention_static_anchor_once depth_attention_stride
        emb_split_num emb_tp_num enable_h_res_identity insert_ngram_layer_idx kv_channels
        loop_loss_weights loop_middle_layers mhc_diff_for_loop mhc_double_stream_position_for_loop
        mhc_identity_nohresparam mhc_init_gating_factor mhc_sinkhorn_iterations
        ngram_compressed_tokenizer ngram_embedding_hidden_size ngram_fused_mode
        ngram_insert_all_layers ngram_layer_downproject_size ngram_mod_force_prime
        ngram_vocab_size_ratio num_residual_streams skip_ngram_for_input
    """,
}


def refusal(name: str, expected: object, found: object) -> ValueError:
    return ValueError(f"fastexit supports only {name}={expected!r}, got {found!r:.80}")


def check_fixed(given: Mapping[str, Any], fixed: Mapping[str, Any]) -> None:
    for name, expected in fixed.items():
        if given.get(name) not in (None, expected):
            raise refusal(name, expected, given[name])


def _check_supported(given: Mapping[str, Any], model_type: str) -> None:
    check_fixed(given, _FIXED[model_type])
    kinds = given.get("layer_types", [])
    if not isinstance(kinds, list) or any(kind != "full_attention" for kind in kinds):
        raise refusal("layer_types", ["full_attention", ...], kinds)
    for name in _ROPES:
        rope = given.get(name, {})
        if not isinstance(rope, dict) or any(
            key != "rope_theta" and (key, value) not in _PLAIN_ROPE.items()
            for key, value in rope.items()
        ):
            raise refusal(name, {"rope_type": "default"}, rope)


def to_fields(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of `DecoderConfig`."""
    given = {name: value for name, value in settings.items() if value is not None}
    model_type = given.get("model_type", "ouro")
    check_choice("model_type", model_type, MODEL_TYPES)
    _check_supported(given, model_type)
    keys = KEYS[model_type]
    others = {name: value for name, value in settings.items() if name not in keys.values()}
    for name in _ROPES:
        if "rope_theta" in given.get(name, {}):
            given["rope_theta"] = given[name]["rope_theta"]
    if model_type == "nanbeige" and (weights := given.get("loop_loss_weights", [])) != []:
        if not isinstance(weights, list):
            raise TypeError(f"loop_loss_weights must be a list, got {weights!r:.80}")
        if "num_loops" in given:  # Overridden, and saved again as it came.
            others["num_loops"] = given["num_loops"]
        given["num_loops"] = len(weights) + 1
    for field in _REQUIRED:
        if keys[field] not in given:
            also = "" if "model_type" in given else ", and so is model_type, taken to be 'ouro'"
            raise ValueError(f"{keys[field]} is missing{also}")
    fields = {field: given[key] for field, key in keys.items() if key in given}
    return fields | {"other_settings": others}


def from_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of `to_fields`. A kept setting that repeats a field is updated to match."""
    others, model_type = fields["other_settings"], fields["model_type"]
    own = {key: fields[field] for field, key in KEYS[model_type].items()}
    settings: dict[str, Any] = {"hidden_act": "silu", **others, **own}
    for name in _ROPES:
        if "rope_theta" in (settings.get(name) or {}):
            settings[name] = settings[name] | {"rope_theta": fields["rope_theta"]}
    if settings.get("layer_types"):
        settings["layer_types"] = ["full_attention"] * fields["layers"]
    if model_type == "nanbeige" and (weights := settings.get("loop_loss_weights")):
        if len(weights) + 1 == fields["rounds"]:
            settings["num_loops"] = others.get("num_loops", fields["rounds"])
        else:
            settings["loop_loss_weights"] = []
    return settings


def known_keys(model_type: str) -> set[str]:
    idle = _NO_EFFECT[model_type].split()
    return {*KEYS[model_type].values(), *_FIXED[model_type], *_ROPES, "layer_types", *idle}


def unknown(others: Mapping[str, Any], known: Collection[str]) -> list[str]:
    """The keys that fastexit does not know, and that might change what the model computes."""
    known = {*known, *_HARMLESS.split(), "early_exit_step", "early_exit_threshold"}
    return sorted(
        name
        for name, value in others.items()
        if value is not None
        and name not in known
        and not name.startswith("_")
        and not name.endswith("_token_id")
    )
