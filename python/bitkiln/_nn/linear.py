from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch._C import _are_functorch_transforms_active, _is_any_autocast_enabled, _is_tracing
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.nn.modules import module as every_module

from bitkiln._binding.layer_type import LayerType
from bitkiln._binding.views import DeviceLike, usable_device
from bitkiln._binding.weight import Weight
from bitkiln._errors import Error, naming
from bitkiln._layout import Options
from bitkiln._nn.gradients import expand
from bitkiln._nn.operators import (
    differentiable_linear,
    is_traced,
    linear_untraced,
    recorded_linear,
    traced_linear,
)
from bitkiln._nn.packed import WAS_READ, PackedModule
from bitkiln._nn.placeholder import WeightPlaceholder


class Linear(PackedModule, nn.Linear):  # type: ignore[misc]
    """A quantized linear layer, packed for its device: [..., K] -> [..., N] in the input's dtype.

    Make one with from_tensors, from_float or Checkpoint.linear.
    """

    __module__ = "bitkiln"

    def __init__(self, *_arguments: Any, **_keywords: Any) -> None:
        raise Error("make a bitkiln.Linear with from_tensors, from_float or Checkpoint.linear")

    @staticmethod
    def from_tensors(
        tensors: Mapping[str, torch.Tensor],
        config: Mapping[str, Any],
        name: str = "layer",
        device: DeviceLike = "cpu",
        *,
        activations: str = "exact",
        batch_invariant: bool = False,
    ) -> Linear:
        """Reads one module's tensors as a checkpoint stores them, named without their prefix.

        `config` is the quantization_config, whose per-module rules are matched against `name`.
        """
        target, options = usable_device(device), Options(activations, batch_invariant)
        return Linear._of(Weight.from_tensors(tensors, config, name), target, options, name)

    @staticmethod
    def from_float(
        weight: torch.Tensor,
        bias: torch.Tensor | None = None,
        bits: int = 4,
        group_size: int = 128,
        symmetric: bool = True,
        *,
        activations: str = "exact",
        batch_invariant: bool = False,
    ) -> Linear:
        """Rounds a dense [N, K] weight on the best grids, for the device that it is on."""
        options = Options(activations, batch_invariant)
        rounded = Weight.from_float(weight, bias, bits, group_size, symmetric)
        return Linear._of(rounded, usable_device(weight.device), options, "layer", weight.dtype)

    @staticmethod
    def concat(layers: Sequence[Linear]) -> Linear:
        """One layer with the outputs of each in turn, on the device of the first."""
        parts = list(layers)
        if not parts or not all(isinstance(part, Linear) for part in parts):
            raise Error(f"concat takes one or more bitkiln.Linear layers, not {parts!r}")
        name = "+".join(part._name for part in parts)
        with naming(name):
            if len({part._options for part in parts}) > 1:
                raise Error("layers with different options cannot be concatenated")
            whole = Weight.concat([part._unpack().with_bias(part.bias) for part in parts])
        return parts[0]._sibling(whole, name)

    def shard(self, dim: int, start: int, stop: int) -> Linear:
        """Outputs (dim 0) or inputs (dim 1) from `start` up to `stop`.

        A cut of the inputs leaves the bias with the shard that starts at 0.
        """
        with naming(self._name):
            part = self._unpack().with_bias(self.bias).shard(dim, start, stop)
        return self._sibling(part, self._name)

    def __call__(self, input: torch.Tensor, *others: Any, **keywords: Any) -> Any:
        # nn.Module's own is a tenth of the host's time, and only hooks and tracers need it.
        if (
            type(input) is not torch.Tensor
            or others
            or keywords
            or self._forward_hooks
            or self._forward_pre_hooks
            or self._backward_hooks
            or self._backward_pre_hooks
            or self._compiled_call_impl is not None
            or every_module._global_forward_hooks
            or every_module._global_forward_pre_hooks
            or every_module._global_backward_hooks
            or every_module._global_backward_pre_hooks
        ):
            return super().__call__(input, *others, **keywords)
        return self.forward(input)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        try:
            bias = self._parameters["bias"]
        except KeyError:  # it is pruned or parametrized
            bias = self.bias
        return self._multiply(input, bias)

    def _current_bias(self) -> torch.Tensor | None:
        """Without nn.Module's slow lookup, unless the bias is pruned or parametrized."""
        parameters = self._parameters
        return self.bias if "bias" not in parameters else parameters["bias"]  # noqa: SIM401

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """The exact dense [N, K] weight, transforms included, on the layer's device."""
        with naming(self._name):
            dense = self._expanded(dtype)
            return self._unpack().dequantize(dtype).to(self._device) if dense is None else dense

    def explain(self, m: int, dtype: torch.dtype | None = None) -> str:
        """Which kernel runs for `m` rows."""
        self._follow_packed_tensor()
        if dtype is None:
            wide_on_gpu = self._device.type == "cuda" and self._dtype == torch.float32
            dtype = torch.float16 if wide_on_gpu else self._dtype
        with naming(self._name):
            return self._type.explain(m, dtype, self._device)

    @property
    def weight(self) -> torch.Tensor:  # type: ignore[override]
        return WeightPlaceholder((self.out_features, self.in_features), self._dtype, self._device)

    # By this attribute PEFT knows a layer whose dense weight, which DoRA needs, is dequantize()'s.
    W_q = weight

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self._type.describe()}"

    @staticmethod
    def _of(
        weight: Weight,
        device: torch.device,
        options: Options,
        name: str,
        dtype: torch.dtype = torch.float16,
        offload: bool = False,
    ) -> Linear:
        layer = Linear.__new__(Linear)
        layer._start(options, name, dtype, device if offload else None)
        layer._pack([weight], device)
        layer._set_bias(weight.bias())
        return layer

    def _trainable(self) -> nn.Module:
        dense = nn.Linear(self.in_features, self.out_features, bias=False, device="meta")
        dense.weight = nn.Parameter(self.dequantize(self._dtype))
        if self.bias is not None:
            dense.bias = nn.Parameter(self.bias.detach().to(self._dtype, copy=True))
        return dense.train(self.training)

    def _sibling(self, weight: Weight, name: str) -> Linear:
        offload = self._offloaded_from is not None
        return Linear._of(weight, self._device, self._options, name, self._dtype, offload)

    def _unpack(self) -> Weight:
        return self._type.unpack(self._packed)

    def _expanded(self, dtype: torch.dtype) -> torch.Tensor | None:
        """All that the packed tensor holds, if its GPU can make that dense exactly."""
        packed, is_float = self._packed, dtype in (torch.float32, torch.float16, torch.bfloat16)
        if not (packed.is_cuda and is_float and self._type.expansion.is_exact):
            return None
        dense: torch.Tensor = expand(packed, packed.new_empty(0, dtype=dtype), self._type.id)
        return dense

    def _state_keys(self) -> list[str]:
        return ["quantized_weight"]

    def _weights(self) -> Iterator[Weight]:
        yield self._unpack()

    def _packing(
        self, weights: Iterable[Weight], device_type: str, storage: torch.device
    ) -> tuple[LayerType, torch.Tensor]:
        (weight,) = weights
        layer_type = LayerType.of(weight, device_type, self._options)
        return layer_type, layer_type.pack(weight).to(storage)

    def _packing_for(self, device_type: str) -> tuple[LayerType, torch.Tensor]:
        """The layer's own packed tensor if it will do, else a new one."""
        if device_type == self._type.device_type:
            return self._type, self._packed
        return self._packing(self._weights(), device_type, torch.device("cpu"))

    def _multiply(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        # The host's time per call bounds eager decoding, so the usual call avoids nn.Module's
        # attribute lookup and every further Python frame.
        packed, layer_type = self._buffers["_packed"], self._type
        if (
            is_dynamo_compiling()
            or not hasattr(packed, WAS_READ)
            or type(x) is not torch.Tensor
            or forward_ad._current_level >= 0
            or _are_functorch_transforms_active()
            or _is_tracing()
        ):
            return self._call_packed(self._run, x, bias)
        if _is_any_autocast_enabled():
            x = self._autocast(x)
        is_learning = x.requires_grad or (bias is not None and bias.requires_grad)
        multiply = recorded_linear if is_learning else linear_untraced
        try:
            y: torch.Tensor = multiply(x, packed, bias, layer_type.id, True)
        except RuntimeError as error:
            raise Error(f"{self._name}: {error}") from None
        return y

    def _run(self, x: torch.Tensor, bias: torch.Tensor | None, settled: bool) -> torch.Tensor:
        multiply = traced_linear if is_traced() else differentiable_linear
        return multiply(x, self._packed, bias, self._type.id, settled)
