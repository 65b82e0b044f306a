"""The C API through ctypes. Importing this loads neither the library nor torch."""

import ctypes
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bitkiln._errors import Error, FormatError

LIBRARY_DIRECTORY = Path(__file__).parents[1] / "lib"

_FORMAT_ERROR = 2


def library_path(name: str) -> Path:
    path = LIBRARY_DIRECTORY / name
    if not path.exists():
        raise Error(f"{path} is missing: reinstall bitkiln or, in a checkout, do `./run build`")
    return path


@functools.cache
def library() -> ctypes.CDLL:
    loaded = ctypes.CDLL(str(library_path("libbitkiln.so")))
    loaded.bitkiln_last_error.restype = ctypes.c_char_p
    return loaded


@functools.cache
def operators_library() -> str:
    """Gives torch the operators, and returns their library's path."""
    import torch

    library()
    torch.ops.load_library(path := str(library_path("libbitkiln_torch.so")))
    return path


def function(name: str, *argument_types: Any, result: Any = None) -> Callable[..., Any]:
    """Binds a C function that returns a status, to be loaded on first use and run without the GIL.

    A failure raises Error or FormatError. With `result`, the C function's last argument points to
    a value of that ctypes type, which the call returns. Text goes in as str or a path, and comes
    out as str.
    """

    @functools.cache
    def bind() -> Any:
        bound = library()[name]
        bound.argtypes = [*argument_types, *([ctypes.POINTER(result)] if result else [])]
        bound.restype = ctypes.c_int32
        return bound

    def call(*arguments: Any) -> Any:
        values = [_to_c(value, kind) for value, kind in zip(arguments, argument_types, strict=True)]
        out = [result()] if result else []
        status = bind()(*values, *out)
        if status != 0:
            message = library().bitkiln_last_error().decode(errors="replace")
            raise (FormatError if status == _FORMAT_ERROR else Error)(message)
        if not out:
            return None
        if result is ctypes.c_char_p:
            return os.fsdecode(out[0].value)
        return out[0] if isinstance(out[0], ctypes.Structure) else out[0].value

    return call


def to_c_text(value: Any) -> bytes:
    if not isinstance(value, (str, bytes, os.PathLike)):
        raise Error(f"expected text or a path, got {value!r}")
    encoded = os.fsencode(value)
    if b"\0" in encoded:
        raise Error(f"{value!r} contains a NUL character")
    return encoded


def _to_c(value: Any, kind: Any) -> Any:
    """Refuses what ctypes would silently cut short."""
    if kind is ctypes.c_char_p and value is not None:
        return to_c_text(value)
    if kind in (ctypes.c_int32, ctypes.c_int64) and (
        not hasattr(value, "__index__") or kind(value).value != value
    ):
        raise Error(f"expected an integer of {8 * ctypes.sizeof(kind)} bits, got {value!r}")
    return value


class Handle:
    """Owns a pointer of the C API, and stands for it as an argument."""

    def __init__(self, pointer: int, free: str) -> None:
        self._as_parameter_ = ctypes.c_void_p(pointer)
        self._free = library()[free]
        self._free.restype = None

    def __del__(self) -> None:
        if "_free" in vars(self):  # a subclass may fail before it has a pointer
            self._free(self._as_parameter_)
