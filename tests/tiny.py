"""Any type of model in transformers at a tiny size, from its default config."""

import contextlib

import torch
import transformers
from transformers import AutoModelForCausalLM, PreTrainedConfig

VOCAB, MOST_WEIGHTS = 256, 15_000_000
_SIZES = {
    VOCAB: "vocab_size vocab_size_per_layer_input max_position_embeddings n_positions max_seq_len max_target_positions",
    128: "d_inner n_inner mamba_d_ssm projection_dim",
    96: "intermediate_size ffn_dim ffn_hidden_size decoder_ffn_dim encoder_ffn_dim dff d_ff intermediate_size_mlp "
    "dense_intermediate_size shared_intermediate_size block_ff_dim prefix_dense_intermediate_size",
    64: "hidden_size d_model n_embd embedding_size emb_dim embed_dim word_embed_proj_dim lru_width "
    "attention_hidden_size embedding_dim input_embedding_size output_embedding_size out_hidden_size",
    32: "moe_intermediate_size shared_expert_intermediate_size moe_shared_expert_intermediate_size "
    "expert_ffn_hidden_size expert_intermediate_size",
    16: "head_dim global_head_dim swa_head_dim kv_channels kv_lora_rank q_lora_rank o_lora_rank v_head_dim "
    "swa_v_head_dim linear_key_head_dim linear_value_head_dim linear_head_dim mamba_head_dim mamba_d_head "
    "mamba_headdim chunk_size mamba_chunk_size "
    "sliding_window attention_chunk_size local_attention index_head_dim hidden_size_per_layer_input dim_head",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_n_heads mamba_num_heads n_mamba_heads ssm_state_size "
    "mamba_d_state state_size laurel_rank",
    4: "num_attention_heads num_key_value_heads n_head n_heads num_heads decoder_attention_heads "
    "encoder_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts linear_num_value_heads "
    "linear_num_heads swa_num_attention_heads swa_num_key_value_heads num_global_key_value_heads index_n_heads "
    "zero_expert_num",
    2: "num_experts_per_tok moe_topk moe_k top_k_experts linear_num_key_heads o_groups",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace",
}
SIZES = {name: size for size, names in _SIZES.items() for name in names.split()}
_DEPTHS = "num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "encoder_layers", "depth"
_ALWAYS = "head_dim", "num_key_value_heads", "num_experts", "n_routed_experts", "num_experts_per_tok"
# What the defaults leave out, or what follows from other sizes.
EXTRA = {
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "bamba": {"attn_layer_indices": [1]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "mamba2": {"num_heads": 8},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "gemma3n_text": {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2},
    "gemma4_text": {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2},
    "zaya": {"num_experts_per_tok": 1},
    "dots1": {"n_shared_experts": 1},
    "kimi_linear": {"num_experts_per_token": 2},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    **{kind: {"head_dim": 8} for kind in ("deepseek_v3", "axk1", "longcat_flash", "youtu")},
    **{kind: {"attention_hidden_size": 128, "attention_head_dim": 32} for kind in ("zamba", "zamba2")},
    "xmod": {"default_language": "en_XX"},
}


def _shrunk(name, value, depth, layers):
    if isinstance(value, list | tuple) and len(value) == depth:  # one entry for each layer; all kinds are kept
        kinds = [x for i, x in enumerate(value) if x not in value[:i]]
        return [_shrunk(name, x, None, layers) for x in (kinds * layers)[:layers]]
    if name in _DEPTHS and type(value) is int:
        return layers
    if name in SIZES and ((type(value) is int and value > 0) or (value is None and name in _ALWAYS)):
        return SIZES[name]
    if name.endswith(("_token_id", "_token_index")) and value is not None:
        special = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
        return special.get(name, 100 + sum(name.encode()) % 150)
    if name == "rope_parameters" and isinstance(value, dict) and "mrope_section" in value:
        return value | {"mrope_section": [2, 3, 3]}
    return {"is_decoder": True, "causal": True}.get(name, value) if value is False else value


def _options(config, layers):
    given = config.to_dict()
    depth = next((given[name] for name in _DEPTHS if type(given.get(name)) is int), None)
    options = {}
    for name, value in given.items():
        if isinstance(inner := vars(config).get(name), PreTrainedConfig):
            options[name] = _options(inner, layers) | {"model_type": inner.model_type}
        elif (small := _shrunk(name, value, depth, layers)) != value:
            options[name] = small
    return options | EXTRA.get(config.model_type, {})


def tiny(kind, auto=AutoModelForCausalLM, **overrides):
    """Raises whatever the config or the model does, if they do not take these sizes."""
    make = transformers.CONFIG_MAPPING[kind]
    options = _options(make(), 4)
    for name, value in overrides.items():
        options[name] = options.get(name, {}) | value if isinstance(value, dict) else value
    config = make(**options)
    with torch.device("meta"):
        if (size := sum(p.numel() for p in auto.from_config(config).parameters())) > MOST_WEIGHTS:
            raise ValueError(f"it has {size:,} weights")
    torch.manual_seed(0)
    model = auto.from_config(config)
    with torch.no_grad():  # a branch that starts at zero, or near it, would hide a fault
        for p in model.parameters():
            p.add_(torch.randn_like(p), alpha=0.05 if p.dim() > 1 else 0.02)
    with contextlib.suppress(AttributeError):
        model.generation_config.eos_token_id = None
    return model.train()
