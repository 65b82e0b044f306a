"""The flags that say how a model is loaded."""

import argparse
from typing import Any

DTYPES = ("float16", "bfloat16", "float32")


def add_arguments(parser: argparse.ArgumentParser) -> None:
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
    group = parser.add_argument_group("rounding dense weights as they load")
    group.add_argument("--bits", type=int, help="default: 4")
    group.add_argument("--group-size", type=int, help="default: 128; -1 for whole rows")
    group.add_argument("--quantize-lm-head", action="store_true", help="round the head too")


def rounding(arguments: argparse.Namespace, is_dense: bool) -> dict[str, Any] | None:
    """from_pretrained's `quantize`."""
    given = {"bits": arguments.bits, "group_size": arguments.group_size}
    settings = {key: value for key, value in given.items() if value is not None}
    if arguments.quantize_lm_head:
        settings["lm_head"] = True
    return settings if settings or is_dense else None
