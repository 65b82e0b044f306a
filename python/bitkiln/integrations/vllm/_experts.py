"""vLLM's mixtures of experts. It routes the tokens, and sums over the ranks."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.config import FUSED_MOE_UNQUANTIZED_CONFIG

from bitkiln._binding.layer_type import LayerType
from bitkiln._binding.weight import Weight
from bitkiln._errors import Error
from bitkiln._nn.experts import Experts
from bitkiln._nn.mixed_experts import MixedExperts
from bitkiln.integrations.vllm._catalog import Catalog
from bitkiln.integrations.vllm._expert_kernel import PackedExperts, gating_of, modular_kernel
from bitkiln.integrations.vllm._method import PackedMethod
from bitkiln.integrations.vllm._sinks import Sink, Source, StandIn
from bitkiln.integrations.vllm._storage import Storage

# vLLM's names for the gate, up and down projections, and for a gate and up whose outputs alternate.
_GATE, _UP, _DOWN, _INTERLEAVED = "w1", "w3", "w2", "w13"
_FUSED_LEAVES = ("gate_up_proj", "w13")

_Modules = dict[tuple[int, str], str]  # by expert and role


def find_experts(layer: Any, catalog: Catalog) -> _Modules | None:
    """None unless every projection of every expert is quantized."""
    separate = {_GATE: layer.ckpt_gate_proj_name}
    choices = [separate]
    if layer.moe_config.is_act_and_mul:
        separate[_UP] = layer.ckpt_up_proj_name
        roles = [_INTERLEAVED] if _alternates(layer.moe_config) else [_GATE, _UP]
        choices += [dict.fromkeys(roles, leaf) for leaf in _FUSED_LEAVES]
    for leaves in choices:
        modules = {
            (expert, role): catalog.find(f"{layer.layer_name}.{expert}.{leaf}") or ""
            for expert in range(layer.global_num_experts)
            for role, leaf in (leaves | {_DOWN: layer.ckpt_down_proj_name}).items()
        }
        if all(modules.values()):
            return modules
    return None


def _alternates(moe_config: Any) -> bool:
    """gpt-oss's activation takes a gate and an up value in turn."""
    return bool(moe_config.activation == MoEActivation.SWIGLUOAI)


class ExpertsMethod(PackedMethod, FusedMoEMethodBase):  # type: ignore[misc]
    def __init__(self, layer: Any, modules: _Modules, *context: Any) -> None:
        FusedMoEMethodBase.__init__(self, layer.moe_config)
        PackedMethod.__init__(self, *context)
        self._modules = modules
        self._inner_roles = [role for role in (_GATE, _UP, _INTERLEAVED) if (0, role) in modules]
        self._is_fused = (0, _UP) in modules and modules[0, _UP] == modules[0, _GATE]
        place_of = layer._map_global_expert_id_to_local_expert_id
        held = (expert for expert in range(layer.global_num_experts) if place_of(expert) >= 0)
        self._places = {expert: place_of(expert) for expert in sorted(held, key=place_of)}
        self.expert_of = {module: expert for (expert, _), module in modules.items()}
        self._arrived: dict[int, dict[str, Source]] = {}  # by expert and module
        self._complete: set[int] = set()
        self._storages: list[tuple[list[str], list[int], Storage]] = []  # roles and experts

    @property
    def is_routed_by_vllm(self) -> bool:
        """Its loaders would split a fused gate and up, and gpt-oss's take no others. Those come by
        take() instead."""
        return not self._is_fused and not _alternates(self.moe)

    def create_weights(self, layer: Any, params_dtype: torch.dtype, **_sizes: Any) -> None:
        for name in ("w13_weight", "w2_weight"):
            sink = Sink.of(self._name, self._receive, len(self._places), 0, 0, dtype=params_dtype)
            layer.register_parameter(name, sink)

    def get_fused_moe_quant_config(self, layer: Any) -> Any:
        """vLLM is to leave the activations as they are."""
        return FUSED_MOE_UNQUANTIZED_CONFIG

    def holds(self, module: str) -> bool:
        return self.expert_of[module] in self._places

    def take(self, source: Source) -> None:
        source.was_packed = True
        for module in filter(self.holds, source.dense.modules):
            expert = self.expert_of[module]
            arrived = self._arrived.setdefault(expert, {})
            arrived[module] = source
            if all(self._modules[expert, role] in arrived for role in (*self._inner_roles, _DOWN)):
                self._complete.add(expert)
                self._overwrite(expert, self._arrived.pop(expert))

    def check_nothing_is_pending(self) -> None:
        arrived, self._arrived = self._arrived, {}
        if arrived:
            expert, modules = next(iter(arrived.items()))
            raise Error(f"{self._name}: expert {expert} got only {', '.join(modules)}")

    def process_weights_after_loading(self, layer: Any) -> None:
        if hasattr(layer, "packed_stacks"):
            return
        self.check_nothing_is_pending()
        if not self._is_dummy and (missing := self._places.keys() - self._complete):
            raise Error(f"{self._name}: vLLM's loader did not bring it expert {min(missing)}")
        layer.packed_stacks = nn.ModuleList(
            self._stack(roles, layer.params_dtype) for roles in [*self._inner_stacks(), [_DOWN]]
        )
        interleaves = _alternates(self.moe) and self._inner_roles != [_INTERLEAVED]
        self._experts = PackedExperts(self.moe, list(layer.packed_stacks), interleaves)
        self._experts.prepare(layer.params_dtype)
        if self.moe.is_lora_enabled:
            self.moe_kernel = modular_kernel(layer, self._experts)

    def apply(
        self,
        layer: Any,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        **shared_experts: Any,
    ) -> torch.Tensor:
        routes = {
            "topk_weights": topk_weights,
            "topk_ids": topk_ids,
            "expert_map": layer.expert_map,
        }
        if self.moe_kernel is not None:
            y: torch.Tensor = self.moe_kernel.apply(
                *(x, layer.w13_weight, layer.w2_weight),
                activation=layer.activation,
                global_num_experts=layer.global_num_experts,
                apply_router_weight_on_input=layer.apply_router_weight_on_input,
                **routes | shared_experts,
            )
            return y
        if layer.apply_router_weight_on_input:
            x = x.unsqueeze(1) * topk_weights.to(x.dtype).unsqueeze(-1)
            routes["topk_weights"] = torch.ones_like(topk_weights)
        return self._experts.run(x, **routes)

    def _receive(
        self,
        param: Any,
        loaded_weight: torch.Tensor,
        weight_name: str,
        shard_id: str,
        expert_id: int,
        return_success: bool = False,
    ) -> bool:
        expected = self._modules.get((expert_id, shard_id))
        if not isinstance(loaded_weight, StandIn) or loaded_weight.source.dense.modules != [
            expected
        ]:
            raise Error(
                f"{self._name}: expert {expert_id} is quantized, but was given a dense weight or "
                "one that vLLM's model rearranges as it loads it"
            )
        self.take(loaded_weight.source)
        return True

    def _stack(self, roles: list[str], dtype: torch.dtype) -> Experts | MixedExperts:
        read = self._catalog.read
        is_fused = roles == [_GATE, _UP] and gating_of(self.moe) and not _alternates(self.moe)
        by_format = collections.defaultdict(list)
        for expert in self._places:
            outline = self._read(expert, roles, functools.partial(read, outline=True))
            options = self._options_for(self._modules[expert, roles[0]], outline)
            options = dataclasses.replace(options, gate_and_up=bool(is_fused))
            by_format[LayerType.of(outline, self._device.type, options), options].append(expert)
        stacks = []
        for (_, options), experts in by_format.items():
            weights = (self._read(expert, roles, read) for expert in experts)
            stack = Experts._of(
                weights, len(experts), self._device, options, self._name, dtype, False
            )
            self._storages.append((roles, experts, Storage(stack)))
            stacks.append(stack)
        places = [[self._places[expert] for expert in each] for each in by_format.values()]
        return stacks[0] if len(stacks) == 1 else MixedExperts(stacks, places)

    def _overwrite(self, expert: int, sources: dict[str, Source]) -> None:
        """Does nothing in the first load, after which all experts are read and stacked at once."""
        for roles, experts, storage in self._storages:
            if expert not in experts:
                continue
            weight = self._read(expert, roles, lambda one, *rest: sources[one].read(one, *rest))
            storage.overwrite(weight, experts.index(expert))

    def _inner_stacks(self) -> list[list[str]]:
        """Gate and up share a stack, if they can be concatenated in every expert."""
        roles, read = self._inner_roles, functools.partial(self._catalog.read, outline=True)
        pairs = ([self._read(expert, [role], read) for role in roles] for expert in self._places)
        if len(roles) == 1 or all(len(Weight.fused_if_possible(pair)) == 1 for pair in pairs):
            return [roles]
        return [[role] for role in roles]

    def _read(self, expert: int, roles: list[str], read: Callable[..., Weight]) -> Weight:
        hidden, width = self.moe.hidden_dim, self.moe.intermediate_size_per_partition
        inner, start = width * self.moe.tp_size, width * self.moe.tp_rank
        outputs, up_start = (2 * inner, inner + start) if self._is_fused else (inner, start)
        shards = {
            _GATE: (hidden, outputs, (0, start, start + width)),
            _UP: (hidden, outputs, (0, up_start, up_start + width)),
            _INTERLEAVED: (hidden, 2 * inner, (0, 2 * start, 2 * (start + width))),
            _DOWN: (inner, hidden, (1, start, start + width)),
        }
        parts = [read(self._modules[expert, role], *shards[role]) for role in roles]
        return parts[0] if len(parts) == 1 else Weight.concat(parts)
