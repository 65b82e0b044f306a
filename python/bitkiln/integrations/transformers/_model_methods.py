"""Methods that Transformers refuses or miscounts on a quantized model."""

from __future__ import annotations

import functools
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from bitkiln._nn.embedding import Embedding
from bitkiln._nn.packed import PackedModule


def install(model: Any) -> None:
    # Transformers refuses these for every quantizer, but packed layers take any type of input.
    model.half = functools.partial(nn.Module.half, model)
    model.float = functools.partial(nn.Module.float, model)
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            vars(module)["num_parameters"] = functools.partial(_num_parameters, module)


def _num_parameters(
    model: Any, only_trainable: bool = False, exclude_embeddings: bool = False
) -> int:
    dense: int = type(model).num_parameters(model, only_trainable, exclude_embeddings)
    if only_trainable:
        return dense
    packed = {module for module in model.modules() if isinstance(module, PackedModule)}
    tables = {module._holder for module in packed if isinstance(module, Embedding)}
    counted = packed - tables if exclude_embeddings else packed | tables
    return dense + sum(module._weight_count for module in counted)
