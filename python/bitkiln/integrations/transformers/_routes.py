"""Where Transformers would put each tensor of a checkpoint, if all of them were dense.

It renames, splits, joins, stacks and transposes tensors as it loads them. A quantized module stands
for the dense tensor that it was made from, and goes the same way.
"""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import torch
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from bitkiln._checkpoint import Checkpoint


@dataclasses.dataclass(frozen=True)
class Entry:
    """A dense tensor of the checkpoint, or the one that quantized modules stand for."""

    key: str
    modules: tuple[str, ...] = ()  # one, or one for each expert; none if it stays as it is
    is_stacked: bool = False
    is_transposed: bool = False  # its matrices are [K, N]
    is_rounded: bool = False  # it is dense, and its module is to be rounded

    @property
    def is_quantized(self) -> bool:
        return bool(self.modules) and not self.is_rounded


def list_entries(checkpoint: Checkpoint, rounded: Iterable[str]) -> list[Entry]:
    """In the order in which Transformers takes them. A module's bias is an entry of its own."""
    entries: dict[str, Entry] = {}
    taken: set[str] = set()
    stacks: dict[str, dict[int, str]] = {}
    for module in checkpoint.modules:
        place = checkpoint._place(module)
        stacks.setdefault(place.dense_name, {})[place.expert] = module
        if place.expert == 0:
            entry = Entry(place.dense_name, (), place.experts != 0, place.is_transposed)
            entries[entry.key] = entry
            taken.update(n for n in checkpoint._tensor_names(module) if not n.endswith("bias"))
    for key, stack in stacks.items():
        modules = tuple(stack[expert] for expert in range(len(stack)))
        entries[key] = dataclasses.replace(entries[key], modules=modules)
    for module in rounded:
        entries[f"{module}.weight"] = Entry(f"{module}.weight", (module,), is_rounded=True)
    for key in checkpoint._tensor_names():
        if key not in taken:
            entries.setdefault(key, Entry(key))
    return sorted(entries.values(), key=lambda entry: dot_natural_key(entry.key))


@dataclasses.dataclass
class Route:
    """Entries that make one or more parameters together."""

    key: str  # the first of those
    converter: Any = None  # None for a single entry that is at most renamed
    entries: list[Entry] = dataclasses.field(default_factory=list)
    patterns: list[Any] = dataclasses.field(default_factory=list)  # that each entry matched

    @property
    def operations(self) -> set[str]:
        return {type(step).__name__ for step in getattr(self.converter, "operations", ())}

    def run(self, model: Any, value_of: Callable[[Entry], torch.Tensor]) -> dict[str, torch.Tensor]:
        """The parameters, if the entries had these values."""
        if self.converter is None:
            return {self.key: value_of(self.entries[0])}
        converter = copy.deepcopy(self.converter)
        for entry, pattern in zip(self.entries, self.patterns, strict=True):
            converter.add_tensor(self.key, entry.key, pattern, value_of(entry))
        made = converter.convert(self.key, model=model, config=model.config)
        return {key: value[0] if isinstance(value, list) else value for key, value in made.items()}


class Router:
    """Follows a model's conversions. Some keep a state, so keys must come in their order."""

    def __init__(self, model: Any, conversions: list[Any]) -> None:
        conversions = copy.deepcopy(conversions)
        self._renamings = [c for c in conversions if isinstance(c, WeightRenaming)]
        self._converters = [c for c in conversions if isinstance(c, WeightConverter)]
        self._by_pattern = {p: c for c in self._converters for p in c.source_patterns}
        self._prefix = model.base_model_prefix
        self.state: dict[str, torch.Tensor] = model.state_dict(keep_vars=True)

    def route(self, entry: Entry) -> Route:
        """Its key is not in `state` if the model has no use for the entry."""
        known = self._prefix, self.state
        key, pattern = rename_source_key(entry.key, self._renamings, self._converters, *known)
        if key not in self.state and entry.key in self.state:
            key, pattern = entry.key, None
        return Route(key, self._by_pattern.get(pattern), [entry], [pattern])

    def names_for(self, module: str) -> list[str]:
        """What a stored module may be called in the model, the likeliest first."""
        key = rename_source_key(f"{module}.weight", self._renamings, [])[0]
        renamed, prefix = key.removesuffix(".weight"), f"{self._prefix}."
        return [renamed, module, prefix + renamed, renamed.removeprefix(prefix)]
