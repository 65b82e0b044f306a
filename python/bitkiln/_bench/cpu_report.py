"""The CPU benchmark's results as ratios, text and a plot."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from bitkiln._bench.cpu_contenders import Contender
from bitkiln._bench.tables import format_table


@dataclass(frozen=True)
class Ceilings:
    isa: str
    read_gb_per_s: float
    gops: dict[str, float]  # for each type of product, with a multiply-add as two operations

    def or_higher(self, other: Ceilings) -> Ceilings:
        gops = {name: max(peak, other.gops[name]) for name, peak in self.gops.items()}
        return Ceilings(self.isa, max(self.read_gb_per_s, other.read_gb_per_s), gops)

    def peak(self, rounds_activations: bool) -> float:
        if rounds_activations:
            return self.gops["int8"]
        return max(self.gops["fp32"], self.gops.get("bf16", 0))


@dataclass
class Timing:
    name: str
    k: int
    n: int
    m: int
    weight_bytes: int
    error: float  # relative, in L2
    microseconds: float = math.inf
    read_gb_per_s: float = math.nan  # at the time: on a shared machine it drifts

    @property
    def of_bandwidth(self) -> float:
        return 1e-3 * self.weight_bytes / self.microseconds / self.read_gb_per_s


def _gops(timings: Sequence[Timing]) -> float:
    return geometric_mean(2e-3 * t.m * t.k * t.n / t.microseconds for t in timings)


def _select(timings: Sequence[Timing], name: str, m: int) -> list[Timing]:
    return [timing for timing in timings if (timing.name, timing.m) == (name, m)]


def summarise(
    timings: Sequence[Timing], field: Sequence[Contender], ceilings: Ceilings, with_peers: bool
) -> list[dict[str, Any]]:
    """For each of our contenders and numbers of rows, geometric means over the shapes."""
    peers = [contender.name for contender in field if with_peers and contender.is_peer]
    summary = []
    for contender in (contender for contender in field if contender.name not in peers):
        for m in sorted({timing.m for timing in timings}):
            own = _select(timings, contender.name, m)
            summary.append(
                {
                    "name": contender.name,
                    "m": m,
                    "of_bandwidth": geometric_mean(timing.of_bandwidth for timing in own),
                    "of_peak": _gops(own) / ceilings.peak(contender.rounds_activations),
                    "speedups": {p: _gops(own) / _gops(_select(timings, p, m)) for p in peers},
                }
            )
    return summary


def describe(report: dict[str, Any]) -> str:
    ceilings, summary = report["ceilings"], report["summary"]
    peaks = ", ".join(f"{name} {gops:.0f}" for name, gops in ceilings["gops"].items())
    versions = ", ".join(f"{name} {version}" for name, version in report["versions"].items())

    names = list(dict.fromkeys(timing["name"] for timing in report["timings"]))
    cases: dict[str, list[str]] = {}
    for t in report["timings"]:
        cases.setdefault(f"{t['m']} x {t['k']} x {t['n']}", []).append(f"{t['microseconds']:.0f}")
    times = [["M x K x N", *names], *([case, *cells] for case, cells in cases.items())]

    ratios = [["", "M", "of bandwidth", "of peak", *(f"vs {p}" for p in summary[0]["speedups"])]]
    for line in summary:
        shares = [f"{line['of_bandwidth']:.0%}", f"{line['of_peak']:.0%}"]
        speedups = [f"{speedup:.2f}x" for speedup in line["speedups"].values()]
        ratios.append([line["name"], str(line["m"]), *shares, *speedups])
    return (
        f"{report['processor']}, {report['threads']} threads, {ceilings['isa']}; {versions}\n"
        f"Ceilings: reading up to {ceilings['read_gb_per_s']:.1f} GB/s; GOP/s in {peaks}\n\n"
        f"Microseconds per call\n{format_table(times)}\n\n"
        f"Geometric means over the shapes\n{format_table(ratios)}"
    )


def plot(timings: Sequence[Timing], ceilings: Ceilings, processor: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    rows = sorted({timing.m for timing in timings})
    for name in dict.fromkeys(timing.name for timing in timings):
        speeds = [_gops(_select(timings, name, m)) for m in rows]
        axes.plot(rows, speeds, "o-", label=name, linewidth=2.5 if "bitkiln" in name else 1)
    for (name, gops), style in zip(ceilings.gops.items(), (":", "--", "-."), strict=False):
        axes.axhline(gops, color="grey", linestyle=style, linewidth=1, label=f"{name} peak")
    axes.set(xscale="log", xlabel="rows (M)", ylabel="GOP/s, geometric mean over the shapes")
    axes.set_xticks(rows, [str(m) for m in rows])
    axes.set_ylim(bottom=0)
    axes.minorticks_off()
    axes.set_title(f"{processor} ({ceilings.isa})")
    figure.legend(loc="outside right center")
    figure.savefig(path)
