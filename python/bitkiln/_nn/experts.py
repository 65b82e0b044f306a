from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from bitkiln._binding.layer_type import LayerType
from bitkiln._binding.weight import Weight
from bitkiln._errors import Error, naming
from bitkiln._layout import Options
from bitkiln._nn.linear import Linear
from bitkiln._nn.operators import differentiable_experts, is_traced, traced_experts
from bitkiln._nn.packed import PackedModule


class Experts(PackedModule):
    """A stack of layers of one shape and format, of which each token uses a few."""

    __module__ = "bitkiln"

    _count: int

    def __init__(self, layers: Iterable[Linear]) -> None:
        """Copies the layers, one at a time, to the device of the first."""
        members = list(layers)
        if not members or not all(isinstance(layer, Linear) for layer in members):
            raise Error("Experts takes one or more bitkiln.Linear layers")
        first = members[0]
        if any(layer._options != first._options for layer in members):
            raise Error("the layers of Experts must have the same options")
        self._start(first._options, "experts", first._dtype)
        self._count = len(members)
        with torch.inference_mode(False):
            packings = (layer._packing_for(first._device.type) for layer in members)
            self._hold(*self._stack(packings, first._device))
        self._stack_biases([layer.bias for layer in members])

    def forward(
        self, x: torch.Tensor, expert_ids: torch.Tensor, weights: torch.Tensor | None = None
    ) -> torch.Tensor:
        """x [M, K] or [M, top_k, K], and ids [M, top_k], give [M, top_k, N]; an id of -1, zeros.

        With weights [M, top_k], the result is their weighted sum, [M, N].
        """
        y = self._call_packed(self._run, x, expert_ids)
        if weights is None:
            return y
        if weights.shape != expert_ids.shape or weights.device != y.device:
            raise Error(
                f"{self._name}: the weights are {list(weights.shape)} on {weights.device}, "
                f"but the expert ids are {list(expert_ids.shape)} on {y.device}"
            )
        return (y * weights.float().unsqueeze(-1)).sum(1).to(y.dtype)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{self._count} x ({sizes}, {self._type.describe()})"

    @staticmethod
    def _of(
        weights: Iterable[Weight],
        count: int,
        device: torch.device,
        options: Options,
        name: str,
        dtype: torch.dtype,
        offload: bool,
    ) -> Experts:
        biases: list[torch.Tensor | None] = []

        def noting_bias(weight: Weight) -> Weight:
            biases.append(weight.bias())
            return weight

        stack = Experts.__new__(Experts)
        stack._start(options, name, dtype, device if offload else None)
        stack._count = count
        stack._pack(map(noting_bias, weights), device)
        stack._stack_biases(biases)
        return stack

    def _stack_biases(self, biases: list[Any]) -> None:
        present = next((bias for bias in biases if bias is not None), None)
        if present is not None:
            rows = (torch.zeros_like(present) if bias is None else bias.detach() for bias in biases)
            self._set_bias(torch.stack([row.cpu() for row in rows]))

    def _stack(
        self, packings: Iterator[tuple[LayerType, torch.Tensor]], storage: torch.device
    ) -> tuple[LayerType, torch.Tensor]:
        layer_type, first = next(packings)
        stack = torch.zeros(
            self._count, layer_type.expert_stride, dtype=torch.uint8, device=storage
        )
        stack[0, : layer_type.nbytes] = first
        for index, (other, packed) in enumerate(packings, 1):
            layer_type.check_stackable(other, index)
            stack[index, : layer_type.nbytes] = packed
        return layer_type, stack

    def _state_keys(self) -> list[str]:
        return [f"quantized_weight_{index}" for index in range(self._count)]

    def _weights(self) -> Iterator[Weight]:
        layer_type = self._type
        return (layer_type.unpack(row[: layer_type.nbytes]) for row in self._packed)

    def _packing(
        self, weights: Iterable[Weight], device_type: str, storage: torch.device
    ) -> tuple[LayerType, torch.Tensor]:
        def packing(weight: Weight) -> tuple[LayerType, torch.Tensor]:
            layer_type = LayerType.of(weight, device_type, self._options)
            return layer_type, layer_type.pack(weight)

        return self._stack(map(packing, weights), storage)

    def _dense(self, dtype: torch.dtype) -> torch.Tensor:
        """[experts, N, K]."""
        with naming(self._name):
            return torch.stack([weight.dequantize(dtype) for weight in self._weights()])

    def _run(self, x: torch.Tensor, ids: torch.Tensor, settled: bool) -> torch.Tensor:
        multiply = traced_experts if is_traced() else differentiable_experts
        return multiply(x, ids, self._packed, self.bias, self._type.id, settled)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._count = len(state["weights"])
        super().__setstate__(state)
