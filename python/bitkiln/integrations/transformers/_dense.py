"""The exact dense weights of quantized modules that keep their own code."""

from __future__ import annotations

from typing import Any

import torch

from bitkiln._checkpoint import Checkpoint
from bitkiln._errors import Error, FormatError
from bitkiln.integrations.transformers._routes import Entry, Route


class DenseRoute:
    def __init__(self, route: Route, model: Any, checkpoint: Checkpoint, is_turned: bool) -> None:
        """`is_turned`: the parameter is [K, N], though the stored module is [N, K]."""
        self.route, self._checkpoint, self._is_turned = route, checkpoint, is_turned
        self.key = route.key
        self._model = model
        self.shapes = self._checked_shapes()  # by parameter

    def tensor_names(self) -> list[str]:
        """The stored tensors that the parameters are made from."""
        names = (
            self._checkpoint._tensor_names(entry.modules[0]) if entry.is_quantized else [entry.key]
            for entry in self.route.entries
        )
        return [name for group in names for name in group if not name.endswith("bias")]

    def values(self, dtype: torch.dtype) -> dict[str, torch.Tensor]:
        def value_of(entry: Entry) -> torch.Tensor:
            if not entry.is_quantized:
                return self._checkpoint._tensor(entry.key).to(dtype)
            weights = (self._checkpoint._read(m, *self._size(entry)[::-1]) for m in entry.modules)
            return self._arranged(entry, [weight.dequantize(dtype) for weight in weights])

        return self.route.run(self._model, value_of)

    def _size(self, entry: Entry) -> tuple[int, int]:
        """[N, K]. Only the model knows it for a format that pads."""
        summary = self._checkpoint._summary(entry.modules[0])
        wanted = self._model.get_parameter_or_buffer(self.key).shape
        if self.route.converter is None and len(wanted) == 2 and summary.format.startswith("exl"):
            return (wanted[1], wanted[0]) if self._is_turned else (wanted[0], wanted[1])
        return summary.out_features, summary.in_features

    def _arranged(self, entry: Entry, matrices: list[torch.Tensor]) -> torch.Tensor:
        value = torch.stack(matrices) if entry.is_stacked else matrices[0]
        return value.mT if entry.is_transposed or self._is_turned else value

    def _checked_shapes(self) -> dict[str, torch.Size]:
        def outline_of(entry: Entry) -> torch.Tensor:
            if not entry.is_quantized:
                return torch.empty(self._checkpoint._outline(entry.key).shape, device="meta")
            matrix = torch.empty(self._size(entry), device="meta")
            return self._arranged(entry, [matrix] * len(entry.modules))

        first = self.route.entries[0]
        stored = first.modules[0] if first.modules else first.key
        if self.route.converter is None and len(self.route.entries) > 1:
            raise FormatError(f"{stored}: the experts of {self.key} are not all quantized")
        try:
            made = self.route.run(self._model, outline_of)
        except Error:
            raise
        except (RuntimeError, ValueError) as error:
            raise FormatError(f"{stored} does not fit the model's {self.key}: {error}") from error
        for key, value in made.items():
            wanted = self._model.get_parameter_or_buffer(key).shape
            if value.shape != wanted:
                raise FormatError(
                    f"{stored} gives {list(value.shape)}, but the model's {key} is {list(wanted)}"
                )
        return {key: value.shape for key, value in made.items()}
