"""A checkpoint's quantized modules, by the names that they have in vLLM's model."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from bitkiln._binding.weight import Weight
from bitkiln._checkpoint import Checkpoint
from bitkiln._errors import Error

# A shard's dim, start and stop.
Cut = tuple[int, int, int]
Rename = Callable[[str], str | None]

# Some models fuse these without declaring it.
_USUAL_FUSIONS = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
}


class Catalog:
    """Answers for a model that vLLM is building. `config` is the quantization config."""

    checkpoint: Checkpoint | None = None
    is_loaded = False  # a model has been loaded from it

    def __init__(self, config: dict[str, Any]) -> None:
        self.config = config
        self._renamings: list[Rename] = []

    def find(self, name: str) -> str | None:
        """The quantized module that has this name in vLLM's model, by its name in the files."""
        raise NotImplementedError

    def read(
        self, module: str, in_features: int, out_features: int, cut: Cut, outline: bool = False
    ) -> Weight:
        """An outline has the weight's format, but need not have its codes."""
        raise NotImplementedError

    def rename(self, rename_tensor: Rename) -> None:
        self._renamings.append(rename_tensor)

    def in_vllm(self, module: str) -> str | None:
        name: str | None = f"{module}."
        for rename in self._renamings:
            name = name and rename(name)
        return name and name.removesuffix(".")

    def modules_of(self, layer: str, fusions: Mapping[str, Sequence[str]]) -> list[str | None]:
        """Those whose outputs, in turn, are the layer's, with None for a dense one."""
        if module := self.find(layer):
            return [module]
        parent, dot, leaf = layer.rpartition(".")
        parts = {**_USUAL_FUSIONS, **fusions}.get(leaf, [leaf])
        return [self.find(parent + dot + part) for part in parts]


class StoredCatalog(Catalog):
    checkpoint: Checkpoint

    def __init__(self, path: str, only_outlines: bool) -> None:
        self.checkpoint, self._only_outlines = open_checkpoint(path), only_outlines
        super().__init__(self.checkpoint.config)
        self._index()

    def find(self, name: str) -> str | None:
        return self._stored.get(name)

    def read(
        self, module: str, in_features: int, out_features: int, cut: Cut, outline: bool = False
    ) -> Weight:
        without_codes = outline or self._only_outlines
        return self.checkpoint._read(module, in_features, out_features, without_codes, cut)

    def rename(self, rename_tensor: Rename) -> None:
        super().rename(rename_tensor)
        self._index()

    def _index(self) -> None:
        self._stored = {self.in_vllm(module): module for module in self.checkpoint.modules}


def open_checkpoint(path: str) -> Checkpoint:
    checkpoint = Checkpoint(path)
    checkpoint._check_nothing_is_left()
    if not checkpoint.modules:
        raise Error(f"{path} has no quantized layers; `bitkiln quantize` can make them")
    return checkpoint
