from __future__ import annotations

import weakref
from typing import Any

import torch

from bitkiln._errors import Error


def refusal(action: str) -> Error:
    return Error(
        f"cannot {action} the weight of a bitkiln layer, which is packed and frozen. To read it, "
        "call the layer's dequantize(), and to load another, load_state_dict(). To change it or "
        "merge an adapter into it, which would have to round it again, first call the model's "
        "dequantize()."
    )


class WeightPlaceholder(torch.Tensor):
    """What a packed layer has for `weight`: a shape, a dtype and a device, but no elements.

    Libraries read those three from any nn.Linear. Code that wants the elements gets an error.
    """

    _device: torch.device
    _unswappable: weakref.ref[WeightPlaceholder]

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(
        cls, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
    ) -> WeightPlaceholder:
        # As a dense tensor it would be accepted by `other.data = ...`, and reading that crashes.
        placeholder = torch.Tensor._make_wrapper_subclass(
            cls, shape, dtype=dtype, device=torch.device("meta"), dispatch_device=True
        )
        placeholder._device = device
        placeholder._unswappable = weakref.ref(placeholder)  # torch.utils.swap_tensors checks this
        return placeholder

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operation: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if operation is torch.ops.prim.device.default:
            return args[0]._device
        if operation in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            return cls(args[0].shape, args[0].dtype, args[0].device)
        raise refusal(f"apply {operation} to")

    # Each read of `layer.weight` makes a new placeholder, so these changes would be lost.

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "requires_grad":
            self.requires_grad_(value)
        elif name == "data" or (name == "grad" and value is not None):
            raise refusal(f"set the {name} of")
        else:
            super().__setattr__(name, value)

    def requires_grad_(self, requires_grad: bool = True) -> WeightPlaceholder:
        if requires_grad:
            raise refusal("train")
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise refusal("pickle")

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<packed weight {list(self.shape)} on {self.device}>"
