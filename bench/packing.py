"""Times pack_gptq, and FP8 and FP4 dequantization, against GPTQModel's native CPU code.

Needs GPTQModel, which compiles that code on first use. Both sides allocate their results, and use
every CPU that the process may. Each figure is the least of 7 calls, taken in turns.
"""

import os
import time
from collections.abc import Callable
from typing import Any

import torch
from gptqmodel.nn_modules.qlinear.pack_block_ext import pack_block_cpu
from gptqmodel.quantization.dtype import _load_floatx_cpu_ops

import bitkiln
from bitkiln._bench.tables import format_table
from bitkiln._binding.weight import Weight

OUTPUTS, INPUTS = 14336, 4096
THREADS = len(os.sched_getaffinity(0))


def compare(
    name: str, ours: Callable[[], torch.Tensor], peer: Callable[[], torch.Tensor]
) -> list[str]:
    torch.testing.assert_close(ours(), peer())
    least = [float("inf")] * 2
    for _ in range(7):
        for side, call in enumerate((ours, peer)):
            start = time.perf_counter()
            call()
            least[side] = min(least[side], time.perf_counter() - start)
    return [name, *(f"{1e3 * seconds:.1f}" for seconds in least), f"{least[1] / least[0]:.1f}x"]


def packing(bits: int, act_order: bool) -> list[str]:
    weight = torch.randn(OUTPUTS, INPUTS).half()
    scales = (torch.rand(INPUTS // 128, OUTPUTS) + 4).half() / 2**bits
    zeros = torch.randint(2**bits, scales.shape, dtype=torch.int32)
    g_idx = ((torch.randperm if act_order else torch.arange)(INPUTS) // 128).int()
    return compare(
        f"pack_gptq, {bits} bits" + (", act-order" if act_order else ""),
        lambda: bitkiln.ops.pack_gptq(weight, scales, zeros, g_idx, bits)[0],
        lambda: pack_block_cpu(weight, scales, zeros, g_idx, bits, 32, 32, THREADS)[0],
    )


def dequantizing(
    name: str,
    tensors: dict[str, torch.Tensor],
    config: dict[str, Any],
    peer: Callable[[], torch.Tensor],
) -> list[list[str]]:
    weight = Weight.from_tensors(tensors, config, name)
    layer = bitkiln.Linear.from_tensors(tensors, config)
    return [
        compare(f"{name} to bfloat16", lambda: weight.dequantize(torch.bfloat16), peer),
        compare("  from a packed layer", lambda: layer.dequantize(torch.bfloat16), peer),
    ]


def fp8() -> list[list[str]]:
    codes = torch.randn(OUTPUTS, INPUTS).to(torch.float8_e4m3fn)
    scales = torch.rand(OUTPUTS // 128, INPUTS // 128)
    peer = _load_floatx_cpu_ops().dequantize_fp8_cpu
    return dequantizing(
        "FP8 blocks",
        {"weight": codes, "weight_scale_inv": scales},
        {"quant_method": "fp8", "weight_block_size": [128, 128]},
        lambda: peer(codes.view(torch.uint8), scales, 1, 0, True, 0, 0, THREADS),
    )


def nvfp4() -> list[list[str]]:
    codes = torch.randint(256, (OUTPUTS, INPUTS // 2), dtype=torch.uint8)
    scales = torch.rand(OUTPUTS, INPUTS // 16).to(torch.float8_e4m3fn)
    peer, wide_scales = _load_floatx_cpu_ops().dequantize_fp4_cpu, scales.float()
    return dequantizing(
        "NVFP4",
        {"weight": codes, "weight_scale": scales},
        {"quant_method": "modelopt", "quant_algo": "NVFP4"},
        lambda: peer(codes, wide_scales, 1, 0, True, 0, THREADS),
    )


if __name__ == "__main__":
    torch.set_num_threads(THREADS)
    heading = [f"{OUTPUTS} x {INPUTS}, {THREADS} threads", "bitkiln ms", "GPTQModel ms", "gain"]
    rows = [packing(4, False), packing(4, True), packing(8, False), *fp8(), *nvfp4()]
    print(format_table([heading, *rows]))
