from __future__ import annotations

import ctypes
import dataclasses
import functools
import json
import os
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_void_p
from typing import TYPE_CHECKING, Any

from bitkiln._binding.native import Handle, function, library, to_c_text
from bitkiln._errors import naming

if TYPE_CHECKING:
    import torch

    from bitkiln._binding.views import DeviceLike
    from bitkiln._binding.weight import Weight
    from bitkiln._nn.linear import Linear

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
    POINTER(c_int64),
    result=c_void_p,
)
_gguf_file, _gguf_config = (
    function(f"bitkiln_private_checkpoint_gguf_{part}", c_void_p, result=c_char_p)
    for part in ("file", "config")
)
_tensor_names = function("bitkiln_private_checkpoint_tensor_names", c_void_p, c_char_p, _Visit)
_open_files = function(
    "bitkiln_private_checkpoint_open_files", c_char_p, POINTER(c_char_p), c_int64, result=c_void_p
)
_place = function("bitkiln_private_checkpoint_place", c_void_p, c_char_p, result=c_char_p)
_summary = function("bitkiln_private_checkpoint_summary", c_void_p, c_char_p, result=c_char_p)
_is_router, _may_stay_unused, _is_transform_tensor = (
    function(f"bitkiln_private_checkpoint_{question}", c_void_p, c_char_p, result=c_int32)
    for question in ("is_router", "may_stay_unused", "is_transform_tensor")
)
_check_nothing_is_left = function("bitkiln_private_checkpoint_check_nothing_is_left", c_void_p)
_check_is_plain_layer = function(
    "bitkiln_private_checkpoint_check_is_plain_layer", c_void_p, c_char_p
)


@dataclasses.dataclass(frozen=True)
class Place:
    """The dense tensor that a quantized module stands for."""

    dense_name: str
    expert: int
    experts: int  # 0 unless the tensor is a stack, of which the module is one entry
    is_transposed: bool  # its matrices are [K, N]


@dataclasses.dataclass(frozen=True)
class Summary:
    """What the headers tell of a quantized module. The features include any padding."""

    format: str
    out_features: int
    in_features: int
    nbytes: int  # about what it takes once it is packed
    has_bias: bool


class Checkpoint:
    """A quantized model on disk: its directory, or a safetensors or GGUF file.

    Only headers are read. `modules` names the quantized modules, and `config` is the quantization
    config.
    """

    __module__ = "bitkiln"

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._start(_open(to_c_text(path)), path, [])

    def _start(self, pointer: int, path: str | os.PathLike[str], files: list[str]) -> None:
        self._handle = Handle(pointer, "bitkiln_checkpoint_free")
        self._path, self._files = os.path.abspath(path), files
        self.config: dict[str, Any] = json.loads(_config(self._handle))

    @staticmethod
    def _of_files(directory: str | os.PathLike[str], files: list[str]) -> Checkpoint:
        """The model that just these files of the directory hold."""
        checkpoint = Checkpoint.__new__(Checkpoint)
        names = (c_char_p * len(files))(*map(to_c_text, files))
        checkpoint._start(_open_files(directory, names, len(files)), directory, files)
        return checkpoint

    @functools.cached_property
    def modules(self) -> list[str]:
        name_at = library()["bitkiln_checkpoint_module_name"]
        name_at.argtypes, name_at.restype = (c_void_p, c_int64), c_char_p
        names: list[str] = []
        while (name := name_at(self._handle, len(names))) is not None:
            names.append(os.fsdecode(name))
        return names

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
        from bitkiln._binding.views import usable_device
        from bitkiln._layout import Options
        from bitkiln._nn.linear import Linear

        target, options = usable_device(device), Options(activations, batch_invariant)
        _check_is_plain_layer(self._handle, to_c_text(name))
        return Linear._of(self._read(name), target, options, name)

    def __reduce__(self) -> tuple[Any, ...]:
        if self._files:
            return Checkpoint._of_files, (self._path, self._files)
        return Checkpoint, (self._path,)

    def __repr__(self) -> str:
        return f"bitkiln.Checkpoint({self._path!r})"

    @property
    def _gguf_file(self) -> str:
        """Empty unless the model is a GGUF file. Of a split one, the part that has the settings."""
        return os.fsdecode(_gguf_file(self._handle))

    def _gguf_model_config(self) -> dict[str, Any]:
        """What the config.json of a GGUF file's model would hold."""
        config: dict[str, Any] = json.loads(_gguf_config(self._handle))
        return config

    def _read(
        self,
        module: str,
        in_features: int = 0,
        out_features: int = 0,
        without_codes: bool = False,
        cut: tuple[int, int, int] | None = None,
    ) -> Weight:
        """A size of 0 is whatever the checkpoint says. `cut` is a shard's dim, start and stop."""
        from bitkiln._binding.weight import Weight

        name, shard = to_c_text(module), cut and (c_int64 * 3)(*cut)
        with naming(module):
            return Weight(
                _read(self._handle, name, in_features, out_features, without_codes, shard)
            )

    def _place(self, module: str) -> Place:
        return Place(**json.loads(_place(self._handle, module)))

    def _summary(self, module: str) -> Summary:
        return Summary(**json.loads(_summary(self._handle, module)))

    def _is_router(self, module: str) -> bool:
        return bool(_is_router(self._handle, module))

    def _may_stay_unused(self, name: str) -> bool:
        """Whether a stored tensor is on the list of those that cannot change the result."""
        return bool(_may_stay_unused(self._handle, name))

    def _transform_tensors(self) -> list[str]:
        """The matrices that layers share. Reading a layer takes in its own."""
        if not self.config.get("transform_config"):
            return []
        return [name for name in self._tensor_names() if _is_transform_tensor(self._handle, name)]

    def _check_nothing_is_left(self) -> None:
        """Refuses codes and scales that are part of no module that can be read."""
        _check_nothing_is_left(self._handle)

    def _tensor_names(self, module: str | None = None) -> list[str]:
        """The full names of one module's tensors, or of all."""
        names: list[bytes] = []
        _tensor_names(self._handle, module, _Visit(names.append))
        return [os.fsdecode(name) for name in names]

    def _outline(self, name: str) -> torch.Tensor:
        """A stored tensor's type and shape, on the meta device."""
        import torch

        from bitkiln._binding.views import _DTYPES, stored_outline

        view = stored_outline(self._handle, name)
        return torch.empty(view.shape[: view.ndim], dtype=_DTYPES[view.dtype], device="meta")

    def _tensor(self, name: str) -> torch.Tensor:
        """A copy of a stored tensor."""
        from bitkiln._binding.views import copy_of, stored_tensor

        return copy_of(stored_tensor(self._handle, name))
