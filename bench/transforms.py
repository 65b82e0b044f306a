"""Times hadamard and rotate on a GPU in fp16, beside a copy and GPTQModel's stored H100 times.

    PYTHONPATH=python python bench/transforms.py

Calls run back to back in a CUDA graph. Those of many rows take turns over inputs that exceed L2.
"""

import csv
import functools
import os
from collections.abc import Callable
from importlib import resources
from unittest import mock

import torch

from bitkiln import ops
from bitkiln._bench import gpu

ROUNDS, GROUP = 8, 128
BYTES_PER_MICROSECOND = 3.35e6  # the H100 SXM's rated bandwidth

Transform = Callable[[torch.Tensor], torch.Tensor]


def hadamard(k: int) -> Transform:
    return functools.partial(ops.hadamard, scale=k**-0.5, multiple=28 if k % 28 == 0 else 1)


def rotate(k: int) -> Transform:
    pairs = torch.rand(ROUNDS, k // GROUP, GROUP).argsort().flatten(1).short().cuda()
    theta, scales = torch.randn(ROUNDS, k // 2).half().cuda(), torch.randn(k).half().cuda()
    return lambda x: ops.rotate(x, pairs, theta, scales, GROUP)


def microseconds(transform: Transform, rows: int, k: int, overlap: bool = False) -> float:
    if rows > 16:
        torch.cuda.empty_cache()
    inputs = torch.randn(6, rows, k, dtype=torch.float16, device="cuda")
    # Each output is kept for a round too, or the allocator would hand out the one that is in L2.
    outputs = {}

    def call(index: int) -> None:
        outputs[index] = transform(inputs[index])

    with mock.patch.dict(os.environ, BITKILN_PDL=str(int(overlap))):
        return gpu.microseconds_per_call([functools.partial(call, i) for i in range(len(inputs))])


def main() -> None:
    table = csv.DictReader(
        (resources.files("bitkiln._bench") / "h100.csv").read_text().splitlines()
    )
    peers = {(row["op"], row["K"], row["M"]): row["us"] for row in table}
    print(f"{torch.cuda.get_device_name()}, microseconds per call")
    print("op            K   rows   alone  overlapped  GPTQModel    copy  of bandwidth")
    for make in (hadamard, rotate):
        for k in (4096, 14336):
            for rows in (1, 16, 4096):
                alone, overlapped = (microseconds(make(k), rows, k, o) for o in (False, True))
                share = 4 * rows * k / alone / BYTES_PER_MICROSECOND
                print(
                    f"{make.__name__:9}{k:6}{rows:7}{alone:8.2f}{overlapped:12.2f}"
                    f"{peers[make.__name__, str(k), str(rows)]:>11}"
                    f"{microseconds(torch.neg, rows, k):8.2f}{share:14.0%}"
                )


if __name__ == "__main__":
    with torch.inference_mode(), torch.cuda.stream(torch.cuda.Stream()):
        main()
