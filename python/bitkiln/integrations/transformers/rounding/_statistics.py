"""What the layers of one block are given, as the Hessians that the solver takes."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from bitkiln.integrations.transformers._known_modules import ExpertsKind
from bitkiln.integrations.transformers.rounding._matrices import is_linear, matrix_of
from bitkiln.integrations.transformers.rounding._solver import gram_matrix


class Inputs(NamedTuple):
    hessian: torch.Tensor
    rows: int

    @staticmethod
    def of(x: torch.Tensor) -> Inputs:
        rows = x.reshape(-1, x.shape[-1])
        return Inputs(gram_matrix(rows), len(rows))


class Statistics:
    def __init__(self) -> None:
        self._sums: dict[nn.Module, Inputs] = {}
        # A Hessian for each expert at once would be far larger than their inputs and routes.
        self._routed: dict[nn.Module, list[tuple[torch.Tensor, torch.Tensor]]] = {}
        self._last: tuple[torch.Tensor, int, Inputs] | None = None

    def observe(self, module: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        """A forward pre-hook for a linear layer or a module of experts."""
        given = inspect.signature(module.forward).bind(*arguments, **keywords).args
        if is_linear(module):
            self._add_rows(module, given[0])
        elif ExpertsKind.of_settings(module).takes_sorted_rows:
            # Each expert has a copy of every token, which is zero unless the token chose it.
            copies = given[0].reshape(len(module.down_proj), -1, given[0].shape[-1])
            is_used = copies.any(-1)
            self._routed.setdefault(module, []).append((copies[is_used], is_used.nonzero()[:, :1]))
        else:
            self._routed.setdefault(module, []).append((given[0].clone(), given[1]))

    def take(self, name: str, module: Any, matrices: list[str]) -> Iterator[tuple[str, Inputs]]:
        """The inputs of those of the module's matrices that had any."""
        if module in self._sums and (inputs := self._sums.pop(module)).rows:
            yield name, inputs
        if module not in self._routed:
            return
        x, ids = map(torch.cat, zip(*self._routed.pop(module), strict=True))
        kind, wanted = ExpertsKind.of_settings(module), set(matrices)
        for index in range(len(module.down_proj)):
            rows, expert = x[(ids == index).any(-1)], f"{name}.{index}"
            if len(rows) == 0:
                continue
            inputs, roles = Inputs.of(rows), ("gate_proj", "up_proj", "gate_up_proj")
            yield from ((f"{expert}.{r}", inputs) for r in roles if f"{expert}.{r}" in wanted)
            inner = matrix_of(module, f"{expert}.{kind.inner}")
            hidden = F.linear(rows.to(inner.weight.dtype), *inner)
            yield f"{expert}.down_proj", Inputs.of(_activated(module, kind, hidden))

    def _add_rows(self, module: nn.Module, x: torch.Tensor) -> None:
        # Such layers as q, k and v are given one tensor in turn.
        if self._last is None or self._last[0] is not x or self._last[1] != x._version:
            self._last = x, x._version, Inputs.of(x)
        new, old = self._last[2], self._sums.get(module)
        self._sums[module] = Inputs(old.hessian + new.hessian, old.rows + new.rows) if old else new


def _activated(module: Any, kind: ExpertsKind, hidden: torch.Tensor) -> Any:
    if kind.takes_sorted_rows:
        gate, up = hidden.chunk(2, -1)
        return up * module.act_fn(gate)
    return module._apply_gate(hidden) if kind.has_gate else module.act_fn(hidden)
