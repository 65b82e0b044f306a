"""Products with the transpose of a packed weight. Any rounding of activations counts as none."""

import torch
import torch.nn.functional as F

from bitkiln._binding.layer_type import LayerType
from bitkiln._binding.native import operators_library
from bitkiln._nn.transposed_transforms import TransposedTransforms

# Experts are expanded in batches of at most this size, unless one alone is larger.
_EXPANDED_BYTES = 1 << 30
# torch's grouped product needs rows of whole multiples of 16 bytes.
_ROW_MULTIPLE = 8

operators_library()

expand = torch.ops.bitkiln.expand.default._op


def input_gradient(gradient: torch.Tensor, packed: torch.Tensor, layer_type: int) -> torch.Tensor:
    """gradient @ weight."""
    facts = LayerType.with_id(layer_type)
    if torch.is_autocast_enabled(facts.device_type):
        with torch.autocast(facts.device_type, enabled=False):
            return input_gradient(gradient, packed, layer_type)
    if packed.is_cpu:
        # In float32, since most CPUs multiply narrower types far more slowly.
        dense = facts.unpack(packed).dequantize(torch.float32)
        return (gradient.float() @ dense).to(gradient.dtype).contiguous()
    return _expanded_product(gradient, packed, facts).contiguous()


def _expanded_product(
    gradient: torch.Tensor, packed: torch.Tensor, facts: LayerType, ids: torch.Tensor | None = None
) -> torch.Tensor:
    """With one weight or, given `ids`, with each row's own of a stack."""
    dense: torch.Tensor = expand(packed, gradient, facts.id)
    if not facts.expansion.has_transforms:
        return gradient @ dense if ids is None else routed_product(gradient, ids, dense)
    transforms = TransposedTransforms(facts, packed, ids)
    rows, dense = transforms.of_outputs(gradient), transforms.with_rotations(dense)
    return transforms.of_inputs(rows @ dense if ids is None else routed_product(rows, ids, dense))


def experts_input_gradient(
    gradient: torch.Tensor, ids: torch.Tensor, packed: torch.Tensor, layer_type: int
) -> torch.Tensor:
    """[M, top_k, N] -> [M, top_k, K]."""
    facts = LayerType.with_id(layer_type)
    result = gradient.new_zeros((*ids.shape, facts.in_features))
    if gradient.is_cpu:
        for expert in ids[ids >= 0].unique().tolist():
            routed = ids == expert
            weight = packed[expert, : facts.nbytes]
            result[routed] = input_gradient(gradient[routed], weight, layer_type)
        return result
    count = max(1, _EXPANDED_BYTES // (2 * facts.in_features * facts.out_features))
    for first in range(0, len(packed) if ids.numel() else 0, count):
        stack = packed[first : first + count].to(gradient.device)
        result += _expanded_product(gradient, stack, facts, ids - first)
    return result


def routed_product(rows: torch.Tensor, ids: torch.Tensor, matrices: torch.Tensor) -> torch.Tensor:
    """rows[m, j] @ matrices[ids[m, j]], or zeros if there is no such matrix. No id is read back."""
    count, height, width = matrices.shape
    keys, order = ids.where(ids >= 0, count).flatten().sort()
    each = torch.arange(count, dtype=keys.dtype, device=keys.device)
    ends = torch.searchsorted(keys, each, right=True, out_int32=True)
    left = rows.flatten(0, 1)[order]
    if height % _ROW_MULTIPLE or width % _ROW_MULTIPLE:
        left = F.pad(left, (0, -height % _ROW_MULTIPLE))
        matrices = F.pad(matrices, (0, -width % _ROW_MULTIPLE, 0, -height % _ROW_MULTIPLE))
    # The rows beyond the last end are left uninitialised.
    products = F.grouped_mm(left, matrices, offs=ends)[:, :width].where(keys[:, None] < count, 0)
    return torch.empty_like(products).index_copy_(0, order, products).view(*ids.shape, width)
