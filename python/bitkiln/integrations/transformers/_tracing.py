"""Which stored outputs end up where, when Transformers splits, joins or stacks weights.

Its own operations are run on labels: a few columns of numbers in place of each matrix.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from bitkiln.integrations.transformers._routes import Entry, Route

# These only move elements.
_REARRANGEMENTS = {"Chunk", "Split", "Concatenate", "MergeModulelist", "Transpose", "Interleave"}
_REARRANGEMENTS |= {"PermuteForRope", "ErnieFuseAndSplitTextVisionExperts"}
# Enough to show any cut or shuffle of the inputs.
_COLUMNS = 4

Piece = tuple[str, Sequence[int] | None]  # a stored module and its outputs; None for all


class Trace:
    def __init__(self, model: Any, route: Route, outputs: Mapping[str, int]) -> None:
        """`outputs` has the number of outputs of each stored module."""
        self._modules = list(outputs)
        self._sizes = outputs
        starts = list(itertools.accumulate(outputs.values(), initial=0))
        self._starts = torch.tensor(starts)
        self._start_of = dict(zip(outputs, starts, strict=False))
        self.labels: dict[str, torch.Tensor] = {}  # by parameter; none if it cannot be followed
        if route.operations <= _REARRANGEMENTS:
            try:
                self.labels = route.run(model, self._labels_of)
            except (RuntimeError, ValueError, IndexError):
                return  # an operation needs the true number of inputs

    def _labels_of(self, entry: Entry) -> torch.Tensor:
        first, last = entry.modules[0], entry.modules[-1]
        start, stop = self._start_of[first], self._start_of[last] + self._sizes[last]
        labels = torch.arange(start * _COLUMNS, stop * _COLUMNS).view(-1, _COLUMNS)
        labels = labels.unflatten(0, (len(entry.modules), -1)) if entry.is_stacked else labels
        return labels.mT if entry.is_transposed else labels

    def pieces(self, labels: torch.Tensor) -> list[Piece] | None:
        """What makes up a matrix [N, K]; None unless each output is a whole stored one."""
        if labels.ndim != 2 or labels.shape[1] != _COLUMNS:
            return None
        rows = labels[:, 0] // _COLUMNS
        if not torch.equal(labels, rows[:, None] * _COLUMNS + torch.arange(_COLUMNS)):
            return None
        owners = torch.searchsorted(self._starts, rows, right=True) - 1
        indices, counts = owners.unique_consecutive(return_counts=True)
        if len(indices.unique()) < len(indices):
            return None
        runs = zip(indices.tolist(), rows.split(counts.tolist()), strict=True)
        return [self._piece(self._modules[index], run) for index, run in runs]

    def _piece(self, module: str, run: torch.Tensor) -> Piece:
        rows = run - self._start_of[module]
        if not rows.diff().eq(1).all():
            return module, tuple(rows.tolist())
        span = range(int(rows[0]), int(rows[-1]) + 1)
        return module, None if len(span) == self._sizes[module] else span
