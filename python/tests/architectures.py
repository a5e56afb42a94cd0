"""Builds any architecture of transformers with few parameters, by the names that configs have for their sizes."""

import torch
import transformers

HIDDEN, HEADS, VOCABULARY = 64, 4, 128
MOST_PARAMETERS = 30_000_000
_SIZES = {
    HIDDEN: "hidden_size d_model n_embd embed_dim emb_dim embedding_size embedding_dim dim word_embed_proj_dim d_embed "
    "attention_hidden_size lru_width hidden_size_global projection_dim out_hidden_size input_embedding_size "
    "output_embedding_size adapter_in_dim adapter_out_dim adapter_input_size adapter_output_size "
    "mamba_d_ssm context_length",
    96: "intermediate_size ffn_dim d_ff n_inner dff d_inner encoder_ffn_dim decoder_ffn_dim ffn_hidden_size dim_ff "
    "shared_intermediate_size intermediate_size_mlp dense_intermediate_size feed_forward_size mlp_dim "
    "prefix_dense_intermediate_size",
    32: "moe_intermediate_size shared_expert_intermediate_size expert_ffn_hidden_size q_lora_rank kv_lora_rank "
    "moe_shared_expert_intermediate_size o_lora_rank index_head_dim",
    HEADS: "num_attention_heads num_key_value_heads n_head n_heads num_heads attention_heads encoder_attention_heads "
    "decoder_attention_heads num_kv_heads kv_n_heads linear_num_key_heads linear_num_value_heads index_n_heads "
    "num_encoder_attention_heads num_decoder_attention_heads num_global_key_value_heads swa_num_attention_heads "
    "swa_num_key_value_heads linear_num_heads num_experts num_local_experts n_routed_experts moe_num_experts "
    "zero_expert_num",
    16: "head_dim d_kv d_head dim_head v_head_dim kv_channels linear_key_head_dim linear_value_head_dim "
    "global_head_dim swa_head_dim linear_head_dim attention_head_dim hidden_size_per_layer_input mamba_d_state "
    "state_size ssm_state_size mamba_chunk_size chunk_size",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim",
    2: "num_experts_per_tok num_experts_per_token moe_topk moe_k top_k_experts",
    1: "n_group num_expert_group topk_group n_groups mamba_n_groups first_k_dense_replace",
    0: "num_kv_shared_layers",
    VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
}
SIZES = {name: size for size, names in _SIZES.items() for name in names.split()}
DEPTHS = [
    "num_hidden_layers",
    "n_layer",
    "n_layers",
    "num_layers",
    "encoder_layers",
    "decoder_layers",
    "depth",
    "num_blocks",
]
# What the names do not settle.
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16}
_ZAMBA = {"num_hidden_layers": 3, "layers_block_type": ["linear_attention", "hybrid", "hybrid"]}
_ZAMBA |= {"attention_hidden_size": 128, "attention_head_dim": 32}
_INDEXER = {"n_heads": 2, "kv_heads": 1, "head_dim": 16, "budget": 8, "compress_ratio": 2}
SPECIAL = {
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "granitemoehybrid": _MAMBA | {"layer_types": ["mamba", "attention"]},
    "falcon_h1": {"mamba_n_heads": 4, "mamba_d_head": 16},
    "mamba2": {"num_heads": 8},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "attention_layers": ["global", "local"]},
    "xmod": {"default_language": "en_XX"},
    "blt": {"encoder_hash_byte_group_vocab": 32},
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}},
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 64},
    },
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dory": {"n_input_layers": 2, "n_recurrent_layers": 2, "n_output_layers": 2, "num_hidden_layers": 6}
    | {"layer_types": ["sliding_attention", "mlp"] * 2 + ["full_attention", "mlp"]},
    "dots1": {"n_shared_experts": 1, "n_routed_experts": 4, "num_experts_per_tok": 2},
    **{kind: {"head_dim": 16} for kind in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    "dots3_note_text": {"head_dim": 16},
    "kolibri1_1": {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "indexed_attention"]}
    | {"index_layers": [1], "index_num_heads": 1, "kv_source_layers": [0, 1], "mlp_only_layers": [0]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mimo_v2_flash": {"num_key_value_heads": 2, "head_dim": 24},
    "nemotron": {"num_key_value_heads": 4},
    "qwen4_exp_text": {f"indexer_{name}": size for name, size in _INDEXER.items()},
    "idefics3_vision": {"image_size": 64},
    "qwen2_vl_text": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "reformer": {"is_decoder": True, "axial_pos_embds": False, "attn_layers": ["local", "local"]},
    "zamba": _ZAMBA,
    "zamba2": _ZAMBA | {"hybrid_layer_ids": [1, 2], "mamba_headdim": 16},
    "zaya": {"num_experts_per_tok": 1},
}


def _shrink(keys):
    """``keys`` is a config as a dictionary. A list with an entry for each layer keeps one of each kind."""
    depth = next((keys[name] for name in DEPTHS if isinstance(keys.get(name), int)), None)
    lists = [it for it in keys.values() if isinstance(it, list | tuple) and len(it) == depth]
    rows = [str([it[i] for it in lists]) for i in range(depth or 0)]
    kept = sorted({0, min(1, len(rows) - 1), *sorted(map(rows.index, set(rows)))[:3]}) if rows else []
    small = {}
    for name, value in keys.items():
        if name == "per_layer_config":
            value = {}
        elif isinstance(value, dict):
            value = _shrink(value)
        elif any(value is it for it in lists):
            value = [min(value[i], SIZES[name]) if name in SIZES else value[i] for i in kept]
        elif isinstance(value, int) and not isinstance(value, bool):
            is_token = str(name).endswith(("token_id", "token_index"))
            value = len(kept) if name in DEPTHS else value % VOCABULARY if is_token else SIZES.get(name, value)
        small[name] = value
    if "qk_rope_head_dim" in small:
        small |= {name: size for name, size in [("head_dim", 8), ("qk_head_dim", 16)] if name in small}
    return small | SPECIAL.get(keys.get("model_type"), {})


def build(kind, auto_class, **more):
    config_class = transformers.CONFIG_MAPPING[kind]
    config = config_class.from_dict(_shrink(config_class().to_dict()) | more)
    with torch.device("meta"):
        size = sum(it.numel() for it in auto_class.from_config(config).parameters())
    if size > MOST_PARAMETERS:
        raise ValueError(f"it has {size} parameters")
    model = auto_class.from_config(config, dtype=torch.float32).eval().requires_grad_(False)
    # Some start with zeros, which would hide a wrong product.
    for name, parameter in model.named_parameters():
        if parameter.ndim == 2 and parameter.is_floating_point() and name.endswith("weight"):
            parameter.normal_(0, 0.1)
    return model
