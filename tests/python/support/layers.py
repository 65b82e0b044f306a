"""Quantized tensors made in plain torch, with the exact weights that they stand for."""

import dataclasses
import json
from pathlib import Path

import torch
from safetensors import safe_open

import bitkiln

VECTORS = Path(__file__).parents[2] / "data" / "vectors"
TOLERANCE = {torch.float32: 2e-3, torch.float16: 2e-3, torch.bfloat16: 1e-2}
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


@dataclasses.dataclass
class Stored:
    tensors: dict
    config: dict
    weight: torch.Tensor  # [N, K]

    def layer(self, device="cpu", **options):
        return bitkiln.Linear.from_tensors(self.tensors, self.config, device=device, **options)

    def expected(self, x):
        bias = self.tensors.get("bias")
        y = x.detach().double() @ self.weight.to(x.device).double().T
        return y if bias is None else y + bias.to(x.device).double()

    def with_bias(self):
        self.tensors["bias"] = (torch.randn(len(self.weight)) / 4).half()
        return self


def relative_error(actual, expected):
    assert actual.shape == expected.shape
    actual, expected = actual.detach().double().cpu(), expected.detach().double().cpu()
    return float((actual - expected).abs().max() / expected.abs().max())


def assert_matches(actual, expected):
    error = relative_error(actual, expected)
    assert error <= TOLERANCE[actual.dtype], error


def activations(*shape, device="cpu", dtype=torch.float16):
    return torch.randn(shape).to(device, dtype)


def pack_words(fields, bits):
    """Each row's fields, least significant first, as int32 words."""
    per_word = 32 // bits
    words = torch.zeros(len(fields), fields.shape[1] // per_word, dtype=torch.int32)
    for place in range(per_word):
        words |= fields[:, place::per_word].int() << (bits * place)
    return words


def _integer_parts(k, n, bits, group_of):
    groups = int(group_of.max()) + 1
    codes = torch.randint(0, 2**bits, (n, k), dtype=torch.int16)
    zeros = torch.randint(-1, 2, (groups, n), dtype=torch.int16) + 2 ** (bits - 1)
    scales = ((torch.rand(groups, n) + 0.5) * 3 / (2**bits * k**0.5)).half()
    weight = (codes - zeros[group_of].T).float() * scales[group_of].T.float()
    return codes, zeros, scales, weight


def gptq(k=256, n=64, bits=4, group_size=128, act_order=False):
    group_of = torch.arange(k) // group_size
    group_of = group_of[torch.randperm(k)] if act_order else group_of
    codes, zeros, scales, weight = _integer_parts(k, n, bits, group_of)
    tensors = {
        "qweight": pack_words(codes, bits).T.contiguous(),
        "qzeros": pack_words(zeros - 1, bits),
        "scales": scales,
        "g_idx": group_of.int(),
    }
    config = {"quant_method": "gptq", "bits": bits, "group_size": group_size, "sym": False}
    return Stored(tensors, config | {"desc_act": act_order}, weight)


def pack_awq(fields):
    return pack_words(fields.unflatten(1, (-1, 4, 2)).transpose(2, 3).flatten(1), 4)


def awq(k=256, n=64, group_size=128):
    codes, zeros, scales, weight = _integer_parts(k, n, 4, torch.arange(k) // group_size)
    tensors = {"qweight": pack_awq(codes.T), "qzeros": pack_awq(zeros), "scales": scales}
    config = {"quant_method": "awq", "bits": 4, "group_size": group_size, "version": "gemm"}
    return Stored(tensors, config | {"zero_point": True}, weight)


def fp8(k=256, n=128, block=128):
    codes = (torch.randn(n, k) * 32).to(torch.float8_e4m3fn)
    scales = (torch.rand(-(-n // block), -(-k // block)) + 0.5) / (32 * k**0.5)
    spread = scales.repeat_interleave(block, 0).repeat_interleave(block, 1)[:n, :k]
    config = {"quant_method": "fp8", "activation_scheme": "dynamic"}
    config["weight_block_size"] = [block, block]
    return Stored({"weight": codes, "weight_scale_inv": scales}, config, codes.float() * spread)


def exl3(k=256, n=128, bits=3):
    """Its weight is bitkiln's own, which the golden vectors vouch for."""
    tiles = k // 16, n // 16, int(16 * bits)
    tensors = {
        "trellis": torch.randint(-(2**15), 2**15, tiles, dtype=torch.int16),
        "suh": (torch.randn(k).sign() / k**0.5).half(),
        "svh": torch.randn(n).sign().half(),
    }
    if bits % 1:
        tensors["mul1"] = torch.tensor(0x83DCD12D - 2**32, dtype=torch.int32)
    config = {"quant_method": "exl3"}
    return Stored(tensors, config, bitkiln.Linear.from_tensors(tensors, config).dequantize())


def mxfp4_blocks(experts, k, n):
    """Stacked experts, as gpt-oss stores them: blocks, scales, and the weight [experts, N, K]."""
    codes = torch.randint(0, 16, (experts, n, k // 32, 32), dtype=torch.uint8)
    exponents = torch.randint(120, 123, (experts, n, k // 32), dtype=torch.uint8)
    weight = E2M1[codes.long()] * 2.0 ** (exponents.float() - 127).unsqueeze(-1)
    return codes[..., ::2] | codes[..., 1::2] << 4, exponents, weight.flatten(2)


@dataclasses.dataclass
class Vector:
    stored: Stored
    x: torch.Tensor
    y: torch.Tensor
    weight_tolerance: float


def layer_vector_names():
    def kind(path):
        with safe_open(path, "pt") as file:
            return (file.metadata() or {}).get("kind")

    paths = sorted(VECTORS.glob("*/*.safetensors"))
    return [f"{path.parent.name}/{path.stem}" for path in paths if kind(path) == "layer"]


def layer_vector(name):
    with safe_open(VECTORS / f"{name}.safetensors", "pt") as file:
        metadata, names = file.metadata(), file.keys()
        every = {key: file.get_tensor(key) for key in names}
    tensors = {k.removeprefix("layer."): v for k, v in every.items() if k.startswith("layer.")}
    stored = Stored(tensors, json.loads(metadata["quantization_config"]), every["expected.weight"])
    return Vector(stored, every["x"], every["expected.y"], float(metadata["weight_tolerance"]))
