from __future__ import annotations

from typing import Any

import torch
from torch import nn

from bitkiln._experts import Experts

EXPERT_PARAMETERS = {"gate_up_proj", "gate_up_proj_bias", "down_proj", "down_proj_bias"}


class Pending(nn.Module):
    """Holds a module's place while Transformers loads the dense weights.

    It has nothing to load. Its one buffer lands on the device that the device map chooses.
    """

    def __init__(self, original: nn.Module, estimated_bytes: int) -> None:
        super().__init__()
        self.estimated_bytes = estimated_bytes
        vars(self)["original"] = original  # not as a child
        self.register_buffer("probe", torch.empty(1, device="meta"), persistent=False)

    def __getattr__(self, name: str) -> Any:
        # Some models initialise a child's weight by name. The original's is on the meta device.
        if name in self._buffers or name.startswith("_"):
            return super().__getattr__(name)
        return getattr(vars(self)["original"], name)


class PackedExperts(nn.Module):
    """Stands for one of Transformers' modules of experts."""

    _is_hf_initialized = True

    down: Experts

    def __init__(
        self, original: Any, inner: list[Experts], down: Experts, were_apart: bool
    ) -> None:
        """`inner` is gate and up, together or not; `were_apart` is true of the checkpoint."""
        super().__init__()
        self.inner = nn.ModuleList(inner)
        self.down = down
        self.num_experts = down._count
        self._interleaves = were_apart and not original.is_concatenated
        # The original knows the activation, and keeps whatever else that needs.
        for name in EXPERT_PARAMETERS & set(original._parameters):
            delattr(original, name)
        self.activation = original

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        gate_up = self._in_original_order(
            [stack(hidden_states, top_k_index) for stack in self.inner]
        )
        y: torch.Tensor = self.down(
            self.activation._apply_gate(gate_up), top_k_index, top_k_weights
        )
        return y

    def dense(self, dtype: torch.dtype) -> nn.Module:
        """The original, with the exact weights."""
        original = self.activation
        inner: Any = self.inner
        gate_up = self._in_original_order([stack._dense(dtype).mT for stack in inner]).mT
        values = {"gate_up_proj": gate_up, "down_proj": self.down._dense(dtype)}
        if original.is_transposed:
            values = {name: value.mT for name, value in values.items()}
        if original.has_bias:
            biases: list[Any] = [stack.bias for stack in (*self.inner, self.down)]
            values["gate_up_proj_bias"] = self._in_original_order(biases[:-1])
            values["down_proj_bias"] = biases[-1]
        for name, value in values.items():
            setattr(original, name, nn.Parameter(value.to(self.down._device, dtype).contiguous()))
        restored: nn.Module = original
        return restored

    def _in_original_order(self, outputs: list[torch.Tensor]) -> torch.Tensor:
        joined = outputs[0] if len(outputs) == 1 else torch.cat(outputs, -1)
        return joined.unflatten(-1, (2, -1)).mT.flatten(-2) if self._interleaves else joined
