"""The families that the native decoder runs, by the names of Transformers' classes.

An entry holds only what a family's code does without a module or an attribute to show it. Sizes,
scales and the like are read from the model itself.
"""

from __future__ import annotations

import dataclasses
from typing import Literal


@dataclasses.dataclass(frozen=True)
class Family:
    norm_offset: float = 0.0  # a norm multiplies by this plus its weight
    # Which layers have config.sliding_window: none, all, or those that config.layer_types names.
    windows: Literal["none", "all", "by type"] = "none"
    head_norms: bool = False  # q_norm and k_norm
    norms_after: bool = False  # each branch is normalized again before it joins the residual
    joined_projections: bool = False  # qkv_proj and gate_up_proj
    gated_attention: bool = False
    caps_attention: bool = False
    sinks: bool = False
    multipliers: bool = False  # of the embedding and of each branch
    rotary_by_type: bool = False  # each type of layer has its own table
    rotary_axes: int = 1  # positions have time, height and width if this is 3
    rotary_is_halved: bool = False  # the module returns each angle once, not twice
    # With LongRoPE, the whole text is computed again as it outgrows the original length.
    recomputes_long_text: bool = False
    clamped_experts: bool = False
    shared_expert: bool = False
    router: str = "gate"


_QWEN2 = Family(windows="by type")
_QWEN2_VL = Family(windows="by type", rotary_axes=3)
_QWEN3_VL = Family(head_norms=True, rotary_axes=3)
_QWEN3_5 = Family(
    norm_offset=1.0, head_norms=True, gated_attention=True, rotary_axes=3, shared_expert=True
)
_GEMMA = Family(norm_offset=1.0, windows="by type", norms_after=True)

# By the class of the stack of blocks.
FAMILIES = {
    "LlamaModel": Family(),
    "MistralModel": Family(windows="all"),
    "MinistralModel": Family(windows="by type"),
    "MixtralModel": Family(windows="all"),
    "Phi3Model": Family(windows="all", joined_projections=True, recomputes_long_text=True),
    "GraniteModel": Family(multipliers=True),
    "Qwen2Model": _QWEN2,
    "Qwen2VLTextModel": _QWEN2_VL,
    "Qwen2_5_VLTextModel": _QWEN2_VL,
    "Qwen3Model": Family(windows="by type", head_norms=True),
    "Qwen3MoeModel": Family(windows="all", head_norms=True),
    "Qwen3VLTextModel": _QWEN3_VL,
    "Qwen3VLMoeTextModel": _QWEN3_VL,
    "Qwen3_5TextModel": _QWEN3_5,
    "Qwen3_5MoeTextModel": _QWEN3_5,
    "Gemma2Model": dataclasses.replace(_GEMMA, caps_attention=True),
    "Gemma3TextModel": dataclasses.replace(_GEMMA, head_norms=True, rotary_by_type=True),
    "GptOssModel": Family(
        windows="by type", sinks=True, rotary_is_halved=True, clamped_experts=True, router="router"
    ),
}


@dataclasses.dataclass(frozen=True)
class Head:
    """What the class with the head adds to its stack of blocks."""

    stack: str = "model"
    divides_logits: bool = False  # by config.logits_scaling
    caps_logits: bool = False  # at config.final_logit_softcapping
    prompt_inputs: frozenset[str] = frozenset()  # besides tokens; they act on the prompt alone


_IMAGES = ("pixel_values", "image_grid_thw", "image_sizes", "mm_encoder_outputs")
_VIDEOS = ("pixel_values_videos", "video_grid_thw", "second_per_grid_ts")
_VISION = Head(
    "model.language_model",
    prompt_inputs=frozenset({*_IMAGES, *_VIDEOS, "token_type_ids", "mm_token_type_ids"}),
)
_PLAIN = ("Llama", "Mistral", "Ministral", "Mixtral", "Phi3", "GptOss")
_PLAIN_QWEN = ("Qwen2", "Qwen3", "Qwen3Moe", "Qwen3_5", "Qwen3_5Moe")
_WITH_VISION = ("Llava", "Mistral3", "Gemma3")
_QWEN_WITH_VISION = ("Qwen2VL", "Qwen2_5_VL", "Qwen3VL", "Qwen3VLMoe", "Qwen3_5", "Qwen3_5Moe")
HEADS = {
    **{f"{name}ForCausalLM": Head() for name in (*_PLAIN, *_PLAIN_QWEN)},
    **{f"{name}ForConditionalGeneration": _VISION for name in (*_WITH_VISION, *_QWEN_WITH_VISION)},
    "GraniteForCausalLM": Head(divides_logits=True),
    "Gemma2ForCausalLM": Head(caps_logits=True),
    "Gemma3ForCausalLM": Head(caps_logits=True),
}

# By the class of the module.
ACTIVATIONS = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
    "ReLU": "relu",
}

STATIC_ROPE_TYPES = ("default", "linear", "yarn", "llama3", "proportional")
LENGTH_DEPENDENT_ROPE_TYPES = ("dynamic", "longrope")

# The fields of these families' configs whose effect is known. A field that a later Transformers
# adds must be at its default.
KNOWN_SETTINGS = frozenset(
    """
    vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads head_dim
    num_key_value_heads hidden_act hidden_activation rms_norm_eps attention_bias mlp_bias
    tie_word_embeddings max_position_embeddings original_max_position_embeddings rope_parameters
    layer_types sliding_window use_sliding_window max_window_layers use_bidirectional_attention
    query_pre_attn_scalar attn_logit_softcapping final_logit_softcapping
    embedding_multiplier residual_multiplier attention_multiplier logits_scaling
    num_experts num_local_experts num_experts_per_tok moe_intermediate_size norm_topk_prob
    decoder_sparse_step mlp_only_layers shared_expert_intermediate_size swiglu_alpha swiglu_limit
    linear_conv_kernel_dim linear_key_head_dim linear_value_head_dim linear_num_key_heads
    linear_num_value_heads
    initializer_range use_cache pad_token_id bos_token_id eos_token_id pretraining_tp
    attention_dropout resid_pdrop embd_pdrop router_jitter_noise router_aux_loss_coef
    output_router_logits
    """.split()  # noqa: SIM905
)
