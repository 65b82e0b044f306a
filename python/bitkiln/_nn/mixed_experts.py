from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import nn

from bitkiln._nn.experts import Experts


class MixedExperts(nn.Module):
    """Experts of one shape and several formats, with a stack for each. They act as one stack."""

    places: torch.Tensor

    def __init__(self, stacks: Sequence[Experts], members: Sequence[Sequence[int]]) -> None:
        """`members` has the numbers of each stack's experts."""
        super().__init__()
        self.stacks, self.members = nn.ModuleList(stacks), [list(each) for each in members]
        self._name, self._count = stacks[0]._name, sum(map(len, members))
        self.in_features, self.out_features = stacks[0].in_features, stacks[0].out_features
        # Each expert's place in each stack, or -1. The last column is for the id -1.
        places = torch.full((len(stacks), self._count + 1), -1, device="cpu")
        for row, numbers in zip(places, self.members, strict=True):
            row[numbers] = torch.arange(len(numbers), device="cpu")
        self.register_buffer("places", places.to(stacks[0]._device), persistent=False)

    def forward(
        self, x: torch.Tensor, expert_ids: torch.Tensor, weights: torch.Tensor | None = None
    ) -> torch.Tensor:
        # A stack gives zeros for the experts of the others, so the sum rounds nothing.
        ids = self.places.to(expert_ids.device)[:, expert_ids]
        first, *others = (stack(x, own) for stack, own in zip(self.stacks, ids, strict=True))
        y: torch.Tensor = sum(others, first)
        return y if weights is None else (y * weights.float().unsqueeze(-1)).sum(1).to(y.dtype)

    def prepare(self, dtype: torch.dtype) -> None:
        for stack in self._stacks:
            stack.prepare(dtype)

    @property
    def _device(self) -> torch.device:
        return self._stacks[0]._device

    @property
    def _dtype(self) -> torch.dtype:
        return self._stacks[0]._dtype

    @property
    def bias(self) -> torch.Tensor | None:
        biases = [stack.bias for stack in self._stacks if stack.bias is not None]
        return self._in_order(biases) if biases else None

    def _dense(self, dtype: torch.dtype) -> torch.Tensor:
        return self._in_order([stack._dense(dtype) for stack in self._stacks])

    @property
    def _stacks(self) -> list[Experts]:
        return [stack for stack in self.stacks if isinstance(stack, Experts)]

    def _in_order(self, by_stack: Sequence[torch.Tensor]) -> torch.Tensor:
        numbers = torch.tensor([number for each in self.members for number in each])
        return torch.cat(list(by_stack))[numbers.argsort()]
