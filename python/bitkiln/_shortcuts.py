"""Fewer kernels for one step of a Transformers model.

In a CUDA graph, a small kernel costs as much as reading several megabytes of weights.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from ctypes import c_float, c_int32, c_int64, c_void_p
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.compiler import is_compiling
from torch.nn import functional
from transformers import AttentionInterface

from bitkiln._native import function
from bitkiln._views import dtype_code

_ONE_QUERY_ATTENTION = "bitkiln_one_query"
# torch's fused attention gives a head to one SM, which beyond this many keys is the slower way.
_LONG_TEXT = 512
_WIDEST_NORM = 16384


def _one_query_attention(
    _module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor,
    scaling: float | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """The heads that share keys become rows of one query, so the cache is not copied for each."""
    batch, heads, _length, width = query.shape
    rows = query.reshape(batch, key.shape[1], -1, width)
    if key.shape[2] <= _LONG_TEXT * batch:
        output = functional.scaled_dot_product_attention(
            rows, key, value, attention_mask, scale=scaling
        )
    else:
        scale = width**-0.5 if scaling is None else scaling
        output = torch.add(attention_mask, rows @ key.mT, alpha=scale).softmax(-1) @ value
    return output.reshape(batch, 1, heads, -1), None


AttentionInterface.register(_ONE_QUERY_ATTENTION, _one_query_attention)


_gpu_rms_norm = function(
    "bitkiln_private_gpu_rms_norm",
    *(c_void_p, c_void_p, c_void_p, c_int32, c_int64, c_int64, c_float, c_int32, c_void_p),
)


def rms_norm(x: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
    """For a few rows on a GPU, torch's kernel takes as long as a whole linear layer."""
    width = x.shape[-1]
    fits = x.is_cuda and x.itemsize == 2 and width % 8 == 0 and width <= _WIDEST_NORM
    if not fits or (weight.dtype, weight.shape) != (x.dtype, (width,)) or is_compiling():
        return functional.rms_norm(x, weight.shape, weight, epsilon)
    x, weight = (
        t if t.is_contiguous() and t.data_ptr() % 16 == 0 else t.flatten().clone().view(t.shape)
        for t in (x, weight)
    )
    y, stream = x.new_empty(x.shape), torch.cuda.current_stream(x.device)
    arrays = x.data_ptr(), weight.data_ptr(), y.data_ptr(), dtype_code(x.dtype)
    _gpu_rms_norm(*arrays, x.numel() // width, width, epsilon, x.device.index, stream.cuda_stream)
    return y


def _one_kernel_norm(module: Any) -> Callable[[torch.Tensor], torch.Tensor] | None:
    """A fused form of the module, if it is an RMSNorm in the usual sense."""
    epsilon = getattr(module, "variance_epsilon", None)
    weight = getattr(module, "weight", None)
    if not type(module).__name__.endswith("RMSNorm") or epsilon is None or weight is None:
        return None
    if len(inspect.signature(module.forward).parameters) != 1:
        return None
    fused = functools.partial(rms_norm, weight=weight, epsilon=epsilon)
    probe = torch.linspace(-1, 3, weight.numel()).to(weight).view(1, 1, *weight.shape)
    expected = module(probe)
    agrees = expected.dtype == weight.dtype and torch.allclose(fused(probe), expected, 0.02, 1e-6)
    return fused if agrees else None


class _RotationAsProduct:
    """A model's rotary embedding of one position, as a matrix that all layers share."""

    def __init__(self, original: Callable[..., Any]) -> None:
        self._original = original
        self._cos: torch.Tensor | None = None
        self._matrix = torch.empty(0)
        self._agrees: bool | None = None  # with the original, on the first call

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        plain = len(arguments) == 4 and not keywords and not is_compiling()
        if plain and self._agrees is None:
            self._agrees = self._check(*arguments)
        if plain and self._agrees:
            return self._rotate(*arguments)
        return self._original(*arguments, **keywords)

    def _check(self, q: Any, k: Any, cos: Any, sin: Any) -> bool:
        if not (q.ndim == k.ndim == 4 and q.shape[2:] == k.shape[2:] == (1, q.shape[3])):
            return False
        pairs = zip(self._rotate(q, k, cos, sin), self._original(q, k, cos, sin), strict=True)
        return all(
            ours.dtype == theirs.dtype and (ours - theirs).norm() <= 0.02 * theirs.norm()
            for ours, theirs in pairs
        )

    def _rotate(self, q: Any, k: Any, cos: Any, sin: Any) -> tuple[torch.Tensor, ...]:
        batch, heads, _, width = q.shape
        if cos is not self._cos:
            identity = torch.eye(width, dtype=q.dtype, device=q.device)[None, :, None]
            rotated = self._original(identity, identity[:, :1], cos[:1], sin[:1])[0]
            self._cos, self._matrix = cos, rotated.reshape(width, width).to(q.dtype)
        are_one_tensor = (
            q.untyped_storage().data_ptr() == k.untyped_storage().data_ptr()
            and k.storage_offset() == q.storage_offset() + heads * width
            and (batch == 1 or q.stride(0) == k.stride(0))
            and q[0].is_contiguous()
            and k[0].is_contiguous()
        )
        if not are_one_tensor:
            return q @ self._matrix, k @ self._matrix
        both = q.as_strided((batch, heads + k.shape[1], width), (q.stride(0), width, 1))
        return tuple((both @ self._matrix).unsqueeze(2).split([heads, k.shape[1]], 1))


class Shortcuts:
    def __init__(self, model: Any) -> None:
        self._replacements: list[tuple[Any, str, Any]] = [
            (module, "forward", fused)
            for module in model.modules()
            if (fused := _one_kernel_norm(module))
        ]
        for code in {sys.modules[type(module).__module__] for module in model.modules()}:
            if original := getattr(code, "apply_rotary_pos_emb", None):
                self._replacements.append(
                    (code, "apply_rotary_pos_emb", _RotationAsProduct(original))
                )
        self._config = model.config.get_text_config(decoder=True)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Every row must be at the same position, and have one query."""
        with contextlib.ExitStack() as undo:
            for replacement in self._replacements:
                undo.enter_context(mock.patch.object(*replacement))
            if self._config._attn_implementation == "sdpa":
                undo.callback(setattr, self._config, "_attn_implementation", "sdpa")
                self._config._attn_implementation = _ONE_QUERY_ATTENTION
            yield
