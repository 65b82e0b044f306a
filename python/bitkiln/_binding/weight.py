"""A quantized matrix and its bias in host memory, whatever the checkpoint's format."""

from __future__ import annotations

import ctypes
import enum
import json
from collections.abc import Mapping, Sequence
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint64, c_void_p
from typing import Any

import torch

from bitkiln._binding.native import Handle, function, library, to_c_text
from bitkiln._binding.views import View, copy_of, dtype_code, host_tensor, host_view
from bitkiln._errors import Error, FormatError

_Write = ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_int64)
_Visit = ctypes.CFUNCTYPE(None, c_char_p, POINTER(View))

_from_tensors = function(
    "bitkiln_weight_from_tensors",
    *(POINTER(c_char_p), POINTER(View), c_int64, c_char_p, c_char_p),
    result=c_void_p,
)
_from_float = function(
    "bitkiln_weight_from_float",
    *(POINTER(View), POINTER(View), c_int32, c_int64, c_int32, c_void_p),
    result=c_void_p,
)
_dequantize = function("bitkiln_weight_dequantize", c_void_p, POINTER(View), c_void_p)
_shard = function(
    "bitkiln_weight_shard", c_void_p, c_int32, c_int64, c_int64, c_void_p, result=c_void_p
)
_concat_if_alike = function(
    "bitkiln_private_weight_concat_if_alike", POINTER(c_void_p), c_int64, result=c_void_p
)
_concat = function("bitkiln_weight_concat", POINTER(c_void_p), c_int64, result=c_void_p)
_save = function("bitkiln_weight_save", c_void_p, _Write, c_void_p)
_load = function("bitkiln_weight_load", c_void_p, c_int64, result=c_void_p)
_bias = function("bitkiln_private_weight_bias", c_void_p, result=View)
_with_bias = function("bitkiln_private_weight_with_bias", c_void_p, POINTER(View), result=c_void_p)
_write_module = function("bitkiln_private_write_module", c_void_p, c_char_p, c_char_p, _Visit)
_integer_scheme = function("bitkiln_private_integer_scheme", c_void_p, result=c_char_p)
_fingerprint = function("bitkiln_private_weight_fingerprint", c_void_p, result=c_uint64)


def _plain(value: Any) -> Any:
    """What JSON has for the other values that configs hold."""
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "to_dict"):
        return value.to_dict()
    raise FormatError(f"the quantization config holds {value!r}, which is not JSON")


def _bias_view(bias: torch.Tensor | None) -> View | None:
    return None if bias is None else host_view(bias, "the bias")


class Weight(Handle):
    def __init__(self, pointer: int) -> None:
        super().__init__(pointer, "bitkiln_weight_free")

    @property
    def shape(self) -> tuple[int, int]:
        # Sizes are at most 2^24, so ctypes' default result type holds them.
        out_features: int = library().bitkiln_weight_out_features(self)
        in_features: int = library().bitkiln_weight_in_features(self)
        return out_features, in_features

    @staticmethod
    def from_tensors(tensors: Mapping[str, torch.Tensor], config: Any, module: str) -> Weight:
        if not isinstance(tensors, Mapping):
            raise Error(f"{module}: tensors must map names to tensors, not be a {type(tensors)}")
        given = {name: tensor for name, tensor in tensors.items() if tensor is not None}
        views = [host_view(tensor, f"{module}.{name}") for name, tensor in given.items()]
        names = (c_char_p * len(views))(*map(to_c_text, given))
        text = json.dumps(config, default=_plain)
        return Weight(_from_tensors(names, (View * len(views))(*views), len(views), text, module))

    @staticmethod
    def from_float(
        matrix: torch.Tensor, bias: torch.Tensor | None, bits: int, group_size: int, symmetric: bool
    ) -> Weight:
        view = host_view(matrix, "the weight")
        return Weight(_from_float(view, _bias_view(bias), bits, group_size, bool(symmetric), None))

    @staticmethod
    def from_saved(saved: torch.Tensor) -> Weight:
        view = host_view(saved, "a saved weight")
        if saved.dtype != torch.uint8 or saved.ndim != 1:
            found = f"{saved.dtype} {list(saved.shape)}"
            raise FormatError(f"a saved weight is a vector of torch.uint8, not {found}")
        return Weight(_load(view.data, saved.numel()))

    @staticmethod
    def concat(parts: Sequence[Weight]) -> Weight:
        pointers = (c_void_p * len(parts))(*(part._as_parameter_ for part in parts))
        return Weight(_concat(pointers, len(parts)))

    @staticmethod
    def fused_if_possible(parts: list[Weight]) -> list[Weight]:
        """Their concatenation; or the parts, if they differ in settings or in their transforms."""
        pointers = (c_void_p * len(parts))(*(part._as_parameter_ for part in parts))
        whole = _concat_if_alike(pointers, len(parts)) if len(parts) > 1 else None
        return [Weight(whole)] if whole else parts

    def saved(self) -> torch.Tensor:
        """The versioned bytes that state dicts and pickles hold."""
        results: list[torch.Tensor] = []

        def keep(_context: int, data: int, size: int) -> None:
            results.append(host_tensor([size], torch.uint8))
            ctypes.memmove(results[0].data_ptr(), data, size)

        _save(self, _Write(keep), None)
        if not results:
            raise Error("out of host memory for a saved weight")
        return results[0]

    def as_tensors(self, config: Mapping[str, Any], module: str) -> dict[str, torch.Tensor]:
        """The inverse of from_tensors(), without the bias; empty if `config` cannot describe it."""
        tensors: dict[str, torch.Tensor] = {}
        offered: list[str] = []

        def keep(name: bytes, view: Any) -> None:
            offered.append(name.decode())
            tensors[offered[-1]] = copy_of(view.contents)

        _write_module(self, json.dumps(config), module, _Visit(keep))
        if len(tensors) < len(offered):  # ctypes drops a callback's exception
            raise Error(f"{module}: out of host memory for its tensors")
        return tensors

    def integer_scheme(self) -> dict[str, Any] | None:
        """Its bits, group_size, sym and desc_act, if its codes are integers of one width."""
        scheme: dict[str, Any] | None = json.loads(_integer_scheme(self))
        return scheme

    def fingerprint(self) -> int:
        """A hash of all but the bias, which packing, fusing and moving leave as it is."""
        return int(_fingerprint(self))

    def bias(self) -> torch.Tensor | None:
        view = _bias(self)
        return copy_of(view) if view.data else None

    def with_bias(self, bias: torch.Tensor | None) -> Weight:
        return Weight(_with_bias(self, _bias_view(bias)))

    def shard(self, dim: int, start: int, stop: int) -> Weight:
        return Weight(_shard(self, dim, start, stop, None))

    def dequantize(self, dtype: torch.dtype) -> torch.Tensor:
        dtype_code(dtype)
        dense = host_tensor(self.shape, dtype)
        _dequantize(self, host_view(dense, "the dense weight"), None)
        return dense
