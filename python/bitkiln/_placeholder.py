from __future__ import annotations

from typing import Any

import torch

from bitkiln._errors import Error


class WeightPlaceholder(torch.Tensor):
    """What a packed layer has for `weight`: a shape, a dtype and a device, but no elements.

    Libraries read those three from any nn.Linear. Code that wants the elements gets an error.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(
        cls, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
    ) -> WeightPlaceholder:
        return torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operation: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> torch.Tensor:
        if operation in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            return cls(args[0].shape, args[0].dtype, args[0].device)
        raise Error(
            f"cannot apply {operation} to the weight of a bitkiln.Linear, which is packed and "
            "frozen. To read it, call the layer's dequantize(). To merge an adapter into it, "
            "which would have to round it again, first call the model's dequantize()."
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<packed weight {list(self.shape)} on {self.device}>"
