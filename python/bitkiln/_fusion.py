"""Layers that take the same input and run as one, while each remains a module of its own."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.compiler import is_compiling

from bitkiln._errors import Error
from bitkiln._layout import Layout, Options
from bitkiln._linear import Linear
from bitkiln._operators import needs_gradient
from bitkiln._weight import Weight


def _circumstances(x: torch.Tensor) -> tuple[int, bool] | None:
    """What, besides the tensor itself, must not have changed for a kept result to be right."""
    if is_compiling():
        return None
    return 0 if x.is_inference() else x._version, torch.is_grad_enabled()


class _Group:
    def __init__(self, parts: list[FusedPart]) -> None:
        self.parts = parts
        # An input, its circumstances, the whole output, and the parts that have yet to take theirs.
        # One tuple, so that threads can only miss each other's results.
        self.kept: tuple[torch.Tensor, Any, torch.Tensor, tuple[int, ...]] | None = None
        self._bias: torch.Tensor | None = None
        self._bias_addresses: list[int] = []

    def bias(self) -> torch.Tensor | None:
        biases: list[Any] = [part._parameters["bias"] for part in self.parts]
        present = [bias for bias in biases if bias is not None]
        if not present:
            return None
        if is_compiling() or needs_gradient(*present):
            return self._joined(biases, present[0])
        if self._bias_addresses != [0 if bias is None else bias.data_ptr() for bias in biases]:
            # Each part's bias becomes a view of the whole, which therefore follows any update.
            with torch.inference_mode(False), torch.no_grad():
                self._bias = self._joined(biases, present[0])
                for part, bias in zip(self.parts, biases, strict=True):
                    if bias is not None:
                        bias.data = self._bias.narrow(0, part._first, part.out_features)
            self._bias_addresses = [0 if bias is None else bias.data_ptr() for bias in biases]
        return self._bias

    def _joined(self, biases: list[Any], example: torch.Tensor) -> torch.Tensor:
        sizes = [part.out_features for part in self.parts]
        pairs = zip(biases, sizes, strict=True)
        return torch.cat([example.new_zeros(n) if bias is None else bias for bias, n in pairs])


class FusedPart(Linear):
    """The first part called with an input multiplies for all, and keeps the others' results.

    The first part of the group holds the packed tensor; the others have none.
    """

    _group: _Group
    _index: int
    _first: int  # of its outputs among the group's

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        group, index = self._group, self._index
        kept, circumstances = group.kept, _circumstances(input)
        if kept is not None and kept[0] is input and kept[1] == circumstances and index in kept[3]:
            whole, waiting = kept[2], kept[3]
        else:
            whole = group.parts[0]._multiply(input, group.bias())
            waiting = tuple(range(len(group.parts)))
        waiting = tuple([other for other in waiting if other != index])
        group.kept = (input, circumstances, whole, waiting) if waiting else None
        return whole.narrow(-1, self._first, self.out_features)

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
        return self._whole().shard(0, self._first, self._first + self.out_features)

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
        self._group.kept = None
        Linear._move(self._holder, device)

    def _load_weights(self, weights: Iterable[Weight]) -> None:
        (weight,) = weights
        parts = self._group.parts
        self._group.kept = None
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
        self._is_as_loaded = False

    def _dissolve(self, weights: list[Weight]) -> None:
        device = self._device
        for part, weight in zip(self._group.parts, weights, strict=True):
            part.__class__ = Linear  # type: ignore[assignment]
            del part._group, part._index, part._first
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
    group = _Group([FusedPart.__new__(FusedPart) for _ in weights])
    firsts = itertools.accumulate((weight.shape[0] for weight in weights.values()), initial=0)
    for index, (part, (name, weight)) in enumerate(zip(group.parts, weights.items(), strict=True)):
        part._start(options, name, dtype, device if offload else None)
        part._group, part._index, part._first = group, index, next(firsts)
        part.out_features, part.in_features = weight.shape
    group.parts[0]._pack([whole], device)
    for part, weight in zip(group.parts, weights.values(), strict=True):
        part._set_bias(weight.bias())
    return iter(group.parts)
