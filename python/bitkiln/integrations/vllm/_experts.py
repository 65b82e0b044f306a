"""vLLM's mixtures of experts. It routes the tokens, and sums over the ranks."""

from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.activation import (
    ApplyMoEActivationConfig,
    apply_moe_activation,
)
from vllm.model_executor.layers.fused_moe.config import FUSED_MOE_UNQUANTIZED_CONFIG

from bitkiln._experts import Experts
from bitkiln._views import usable_device
from bitkiln._weight import Weight
from bitkiln.integrations.vllm import _sinks
from bitkiln.integrations.vllm._catalog import Catalog
from bitkiln.integrations.vllm._linear import options

# vLLM's names for the gate, up and down projections.
_GATE, _UP, _DOWN = "w1", "w3", "w2"


class ExpertsMethod(FusedMoEMethodBase):  # type: ignore[misc]
    def __init__(self, layer: Any, catalog: Catalog) -> None:
        super().__init__(layer.moe_config)
        self._checkpoint, self._name = catalog.checkpoint, layer.layer_name
        self._activation = ApplyMoEActivationConfig.from_configs(
            self.moe, FUSED_MOE_UNQUANTIZED_CONFIG
        )
        leaves = {_GATE: layer.ckpt_gate_proj_name, _DOWN: layer.ckpt_down_proj_name}
        if self.moe.is_act_and_mul:
            leaves[_UP] = layer.ckpt_up_proj_name
        self._inner_roles = [role for role in (_GATE, _UP) if role in leaves]
        self._modules = {
            (expert, role): catalog.stored(f"{self._name}.{expert}.{leaf}")
            for expert in range(layer.global_num_experts)
            for role, leaf in leaves.items()
        }
        place_of = layer._map_global_expert_id_to_local_expert_id
        held = (expert for expert in range(layer.global_num_experts) if place_of(expert) >= 0)
        self._held = sorted(held, key=place_of)

    def create_weights(self, layer: Any, **_sizes: Any) -> None:
        leaves = _sinks.leaves_of(self._checkpoint, self._modules.values())
        names = (f"{stack}_{leaf}" for stack in ("w13", "w2") for leaf in leaves)
        _sinks.add_sinks(layer, names, self._receive)

    def _receive(
        self,
        param: Any,
        loaded_weight: torch.Tensor,
        weight_name: str,
        shard_id: str,
        expert_id: int,
        return_success: bool = False,
    ) -> bool:
        if expert_id == self._held[0]:  # a model treats all its experts alike
            leaf = param.sink_name.partition("_")[2]
            name = f"{self._modules[expert_id, shard_id]}.{leaf}"
            if not _sinks.is_stored_as(loaded_weight, self._checkpoint, name):
                raise _sinks.changed_by_vllm(self._name, leaf)
        return True

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """vLLM is to leave the activations as they are."""

    def process_weights_after_loading(self, layer: Any) -> None:
        if hasattr(layer, "packed_stacks"):
            return
        device, dtype = usable_device(_sinks.remove_sinks(layer)), layer.params_dtype
        layer.packed_stacks = nn.ModuleList()
        for roles in [*self._inner_stacks(), [_DOWN]]:
            weights = (self._read(expert, roles) for expert in self._held)
            stack = Experts._of(
                weights, len(self._held), device, options(), self._name, dtype, False
            )
            stack.prepare(dtype)
            layer.packed_stacks.append(stack)

    def _inner_stacks(self) -> list[list[str]]:
        """Gate and up share a stack, if they can be concatenated in every expert."""
        roles = self._inner_roles
        pairs = ([self._read(expert, [role], True) for role in roles] for expert in self._held)
        if all(len(Weight.fused_if_possible(pair)) == 1 for pair in pairs):
            return [roles]
        return [[role] for role in roles]

    def _read(self, expert: int, roles: list[str], without_codes: bool = False) -> Weight:
        hidden, width = self.moe.hidden_dim, self.moe.intermediate_size_per_partition
        inner, start = width * self.moe.tp_size, width * self.moe.tp_rank
        parts = []
        for role in roles:
            module = self._modules[expert, role]
            sizes = (inner, hidden) if role == _DOWN else (hidden, inner)
            cut = int(role == _DOWN), start, start + width
            parts.append(self._checkpoint._read(module, *sizes, without_codes, cut))
        return parts[0] if len(parts) == 1 else Weight.concat(parts)

    def apply(
        self,
        layer: Any,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        **_shared_experts: Any,  # which vLLM runs itself
    ) -> torch.Tensor:
        *inner, down = layer.packed_stacks
        ids = topk_ids if layer.expert_map is None else layer.expert_map[topk_ids]
        if layer.apply_router_weight_on_input:
            x = x.unsqueeze(1) * topk_weights.to(x.dtype).unsqueeze(-1)
            topk_weights = torch.ones_like(topk_weights)
        outputs = [stack(x, ids) for stack in inner]
        gate_up = outputs[0] if len(outputs) == 1 else torch.cat(outputs, -1)
        activated = x.new_empty((*ids.shape, down.in_features))
        apply_moe_activation(
            layer.activation,
            activated.flatten(0, 1),
            gate_up.flatten(0, 1),
            activation_config=self._activation,
        )
        y: torch.Tensor = down(activated, ids, topk_weights)
        return y
