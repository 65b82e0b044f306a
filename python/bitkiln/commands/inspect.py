import argparse
import json
import re
from ctypes import c_char_p, c_int32, c_int64, c_void_p
from typing import Any

from bitkiln._checkpoint import Checkpoint
from bitkiln._native import function
from bitkiln.commands import _files, add_json_flag, positive_integer, print_report

_DEVICE_TYPES = {"cpu": 1, "cuda": 2}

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
    add_json_flag(parser)


def _in_numeric_order(layer: dict[str, Any]) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(9), layer["name"])


def _table(layers: list[dict[str, Any]]) -> list[str]:
    rows = [("layer", "format", "bits", "group", "inputs", "outputs", "size", "kernel")]
    rows += [
        (
            # A checkpoint's text must not drive the terminal.
            layer["name"] if layer["name"].isprintable() else ascii(layer["name"]),
            layer["format"],
            f"{layer['bits']:.3g}",
            "row" if layer["group_size"] < 0 else str(layer["group_size"]),
            str(layer["in_features"]),
            str(layer["out_features"]),
            _files.size_text(layer["bytes"]),
            " ".join(layer["kernel"].split()),
        )
        for layer in layers
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    line = "  ".join(f"{{:{side}{width}}}" for side, width in zip("<<>>>>><", widths, strict=True))
    return [line.format(*row).rstrip() for row in rows]


def _summary(report: dict[str, Any]) -> str:
    layers = report["layers"]
    whole = f"{report['tensors']} tensors, {_files.size_text(report['bytes'])}"
    if not layers:
        return f"No quantized layers. {whole}"
    size = sum(layer["bytes"] for layer in layers)
    weights = sum(layer["in_features"] * layer["out_features"] for layer in layers)
    return (
        f"{len(layers)} quantized layers, {_files.size_text(size)}, "
        f"{8 * size / weights:.2f} bits a weight. In all: {whole}"
    )


def run(arguments: argparse.Namespace) -> None:
    checkpoint = Checkpoint(_files.locate(arguments.model))
    device_type = _DEVICE_TYPES[arguments.device]
    report = json.loads(_inspect(checkpoint._handle, device_type, arguments.rows))
    report["layers"].sort(key=_in_numeric_order)
    table = _table(report["layers"]) if report["layers"] and not arguments.json else []
    print_report(arguments, report, "\n".join([*table, _summary(report)]))
