"""Writes a model of Transformers as a GGUF file, with the changes that llama.cpp expects."""

import itertools
import json
import math
import re
import warnings

import gguf
import torch
import transformers

import bitkiln
from gguf_families import FAMILIES, SIZES, WIDE, WIDER_IN_FAMILY
from layers import layer_vector

ARCHITECTURES = {
    "llama": "llama",
    "mixtral": "llama",
    "granite": "granite",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3_moe": "qwen3moe",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "phi3": "phi3",
    "gemma2": "gemma2",
    "gemma3_text": "gemma3",
    "gpt_oss": "gpt-oss",
}
_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "vocab_size": "vocab_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}


def _settings(model, tensors):
    """The keys. The tables of rotary embeddings go into `tensors`."""
    config = model.config
    keys = {key: getattr(config, name, None) for key, name in _KEYS.items()}
    keys["expert_count"] = getattr(
        config, "num_local_experts", getattr(config, "num_experts", None)
    )
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    rotated = int(config.head_dim * rope.get("partial_rotary_factor", 1))
    keys |= {"rope.freq_base": float(rope["rope_theta"]), "rope.dimension_count": rotated}
    if rope["rope_type"] in ("linear", "yarn"):
        keys |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
    if rope["rope_type"] in ("yarn", "longrope"):
        keys["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
    if rope["rope_type"] == "llama3":
        unscaled = rope["rope_theta"] ** -(torch.arange(0, rotated, 2) / rotated)
        tensors["rope_freqs.weight"] = unscaled / model.model.rotary_emb.inv_freq
    if rope["rope_type"] == "longrope":
        keys["rope.scaling.attn_factor"] = model.model.rotary_emb.attention_scaling
        for length in ("long", "short"):
            tensors[f"rope_factors_{length}.weight"] = torch.tensor(rope[f"{length}_factor"])
    if config.model_type == "gpt_oss":
        keys["expert_feed_forward_length"] = config.intermediate_size
    if config.model_type.startswith("qwen3_5"):
        keys["ssm.inner_size"] = config.linear_num_value_heads * config.linear_value_head_dim
        keys["full_attention_interval"] = config.layer_types.index("full_attention") + 1
        keys["rope.dimension_sections"] = [*rope["mrope_section"], 0]
    return {key: value for key, value in keys.items() if value is not None}


def _delta_rule_tensor(config, name, value):
    def tiled(values, axis=0):
        by_key = (config.linear_num_key_heads, per_key, -1)
        return values.unflatten(axis, by_key).transpose(axis, axis + 1).flatten(axis, axis + 2)

    per_key = config.linear_num_value_heads // config.linear_num_key_heads
    keys = 2 * config.linear_num_key_heads * config.linear_key_head_dim
    if re.search("in_proj_qkv|conv1d", name):
        return torch.cat([value[:keys], tiled(value[keys:])]).squeeze()
    if name.endswith("A_log"):
        return -tiled(value).exp()
    return value if "norm" in name else tiled(value, int("out_proj" in name))


def _converted(model):
    """Each tensor under a name that the gguf package knows."""
    config, family = model.config, model.config.model_type
    for name, value in model.named_parameters():
        value = value.detach().float()
        if experts := re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj(_bias)?", name):
            leaf = "bias" if experts[3] else "weight"
            value = value.mT if family == "gpt_oss" and leaf == "weight" else value
            halves = (value[:, ::2], value[:, 1::2]) if family == "gpt_oss" else value.chunk(2, 1)
            parts = [value] if experts[2] == "down" else halves
            for role, part in zip(experts[2].split("_"), parts, strict=True):
                yield f"{experts[1]}.{role}_proj.{leaf}", part
        elif "linear_attn" in name:
            yield name.replace("dt_bias", "dt_proj.bias"), _delta_rule_tensor(config, name, value)
        elif name.endswith("norm.weight") and family.startswith(("gemma", "qwen3_5")):
            yield name, value + 1
        elif re.search(r"\.[qk]_proj", name) and family in ("llama", "mixtral", "granite"):
            yield (
                name,
                value.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2),
            )
        else:
            yield name.replace("sinks", "sinks.weight"), value.squeeze()


def _names(architecture, layers):
    (number,) = (n for n, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    return gguf.get_tensor_name_map(number, layers)


def _rounded(array, kind):
    return gguf.quantize(array, gguf.GGMLQuantizationType[kind]), gguf.GGMLQuantizationType[kind]


def random_blocks(array, kind):
    """Blocks drawn from the golden vector, since the gguf package cannot round to most types."""
    number = gguf.GGMLQuantizationType[kind]
    weights, size = gguf.GGML_QUANT_SIZES[number]
    blocks = layer_vector(f"gguf/{kind.lower()}").stored.tensors["ggml_blocks"].view(-1, size)
    drawn = torch.randint(len(blocks), (*array.shape[:-1], array.shape[-1] // weights))
    return blocks[drawn].flatten(-2).numpy(), number


def by_name(**kinds):
    """Random blocks of these types, and of Q4_K for any other matrix."""
    return lambda name, array: random_blocks(array, kinds.get(name.split(".")[-2], "Q4_K"))


def write_gguf(path, model, kind=None, *, keys=None, edit=None, prepare=None, **splitting):
    """`kind` is the GGUF type of the matrices, unless they are to stay in float32. Or it is a
    function from a matrix's name and array to its data and type.

    `keys` are further settings, `edit` changes the tensors, and `prepare` the writer.
    """
    config = model.config
    architecture = ARCHITECTURES[config.model_type]
    names, suffixes = _names(architecture, config.num_hidden_layers), (".weight", ".bias")
    tensors = {names.get_name(name, suffixes): value for name, value in _converted(model)}
    settings = _settings(model, tensors) | (keys or {})
    if edit is not None:
        edit(tensors)

    writer = gguf.GGUFWriter(path, architecture, **splitting)
    for key, value in settings.items():
        is_size = type(value) is int
        value_type = gguf.GGUFValueType.UINT32 if is_size else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(f"{architecture}.{key}", value, value_type)
    (prepare or (lambda writer: writer.add_tokenizer_model("none")))(writer)
    for name, value in tensors.items():
        array = value.contiguous().numpy()
        is_matrix = value.ndim > 1 and name.endswith("weight") and not re.search("_inp|conv", name)
        if kind is None or not is_matrix:
            writer.add_tensor(name, array)
        else:
            data, number = kind(name, array) if callable(kind) else _rounded(array, kind)
            writer.add_tensor(name, data, raw_dtype=number)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def fit_q8_0(model):
    """Gives every matrix values that Q8_0 holds exactly, whatever the order of its rows, or of its
    blocks of 32 columns. Other parameters get values that tell them apart."""
    for name, parameter in model.named_parameters():
        is_turned = model.config.model_type == "gpt_oss" and name.endswith("_proj")
        values = parameter.data.mT if is_turned else parameter.data
        if values.ndim == 1 or name.endswith("bias") or "conv1d" in name:
            values += torch.randn_like(values) / 8
            continue
        codes = torch.randint(-127, 128, values.shape)
        codes[..., ::32] = 127 * codes[..., ::32].sign().add(0.5).sign()
        values.copy_(codes * 2.0 ** -round(6 + math.log2(values.shape[-1]) / 2))
    return model.eval()


def random_model(family="llama", **settings):
    sizes = json.loads(json.dumps(SIZES | FAMILIES[family] | settings))
    config = transformers.AutoConfig.for_model(family, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(
        config, experts_implementation="eager", attn_implementation="eager"
    )
    return fit_q8_0(model)


def wide_model(family, **settings):
    wider = (sizes for key, sizes in WIDER_IN_FAMILY.items() if key in FAMILIES[family])
    return random_model(family, **WIDE | {k: v for one in wider for k, v in one.items()} | settings)


def write_mixed_pair(root, family, **settings):
    """A file whose matrices take these types in turn, and its dense twin."""
    types = ("Q6_K", "IQ3_S", "IQ2_XS", "Q5_K", "IQ1_S", "Q4_K", "IQ1_M", "Q1_0", "IQ3_XXS")
    types += ("TQ1_0",)
    kinds, stored = itertools.cycle(types), {}

    def quantized(name, array):
        stored[name] = random_blocks(array, next(kinds))
        return stored[name]

    def expanded(name, _array):
        data, number = stored[name]
        if family == "gpt_oss" and "_exps" in name:  # a file may not have these dense
            return data, number
        if number != gguf.GGMLQuantizationType.Q1_0:
            return gguf.dequantize(data, number), None
        blocks = torch.tensor(data).unflatten(-1, (-1, 18))
        signs = (blocks[..., 2:, None] >> torch.arange(8) & 1).flatten(-2) * 2.0 - 1
        return (signs * blocks[..., :2].contiguous().view(torch.half)).flatten(-2).numpy(), None

    model = wide_model(family, **settings)
    root.mkdir(parents=True, exist_ok=True)
    path = write_gguf(root / "model.gguf", model, quantized)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* is not quantized")
        twin = bitkiln.from_pretrained(
            write_gguf(root / "twin.gguf", model, expanded),
            dtype=torch.float32,
            experts_implementation="eager",
            attn_implementation="eager",
        )
    return path, twin.dequantize() if family == "gpt_oss" else twin
