"""The computation of packed experts, in the form of vLLM's modular kernels, which LoRA needs."""

from typing import Any

import torch
from vllm.model_executor.layers.activation import SwigluOAIAndMul
from vllm.model_executor.layers.fused_moe import modular_kernel as modular
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.all2all_utils import maybe_make_prepare_finalize
from vllm.model_executor.layers.fused_moe.config import FUSED_MOE_UNQUANTIZED_CONFIG
from vllm.model_executor.layers.fused_moe.experts.lora_experts_mixin import LoRAExpertsMixin
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP

from bitkiln._nn import fused
from bitkiln._nn.experts import Experts

_GATINGS = {
    MoEActivation.SILU: fused.Gating.named("silu"),
    MoEActivation.GELU: fused.Gating.named("gelu"),
    MoEActivation.GELU_TANH: fused.Gating.named("gelu_tanh"),
    MoEActivation.SWIGLUOAI: fused.Gating.named(
        "clamped_swiglu", alternates=True, alpha=1.702, limit=7.0
    ),
}


def gating_of(moe_config: Any) -> fused.Gating | None:
    """The activation, if a multiplication may apply it. An adapter's term comes before it."""
    is_clamped = moe_config.activation == MoEActivation.SILU and moe_config.swiglu_limit is not None
    return None if is_clamped or moe_config.is_lora_enabled else _GATINGS.get(moe_config.activation)


def modular_kernel(layer: Any, experts: "PackedExperts") -> Any:
    exchange = maybe_make_prepare_finalize(
        layer.moe_config,
        FUSED_MOE_UNQUANTIZED_CONFIG,
        layer._expert_routing_tables(),
        allow_new_interface=True,
    )
    return modular.FusedMoEKernel(exchange, experts)


class PackedExperts(LoRAExpertsMixin, modular.FusedMoEExpertsModular):  # type: ignore[misc]
    def __init__(self, moe_config: Any, stacks: list[Any], interleaves: bool) -> None:
        """Each stack is an Experts or a MixedExperts. `interleaves` if gate and up come one after
        the other, and are needed in turn."""
        super().__init__(moe_config, FUSED_MOE_UNQUANTIZED_CONFIG)
        *self._inner, self._down = stacks
        self._interleaves = interleaves
        self._gating: fused.Gating | None = None
        # vLLM has a kernel for gpt-oss's activation only on GPUs.
        lacks_kernel = (
            moe_config.activation == MoEActivation.SWIGLUOAI and self._down._device.type == "cpu"
        )
        self._activation_in_torch = SwigluOAIAndMul().forward_native if lacks_kernel else None
        # vLLM's LoRA kernels choose their tiles by the shapes of the dense weights.
        count, hidden, width = self._down._count, self._down.out_features, self._down.in_features
        outputs = sum(stack.out_features for stack in self._inner)
        self._dense_outlines = {
            "w1": torch.empty(count, outputs, hidden, device="meta"),
            "w2": torch.empty(count, hidden, width, device="meta"),
        }

    def prepare(self, dtype: torch.dtype) -> None:
        is_one_product = len(self._inner) == 1 and not self._interleaves
        is_uniform = all(isinstance(stack, Experts) for stack in (*self._inner, self._down))
        gating = gating_of(self.moe_config) if is_one_product and is_uniform else None
        if gating and fused.prepare_mixture(self._inner[0], self._down, gating, dtype):
            self._gating = gating
        for stack in [self._down] if self._gating else [*self._inner, self._down]:
            stack.prepare(dtype)

    def run(
        self,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        expert_map: torch.Tensor | None,
    ) -> torch.Tensor:
        ids = topk_ids
        if expert_map is not None:  # a negative id, which padding has, means no expert
            ids = torch.where(topk_ids < 0, -1, expert_map[topk_ids])
        if self._gating:
            return fused.mixture(x, ids, topk_weights, self._inner[0], self._down, self._gating)
        outputs = [stack(x, ids) for stack in self._inner]
        gate_up = outputs[0] if len(outputs) == 1 else torch.cat(outputs, -1)
        if self._interleaves:
            gate_up = gate_up.unflatten(-1, (2, -1)).mT.flatten(-2)
        activated = x.new_empty((*ids.shape, self._down.in_features))
        if (adapters := self._lora_context) is None:
            self._activate(activated, gate_up)
            total: torch.Tensor = self._down(activated, ids, topk_weights)
            return total

        common = {"topk_weights": topk_weights, "num_tokens": len(x), "top_k_num": ids.shape[1]}
        common |= self._dense_outlines
        sorted_tokens, experts, padded_count, adapter_of_token = self.apply_w13_lora(
            adapters, y=gate_up, x=x, topk_ids=topk_ids, expert_map=expert_map, **common
        )
        self._activate(activated, gate_up)
        # The adapter's term comes weighted, so ours must be too before the two are added.
        y: torch.Tensor = (self._down(activated, ids) * topk_weights.unsqueeze(-1)).to(x.dtype)
        self.apply_w2_lora(
            adapters,
            y=y,
            x=activated.flatten(0, 1),
            sorted_token_ids_lora=sorted_tokens,
            expert_ids_lora=experts,
            num_tokens_post_padded_lora=padded_count,
            token_lora_mapping=adapter_of_token,
            **common,
        )
        return y.sum(1)

    def _activate(self, activated: torch.Tensor, gate_up: torch.Tensor) -> None:
        if self._activation_in_torch:
            activated.copy_(self._activation_in_torch(gate_up))
        else:
            kind = self.moe_config.activation
            self.activation(kind, activated.flatten(0, 1), gate_up.flatten(0, 1))

    # What vLLM asks of a modular kernel.

    def apply(
        self,
        output: torch.Tensor,
        hidden_states: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        expert_map: torch.Tensor | None,
        apply_router_weight_on_input: bool,
        **_dense_weights_and_workspaces: Any,
    ) -> None:
        if apply_router_weight_on_input:  # vLLM has applied them
            topk_weights = torch.ones_like(topk_weights)
        output.copy_(self.run(hidden_states, topk_weights, topk_ids, expert_map))

    def workspace_shapes(self, rows: int, _: int, hidden: int, *_others: Any) -> tuple[Any, ...]:
        return (0,), (0,), (rows, hidden)

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceNoOP()

    @staticmethod
    def activation_format() -> Any:
        return modular.FusedMoEActivationFormat.Standard

    @staticmethod
    def _supports(*_settings: Any) -> bool:
        """Only vLLM's choice among its own kernels asks, and this one takes no part in that."""
        return True

    _supports_current_device = _supports_no_act_and_mul = _supports_quant_scheme = _supports
    _supports_activation = _supports_parallel_config = _supports
