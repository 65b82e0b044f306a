"""Rules for forward-mode differentiation and torch.func, which bitkiln's operators lack.

Without them torch takes every tangent for zero. They are apart from the usual backward rules, since
they cost more for each call and torch.compile cannot trace them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch._C import _are_functorch_transforms_active
from torch.autograd import forward_ad

# Takes a tensor, and the constants that decide the map. It must allow any leading dimensions.
Map = Callable[..., torch.Tensor]


def is_transforming() -> bool:
    """Whether a tensor may have a tangent or a hidden batch, which `requires_grad` cannot tell."""
    return forward_ad._current_level >= 0 or _are_functorch_transforms_active()


def linear_map(
    apply: Map, transpose: Map, x: torch.Tensor, *constants: torch.Tensor
) -> torch.Tensor:
    """apply(x, *constants), which is linear in x, with derivatives of any order and mode."""
    y: torch.Tensor = _LinearMap.apply(apply, transpose, x, *constants)
    return y


def backward_map(
    apply: Map, transpose: Map, gradient: torch.Tensor, *constants: torch.Tensor
) -> torch.Tensor:
    """The same within a backward rule, whose result seldom needs derivatives of its own."""
    if is_transforming() or (torch.is_grad_enabled() and gradient.requires_grad):
        return linear_map(apply, transpose, gradient, *constants)
    return apply(gradient, *constants)


class _LinearMap(torch.autograd.Function):
    @staticmethod
    def forward(apply: Map, transpose: Map, x: torch.Tensor, *constants: Any) -> torch.Tensor:
        return apply(x, *constants)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
        ctx.maps = inputs[:2]
        ctx.save_for_backward(*inputs[3:])
        ctx.save_for_forward(*inputs[3:])

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        apply, transpose = ctx.maps
        constants = ctx.saved_tensors
        for_x = linear_map(transpose, apply, gradient, *constants)
        return None, None, for_x, *[None] * len(constants)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> torch.Tensor:
        apply, transpose = ctx.maps
        return linear_map(apply, transpose, tangents[2], *ctx.saved_tensors)

    @staticmethod
    def vmap(
        info: Any, in_dims: tuple[Any, ...], apply: Map, transpose: Map, *tensors: torch.Tensor
    ) -> tuple[torch.Tensor, int]:
        dims = in_dims[2:]
        if all(dim is None for dim in dims[1:]):
            return linear_map(apply, transpose, tensors[0].movedim(dims[0], 0), *tensors[1:]), 0

        def member(index: int) -> torch.Tensor:
            pairs = zip(tensors, dims, strict=True)
            own = [tensor if dim is None else tensor.select(dim, index) for tensor, dim in pairs]
            return linear_map(apply, transpose, *own)

        return torch.stack([member(index) for index in range(info.batch_size)]), 0
