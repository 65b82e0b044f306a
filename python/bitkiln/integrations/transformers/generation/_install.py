"""The changes that bitkiln makes to one model. Transformers' classes are never changed."""

from __future__ import annotations

import functools
from typing import Any

from transformers import GenerationMixin

from bitkiln.integrations.transformers.generation import _fused_blocks
from bitkiln.integrations.transformers.generation._generate import generate
from bitkiln.integrations.transformers.generation._plan import record_of

_ALIGNMENT = 16


def is_installed(model: Any) -> bool:
    return getattr(vars(model).get("generate"), "func", None) is generate


def install(model: Any) -> None:
    """Call it once the model's layers are packed."""
    for module in model.modules():
        _fused_blocks.adopt(module)
    # On a CPU a dense weight may lie where its file is mapped, which the decoder cannot rely on.
    for parameter in model.parameters():
        if parameter.is_cpu and parameter.data_ptr() % _ALIGNMENT != 0:
            parameter.data = parameter.data.clone()
    has_usual_generate = getattr(type(model), "generate", None) is GenerationMixin.generate
    if has_usual_generate and "generate" not in vars(model):
        model.generate = functools.partial(generate, model)


def uninstall(model: Any) -> None:
    """For a model whose layers are dense again."""
    for module in model.modules():
        _fused_blocks.release(module)
    if is_installed(model):
        del model.generate
        record_of(model).forget_plan()
