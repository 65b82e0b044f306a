"""Whether calling a module does more than its class's forward."""

from __future__ import annotations

from torch import nn
from torch.nn.modules import module as every_module


def is_intercepted(module: nn.Module) -> bool:
    """Whether the module has a hook, or a forward of its own as accelerate's hooks give it."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
    )


def has_global_hooks() -> bool:
    return bool(
        every_module._global_forward_hooks
        or every_module._global_forward_pre_hooks
        or every_module._global_backward_hooks
        or every_module._global_backward_pre_hooks
    )
