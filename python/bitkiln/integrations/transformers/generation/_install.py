"""The changes that bitkiln makes to one model. Transformers' classes are never changed."""

from __future__ import annotations

from torch import nn

from bitkiln.integrations.transformers.generation import _fused_blocks


def install(model: nn.Module) -> None:
    """Call it once the model's layers are packed."""
    for module in model.modules():
        _fused_blocks.adopt(module)


def uninstall(model: nn.Module) -> None:
    """For a model whose layers are dense again."""
    for module in model.modules():
        _fused_blocks.release(module)
