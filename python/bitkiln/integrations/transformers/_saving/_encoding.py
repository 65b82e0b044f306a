"""Saves a quantized weight by writing new tensors in the checkpoint's format."""

from __future__ import annotations

import collections
import dataclasses

import torch

from bitkiln._binding.weight import Weight
from bitkiln._errors import Error
from bitkiln.integrations.transformers._reshaping import select_outputs
from bitkiln.integrations.transformers._saving._files import LazyTensor
from bitkiln.integrations.transformers._saving._names import Shift, split_at_block
from bitkiln.integrations.transformers._saving._origin import Piece
from bitkiln.integrations.transformers._saving._plan import Entry, Plan
from bitkiln.integrations.transformers._saving._state import State


class Encoder:
    def __init__(self, plan: Plan, state: State) -> None:
        self._plan, self._state = plan, state
        self._by_layer: dict[str, list[Piece]] = collections.defaultdict(list)
        self._by_module: dict[str, list[Piece]] = collections.defaultdict(list)
        for piece in plan.origin.pieces:
            self._by_layer[piece.layer].append(piece)
            self._by_module[piece.module].append(piece)
        self._examples = {_within_block(layer): layer for layer in self._by_layer}

    def pieces_with(self, name: str) -> list[Piece]:
        """Those of all the layers that share stored modules with this one; none for most layers."""
        example = name if name in self._by_layer else self._examples.get(_within_block(name))
        if example is None or (shift := Shift.between(example, name)) is None:
            return []
        found = list(self._by_layer[example])
        for piece in found:
            related = (*self._by_layer[piece.layer], *self._by_module[piece.module])
            found += [other for other in related if other not in found]
        return [
            dataclasses.replace(p, module=shift(p.module) or "", layer=shift(p.layer) or "")
            for p in found
        ]

    def encode(self, name: str) -> Entry | None:
        """None if the format has no writer, or cannot describe the weight."""
        plan, packed = self._plan, self._state.packed[name]
        if pieces := self.pieces_with(name):
            return self._encode_pieces(pieces)
        stored = plan.names.stored_module(name)
        if stored is None and not plan.is_foreign(name):
            return None
        entry = Entry([name], {}, {})
        saved = plan.names.saved_module(name)
        return (
            entry if self._add(entry, stored or name, saved, packed.weight(), packed.bias) else None
        )

    def _encode_pieces(self, pieces: list[Piece]) -> Entry | None:
        entry = Entry(list(dict.fromkeys(piece.layer for piece in pieces)), {}, {})
        if not all(layer in self._state.packed for layer in entry.members):
            return None
        for module in dict.fromkeys(piece.module for piece in pieces):
            saved = self._plan.names.within_part(module)
            whole = self._reassembled([piece for piece in pieces if piece.module == module])
            if (
                not saved
                or whole is None
                or not self._add(entry, module, saved, whole, whole.bias())
            ):
                return None
        return entry

    def _reassembled(self, pieces: list[Piece]) -> Weight | None:
        rows = [row for piece in pieces for row in piece.rows]
        if sorted(rows) != list(range(len(rows))):
            return None
        parts = []
        try:
            for piece in pieces:
                packed = self._state.packed[piece.layer]
                layer = packed.weight().with_bias(packed.bias)
                parts.append(layer.shard(0, piece.start, piece.start + len(piece.rows)))
            order = sorted(range(len(rows)), key=rows.__getitem__)
            return select_outputs(Weight.concat(parts), order)
        except Error:  # the layers now differ in format
            return None

    def _add(
        self, entry: Entry, stored: str, saved: str, weight: Weight, bias: torch.Tensor | None
    ) -> bool:
        rules = self._plan.rules
        for rule in rules.candidates(saved, weight.integer_scheme()):
            if leaves := weight.as_tensors(rules.config_of(rule), saved):
                entry.tensors |= {f"{saved}.{k}": LazyTensor.of(v) for k, v in leaves.items()}
                if bias is not None:
                    entry.tensors[f"{saved}.bias"] = self._plan.as_stored(f"{stored}.bias", bias)
                entry.rules[saved] = rule
                return True
        return False


def _within_block(name: str) -> tuple[str, str]:
    block = split_at_block(name)
    return (name, "") if block is None else (block[0], block[2])
