"""The native decoder's rotary tables, which the model's own module computes."""

from __future__ import annotations

from typing import Any

import torch

from bitkiln.integrations.transformers.generation._families import (
    LENGTH_DEPENDENT_ROPE_TYPES,
    STATIC_ROPE_TYPES,
    Family,
)
from bitkiln.integrations.transformers.generation._request import Unserved


class Rotary:
    def __init__(self, module: Any, family: Family, layer_types: list[str]) -> None:
        """There is a table for each of `layer_types`, or one if it is empty."""
        self._module, self._family = module, family
        self._arguments: list[tuple[str, ...]] = [(layer_type,) for layer_type in layer_types] or [
            ()
        ]
        settings = module.config.rope_parameters
        # The angles of a position change once the text is longer than these.
        self._switches_after: list[int] = []
        self._drifts_after: list[int] = []
        for each in [settings[layer_type] for layer_type in layer_types] or [settings]:
            if each["rope_type"] not in (*STATIC_ROPE_TYPES, *LENGTH_DEPENDENT_ROPE_TYPES):
                raise Unserved(f"the rope_type {each['rope_type']} is not known")
            if each["rope_type"] == "longrope":
                self._switches_after.append(each["original_max_position_embeddings"])
            if each["rope_type"] == "dynamic":
                self._drifts_after.append(module.original_max_seq_len)
        recomputes = family.recomputes_long_text and self._switches_after
        self.recomputes_after: int | None = (
            module.config.original_max_position_embeddings if recomputes else None
        )

    @property
    def widths(self) -> list[int]:
        names = ("_".join((*arguments, "inv_freq")) for arguments in self._arguments)
        return [2 * len(getattr(self._module, name)) for name in names]

    def depends_on_length(self, positions: torch.Tensor) -> bool:
        """Whether the first of these would get other angles without the rest."""
        limits = self._switches_after + self._drifts_after
        return bool(limits) and int(positions.max()) >= min(limits)

    def rows(self, positions: torch.Tensor) -> list[torch.Tensor]:
        """[..., batch, count] -> for each table, float32 [batch, count, width]."""
        if self._family.rotary_axes == 3:
            # Of four axes, the first numbers the text for the attention mask.
            positions = positions[1:] if positions.ndim == 3 and len(positions) == 4 else positions
            positions = positions.expand(3, -1, -1)
        example = torch.empty(0, dtype=torch.float32, device=positions.device)
        tables = []
        for arguments in self._arguments:
            cos, sin = self._module(example, positions, *arguments)
            angles = cos.shape[-1] if self._family.rotary_is_halved else cos.shape[-1] // 2
            tables.append(torch.cat([cos[..., :angles], sin[..., :angles]], -1))
        return tables

    def rows_from(self, first: torch.Tensor, count: int) -> list[torch.Tensor]:
        """Rows for up to `count` steps, from the positions `first` [..., batch, 1] on.

        The module scales by the largest position that it is given, so this stops where the rows
        would differ from those of one step at a time.
        """
        if limits := self._switches_after + self._drifts_after:
            position = int(first.max())
            count = min([count, *(limit - position for limit in limits if position < limit)])
            if any(position >= limit for limit in self._drifts_after):
                count = 1
        return self.rows(first + torch.arange(count, device=first.device))
