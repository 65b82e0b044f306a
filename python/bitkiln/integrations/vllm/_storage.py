"""A packed module's memory, which graphs refer to, and which sleep discards and updates rewrite."""

import torch
from torch import nn

from bitkiln._binding.layer_type import LayerType
from bitkiln._binding.weight import Weight
from bitkiln._errors import Error
from bitkiln._nn.packed import PackedModule, wait_for


def changed_format(name: str, old: str, new: str) -> Error:
    return Error(f"{name}: an update must keep a layer's format, but it was {old} and is now {new}")


class Storage:
    """Holds the tensors itself, since vLLM takes them off every module while it reloads."""

    def __init__(self, module: PackedModule) -> None:
        self._name, self._type, self._options = module._name, module._type, module._options
        self._packed, self._bias = module._packed, module.bias
        # Sleep at level 2 discards parameters, and keeps a copy of all else in host memory.
        module.register_parameter("packed", nn.Parameter(self._packed, requires_grad=False))
        if self._bias is not None:
            vars(self._bias)["weight_loader_numel"] = 0  # a reload is not to wait for it

    def overwrite(self, weight: Weight, expert: int = 0) -> None:
        layer_type, bias = (
            LayerType.of(weight, self._type.device_type, self._options),
            weight.bias(),
        )
        if layer_type != self._type:
            raise changed_format(self._name, self._type.summary(), layer_type.summary())
        if bias is not None and self._bias is None:
            raise changed_format(self._name, "without a bias", "with one")
        row = self._packed if self._packed.ndim == 1 else self._packed[expert]
        row[: layer_type.nbytes].copy_(layer_type.pack(weight))
        if self._bias is not None:
            self._bias.data[expert].copy_(torch.zeros((), device="cpu") if bias is None else bias)
        wait_for(row)
