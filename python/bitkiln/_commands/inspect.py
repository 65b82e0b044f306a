import argparse
import functools
import itertools
import json
import re
from ctypes import c_char_p, c_int32, c_int64, c_void_p
from typing import Any

from bitkiln._binding.native import function
from bitkiln._checkpoint import Checkpoint
from bitkiln._commands import _files, add_json_flag, positive_integer, print_report

_DEVICE_TYPES = {"cpu": 1, "cuda": 2}
_NUMBER = re.compile(r"(?<![^.])([0-9]{1,9})(?![^.])")  # of a block or an expert
_MOST_RANGES = 4

_Line = tuple[str, int, int]  # a label, how many layers it stands for, and their kind

_inspect = function(
    "bitkiln_private_checkpoint_inspect", c_void_p, c_int32, c_int64, result=c_char_p
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _files.add_model_argument(parser)
    parser.add_argument(
        "--device", choices=_DEVICE_TYPES, default="cpu", help="whose kernels to name. Default: cpu"
    )
    parser.add_argument(
        "--rows", type=positive_integer, default=1, metavar="M", help="of the input. Default: 1"
    )
    parser.add_argument("--all", action="store_true", help="give every layer a line of its own")
    add_json_flag(parser)


@functools.cache
def _with_padded_numbers(word: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(9), word)


def _in_numeric_order(name: str) -> str:
    return ".".join(map(_with_padded_numbers, name.split(".")))


def _ranges(numbers: tuple[str, ...]) -> str:
    """Such as "{0-2,7}"."""
    distinct = list(dict.fromkeys(sorted(numbers, key=_with_padded_numbers)))
    if len(distinct) == 1:
        return distinct[0]
    steps = itertools.groupby(enumerate(distinct), lambda pair: int(pair[1]) - pair[0])
    runs = [[number for _, number in run] for _, run in steps]
    shown = [run[0] if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs]
    shown[_MOST_RANGES - 1 : -1] = ["…"] if len(shown) > _MOST_RANGES else []
    return "{" + ",".join(shown) + "}"


def _grouped(names: list[str], kind_of: dict[str, int]) -> list[_Line]:
    """A line for all the layers of one kind whose names differ only in their numbers."""
    groups: dict[tuple[tuple[str, ...], int], list[list[str]]] = {}
    for name in names:
        pieces = _NUMBER.split(name)
        groups.setdefault((tuple(pieces[::2]), kind_of[name]), []).append(pieces[1::2])
    lines = []
    for (words, kind), members in groups.items():
        ranges = [*map(_ranges, zip(*members, strict=True)), ""]
        label = "".join(word + numbers for word, numbers in zip(words, ranges, strict=True))
        lines.append((label, len(members), kind))
    return lines


def _table(lines: list[_Line], kinds: list[dict[str, Any]]) -> list[str]:
    """A model may have tens of thousands of layers, so each kind is laid out only once."""
    rows = [
        (
            kind["format"] + (", widened" if kind["widened"] else ""),
            f"{kind['bits']:.3g}",
            "row" if kind["group_size"] < 0 else str(kind["group_size"]),
            str(kind["in_features"]),
            str(kind["out_features"]),
            _files.size_text(kind["bytes"]),
            " ".join(kind["kernel"].split()),
        )
        for kind in kinds
    ]
    rows.append(("format", "bits", "group", "inputs", "outputs", "size", "kernel"))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    line = "".join(f"  {{:{side}{width}}}" for side, width in zip("<>>>>><", widths, strict=True))
    *cells, heading = (line.format(*row).rstrip() for row in rows)
    # A checkpoint's text must not drive the terminal.
    shown = ["layer", *(name if name.isprintable() else ascii(name) for name, _, _ in lines)]
    width = max(map(len, shown))
    ends = [f"  count{heading}", *(f"  {count:5}{cells[kind]}" for _, count, kind in lines)]
    return [name.ljust(width) + end for name, end in zip(shown, ends, strict=True)]


def _summary(report: dict[str, Any], layers: list[dict[str, Any]]) -> str:
    whole = f"{report['tensors']} tensors, {_files.size_text(report['bytes'])}"
    if not layers:
        return f"No quantized layers. {whole}"
    size = sum(layer["bytes"] for layer in layers)
    weights = sum(layer["in_features"] * layer["out_features"] for layer in layers)
    summary = (
        f"{len(layers)} quantized layers, {_files.size_text(size)}, "
        f"{8 * size / weights:.2f} bits a weight. In all: {whole}"
    )
    if widened := [layer for layer in layers if layer["widened"]]:
        stored, packed = (
            _files.size_text(sum(layer[key] for layer in widened))
            for key in ("bytes", "packed_bytes")
        )
        summary += f"\n{len(widened)} layers are widened without loss, from {stored} to {packed}"
    return summary


def run(arguments: argparse.Namespace) -> None:
    checkpoint = Checkpoint(_files.locate(arguments.model))
    device_type = _DEVICE_TYPES[arguments.device]
    report = json.loads(_inspect(checkpoint._handle, device_type, arguments.rows))
    kinds, kind_of = report.pop("kinds"), report.pop("layers")
    names = sorted(kind_of, key=_in_numeric_order)
    lines = [_summary(report, [kinds[index] for index in kind_of.values()])]
    if arguments.json:
        report["layers"] = [{"name": name, **kinds[kind_of[name]]} for name in names]
    elif names:
        each = [(name, 1, kind_of[name]) for name in names]
        lines = _table(each if arguments.all else _grouped(names, kind_of), kinds) + lines
    print_report(arguments, report, "\n".join(lines))
