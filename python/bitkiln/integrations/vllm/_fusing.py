"""Gives vLLM's MLPs and norms our kernels, which overlap with the multiplications around them."""

import types
from typing import Any

import torch
from torch import nn
from vllm import envs
from vllm.model_executor.layers.activation import GeluAndMul, SiluAndMul
from vllm.model_executor.layers.layernorm import RMSNorm

from bitkiln._nn import fused
from bitkiln.integrations.vllm._linear import LinearMethod

# With only these children, each computes down_proj(act_fn(gate_up_proj(x))).
_MLP_CHILDREN = {"gate_up_proj", "act_fn", "down_proj"}
_MLPS = {
    f"{family}MLP"
    for family in (
        *("Llama", "Mistral", "Granite", "Gemma", "Gemma2", "Gemma3"),
        *("Qwen2", "Qwen2Moe", "Qwen3", "Qwen3Moe"),
    )
}
# vLLM runs some families in Transformers' classes, after joining their gates and ups.
_PACKAGES = ("vllm.", "transformers.models.")


def fuse_blocks(model: nn.Module, vllm_config: Any) -> None:
    """Comes before the weights load, since a fused gate and up are packed in pairs."""
    if vllm_config.device_config.device.type != "cuda" or envs.VLLM_BATCH_INVARIANT:
        return
    # Between ranks, vLLM's compiler fuses a norm with the all-reduce before it.
    takes_norms = vllm_config.parallel_config.tensor_parallel_size == 1
    for module in model.modules():
        if takes_norms and _is_plain_norm(module):
            module.forward = types.MethodType(_norm_forward, module)
        elif vllm_config.lora_config is None and (gating := gating_of_mlp(module)):
            mlp: Any = module
            mlp.gate_up_proj.quant_method.offer(gating)
            mlp.unfused_forward, mlp.forward = mlp.forward, types.MethodType(_mlp_forward, mlp)


def gating_of_mlp(module: Any) -> fused.Gating | None:
    """None unless it is an MLP that we know, with a packed gate and up."""
    kind = type(module)
    if kind.__name__ not in _MLPS or not kind.__module__.startswith(_PACKAGES):
        return None
    children = dict(module.named_children())
    if children.keys() != _MLP_CHILDREN:
        return None
    joined, activation = children["gate_up_proj"], children["act_fn"]
    if not isinstance(getattr(joined, "quant_method", None), LinearMethod):
        return None
    if joined.skip_bias_add or getattr(joined, "gather_output", False):
        return None
    if type(activation).__name__ == "ActAndMulQuant":
        activation = activation.act
    if type(activation) is GeluAndMul:
        return fused.Gating.named("gelu" if activation.approximate == "none" else "gelu_tanh")
    return fused.Gating.named("silu") if type(activation) is SiluAndMul else None


def _has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def _mlp_forward(mlp: Any, x: torch.Tensor) -> Any:
    joined = mlp.gate_up_proj
    gating = joined.quant_method.gating
    if gating is None or _has_hooks(joined) or _has_hooks(mlp.act_fn):
        return mlp.unfused_forward(x)
    y = mlp.down_proj(fused.gated_linear(x, joined.packed_parts[0], joined.bias, gating))
    return y[0] if mlp.down_proj.return_bias else y


def _is_plain_norm(module: Any) -> bool:
    return (
        type(module) is RMSNorm
        and module.has_weight
        and module.variance_size_override is None
        and fused.has_norm_kernel(module.hidden_size)
    )


def _norm_forward(norm: Any, x: torch.Tensor, residual: torch.Tensor | None = None) -> Any:
    """Only a norm that adds the residual stands between two multiplications."""
    if residual is None:
        return RMSNorm.forward(norm, x)
    if x.itemsize != 2 or not x.dtype == residual.dtype == norm.weight.dtype:
        return RMSNorm.forward(norm, x, residual)
    return fused.add_rms_norm(x, residual, norm.weight.data, norm.variance_epsilon)
