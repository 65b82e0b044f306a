"""Attention and MLP blocks that multiply their input by q, k and v, or gate and up, at once.

Such a block still runs Transformers' own forward. For the length of one call, that forward gets a
stand-in for `self`, whose projections hand out their shares of the one wide product.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from bitkiln._nn.fusion import Group
from bitkiln.integrations.transformers.generation._hooks import (
    has_global_hooks,
    is_any_intercepted,
    is_intercepted,
    is_known_code,
)

_QKV = ("q_proj", "k_proj", "v_proj")
_GATE_UP = ("gate_proj", "up_proj")
_DELTA_RULE = ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a")

# The forward of each of these classes passes one tensor, unchanged, to each of those children.
# A test holds the table against Transformers' source.
_WITH_ATTENTION_AND_MLP = (
    *("Cohere", "Cohere2", "Dots1", "Ernie4_5", "Ernie4_5_Moe", "Exaone4", "Gemma", "Gemma2"),
    *("Gemma3", "Glm4Moe", "Granite", "Helium", "HunYuanDenseV1", "HunYuanMoEV1", "Jamba", "Llama"),
    *("Llama4Text", "Ministral", "Ministral3", "Mistral", "Olmo", "Olmo2", "Olmo3", "Olmoe"),
    *("Qwen2", "Qwen2Moe", "Qwen2_5_VL", "Qwen3", "Qwen3Moe", "Qwen3Next", "Qwen3VLMoeText"),
    *("Qwen3VLText", "Qwen3_5", "Qwen3_5Moe", "SeedOss", "SmolLM3", "StableLm"),
)
_WITH_ATTENTION = (
    *("Apertus", "Arcee", "Glm", "Glm4", "GPTJ", "GptOss", "GraniteMoe", "GraniteMoeHybrid"),
    *("Lfm2", "MiniMaxM2", "Mixtral", "Nemotron", "OPT", "Phi", "Phimoe", "Qwen2VL", "Starcoder2"),
)
_WITH_MLP = ("DeepseekV2", "DeepseekV3")
FUSABLE_CHILDREN: dict[str, tuple[str, ...]] = {
    **{f"{family}Attention": _QKV for family in (*_WITH_ATTENTION_AND_MLP, *_WITH_ATTENTION)},
    **{f"{family}MLP": _GATE_UP for family in (*_WITH_ATTENTION_AND_MLP, *_WITH_MLP)},
    **{f"{family}GatedDeltaNet": _DELTA_RULE for family in ("Qwen3_5", "Qwen3_5Moe")},
}


def fusable_children(block: nn.Module) -> tuple[str, ...]:
    """The children that this block can multiply by at once, or any leading ones among them."""
    kind = original_class(block)
    is_known = kind.__module__.startswith("transformers.models.") and not is_intercepted(block)
    return FUSABLE_CHILDREN.get(kind.__name__, ()) if is_known else ()


def original_class(module: nn.Module) -> Any:
    return vars(type(module)).get("_unfused_class", type(module))


def adopt(block: nn.Module) -> None:
    names = fusable_children(block)
    if names and Group.leading([getattr(block, name) for name in names]):
        block.__class__ = fusing_class(original_class(block))


def release(block: nn.Module) -> None:
    block.__class__ = original_class(block)


class _StandIn:
    """A module as it is, but for some of its children."""

    def __init__(self, module: nn.Module, children: dict[str, Any]) -> None:
        # Finding the other children here spares a failed lookup for each, which is slow.
        for name, child in {"_module": module, **module._modules, **children}.items():
            object.__setattr__(self, name, child)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

    # A user's attention function is given the stand-in, and may keep notes on or under it.
    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._module, name, value)

    def __hash__(self) -> int:
        return hash(self._module)

    def __eq__(self, other: object) -> bool:
        return bool(other == self._module)


def _is_plain_lora(child: Any) -> bool:
    """PEFT's LoRA adds to what its base layer returns for the same input."""
    kind = type(child)
    is_lora = kind.__module__ == "peft.tuners.lora.layer" and kind.__name__ == "Linear"
    return is_lora and not child.lora_variant and not child.merged


def _undisturbed_group(children: list[Any]) -> Group | None:
    """The children's group, unless calling one of them might do more than multiply."""
    group = Group.leading([c.base_layer if _is_plain_lora(c) else c for c in children])
    if group is None or has_global_hooks():
        return None
    return None if is_any_intercepted(children[: len(group.parts)]) else group


class _Product:
    """The wide product of one call of a block, made when the block first asks for a share."""

    def __init__(self, group: Group, copies: bool) -> None:
        self._group, self._copies = group, copies
        self._input: torch.Tensor | None = None
        self._shares: list[torch.Tensor] = []

    def share(self, index: int, x: torch.Tensor) -> torch.Tensor:
        if x is not self._input:
            self._input, self._shares = x, self._group.multiply(x)
        share = self._shares[index]
        return share.clone(memory_format=torch.contiguous_format) if self._copies else share

    def in_place_of(self, child: Any, index: int) -> Callable[..., Any]:
        share = functools.partial(self.share, index)
        if _is_plain_lora(child):
            return functools.partial(type(child).forward, _StandIn(child, {"base_layer": share}))
        return share


@functools.cache
def fusing_class(base: Any) -> Any:
    names, known_forward = FUSABLE_CHILDREN[base.__name__], base.forward
    is_transformers_own = is_known_code(known_forward)

    def forward(self: Any, *arguments: Any, **keywords: Any) -> Any:
        children = [getattr(self, name) for name in names]
        is_known = is_transformers_own and base.forward is known_forward
        group = _undisturbed_group(children) if is_known else None
        if group is None:
            return base.forward(self, *arguments, **keywords)
        # A hook on a later child, such as the activation, expects a tensor of its own.
        product = _Product(group, copies=any(map(is_intercepted, self.children())))
        shares = {names[i]: product.in_place_of(children[i], i) for i in range(len(group.parts))}
        return known_forward(_StandIn(self, shares), *arguments, **keywords)

    def reduce(self: Any, _protocol: Any) -> tuple[Any, ...]:
        # A pickle holds its layers unfused, and so Transformers' own class.
        return object.__new__, (base,), self.__getstate__()

    def deep_copy(self: Any, memo: dict[int, Any]) -> Any:
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return twin

    members = {"forward": forward, "__reduce_ex__": reduce, "__deepcopy__": deep_copy}
    return type(base.__name__, (base,), {**members, "_unfused_class": base, "__module__": __name__})
