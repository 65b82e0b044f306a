"""A checkpoint's quantized modules, by the names that they have in vLLM's model."""

from collections.abc import Callable, Mapping, Sequence

from bitkiln._checkpoint import Checkpoint
from bitkiln._errors import Error, FormatError

# Some models fuse these without declaring it.
_USUAL_FUSIONS = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
}


class Catalog:
    def __init__(self, path: str) -> None:
        self.checkpoint = Checkpoint(path)
        if not self.checkpoint.modules:
            raise Error(f"{path} has no quantized layers; `bitkiln quantize` can make them")
        self._stored = {module: module for module in self.checkpoint.modules}

    def rename(self, rename_tensor: Callable[[str], str | None]) -> None:
        renamed = ((rename_tensor(f"{name}."), stored) for name, stored in self._stored.items())
        self._stored = {name.removesuffix("."): stored for name, stored in renamed if name}

    def stored(self, name: str) -> str:
        if name not in self._stored:
            raise FormatError(f"{self.checkpoint._path} has no quantized module for {name}")
        return self._stored[name]

    def modules_of(self, layer: str, fusions: Mapping[str, Sequence[str]]) -> list[str]:
        """Those whose outputs, in turn, are the layer's. None if it is dense."""
        if layer in self._stored:
            return [self._stored[layer]]
        parent, dot, leaf = layer.rpartition(".")
        parts = [parent + dot + part for part in {**_USUAL_FUSIONS, **fusions}.get(leaf, ())]
        dense = [part for part in parts if part not in self._stored]
        if dense == parts:
            return []
        if dense:
            raise FormatError(f"vLLM fuses {', '.join(parts)}, but {dense[0]} is not quantized")
        return [self._stored[part] for part in parts]

    def has_experts(self, stack: str) -> bool:
        first = f"{stack}.0."
        return any(name.startswith(first) for name in self._stored)
