"""A stored matrix, or some of its outputs, and the layer of a model that it is for."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence

from bitkiln._binding.weight import Weight
from bitkiln._checkpoint import Checkpoint
from bitkiln._errors import FormatError, naming
from bitkiln.integrations.transformers._request import Rounding
from bitkiln.integrations.transformers._reshaping import select_outputs

EXPERT = re.compile(r"(?P<stack>.+)\.(?P<index>\d+)\.(?P<role>\w+)")


@dataclasses.dataclass(frozen=True)
class Source:
    """Several sources with one name are joined, and several with one stored module split it."""

    name: str  # in the model; an expert that has no module of its own is "….experts.7.up_proj"
    stored: str  # in the checkpoint
    shape: tuple[int, int]  # [N, K] of the stored matrix
    has_bias: bool
    rounding: Rounding | None = None  # for a dense weight
    is_transposed: bool = False  # the dense weight is [K, N]
    cut: tuple[int, int, int] | None = None  # this process's share: dim, start, stop
    is_tied: bool = False  # a head that reads the embedding's tensor
    rows: Sequence[int] | None = None  # the stored outputs that the layer takes, unless all
    format: str = ""  # of a quantized layer that is stored by itself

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
        return [f"{self.stored}.{leaf}" for leaf in ("weight", "bias")[: 1 + self.has_bias]]

    def whole(self, checkpoint: Checkpoint, without_codes: bool = False) -> Weight:
        """The stored matrix, with the bias that the checkpoint has."""
        if self.rounding is None:
            return checkpoint._read(self.stored, self.shape[1], self.shape[0], without_codes)
        dense = checkpoint._tensor(f"{self.stored}.weight")
        dense = dense.t() if self.is_transposed else dense
        with naming(self.stored):
            if dense.shape != self.shape:
                raise FormatError(f"the weight is {tuple(dense.shape)}, but must be {self.shape}")
            bias = checkpoint._tensor(f"{self.stored}.bias") if self.has_bias else None
            scheme = self.rounding.bits, self.rounding.group_size, self.rounding.symmetric
            return Weight.from_float(dense, bias, *scheme)

    def weight(self, checkpoint: Checkpoint, without_codes: bool = False) -> Weight:
        """This process's share of what the layer takes."""
        if self.rounding is None and self.rows is None:
            out_features, in_features = self.shape
            return checkpoint._read(self.stored, in_features, out_features, without_codes, self.cut)
        weight = self.whole(checkpoint, without_codes)
        with naming(self.stored):
            if self.rows is not None:
                weight = select_outputs(weight, self.rows)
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
