"""Makes a tiny random model of any class of Transformers, from its default config."""

import contextlib
import copy
import inspect

import torch
import transformers

_MOST_PARAMETERS = 25_000_000
_VOCABULARY = 128
_LAYER_COUNTS = """num_hidden_layers num_layers n_layer n_layers depth encoder_layers decoder_layers
    num_decoder_layers num_encoder_layers num_blocks num_layers_per_stack num_global_layers"""
_SIZES = {
    _VOCABULARY: """vocab_size src_vocab_size tgt_vocab_size decoder_vocab_size text_vocab_size
        vocab_size_per_layer_input unpadded_vocab_size entity_vocab_size""",
    64: """hidden_size d_model n_embd n_embed dim embed_dim emb_dim embedding_size embedding_dim
        word_embed_proj_dim out_hidden_size projection_dim attention_hidden_size lru_width
        text_hidden_size vision_hidden_size mm_hidden_size projector_hidden_size output_dim
        cross_attention_hidden_size encoder_hidden_size mamba_d_ssm pooler_hidden_size
        hidden_size_global adapter_in_dim adapter_out_dim adapter_input_size codebook_dim
        audio_hidden_size vision_output_dim projector_input_dim projector_output_dim
        image_token_embed_dim shape_embed_dim pronunciation_embed_dim""",
    96: """intermediate_size d_ff n_inner ffn_dim encoder_ffn_dim decoder_ffn_dim ffn_hidden_size
        d_inner dff hidden_dim dim_ff intermediate_size_mlp dense_intermediate_size mlp_dim
        feed_forward_size prefix_dense_intermediate_size""",
    32: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size
        moe_shared_expert_intermediate_size expert_ffn_hidden_size q_lora_rank kv_lora_rank
        o_lora_rank head_dim d_kv d_head dim_head v_head_dim kv_channels swa_head_dim
        global_head_dim index_head_dim hidden_size_per_layer_input linear_key_head_dim
        linear_value_head_dim linear_head_dim attention_head_size share_expert_dim
        moe_hidden_size base_channels latent_channels num_filters shared_experts_intermediate_size
        downsample_hidden_size""",
    16: """qk_rope_head_dim qk_nope_head_dim rotary_dim state_size ssm_state_size mamba_d_state
        chunk_size mamba_chunk_size mamba_head_dim time_step_rank mamba_dt_rank""",
    8: """num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num
        mamba_num_heads""",
    2: f"""num_attention_heads n_head n_heads num_heads encoder_attention_heads attention_heads
        decoder_attention_heads num_key_value_heads num_kv_heads swa_num_key_value_heads o_groups
        swa_num_attention_heads num_global_key_value_heads index_n_heads linear_num_key_heads
        linear_num_value_heads linear_num_heads num_experts_per_tok moe_topk moe_k top_k_experts
        {_LAYER_COUNTS}""",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace num_dense_layers",
    0: "num_kv_shared_layers",
}
_SIZE_OF = {key: size for size, keys in _SIZES.items() for key in keys.split()}
# Settings for the families whose defaults do not run, or which the sizes above do not fit.
_TWO_KINDS = ["dense", "sparse"]
_THREE_AXES = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 6, 4]}
_SPECIAL = {
    "bailing_hybrid": {"n_group": 1, "num_experts": 8, "num_local_experts": 8},
    "blt": {"encoder_hash_byte_group_vocab": 64},
    "chameleon": {"vocabulary_map": {"<image>": 127}},
    "codegen": {"n_head": 4, "rotary_dim": 8},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _THREE_AXES}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_ocr2_text": {"mlp_layer_types": _TWO_KINDS},
    "diffusion_gemma_text": {"num_experts": 8, "top_k_experts": 2},
    "dots1": {"n_shared_experts": 1},
    "emu3": {"vocabulary_map": {"<image>": 127, "<|extra_200|>": 126}},
    "ernie4_5_vl_moe_text": {"moe_intermediate_size": [32, 64]},
    "esm": {"vocab_size": _VOCABULARY, "pad_token_id": 0, "mask_token_id": 1},
    "falcon_h1": {"mamba_n_heads": 4, "mamba_d_head": 16},
    "florence_vision": {"embed_dim": [32, 32, 64, 64], "num_heads": [2] * 4, "num_groups": [2] * 4},
    "glm4v_text": {"rope_parameters": _THREE_AXES},
    "glm_ocr_text": {"rope_parameters": _THREE_AXES},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "4/8"},
    "hunyuan_vl_text": {"rope_parameters": _THREE_AXES},
    "kolibri1_1": {"kv_source_layers": None, "index_layers": None, "layer_types": None}
    | {"index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_attention_heads": 4, "head_dim": 48},
    "blip-2": {"image_token_index": 127},
    "instructblip": {"image_token_index": 127},
    "muse_spark_audio": {"hidden_sizes": [32, 32]},
    "musicgen_decoder": {"num_codebooks": 1},
    "musicgen_melody_decoder": {"num_codebooks": 1},
    "perceiver": {"d_latents": 64, "num_latents": 16, "num_self_attends_per_block": 2},
    "qwen4_exp_text": {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 32}
    | {"indexer_budget": 16, "indexer_compress_ratio": 4},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "lsh"]},
    "step3p5": {"sliding_window": 8},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 4, "layers_block_type": ["mamba", "hybrid"] * 2}
    | {"attention_hidden_size": 128, "attention_head_dim": 64},
    "zamba2": {"num_hidden_layers": 4, "layers_block_type": ["mamba", "hybrid"] * 2}
    | {
        "kv_channels": 64,
        "attention_head_dim": 64,
        "hybrid_layer_ids": [1, 3],
        "use_mem_rope": False,
    },
    "zaya": {"num_experts_per_tok": 1},
}
_FOR_CLASS = {
    "VisionEncoderDecoderModel": {
        "encoder": {"model_type": "vit"},
        "decoder": {"model_type": "gpt2", "add_cross_attention": True, "is_decoder": True},
    },
    "ReformerModelWithLMHead": {"is_decoder": True},
    "DiffusionGemmaForBlockDiffusion": {"vision_config": {"model_type": "gemma4_vision"}},
}
# These get a size even if their default is None.
_FOR_NONE = {"num_key_value_heads", "moe_intermediate_size", "n_routed_experts", "head_dim"}
_FOR_NONE |= {"num_experts_per_tok"}

TOKENS = torch.arange(5, 21).view(2, 8)


def _settings(config, has_wide_heads, keeps_layers):
    """Keywords that make the config's class small. Some rotary embeddings need heads of 128."""
    fields = config.to_dict()
    counts = [fields[key] for key in _LAYER_COUNTS.split() if type(fields.get(key)) is int]
    settings = {}
    for key, value in fields.items():
        inner = getattr(config, key, None) if isinstance(value, dict) else None
        if isinstance(inner, transformers.PreTrainedConfig):
            settings[key] = _changed(inner, _settings(inner, has_wide_heads, keeps_layers))
        elif keeps_layers and key in _LAYER_COUNTS.split():
            continue
        elif key in _SIZE_OF:
            if (type(value) is int and value > 0) or (value is None and key in _FOR_NONE):
                is_wide = has_wide_heads and (_SIZE_OF[key] == 64 or key == "head_dim")
                settings[key] = _SIZE_OF[key] * (4 if is_wide else 1)
        elif type(value) is int and "token_i" in key and value >= _VOCABULARY:
            settings[key] = _VOCABULARY - 1 - value % 64
        elif isinstance(value, list) and counts[:1] == [len(value)] and not keeps_layers:
            other = next((entry for entry in reversed(value) if entry != value[0]), value[-1])
            settings[key] = [value[0], other]
    if fields.get("qk_rope_head_dim") and fields.get("head_dim") == fields["qk_rope_head_dim"]:
        settings["head_dim"] = _SIZE_OF["qk_rope_head_dim"]
    return settings | _SPECIAL.get(config.model_type, {})


def _changed(config, settings):
    """A nested config may differ from its class's defaults, and those differences stay."""
    fields = config.to_dict()
    with contextlib.suppress(Exception):
        usual = type(config)().to_dict()
        fields = {key: value for key, value in fields.items() if usual.get(key) != value}
    return fields | settings | {"model_type": config.model_type}


def _picture(config):
    vision = getattr(config, "vision_config", None) or getattr(config, "encoder", config)
    side = getattr(vision, "image_size", 224)
    side = side if isinstance(side, int) else side[0]
    return torch.linspace(-1, 1, 2 * 3 * side * side).view(2, 3, side, side).mul(50).sin()


def _inputs(model):
    inputs = {"input_ids": TOKENS}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = TOKENS
    family, wanted = model.config.model_type, inspect.signature(model.forward).parameters
    if family in ("blip", "blip-2", "instructblip", "idefics", "vision-encoder-decoder"):
        inputs["pixel_values"] = _picture(model.config)
    if family == "idefics":
        inputs["pixel_values"] = inputs["pixel_values"][:, None]
        inputs["image_attention_mask"] = torch.ones(*TOKENS.shape, 1, dtype=torch.long)
    if family == "vision-encoder-decoder":
        del inputs["input_ids"]
    if family == "pix2struct":
        inputs = {"decoder_input_ids": TOKENS, "flattened_patches": torch.ones(2, 4, 770)}
    if family == "kosmos-2":
        inputs["image_embeds"] = torch.ones(2, 0, model.config.text_config.hidden_size)
        inputs["image_embeds_position_mask"] = torch.zeros_like(TOKENS)
    if "qformer_input_ids" in wanted:
        inputs["qformer_input_ids"] = TOKENS
    if family == "udop":
        inputs["bbox"] = torch.zeros(*TOKENS.shape, 4)
    return inputs | ({} if family in ("blip", "perceiver") else {"use_cache": False})


@torch.no_grad()
def logits_of(model):
    torch.manual_seed(0)  # a few models draw numbers as they run
    return model(**_inputs(model)).logits


def picture_inputs(config):
    """The usual arguments of get_image_features: whole pictures, or patches and their grid."""
    yield (_picture(config)[:1],)
    vision = config.vision_config
    width = 3 * getattr(vision, "temporal_patch_size", 1) * vision.patch_size**2
    yield torch.linspace(-9, 9, 16 * width).view(16, width).sin(), torch.tensor([[1, 4, 4]])


def tiny_model(class_name):
    """Raises the first failure if no way of shrinking gives a model that runs."""
    kind = getattr(transformers, class_name)
    default = kind.config_class(**_FOR_CLASS.get(class_name, {}))
    failures = []
    for keeps in ((False, False), (True, False), (False, True), (True, True)):
        try:
            config = kind.config_class(
                **_FOR_CLASS.get(class_name, {}) | _settings(default, *keeps)
            )
            with torch.device("meta"):
                size = kind(copy.deepcopy(config)).num_parameters()
            if size > _MOST_PARAMETERS:
                raise ValueError(f"it still has {size} parameters")
            torch.manual_seed(0)
            model = kind(config).float().eval()
            _stir(model)
            if not logits_of(model).isfinite().any():
                raise ValueError("its logits are not finite")
        except Exception as error:
            failures.append(error)
        else:
            return model
    raise failures[0]


def _stir(model):
    """Fresh models have biases and some weights of zero, which would hide their loss."""
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.is_floating_point() and (name.endswith("bias") or parameter.ndim > 1):
                parameter.add_(torch.randn_like(parameter), alpha=0.04)
