"""A stored matrix, or some of its outputs, and the layer of a model that it is for."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence

import torch

from bitkiln._binding.views import bytes_of, stored_tensor
from bitkiln._binding.weight import Weight
from bitkiln._checkpoint import Checkpoint
from bitkiln._errors import FormatError, naming
from bitkiln.integrations.transformers._request import Scheme
from bitkiln.integrations.transformers._reshaping import select_outputs

EXPERT = re.compile(r"(?P<stack>.+)\.(?P<index>\d+)\.(?P<role>\w+)")


@dataclasses.dataclass(frozen=True)
class InStack:
    """Where an expert's dense matrix is, if the checkpoint has all the experts in one tensor."""

    weight: str
    bias: str | None
    expert: int
    outputs: slice

    def entry_of(self, checkpoint: Checkpoint, name: str) -> torch.Tensor:
        outline = checkpoint._outline(name)
        stored = bytes_of(stored_tensor(checkpoint._handle, name)).view(len(outline), -1)
        return stored[self.expert].clone().view(outline.dtype).view(outline.shape[1:])


@dataclasses.dataclass(frozen=True)
class Source:
    """Several sources with one name are joined, and several with one stored module split it."""

    name: str  # in the model; an expert that has no module of its own is "….experts.7.up_proj"
    stored: str  # in the checkpoint
    shape: tuple[int, int]  # [N, K] of the stored matrix
    has_bias: bool
    rounding: Scheme | None = None  # for a dense weight
    is_transposed: bool = False  # the dense weight is [K, N]
    cut: tuple[int, int, int] | None = None  # this process's share: dim, start, stop
    is_tied: bool = False  # a head that reads the embedding's tensor
    rows: Sequence[int] | None = None  # the stored outputs that the layer takes, unless all
    format: str = ""  # of a quantized layer that is stored by itself
    in_stack: InStack | None = None

    @property
    def target(self) -> str:
        """Its name in a checkpoint that is saved."""
        return self.name if self.is_tied else self.stored

    @property
    def taken_shape(self) -> tuple[int, int]:
        """Of what the layer takes, before any cut."""
        return self.shape if self.rows is None else (len(self.rows), self.shape[1])

    def tensor_names(self, checkpoint: Checkpoint) -> list[str]:
        """All the stored tensors that the weight is made from."""
        if self.rounding is None:
            return checkpoint._tensor_names(self.stored)
        if self.in_stack is not None:
            return [name for name in (self.in_stack.weight, self.in_stack.bias) if name]
        return [f"{self.stored}.{leaf}" for leaf in ("weight", "bias")[: 1 + self.has_bias]]

    def dense_weight(self, checkpoint: Checkpoint) -> torch.Tensor:
        """The stored matrix that is to be rounded, as [N, K]."""
        if (stack := self.in_stack) is not None:
            dense = stack.entry_of(checkpoint, stack.weight)
            return (dense.t() if self.is_transposed else dense)[stack.outputs]
        dense = checkpoint._tensor(f"{self.stored}.weight")
        dense = dense.t() if self.is_transposed else dense
        if dense.shape != self.shape:
            found = tuple(dense.shape)
            raise FormatError(f"{self.stored}: the weight is {found}, but must be {self.shape}")
        return dense

    def dense_bias(self, checkpoint: Checkpoint) -> torch.Tensor | None:
        """For the outputs that the layer takes."""
        if (stack := self.in_stack) is not None:
            return stack.entry_of(checkpoint, stack.bias)[stack.outputs] if stack.bias else None
        return self.taken(checkpoint._tensor(f"{self.stored}.bias")) if self.has_bias else None

    def taken(self, stored: torch.Tensor) -> torch.Tensor:
        return stored if self.rows is None else stored[list(self.rows)]

    def keep_solution(self, weight: Weight) -> None:
        """From now on the layer takes this, and its dense weight is not read."""
        if self.rounding is not None:
            self.rounding.solved[self.name, self.stored] = weight

    def weight(self, checkpoint: Checkpoint, without_codes: bool = False) -> Weight:
        """This process's share of what the layer takes, with the bias that the checkpoint has."""
        out_features, in_features = self.shape
        if self.rounding is None and self.rows is None:
            return checkpoint._read(self.stored, in_features, out_features, without_codes, self.cut)
        with naming(self.stored):
            if self.rounding is None:
                whole = checkpoint._read(self.stored, in_features, out_features, without_codes)
                weight = select_outputs(whole, self.rows or ())
            elif (self.name, self.stored) in self.rounding.solved:
                weight = self.rounding.solved[self.name, self.stored]
            else:
                dense = self.taken(self.dense_weight(checkpoint))
                weight = self.rounding.round(dense, self.dense_bias(checkpoint))
            return weight if self.cut is None else weight.shard(*self.cut)

    def read(self, checkpoint: Checkpoint, without_codes: bool = False) -> Weight:
        weight = self.weight(checkpoint, without_codes)
        bias = weight.bias()
        is_with_another_rank = self.cut is not None and self.cut[0] == 1 and self.cut[1] > 0
        if bias is None and self.has_bias and not is_with_another_rank:
            raise FormatError(f"the checkpoint has no tensor {self.stored}.bias")
        if bias is not None and not self.has_bias and not bias.any():
            return weight.with_bias(None)  # AutoGPTQ stores zeros for a layer without one
        return weight

    def estimated_bytes(self, checkpoint: Checkpoint) -> int:
        rows, columns = self.taken_shape
        if self.rounding is None:
            return checkpoint._summary(self.stored).nbytes * rows // self.shape[0]
        group = columns if self.rounding.group_size < 1 else self.rounding.group_size
        return int(rows * columns * (self.rounding.bits / 8 + 3 / group))


def read_joined(
    sources: Sequence[Source], checkpoint: Checkpoint, without_codes: bool = False
) -> Weight:
    parts = [source.read(checkpoint, without_codes) for source in sources]
    return parts[0] if len(parts) == 1 else Weight.concat(parts)
