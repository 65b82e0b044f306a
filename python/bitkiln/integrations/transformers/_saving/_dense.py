"""Plans a model's dense tensors."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange, WeightConverter, revert_weight_conversion
from transformers.pytorch_utils import Conv1D

from bitkiln.integrations.transformers._saving._plan import Plan
from bitkiln.integrations.transformers._saving._state import State
from bitkiln.integrations.transformers._saving._structure import Structure


def plan_dense(plan: Plan, state: State, structure: Structure, untied: list[str]) -> None:
    model, origin, names = structure.model, plan.origin, plan.names
    tensors = dict(state.dense)
    ignored = [names.prefix + key for key in model._keys_to_ignore_on_save or ()]
    for key in (*ignored, *_repeated_keys(plan, model, untied)):
        if key not in origin.names:
            tensors.pop(key, None)

    unnamed = {}
    for key, tensor in tensors.items():
        module = state.modules.get(key.removesuffix(".weight"))
        if isinstance(module, nn.Linear) and plan.is_transposed(key):
            tensor = tensor.t()
        if (stored := names.stored(key)) is None:
            unnamed[key.removeprefix(names.prefix)] = tensor
            continue
        plan.add(names.saved(key), plan.as_stored(stored, tensor))
        if isinstance(module, (nn.Linear, Conv1D)):
            plan.add_dense_layer(names.saved(key).removesuffix(".weight"))

    base = f"{model.base_model_prefix}."
    for name, tensor in _reverted(structure, unnamed).items():
        spellings = () if names.prefix else (name, name.removeprefix(base), base + name)
        name = next((spelling for spelling in spellings if spelling in origin.outlines), name)
        plan.add(name, plan.as_stored(name, tensor))
        if tensor.ndim == 3 or (tensor.ndim == 2 and name.endswith(".weight")):
            plan.add_dense_layer(name.removesuffix(".weight"))


def _reverted(structure: Structure, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Undoes Transformers' splitting, joining and stacking, and names what is new as it would."""
    if not tensors:
        return {}
    model = structure.model
    usual = get_model_conversion_mapping(model, add_legacy=False)
    conversions = getattr(model, "_weight_conversions", None)
    if conversions is None:
        conversions = [c for c in usual if not isinstance(c, PrefixChange)]
    # Transformers lists only those that it applied, and it applied none to quantized weights.
    applied = [conversion.source_patterns for conversion in conversions]
    converters = (c for c in usual if isinstance(c, WeightConverter))
    conversions = [*conversions, *(c for c in converters if c.source_patterns not in applied)]
    # Converters look at the dense model's parameters.
    is_converted = any(isinstance(conversion, WeightConverter) for conversion in conversions)
    stand_in = copy.copy(structure.built if is_converted else model)
    stand_in._weight_conversions = conversions
    return dict(revert_weight_conversion(stand_in, tensors))


def _ties(model: Any, prefix: str) -> list[tuple[str, str]]:
    ties = getattr(model, "all_tied_weights_keys", None) or {}
    return [(prefix + target, prefix + source) for target, source in ties.items()]


def untied_keys(state: State, model: Any, prefix: str) -> list[str]:
    """The weights that the config ties to others, but that no longer equal those."""

    def is_untied(pair: tuple[str, str]) -> bool:
        if any(key.removesuffix(".weight") in state.packed for key in pair):
            return True
        first, second = (state.dense.get(key) for key in pair)
        return (
            first is not None and second is not None and not torch.equal(first.cpu(), second.cpu())
        )

    return [pair[0] for pair in _ties(model, prefix) if is_untied(pair)]


def _repeated_keys(plan: Plan, model: Any, untied: list[str]) -> list[str]:
    """Of each tied pair, the key that need not be saved. A checkpoint may have had either."""
    known = plan.origin.names
    return [
        source if target in known and source not in known else target
        for target, source in _ties(model, plan.names.prefix)
        if target not in untied
    ]
