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


def base_of(name: str) -> str:
    """The model that an adapter is for, or else this one."""
    from bitkiln._gguf import open_gguf
    from bitkiln.integrations.transformers import _adapter_files

    return name if open_gguf(name) is not None else _adapter_files.base_of(name, {}) or name


def tokenizer_of(name: str) -> Any:
    """An adapter may come with its own."""
    from bitkiln._tokenizer import read_tokenizer
    from bitkiln.integrations.transformers._model_files import find_file

    base = base_of(name)
    has_own = base == name or find_file(name, "tokenizer_config.json", {})
    return read_tokenizer(name if has_own else base)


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
