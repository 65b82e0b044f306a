"""What a model remembers of its checkpoint. It is plain data, which pickles of the model hold."""

from __future__ import annotations

import dataclasses
import pickle
from collections.abc import Sequence
from typing import Any

import torch

from bitkiln.integrations.transformers._saving._detaching import Stamps
from bitkiln.integrations.transformers._saving._files import Outline, SourceFiles


@dataclasses.dataclass(frozen=True)
class Member:
    """A weight of the model, as it was when loaded."""

    fingerprint: int
    bias: torch.Tensor | None = None


@dataclasses.dataclass(frozen=True)
class Bundle:
    """Stored tensors, and all the weights that were made from them.

    Usually that is one module and one layer. A stored module that was split, or a stack of experts,
    has several members, and a layer that was joined has several modules.
    """

    tensors: tuple[str, ...]
    modules: tuple[str, ...]
    # By the name of a packed layer or expert, or by the key of a parameter that was made dense.
    members: dict[str, Member]
    is_plain: bool  # one packed layer, whose tensors all begin with the name of one module


@dataclasses.dataclass(frozen=True)
class Piece:
    """Outputs of a stored module that Transformers splits, joins or reorders as it loads."""

    module: str
    rows: Sequence[int]  # of the module
    layer: str  # or expert, which has them as consecutive outputs
    start: int


@dataclasses.dataclass(frozen=True)
class Origin:
    quantization_config: dict[str, Any]
    files: SourceFiles = dataclasses.field(default_factory=lambda: SourceFiles(()))
    # The text of config.json, and of the files that repeat its quantization config.
    configs: dict[str, str] = dataclasses.field(default_factory=dict)

    outlines: dict[str, Outline] = dataclasses.field(default_factory=dict)  # of every stored tensor
    fingerprints: dict[str, int] = dataclasses.field(default_factory=dict)  # of those to be copied
    bundles: tuple[Bundle, ...] = ()
    unused: tuple[str, ...] = ()  # stored tensors that the model has no place for
    has_unused_layers: bool = False  # some of those are quantized
    transform_tensors: frozenset[str] = frozenset()  # those that only quantized layers need
    held: dict[str, torch.Tensor] = dataclasses.field(default_factory=dict)  # the smallest of them

    # From a key of the model to its stored name. A packed layer goes by the key of its `weight`.
    names: dict[str, str] = dataclasses.field(default_factory=dict)
    pieces: tuple[Piece, ...] = ()
    rounded: frozenset[str] = frozenset()  # stored weights that were dense, and are packed
    transposed: frozenset[str] = frozenset()  # keys of weights that the model's class has as [K, N]
    shapes: dict[str, tuple[int, ...]] = dataclasses.field(default_factory=dict)
    dtype: torch.dtype | None = None
    offloaded_from: Stamps = dataclasses.field(default_factory=dict)
    is_dequantized: bool = False

    def __deepcopy__(self, memo: dict[int, Any]) -> Origin:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # As bytes, its many small tensors are not moved by torch.load's map_location, and do not
        # each take a descriptor on their way to a spawned process.
        return _unpickled, (pickle.dumps(vars(self)),)


def _unpickled(fields: bytes) -> Origin:
    return Origin(**pickle.loads(fields))
