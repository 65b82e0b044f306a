"""The transposes of the transforms around a layer's matrix, from the tables in its packed bytes."""

import math

import torch
import torch.nn.functional as F

from bitkiln._binding.layer_type import LayerType

_operators = torch.ops.bitkiln


class TransposedTransforms:
    """gradient @ weight is of_inputs(of_outputs(gradient) @ with_rotations(matrix)).

    `packed` is one weight, or a stack in which `ids` has the place of each row's.
    """

    def __init__(self, facts: LayerType, packed: torch.Tensor, ids: torch.Tensor | None) -> None:
        self._in_features, self._facts = facts.in_features, facts.expansion
        self._packed = packed
        # A row with no expert here meets no matrix, so any expert's scales will do.
        self._ids = None if ids is None else ids.clamp(0, len(packed) - 1)

    def of_outputs(self, gradient: torch.Tensor) -> torch.Tensor:
        rows = F.pad(gradient, (0, self._facts.channels - gradient.shape[-1]))
        rows = self._scaled(rows, self._facts.output_scales)
        return _transposed_hadamard(rows, self._facts.output_block).to(gradient.dtype)

    def with_rotations(self, matrices: torch.Tensor) -> torch.Tensor:
        """Rotations differ among experts, so they turn the matrix's rows, not the gradient's."""
        rounds, columns = self._facts.rotation_rounds, self._facts.columns
        if rounds == 0:
            return matrices
        pairs = self._table(self._facts.pairs, torch.int16, rounds, columns).flip(-2)
        turns = self._table(self._facts.cos_sin, torch.float32, rounds, columns // 2, 2).flip(-3)
        angles = -torch.atan2(turns[..., 1], turns[..., 0])
        group = self._facts.rotation_group
        if matrices.ndim == 2:
            turned: torch.Tensor = _operators.rotate(matrices, pairs, angles, None, group)
            return turned
        for matrix, own_pairs, own_angles in zip(matrices, pairs, angles, strict=True):
            matrix.copy_(_operators.rotate(matrix, own_pairs, own_angles, None, group))
        return matrices

    def of_inputs(self, product: torch.Tensor) -> torch.Tensor:
        rows = _transposed_hadamard(product, self._facts.input_block)
        rows = self._scaled(rows, self._facts.input_scales)
        return rows[..., : self._in_features].to(product.dtype)

    def _table(self, offset: int, dtype: torch.dtype, *shape: int) -> torch.Tensor:
        end = offset + math.prod(shape) * dtype.itemsize
        return self._packed[..., offset:end].view(dtype).view(*self._packed.shape[:-1], *shape)

    def _scaled(self, rows: torch.Tensor, offset: int) -> torch.Tensor:
        if offset < 0:
            return rows
        scales = self._table(offset, torch.float32, rows.shape[-1])
        return rows * (scales if self._ids is None else scales[self._ids])


def _transposed_hadamard(rows: torch.Tensor, block: int) -> torch.Tensor:
    if block == 0:
        return rows
    blocks: torch.Tensor = _operators.hadamard_rotation(rows.reshape(-1, block).contiguous(), True)
    return blocks.view(rows.shape)
