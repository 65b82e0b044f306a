"""torch's CPU threads, for functions of the C API."""

import ctypes
import functools
from typing import Any

from bitkiln._binding.native import operators_library


class _Threads(ctypes.Structure):
    _fields_ = (
        ("count", ctypes.c_int32),
        ("parallel_for", ctypes.c_void_p),
        ("pool", ctypes.c_void_p),
    )


@functools.cache
def _describe_threads() -> Any:
    bound = ctypes.CDLL(operators_library()).bitkiln_private_torch_threads
    bound.restype = None
    return bound


def torch_threads() -> Any:
    """A pointer to a bitkiln_threads, with as many threads as torch.get_num_threads() now says."""
    pointer = ctypes.byref(_Threads())
    _describe_threads()(pointer)
    return pointer
