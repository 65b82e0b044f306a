"""Times experts on a GPU: 128 of them, 8 to a token, at Qwen3-30B-A3B's sizes.

    PYTHONPATH=python python bench/experts.py

The block is what vLLM's plugin runs: both products, the activation and the weighted sum. Each
product is also timed alone, as bitkiln.Experts. The floor is the time to read the routed experts
once; torch's grouped product is dense bf16, and is given its rows already sorted.
"""

import copy
import functools

import torch
from torch.nn import functional

import bitkiln
from bitkiln._bench import checkpoints, gpu
from bitkiln._binding.weight import Weight
from bitkiln._layout import Options
from bitkiln._nn import fused

EXPERTS, TOP_K, HIDDEN, WIDTH, COPIES = 128, 8, 2048, 768, 12
TOKENS = (1, 16, 64, 512, 4096)
SILU = fused.Gating.named("silu")


def stacks_of(k: int, n: int, options: Options) -> tuple[list[bitkiln.Experts], torch.Tensor]:
    weight = Weight.from_tensors(*checkpoints.gptq(k, n, symmetric=True), "layer")
    layer = bitkiln.Linear._of(weight, torch.device("cuda", 0), options, "layer")
    stack = bitkiln.Experts([layer] * EXPERTS)
    return [stack, *(copy.deepcopy(stack) for _ in range(COPIES - 1))], layer.dequantize()


def inputs(tokens: int, k: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    weights, ids = torch.rand(tokens, EXPERTS, device="cuda").topk(TOP_K)
    return torch.randn(tokens, k, dtype=torch.bfloat16, device="cuda"), ids.int(), weights


def check(found: torch.Tensor, expected: torch.Tensor) -> None:
    assert (found - expected).abs().max() <= 1e-2 * expected.abs().max()


def copies_for(tokens: int) -> int:
    return COPIES if tokens == 1 else 2


def report_product(stacks: list[bitkiln.Experts], weight: torch.Tensor) -> None:
    n, k = weight.shape
    dense = weight.bfloat16().expand(EXPERTS, n, k).contiguous().mT
    for tokens in TOKENS:
        x, ids, _ = inputs(tokens, k)
        used, flops = stacks[: copies_for(tokens)], 2 * ids.numel() * k * n
        check(stacks[0](x, ids), (x.float() @ weight.T).unsqueeze(1))
        ours = gpu.microseconds_per_call([functools.partial(s, x, ids) for s in used], flops)
        floor = gpu.read_floor([s._packed[: len(ids.unique())] for s in used])
        ends = ids.flatten().bincount(minlength=EXPERTS).cumsum(0).int()
        grouped = functools.partial(torch._grouped_mm, x.repeat_interleave(TOP_K, 0), dense, ends)
        theirs = gpu.microseconds_per_call([grouped], flops)
        print(f"{k}x{n}, {tokens} tokens: {ours:.1f} us; floor {floor:.1f}; torch {theirs:.1f}")


def main() -> None:
    ups, up = stacks_of(HIDDEN, 2 * WIDTH, Options(gate_and_up=True))
    downs, down = stacks_of(WIDTH, HIDDEN, Options())
    fused.prepare_mixture(ups[0], downs[0], SILU, torch.bfloat16)
    for stack in (ups[0], downs[0]):
        stack.prepare(torch.bfloat16)
    for tokens in TOKENS:
        x, ids, weights = inputs(tokens, HIDDEN)
        blocks = [
            functools.partial(fused.mixture, x, ids, weights, *pair, SILU)
            for pair in zip(ups, downs, strict=True)
        ]
        gates, rest = (x.float() @ up.T).chunk(2, -1)
        check(blocks[0](), (functional.silu(gates) * rest) @ down.T * weights.sum(1, keepdim=True))
        flops = 6 * ids.numel() * HIDDEN * WIDTH
        took = gpu.microseconds_per_call(blocks[: copies_for(tokens)], flops)
        print(f"the block, {tokens} tokens: {took:.1f} us")
    report_product(ups, up)
    report_product(downs, down)


if __name__ == "__main__":
    with torch.inference_mode(), torch.cuda.stream(torch.cuda.Stream()):
        main()
