"""Lets PEFT adapt packed experts, which it does by parametrizing a module's stacked parameters.

The module keeps a parameter without elements under each of those names. Adding to one only notes
what was added, and the module applies that to its routes beside the packed product.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from bitkiln._nn.placeholder import refusal


class Update(NamedTuple):
    """A change of a stacked parameter: left @ right · scale, or just left."""

    left: torch.Tensor
    right: torch.Tensor | None = None
    scale: float = 1

    def times(self, x: torch.Tensor, ids: torch.Tensor, is_transposed: bool) -> torch.Tensor:
        """For x and ids as Experts takes them. The parameter is [experts, K, N] if transposed."""
        rows = x if x.ndim == 3 else x[:, None]
        if self.right is None:
            return _by_expert(rows, ids, self.left if is_transposed else self.left.mT)
        first, second = (self.left, self.right) if is_transposed else (self.right.mT, self.left.mT)
        # Every row meets the factors of all experts, and keeps those of its own. The ranks are
        # small, so that costs less than sorting the routes, and the host need not know them.
        experts, _, rank = first.shape
        inner = rows @ first.transpose(0, 1).flatten(1).to(x.dtype)
        is_chosen = ids[..., None] == torch.arange(experts, device=ids.device)
        inner = torch.where(is_chosen[..., None], inner.unflatten(-1, (experts, rank)), 0)
        return inner.flatten(-2) @ second.flatten(0, 1).to(x.dtype) * self.scale


def _by_expert(rows: torch.Tensor, ids: torch.Tensor, matrices: torch.Tensor) -> torch.Tensor:
    rows = rows.expand(*ids.shape, -1)
    result = rows.new_zeros((*ids.shape, matrices.shape[-1]))
    for expert, matrix in enumerate(matrices.unbind()):
        routed = ids == expert
        result[routed] = (rows[routed] @ matrix.to(rows.dtype)).to(rows.dtype)
    return result


class StackParameter(nn.Parameter):
    """Has the shape of a stack of dense matrices. A hidden last dimension of 0 keeps it empty."""

    updates: tuple[Update, ...] = ()

    @staticmethod
    def of(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> StackParameter:
        with torch.inference_mode(False):
            return StackParameter(torch.empty((*shape, 0), dtype=dtype, device=device), False)

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        return self.size()[:-1]

    @property
    def ndim(self) -> int:  # type: ignore[override]
        return len(self.shape)

    @property
    def data(self) -> torch.Tensor:
        return StackParameter(self.detach(), False)

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        if value.numel() > 0:
            raise refusal("set the data of")
        torch.Tensor.data.__set__(self, value)  # type: ignore[attr-defined]

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords, name = keywords or {}, getattr(function, "__name__", "")
        is_first = bool(arguments) and isinstance(arguments[0], cls)
        if is_first and name == "baddbmm" and keywords.keys() <= {"alpha"}:
            stack, left, right = arguments
            return stack._with(Update(left, right, keywords.get("alpha", 1)))
        if is_first and name == "add" and not keywords and _has_elements(arguments[1]):
            return arguments[0]._with(Update(arguments[1]))
        # Merging an adapter adds to the parameter in place, or to a clone of it.
        is_cloned = name == "clone" and not keywords  # copy.deepcopy passes a memory format
        if is_first and (is_cloned or any(map(_has_elements, arguments))):
            raise refusal(f"apply {name} to")
        with torch._C.DisableTorchFunctionSubclass():
            return function(*arguments, **keywords)

    def _with(self, update: Update) -> StackParameter:
        changed = StackParameter(self.detach(), False)
        changed.updates = (*self.updates, update)
        return changed

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return StackParameter, (self.detach(), False)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<packed weights {list(self.shape)} on {self.device}>"


def _has_elements(value: Any) -> bool:
    is_tensor = isinstance(value, torch.Tensor) and not isinstance(value, StackParameter)
    return is_tensor and value.ndim == 3 and value.numel() > 0
