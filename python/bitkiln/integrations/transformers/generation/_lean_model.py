"""A twin of a model that needs fewer kernels for one token.

In a CUDA graph, a small kernel costs as much as reading several megabytes of weights. The twin
shares every tensor with the model, which is left as it is.
"""

from __future__ import annotations

import copy
import functools
import warnings
from ctypes import c_float, c_int32, c_int64, c_void_p
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from transformers import AttentionInterface, PreTrainedConfig
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from bitkiln._binding.native import function
from bitkiln._binding.views import dtype_code
from bitkiln._errors import Error
from bitkiln._nn.packed import PackedModule
from bitkiln.integrations.transformers.generation._lean_rotary import lean_class

# These compute weight · x / sqrt(mean(x²) + variance_epsilon). A test holds them to it.
PLAIN_NORMS = frozenset(
    f"{family}RMSNorm"
    for family in (
        *("Apertus", "Arcee", "DeepseekV2", "DeepseekV3", "Dots1", "Ernie4_5", "Ernie4_5_Moe"),
        *("Exaone4", "Glm", "Glm4", "Glm4Moe", "GptOss", "Granite", "GraniteMoe", "Lfm2", "Llama"),
        *("HunYuanDenseV1", "HunYuanMoEV1", "MiniMaxM2", "Ministral", "Ministral3", "Mistral"),
        *("Mixtral", "Olmo2", "Olmo3", "Olmoe", "Phi3", "Qwen2", "Qwen2Moe", "Qwen2VL", "Qwen3"),
        *("Qwen2_5_VL", "Qwen3Moe", "Qwen3VLMoeText", "Qwen3VLText", "SeedOss", "SmolLM3"),
    )
)
_ONE_QUERY_ATTENTION = "bitkiln_one_query"
# torch's fused attention gives a head to one SM, which beyond this many keys is the slower way.
_LONG_TEXT = 512
_WIDEST_NORM = 16384

_gpu_rms_norm = function(
    "bitkiln_private_gpu_rms_norm",
    *[c_void_p] * 5,
    *(c_int32, c_int64, c_int64, c_float, c_int32, c_void_p),
)


def rms_norm(x: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
    """For a few rows on a GPU, torch's kernel takes as long as a whole linear layer."""
    width = x.shape[-1]
    if not (x.is_cuda and x.itemsize == 2 and width % 8 == 0 and width <= _WIDEST_NORM):
        return functional.rms_norm(x, weight.shape, weight, epsilon)
    x, weight = (
        t if t.is_contiguous() and t.data_ptr() % 16 == 0 else t.flatten().clone().view(t.shape)
        for t in (x, weight)
    )
    y, stream = x.new_empty(x.shape), torch.cuda.current_stream(x.device)
    arrays = x.data_ptr(), None, weight.data_ptr(), y.data_ptr(), None, dtype_code(x.dtype)
    _gpu_rms_norm(*arrays, x.numel() // width, width, epsilon, x.device.index, stream.cuda_stream)
    return y


def _plain_norm(module: Any, x: torch.Tensor) -> Any:
    weight = module.weight
    if (weight.dtype, weight.shape) != (x.dtype, x.shape[-1:]):
        return module(x)
    try:
        return rms_norm(x, weight, module.variance_epsilon)
    except Error as error:
        # `bitkiln warm` does not compile this kernel, and a warmed cache must be enough.
        warnings.warn(f"using torch's slower RMS norm, since {error}", stacklevel=1)
        return functional.rms_norm(x, weight.shape, weight, module.variance_epsilon)


def _one_query_attention(
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    **keywords: Any,
) -> Any:
    """The heads that share keys become rows of one query, so the cache is not copied for each."""
    batch, heads, length, width = query.shape
    is_plain = not keywords.get("dropout") and keywords.get("position_bias") is None
    if attention_mask is None or attention_mask.shape[1] != 1 or length != 1 or not is_plain:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **keywords)
    rows, scale = query.reshape(batch, key.shape[1], -1, width), keywords.get("scaling")
    if key.shape[2] <= _LONG_TEXT * batch:
        output = functional.scaled_dot_product_attention(
            rows, key, value, attention_mask, scale=scale
        )
    else:
        # Scaling first keeps the products within float16's range.
        scores = (rows * (width**-0.5 if scale is None else scale)) @ key.mT
        output = (scores + attention_mask).softmax(-1) @ value
    return output.reshape(batch, 1, heads, -1), None


AttentionInterface.register(_ONE_QUERY_ATTENTION, _one_query_attention)


def lean_twin(model: nn.Module) -> nn.Module:
    """It takes one token for each row, and additive masks of four dimensions."""
    configs: dict[int, Any] = {}

    def config_for(config: Any) -> Any:
        if config._attn_implementation != "sdpa":
            return config
        if id(config) not in configs:
            configs[id(config)] = copy.copy(config)
            configs[id(config)]._attn_implementation_internal = _ONE_QUERY_ATTENTION
        return configs[id(config)]

    def twin_of(module: Any) -> Any:
        if module is None or isinstance(module, PackedModule):
            return module
        twin = object.__new__(lean_class(module))
        members = vars(twin)
        members.update(vars(module), _compiled_call_impl=None)
        members["_modules"] = {name: twin_of(child) for name, child in module._modules.items()}
        if isinstance(members.get("config"), PreTrainedConfig):
            members["config"] = config_for(module.config)
        if type(module).__name__ in PLAIN_NORMS:
            members["forward"] = functools.partial(_plain_norm, module)
        return twin

    twin: nn.Module = twin_of(model)
    return twin
