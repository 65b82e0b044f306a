import argparse
import json
import re
from ctypes import c_char_p, c_void_p
from pathlib import Path
from typing import Any

from bitkiln._binding.native import function
from bitkiln._checkpoint import Checkpoint
from bitkiln._commands import _files, _rounding_flags, add_json_flag, print_report

_plan = function("bitkiln_private_plan_quantization", c_void_p, c_char_p, result=c_void_p)

_EXPERTS_SETTING = re.compile(rb"expert|moe")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _files.add_model_argument(parser)
    parser.add_argument("output", metavar="OUT", type=Path, help="the directory to create")
    _rounding_flags.add_arguments(parser, calibrates=True)
    parser.add_argument("--device", help="for calibration. Default: cuda if there is a GPU")
    add_json_flag(parser)


def _has_known_stacks(checkpoint: Checkpoint, directory: Path) -> bool:
    """Only a model's code tells how the matrices of experts lie in a tensor that stacks them."""
    file = directory / "config.json"
    is_mixture = file.is_file() and _EXPERTS_SETTING.search(file.read_bytes())
    if not is_mixture or any(".experts.0." in name for name in checkpoint._tensor_names()):
        return False
    from bitkiln.integrations.transformers._shapes import stores_stacked_experts

    return stores_stacked_experts(directory, checkpoint)


def _write_loaded(
    source: Path, staged: Path, settings: dict[str, Any], device: str | None
) -> dict[str, Any]:
    # These take seconds to import.
    import torch

    import bitkiln
    from bitkiln._commands._model_flags import quiet_progress

    quiet_progress()
    placement: dict[str, Any] = {}
    if "calibration" in settings:
        device = device or ("cuda" if torch.cuda.is_available() else "cpu")
        # Most CPUs multiply narrower types far more slowly.
        placement = {"device_map": device, "dtype": torch.float32 if device == "cpu" else "auto"}
    model = bitkiln.from_pretrained(source, quantize=settings, fuse=False, **placement)
    model.save_pretrained(staged)
    saved = json.loads((staged / "config.json").read_text())["quantization_config"]
    config = json.loads((source / "config.json").read_bytes()) | {"quantization_config": saved}
    (staged / "generation_config.json").unlink(missing_ok=True)  # the source's own is copied
    _files.write_configs(staged, config, saved)
    return {"layers": len(Checkpoint(staged).modules), "left_dense": model.hf_quantizer.odd_sized}


def run(arguments: argparse.Namespace) -> None:
    settings = _rounding_flags.settings(arguments)
    source = _files.locate(arguments.model)
    checkpoint = Checkpoint(source)
    directory = source if source.is_dir() else source.parent
    if "calibration" in settings or _has_known_stacks(checkpoint, directory):
        report = _files.write_model(
            source,
            arguments.output,
            lambda staged: _write_loaded(directory, staged, settings, arguments.device),
        )
    else:
        plan = _plan(checkpoint._handle, json.dumps(settings))
        report = _files.Conversion(plan, source, checkpoint).write(arguments.output, "Quantizing")
    bits = "" if "overrides" in settings else f" to {settings.get('bits', 4)} bits"
    text = (
        f"Rounded {report['layers']} layers{bits}: "
        f"{_files.size_text(report['bytes'])} in {report['output']}"
    )
    if dense := report["left_dense"]:
        text += (
            f"\nLeft dense, as their sizes fill no whole words: {len(dense)}, such as {dense[0]}"
        )
    print_report(arguments, report, text + _files.left_out_text(report))
