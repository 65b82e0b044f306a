"""The two ends of a quantized module's way through the model's own `load_weights`.

No format is cut among ranks by slicing its tensors, so vLLM's loaders never see those. They get a
stand-in for the module's dense weight, and route it as they would in the dense model. If it reaches
the sink of a packed layer untouched, that layer reads its own shard. If the model computes with it,
or copies it into a dense layer, it turns into the exact dense weight.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from bitkiln._binding.weight import Weight
from bitkiln._checkpoint import Checkpoint
from bitkiln._errors import Error
from bitkiln.integrations.vllm._catalog import Cut

_Tensor: Any = torch.Tensor

# The functions that do not read a tensor's elements.
METADATA = frozenset(
    [getattr(_Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "nbytes")]
    + [getattr(_Tensor, name) for name in ("dim", "size", "numel", "is_floating_point")]
)


@dataclasses.dataclass(frozen=True)
class DenseTensor:
    """What the dense model has in place of one quantized module, or of a stack of experts."""

    name: str
    shape: tuple[int, ...]
    modules: list[str]
    is_transposed: bool  # its matrices are [K, N]
    is_stored: bool  # the codes have its name and orientation, as FP8's do

    @property
    def is_stack(self) -> bool:
        return len(self.shape) == 3


@dataclasses.dataclass(eq=False)
class Source:
    """Where a dense tensor's modules are in this load, and what became of them."""

    dense: DenseTensor
    open: Callable[[], Checkpoint]
    was_packed: bool = False
    dense_bytes: int = 0  # what it was expanded to, if it was

    def read(self, module: str, in_features: int, out_features: int, cut: Cut) -> Weight:
        return self.open()._read(module, in_features, out_features, cut=cut)


class StandIn(torch.Tensor):
    source: Source
    _dense: torch.Tensor | None = None

    @staticmethod
    def of(source: Source, shape: Sequence[int], dtype: torch.dtype) -> StandIn:
        stand_in = torch.zeros((), dtype=dtype, device="cpu").expand(*shape).as_subclass(StandIn)
        stand_in.source = source
        return stand_in

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if function in METADATA:
                return function(*arguments, **keywords or {})
            if arguments and isinstance(arguments[0], StandIn) and not keywords:
                unchanged = arguments[0]._unchanged_by(function, arguments[1:])
                if unchanged is not None:
                    return unchanged
            arguments, keywords = tree_map_only(cls, cls._expanded, (arguments, keywords or {}))
            return function(*arguments, **keywords)

    def _unchanged_by(self, function: Any, arguments: tuple[Any, ...]) -> Any:
        def again(*shape: int) -> StandIn:
            return StandIn.of(self.source, shape, self.dtype)

        if function in (_Tensor.detach, _Tensor.contiguous):
            return again(*self.shape)
        # vLLM's experts make a stack of one of each weight, and take it apart again.
        if function is _Tensor.unsqueeze and arguments == (0,):
            return again(1, *self.shape)
        if function is _Tensor.unbind and not arguments and self.ndim == 3 and self.size(0) == 1:
            return (again(*self.shape[1:]),)
        # A model transposes what GPT-2's Conv1D holds as [K, N], but quantizers did that already.
        if function is _Tensor.t and not self.source.dense.is_stored:
            return again(*self.shape)
        return None

    def _expanded(self) -> torch.Tensor:
        if self._dense is None:
            dense, checkpoint = self.source.dense, self.source.open()
            # A router computes in float32, but a stack of experts would be too large in it.
            dtype = self.dtype if dense.is_stack else torch.float32
            stack = torch.stack([checkpoint._read(one).dequantize(dtype) for one in dense.modules])
            self._dense = (stack.mT if dense.is_transposed else stack).reshape(self.shape)
            self.source.dense_bytes = self.numel() * self.element_size()
        return self._dense


class Sink(nn.Parameter):
    """A packed layer's `weight`, which has no elements and hands what arrives to a function."""

    receive: Callable[..., Any]
    layer_name: str
    output_dim, input_dim = 0, 1  # some models reorder only the weights that declare these

    @staticmethod
    def of(layer_name: str, receive: Callable[..., Any], *shape: int, dtype: torch.dtype) -> Sink:
        sink = Sink(torch.empty(shape, dtype=dtype), requires_grad=False)
        sink.receive, sink.layer_name = receive, layer_name
        return sink

    @property
    def weight_loader(self) -> Callable[..., Any]:
        return self.receive

    @weight_loader.setter
    def weight_loader(self, loader: Callable[..., Any]) -> None:
        # A reload wraps each loader, to hold back tensors until it has counted a layer's elements.
        # A sink has none, so that wrapper would drop every tensor after the first.
        if getattr(loader, "__wrapped__", loader) != self.receive:
            del self.weight_loader

    @weight_loader.deleter
    def weight_loader(self) -> None:
        raise Error(f"{self.layer_name}: vLLM's model cuts it among ranks in a way of its own")
