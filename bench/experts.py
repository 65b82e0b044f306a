"""Times bitkiln.Experts on a GPU: 128 experts, 8 to a token, at Qwen3-30B-A3B's sizes.

    PYTHONPATH=python python bench/experts.py

The floor is the time to read the routed experts once; torch's grouped product is dense bf16, and is
given its rows already sorted.
"""

import functools

import torch

import bitkiln
from bitkiln._bench import checkpoints, gpu

EXPERTS, TOP_K, COPIES = 128, 8, 4


def report(k: int, n: int) -> None:
    layer = bitkiln.Linear.from_tensors(*checkpoints.gptq(k, n, symmetric=True), device="cuda")
    stacks = [bitkiln.Experts([layer] * EXPERTS) for _ in range(COPIES)]
    weight = layer.dequantize()
    dense = weight.bfloat16().expand(EXPERTS, n, k).contiguous().mT
    for tokens in (1, 16, 64, 512, 4096):
        x = torch.randn(tokens, k, dtype=torch.bfloat16, device="cuda")
        ids = torch.rand(tokens, EXPERTS, device="cuda").topk(TOP_K).indices
        expected = (x.float() @ weight.T).unsqueeze(1)
        assert (stacks[0](x, ids) - expected).abs().max() <= 1e-2 * expected.abs().max()
        flops = 2 * ids.numel() * k * n
        ours = gpu.microseconds_per_call([functools.partial(s, x, ids) for s in stacks], flops)
        floor = gpu.read_floor([s._packed[: len(ids.unique())] for s in stacks])
        ends = ids.flatten().bincount(minlength=EXPERTS).cumsum(0).int()
        rows = x.repeat_interleave(TOP_K, 0)
        grouped = functools.partial(torch._grouped_mm, rows, dense, ends)
        theirs = gpu.microseconds_per_call([grouped], flops)
        print(f"{k}x{n}, {tokens} tokens: {ours:.1f} us; floor {floor:.1f}; torch {theirs:.1f}")


if __name__ == "__main__":
    with torch.inference_mode(), torch.cuda.stream(torch.cuda.Stream()):
        report(2048, 1536)
        report(768, 2048)
