"""Whether calling a module might do more than the code that we know."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import nn
from torch.nn.modules import module as every_module

# Where the package `kernels` is installed, it wraps some of Transformers' functions.
_KNOWN_PACKAGES = ("torch", "transformers", "kernels", "peft", "bitkiln")
# Once asked for hidden states, Transformers leaves hooks that do nothing until it is asked again.
_IDLE_HOOKS = "transformers.utils.output_capturing"


def module_of(function: Any) -> str:
    """Where a function's code really is, whatever functools.wraps has made it claim."""
    return str(getattr(function, "__globals__", {}).get("__name__"))


def is_known_code(function: Any) -> bool:
    return module_of(function).partition(".")[0] in _KNOWN_PACKAGES


def is_known_class(kind: Any) -> bool:
    return kind.__module__.partition(".")[0] in _KNOWN_PACKAGES and is_known_code(kind.forward)


def is_intercepted(module: nn.Module) -> bool:
    """Whether the module has a hook, or a forward of its own as accelerate's hooks give it."""
    hooks = module._forward_hooks
    return bool(
        module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
        or (hooks and any(module_of(hook) != _IDLE_HOOKS for hook in hooks.values()))
    )


def is_any_intercepted(modules: Iterable[Any]) -> bool:
    """The same for these and all within them. Every call asks, and modules() is far slower."""
    pending = list(modules)
    for module in pending:
        if module is not None:
            if is_intercepted(module):
                return True
            pending += module._modules.values()
    return False


def has_global_hooks() -> bool:
    return bool(
        every_module._global_forward_hooks
        or every_module._global_forward_pre_hooks
        or every_module._global_backward_hooks
        or every_module._global_backward_pre_hooks
    )
