"""The operators of GPTQModel's 4-bit CPU kernel.

Its Python code also reads and writes their layout, uint8 [N/32, K/2, 16, 2] seen as [N, K/2], in
which a byte has outputs n and n + 16 of one input. So a product keeps a packed copy of the weight.
"""

from collections.abc import Callable
from ctypes import c_int64, c_uint64, c_void_p
from typing import Any

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from bitkiln._binding.native import function
from bitkiln._errors import Error
from bitkiln._nn.linear import Linear
from bitkiln.integrations.gptqmodel._defining import define, expect

_BLOCK = 32  # outputs
_PLAIN_ORDER, _AWQ_ORDER = tuple(range(8)), (0, 4, 1, 5, 2, 6, 3, 7)
_SIZES = "int out_features, int in_features) -> Tensor[]"

_fingerprint = function("bitkiln_private_fingerprint", c_void_p, c_int64, result=c_uint64)
_copies = WeakTensorKeyDictionary()


def define_operators(namespace: str) -> None:
    define(
        namespace,
        {
            "gemm_int4_qzero_group_scaled_cpu_forward(Tensor input, Tensor weight, Tensor zeros, "
            "Tensor absmax, int blocksize, Tensor? bias=None) -> Tensor": _gemm,
            f"pack_gptq_int4(Tensor qweight, Tensor qzeros, Tensor ret_idx, {_SIZES}": _pack_gptq,
            f"pack_awq_int4(Tensor qweight, Tensor qzeros, {_SIZES}": _pack_awq,
            "qqq_int4(Tensor input, Tensor weight, Tensor scales, int group_size) -> Tensor": _qqq,
        },
    )


def _nibbles(words: torch.Tensor, order: tuple[int, ...]) -> torch.Tensor:
    """int32 [rows, n] as uint8 [rows, 8n]."""
    pairs = words.contiguous().view(torch.uint8)
    fields = torch.stack([pairs & 15, pairs >> 4], -1)
    return fields.view(len(words), -1, 8)[..., order].flatten(1)


def _packed(codes: torch.Tensor) -> torch.Tensor:
    outputs, inputs = codes.shape
    halves = codes.reshape(-1, 2, _BLOCK // 2, inputs // 2, 2)
    return (halves[:, 0] | halves[:, 1] << 4).transpose(1, 2).reshape(outputs, -1).contiguous()


def _unpacked(weight: torch.Tensor) -> torch.Tensor:
    """int8 [N, K], from -8 to 7."""
    pairs = weight.reshape(-1, weight.shape[1], _BLOCK // 2, 2).transpose(1, 2)
    return torch.cat([pairs & 15, pairs >> 4], 1).reshape(len(weight), -1).view(torch.int8) - 8


def _check_sizes(outputs: int, inputs: int, group_size: int) -> None:
    if (
        min(outputs, inputs, group_size) < 1
        or outputs % _BLOCK
        or inputs % 2
        or inputs % group_size
    ):
        raise Error(
            f"the weight has {outputs} outputs and {inputs} inputs in groups of {group_size}, but "
            f"needs a multiple of {_BLOCK} outputs, and an even number of inputs in whole groups"
        )


def _zeros_of(qzeros: torch.Tensor, outputs: int, inputs: int, order: tuple[int, ...]) -> Any:
    _check_sizes(outputs, inputs, 1)
    expect("qzeros", qzeros, (*qzeros.shape[:1], outputs // 8), torch.int32)
    return _nibbles(qzeros, order)


def _pack_gptq(
    qweight: torch.Tensor, qzeros: torch.Tensor, ret_idx: torch.Tensor, outputs: int, inputs: int
) -> list[torch.Tensor]:
    zeros = _zeros_of(qzeros, outputs, inputs, _PLAIN_ORDER)
    _check_sizes(outputs, inputs, 8)
    expect("qweight", qweight, (inputs // 8, outputs), torch.int32)
    codes = _nibbles(qweight.T, _PLAIN_ORDER)
    if ret_idx.numel() > 0:
        expect("ret_idx", ret_idx, (inputs,), torch.int32)
        codes = codes.index_select(1, ret_idx)
    return [_packed(codes), zeros]


def _pack_awq(
    qweight: torch.Tensor, qzeros: torch.Tensor, outputs: int, inputs: int
) -> list[torch.Tensor]:
    zeros = _zeros_of(qzeros, outputs, inputs, _AWQ_ORDER)
    expect("qweight", qweight, (inputs, outputs // 8), torch.int32)
    return [_packed(_nibbles(qweight, _AWQ_ORDER).T), zeros]


def _copy_of(weight: torch.Tensor, tables: list[torch.Tensor], make: Callable[[], Any]) -> Any:
    """It lives as long as `weight`. Any argument may change in place, so each call hashes them."""
    arguments = [each.contiguous() for each in (weight, *tables)]
    key = [(each.shape, _fingerprint(each.data_ptr(), each.nbytes)) for each in arguments]
    known = _copies.get(weight)
    if known is None or known[0] != key:
        known = _copies[weight] = key, make()
    return known[1]


def _check_operands(
    x: torch.Tensor,
    dtype: torch.dtype,
    weight: torch.Tensor,
    group_size: int,
    *tables: torch.Tensor,
) -> tuple[int, int]:
    """Returns the shape of a table with an entry for each group and output."""
    if not all(each.is_cpu for each in (x, weight, *tables)):
        raise Error("every tensor must be on the CPU")
    if x.ndim != 2 or x.dtype != dtype:
        raise Error(f"input is {x.dtype} {list(x.shape)}, but must be a matrix of {dtype}")
    expect("weight", weight, (*weight.shape[:1], x.shape[1] // 2), torch.uint8)
    _check_sizes(len(weight), x.shape[1], group_size)
    return x.shape[1] // group_size, len(weight)


def _gemm(
    x: torch.Tensor,
    weight: torch.Tensor,
    zeros: torch.Tensor,
    scales: torch.Tensor,
    group_size: int,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    per_group = _check_operands(x, torch.bfloat16, weight, group_size, zeros, scales)
    expect("zeros", zeros, per_group, torch.uint8)
    expect("absmax", scales, per_group, torch.float32)
    if bias is not None:
        expect("bias", bias, (len(weight),), torch.float32)

    def make_layer() -> Linear:
        scheme = {"num_bits": 4, "symmetric": False, "group_size": group_size}
        groups = {"all": {"targets": ["Linear"], "weights": scheme}}
        tensors = {
            "weight": _unpacked(weight),
            "weight_scale": scales.T.contiguous(),
            "weight_zero_point": zeros.T.contiguous().view(torch.int8) - 8,
        }
        config = {"quant_method": "compressed-tensors", "config_groups": groups}
        return Linear.from_tensors(tensors, config)

    layer: Linear = _copy_of(weight, [zeros, scales], make_layer)
    return layer._multiply(x, bias)


def _qqq(
    x: torch.Tensor, weight: torch.Tensor, scales: torch.Tensor, group_size: int
) -> torch.Tensor:
    """The exact product of two matrices of int8, as float32."""
    per_group = _check_operands(x, torch.int8, weight, group_size, scales)
    if scales.numel() > 0 or per_group[0] > 1:
        expect("scales", scales, per_group, torch.float32)

    def make_bytes() -> torch.Tensor:
        codes = _unpacked(weight).T
        if scales.numel() == 0:
            return (codes * 16).contiguous()
        scaled = codes.reshape(len(scales), group_size, -1) * scales[:, None]
        return scaled.round().clamp(-128, 127).to(torch.int8).flatten(0, 1).contiguous()

    return torch._int_mm(x.contiguous(), _copy_of(weight, [scales], make_bytes)).float()
