"""The decoder's fused operations, for engines that run the rest of a model. They need a GPU, and
have no gradients."""

import ctypes
from ctypes import POINTER, c_float, c_int32, c_int64
from typing import NamedTuple

import torch

from bitkiln._binding.layer_type import LayerType
from bitkiln._binding.native import function, operators_library
from bitkiln._binding.views import dtype_code
from bitkiln._errors import naming
from bitkiln._nn.packed import PackedModule

# As bitkiln::Activation numbers them.
_ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu", "clamped_swiglu")
# Kernels move rows in pieces of this many entries.
_PIECE = 8
_WIDEST_NORM = 16384

operators_library()

add_rms_norm = torch.ops.bitkiln.add_rms_norm.default
_gated_linear = torch.ops.bitkiln.gated_linear.default
_mixture = torch.ops.bitkiln.mixture.default


class _CGating(ctypes.Structure):
    _fields_ = (
        ("activation", c_int32),
        ("alternates", c_int32),
        ("alpha", c_float),
        ("limit", c_float),
    )


_prepare = function(
    "bitkiln_private_gated_prepare",
    c_int64,
    POINTER(_CGating),
    c_int32,
    c_int32,
    c_int32,
    result=c_int32,
)


class Gating(NamedTuple):
    """Unless gates and ups alternate, the layer needs the option `gate_and_up`."""

    activation: int
    alternates: bool = False
    alpha: float = 0.0
    limit: float = 0.0

    @staticmethod
    def named(
        activation: str, *, alternates: bool = False, alpha: float = 0.0, limit: float = 0.0
    ) -> "Gating":
        return Gating(_ACTIVATIONS.index(activation), alternates, float(alpha), float(limit))


def has_norm_kernel(width: int) -> bool:
    return width % _PIECE == 0 and width <= _WIDEST_NORM


def prepare_gating(layer: PackedModule, gating: Gating, dtype: torch.dtype) -> bool:
    """Whether the layer or stack can apply the activation itself. If so, compiles for that."""
    packed = layer._packed
    if not packed.is_cuda:
        return False
    with naming(layer._name):
        where = dtype_code(dtype), packed.device.index, packed.ndim == 2
        return bool(_prepare(layer._type.id, _CGating(*gating), *where))


def prepare_mixture(
    gate_and_up: PackedModule, down: PackedModule, gating: Gating, dtype: torch.dtype
) -> bool:
    return down.out_features % _PIECE == 0 and prepare_gating(gate_and_up, gating, dtype)


# These two take the weights for settled: no kernel that writes them may still be running.


def gated_linear(
    x: torch.Tensor, layer: PackedModule, bias: torch.Tensor | None, gating: Gating
) -> torch.Tensor:
    y: torch.Tensor = _gated_linear(x, layer._packed, bias, layer._type.id, True, *gating)
    return y


def mixture(
    x: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
    gate_and_up: PackedModule,
    down: PackedModule,
    gating: Gating,
) -> torch.Tensor:
    """The weighted sum of each token's experts. The first three are as Experts takes them."""
    first = gate_and_up._packed, gate_and_up.bias, gate_and_up._type.id
    second = down._packed, down.bias, down._type.id
    y: torch.Tensor = _mixture(x, ids, weights.float(), *first, *second, True, *gating)
    return y


@torch.library.register_fake("bitkiln::gated_linear")
def _gated_shape(
    x: torch.Tensor, packed: object, bias: object, layer_type: int, *_: object
) -> torch.Tensor:
    return x.new_empty((*x.shape[:-1], LayerType.with_id(int(layer_type)).out_features // 2))


@torch.library.register_fake("bitkiln::mixture")
def _mixture_shape(x: torch.Tensor, *others: int) -> torch.Tensor:
    down_type = others[7]
    return x.new_empty((x.shape[0], LayerType.with_id(int(down_type)).out_features))


@torch.library.register_fake("bitkiln::add_rms_norm")
def _norm_shapes(x: torch.Tensor, *_: object) -> tuple[torch.Tensor, torch.Tensor]:
    return x.new_empty(x.shape), x.new_empty(x.shape)
