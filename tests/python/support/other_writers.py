"""Layers and models as bitsandbytes and MLX store them."""

import json

import torch

from layers import Stored, pack_words
from models import read_tensors, rewrite, write_dense


def bitsandbytes(k, n, storage=torch.uint8):
    codes = torch.randint(0, 16, (n * k // 64, 64), dtype=torch.uint8)
    values, scales = torch.linspace(-1, 1, 16) ** 3, (torch.rand(len(codes)) + 0.5) * 2 / k**0.5
    state = json.dumps({"quant_type": "nf4", "blocksize": 64, "shape": [n, k]}).encode()
    tensors = {
        "weight": (codes[:, ::2] << 4 | codes[:, 1::2]).view(storage).reshape(-1, 1),
        "weight.absmax": scales,
        "weight.quant_map": values,
        "weight.quant_state.bitsandbytes__nf4": torch.tensor(list(state), dtype=torch.uint8),
    }
    weight = (values[codes.long()] * scales[:, None]).view(n, k)
    return Stored(tensors, {"quant_method": "bitsandbytes", "load_in_4bit": True}, weight)


def mlx(k, n, bits=4, group_size=64):
    codes = torch.randint(0, 2**bits, (n, k))
    scales = ((torch.rand(n, k // group_size) + 0.5) * 3 / (2**bits * k**0.5)).half()
    biases = scales * (torch.rand_like(scales) - 2 ** (bits - 1))
    weight = codes.view(n, -1, group_size) * scales.float()[..., None] + biases[..., None]
    words = pack_words(codes, bits).view(torch.uint32)
    config = {"quant_method": "mlx", "bits": bits, "group_size": group_size}
    return Stored({"weight": words, "scales": scales, "biases": biases}, config, weight.view(n, k))


def write_mlx(root, family):
    """As mlx-lm does: every matrix, with experts stacked, and 8 bits for each down_proj."""
    quantized, twin = (write_dense(root / n, family, tie_word_embeddings=True) for n in ("q", "t"))
    dense, tensors, config = read_tensors(twin), {}, {"group_size": 64, "bits": 4}
    for key, value in sorted(dense.items()):
        if value.ndim == 1:
            tensors[key] = value
            continue
        module, settings = key.removesuffix(".weight"), {"group_size": 32, "bits": 8}
        block, is_expert, rest = module.partition(".experts.")
        module = f"{block}.switch_mlp.{rest[2:]}" if is_expert else module
        if "down_proj" in key:
            config[module] = settings
        stored = mlx(*value.T.shape, **config.get(module, {}))
        dense[key] = stored.weight
        for leaf, tensor in stored.tensors.items():
            name = f"{module}.{leaf}"
            tensors[name] = [*tensors.get(name, []), tensor] if is_expert else tensor
    rewrite(twin, dense)
    tensors = {name: torch.stack(t) if isinstance(t, list) else t for name, t in tensors.items()}
    rewrite(quantized, tensors, quantization=config, quantization_config=config)
    return quantized, twin
