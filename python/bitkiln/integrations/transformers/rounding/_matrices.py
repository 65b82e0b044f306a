"""The matrices of a dense module that a packed one can replace."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from bitkiln.integrations.transformers._known_modules import ExpertsKind


class Matrix(NamedTuple):
    weight: torch.Tensor  # [N, K]
    bias: torch.Tensor | None


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, (nn.Linear, Conv1D))


def expert_roles(kind: ExpertsKind) -> tuple[str, ...]:
    """As checkpoints that store experts one by one name their matrices."""
    return ("gate_proj", "up_proj", "down_proj") if kind.has_gate else ("up_proj", "down_proj")


def place_of_role(module: Any, role: str) -> tuple[str, slice]:
    """The parameter that holds this matrix of each expert, and which of its outputs those are."""
    kind = ExpertsKind.of_settings(module)
    if role in (kind.inner, "down_proj"):
        return role, slice(None)
    half, count = int(role == "up_proj"), kind.shapes(module)[role][0]
    if kind.is_concatenated:
        return kind.inner, slice(half * count, (half + 1) * count)
    return kind.inner, slice(half, None, 2)


def matrix_of(module: Any, name: str) -> Matrix:
    """Views of the module's parameters. An expert's matrix has a name like "….7.up_proj"."""
    if is_linear(module):
        weight = module.weight.data.T if isinstance(module, Conv1D) else module.weight.data
        return Matrix(weight, None if module.bias is None else module.bias.data)
    kind, (index, role) = ExpertsKind.of_settings(module), name.split(".")[-2:]
    parameter, outputs = place_of_role(module, role)
    weight = getattr(module, parameter).data[int(index)]
    bias = getattr(module, f"{parameter}_bias").data[int(index), outputs] if kind.has_bias else None
    return Matrix((weight.T if kind.is_transposed else weight)[outputs], bias)
