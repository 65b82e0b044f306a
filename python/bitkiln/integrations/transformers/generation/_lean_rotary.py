"""Attention whose rotary embedding takes four kernels for one token, and not ten."""

from __future__ import annotations

import functools
import types
from typing import Any

import torch

from bitkiln.integrations.transformers.generation._fused_blocks import fusing_class, original_class

_FUNCTION = "apply_rotary_pos_emb"
# These families' function of that name is Llama's. A test holds them to it.
PLAIN_ROTARY = frozenset(
    f"{family}Attention"
    for family in (
        *("Apertus", "Arcee", "Dots1", "Exaone4", "Gemma", "Gemma2", "Gemma3", "Granite"),
        *("GraniteMoe", "HunYuanDenseV1", "HunYuanMoEV1", "Lfm2", "Llama", "Ministral"),
        *("Ministral3", "Mistral", "Mixtral", "Olmoe", "Qwen2", "Qwen2Moe", "Qwen3", "Qwen3Moe"),
        *("SeedOss", "SmolLM3", "Starcoder2"),
    )
)


def rotate(
    queries: torch.Tensor, keys: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor
) -> tuple[torch.Tensor, ...]:
    """Takes [batch, heads, tokens, width], and the angles as [batch, tokens, width]."""
    # A forward makes `sin` once for all its layers, so the note on it lasts for one step.
    if (signed := getattr(sin, "_bitkiln_signed", None)) is None:
        first, second = sin.unsqueeze(1).chunk(2, -1)
        signed = vars(sin)["_bitkiln_signed"] = torch.cat([-first, second], -1)
    heads = torch.cat([queries, keys], 1)
    swapped = heads.unflatten(-1, (2, -1)).flip(-2).flatten(-2)
    rotated = torch.addcmul(heads * cos.unsqueeze(1), swapped, signed)
    return rotated.tensor_split([queries.shape[1]], 1)


@functools.cache
def _rotating_class(base: Any, forward: Any) -> Any:
    """A subclass with the same code, in which the function's name means rotate()."""
    names = forward.__globals__ | {_FUNCTION: rotate}
    code, defaults, cells = forward.__code__, forward.__defaults__, forward.__closure__
    own = types.FunctionType(code, names, forward.__name__, defaults, cells)
    own.__kwdefaults__ = forward.__kwdefaults__
    return type(base.__name__, (base,), {"forward": own})


def lean_class(module: Any) -> Any:
    """The class for this module's twin."""
    base = original_class(module)
    if base.__name__ not in PLAIN_ROTARY or _FUNCTION not in base.forward.__code__.co_names:
        return type(module)
    lean = _rotating_class(base, base.forward)
    return lean if type(module) is base else fusing_class(lean)
