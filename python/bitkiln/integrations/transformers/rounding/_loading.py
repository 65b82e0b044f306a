"""Calibrates a model that has loaded all but the layers that are to be rounded."""

from __future__ import annotations

import collections
import functools
from collections.abc import Mapping
from typing import Any

import torch

from bitkiln._checkpoint import Checkpoint
from bitkiln.integrations.transformers._modules import Pending
from bitkiln.integrations.transformers._request import Rounding
from bitkiln.integrations.transformers._sources import Source
from bitkiln.integrations.transformers.rounding._calibration import Target, calibrate
from bitkiln.integrations.transformers.rounding._matrices import Matrix
from bitkiln.integrations.transformers.rounding._samples import forwards_for


def calibrate_pending(
    model: Any,
    sources: Mapping[str, list[Source]],
    checkpoint: Checkpoint,
    rounding: Rounding,
    dtype: torch.dtype,
) -> None:
    """Leaves the solved weights with the schemes of `sources`, which are listed by module."""
    forwards = forwards_for(model, rounding.calibration or (), rounding.tokenizer)
    parts: dict[str, list[Source]] = collections.defaultdict(list)
    for source in (source for each in sources.values() for source in each):
        parts[source.name].append(source)
    read = functools.partial(_read, parts, checkpoint)
    pending: dict[str, Pending] = {name: model.get_submodule(name) for name in sources}
    targets = [
        Target(name, {s.name: s.rounding for s in each if s.rounding}, read, device, dtype)
        for name, each in sources.items()
        for device in [pending[name].probe.device]
    ]
    hooks = []
    try:
        for target in targets:
            original = vars(pending[target.name])["original"]
            model.set_submodule(target.name, original)
            if hasattr(pending[target.name], "_hf_hook"):  # a device map may bring inputs from afar
                bring = functools.partial(_bring_inputs, target.device)
                hooks.append(original.register_forward_pre_hook(bring))
        solved = calibrate(model, targets, forwards)
    finally:
        for hook in hooks:
            hook.remove()
        for name, module in pending.items():
            model.set_submodule(name, module)
    for name, weight in solved.items():
        # A layer that joins stored matrices of different schemes cannot have one solution.
        if len({source.rounding for source in parts[name]}) > 1:
            continue
        start = 0
        for source in parts[name]:
            stop = start + source.taken_shape[0]
            share = weight if len(parts[name]) == 1 else weight.shard(0, start, stop)
            source.keep_solution(share.with_bias(source.dense_bias(checkpoint)))
            start = stop


def _read(parts: Mapping[str, list[Source]], checkpoint: Checkpoint, name: str) -> Matrix:
    weights = [source.taken(source.dense_weight(checkpoint)) for source in parts[name]]
    biases = [source.dense_bias(checkpoint) for source in parts[name]]
    present = [bias for bias in biases if bias is not None]
    weight = weights[0] if len(weights) == 1 else torch.cat(weights)
    return Matrix(weight, torch.cat(present) if present else None)


def _bring_inputs(device: torch.device, _module: Any, arguments: Any) -> tuple[Any, ...]:
    return tuple(each.to(device) if torch.is_tensor(each) else each for each in arguments)
