"""The scales of a quantized KV cache, from their names in a checkpoint to vLLM's attention."""

import re
from typing import Any

import torch
from torch import nn
from vllm.model_executor.model_loader.weight_utils import default_weight_loader
from vllm.v1.kv_cache_interface import is_quantized_kv_cache

from bitkiln._checkpoint import Checkpoint
from bitkiln._errors import Error
from bitkiln.integrations.vllm._catalog import Catalog

# Writers put a scale on the attention block, on its projection, or on vLLM's own `attn` within it.
_SPELLINGS = (
    r"\.(?:[qkv]+_proj\.|(?<=attn\.)attn\.)?(?P<of>[qkv]|kv|prob)_(?P<kind>scale|zero_point)",
    r"\.(?P<of>[qkv])_proj\.output_(?P<kind>scale|zero_point)",
    r"\.(?P<of>prob)_output_(?P<kind>scale)",
    r"\.(?P<of>[qkv])(?:_cache)?\.(?P<kind>scale)",
)
_PATTERNS = [re.compile(r"(?P<block>.+?)" + spelling) for spelling in _SPELLINGS]


def stored_scales(checkpoint: Checkpoint) -> dict[str, re.Match[str]]:
    names = set(checkpoint._tensor_names())
    return {
        name: match
        for name in names
        if name.endswith(("scale", "zero_point")) and f"{name}_max" not in names  # EXL2's q_scale
        for pattern in _PATTERNS
        if (match := pattern.fullmatch(name))
    }


def is_attention(layer: nn.Module) -> bool:
    return hasattr(layer, "kv_cache_dtype") and hasattr(layer, "_k_scale")


def has_quantized_cache(layer: nn.Module) -> bool:
    return is_attention(layer) and bool(is_quantized_kv_cache(layer.kv_cache_dtype))


class CacheScales:
    def __init__(self, model: nn.Module, catalog: Catalog) -> None:
        self._catalog = catalog
        self._layers: list[Any] = [layer for layer in model.modules() if is_attention(layer)]
        self._are_needed = any(map(has_quantized_cache, self._layers))

    def load(self, match: re.Match[str], value: torch.Tensor) -> bool:
        """False if the cache may need the scale, but this rank has no such attention layer."""
        if not self._are_needed:
            return True
        block = f"{self._catalog.in_vllm(match['block'])}."
        layers = [layer for layer in self._layers if f"{layer.layer_name}.".startswith(block)]
        for layer in filter(has_quantized_cache, layers):
            if match["kind"] == "zero_point":
                if value.float().any():
                    raise Error(f"{match[0]} is not zero, and vLLM's KV cache has no zero points")
                continue
            # vLLM copies k's scale to v if there is no other.
            scale: Any = getattr(
                layer, f"{'k' if match['of'] == 'kv' else match['of']}_scale", None
            )
            if scale is None or len(layers) > 1:
                raise Error(
                    f"vLLM's model has no place for {match[0]}, which its {layer.kv_cache_dtype} "
                    "KV cache needs. Use --kv-cache-dtype bfloat16 or float16"
                )
            getattr(scale, "weight_loader", default_weight_loader)(scale, value.float())
        return bool(layers)
