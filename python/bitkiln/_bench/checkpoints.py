"""One layer of random weights in each format, as a checkpoint would hold it."""

import functools
import json
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from bitkiln._errors import Error

# The arguments of Linear.from_tensors.
Stored: TypeAlias = tuple[dict[str, torch.Tensor], dict[str, Any]]

GROUP_SIZE = 128


def _words(*shape: int) -> torch.Tensor:
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)


def _bytes(*shape: int, least: int = 0, below: int = 256) -> torch.Tensor:
    return torch.randint(least, below, shape, dtype=torch.uint8)


def _scales(*shape: int, dtype: torch.dtype = torch.float16) -> torch.Tensor:
    # Exact in bfloat16 too, which is all that some peers take.
    return ((torch.rand(shape) + 0.5) / 256).bfloat16().to(dtype)


def gptq(
    k: int,
    n: int,
    bits: int = 4,
    symmetric: bool = False,
    act_order: bool = False,
    group_size: int = GROUP_SIZE,
) -> Stored:
    groups = -(-k // group_size)
    zeros = _words(groups, n * bits // 32)
    if symmetric:
        zeros.fill_(sum(1 << top for top in range(bits - 1, 32, bits)) - 2**32)
    tensors = {
        "qweight": _words(k * bits // 32, n),
        "qzeros": zeros,
        "scales": _scales(groups, n),
        "g_idx": (torch.randperm(k) if act_order else torch.arange(k)).int() // group_size,
    }
    config = {"quant_method": "gptq", "checkpoint_format": "gptq_v2", "bits": bits}
    return tensors, {**config, "group_size": group_size, "sym": symmetric, "desc_act": act_order}


def _fp8(k: int, n: int) -> Stored:
    finite = _bytes(n, k, below=127) | _bytes(n, k, below=2) << 7
    tensors = {
        "weight": finite.view(torch.float8_e4m3fn),
        "weight_scale_inv": _scales(n // 128, k // 128, dtype=torch.float32) / 16,
    }
    return tensors, {"quant_method": "fp8", "weight_block_size": [128, 128]}


def _nvfp4(k: int, n: int) -> Stored:
    tensors = {
        "weight": _bytes(n, k // 2),
        "weight_scale": _bytes(n, k // 16, least=96, below=127).view(torch.float8_e4m3fn),
        "weight_scale_2": torch.tensor(2.0**-15),
    }
    return tensors, {"quant_method": "modelopt", "quant_algo": "NVFP4"}


def _mxfp4(k: int, n: int) -> Stored:
    tensors = {
        "weight": _bytes(n, k // 2).view(torch.int8),
        "scale": _bytes(n, k // 32, least=118, below=122).view(torch.float8_e8m0fnu),
    }
    return tensors, {"quant_method": "fp8"}


def _mxfp8(k: int, n: int) -> Stored:
    tensors = {
        "weight": _fp8(k, n)[0]["weight"],
        "weight_scale": _bytes(n, k // 32, least=110, below=114),
    }
    weights = {"num_bits": 8, "type": "float", "strategy": "group", "group_size": 32}
    return tensors, {
        "quant_method": "compressed-tensors",
        "format": "mxfp8-quantized",
        "config_groups": {"all": {"targets": ["Linear"], "weights": weights}},
    }


def _exl2(k: int, n: int) -> Stored:
    """An eighth of the inputs at 5 bits and the rest at 4, in groups of 32."""
    widths = torch.where(torch.arange(k // 32) < k // 256, 5, 4)
    tensors = {
        "q_weight": _words(int(widths.sum()), n),
        "q_groups": torch.stack([widths, widths.cumsum(0) - widths], 1).flatten().short(),
        "q_scale": _words(k // 32, n // 8),
        "q_scale_max": _scales(k // 32),
        "q_invperm": torch.randperm(k).int(),
    }
    return tensors, {"quant_method": "exl2"}


def _paroquant(k: int, n: int, rounds: int = 8) -> Stored:
    tensors = {
        "qweight": _words(k, n // 8),
        "qzeros": _words(k // GROUP_SIZE, n // 8),
        "scales": _scales(k // GROUP_SIZE, n),
        "pairs": torch.rand(rounds, k // GROUP_SIZE, GROUP_SIZE).argsort().flatten(1).short(),
        "theta": torch.randn(rounds, k // 2).half(),
        "channel_scales": torch.rand(1, k).half() + 0.5,
    }
    return tensors, {"quant_method": "paroquant", "bits": 4, "group_size": GROUP_SIZE}


def _qqq(k: int, n: int, grouped: bool) -> Stored:
    tensors = {"B": _words(k // 16, 2 * n), "s_channel": _scales(1, n, dtype=torch.float32) / 16}
    if grouped:
        tensors["s_group"] = _scales(k // GROUP_SIZE, n) * 2048
    return tensors, {"quant_method": "qqq", "bits": 4, "group_size": GROUP_SIZE if grouped else -1}


def _exl3(k: int, n: int, bits: int = 4) -> Stored:
    trellis = _words(k // 16, n // 16, 8 * bits).view(torch.int16)
    return {"trellis": trellis, "suh": _scales(k) * 256, "svh": _scales(n)}, {
        "quant_method": "exl3"
    }


def _gguf(k: int, n: int, number: int, block: tuple[int, int], halves: tuple[int, ...]) -> Stored:
    """`block` is its weights and bytes. `halves` are where its float16 scales begin."""
    weights, size = block
    if k % weights:
        raise Error(f"this format needs a multiple of {weights} inputs, unlike {k}")
    blocks = _bytes(n, k // weights, size)
    for start in halves:
        blocks[..., start : start + 2] = (_scales(n, k // weights, 1) / 64).view(torch.uint8)
    tensors = {"ggml_blocks": blocks.flatten(1), "ggml_type": torch.tensor([number])}
    return tensors, {"quant_method": "gguf"}


def _mlx(k: int, n: int) -> Stored:
    scales = _scales(n, k // 64, dtype=torch.bfloat16)
    tensors = {"weight": _words(n, k // 8), "scales": scales, "biases": scales * -7.3}
    return tensors, {"quant_method": "mlx", "bits": 4, "group_size": 64}


def _nf4(k: int, n: int) -> Stored:
    state = json.dumps({"blocksize": 64, "shape": [n, k]}).encode()
    quantiles = torch.special.ndtri(torch.linspace(0.03, 0.97, 16))
    tensors = {
        "weight": _bytes(n * k // 2, 1),
        "weight.absmax": _scales(n * k // 64, dtype=torch.float32) * 8,
        "weight.quant_map": quantiles / quantiles.max(),
        "weight.quant_state.bitsandbytes__nf4": torch.tensor(list(state), dtype=torch.uint8),
    }
    return tensors, {"quant_method": "bitsandbytes"}


# Each takes K and N, multiples of GROUP_SIZE. GGUF's larger blocks need twice that for K.
FORMATS: dict[str, Callable[[int, int], Stored]] = {
    **{f"int{bits}": functools.partial(gptq, bits=bits) for bits in range(2, 9)},
    "int4-act-order": functools.partial(gptq, act_order=True),
    "fp8": _fp8,
    "nvfp4": _nvfp4,
    "mxfp4": _mxfp4,
    "mxfp8": _mxfp8,
    "exl2": _exl2,
    "paroquant": _paroquant,
    "qqq": functools.partial(_qqq, grouped=False),
    "qqq-g128": functools.partial(_qqq, grouped=True),
    "exl3": _exl3,
    "q4_k": functools.partial(_gguf, number=12, block=(256, 144), halves=(0, 2)),
    "q5_k": functools.partial(_gguf, number=13, block=(256, 176), halves=(0, 2)),
    "q6_k": functools.partial(_gguf, number=14, block=(256, 210), halves=(208,)),
    "q8_0": functools.partial(_gguf, number=8, block=(32, 34), halves=(0,)),
    "iq4_xs": functools.partial(_gguf, number=23, block=(256, 136), halves=(0,)),
    "tq2_0": functools.partial(_gguf, number=35, block=(256, 66), halves=(64,)),
    "tq1_0": functools.partial(_gguf, number=34, block=(256, 54), halves=(52,)),
    "nf4": _nf4,
    "mlx4": _mlx,
}


_symmetric = functools.partial(gptq, symmetric=True)


class Use(NamedTuple):
    make: Callable[[int, int], Stored]
    dtype: torch.dtype = torch.float16
    activations: str = "exact"
    batch_invariant: bool = False


GPU_FORMATS = {
    "int4-symmetric": Use(_symmetric),
    "int4-symmetric-bf16": Use(_symmetric, torch.bfloat16),
    "int4-symmetric-g64": Use(functools.partial(_symmetric, group_size=64)),
    "int4-symmetric-g32": Use(functools.partial(_symmetric, group_size=32)),
    "int4-symmetric-act-order": Use(functools.partial(_symmetric, act_order=True)),
    "int4-symmetric-invariant": Use(_symmetric, batch_invariant=True),
    **{name: Use(make) for name, make in FORMATS.items()},
    "mlx4": Use(_mlx, torch.bfloat16),
    "exl3-3bit": Use(functools.partial(_exl3, bits=3)),
    "int4-symmetric-a8": Use(_symmetric, activations="int8"),
    "int4-a8": Use(gptq, activations="int8"),
    "int8-symmetric-a8": Use(functools.partial(_symmetric, bits=8), activations="int8"),
    "fp8-a8": Use(_fp8, activations="fp8"),
}


def check_shapes(shapes: Sequence[tuple[int, int]], multiple: int = GROUP_SIZE) -> None:
    for k, n in shapes:
        if k % multiple or n % multiple:
            raise Error(f"both sides of a shape must be multiples of {multiple}, unlike {k}x{n}")


def chosen_formats(names: Sequence[str], known: Collection[str] = FORMATS) -> list[str]:
    """All of them, if none is named."""
    for name in names:
        if name not in known:
            raise Error(f"there is no format {name!r}; choose from {', '.join(known)}")
    return list(names or known)
