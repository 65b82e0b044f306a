"""Runs quantized language models, on NVIDIA GPUs and CPUs."""

import importlib
from typing import TYPE_CHECKING, Any

from bitkiln._errors import Error, FormatError

if TYPE_CHECKING:
    from bitkiln._checkpoint import Checkpoint
    from bitkiln._nn.experts import Experts
    from bitkiln._nn.linear import Linear
    from bitkiln.integrations import enable
    from bitkiln.integrations.transformers import from_pretrained
    from bitkiln.integrations.transformers.generation import explain
    from bitkiln.integrations.transformers.rounding._in_memory import quantize

__version__ = "0.1.0"
__all__ = [
    "Checkpoint",
    "Error",
    "Experts",
    "FormatError",
    "Linear",
    "enable",
    "explain",
    "from_pretrained",
    "quantize",
]

# Each name's module is imported when the name is first used, since most of them import torch.
_MODULE_OF = {
    "Checkpoint": "_checkpoint",
    "Experts": "_nn.experts",
    "Linear": "_nn.linear",
    "enable": "integrations",
    "explain": "integrations.transformers.generation",
    "from_pretrained": "integrations.transformers",
    "quantize": "integrations.transformers.rounding._in_memory",
}
_SUBMODULES = {"extensions", "jit", "ops"}


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = getattr(importlib.import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return sorted({*__all__, *_SUBMODULES, "__version__"})
