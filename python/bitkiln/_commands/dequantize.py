import argparse
import json
from ctypes import c_char_p, c_void_p
from pathlib import Path
from typing import Any

import bitkiln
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


def _must_stack_experts(directory: Path, checkpoint: Checkpoint) -> bool:
    """Quantized experts are stored one by one, but some classes take dense ones only in a stack."""
    experts = [
        m for m in checkpoint.modules if ".experts.0." in m and not checkpoint._place(m).experts
    ]
    if checkpoint._gguf_file:
        return bool(experts) and checkpoint._gguf_model_config()["model_type"] == "gpt_oss"
    if not experts or not (directory / "config.json").exists():
        return False
    from bitkiln.integrations.transformers._shapes import takes_only_stacked_experts

    return takes_only_stacked_experts(directory, experts)


def _write_loaded(source: Path, staged: Path, dtype: str | None) -> dict[str, Any]:
    _model_flags.quiet_progress()
    model = bitkiln.from_pretrained(source, dtype=dtype or "auto", fuse=False)
    model.dequantize().save_pretrained(staged)
    (staged / "generation_config.json").unlink(missing_ok=True)  # the source's own is copied
    return {"layers": len(Checkpoint(source).modules), "left_dense": []}


def run(arguments: argparse.Namespace) -> None:
    source = _files.locate(arguments.model)
    checkpoint, is_file = Checkpoint(source), arguments.output.suffix == ".safetensors"
    directory = source if source.is_dir() else source.parent
    loaded = Path(checkpoint._gguf_file or directory)
    if not is_file and _must_stack_experts(directory, checkpoint):
        report = _files.write_model(
            source,
            arguments.output,
            lambda staged: _write_loaded(loaded, staged, arguments.dtype),
        )
    else:
        shapes = json.dumps(_true_shapes(source, checkpoint))
        conversion = _files.Conversion(
            _plan(checkpoint._handle, arguments.dtype, shapes), source, checkpoint
        )
        report = conversion.write(arguments.output, "Dequantizing", is_file)
    size = _files.size_text(report["bytes"])
    text = f"Dequantized {report['layers']} layers: {size} in {report['output']}"
    print_report(arguments, report, text + _files.left_out_text(report))
