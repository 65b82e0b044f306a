"""A model's state dict, sorted into packed weights and dense tensors."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn
from transformers.integrations.accelerate import load_offloaded_parameter

from bitkiln._binding.weight import Weight
from bitkiln._errors import Error, naming
from bitkiln._nn.mixed_experts import MixedExperts

_PACKED_KEY = re.compile(r"(?P<module>.+)\.quantized_weight(_(?P<expert>\d+))?")


def with_elements(model: nn.Module, key: str, tensor: torch.Tensor) -> torch.Tensor:
    """The tensor itself, or the offloaded one for which it stands."""
    if not tensor.is_meta:
        return tensor
    try:
        loaded: torch.Tensor = load_offloaded_parameter(model, key)
    except (ValueError, LookupError, AttributeError, TypeError):
        raise Error(f"{key} is on the meta device, and has no elements to save") from None
    return loaded


@dataclasses.dataclass
class Packed:
    """A layer, or one role of one expert."""

    key: str
    saved: torch.Tensor  # as a state dict has it
    whole_bias: torch.Tensor | None
    holder: str | None = None  # the module of experts that it belongs to
    share: tuple[int, int] = (0, 1)  # which of how many equal parts of `saved` it is

    def weight(self) -> Weight:
        with naming(self.key):
            whole, (part, parts) = Weight.from_saved(self.saved), self.share
            rows = whole.shape[0] // parts
            return whole if parts == 1 else whole.shard(0, part * rows, (part + 1) * rows)

    @property
    def bias(self) -> torch.Tensor | None:
        part, parts = self.share
        return None if self.whole_bias is None else self.whole_bias.cpu().chunk(parts)[part]

    @functools.cached_property
    def fingerprint(self) -> int:
        return self.weight().fingerprint()


@dataclasses.dataclass
class State:
    """Keys and names are those of the model that was loaded, also when only a part is saved."""

    dense: dict[str, torch.Tensor]
    packed: dict[str, Packed]
    modules: dict[str, Any]

    @staticmethod
    def of(model: nn.Module, prefix: str, given: Mapping[str, Any] | None) -> State:
        dense = {}
        for key, value in (model.state_dict() if given is None else given).items():
            if not isinstance(value, torch.Tensor):
                raise Error(f"{key} is a {type(value).__name__}, and only tensors can be saved")
            dense[prefix + key] = with_elements(model, key, value).detach()
        modules = dict(model.named_modules(prefix=prefix[:-1], remove_duplicate=False))
        stacks = {
            f"{name}.{child}{part}": (name, roles, numbers)
            for name, module in modules.items()
            if is_packed_experts(module)
            for child, roles in module.roles.items()
            for part, numbers in _members_of(module.stacks[child])
        }
        packed = {}
        matches = list(filter(None, map(_PACKED_KEY.fullmatch, dense)))
        biases = {name: dense.pop(f"{name}.bias", None) for name in {m["module"] for m in matches}}
        for match in matches:
            key, name = match[0], match["module"]
            saved, bias = dense.pop(key), biases[name]
            if match["expert"] is None:
                packed[name] = Packed(key, saved, bias)
                continue
            if name not in stacks:
                raise Error(f"{name} is a stack of experts for which no checkpoint has a name")
            (holder, roles, numbers), place = stacks[name], int(match["expert"])
            expert = place if numbers is None else numbers[place]
            for part, role in enumerate(roles):
                packed[f"{holder}.{expert}.{role}"] = Packed(
                    key, saved, None if bias is None else bias[place], holder, (part, len(roles))
                )
        return State(dense, packed, modules)

    def covers(self, keys: Iterable[str]) -> bool:
        """Whether it has something for the module of each of these parameters."""
        names = [*self.dense, *(packed.key for packed in self.packed.values())]
        names += [f"{packed.holder}." for packed in self.packed.values()]
        return {key.rpartition(".")[0] for key in keys} <= {n.rpartition(".")[0] for n in names}

    def add_bias(self, key: str, bias: torch.Tensor) -> None:
        """Unless the state has one, or lacks the weight too."""
        name = key.removesuffix(".bias")
        if name in self.packed and self.packed[name].whole_bias is None:
            self.packed[name].whole_bias = bias
        elif f"{name}.weight" in self.dense:
            self.dense.setdefault(key, bias)


def _members_of(stack: nn.Module) -> list[tuple[str, list[int] | None]]:
    """Each part's name within the stack, and the numbers of its experts unless it has all."""
    if not isinstance(stack, MixedExperts):
        return [("", None)]
    return [(f".stacks.{index}", numbers) for index, numbers in enumerate(stack.members)]


def is_packed_experts(module: nn.Module) -> bool:
    return hasattr(module, "dense_parameters")
