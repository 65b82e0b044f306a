import argparse
from ctypes import c_int32, c_int64, c_void_p
from pathlib import Path

from bitkiln._binding.native import function
from bitkiln._checkpoint import Checkpoint
from bitkiln._commands import _files, add_json_flag, print_report

_plan = function(
    "bitkiln_private_plan_quantization", c_void_p, c_int32, c_int64, c_int32, result=c_void_p
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _files.add_model_argument(parser)
    parser.add_argument("output", metavar="OUT", type=Path, help="the directory to create")
    parser.add_argument("--bits", type=int, default=4, help="2 to 8. Default: 4")
    parser.add_argument(
        "--group-size", type=int, default=128, help="default: 128; -1 for whole rows"
    )
    parser.add_argument("--asymmetric", action="store_true", help="give each group a zero point")
    add_json_flag(parser)


def run(arguments: argparse.Namespace) -> None:
    source = _files.locate(arguments.model)
    checkpoint = Checkpoint(source)
    plan = _plan(checkpoint._handle, arguments.bits, arguments.group_size, not arguments.asymmetric)
    report = _files.Conversion(plan, source, checkpoint).write(arguments.output, "Quantizing")
    text = (
        f"Rounded {report['layers']} layers to {arguments.bits} bits: "
        f"{_files.size_text(report['bytes'])} in {report['output']}"
    )
    if dense := report["left_dense"]:
        text += (
            f"\nLeft dense, as their sizes fill no whole words: {len(dense)}, such as {dense[0]}"
        )
    print_report(arguments, report, text + _files.left_out_text(report))
