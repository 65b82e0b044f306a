"""The settings of a small model of each architecture that GGUF files may have."""

SIZES = {
    "vocab_size": 96,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 16384,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 4.0,
    "original_max_position_embeddings": 4096,
}
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.75,
    "long_factor": [2.0 + i for i in range(12)],
    "short_factor": [1 + i / 4 for i in range(12)],
}
DELTA_RULE = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.5,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    },
}
GEMMA = {"sliding_window": 4, "query_pre_attn_scalar": 32}
GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
FAMILIES = {
    "llama": {"rope_parameters": LLAMA3, "attention_bias": True, "tie_word_embeddings": True},
    "mixtral": LOCAL_EXPERTS,
    "granite": {
        "attention_multiplier": 0.25,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.5,
        "logits_scaling": 2.0,
    },
    "qwen2": {"rope_parameters": YARN},
    "qwen3": {"head_dim": 64},
    "qwen3_moe": EXPERTS | {"norm_topk_prob": True},
    "qwen3_5_text": DELTA_RULE,
    "qwen3_5_moe_text": DELTA_RULE | EXPERTS | {"shared_expert_intermediate_size": 64},
    "phi3": {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 4096},
    "gemma2": GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": GEMMA | {"num_hidden_layers": 6, "rope_parameters": GEMMA3_ROPE},
    "gpt_oss": LOCAL_EXPERTS | {"sliding_window": 4, "rope_parameters": YARN | {"truncate": False}},
}

# Every matrix has whole blocks of 256 inputs.
WIDE = {"hidden_size": 256, "head_dim": 64}
WIDER_IN_FAMILY = {
    "original_max_position_embeddings": {"num_attention_heads": 8, "head_dim": 32},
    "num_experts": {"moe_intermediate_size": 256},
    "shared_expert_intermediate_size": {"shared_expert_intermediate_size": 256},
    "linear_num_value_heads": {"linear_num_value_heads": 8},
    "query_pre_attn_scalar": {"query_pre_attn_scalar": 64},
}
