"""Layers that take the same input and share one packed tensor, while each remains a module.

Nothing here outlives a call. The block that owns the input asks the group for all the outputs at
once; a part that is called by itself multiplies by the whole, and returns a copy of its share.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from bitkiln._errors import Error
from bitkiln._layout import Layout, Options
from bitkiln._linear import Linear
from bitkiln._weight import Weight


@dataclasses.dataclass(frozen=True)
class Arrangement:
    """Where each part's outputs lie among those of the whole: one part after another."""

    sizes: tuple[int, ...]

    def split(self, whole: torch.Tensor) -> list[torch.Tensor]:
        """[..., N] -> each part's outputs, which may be views."""
        return [whole.narrow(-1, sum(self.sizes[:i]), n) for i, n in enumerate(self.sizes)]

    def join(self, parts: Sequence[torch.Tensor | None]) -> torch.Tensor | None:
        """The inverse of split(), with zeros for a part that is None; None if all are."""
        present = [part for part in parts if part is not None]
        if not present:
            return None
        pairs = zip(parts, self.sizes, strict=True)
        return torch.cat([present[0].new_zeros(n) if part is None else part for part, n in pairs])

    def weight_of(self, whole: Weight, index: int) -> Weight:
        first = sum(self.sizes[:index])
        return whole.shard(0, first, first + self.sizes[index])

    def join_weights(self, parts: Sequence[Weight]) -> Weight:
        return Weight.concat(parts)


class Group:
    """The one wide layer behind several parts. The first part holds its packed tensor."""

    def __init__(self, parts: list[FusedPart], arrangement: Arrangement) -> None:
        self.parts, self.arrangement = parts, arrangement

    @staticmethod
    def of(layers: Sequence[Any]) -> Group | None:
        """The group whose parts are exactly these layers, in this order."""
        if type(layers[0]) is not FusedPart:
            return None
        group = layers[0]._group
        if len(layers) != len(group.parts):
            return None
        return group if all(a is b for a, b in zip(layers, group.parts, strict=True)) else None

    @property
    def layout(self) -> Layout:
        return self.parts[0]._layout

    @property
    def packed(self) -> torch.Tensor:
        return self.parts[0]._packed

    def bias(self) -> torch.Tensor | None:
        """A new tensor with the parts' biases as they are now."""
        return self.arrangement.join([part._parameters["bias"] for part in self.parts])

    def multiply(self, x: torch.Tensor) -> list[torch.Tensor]:
        """Every part's output, from one multiplication. They may be views of one tensor."""
        return self.arrangement.split(self.parts[0]._multiply(x, self.bias()))


class FusedPart(Linear):
    _group: Group
    _index: int

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        group = self._group
        bias = group.arrangement.join([self.bias if p is self else None for p in group.parts])
        share = group.arrangement.split(self._holder._multiply(input, bias))[self._index]
        return share.clone(memory_format=torch.contiguous_format)

    @property
    def nbytes(self) -> int:
        share = self._layout.nbytes * self.out_features // self._layout.out_features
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
        return self._layout.unpack(self._holder._packed)

    def _unpack(self) -> Weight:
        return self._group.arrangement.weight_of(self._whole(), self._index)

    def _packing_for(self, device_type: str) -> tuple[Layout, torch.Tensor]:
        return self._packing(self._weights(), device_type, torch.device("cpu"))

    def _hold(self, layout: Layout, packed: torch.Tensor) -> None:
        out_features = self._holder.out_features
        Linear._hold(self._holder, layout, packed)
        self._holder.out_features = out_features
        for part in self._group.parts:
            part._layout = layout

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
            whole = self._group.arrangement.join_weights(each)
        except Error:
            self._dissolve(each)
        else:
            Linear._load_weights(self._holder, [whole])
        self._is_as_loaded = False

    def _dissolve(self, weights: list[Weight]) -> None:
        device = self._device
        for part, weight in zip(self._group.parts, weights, strict=True):
            part.__class__ = Linear  # type: ignore[assignment]
            del part._group, part._index
            part._pack([weight], device)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """A pickle holds a plain layer, so that it depends on no other module."""
        return object.__new__, (Linear,), self.__getstate__()


def fuse(
    whole: Weight,
    weights: Mapping[str, Weight],
    device: torch.device,
    options: Options,
    dtype: torch.dtype,
    offload: bool,
) -> Iterator[FusedPart]:
    """A layer for each of the named `weights`, whose concatenation is `whole`."""
    arrangement = Arrangement(tuple(weight.shape[0] for weight in weights.values()))
    group = Group([FusedPart.__new__(FusedPart) for _ in weights], arrangement)
    for index, (part, (name, weight)) in enumerate(zip(group.parts, weights.items(), strict=True)):
        part._start(options, name, dtype, device if offload else None)
        part._group, part._index = group, index
        part.out_features, part.in_features = weight.shape
    group.parts[0]._pack([whole], device)
    for part, weight in zip(group.parts, weights.values(), strict=True):
        part._set_bias(weight.bias())
    return iter(group.parts)
