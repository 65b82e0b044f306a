"""Plans the stored tensors that the model does not use, but that other engines do."""

from __future__ import annotations

import collections
import warnings
from collections.abc import Iterable

from bitkiln.integrations.transformers._saving._names import split_at_block
from bitkiln.integrations.transformers._saving._plan import Plan


def plan_unused(plan: Plan, keys: Iterable[str]) -> None:
    """`keys` are those of the model's parameters now."""
    origin, names = plan.origin, plan.names
    if origin.is_dequantized and origin.has_unused_layers:
        warnings.warn(
            f"{origin.unused[0]} and {len(origin.unused) - 1} more tensors that the model does not "
            "use are still quantized, and are not saved; `bitkiln dequantize` converts them too",
            stacklevel=4,
        )
        return
    lengths_then, lengths_now = _list_lengths(origin.shapes), _list_lengths(keys)
    successors = _successors(plan)
    used_parents = {
        p for name in origin.outlines.keys() - set(origin.unused) for p in _parents(name)
    }
    saved_parents = {parent for name in plan.tensors for parent in _parents(name)}

    def places_of(name: str) -> list[str]:
        block = split_at_block(name)
        if block is None or (own := names.lists.get(block[0])) is None:
            return [name]
        if block[1] >= lengths_then.get(own, 0):  # a layer for speculation follows the last block
            growth = lengths_now.get(own, 0) - lengths_then.get(own, 0)
            return [f"{block[0]}{block[1] + growth}{block[2]}"]
        # A KV-cache scale goes wherever the layers beside it have gone.
        parent = next(parent for parent in _parents(name) if parent in used_parents)
        places = [new for new, old in successors.items() if old == parent]
        if parent not in successors and names.within_part(parent) in saved_parents:
            places.append(parent)
        return [place + name.removeprefix(parent) for place in places]

    for name in origin.unused:
        if name in origin.transform_tensors and not plan.quantized:
            continue
        for saved in filter(None, map(names.within_part, places_of(name))):
            if saved in plan.tensors:  # the model has since been given a tensor of this name
                continue
            plan.add(saved, plan.copy_of(name))
            if saved != name and len(origin.outlines[name].shape) == 2:
                old, new = name.rpartition(".")[0], saved.rpartition(".")[0]
                plan.rules.assign(new, plan.rules.rule_for(old))


def _parents(name: str) -> list[str]:
    """The nearest first."""
    return [name[:end] for end in range(len(name) - 1, 0, -1) if name[end] == "."]


def _list_lengths(keys: Iterable[str]) -> dict[str, int]:
    lengths: dict[str, int] = {}
    for start, index, _ in filter(None, map(split_at_block, keys)):
        lengths[start] = max(lengths.get(start, 0), index + 1)
    return lengths


def _successors(plan: Plan) -> dict[str, str]:
    """For each saved parent of copied modules, the stored parent that most of them came from."""
    votes: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for old, new in plan.moves if plan.origin.unused else ():
        for old_parent, new_parent in zip(_parents(old), _parents(new), strict=False):
            votes[new_parent][old_parent] += 1
    return {new: counts.most_common(1)[0][0] for new, counts in votes.items()}
