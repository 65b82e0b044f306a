from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from bitkiln._nn.experts import Experts
from bitkiln._nn.mixed_experts import MixedExperts
from bitkiln.integrations.transformers._expert_adapters import StackParameter, Update
from bitkiln.integrations.transformers._known_modules import ExpertsKind

Stack = Experts | MixedExperts


class Pending(nn.Module):
    """Holds a module's place while Transformers loads the dense weights.

    It has nothing to load but the original's children. Its one buffer lands on the device that the
    device map chooses.
    """

    def __init__(self, original: nn.Module, estimated_bytes: int) -> None:
        super().__init__()
        self.estimated_bytes = estimated_bytes
        vars(self)["original"] = original  # not as a child
        self._modules.update(original._modules)
        self.register_buffer("probe", torch.empty(1, device="meta"), persistent=False)

    def __getattr__(self, name: str) -> Any:
        # Some models initialise a child's weight by name. The original's is on the meta device.
        if name in self._buffers or name in self._modules or name.startswith("_"):
            return super().__getattr__(name)
        return getattr(vars(self)["original"], name)


class PackedExperts(nn.Module):
    """Stands for one of Transformers' modules of experts."""

    _is_hf_initialized = True

    down: Stack
    activation: Any

    def __init__(self, original: Any, inner: Sequence[Stack], down: Stack) -> None:
        """`inner` is gate and up, together or not, or else up alone."""
        super().__init__()
        self.inner = nn.ModuleList(inner)
        self.down = down
        self.num_experts = down._count
        kind = ExpertsKind.of_settings(original)
        self._interleaves = self.roles["inner.0"][0] == "gate_proj" and not kind.is_concatenated
        # The original knows the activation and any norm. Its children keep their names.
        for name in kind.parameters:
            delattr(original, name)
        vars(self)["activation"] = original
        self._modules.update(original._modules)
        self._add_stack_parameters()

    def _add_stack_parameters(self) -> None:
        kind, down = ExpertsKind.of_settings(self.activation), self.down
        self._kind = kind
        # PEFT lays out an adapter by this attribute, as it would for the original.
        self.is_transposed = getattr(self.activation, "is_transposed", False)
        stacks: Any = self.inner
        inner = sum(stack.out_features for stack in stacks), down.out_features
        for name, shape in ((kind.inner, inner), ("down_proj", (inner[1], down.in_features))):
            sizes = self.num_experts, *(shape[::-1] if kind.is_transposed else shape)
            self._parameters[name] = StackParameter.of(sizes, down._dtype, down._device)

    def _apply(self, fn: Any, recurse: bool = True) -> PackedExperts:
        super()._apply(fn, recurse)
        self._add_stack_parameters()  # a move to or from the meta device leaves plain ones
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_kind" not in state:  # an earlier release pickled it
            self._add_stack_parameters()

    # A state has the packed weights, and nothing for the parameters that stand for them.

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        pass

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        own = {prefix + name: parameter for name, parameter in self._parameters.items()}
        super()._load_from_state_dict(own | state_dict, prefix, *others)

    @property
    def stacks(self) -> dict[str, Any]:
        inner = {f"inner.{index}": stack for index, stack in enumerate(self.inner)}
        return inner | {"down": self.down}

    @property
    def roles(self) -> dict[str, tuple[str, ...]]:
        """The matrices of an expert that each stack holds, in equal shares."""
        stacks = self.stacks.items()
        # A stack is named after them: "….experts.gate_proj+up_proj".
        return {name: tuple(stack._name.rpartition(".")[2].split("+")) for name, stack in stacks}

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        original = self.activation
        inner = self._first_product(hidden_states, top_k_index)
        inner = original._apply_gate(inner) if original.has_gate else original.act_fn(inner)
        has_norm = getattr(original, "has_post_expert_norm", False)
        if not has_norm and not self._updates_of("down_proj"):
            y: torch.Tensor = self.down(inner, top_k_index, top_k_weights)
            return y
        y = self._adapted("down_proj", self.down(inner, top_k_index), inner, top_k_index)
        if has_norm:
            y = original._apply_post_expert_norm(y.flatten(0, 1), top_k_index.flatten())
            y = y.unflatten(0, top_k_index.shape)
        total: torch.Tensor = (y * top_k_weights.float().unsqueeze(-1)).sum(1)
        return total.to(hidden_states.dtype)

    def dense_parameters(
        self, weights: Mapping[str, torch.Tensor], biases: Mapping[str, Any]
    ) -> dict[str, torch.Tensor]:
        """The original's parameters, from each stack's [experts, N, K] and its bias."""
        kind = ExpertsKind.of_settings(self.activation)
        inner = [f"inner.{index}" for index in range(len(self.inner))]
        joined = self._in_original_order([weights[stack].mT for stack in inner]).mT
        values = {kind.inner: joined, "down_proj": weights["down"]}
        if kind.is_transposed:
            values = {name: value.mT for name, value in values.items()}
        if kind.has_bias:
            values[f"{kind.inner}_bias"] = self._in_original_order([biases[s] for s in inner])
            values["down_proj_bias"] = biases["down"]
        return values

    def dense(self, dtype: torch.dtype) -> nn.Module:
        """The original, with the exact weights."""
        stacks = self.stacks
        weights = {name: stack._dense(dtype) for name, stack in stacks.items()}
        biases = {name: stack.bias for name, stack in stacks.items()}
        original: nn.Module = self.activation
        for name, value in self.dense_parameters(weights, biases).items():
            setattr(original, name, nn.Parameter(value.to(self.down._device, dtype).contiguous()))
        return original.train(self.training)

    def _first_product(self, x: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        y = self._in_original_order([stack(x, ids) for stack in self.inner])
        return self._adapted(self._kind.inner, y, x, ids)

    def _updates_of(self, name: str) -> tuple[Update, ...]:
        """An adapter parametrizes the module for the length of a call."""
        return () if name in self._parameters else getattr(self, name).updates

    def _adapted(
        self, name: str, y: torch.Tensor, x: torch.Tensor, ids: torch.Tensor
    ) -> torch.Tensor:
        for update in self._updates_of(name):
            y = y + update.times(x, ids, self._kind.is_transposed).to(y.dtype)
        return y

    def _in_original_order(self, outputs: list[torch.Tensor]) -> torch.Tensor:
        joined = outputs[0] if len(outputs) == 1 else torch.cat(outputs, -1)
        return joined.unflatten(-1, (2, -1)).mT.flatten(-2) if self._interleaves else joined


class PackedSortedExperts(PackedExperts):
    """Llama 4's experts take a copy of every token for each expert, times its routing weight."""

    def forward(self, hidden_states: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        rows = hidden_states.reshape(-1, hidden_states.shape[-1])
        ids = torch.arange(len(rows), device=rows.device) // max(1, len(rows) // self.num_experts)
        # The copies for experts that were not chosen are zero, and give zero without a product.
        ids = ids.where(rows.any(-1), -1).unsqueeze(-1)
        gate, up = self._first_product(rows, ids).chunk(2, -1)
        inner = up * self.activation.act_fn(gate)
        return self._adapted("down_proj", self.down(inner, ids), inner, ids).squeeze(1)
