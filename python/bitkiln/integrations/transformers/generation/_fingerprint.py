"""Notices any change to a model, other than to the numbers inside its tensors."""

from __future__ import annotations

import collections
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig

_PLAIN = frozenset({bool, int, float, str, type(None), torch.dtype, torch.device})
_MAPPINGS = frozenset({dict, collections.OrderedDict})
_CONTAINERS = _MAPPINGS | {list, tuple, set}
_TENSORS = frozenset({torch.Tensor, nn.Parameter})
# Transformers or PEFT sets these for each call, and no step reads them.
_SET_FOR_EACH_CALL = frozenset({"rope_deltas", "generation_config"})


def fingerprint(model: nn.Module) -> list[Any]:
    """Every attribute of every module and config, with a tensor's address in place of the tensor.

    It keeps no part of the model alive.
    """
    notes: list[Any] = []
    add, seen = notes.append, set()

    def note_items(items: Any) -> None:
        for key, value in items:
            kind = type(value)
            if kind in _CONTAINERS and not value:  # most of a module's attributes
                continue
            if key in _SET_FOR_EACH_CALL:
                continue
            add(key)
            if kind in _PLAIN:
                add(value)
            elif kind in _TENSORS:
                add((value.data_ptr(), value.dtype, value.shape, value.stride()))
            elif kind in _CONTAINERS:
                note_items(value.items() if kind in _MAPPINGS else enumerate(value))
                add(kind)
            else:
                add(id(value))
                if isinstance(value, (nn.Module, PreTrainedConfig)) and id(value) not in seen:
                    seen.add(id(value))
                    add((kind, [vars(base).get("forward") for base in kind.__mro__[:2]]))
                    note_items(vars(value).items())

    note_items([("model", model)])
    return notes
