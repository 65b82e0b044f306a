"""Models of published shapes with random weights, made in seconds.

Only the first blocks go through a checkpoint. The others are copies, each in memory of its own.
"""

import copy
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file

import bitkiln

DTYPE, GROUP = torch.bfloat16, 128
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": True}
_LLAMA_3_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
# The model type, its sizes, and the number of blocks after which they repeat.
SHAPES: dict[str, tuple[str, dict[str, Any], int]] = {
    "llama-3-8b": ("llama", _LLAMA_3_8B, 1),
    "qwen3-30b-a3b": (
        "qwen3_moe",
        {"hidden_size": 2048, "num_hidden_layers": 48, "vocab_size": 151936, "head_dim": 128}
        | {"num_attention_heads": 32, "num_key_value_heads": 4, "norm_topk_prob": True}
        | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
        1,
    ),
    "gpt-oss-20b": (
        "gpt_oss",
        {"num_hidden_layers": 24, "num_local_experts": 32, "vocab_size": 201088},
        2,
    ),
    "qwen3.5-9b": (
        "qwen3_5_text",
        {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 32}
        | {"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 256}
        | {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "vocab_size": 248320},
        4,
    ),
    # A family outside the table, at Llama's size.
    "seed-oss-8b": ("seed_oss", _LLAMA_3_8B | {"attention_bias": False}, 1),
}


def config_of(model_type: str, sizes: dict[str, Any]) -> Any:
    tokens = {"eos_token_id": None, "bos_token_id": None, "pad_token_id": None}
    common = {"max_position_embeddings": 131072, "tie_word_embeddings": False, "dtype": DTYPE}
    return transformers.AutoConfig.for_model(model_type, **sizes, **tokens, **common)


def _gptq(name: str, n: int, k: int, device: str) -> dict[str, torch.Tensor]:
    codes = torch.randint(-(2**31), 2**31, (k // 8, n), dtype=torch.int32, device=device)
    return {
        f"{name}.qweight": codes,
        f"{name}.qzeros": torch.full((k // GROUP, n // 8), 0x77777777, dtype=torch.int32),
        f"{name}.scales": (torch.randn(k // GROUP, n, device=device) * 0.1 / k**0.5).half(),
        f"{name}.g_idx": (torch.arange(k) // GROUP).int(),
    }


def _stored(name: str, shape: Any, is_mxfp4: bool, device: str) -> dict[str, torch.Tensor]:
    """One parameter as published checkpoints hold it."""
    module, _, leaf = name.rpartition(".")
    if leaf in ("gate_up_proj", "down_proj") and is_mxfp4:
        groups = (shape[0], shape[2], shape[1] // 32)
        return {
            f"{name}_blocks": torch.randint(256, (*groups, 16), dtype=torch.uint8, device=device),
            f"{name}_scales": torch.full(groups, 118, dtype=torch.uint8),
        }
    if leaf in ("gate_up_proj", "down_proj"):
        roles = ("gate_proj", "up_proj") if leaf == "gate_up_proj" else (leaf,)
        names = [f"{module}.{expert}.{role}" for expert in range(shape[0]) for role in roles]
        layers = (_gptq(each, shape[1] // len(roles), shape[2], device) for each in names)
        return {key: tensor for layer in layers for key, tensor in layer.items()}
    if leaf == "weight" and module.endswith(("_proj", "_qkv", "_z")) and not is_mxfp4:
        return _gptq(module, shape[0], shape[1], device)
    mean = 1.0 if "norm" in module else 0.0
    return {name: torch.empty(shape, dtype=DTYPE, device=device).normal_(mean, 0.02)}


def random_model(name: str, device: str, blocks: int | None = None) -> Any:
    """GPTQ at 4 bits with a dense head; gpt-oss has MXFP4 experts, and all else dense."""
    model_type, sizes, period = SHAPES[name]
    whole = config_of(model_type, sizes | ({"num_hidden_layers": blocks} if blocks else {}))
    first = config_of(model_type, sizes | {"num_hidden_layers": period, "vocab_size": GROUP})
    with torch.device("meta"):
        outline = transformers.AutoModelForCausalLM.from_config(first)
    is_mxfp4 = model_type == "gpt_oss"
    tensors = {
        key: tensor.cpu()
        for parameter, value in outline.named_parameters()
        for key, tensor in _stored(parameter, value.shape, is_mxfp4, device).items()
    }
    first.quantization_config = {"quant_method": "mxfp4"} if is_mxfp4 else GPTQ
    with tempfile.TemporaryDirectory() as directory:
        save_file(tensors, Path(directory, "model.safetensors"), {"format": "pt"})
        first.save_pretrained(directory)
        model = bitkiln.from_pretrained(directory, device_map=device)

    config, stack = model.config, model.model
    config.num_hidden_layers, config.vocab_size = whole.num_hidden_layers, whole.vocab_size
    if hasattr(whole, "layer_types"):
        config.layer_types = whole.layer_types
    for index in range(period, whole.num_hidden_layers):
        stack.layers.append(copy.deepcopy(stack.layers[index % period], {id(config): config}))
        for module in stack.layers[index].modules():
            if hasattr(module, "layer_idx"):
                module.layer_idx = index
    for module, deviation in ((stack.embed_tokens, 1.0), (model.lm_head, 0.02)):
        table = torch.empty(whole.vocab_size, whole.hidden_size, dtype=DTYPE, device=device)
        module.weight = torch.nn.Parameter(table.normal_(0, deviation))
    stack.embed_tokens.num_embeddings = model.lm_head.out_features = whole.vocab_size
    model.vocab_size = whole.vocab_size
    return model
