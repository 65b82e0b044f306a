"""torch's tensors and devices as the C API's, and back."""

import ctypes
import math
from collections.abc import Sequence
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_void_p
from typing import TypeAlias

import torch

from bitkiln._binding.native import function
from bitkiln._errors import Error

DeviceLike: TypeAlias = torch.device | str | int

DEVICE_TYPES = {"cpu": 1, "cuda": 2}

# In the order of bitkiln_dtype.
_DTYPES = (
    *(torch.bool, torch.uint8, torch.int8, torch.uint16, torch.int16, torch.uint32, torch.int32),
    *(torch.uint64, torch.int64, torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz),
    *(torch.float8_e8m0fnu, torch.float4_e2m1fn_x2),
)


class View(ctypes.Structure):
    """bitkiln_tensor."""

    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_index", c_int32),
        ("ndim", c_int32),
        ("dtype", c_int32),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
    )
    owner: torch.Tensor


stored_tensor = function("bitkiln_private_checkpoint_tensor", c_void_p, c_char_p, result=View)
stored_outline = function("bitkiln_private_checkpoint_outline", c_void_p, c_char_p, result=View)


def dtype_code(dtype: torch.dtype, name: str = "dtype") -> int:
    if dtype not in _DTYPES:
        raise Error(f"{name} is {dtype!r}, which bitkiln does not take")
    return _DTYPES.index(dtype)


def host_view(tensor: torch.Tensor, name: str) -> View:
    """A view of the tensor, or of a contiguous copy in host memory, which it keeps alive."""
    if not isinstance(tensor, torch.Tensor):
        raise Error(f"{name} is a {type(tensor).__name__}, not a torch.Tensor")
    if tensor.is_meta or tensor.layout != torch.strided:
        raise Error(f"{name} has no dense elements: it is {tensor.layout} on {tensor.device}")
    dtype = dtype_code(tensor.dtype, name)
    host = tensor.detach().cpu().resolve_neg().contiguous()
    shape = (c_int64 * host.ndim)(*host.shape)
    view = View(host.data_ptr(), DEVICE_TYPES["cpu"], 0, host.ndim, dtype, shape, None)
    view.owner = host
    return view


def strided_view(tensor: torch.Tensor) -> View:
    """A view of the tensor where it is, for the library to read or write in place."""
    if tensor.device.type not in DEVICE_TYPES:
        raise Error(f"expected a tensor on a CPU or a GPU, not on {tensor.device}")
    device = DEVICE_TYPES[tensor.device.type], tensor.device.index or 0
    shape, strides = ((c_int64 * tensor.ndim)(*each) for each in (tensor.shape, tensor.stride()))
    view = View(tensor.data_ptr(), *device, tensor.ndim, dtype_code(tensor.dtype), shape, strides)
    view.owner = tensor
    return view


def host_tensor(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    try:
        return torch.empty(shape, dtype=dtype, device="cpu")
    except RuntimeError as error:
        raise Error(f"out of host memory for {list(shape)} of {dtype}") from error


def copy_of(view: View) -> torch.Tensor:
    tensor = host_tensor(view.shape[: view.ndim], _DTYPES[view.dtype])
    ctypes.memmove(tensor.data_ptr(), view.data, tensor.nbytes)
    return tensor


def bytes_of(view: View) -> torch.Tensor:
    """The memory of a contiguous view, which must outlive the result, without reading it."""
    count = math.prod(view.shape[: view.ndim]) * _DTYPES[view.dtype].itemsize
    if count == 0:
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    return torch.frombuffer((ctypes.c_char * count).from_address(view.data), dtype=torch.uint8)


def usable_device(device: DeviceLike) -> torch.device:
    """The device, with its index if it is a GPU, once it is known that layers can run on it."""
    try:
        parsed = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except (RuntimeError, TypeError):
        raise Error(f"{device!r} names no device; use 'cpu', 'cuda' or 'cuda:N'") from None
    if parsed.type == "cpu":
        return torch.device("cpu")
    if parsed.type != "cuda":
        raise Error(f"layers run on 'cpu' or 'cuda', not on '{parsed}'")
    if (parsed.index or 0) >= (count := torch.cuda.device_count()):
        raise Error(f"cannot use '{parsed}': torch sees {count} GPUs (see `bitkiln doctor`)")
    return parsed if parsed.index is not None else torch.device("cuda", torch.cuda.current_device())
