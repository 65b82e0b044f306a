"""Small checkpoints for vLLM, each with its dense twin."""

import json

import torch

from labelled import quark_int4
from layers import Stored, awq, exl3, fp8, gptq
from models import read_tensors, rewrite, write_dense, write_pair
from other_writers import bitsandbytes, write_mlx

BLOCK = "model.layers.0"
WIDE = {"hidden_size": 256, "head_dim": 64, "intermediate_size": 384, "num_hidden_layers": 1}
# Its transforms allow cuts only at multiples of 128.
EXL3_SIZES = {"hidden_size": 512, "head_dim": 128, "intermediate_size": 512}
FP8_CACHE = {"dynamic": False, "num_bits": 8, "type": "float"}


def compressed_tensors(kind, activations=None, **more):
    group = {
        "targets": ["Linear"],
        "weights": {"num_bits": 8, "type": kind, "strategy": "channel", "symmetric": True},
        "input_activations": activations,
    }
    config = {"quant_method": "compressed-tensors", "format": f"{kind}-quantized"}
    return config | {"config_groups": {"all": group}, "ignore": ["lm_head"]} | more


def w8a8(k, n):
    codes = torch.randint(-127, 128, (n, k), dtype=torch.int8)
    scales = (torch.rand(n, 1) + 0.5) / (80 * k**0.5)
    rounded = {"num_bits": 8, "type": "int", "strategy": "token", "dynamic": True}
    config = compressed_tensors("int", rounded)
    return Stored({"weight": codes, "weight_scale": scales}, config, codes * scales)


def modelopt(k, n):
    codes = (torch.randn(n, k) * 32).to(torch.float8_e4m3fn)
    scale = (torch.rand(()) + 0.5) / (32 * k**0.5)
    tensors = {"weight": codes, "weight_scale": scale, "input_scale": torch.tensor(0.02)}
    return Stored(tensors, {"quant_method": "modelopt", "quant_algo": "FP8"}, codes.float() * scale)


FORMATS = {
    "gptq": lambda name, k, n: gptq(k, n),
    "act-order": lambda name, k, n: gptq(k, n, group_size=32, act_order=True),
    "awq": lambda name, k, n: awq(k, n),
    "fp8": lambda name, k, n: fp8(k, n),
    "exl3": lambda name, k, n: exl3(k, n),
}
OTHER_FORMATS = {
    "w8a8": lambda name, k, n: w8a8(k, n),
    "modelopt": lambda name, k, n: modelopt(k, n),
    "dense k": lambda name, k, n: None if "k_proj" in name or "up_proj" in name else gptq(k, n),
    "none": lambda name, k, n: None,
}


def write(root, family, kind, **settings):
    sizes = WIDE | (EXL3_SIZES if kind == "exl3" else {}) | settings
    make = (FORMATS | OTHER_FORMATS)[kind]
    return write_pair(root / f"{family} {kind} {len(settings)}", family, make, **sizes)


def write_gpt_oss(root, **settings):
    return write(root, "gpt_oss", "none", **settings)


def write_gguf(root, family, **settings):
    """A file of many types, and the directory of its twin."""
    from gguf_files import write_mixed_pair

    path, twin = write_mixed_pair(root / f"{family} gguf", family, **settings)
    twin.save_pretrained(path.with_suffix(""))
    return path, path.with_suffix("")


def write_mixed_experts(root):
    def make(name, k, n):
        return exl3(k, n, 3 if ".experts.1." in name else 4)

    return write_pair(root / "mixed", "qwen3_moe", make, **WIDE)


def write_stacked_fp8(root, **settings):
    """Qwen3-MoE with each block's experts in two tensors of FP8 codes."""
    model, twin = write(root, "qwen3_moe", "fp8", moe_intermediate_size=256, **settings)
    tensors = read_tensors(model)
    for block in {name.partition(".experts.")[0] for name in tensors if ".experts." in name}:
        for leaf, suffix in (("weight", ""), ("weight_scale_inv", "_scale_inv")):
            gate, up, down = (
                torch.stack([tensors.pop(f"{block}.experts.{e}.{role}.{leaf}") for e in range(4)])
                for role in ("gate_proj", "up_proj", "down_proj")
            )
            tensors[f"{block}.experts.gate_up_proj{suffix}"] = torch.cat([gate, up], 1)
            tensors[f"{block}.experts.down_proj{suffix}"] = down
    rewrite(model, tensors)
    return model, twin


def write_deepseek(root, family, kind, **settings):
    """Dense blocks. As V3.2 is published, its indexer's weights_proj is not quantized."""
    sizes = {"hidden_size": 256, "num_hidden_layers": 1, "num_key_value_heads": 4}
    sizes |= {"q_lora_rank": 128, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "head_dim": 64}
    sizes |= {"qk_nope_head_dim": 128, "v_head_dim": 128, "index_n_heads": 32} | settings
    twin, model = (write_dense(root / name, family, **sizes) for name in ("twin", "model"))
    dense = read_tensors(twin)
    tensors = dict(dense)
    for name, weight in dense.items():
        if weight.ndim == 2 and ".layers." in name and "weights_proj" not in name:
            module = name.removesuffix(".weight")
            stored = FORMATS[kind](module, *weight.T.shape)
            del tensors[name]
            tensors |= {f"{module}.{leaf}": value for leaf, value in stored.tensors.items()}
            dense[name] = stored.weight
    rewrite(twin, dense)
    rewrite(model, tensors, quantization_config=stored.config)
    return model, twin


def with_quantized(pair, module):
    """Stores one more module as GPTQ. A tied head takes its shape from the embedding."""
    tensors = read_tensors(pair[0])
    shape = tensors.pop(f"{module}.weight", tensors.get("model.embed_tokens.weight")).shape
    stored = gptq(*shape[::-1])
    rewrite(
        pair[0], tensors | {f"{module}.{leaf}": value for leaf, value in stored.tensors.items()}
    )
    rewrite(pair[1], read_tensors(pair[1]) | {f"{module}.weight": stored.weight})
    return pair


def add_to(model, tensors=None, **quantization):
    config = json.loads((model / "config.json").read_text())["quantization_config"]
    rewrite(model, read_tensors(model) | (tensors or {}), quantization_config=config | quantization)
    return model


MODELS = {
    "act-order with biases": lambda root: write(root, "qwen2", "act-order"),
    "fp8": lambda root: write(root, "llama", "fp8"),
    "modelopt": lambda root: write(root, "llama", "modelopt"),
    "exl3": lambda root: write(root, "llama", "exl3"),
    "quark": lambda root: write_pair(root, "qwen3_moe", lambda _, k, n: quark_int4(k, n), **WIDE),
    "partly quantized": lambda root: write(root, "qwen2", "dense k"),
    "head": lambda root: with_quantized(write(root, "phi3", "gptq"), "lm_head"),
    "experts": lambda root: write(root, "qwen3_moe", "awq"),
    "mixed experts": write_mixed_experts,
    "stacked fp8": write_stacked_fp8,
    "gpt-oss": write_gpt_oss,
    "mlx": lambda root: write_mlx(root, "llama"),
    "mlx with experts": lambda root: write_mlx(root, "qwen3_moe"),
    "bitsandbytes": lambda root: write_pair(root, "qwen2", lambda name, k, n: bitsandbytes(k, n)),
}
