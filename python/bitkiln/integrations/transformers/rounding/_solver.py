"""GPTQ (Frantar et al., 2022): each column's rounding error is made up for by the later columns.

Columns are taken in order of importance. Every group's grid is fixed beforehand, so the groups stay
consecutive and the result needs no permutation.
"""

from __future__ import annotations

import torch

from bitkiln._binding.machine import offer_nvrtc_of_wheels
from bitkiln._binding.rounding import BLOCK_COLUMNS, choose_grids, solve_columns, weight_of_codes
from bitkiln._binding.weight import Weight
from bitkiln.integrations.transformers._request import Scheme

# This share of the diagonal's mean is added to the diagonal, so that the Hessian factors.
_DAMPING = 0.01
# Few rows show correlations that are only chance, as an expert's often do. So the diagonal grows by
# this, times the columns per row. Without it, 256 rows gave SmolLM2's layers 1.6 times the error of
# plain rounding on other text. From 1 to 3 it gave 0.85 times, and with more rows 3 was best.
_SHRINKAGE = 3


def gram_matrix(rows: torch.Tensor) -> torch.Tensor:
    """rowsᵀ · rows, summed in float32."""
    if rows.is_cuda and rows.dtype in (torch.float16, torch.bfloat16):
        return torch.mm(rows.T, rows, out_dtype=torch.float32)
    rows = rows.float()
    return rows.T @ rows


def solve(weight: torch.Tensor, hessian: torch.Tensor, rows: int, scheme: Scheme) -> Weight | None:
    """`hessian` is the gram_matrix() of so many input rows. None if it does not factor."""
    order = hessian.diagonal().argsort(descending=True, stable=True)
    factor = _inverse_factor(hessian, order, rows)
    if factor is None:
        return None
    # An error costs what is left of it once the later columns have made up for it.
    importance = torch.empty_like(hessian[0]).index_copy_(0, order, factor.diagonal() ** -2)
    grids = choose_grids(weight, importance, scheme.bits, scheme.group_size, scheme.symmetric)
    scales, zeros = (table.to(weight.device, torch.float32).T.contiguous() for table in grids)
    group_size = scheme.group_size if scheme.group_size > 0 else len(order)
    group_of = (order // group_size).int()

    if weight.is_cuda:
        offer_nvrtc_of_wheels()
    work = weight.index_select(1, order).float()
    rounded, top_code = torch.empty_like(work), 2**scheme.bits - 1
    for start in range(0, len(order), BLOCK_COLUMNS):
        block, later = slice(start, start + BLOCK_COLUMNS), slice(start + BLOCK_COLUMNS, None)
        errors = torch.empty_like(work[:, block])
        inputs = work[:, block], factor[block, block], scales, zeros, group_of[block]
        solve_columns(*inputs, rounded[:, block], errors, None, top_code)
        work[:, later].addmm_(errors, factor[block, later], alpha=-1)
    if not rounded.isfinite().all():
        return None
    codes = rounded.div_(scales[group_of].T).round_().add_(zeros[group_of].T).to(torch.uint8)
    codes = codes.index_select(1, order.argsort())
    return weight_of_codes(codes, *grids, scheme.bits, scheme.group_size)


def _inverse_factor(hessian: torch.Tensor, order: torch.Tensor, rows: int) -> torch.Tensor | None:
    """The upper triangular U for which UᵀU is the inverse of the Hessian, damped and in order."""
    # The Cholesky factor of the reversed matrix is U's inverse, reversed.
    backwards = order.flip(0)
    damped = hessian[backwards[:, None], backwards].div_(hessian.diagonal().mean())
    damped.diagonal().mul_(1 + _SHRINKAGE * len(order) / rows).add_(_DAMPING)
    lower, failure = torch.linalg.cholesky_ex(damped)
    if failure or not lower.isfinite().all():
        return None
    identity = damped.zero_().fill_diagonal_(1)
    inverse: torch.Tensor = torch.linalg.solve_triangular(lower, identity, upper=False)
    return inverse.flip(0, 1).contiguous()
