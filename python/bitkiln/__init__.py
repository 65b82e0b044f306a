"""Runs the linear layers of quantized language models, on NVIDIA GPUs and CPUs."""

import importlib
from typing import Any

from bitkiln._errors import Error, FormatError

__version__ = "0.1.0"
__all__ = [
    "Error",
    "FormatError",
]

# Each name's module is imported when the name is first used, since most of them import torch.
_MODULE_OF: dict[str, str] = {}
_SUBMODULES: set[str] = set()


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = getattr(importlib.import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
