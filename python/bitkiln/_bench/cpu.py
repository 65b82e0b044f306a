"""Times layers on the CPU, against the machine's ceilings and against other libraries."""

import argparse
import contextlib
import functools
import json
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from ctypes import c_char_p, c_int32, c_int64
from dataclasses import dataclass
from importlib import metadata
from itertools import groupby, product
from pathlib import Path

import torch
from tqdm import tqdm

from bitkiln._bench import checkpoints
from bitkiln._bench.cpu_contenders import Contender, bitkiln_layers, contenders, has_onnx_runtime
from bitkiln._bench.cpu_report import Ceilings, Timing, describe, plot, summarise
from bitkiln._binding.native import function
from bitkiln._errors import Error
from bitkiln._nn.linear import Linear

_SHAPES = ((4096, 4096), (4096, 14336), (14336, 4096))
_ROWS = (1, 4, 16, 64, 512)

# Beyond this many rows, a pass over enough copies to fill the cache would take seconds. Fewer are
# used then, and the cache is flushed between passes.
_STREAMED_ROWS = 16
_FLUSHED_COPIES = 2

# Contenders take turns, so that a busy spell of the machine does not fall on one alone.
_ROUNDS = 5
_SECONDS_PER_TURN = 0.04
_MOST_AT_ONCE = 6  # each holds several times the cache's size

_SECONDS_TO_DOZE = 0.02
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


def let_threads_fall_asleep() -> None:
    """Idle threads spin, which would slow the next library's. Some can be told never to stop."""
    for _ in range(25):
        before = time.process_time()
        time.sleep(_SECONDS_TO_DOZE)
        if time.process_time() - before < _SECONDS_TO_DOZE / 10:
            return


def measure_ceilings() -> Ceilings:
    let_threads_fall_asleep()
    return Ceilings(**json.loads(_ceilings(_uncached_bytes(), torch.get_num_threads())))


@dataclass
class _Case:
    timing: Timing
    run: Callable[[], object]
    copies: int

    def take_turn(self, before_each_pass: Callable[[], object]) -> None:
        deadline = time.perf_counter() + _SECONDS_PER_TURN
        while True:
            before_each_pass()
            start = time.perf_counter()
            self.run()
            end = time.perf_counter()
            microseconds = 1e6 * (end - start) / self.copies
            self.timing.microseconds = min(self.timing.microseconds, microseconds)
            if end >= deadline:
                return


def _checked_cases(
    contender: Contender, stored: checkpoints.Stored, rows: Sequence[int], streamed: bool
) -> Iterator[_Case]:
    layer = Linear.from_tensors(*stored)
    k, n = layer.in_features, layer.out_features
    weight_bytes = 2 * k * n if contender.dense else layer.nbytes
    weight = layer.dequantize()
    copies = math.ceil(_uncached_bytes() / weight_bytes) if streamed else _FLUSHED_COPIES
    runner = contender.set_up(stored, copies)
    for m in rows:
        x = torch.randn(m, k).bfloat16()
        expected = x[-1].float() @ weight.T
        run = runner(x)
        error = float((run()[-1] - expected).norm() / expected.norm())
        if not error < _LARGEST_ERROR:
            raise Error(f"{contender.name} is off by {error:.1%} at {m} x {k} x {n}")
        yield _Case(Timing(contender.name, k, n, m, weight_bytes, error), run, copies)


def _race(
    entrants: Sequence[tuple[Contender, checkpoints.Stored]], rows: Sequence[int]
) -> tuple[list[Timing], Ceilings]:
    """Each case's best pass, and the best ceilings that were seen between the passes."""
    streamed = max(rows) <= _STREAMED_ROWS
    teams = [list(_checked_cases(*entrant, rows, streamed)) for entrant in entrants]
    flush = (lambda: None) if streamed else torch.ones(_uncached_bytes() // 4).numpy().max
    seen = []
    for _ in range(_ROUNDS):
        seen.append(measure_ceilings())
        for team in teams:
            let_threads_fall_asleep()
            for case in team:
                case.take_turn(flush)
    ceilings = functools.reduce(Ceilings.or_higher, seen)
    timings = [case.timing for team in teams for case in team]
    for timing in timings:
        timing.read_gb_per_s = ceilings.read_gb_per_s
    return timings, ceilings


def _versions() -> dict[str, str]:
    found = {}
    for package in ("torch", "onnxruntime"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def run(arguments: argparse.Namespace) -> tuple[Mapping[str, object], str]:
    """The report, and the same as text."""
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
    heats = [field[i : i + _MOST_AT_ONCE] for i in range(0, len(field), _MOST_AT_ONCE)]
    row_sets = [list(some) for _, some in groupby(rows, lambda m: m <= _STREAMED_ROWS)]
    timings: list[Timing] = []
    seen = []
    with torch.inference_mode():
        races = list(product(shapes, heats, row_sets))
        for (k, n), heat, some_rows in tqdm(races, disable=None, leave=False):
            if with_peers:
                stored = [checkpoints.gptq(k, n, symmetric=True)] * len(heat)
            else:
                stored = [checkpoints.FORMATS[contender.name](k, n) for contender in heat]
            results, ceilings = _race(list(zip(heat, stored, strict=True)), some_rows)
            timings += results
            seen.append(ceilings)
    ceilings = functools.reduce(Ceilings.or_higher, seen)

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
    if arguments.plot:
        plot(timings, ceilings, _processor(), arguments.plot)
    return report, text
