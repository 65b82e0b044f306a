"""Reads tensors again from the files that a model was loaded from, and writes new files."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
import os
import resource
import weakref
from collections.abc import Callable, Iterable, Mapping
from ctypes import POINTER, c_char_p, c_int64, c_uint64, c_void_p
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_state_dict_into_shards_factory

from bitkiln._binding.native import Handle, function, to_c_text
from bitkiln._binding.views import View, dtype_code, host_tensor

_MAX_HEADER_BYTES = 100_000_000  # the limit of safetensors

fingerprint_at = function("bitkiln_private_fingerprint", c_void_p, c_int64, result=c_uint64)
_create = function(
    "bitkiln_private_safetensors_create",
    *(c_char_p, POINTER(c_char_p), POINTER(View), c_int64),
    result=c_void_p,
)
_append = function("bitkiln_private_safetensors_append", c_void_p, c_char_p, c_void_p, c_int64)
_finish = function("bitkiln_private_safetensors_finish", c_void_p)


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().cpu().resolve_neg().contiguous()


def fingerprint_of(tensor: torch.Tensor) -> int:
    host = _on_host(tensor)
    return int(fingerprint_at(host.data_ptr(), host.nbytes))


@dataclasses.dataclass(frozen=True, slots=True)
class Outline:
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclasses.dataclass(frozen=True, slots=True)
class LazyTensor:
    """A tensor that need not be in memory until it is written."""

    outline: Outline
    get: Callable[[], torch.Tensor]

    @staticmethod
    def of(tensor: torch.Tensor) -> LazyTensor:
        return LazyTensor(Outline(tensor.dtype, tuple(tensor.shape)), lambda: tensor)


class SourceFiles:
    """Keeps the files open, so that they can be read after they are moved, replaced or deleted.

    A pickle keeps only their paths. Nothing that is read is trusted: callers check it.
    """

    def __init__(self, paths: Iterable[Path], hold: bool = True) -> None:
        self.paths = [path.absolute() for path in paths]
        self.descriptors: list[int] = []
        weakref.finalize(self, _close, self.descriptors)
        # Holding thousands of shards open would leave the program no descriptors of its own.
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4
        for path in self.paths if hold else ():
            self.descriptors.append(os.open(path, os.O_RDONLY))
            if self.descriptors[-1] >= most:
                break

    def __reduce__(self) -> tuple[Any, ...]:
        return SourceFiles, (self.paths, False)


def _close(descriptors: list[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


class SourceReader:
    """Copies with pread, since a mapping of a file that has been cut short raises SIGBUS."""

    def __init__(self, files: SourceFiles) -> None:
        self._files = files  # keeps the descriptors open
        self._places: dict[str, list[tuple[int | Path, int, int]]] = {}
        # A save over the source may have put the same tensors into files of other names.
        folders = {path.parent for path in files.paths}
        present = [path for folder in folders for path in folder.glob("*.safetensors")]
        sources: list[int | Path] = [*files.descriptors, *present]
        for file in sources:
            with contextlib.suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
                self._add(file)

    def _add(self, file: int | Path) -> None:
        length = int.from_bytes(_read_into(bytearray(8), file, 0), "little")
        if length > _MAX_HEADER_BYTES:
            return
        for name, entry in dict(json.loads(_read_into(bytearray(length), file, 8))).items():
            if name != "__metadata__":
                start, end = map(int, entry["data_offsets"])
                self._places.setdefault(name, []).append((file, 8 + length + start, end - start))

    def read(
        self, name: str, outline: Outline, is_right: Callable[[torch.Tensor], bool]
    ) -> torch.Tensor | None:
        for file, offset, size in self._places.get(name, ()):
            if size != outline.nbytes:
                continue
            raw = host_tensor([size], torch.uint8)
            with contextlib.suppress(OSError, OverflowError):
                _read_into(raw.numpy(), file, offset)
                tensor = raw.view(outline.dtype) if size else raw.new_empty(0, dtype=outline.dtype)
                if is_right(tensor := tensor.reshape(outline.shape)):
                    return tensor
        return None


def _read_into(buffer: Any, file: int | Path, offset: int) -> Any:
    descriptor = file if isinstance(file, int) else os.open(file, os.O_RDONLY | os.O_NONBLOCK)
    try:
        rest = memoryview(buffer)
        while rest:
            if (count := os.preadv(descriptor, [rest], offset)) == 0:
                raise OSError("the file ends too soon")
            rest, offset = rest[count:], offset + count
    finally:
        if not isinstance(file, int):
            os.close(descriptor)
    return buffer


def write_weights(
    directory: Path, tensors: Mapping[str, LazyTensor], variant: str | None, max_shard_size: Any
) -> None:
    """Writes the files that Transformers would, with one tensor in memory at a time."""
    infix = f".{variant}" if variant else ""
    split = split_state_dict_into_shards_factory(
        dict(tensors),
        get_storage_size=lambda tensor: tensor.outline.nbytes,
        filename_pattern=f"model{infix}{{suffix}}.safetensors",
        max_shard_size=max_shard_size,
    )
    for file, names in split.filename_to_tensors.items():
        _write_file(directory / file, {name: tensors[name] for name in names})
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        text = json.dumps(index, indent=2, sort_keys=True) + "\n"
        (directory / f"model.safetensors.index{infix}.json").write_text(text)


def _write_file(path: Path, tensors: Mapping[str, LazyTensor]) -> None:
    views = []
    for name, tensor in tensors.items():
        dtype, shape = dtype_code(tensor.outline.dtype, name), tensor.outline.shape
        views.append(View(None, 0, 0, len(shape), dtype, (c_int64 * len(shape))(*shape), None))
    names = (c_char_p * len(views))(*map(to_c_text, tensors))
    pointer = _create(path, names, (View * len(views))(*views), len(views))
    file = Handle(pointer, "bitkiln_private_safetensors_free")
    for name, tensor in tensors.items():
        host = _on_host(tensor.get())
        _append(file, name, host.data_ptr(), host.nbytes)
    _finish(file)
