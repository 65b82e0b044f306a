"""Layers that take the same input and share one packed tensor, while each remains a module.

Nothing here outlives a call. The block that owns the input asks the group for all the outputs at
once; a part that is called by itself multiplies by the whole, and returns a copy of its share.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from bitkiln._binding.layer_type import LayerType
from bitkiln._binding.weight import Weight
from bitkiln._errors import Error
from bitkiln._layout import Options
from bitkiln._nn.linear import Linear


class Group:
    """The one wide layer behind several parts, with the outputs of each in turn.

    The first part holds its packed tensor.
    """

    def __init__(self, parts: list[FusedPart], sizes: list[int], options: Options) -> None:
        self.parts, self.sizes, self.options = parts, sizes, options

    @staticmethod
    def leading(layers: Sequence[Any]) -> Group | None:
        """The group whose parts are the first of these layers, in their order."""
        if type(layers[0]) is not FusedPart:
            return None
        group = layers[0]._group
        if len(layers) < len(group.parts):
            return None
        return group if all(a is b for a, b in zip(layers, group.parts, strict=False)) else None

    def first_output(self, index: int) -> int:
        return sum(self.sizes[:index])

    def bias(self, only: FusedPart | None = None) -> torch.Tensor | None:
        """A new tensor with the parts' biases as they are now, or with just one of them."""
        biases = [p._current_bias() if only is None or p is only else None for p in self.parts]
        present = [bias for bias in biases if bias is not None]
        if not present:
            return None
        pairs = zip(biases, self.sizes, strict=True)
        return torch.cat([present[0].new_zeros(n) if bias is None else bias for bias, n in pairs])

    def multiply(self, x: torch.Tensor) -> list[torch.Tensor]:
        """Every part's output, as views of one product."""
        whole = self.parts[0]._multiply(x, self.bias())
        if whole.requires_grad:
            # Its gradient is one concatenation. Unlike split(), it lets a share change in place.
            return list(whole.unsafe_split_with_sizes(self.sizes, -1))
        return [whole.narrow(-1, self.first_output(i), n) for i, n in enumerate(self.sizes)]


class FusedPart(Linear):
    _group: Group
    _index: int

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        whole = self._holder._multiply(input, self._group.bias(only=self))
        share = whole.narrow(-1, self._group.first_output(self._index), self.out_features)
        return share.clone(memory_format=torch.contiguous_format)

    @property
    def nbytes(self) -> int:
        share = self._type.nbytes * self.out_features // self._type.out_features
        return share + (0 if self.bias is None else self.bias.nbytes)

    @property
    def _holder(self) -> FusedPart:
        return self._group.parts[0]

    @property
    def _device(self) -> torch.device:
        return self._holder._offloaded_from or self._holder._packed.device

    def _get_name(self) -> str:
        return "FusedLinear"

    def _whole(self) -> Weight:
        return self._type.unpack(self._holder._packed)

    def _unpack(self) -> Weight:
        first = self._group.first_output(self._index)
        return self._whole().shard(0, first, first + self.out_features)

    def _expanded(self, dtype: torch.dtype) -> torch.Tensor | None:
        whole, first = Linear._expanded(self._holder, dtype), self._group.first_output(self._index)
        return None if whole is None else whole[first : first + self.out_features].clone()

    def _packing(
        self, weights: Iterable[Weight], device_type: str, storage: torch.device
    ) -> tuple[LayerType, torch.Tensor]:
        (whole,) = weights
        layer_type = LayerType.of(whole, device_type, self._group.options)
        return layer_type, layer_type.pack(whole).to(storage)

    def _packing_for(self, device_type: str) -> tuple[LayerType, torch.Tensor]:
        return Linear._packing(self, self._weights(), device_type, torch.device("cpu"))

    def _hold(self, layer_type: LayerType, packed: torch.Tensor) -> None:
        out_features = self._holder.out_features
        Linear._hold(self._holder, layer_type, packed)
        self._holder.out_features = out_features
        for part in self._group.parts:
            part._type = layer_type

    def _repack(self, device: torch.device) -> None:
        self._holder._pack([self._whole()], device)

    def _move(self, device: torch.device) -> None:
        Linear._move(self._holder, device)

    def _load_weights(self, weights: Iterable[Weight]) -> None:
        (weight,) = weights
        parts = self._group.parts
        if self._device.type == "meta":
            raise Error(f"{self._name}: a fused layer loads a state only where it has a weight")
        if torch.equal(weight.saved(), self._unpack().saved()):
            return
        each = [weight if part is self else part._unpack() for part in parts]
        try:
            whole = Weight.concat(each)
        except Error:
            self._dissolve(each)
        else:
            Linear._load_weights(self._holder, [whole])

    def _dissolve(self, weights: list[Weight]) -> None:
        device = self._device
        for part, weight in zip(self._group.parts, weights, strict=True):
            part.__class__ = Linear  # type: ignore[assignment]
            del part._group, part._index
            part._pack([weight], device)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """A pickle holds a plain layer, so that it depends on no other module."""
        return object.__new__, (Linear,), self.__getstate__()


def empty_group(
    shapes: Mapping[str, tuple[int, int]],
    options: Options,
    dtype: torch.dtype,
    offload: torch.device | None = None,
) -> Group:
    """Parts of these names and shapes, which hold nothing yet."""
    sizes = [outputs for outputs, _ in shapes.values()]
    group = Group([FusedPart.__new__(FusedPart) for _ in shapes], sizes, options)
    options = dataclasses.replace(options, gate_and_up=False)  # true of the whole alone
    for index, (part, (name, shape)) in enumerate(zip(group.parts, shapes.items(), strict=True)):
        part._start(options, name, dtype, offload)
        part._group, part._index = group, index
        part.out_features, part.in_features = shape
    return group


def fuse(
    whole: Weight,
    weights: Mapping[str, Weight],
    device: torch.device,
    options: Options,
    dtype: torch.dtype,
    offload: bool,
) -> Iterator[FusedPart]:
    """A layer for each of the named `weights`, whose concatenation is `whole`."""
    shapes = {name: weight.shape for name, weight in weights.items()}
    group = empty_group(shapes, options, dtype, device if offload else None)
    group.parts[0]._pack([whole], device)
    for part, weight in zip(group.parts, weights.values(), strict=True):
        part._set_bias(weight.bias())
    return iter(group.parts)
