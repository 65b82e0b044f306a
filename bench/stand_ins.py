"""Times the operators that stand in for GPTQModel's, against its own times on an H100 SXM.

    PYTHONPATH=python python bench/stand_ins.py [PEER ...]

It takes the method and the stored times of `bitkiln bench`, and checks each result against the
bitkiln.Linear of the same tensors. It needs a GPU, but not GPTQModel. With an empty
BITKILN_CACHE_DIR and one peer, the first line is the time from nothing to a result.
"""

import csv
import functools
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import geometric_mean

import torch

import bitkiln
from bitkiln import extensions
from bitkiln._bench import checkpoints, gpu
from bitkiln._bench.tables import format_table
from bitkiln.integrations.gptqmodel import scalar_types

Tensors = dict[str, torch.Tensor]
Call = Callable[[torch.Tensor], torch.Tensor]
TYPE = scalar_types.uint4b8.id


def marlin(stored: Tensors, k: int, n: int) -> Call:
    ops, empty = extensions.namespace("marlin_fp16"), stored["g_idx"][:0]
    packed = ops.gptq_marlin_repack(stored["qweight"], empty, k, n, 4)
    scales = stored["scales"].view(-1, 8, 8).mT.reshape(-1, n)
    weight = None, packed, None, scales, None, empty, empty, empty, empty, TYPE
    return lambda x: ops.gptq_marlin_gemm_fp16(x, *weight, len(x), n, k)


def machete(stored: Tensors, k: int, n: int) -> Call:
    ops, scales = extensions.namespace("machete"), stored["scales"]
    packed = ops.machete_prepack_B(stored["qweight"], torch.float16, TYPE)
    return lambda x: ops.machete_mm(x, packed, TYPE, None, scales, None, checkpoints.GROUP_SIZE)


def exllamav2(stored: Tensors, k: int, n: int) -> Call:
    ops, tables = extensions.namespace("exllamav2"), (stored["qzeros"], stored["scales"])
    handle = ops.make_q_matrix(stored["qweight"], *[None] * 5, *tables, None, tables[1][:0])

    def call(x: torch.Tensor) -> torch.Tensor:
        y = stored["scales"].new_empty(len(x), n)  # `stored` keeps the handle open
        ops.gemm_half_q_half(x, handle, y)
        return y

    return call


def awq(stored: Tensors, k: int, n: int) -> Call:
    weight = stored["qweight"], stored["scales"], stored["qzeros"]
    return lambda x: extensions.op("awq", "gemm_forward")(x, *weight, 8, True)


def qqq(stored: Tensors, k: int, n: int) -> Call:
    unused, scales = stored["B"][:0], (stored["s_channel"], stored["s_group"])

    @functools.cache
    def operands(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return (64 * x).to(torch.int8), x.new_full((len(x), 1), 1 / 64, dtype=torch.float32)

    def call(x: torch.Tensor) -> torch.Tensor:
        (rounded, factors), y = operands(x), x.new_empty(len(x), n)
        extensions.op("qqq", "qqq_gemm")(rounded, stored["B"], unused, y, factors, *scales, unused)
        return y

    return call


def exl3(stored: Tensors, k: int, n: int) -> Call:
    weight = stored["trellis"], stored["suh"], stored["svh"], 4, None, False, False

    def call(x: torch.Tensor) -> torch.Tensor:
        y = x.new_empty(len(x), n)
        extensions.op("exllamav3", "bc_linear_exl3_run")(*weight, x, x, y)
        return y

    return call


def awq_checkpoint(k: int, n: int) -> checkpoints.Stored:
    tensors, _ = checkpoints.gptq(k, n)
    tensors = {"qzeros": tensors["qzeros"], "scales": tensors["scales"]} | {
        "qweight": tensors["qweight"].view(k, n // 8)
    }
    return tensors, {"quant_method": "awq", "bits": 4, "group_size": checkpoints.GROUP_SIZE}


SYMMETRIC = functools.partial(checkpoints.gptq, symmetric=True)
PEERS = {
    "marlin": (marlin, SYMMETRIC, "w4a16-g128"),
    "machete-ndebug": (machete, SYMMETRIC, "w4a16-g128"),
    "exllamav2": (exllamav2, SYMMETRIC, "w4a16-g128"),
    "awq-gemm": (awq, awq_checkpoint, "w4a16-g128"),
    "qqq": (qqq, checkpoints.FORMATS["qqq-g128"], "w4a8-g128"),
    "exl3": (exl3, checkpoints.FORMATS["exl3"], "exl3-4bit-default"),
}


def stored_times(peer: str, format_: str) -> dict[tuple[int, int], dict[int, float]]:
    """By shape and rows. A case that was measured again takes its later time."""
    times: dict[tuple[int, int], dict[int, float]] = defaultdict(dict)
    with (Path(gpu.__file__).parent / "h100.csv").open(newline="") as table:
        rows = [row for row in csv.DictReader(table) if row["op"] == "gemm"]
    for name in (peer, f"{peer}-recheck"):
        for row in rows:
            if (row["peer"], row["format"]) == (name, format_):
                times[int(row["K"]), int(row["N"])][int(row["M"])] = float(row["us"])
    return times


def seconds_to_first_result(peer: str, size: int = 4096) -> float:
    prepare, checkpoint, _ = PEERS[peer]
    stored = {name: tensor.cuda() for name, tensor in checkpoint(size, size)[0].items()}
    x = torch.randn(1, size, dtype=torch.float16, device="cuda")
    start = time.perf_counter()
    prepare(stored, size, size)(x).cpu()
    return time.perf_counter() - start


def report(peer: str) -> None:
    prepare, checkpoint, format_ = PEERS[peer]
    print(f"{peer}: the first result took {seconds_to_first_result(peer):.1f} s")
    ours, theirs = defaultdict(list), defaultdict(list)
    for (k, n), by_rows in stored_times(peer, format_).items():
        tensors, config = checkpoint(k, n)
        layer = bitkiln.Linear.from_tensors(tensors, config, device="cuda")
        calls = [
            prepare({name: tensor.cuda() for name, tensor in tensors.items()}, k, n)
            for _ in range(gpu._copies_beyond_cache(layer.nbytes))
        ]
        for m, microseconds in by_rows.items():
            x = gpu._random_rows(m, k, torch.float16, "int8" if peer == "qqq" else "exact")
            expected = layer(x)
            assert (calls[0](x) - expected).abs().max() <= 2e-3 * expected.abs().max(), (k, n, m)
            timed = [functools.partial(call, x) for call in calls]
            for column in (f"M={m}", "all"):
                theirs[column].append(microseconds)
            ours[f"M={m}"].append(gpu.microseconds_per_call(timed, 2 * m * k * n))
            ours["all"].append(ours[f"M={m}"][-1])
    means = [
        (column, geometric_mean(ours[column]), geometric_mean(theirs[column]))
        for column in sorted(ours, key="all".__eq__)
    ]
    lines = [[column, f"{a:.1f}", f"{b:.1f}", f"{b / a:.2f}"] for column, a, b in means]
    print(format_table([[peer, "bitkiln, us", "original", "gain"], *lines]), end="\n\n", flush=True)


if __name__ == "__main__":
    with torch.inference_mode(), torch.cuda.stream(torch.cuda.Stream()):
        for chosen in sys.argv[1:] or PEERS:
            report(chosen)
