"""The torch operators, with their rules for shapes and gradients."""

from collections.abc import Callable
from typing import Any

import torch

from bitkiln._binding.layer_type import LayerType
from bitkiln._binding.native import operators_library
from bitkiln._errors import Error
from bitkiln._nn import gradients
from bitkiln._nn.function_transforms import Map, backward_map, is_transforming, linear_map

operators_library()

linear = torch.ops.bitkiln.linear.default
# The same without a Python frame, for eager calls. torch.compile cannot trace it.
linear_untraced = linear._op
experts = torch.ops.bitkiln.experts.default
look_up = torch.ops.bitkiln.look_up.default


def needs_gradient(*tensors: torch.Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


@torch.library.register_fake("bitkiln::linear")
def _linear_shape(
    x: torch.Tensor, packed: torch.Tensor, bias: torch.Tensor | None, layer_type: int, settled: bool
) -> torch.Tensor:
    facts = LayerType.with_id(int(layer_type))
    if x.device != packed.device:
        raise Error(f"x is on {x.device}, but the packed weight is on {packed.device}")
    if x.ndim == 0 or x.shape[-1] != facts.in_features:
        raise Error(f"x has shape {list(x.shape)}, but the layer takes [..., {facts.in_features}]")
    return x.new_empty((*x.shape[:-1], facts.out_features))


@torch.library.register_fake("bitkiln::look_up")
def _look_up_shape(
    ids: torch.Tensor, packed: torch.Tensor, like: torch.Tensor, layer_type: int
) -> torch.Tensor:
    return like.new_empty((*ids.shape, LayerType.with_id(int(layer_type)).in_features))


input_gradient = torch.library.custom_op(
    "bitkiln::input_gradient", gradients.input_gradient, mutates_args=()
)


@input_gradient.register_fake
def _input_gradient_shape(
    gradient: torch.Tensor, packed: torch.Tensor, layer_type: int
) -> torch.Tensor:
    return gradient.new_empty(
        (*gradient.shape[:-1], LayerType.with_id(int(layer_type)).in_features)
    )


def _linear_maps(layer_type: int) -> tuple[Map, Map]:
    """The product with the weight and with its transpose, as linear_map takes them."""
    return (
        lambda x, packed: linear(x, packed.to(x.device), None, layer_type, False),
        lambda gradient, packed: input_gradient(gradient, packed.to(gradient.device), layer_type),
    )


def _is_plain_backward(gradient: torch.Tensor) -> bool:
    """Whether nothing records or traces it, so that the host is spared an operator in Python."""
    return not (
        is_traced()
        or type(gradient) is not torch.Tensor
        or torch.is_grad_enabled()
        or is_transforming()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._functorch.is_legacy_batchedtensor(gradient)
        or gradient.is_meta
    )


class _DifferentiableLinear(torch.autograd.Function):
    """A rule on the operator itself would cost every call, even those that need no gradient."""

    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        packed: torch.Tensor,
        bias: torch.Tensor | None,
        layer_type: int,
        settled: bool,
    ) -> torch.Tensor:
        ctx.save_for_backward(packed)
        ctx.layer_type = layer_type
        y: torch.Tensor = linear(x, packed.to(x.device), bias, layer_type, settled)
        return y

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        for_x = for_bias = None
        if ctx.needs_input_grad[0]:
            (packed,) = ctx.saved_tensors
            if _is_plain_backward(gradient):
                resident = packed if packed.is_cuda else packed.to(gradient.device)
                for_x = gradients.input_gradient(gradient, resident, ctx.layer_type)
            else:
                apply, transpose = _linear_maps(ctx.layer_type)
                for_x = backward_map(transpose, apply, gradient, packed)
        if ctx.needs_input_grad[2]:
            for_bias = gradient.reshape(-1, gradient.shape[-1]).sum(0, dtype=torch.float32)
        return for_x, None, for_bias, None, None


class _PlainLinear(_DifferentiableLinear):
    """For a plain tensor on the weight's device, which nothing traces or transforms."""

    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        packed: torch.Tensor,
        bias: torch.Tensor | None,
        layer_type: int,
        settled: bool,
    ) -> torch.Tensor:
        ctx.save_for_backward(packed)
        ctx.layer_type = layer_type
        y: torch.Tensor = linear_untraced(x, packed, bias, layer_type, settled)
        return y


# Without the Python wrapper, which only torch.func needs. A LoRA step is bound by the host's time.
recorded_linear = super(torch.autograd.Function, _PlainLinear).apply


@torch.library.register_fake("bitkiln::experts")
def _experts_shape(
    x: torch.Tensor,
    ids: torch.Tensor,
    packed: torch.Tensor,
    bias: torch.Tensor | None,
    layer_type: int,
    settled: bool,
) -> torch.Tensor:
    return x.new_empty((*ids.shape, LayerType.with_id(int(layer_type)).out_features))


_routed_gradient = torch.library.custom_op(
    "bitkiln::experts_input_gradient", gradients.experts_input_gradient, mutates_args=()
)


@_routed_gradient.register_fake
def _routed_gradient_shape(
    gradient: torch.Tensor, ids: torch.Tensor, packed: torch.Tensor, layer_type: int
) -> torch.Tensor:
    return gradient.new_empty((*ids.shape, LayerType.with_id(int(layer_type)).in_features))


def _routed_maps(layer_type: int) -> tuple[Map, Map]:
    """The same for experts, on rows of [..., M, top_k, width]."""

    def with_leading_dimensions(operator: Map) -> Map:
        def run(rows: torch.Tensor, ids: torch.Tensor, packed: torch.Tensor) -> torch.Tensor:
            if rows.ndim == 3:
                return operator(rows, ids, packed)
            repeated_ids = ids.expand(rows.shape[:-1]).flatten(0, -2)
            result = operator(rows.flatten(0, -3), repeated_ids, packed)
            # A copy, since autograd wants no view.
            return result.view(*rows.shape[:-1], result.shape[-1]).clone()

        return run

    return (
        with_leading_dimensions(
            lambda x, ids, packed: experts(x, ids, packed.to(x.device), None, layer_type, False)
        ),
        with_leading_dimensions(
            lambda gradient, ids, packed: _routed_gradient(gradient, ids, packed, layer_type)
        ),
    )


class _DifferentiableExperts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        ids: torch.Tensor,
        packed: torch.Tensor,
        bias: torch.Tensor | None,
        layer_type: int,
        settled: bool,
    ) -> torch.Tensor:
        ctx.save_for_backward(ids, packed)
        ctx.layer_type, ctx.rows_are_shared = layer_type, x.ndim == 2
        y: torch.Tensor = experts(x, ids, packed.to(x.device), bias, layer_type, settled)
        return y

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        ids, packed = ctx.saved_tensors
        for_x = for_bias = None
        if ctx.needs_input_grad[0]:
            apply, transpose = _routed_maps(ctx.layer_type)
            for_x = backward_map(transpose, apply, gradient, ids, packed)
            for_x = for_x.sum(1) if ctx.rows_are_shared else for_x
        if ctx.needs_input_grad[3]:
            sums = gradient.new_zeros((len(packed) + 1, gradient.shape[-1]), dtype=torch.float32)
            for_bias = sums.index_add(0, ids.flatten() + 1, gradient.flatten(0, 1).float())[1:]
        return for_x, None, None, for_bias, None, None


def _transformable_linear(
    x: torch.Tensor, packed: torch.Tensor, bias: torch.Tensor | None, layer_type: int
) -> torch.Tensor:
    y = linear_map(*_linear_maps(layer_type), x, packed)
    return y if bias is None else (y + bias).to(y.dtype)


def _transformable_experts(
    x: torch.Tensor,
    ids: torch.Tensor,
    packed: torch.Tensor,
    bias: torch.Tensor | None,
    layer_type: int,
) -> torch.Tensor:
    if ids.ndim != 2 or x.ndim not in (2, 3) or x.shape[:-1] != ids.shape[: x.ndim - 1]:
        raise Error(
            f"x is {list(x.shape)}, but must be [M, K] or [M, top_k, K] for expert ids of "
            f"[M, top_k], which are {list(ids.shape)}"
        )
    rows = x if x.ndim == 3 else x[:, None].expand(*ids.shape, -1)
    y = linear_map(*_routed_maps(layer_type), rows, ids, packed)
    if bias is None:
        return y
    return (y + torch.where(ids[..., None] >= 0, bias[ids], 0)).to(y.dtype)


def differentiable_linear(
    x: torch.Tensor, packed: torch.Tensor, bias: torch.Tensor | None, layer_type: int, settled: bool
) -> torch.Tensor:
    """The operator, with whichever rules for derivatives this call needs."""
    y: torch.Tensor
    if is_transforming():
        y = _transformable_linear(x, packed, bias, layer_type)
    elif needs_gradient(x, bias):
        y = _DifferentiableLinear.apply(x, packed, bias, layer_type, settled)
    else:
        y = linear(x, packed.to(x.device), bias, layer_type, settled)
    return y


def differentiable_experts(
    x: torch.Tensor,
    ids: torch.Tensor,
    packed: torch.Tensor,
    bias: torch.Tensor | None,
    layer_type: int,
    settled: bool,
) -> torch.Tensor:
    y: torch.Tensor
    if is_transforming():
        y = _transformable_experts(x, ids, packed, bias, layer_type)
    elif needs_gradient(x, bias):
        y = _DifferentiableExperts.apply(x, ids, packed, bias, layer_type, settled)
    else:
        y = experts(x, ids, packed.to(x.device), bias, layer_type, settled)
    return y


def is_traced() -> bool:
    return torch.compiler.is_compiling() or torch._C._is_tracing()


def _as_operator(function: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    name = f"bitkiln::{function.__name__}"
    torch.library.define(name, torch.library.infer_schema(function, mutates_args=()))
    torch.library.impl(name, "CompositeImplicitAutograd", function)
    operator: Callable[..., torch.Tensor] = getattr(torch.ops.bitkiln, function.__name__).default
    return operator


# A traced graph keeps only operators, and may later be given inputs that need derivatives.
traced_linear = _as_operator(differentiable_linear)
traced_experts = _as_operator(differentiable_experts)
