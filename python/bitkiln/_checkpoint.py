from __future__ import annotations

import ctypes
import functools
import json
import os
from ctypes import c_char_p, c_int32, c_int64, c_void_p
from typing import TYPE_CHECKING, Any

from bitkiln._errors import naming
from bitkiln._native import Handle, function, library, to_c_text

if TYPE_CHECKING:
    import torch

    from bitkiln._linear import Linear
    from bitkiln._views import DeviceLike
    from bitkiln._weight import Weight

_Visit = ctypes.CFUNCTYPE(None, c_char_p)

_open = function("bitkiln_checkpoint_open", c_char_p, result=c_void_p)
_config = function("bitkiln_private_checkpoint_config", c_void_p, result=c_char_p)
_read = function(
    "bitkiln_private_checkpoint_read",
    c_void_p,
    c_char_p,
    c_int64,
    c_int64,
    c_int32,
    ctypes.POINTER(c_int64),
    result=c_void_p,
)
_tensor_names = function("bitkiln_private_checkpoint_tensor_names", c_void_p, c_char_p, _Visit)
_module_bytes = function(
    "bitkiln_private_checkpoint_module_bytes", c_void_p, c_char_p, result=c_int64
)


class Checkpoint:
    """A quantized model on disk: its directory, or one safetensors file. Only headers are read.

    `modules` names the quantized modules, and `config` is the quantization config.
    """

    __module__ = "bitkiln"

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._handle = Handle(_open(to_c_text(path)), "bitkiln_checkpoint_free")
        self._path = os.path.abspath(path)
        self.config: dict[str, Any] = json.loads(_config(self._handle))

    @functools.cached_property
    def modules(self) -> list[str]:
        name_at = library()["bitkiln_checkpoint_module_name"]
        name_at.argtypes, name_at.restype = (c_void_p, c_int64), c_char_p
        names: list[str] = []
        while (name := name_at(self._handle, len(names))) is not None:
            names.append(os.fsdecode(name))
        return names

    @functools.cached_property
    def _quantized(self) -> frozenset[str]:
        return frozenset(self.modules)

    def linear(
        self,
        name: str,
        device: DeviceLike = "cpu",
        *,
        activations: str = "exact",
        batch_invariant: bool = False,
    ) -> Linear:
        """Reads one module, and packs it for `device`."""
        # Imported here and below, so that looking into a checkpoint does not wait for torch.
        from bitkiln._layout import Options
        from bitkiln._linear import Linear
        from bitkiln._views import usable_device

        target, options = usable_device(device), Options(activations, batch_invariant)
        return Linear._of(self._read(name), target, options, name)

    def __reduce__(self) -> tuple[type[Checkpoint], tuple[str]]:
        return Checkpoint, (self._path,)

    def __repr__(self) -> str:
        return f"bitkiln.Checkpoint({self._path!r})"

    def _read(
        self,
        module: str,
        in_features: int = 0,
        out_features: int = 0,
        without_codes: bool = False,
        cut: tuple[int, int, int] | None = None,
    ) -> Weight:
        """A size of 0 is whatever the checkpoint says. `cut` is a shard's dim, start and stop."""
        from bitkiln._weight import Weight

        name, shard = to_c_text(module), cut and (c_int64 * 3)(*cut)
        with naming(module):
            return Weight(
                _read(self._handle, name, in_features, out_features, without_codes, shard)
            )

    def _is_quantized(self, module: str) -> bool:
        return module in self._quantized

    def _module_bytes(self, module: str) -> int:
        return int(_module_bytes(self._handle, module))

    def _tensor_names(self, module: str | None = None) -> list[str]:
        """The full names of one module's tensors, or of all."""
        names: list[bytes] = []
        _tensor_names(self._handle, module, _Visit(names.append))
        return [os.fsdecode(name) for name in names]

    def _tensor(self, name: str) -> torch.Tensor:
        """A copy of a stored tensor."""
        from bitkiln._views import copy_of, stored_tensor

        return copy_of(stored_tensor(self._handle, name))
