import argparse
from ctypes import c_char_p, c_void_p
from pathlib import Path

from bitkiln._checkpoint import Checkpoint
from bitkiln._commands import _files, _model_flags, add_json_flag, print_report
from bitkiln._native import function

_plan = function("bitkiln_private_plan_dequantization", c_void_p, c_char_p, result=c_void_p)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _files.add_model_argument(parser)
    parser.add_argument(
        "output", metavar="OUT", type=Path, help="the directory, or .safetensors file, to create"
    )
    parser.add_argument(
        "--dtype", choices=_model_flags.DTYPES, help="default: the model's, or else float16"
    )
    add_json_flag(parser)


def run(arguments: argparse.Namespace) -> None:
    source = _files.locate(arguments.model)
    checkpoint = Checkpoint(source)
    conversion = _files.Conversion(_plan(checkpoint._handle, arguments.dtype), source, checkpoint)
    is_file = arguments.output.suffix == ".safetensors"
    report = conversion.write(arguments.output, "Dequantizing", is_file)
    size = _files.size_text(report["bytes"])
    print_report(
        arguments, report, f"Dequantized {report['layers']} layers: {size} in {report['output']}"
    )
