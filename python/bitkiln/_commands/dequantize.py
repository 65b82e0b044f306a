import argparse
import json
from ctypes import c_char_p, c_void_p
from pathlib import Path

from bitkiln._binding.native import function
from bitkiln._checkpoint import Checkpoint
from bitkiln._commands import _files, _model_flags, add_json_flag, print_report

_plan = function(
    "bitkiln_private_plan_dequantization", c_void_p, c_char_p, c_char_p, result=c_void_p
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _files.add_model_argument(parser)
    parser.add_argument(
        "output", metavar="OUT", type=Path, help="the directory, or .safetensors file, to create"
    )
    parser.add_argument(
        "--dtype", choices=_model_flags.DTYPES, help="default: the model's, or else float16"
    )
    add_json_flag(parser)


def _true_shapes(source: Path, checkpoint: Checkpoint) -> dict[str, tuple[int, int]]:
    """Of the layers whose format pads them, as far as Transformers knows the model."""
    modules = [m for m in checkpoint.modules if checkpoint._summary(m).format in ("exl2", "exl3")]
    directory = source if source.is_dir() else source.parent
    if not modules or not (directory / "config.json").exists():
        return {}
    # Imported here, so that the other formats do not wait for torch.
    from bitkiln.integrations.transformers._shapes import layer_shapes

    return layer_shapes(directory, modules)


def run(arguments: argparse.Namespace) -> None:
    source = _files.locate(arguments.model)
    checkpoint = Checkpoint(source)
    plan = _plan(checkpoint._handle, arguments.dtype, json.dumps(_true_shapes(source, checkpoint)))
    is_file = arguments.output.suffix == ".safetensors"
    report = _files.Conversion(plan, source, checkpoint).write(
        arguments.output, "Dequantizing", is_file
    )
    size = _files.size_text(report["bytes"])
    text = f"Dequantized {report['layers']} layers: {size} in {report['output']}"
    print_report(arguments, report, text + _files.left_out_text(report))
