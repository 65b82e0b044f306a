"""Times FP8 layers with FP8 activations, rounding included, beside cuBLAS's bare FP8 product.

    PYTHONPATH=python python bench/fp8.py

Ours has a scale for each block of 128 x 128 weights and each row. cuBLAS gets the same codes, rows
that are rounded already, and one scale. Both are normal, since the clock follows the data.
"""

import copy
import functools
import statistics

import torch

import bitkiln
from bitkiln._bench import gpu

SHAPES, ROWS, FP8 = ((4096, 6144), (4096, 28672), (14336, 4096)), (512, 4096), torch.float8_e4m3fn
COPIES = 8


def normal_codes(*shape: int) -> torch.Tensor:
    return (torch.randn(shape, device="cuda") * 100).clamp(-448, 448).to(FP8)


def ratios(k: int, n: int) -> list[float]:
    codes, one = normal_codes(n, k), torch.ones((), device="cuda")
    tensors = {
        "weight": codes.cpu(),
        "weight_scale_inv": torch.full((n // 128, k // 128), 2.0**-12),
    }
    config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    layer = bitkiln.Linear.from_tensors(tensors, config, device="cuda", activations="fp8")
    layers, weights = ([copy.deepcopy(each) for _ in range(COPIES)] for each in (layer, codes))
    found = []
    for m in ROWS:
        rounded, flops, copies = normal_codes(m, k), 2 * m * k * n, COPIES if m <= 512 else 2
        rounded[:, 0] = 448  # so that our rounding gives these codes
        x, expected = rounded.half() / 64, rounded.float() @ codes.float().T * 2.0**-18
        assert (layer(x) - expected).abs().max() <= 2e-3 * expected.abs().max()
        bare = functools.partial(torch._scaled_mm, rounded, scale_a=one, scale_b=one / 2**18)
        calls = (
            [functools.partial(each, x) for each in layers],
            [functools.partial(bare, each.T, out_dtype=torch.half) for each in weights],
        )
        ours, theirs = (gpu.microseconds_per_call(some[:copies], flops) for some in calls)
        print(f"{k}x{n}, {m} rows: {ours:.1f} us; cuBLAS {theirs:.1f}", flush=True)
        found.append(ours / theirs)
    return found


if __name__ == "__main__":
    with torch.inference_mode(), torch.cuda.stream(torch.cuda.Stream()):
        by_shape = [ratios(*shape) for shape in SHAPES]
    for rows, each in zip(ROWS, zip(*by_shape, strict=True), strict=True):
        print(f"{rows} rows: {statistics.geometric_mean(each):.2f}x cuBLAS's time")
