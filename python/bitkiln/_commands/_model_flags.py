"""The flags that say how a model is loaded."""

import argparse
import sys
from typing import Any

from bitkiln._commands import _rounding_flags

DTYPES = ("float16", "bfloat16", "float32")


def add_arguments(parser: argparse.ArgumentParser, calibrates: bool = False) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="a directory, a GGUF file, or a name on the hub"
    )
    group = parser.add_argument_group("layers")
    group.add_argument("--activations", choices=("exact", "int8", "fp8"), default="exact")
    group.add_argument(
        "--batch-invariant", action="store_true", help="make a row's result independent of others"
    )
    group.add_argument(
        "--no-fuse", dest="fuse", action="store_false", help="run q, k, v, gate and up apart"
    )
    group = _rounding_flags.add_arguments(parser, calibrates)
    group.add_argument("--quantize-lm-head", action="store_true", help="round the head too")


def layer_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """For from_pretrained."""
    return {key: getattr(arguments, key) for key in ("activations", "batch_invariant", "fuse")}


def quiet_progress() -> None:
    """Keeps Transformers' progress bars out of a log."""
    import transformers

    if not sys.stderr.isatty():
        transformers.utils.logging.disable_progress_bar()


def rounding(arguments: argparse.Namespace, is_dense: bool) -> dict[str, Any] | None:
    """from_pretrained's `quantize`."""
    settings = _rounding_flags.settings(arguments)
    if arguments.quantize_lm_head:
        settings["lm_head"] = True
    return settings if settings or is_dense else None
