"""Tables and a plot of a GPU's timings."""

import csv
import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import geometric_mean

from bitkiln._bench.tables import format_table

BASE_FORMAT = "int4-symmetric"

ALONE = "bitkiln"
OVERLAPPED = "bitkiln with PDL"
SEPARATED = "bitkiln between other kernels"
PORTABLE = "bitkiln portable"
CUBLAS = "cuBLAS"
FLOOR = "read floor"
# Not run: measured on an H100 SXM, and kept in h100.csv.
MARLIN = "stored Marlin"
BEST_PEER = "stored best peer"


@dataclasses.dataclass
class Timing:
    format: str
    k: int
    n: int
    m: int
    contender: str
    microseconds: float
    weight_bytes: int = 0
    error: float | None = None


def stored_peers(timings: Sequence[Timing]) -> list[Timing]:
    """Marlin's time and the best time of any library, for each case that has them."""
    cases = {(t.k, t.n, t.m) for t in timings}
    fastest: dict[tuple[int, int, int, str], float] = {}
    with (Path(__file__).parent / "h100.csv").open(newline="") as table:
        for row in csv.DictReader(table):
            if row["op"] != "gemm" or not row["format"].startswith(("w4a16-g128", "fp16")):
                continue
            k, n, m = int(row["K"]), int(row["N"]), int(row["M"])
            for name in (MARLIN, BEST_PEER) if row["peer"].startswith("marlin") else (BEST_PEER,):
                key = (k, n, m, name)
                fastest[key] = min(fastest.get(key, math.inf), float(row["us"]))
    return [Timing(BASE_FORMAT, *key, time) for key, time in fastest.items() if key[:3] in cases]


def _means(timings: Iterable[Timing]) -> dict[str, dict[int, float]]:
    """Geometric means over the shapes, by contender and M, where it has every shape."""
    times: defaultdict[str, defaultdict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    shapes = set()
    for timing in timings:
        times[timing.contender][timing.m].append(timing.microseconds)
        shapes.add((timing.k, timing.n))
    return {
        name: {
            m: geometric_mean(each) for m, each in sorted(by_m.items()) if len(each) == len(shapes)
        }
        for name, by_m in times.items()
    }


def _table(title: str, means: dict[str, dict[int, float]]) -> str:
    rows = sorted({m for by_m in means.values() for m in by_m})
    lines = [
        [name, *(f"{by_m[m]:.1f}" if m in by_m else "" for m in rows)]
        for name, by_m in means.items()
        if by_m
    ]
    return format_table([[title, *(f"M={m}" for m in rows)], *lines])


def describe_peers(timings: Sequence[Timing]) -> str:
    shapes = dict.fromkeys((t.k, t.n) for t in timings)
    tables = [
        _table(f"{k} x {n}, us", _means(t for t in timings if (t.k, t.n) == (k, n)))
        for k, n in shapes
    ]
    return "\n\n".join([*tables, _table("geometric mean, us", _means(timings))])


def describe_formats(timings: Sequence[Timing]) -> str:
    tables = []
    for contender in (ALONE, OVERLAPPED, SEPARATED, CUBLAS):
        by_format = (
            dataclasses.replace(t, contender=t.format) for t in timings if t.contender == contender
        )
        if means := _means(by_format):
            tables.append(_table(f"{contender}: geometric mean, us", means))
    return "\n\n".join(tables)


def plot(timings: Sequence[Timing], device: str, path: Path) -> None:
    from matplotlib.figure import Figure

    base = _means(t for t in timings if t.format == BASE_FORMAT and t.contender != FLOOR)
    others = (t for t in timings if t.format != BASE_FORMAT and t.contender == ALONE)
    lines = base | _means(dataclasses.replace(t, contender=t.format) for t in others)
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    for name, by_m in lines.items():
        if by_m:
            speedups = [base[CUBLAS][m] / time for m, time in by_m.items()]
            axes.plot(list(by_m), speedups, "o-" if name == ALONE else ".--", label=name)
    axes.set(xscale="log", xlabel="rows (M)", ylabel="speed over cuBLAS fp16", title=device)
    axes.set_xticks(list(base[CUBLAS]), list(map(str, base[CUBLAS])))
    axes.set_ylim(bottom=0)
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path)
