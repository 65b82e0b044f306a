"""Holds the JSON files that Transformers reads for itself to the rules of those that we read."""

import builtins
import importlib
from ctypes import c_char_p
from pathlib import Path
from typing import Any

from bitkiln._checkpoint import Checkpoint
from bitkiln._native import function

_READERS = (
    "configuration_utils",
    "generation.configuration_utils",
    "models.auto.tokenization_auto",
    "tokenization_utils_base",
    "utils.hub",
)

_check_config = function("bitkiln_private_check_config", c_char_p)


def check_configs(directory: Path) -> None:
    """Transformers sets no limits, and passes over a broken generation config in silence."""
    for name in ("config.json", "generation_config.json"):
        if (directory / name).is_file():
            _check_config(directory / name)


def check_index(directory: Path) -> None:
    if (directory / "model.safetensors.index.json").is_file():
        Checkpoint(directory)


def _open(file: Any, mode: str = "r", *arguments: Any, **keywords: Any) -> Any:
    if mode == "r" and str(file).endswith(".json") and keywords.get("encoding") == "utf-8":
        keywords["encoding"] = "utf-8-sig"
    return builtins.open(file, mode, *arguments, **keywords)


def accept_byte_order_marks() -> None:
    for name in _READERS:
        vars(importlib.import_module(f"transformers.{name}"))["open"] = _open
