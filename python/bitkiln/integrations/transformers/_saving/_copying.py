"""Saves a quantized weight by copying the stored tensors that it came from."""

from __future__ import annotations

import collections

import torch
from transformers.core_model_loading import dot_natural_key

from bitkiln.integrations.transformers._saving._files import LazyTensor, fingerprint_of
from bitkiln.integrations.transformers._saving._names import Shift, split_at_block, template_of
from bitkiln.integrations.transformers._saving._origin import Bundle
from bitkiln.integrations.transformers._saving._plan import Entry, Plan
from bitkiln.integrations.transformers._saving._state import State


class Copier:
    """Finds the stored tensors that a weight came from, wherever in the model it is now."""

    def __init__(self, plan: Plan, state: State) -> None:
        self._plan, self._state = plan, state
        self._bundles: dict[str, Bundle] = {}
        self._by_fingerprint: dict[int, list[str]] = collections.defaultdict(list)
        for bundle in plan.origin.bundles:
            for name, member in bundle.members.items():
                self._bundles[name] = bundle
                self._by_fingerprint[member.fingerprint].append(name)
        kinds = set(map(template_of, self._bundles))
        self.made_dense = [key for key in state.dense if template_of(key) in kinds]
        self._fingerprints = {key: fingerprint_of(state.dense[key]) for key in self.made_dense}
        self._fingerprints |= {name: packed.fingerprint for name, packed in state.packed.items()}
        self._taken: set[str] = set()
        self._failed: set[tuple[int, Shift]] = set()
        self.lost: dict[str, str] = {}  # for a weight that is as it was loaded, a missing tensor

    def find(self, name: str) -> Entry | None:
        equal = self._by_fingerprint.get(self._fingerprints[name], [])
        for old in sorted(equal, key=lambda other: other != name):
            bundle = self._bundles[old]
            entry = (self._plain if bundle.is_plain else self._shifted)(bundle, old, name)
            if entry is None:
                continue
            if lost := next((t for t in bundle.tensors if self._plan.read_source(t) is None), None):
                self.lost |= dict.fromkeys(entry.members, lost)
                return None
            self._taken.update(entry.members)
            return entry
        return None

    def _plain(self, bundle: Bundle, old: str, name: str) -> Entry | None:
        plan, packed, (module,) = self._plan, self._state.packed.get(name), bundle.modules
        stored = plan.names.stored_module(name)
        if packed is None or (stored is None and not plan.is_foreign(name)):
            return None
        saved = plan.names.saved_module(name)
        tensors = {saved + key.removeprefix(module): plan.copy_of(key) for key in bundle.tensors}
        if not _is_same_bias(packed.bias, bundle.members[old].bias):
            tensors.pop(f"{saved}.bias", None)
            tensors |= {} if packed.bias is None else {f"{saved}.bias": LazyTensor.of(packed.bias)}
        rules = {} if saved == module else {saved: plan.rules.rule_for(module)}
        return Entry([name], tensors, rules, [(module, stored or name)])

    def _shifted(self, bundle: Bundle, old: str, name: str) -> Entry | None:
        """Weights that share tensors can move only together, to the same place in another block."""
        plan, shift = self._plan, Shift.between(old, name)
        if shift is None or (id(bundle), shift) in self._failed:
            return None
        self._failed.add((id(bundle), shift))  # its other members need not try again
        members = [shift(member) or "" for member in bundle.members]
        for now, member in zip(members, bundle.members.values(), strict=True):
            if now in self._taken or self._fingerprints.get(now) != member.fingerprint:
                return None
        moved = {stored: shift(stored) or "" for stored in (*bundle.tensors, *bundle.modules)}
        saved = {stored: self._within_part(new, bundle, name) for stored, new in moved.items()}
        biases = self._changed_biases(bundle, shift)
        if biases is None or not all(saved.values()):
            return None
        tensors = {saved[key]: biases.get(key) or plan.copy_of(key) for key in bundle.tensors}
        renamed = [module for module in bundle.modules if saved[module] != module]
        rules = {saved[module]: plan.rules.rule_for(module) for module in renamed}
        return Entry(members, tensors, rules, [(m, moved[m]) for m in bundle.modules])

    def _within_part(self, stored: str, bundle: Bundle, name: str) -> str:
        names = self._plan.names
        if names.prefix and split_at_block(stored) is None and names.stored(name) is not None:
            own = name.removeprefix(names.prefix).removesuffix(".weight")  # an embedding, say
            return own + stored.removeprefix(bundle.modules[0])
        return names.within_part(stored) or ""

    def _changed_biases(self, bundle: Bundle, shift: Shift) -> dict[str, LazyTensor] | None:
        """None if the biases have changed, and were not simply cut from the stored ones."""
        order = sorted(bundle.members, key=dot_natural_key)
        then = [bundle.members[name].bias for name in order]
        now = [getattr(self._state.packed.get(shift(name) or ""), "bias", None) for name in order]
        if all(map(_is_same_bias, now, then)):
            return {}
        keys = [key for key in bundle.tensors if key.endswith("bias")]
        stored = self._plan.read_source(keys[0]) if len(keys) == 1 else None
        old, new = ([bias for bias in biases if bias is not None] for biases in (then, now))
        if stored is None or not len(old) == len(new) == len(order):
            return None
        if not torch.equal(torch.cat(old).float(), stored.flatten().float()):
            return None
        return {keys[0]: LazyTensor.of(torch.cat(new).reshape(stored.shape))}


def _is_same_bias(now: torch.Tensor | None, then: torch.Tensor | None) -> bool:
    if now is None or then is None:
        return now is then
    return now.shape == then.shape and torch.equal(now.float(), then.float())
