"""Times layers on the CPU, against the machine's ceilings and against other libraries."""

import argparse
import contextlib
import json
import math
import time
from collections.abc import Callable, Iterator, Sequence
from ctypes import c_char_p, c_int32, c_int64
from importlib import metadata
from pathlib import Path

import torch
from tqdm import tqdm

from bitkiln._errors import Error
from bitkiln._linear import Linear
from bitkiln._native import function
from bitkiln.bench import checkpoints
from bitkiln.bench.cpu_contenders import Contender, bitkiln_layers, contenders, has_onnx_runtime
from bitkiln.bench.cpu_report import Ceilings, Timing, describe, plot, summarise
from bitkiln.commands import print_report

_SHAPES = ((4096, 4096), (4096, 14336), (14336, 4096))
_ROWS = (1, 4, 16, 64, 512)

# Beyond this many rows, a pass over enough copies to fill the cache would take seconds. Fewer are
# used then, and the cache is flushed between passes.
_STREAMED_ROWS = 16
_FLUSHED_COPIES = 2

_LEAST_PASSES = 3
_LEAST_SECONDS = 0.4
_SECONDS_TO_FALL_ASLEEP = 0.25  # idle threads spin, which would slow the next library's
_LARGEST_ERROR = 0.03

_ceilings = function("bitkiln_private_cpu_ceilings", c_int64, c_int32, result=c_char_p)


def _uncached_bytes() -> int:
    """A size that the caches cannot hold."""
    sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    largest = max((int(size.read_text().strip("K\n")) << 10 for size in sizes), default=0)
    return min(max(4 * largest, 256 << 20), 1 << 30)


def _processor() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, "an unnamed processor")


def _measure_ceilings() -> Ceilings:
    time.sleep(_SECONDS_TO_FALL_ASLEEP)
    return Ceilings(**json.loads(_ceilings(_uncached_bytes(), torch.get_num_threads())))


def _fastest_pass(run: Callable[[], object], before_each: Callable[[], object]) -> float:
    times: list[float] = []
    while len(times) < _LEAST_PASSES or sum(times) < _LEAST_SECONDS:
        before_each()
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times)


def _time_contender(
    contender: Contender, stored: checkpoints.Stored, rows: Sequence[int]
) -> Iterator[Timing]:
    layer = Linear.from_tensors(*stored)
    k, n = layer.in_features, layer.out_features
    weight_bytes = 2 * k * n if contender.dense else layer.nbytes
    weight = layer.dequantize()
    for streamed in (True, False):
        chosen = [m for m in rows if (m <= _STREAMED_ROWS) == streamed]
        if not chosen:
            continue
        copies = math.ceil(_uncached_bytes() / weight_bytes) if streamed else _FLUSHED_COPIES
        runner = contender.set_up(stored, copies)
        flush = (lambda: None) if streamed else torch.ones(_uncached_bytes() // 4).numpy().max
        for m in chosen:
            x = torch.randn(m, k).bfloat16()
            expected = x[-1].float() @ weight.T
            run = runner(x)
            error = float((run()[-1] - expected).norm() / expected.norm())
            if not error < _LARGEST_ERROR:
                raise Error(f"{contender.name} is off by {error:.1%} at {m} x {k} x {n}")
            time.sleep(_SECONDS_TO_FALL_ASLEEP)
            seconds = _fastest_pass(run, flush) / copies
            yield Timing(contender.name, k, n, m, seconds * 1e6, weight_bytes, error)


def _versions() -> dict[str, str]:
    found = {}
    for package in ("torch", "onnxruntime"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def run(arguments: argparse.Namespace) -> None:
    with_peers = arguments.formats is None
    shapes = arguments.shapes or _SHAPES
    checkpoints.check_shapes(shapes)
    rows = sorted(set(arguments.rows or (_ROWS if with_peers else [1])))
    if with_peers:
        field = contenders()
    else:
        field = [
            Contender(f, bitkiln_layers) for f in checkpoints.chosen_formats(arguments.formats)
        ]

    torch.manual_seed(0)
    ceilings = _measure_ceilings()
    timings: list[Timing] = []
    cases = [(shape, contender) for shape in shapes for contender in field]
    with torch.inference_mode():
        for (k, n), contender in tqdm(cases, disable=None, leave=False):
            if with_peers:
                stored = checkpoints.gptq(k, n, symmetric=True)
            else:
                stored = checkpoints.FORMATS[contender.name](k, n)
            timings += _time_contender(contender, stored, rows)
    # Other programs can only lower a ceiling, so the higher of two measurements is the truer.
    ceilings = ceilings.or_higher(_measure_ceilings())

    report = {
        "processor": _processor(),
        "threads": torch.get_num_threads(),
        "versions": _versions(),
        "ceilings": vars(ceilings),
        "timings": [vars(timing) for timing in timings],
        "summary": summarise(timings, field, ceilings, with_peers),
    }
    text = describe(report)
    if with_peers and not has_onnx_runtime():
        text += "\n\nONNX Runtime was not timed: pip install 'bitkiln[bench]'"
    print_report(arguments, report, text)
    if arguments.plot:
        plot(timings, ceilings, _processor(), arguments.plot)
