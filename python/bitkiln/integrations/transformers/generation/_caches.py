"""Moves what a cache holds between Transformers' growing tensors and tensors of a fixed size.

In a fixed tensor [batch, heads, capacity, width], slot s lies at place s % capacity.
"""

from __future__ import annotations

from typing import Any

import torch
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer, LinearAttentionLayer

from bitkiln._binding.decoder import DeltaRule, DeltaRuleCache
from bitkiln.integrations.transformers.generation._request import Unserved

# What a layer of a cache keeps: the slots of a window of this size, or else one of these.
EVERY_SLOT, RECURRENT_STATE = 0, -1


def kept_by_layers(cache: Any) -> list[int]:
    kept = []
    for layer in cache.layers:
        if type(layer) is DynamicSlidingWindowLayer and layer.sliding_window > 1:
            kept.append(layer.sliding_window)
        elif type(layer) in (DynamicLayer, LinearAttentionLayer):
            kept.append(EVERY_SLOT if type(layer) is DynamicLayer else RECURRENT_STATE)
        else:
            raise Unserved(f"the cache has a {type(layer).__name__}")
    return kept


def kept_by_default(config: Any) -> list[int]:
    return kept_by_layers(DynamicCache(config=config))


def kept_by_given(cache: Any, needed: list[int]) -> list[int]:
    """What each layer of this cache keeps, which must be what the model needs, or every slot."""
    kept = kept_by_layers(cache) or [EVERY_SLOT] * len(needed)
    if len(kept) != len(needed) or any(
        has != needs and (has != EVERY_SLOT or needs == RECURRENT_STATE)
        for has, needs in zip(kept, needed, strict=True)
    ):
        raise Unserved("the cache's layers are not those of the model")
    return kept


def first_kept(kept: int, seen: int) -> int:
    """The first slot that a query after `seen` slots can attend to."""
    return 0 if kept == EVERY_SLOT else max(seen - kept + 1, 0)


def read_slots(places: torch.Tensor, first: int, stop: int) -> torch.Tensor:
    """A view, unless the slots wrap around."""
    start = first % places.shape[2]
    head = places[:, :, start : start + stop - first]
    wrapped = stop - first - head.shape[2]
    return torch.cat([head, places[:, :, :wrapped]], 2) if wrapped else head


def write_slots(places: torch.Tensor, states: torch.Tensor, stop: int) -> None:
    """Stores the slots that end at `stop`."""
    capacity, count = places.shape[2], states.shape[2]
    start = (stop - count) % capacity
    unwrapped = min(count, capacity - start)
    places[:, :, start : start + unwrapped] = states[:, :, :unwrapped]
    if unwrapped < count:
        places[:, :, : count - unwrapped] = states[:, :, unwrapped:]


def store_keys(cache: Any, index: int, keys: torch.Tensor, values: torch.Tensor, seen: int) -> None:
    """Makes a layer of Transformers' cache what it would be after `seen` slots."""
    while len(cache.layers) <= index:
        cache.layers.append(DynamicLayer())
    layer = cache.layers[index]
    if not layer.is_initialized:
        layer.lazy_initialization(keys, values)
    layer.keys, layer.values = keys, values
    if layer.is_sliding:
        layer.cumulative_length = seen


def load_delta_rule(rule: DeltaRule, layer: Any, ours: DeltaRuleCache) -> None:
    """Transformers keeps each channel once, and one input more than the convolution needs."""
    key_channels = rule.key_heads * rule.key_dim
    inputs = layer.conv_states[0][..., 1:]
    q, k, v = inputs.tensor_split([key_channels, 2 * key_channels], 1)
    copies = rule.value_heads // rule.key_heads
    q, k = (x.unflatten(1, (rule.key_heads, -1)).repeat_interleave(copies, 1) for x in (q, k))
    ours.history.copy_(torch.cat([q, k, v.unflatten(1, (rule.value_heads, -1))], 2).mT)
    ours.state.copy_(layer.recurrent_states[0])


def store_delta_rule(rule: DeltaRule, layer: Any, ours: DeltaRuleCache, seen: int) -> None:
    q, k, v = ours.history.mT.tensor_split([rule.key_dim, 2 * rule.key_dim], 2)
    copies = rule.value_heads // rule.key_heads
    inputs = torch.cat([x.flatten(1, 2) for x in (q[:, ::copies], k[:, ::copies], v)], 1)
    inputs = torch.nn.functional.pad(inputs, (1, 0))
    layer.update_conv_state(inputs, conv_kernel_size=inputs.shape[-1])
    layer.update_recurrent_state(ours.state)
    if hasattr(layer, "cumulative_length_linear"):
        layer.cumulative_length_linear.fill_(seen)
