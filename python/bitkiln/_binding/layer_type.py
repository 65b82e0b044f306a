"""How weights are packed for one kind of device, and the kernels that read them."""

from __future__ import annotations

import ctypes
import dataclasses
import functools
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_void_p

import torch

from bitkiln._binding.machine import offer_nvrtc_of_wheels
from bitkiln._binding.native import function
from bitkiln._binding.views import DEVICE_TYPES, dtype_code, host_tensor
from bitkiln._binding.weight import Weight
from bitkiln._errors import Error
from bitkiln._layout import ACTIVATIONS, Options


class _COptions(ctypes.Structure):
    _fields_ = (("activations", c_int32), ("batch_invariant", c_int32), ("reserved", c_int32 * 6))


class _Facts(ctypes.Structure):
    _fields_ = (
        ("in_features", c_int64),
        ("out_features", c_int64),
        ("bytes", c_int64),
        ("expert_stride", c_int64),
        ("alignment", c_int64),
        ("device_type", c_int32),
    )


class Expansion(ctypes.Structure):
    """ExpansionFacts of src/api/c_expand.cpp."""

    _fields_ = (
        ("is_exact", c_int64),
        ("has_transforms", c_int64),
        ("channels", c_int64),
        ("columns", c_int64),
        ("input_scales", c_int64),
        ("input_block", c_int64),
        ("pairs", c_int64),
        ("cos_sin", c_int64),
        ("rotation_group", c_int64),
        ("rotation_rounds", c_int64),
        ("output_block", c_int64),
        ("output_scales", c_int64),
    )


class WarmCounts(ctypes.Structure):
    _fields_ = (("compiled", c_int32), ("cached", c_int32))


_type_of = function(
    "bitkiln_layer_type_of", c_void_p, c_int32, POINTER(_COptions), c_int32, result=c_int64
)
_facts = function("bitkiln_layer_type_info", c_int64, result=_Facts)
_pack = function("bitkiln_layer_type_pack", c_int64, c_void_p, c_void_p, c_void_p, c_int64)
_unpack = function(
    "bitkiln_layer_type_unpack", c_int64, c_void_p, c_int64, c_void_p, result=c_void_p
)
_prepare = function("bitkiln_layer_type_prepare", c_int64, c_int32, c_int32, c_int32)
_explain = function(
    "bitkiln_layer_type_explain", c_int64, c_int64, c_int32, c_int32, result=c_char_p
)
_describe = function("bitkiln_private_layer_type_describe", c_int64, result=c_char_p)
_can_look_up = function("bitkiln_private_layer_type_can_look_up", c_int64, result=c_int32)
_expansion = function("bitkiln_private_layer_type_expansion", c_int64, result=Expansion)
_summary = function("bitkiln_private_layer_type_summary", c_int64, result=c_char_p)
_check_stackable = function("bitkiln_private_check_stackable", c_int64, c_int64, c_int64)
_warm = function(
    "bitkiln_private_layer_type_warm", c_int64, c_int32, c_char_p, c_int32, result=WarmCounts
)


@dataclasses.dataclass(frozen=True)
class LayerType:
    """Equal layers share one. Its id is the same in every process, and never goes stale."""

    id: int
    in_features: int
    out_features: int
    nbytes: int
    expert_stride: int  # the bytes from one weight of a stack to the next
    device_type: str

    @staticmethod
    def of(weight: Weight, device_type: str, options: Options) -> LayerType:
        if device_type == "cuda":
            offer_nvrtc_of_wheels()
        flags = _COptions(ACTIVATIONS.index(options.activations), bool(options.batch_invariant))
        device = DEVICE_TYPES[device_type]
        return LayerType.with_id(_type_of(weight, device, flags, int(options.gate_and_up)))

    @staticmethod
    @functools.cache
    def with_id(type_id: int) -> LayerType:
        facts = _facts(type_id)
        device_type = "cuda" if facts.device_type == DEVICE_TYPES["cuda"] else "cpu"
        sizes = facts.in_features, facts.out_features, facts.bytes, facts.expert_stride
        return LayerType(type_id, *sizes, device_type)

    @functools.cached_property
    def expansion(self) -> Expansion:
        """What the operator `expand` makes of such a weight, and what it leaves out."""
        facts: Expansion = _expansion(self.id)
        return facts

    @property
    def can_look_up(self) -> bool:
        """Whether the operator `look_up` gives such a weight's rows."""
        return bool(_can_look_up(self.id))

    def pack(self, weight: Weight) -> torch.Tensor:
        """The packed bytes, in host memory."""
        packed = host_tensor([self.nbytes], torch.uint8)
        _pack(self.id, weight, None, packed.data_ptr(), packed.nbytes)
        return packed

    def unpack(self, packed: torch.Tensor) -> Weight:
        if packed.is_meta:
            raise Error("a layer on the meta device has no weight")
        host = packed.cpu().contiguous()
        return Weight(_unpack(self.id, host.data_ptr(), host.nbytes, None))

    def describe(self) -> str:
        return str(_describe(self.id))

    def summary(self) -> str:
        return str(_summary(self.id))

    def check_stackable(self, other: LayerType, index: int) -> None:
        """Raises unless expert `index` can be in a stack whose first is of this type."""
        _check_stackable(self.id, other.id, index)

    def prepare(self, dtype: torch.dtype, device: torch.device, routed: bool) -> None:
        _prepare(self.id, dtype_code(dtype), device.index or 0, int(routed))

    def explain(self, rows: int, dtype: torch.dtype, device: torch.device) -> str:
        return str(_explain(self.id, rows, dtype_code(dtype), device.index or 0))

    def warm(self, dtype: torch.dtype, arch: str, routed: bool) -> tuple[int, int]:
        """Fills the cache for `arch`; returns the numbers of kernels compiled and found."""
        counts = _warm(self.id, dtype_code(dtype), arch, int(routed))
        return counts.compiled, counts.cached
