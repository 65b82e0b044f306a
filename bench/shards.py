"""Times eight ranks' shards of a Llama-3-70B block, one after another on one GPU.

    PYTHONPATH=python python bench/shards.py

Each shard is read from a checkpoint of 4-bit weights in groups of 128, and together they must give
the whole layer's result. Times are microseconds, taken as `bitkiln bench` takes them.
"""

import copy
import functools
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import save_file

import bitkiln
from bitkiln._bench import checkpoints, gpu
from bitkiln._binding.views import usable_device
from bitkiln._layout import Options

RANKS = 8
ROWS = (1, 16, 512)
TOLERANCE = 2e-3

# The name, K, N, the dimension that is cut, and whether it has act-order.
LAYERS = (
    ("qkv", 8192, 10240, 0, False),
    ("o", 8192, 8192, 1, False),
    ("gate_up", 8192, 57344, 0, False),
    ("down", 28672, 8192, 1, False),
    ("o, act-order", 8192, 8192, 1, True),
)


def write_checkpoint(directory: Path, k: int, n: int, act_order: bool) -> bitkiln.Checkpoint:
    tensors, config = checkpoints.gptq(k, n, symmetric=True, act_order=act_order)
    save_file(
        {f"layer.{name}": value for name, value in tensors.items()}, directory / "a.safetensors"
    )
    (directory / "quantize_config.json").write_text(json.dumps(config))
    return bitkiln.Checkpoint(directory / "a.safetensors")


def load(
    checkpoint: bitkiln.Checkpoint, cut: tuple[int, int, int] | None = None
) -> tuple[bitkiln.Linear, float]:
    start = time.perf_counter()
    weight = checkpoint._read("layer", cut=cut)
    layer = bitkiln.Linear._of(weight, usable_device("cuda"), Options(), "layer")
    return layer, time.perf_counter() - start


def microseconds(layer: bitkiln.Linear, x: torch.Tensor) -> list[float]:
    """For each number of rows."""
    layer.prepare(x.dtype)
    copies = [copy.deepcopy(layer) for _ in range(gpu._copies_beyond_cache(layer.nbytes))]
    return [
        gpu.microseconds_per_call(
            [functools.partial(each, x[:rows]) for each in copies],
            2 * rows * layer.in_features * layer.out_features,
        )
        for rows in ROWS
    ]


def report(directory: Path, name: str, k: int, n: int, dim: int, act_order: bool) -> None:
    checkpoint = write_checkpoint(directory, k, n, act_order)
    width = (n, k)[dim] // RANKS
    whole, whole_seconds = load(checkpoint)
    cuts = [(dim, rank * width, (rank + 1) * width) for rank in range(RANKS)]
    shards, seconds = zip(*(load(checkpoint, cut) for cut in cuts), strict=True)

    x = torch.randn(max(ROWS), k, dtype=torch.float16, device="cuda")
    inputs = [part.contiguous() for part in x.split(width, 1)] if dim == 1 else [x] * RANKS
    whole_times = microseconds(whole, x)
    times = [microseconds(shard, part) for shard, part in zip(shards, inputs, strict=True)]
    for index, rows in enumerate(ROWS):
        outputs = [shard(part[:rows]).float() for shard, part in zip(shards, inputs, strict=True)]
        joined = torch.stack(outputs).sum(0) if dim == 1 else torch.cat(outputs, 1)
        expected = whole(x[:rows]).float()
        error = float((joined - expected).abs().max() / expected.abs().max())
        if not error <= TOLERANCE:
            sys.exit(f"{name}: at {rows} rows the shards are off by {error:.1e}")
        each = [rank[index] for rank in times]
        print(
            f"{name} {k}x{n}, M={rows}: whole {whole_times[index]:.1f}; "
            f"a shard {min(each):.1f} to {max(each):.1f}; off by {error:.1e}"
        )
    print(
        f"{name}: the largest shard has {max(s.nbytes for s in shards) / whole.nbytes:.3f} of the "
        f"bytes; loading takes {1e3 * statistics.median(seconds):.0f} ms, "
        f"and {1e3 * whole_seconds:.0f} for the whole",
        flush=True,
    )


if __name__ == "__main__":
    torch.manual_seed(0)
    print(torch.cuda.get_device_name())
    with torch.inference_mode(), torch.cuda.stream(torch.cuda.Stream()):
        for layer in LAYERS:
            with tempfile.TemporaryDirectory() as directory:
                report(Path(directory), *layer)
