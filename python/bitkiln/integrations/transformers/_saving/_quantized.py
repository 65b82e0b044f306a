"""Plans a model's quantized weights: each is copied, or else written anew, or else made dense."""

from __future__ import annotations

import dataclasses
import warnings
from typing import Any

import torch

from bitkiln._errors import Error
from bitkiln.integrations.transformers._saving._copying import Copier
from bitkiln.integrations.transformers._saving._encoding import Encoder
from bitkiln.integrations.transformers._saving._files import LazyTensor, Outline
from bitkiln.integrations.transformers._saving._plan import Entry, Plan
from bitkiln.integrations.transformers._saving._state import Packed, State


def plan_quantized(plan: Plan, state: State) -> None:
    """Afterwards `state.dense` has just the tensors that remain to be planned."""
    copier, encoder = Copier(plan, state), Encoder(plan, state)
    entries: dict[str, Entry] = {}
    for name in (*state.packed, *copier.made_dense):
        if name not in entries and (entry := copier.find(name)) is not None:
            entries |= dict.fromkeys(entry.members, entry)
    for name in state.packed:
        if name not in entries and (entry := encoder.encode(name)) is not None:
            entries |= dict.fromkeys(entry.members, entry)
        if name not in entries and name in copier.lost:
            raise plan.loss_of(copier.lost[name])

    # A module's experts are all quantized or all dense, and so are weights that share tensors.
    unwritten = [name for name in state.packed if name not in entries]
    holders: set[str] = set()
    while more := {state.packed[n].holder or "" for n in state.packed.keys() - entries} - {
        "",
        *holders,
    }:
        holders |= more
        for name in (name for name, packed in state.packed.items() if packed.holder in more):
            for member in entries[name].members if name in entries else ():
                del entries[member]

    for name, entry in entries.items():
        state.dense.pop(name, None)
        if name == entry.members[0]:
            plan.add_entry(entry)
    for name, packed in state.packed.items():
        if name not in entries and packed.holder is None:
            _make_layer_dense(plan, state, name)
    for holder in holders:
        _make_experts_dense(state, holder)
    if unwritten:
        warnings.warn(
            f"{len(unwritten)} of the model's layers, such as {unwritten[0]}, cannot be written in "
            "the checkpoint's format, so their exact weights are saved in float32",
            stacklevel=4,
        )


def _make_layer_dense(plan: Plan, state: State, name: str) -> None:
    packed, is_transposed = state.packed[name], plan.is_transposed(f"{name}.weight")
    if packed.bias is not None:
        state.dense[f"{name}.bias"] = packed.bias
    if plan.names.stored_module(name) is None:  # Transformers may have to join it with others
        state.dense[f"{name}.weight"] = packed.weight().dequantize(torch.float32)
        return

    def get() -> torch.Tensor:
        dense = packed.weight().dequantize(torch.float32)
        return dense.t() if is_transposed else dense

    saved, shape = plan.names.saved_module(name), packed.weight().shape
    outline = Outline(torch.float32, shape[::-1] if is_transposed else shape)
    plan.add(f"{saved}.weight", LazyTensor(outline, get))
    plan.add_dense_layer(saved)


def _make_experts_dense(state: State, holder: str) -> None:
    module = state.modules[holder]
    weights, biases = {}, {}
    for child, roles in module.roles.items():
        experts: list[Packed] = []
        for index in range(module.num_experts):
            if (name := f"{holder}.{index}.{roles[0]}") not in state.packed:
                raise Error(f"the state has some experts of {holder}, but not {name}")
            experts.append(dataclasses.replace(state.packed[name], share=(0, 1)))
        weights[child] = torch.stack([e.weight().dequantize(torch.float32) for e in experts])
        rows: list[Any] = [expert.bias for expert in experts]
        biases[child] = None if rows[0] is None else torch.stack(rows)
    for leaf, value in module.dense_parameters(weights, biases).items():
        state.dense[f"{holder}.{leaf}"] = value
