"""The tensors of the checkpoint that is being saved, as the modules beside this one choose them."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import torch

from bitkiln._errors import Error
from bitkiln.integrations.transformers._saving._files import (
    LazyTensor,
    SourceReader,
    fingerprint_of,
)
from bitkiln.integrations.transformers._saving._names import Names, split_at_block, template_of
from bitkiln.integrations.transformers._saving._origin import Origin
from bitkiln.integrations.transformers._saving._rules import Rule, rules_of


@dataclasses.dataclass
class Entry:
    """Quantized tensors for one or more weights of the model."""

    members: list[str]
    tensors: dict[str, LazyTensor]
    rules: dict[str, Rule | None]  # for the modules that have a new name or new tensors
    moves: list[tuple[str, str]] = dataclasses.field(default_factory=list)


class Plan:
    def __init__(self, origin: Origin, prefix: str, model: Any) -> None:
        self.origin, self.names = origin, Names(origin, prefix, model)
        self._is_cast = model.dtype != origin.dtype
        self._transposed = set(map(template_of, origin.transposed))
        self._kinds = {template_of(piece.layer) for piece in origin.pieces}
        self._kinds |= {template_of(name) for bundle in origin.bundles for name in bundle.members}
        in_blocks = filter(split_at_block, origin.shapes)  # a tied head has no stored name either
        self._kinds |= {template_of(key).removesuffix(".weight") for key in in_blocks}
        config = getattr(model.config, "quantization_config", None)
        self._is_relabelled = isinstance(config, dict) and config != origin.quantization_config
        self.rules = rules_of(
            config if self._is_relabelled and config else origin.quantization_config
        )
        self.tensors: dict[str, LazyTensor] = {}
        self.quantized: set[str] = set()  # the model's layers and experts that are saved so
        self.dense_layers: list[str] = []  # by their saved names
        # The old and new stored name of each module whose tensors are copied.
        self.moves: list[tuple[str, str]] = []
        self.to_verify: set[str] = set()  # those of `quantized` that are not copied in place

    @functools.cached_property
    def source(self) -> SourceReader:
        return SourceReader(self.origin.files)

    def add(self, name: str, tensor: LazyTensor | torch.Tensor) -> None:
        new = tensor if isinstance(tensor, LazyTensor) else LazyTensor.of(tensor)
        old = self.tensors.setdefault(name, new)
        # Layers that were tied in the checkpoint share their stored names, and may still be equal.
        if old is not new and fingerprint_of(old.get()) != fingerprint_of(new.get()):
            raise Error(f"two tensors of the model would be saved as {name}")

    def add_entry(self, entry: Entry) -> None:
        for name, tensor in entry.tensors.items():
            self.add(name, tensor)
        for module, rule in entry.rules.items():
            self.rules.assign(module, rule)
        self.moves += entry.moves
        self.quantized.update(entry.members)
        self.to_verify.update(entry.members if entry.rules or self._is_relabelled else ())

    def is_foreign(self, layer: str) -> bool:
        """Whether a layer with no stored name is of a kind that the checkpoint did not have.

        It is saved under its own name. The others were split, joined or stacked.
        """
        return template_of(layer) not in self._kinds

    def add_dense_layer(self, module: str) -> None:
        """Other libraries go by the config alone, so it must exclude a newly dense layer."""
        origin, weight = self.origin, f"{module}.weight"
        self.dense_layers.append(module)
        if (
            weight not in origin.outlines
            or weight in origin.fingerprints
            or weight in origin.rounded
        ):
            self.rules.assign(module, None)

    def is_transposed(self, key: str) -> bool:
        """Whether the model's class keeps this weight as [K, N], as GPT-2 does."""
        return template_of(key) in self._transposed

    def as_stored(self, stored: str, tensor: torch.Tensor) -> LazyTensor:
        """Undoes the cast that loading made, if the tensor has not been trained or cast since."""
        outline = self.origin.outlines.get(stored)
        if self._is_cast or outline is None or outline.dtype == tensor.dtype:
            return LazyTensor.of(tensor)
        if outline.shape != tensor.shape or outline.dtype.itemsize == 1:
            return LazyTensor.of(tensor)

        def gives_the_tensor(candidate: torch.Tensor) -> bool:
            return torch.equal(candidate.to(tensor.dtype), tensor.cpu())

        original: torch.Tensor | None = tensor.to("cpu", outline.dtype)
        if (
            torch.promote_types(outline.dtype, tensor.dtype) != tensor.dtype
        ):  # the cast dropped bits
            original = self.source.read(stored, outline, gives_the_tensor)
        return LazyTensor.of(
            original if original is not None and gives_the_tensor(original) else tensor
        )

    def read_source(self, name: str) -> torch.Tensor | None:
        """A stored tensor, unless it has been lost or changed since the model was loaded."""
        if name in self.origin.held:
            return self.origin.held[name]
        wanted = self.origin.fingerprints[name]
        outline = self.origin.outlines[name]
        return self.source.read(name, outline, lambda tensor: fingerprint_of(tensor) == wanted)

    def copy_of(self, name: str) -> LazyTensor:
        def get() -> torch.Tensor:
            if (tensor := self.read_source(name)) is None:
                raise self.loss_of(name)
            return tensor

        return LazyTensor(self.origin.outlines[name], get)

    def loss_of(self, name: str) -> Error:
        return Error(
            f"{name} must be copied from {self.origin.files.paths[0].parent}, which has changed or "
            "gone since the model was loaded. Put the checkpoint back, or keep the model with "
            "torch.save(model), or call its dequantize() first"
        )
