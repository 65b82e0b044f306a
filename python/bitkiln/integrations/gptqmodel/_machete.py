"""Machete's queries and wrappers. A weight's type may be one of ours or one of GPTQModel's."""

from dataclasses import dataclass
from typing import Any

import torch

from bitkiln import extensions
from bitkiln._binding.views import DeviceLike
from bitkiln.integrations.gptqmodel import _hosts
from bitkiln.integrations.gptqmodel._availability import clear, prewarm, why_unavailable
from bitkiln.jit._bridge import InvalidValue

_BLOCK_INPUTS, _BLOCK_OUTPUTS = 64, 128
_WORD_BITS = 32


@dataclass(frozen=True)
class UnsignedType:
    """A code stands for its value less `bias`."""

    size_bits: int
    bias: int = 0

    @property
    def id(self) -> int:
        # The fields of the mantissa's width and the bias; all integers claim IEEE's NaN.
        return self.size_bits << 8 | self.bias << 17 | 1 << 50


class scalar_types:
    uint4 = UnsignedType(4)
    uint8 = UnsignedType(8)
    uint4b8 = UnsignedType(4, 8)
    uint8b128 = UnsignedType(8, 128)


def machete_extension_available() -> bool:
    return extensions.is_available("machete")


def machete_extension_error() -> str:
    return why_unavailable("machete")


def machete_runtime_available(device: DeviceLike | None = None) -> bool:
    return not machete_runtime_error(device)


def machete_runtime_error(device: DeviceLike | None = None) -> str:
    return _hosts.machete_on(device) or machete_extension_error()


def prewarm_machete_extension() -> bool:
    return prewarm("machete")


def clear_machete_extension_cache() -> None:
    clear("machete")


def query_machete_supported_quant_types(zero_points: bool) -> list[UnsignedType]:
    if zero_points:
        return [scalar_types.uint4, scalar_types.uint8]
    return [scalar_types.uint4b8, scalar_types.uint8b128]


def query_machete_supported_act_types(zero_points: bool) -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def query_machete_supported_group_sizes(act_type: torch.dtype) -> list[int]:
    return [-1, 64, 128] if act_type in (torch.float16, torch.bfloat16) else [-1, 128]


def check_machete_supports_shape(in_features: int, out_features: int) -> tuple[bool, str | None]:
    if in_features % _BLOCK_INPUTS != 0:
        return False, f"in_features is {in_features}, which is not divisible by {_BLOCK_INPUTS}"
    if out_features % _BLOCK_OUTPUTS != 0:
        return False, f"out_features is {out_features}, which is not divisible by {_BLOCK_OUTPUTS}"
    return True, None


def machete_prepack_B(
    weight: torch.Tensor, a_type: torch.dtype, b_type: Any, group_scales_type: torch.dtype | None
) -> Any:
    prepack = extensions.op("machete", "machete_prepack_B")
    return prepack(weight, a_type, b_type.id, group_scales_type)


def machete_supported_schedules(
    a_type: torch.dtype,
    b_type: Any,
    group_scales_type: torch.dtype | None = None,
    group_zeros_type: torch.dtype | None = None,
    channel_scales_type: torch.dtype | None = None,
    token_scales_type: torch.dtype | None = None,
    out_type: torch.dtype | None = None,
) -> Any:
    scales = group_scales_type, group_zeros_type, channel_scales_type, token_scales_type
    schedules = extensions.op("machete", "machete_supported_schedules")
    return schedules(a_type, b_type.id, *scales, out_type)


def machete_mm(
    *,
    a: torch.Tensor,
    b_q: torch.Tensor,
    b_type: Any,
    b_group_scales: torch.Tensor | None = None,
    b_group_zeros: torch.Tensor | None = None,
    b_group_size: int | None = None,
    b_channel_scales: torch.Tensor | None = None,
    a_token_scales: torch.Tensor | None = None,
    out_type: torch.dtype | None = None,
    schedule: str | None = None,
) -> Any:
    scales = b_group_scales, b_group_zeros, b_group_size, b_channel_scales, a_token_scales
    return extensions.op("machete", "machete_mm")(a, b_q, b_type.id, out_type, *scales, schedule)


def _slots(qtype: Any, device: torch.device) -> tuple[torch.Tensor, int]:
    """Where each code of a word starts, and the mask of one."""
    bits = qtype.size_bits
    starts = torch.arange(_WORD_BITS // bits, dtype=torch.int32, device=device) * bits
    return starts, (1 << bits) - 1


def pack_quantized_values_into_int32(
    tensor: torch.Tensor, qtype: Any, packed_dim: int = 0
) -> torch.Tensor:
    """Consecutive codes along `packed_dim` share a word, the first in its lowest bits."""
    starts, mask = _slots(qtype, tensor.device)
    if (length := tensor.shape[packed_dim]) % len(starts) != 0:
        raise InvalidValue(f"{length} codes do not fill whole words of {len(starts)}")
    codes = tensor.movedim(packed_dim, -1).int().unflatten(-1, (length // len(starts), len(starts)))
    return torch.sum((codes & mask) << starts, -1, dtype=torch.int32).movedim(-1, packed_dim)


def unpack_quantized_values_into_int32(
    tensor: torch.Tensor, qtype: Any, packed_dim: int = 0
) -> torch.Tensor:
    """The raw, unsigned codes."""
    starts, mask = _slots(qtype, tensor.device)
    codes = tensor.movedim(packed_dim, -1).unsqueeze(-1) >> starts & mask
    return codes.flatten(-2).movedim(-1, packed_dim)
