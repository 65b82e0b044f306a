"""Refuses a checkpoint that the model does not use in full, or that does not fill the model."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from bitkiln._checkpoint import Checkpoint
from bitkiln._errors import FormatError
from bitkiln.integrations.transformers._routes import Entry, Route

# A model works out the first two itself. The last stands in for masked speech, in training alone.
_NOT_NEEDED = ("inv_freq", "masked_bias", "masked_spec_embed")


def _and_more(names: Collection[str]) -> str:
    return min(names) + (f" and {len(names) - 1} more" if len(names) > 1 else "")


def is_saved_class(model: Any) -> bool:
    """Otherwise the checkpoint was made for another task, and has or lacks that task's head."""
    saved = [name.replace("_", "").lower() for name in model.config.architectures or ()]
    return type(model).__name__.replace("_", "").lower() in saved


def check_duplicate(checkpoint: Checkpoint, route: Route, other: Entry) -> None:
    first = route.entries[0]
    if first.is_quantized or other.is_quantized or not _are_equal(checkpoint, first.key, other.key):
        raise FormatError(
            f"{checkpoint._path} has two weights for {route.key}: {first.key} and {other.key}"
        )


def _are_equal(checkpoint: Checkpoint, *names: str) -> bool:
    return torch.equal(*(checkpoint._tensor(name).double() for name in names))


def check_ordinary(
    checkpoint: Checkpoint,
    routes: Iterable[Route],
    state: Mapping[str, torch.Tensor],
    replaced: Collection[str],
) -> None:
    """Checks the tensors that Transformers is to load, which casts whatever it finds."""
    for route in routes:
        parameter = state[route.key]
        for entry in route.entries:
            if route.key.rpartition(".")[0] in replaced:
                raise FormatError(
                    f"{checkpoint._path}: {entry.key} is stored apart from the quantized weight "
                    f"that {route.key} belongs to"
                )
            stored = checkpoint._outline(entry.key)
            is_float = stored.is_floating_point()
            are_codes = stored.element_size() == 1 if is_float else stored.ndim > 1
            if are_codes and isinstance(parameter, nn.Parameter) and parameter.is_floating_point():
                raise FormatError(
                    f"{checkpoint._path}: {entry.key} is {stored.dtype} {list(stored.shape)}, "
                    "which are codes without scales, or in a layout that is not supported"
                )


def check_unused(model: Any, checkpoint: Checkpoint, strays: list[Route]) -> list[str]:
    """Returns the stored tensors of routes that lead nowhere, if none of them can matter."""
    declared = [re.compile(pattern) for pattern in model._keys_to_ignore_on_load_unexpected or ()]
    prefix = f"{model.base_model_prefix}."
    parts = {name for holder in (model, model.base_model) for name in holder._modules}
    is_other_task = not is_saved_class(model)

    def is_harmless(entry: Entry, key: str) -> bool:
        if checkpoint._may_stay_unused(entry.key):
            return True
        if any(pattern.search(name) for pattern in declared for name in (entry.key, key)):
            return True
        if is_other_task and key.removeprefix(prefix).partition(".")[0] not in parts:
            return True
        # AutoGPTQ stores zeros for a layer without a bias.
        return entry.key.endswith(".bias") and not checkpoint._tensor(entry.key).any()

    unused: list[str] = []
    faulty: list[str] = []
    for route in strays:
        (entry,) = route.entries
        names = checkpoint._tensor_names(entry.modules[0]) if entry.is_quantized else [entry.key]
        (unused if is_harmless(entry, route.key) else faulty).extend(names)
    if faulty:
        raise FormatError(
            f"{checkpoint._path}: {type(model).__name__} has no use for {_and_more(set(faulty))}. "
            "Leaving a tensor out may change the result; if it cannot, remove it from the files"
        )
    return sorted(set(unused))


def _is_spare_pooler(model: Any, key: str) -> bool:
    """Encoders often lack one. Only a head reads it: a decoder attends to the hidden states."""
    if key.startswith("encoder.pooler."):
        return type(model).__name__.endswith("EncoderDecoderModel")
    return key.startswith("pooler.") and model is model.base_model


def check_missing(model: Any, checkpoint: Checkpoint, missing: Iterable[str]) -> None:
    """A new head for another task is Transformers' to initialise, and to report."""
    head = model.get_output_embeddings()
    holders = [model] if is_saved_class(model) else [model.base_model, head]
    essential = {
        id(tensor)
        for holder in holders
        if isinstance(holder, nn.Module)
        for tensor in (*holder.parameters(), *holder.buffers())
        if tensor.is_floating_point()
    }
    absent = [
        key
        for key in missing
        if id(model.get_parameter_or_buffer(key)) in essential
        and not key.endswith(_NOT_NEEDED)
        and not _is_spare_pooler(model, key)
    ]
    if absent:
        raise FormatError(
            f"{checkpoint._path} has no weight, dense or in a format that bitkiln reads, "
            f"for {_and_more(absent)}"
        )
