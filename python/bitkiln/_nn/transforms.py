"""The standalone transforms of bitkiln.ops, with their rules for shapes and gradients."""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from bitkiln._errors import Error
from bitkiln._nn.function_transforms import is_transforming, linear_map
from bitkiln._nn.operators import needs_gradient

_operators = torch.ops.bitkiln


def hadamard(x: torch.Tensor, scale: float = 1.0, multiple: int = 1) -> torch.Tensor:
    """The unnormalised Hadamard transform of the last dimension, times `scale`.

    A row is padded with zeros to `multiple` (1, 12, 20, 28 or 40) times a power of two, and cut
    back afterwards.
    """
    return _run("hadamard", _linear_map, x, (scale, multiple), False)


def hadamard_rotation(x: torch.Tensor) -> torch.Tensor:
    """The orthonormal transform that a checkpoint with `rotation` applies to the last dimension."""
    return _run("hadamard_rotation", _linear_map, x, (), False)


def rotate(
    x: torch.Tensor,
    pairs: torch.Tensor,
    theta: torch.Tensor,
    channel_scales: torch.Tensor | None = None,
    group_size: int = 128,
) -> torch.Tensor:
    """Multiplies x [..., K] by `channel_scales`, then applies rounds of plane rotations.

    In round r, entries pairs[r, 2p] and pairs[r, 2p + 1] of pair p's group turn by theta[r, p].
    `pairs` is int16 [rounds, K], and `theta` is [rounds, K / 2].
    """
    return _run("rotate", _rotation, x, pairs, theta, channel_scales, group_size)


def _run(
    name: str, function: Callable[..., torch.Tensor], x: torch.Tensor, *arguments: Any
) -> torch.Tensor:
    if not isinstance(x, torch.Tensor):
        raise Error(f"{name}: x is a {type(x).__name__}, not a torch.Tensor")
    try:
        return function(name, x, *arguments)
    except RuntimeError as error:
        raise Error(f"{name}: {error}") from None


def _linear_map(
    name: str, x: torch.Tensor, settings: tuple[Any, ...], transposed: bool
) -> torch.Tensor:
    y: torch.Tensor
    if is_transforming():
        operator = getattr(_operators, name).default
        y = linear_map(
            lambda x: operator(x, *settings, transposed),
            lambda x: operator(x, *settings, not transposed),
            x,
        )
    elif needs_gradient(x):
        y = _DifferentiableMap.apply(name, x, settings, transposed)
    else:
        y = getattr(_operators, name).default(x, *settings, transposed)
    return y


def _rotation(_name: str, *arguments: Any) -> torch.Tensor:
    if is_transforming():
        raise Error("forward-mode differentiation and torch.func's transforms are not supported")
    differentiable = needs_gradient(*(a for a in arguments if isinstance(a, torch.Tensor)))
    apply = _DifferentiableRotation.apply if differentiable else _operators.rotate.default
    y: torch.Tensor = apply(*arguments)
    return y


class _DifferentiableMap(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, name: str, x: torch.Tensor, settings: tuple[Any, ...], transposed: bool
    ) -> torch.Tensor:
        ctx.operator, ctx.settings, ctx.transposed = name, settings, transposed
        return _linear_map(name, x.detach(), settings, transposed)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return (
            None,
            _linear_map(ctx.operator, gradient, ctx.settings, not ctx.transposed),
            None,
            None,
        )


class _DifferentiableRotation(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        pairs: torch.Tensor,
        theta: torch.Tensor,
        channel_scales: torch.Tensor | None,
        group_size: int,
    ) -> torch.Tensor:
        ctx.save_for_backward(x, pairs, theta, channel_scales)
        ctx.group_size = group_size
        y: torch.Tensor = _operators.rotate.default(x, pairs, theta, channel_scales, group_size)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, pairs, theta, scales = ctx.saved_tensors
        for_x, for_theta, for_scales = _operators.rotate_backward.default(
            x, pairs, theta, scales, ctx.group_size, gradient
        )
        return for_x, None, for_theta, None if scales is None else for_scales, None


def _shape_of_x(x: torch.Tensor, *_arguments: Any) -> torch.Tensor:
    return x.new_empty(x.shape)


for _name in ("hadamard", "hadamard_rotation", "rotate"):
    torch.library.register_fake(f"bitkiln::{_name}", _shape_of_x)


@torch.library.register_fake("bitkiln::rotate_backward")
def _gradient_shapes(
    x: torch.Tensor,
    pairs: torch.Tensor,
    theta: torch.Tensor,
    channel_scales: torch.Tensor | None,
    group_size: int,
    grad_y: torch.Tensor,
) -> tuple[torch.Tensor, ...]:
    scales = x.new_empty(0, dtype=torch.float32) if channel_scales is None else channel_scales
    return tuple(map(_shape_of_x, (x, theta, scales)))
