"""The steps of rounding a model: the choice of layers, their grids, and GPTQ's columns."""

from __future__ import annotations

import enum
import json
from collections.abc import Mapping
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_void_p
from typing import Any

import torch

from bitkiln._binding.native import Handle, function
from bitkiln._binding.threads import torch_threads
from bitkiln._binding.views import View, host_tensor, host_view, strided_view
from bitkiln._binding.weight import Weight

BLOCK_COLUMNS = 128  # the most that solve_columns() takes

_choose_layers = function(
    "bitkiln_private_choose_layers", c_void_p, c_char_p, c_char_p, result=c_char_p
)
_choose_grids = function(
    "bitkiln_private_choose_grids",
    *(POINTER(View), POINTER(View), c_int32, c_int64, c_int32, c_void_p, c_void_p),
)
_weight_of_codes = function(
    "bitkiln_private_weight_of_codes", *[POINTER(View)] * 3, c_int32, c_int64, result=c_void_p
)
_solve_columns = function(
    "bitkiln_private_solve_columns", *[POINTER(View)] * 8, c_int32, c_void_p, c_void_p
)


class Kind(enum.IntEnum):
    """Candidate::Kind of src/quantize/layer_choice.hpp."""

    OTHER = 0
    LINEAR = 1
    REQUIRED = 2


Candidates = dict[str, tuple[Kind, int, int]]  # with their outputs and inputs


def choose_layers(
    checkpoint: Handle | None, candidates: Candidates, settings: Mapping[str, Any]
) -> Any:
    return json.loads(_choose_layers(checkpoint, json.dumps(candidates), json.dumps(settings)))


def choose_grids(
    matrix: torch.Tensor, importance: torch.Tensor, bits: int, group_size: int, symmetric: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """The scales and zero points [N, groups] with the least error, on the CPU."""
    rows, columns = matrix.shape
    shape = rows, -(-columns // group_size) if group_size > 0 else 1
    scales, zeros = host_tensor(shape, torch.float32), host_tensor(shape, torch.uint8)
    views = host_view(matrix, "the weight"), host_view(importance, "the importance")
    _choose_grids(*views, bits, group_size, symmetric, scales.data_ptr(), zeros.data_ptr())
    return scales, zeros


def weight_of_codes(
    codes: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor, bits: int, group_size: int
) -> Weight:
    views = (host_view(tensor, "a table") for tensor in (codes, scales, zeros))
    return Weight(_weight_of_codes(*views, bits, group_size))


def solve_columns(
    work: torch.Tensor,
    factor: torch.Tensor,
    scales: torch.Tensor,
    zeros: torch.Tensor,
    group_of: torch.Tensor,
    rounded: torch.Tensor,
    errors: torch.Tensor,
    losses: torch.Tensor | None,
    top_code: int,
) -> None:
    """On the tensors' own device. src/backend/column_block.hpp describes them."""
    tensors = work, factor, scales, zeros, group_of.contiguous(), rounded, errors, losses
    views = [None if tensor is None else strided_view(tensor) for tensor in tensors]
    stream = torch.cuda.current_stream(work.device).cuda_stream if work.is_cuda else None
    _solve_columns(*views, top_code, stream, torch_threads())
