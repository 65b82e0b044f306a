"""Turns a route into the sources of packed layers, where that is possible."""

from __future__ import annotations

import dataclasses
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from bitkiln._checkpoint import Checkpoint
from bitkiln._errors import Error
from bitkiln.integrations.transformers._known_modules import experts_kind, linear_shape
from bitkiln.integrations.transformers._request import Scheme
from bitkiln.integrations.transformers._routes import Entry, Route, Router
from bitkiln.integrations.transformers._sources import EXPERT, Source, read_joined
from bitkiln.integrations.transformers._tracing import Piece, Trace

_ROLES = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
# After these, an expert's matrix is still what its name says.
_STACKING = {"MergeModulelist", "Concatenate", "Transpose"}

Sources = dict[str, list[Source]]  # by the parameter that they stand for


class Matcher:
    def __init__(self, model: Any, checkpoint: Checkpoint, schemes: dict[str, Scheme]) -> None:
        self._model, self._checkpoint, self._schemes = model, checkpoint, schemes
        self.modules: dict[str, Any] = dict(model.named_modules(remove_duplicate=False))
        kinds = ((name, experts_kind(module)) for name, module in self.modules.items())
        self.stacks = {name: kind for name, kind in kinds if kind is not None}
        self._named: dict[Entry, list[Source]] = {}

    def route(self, entry: Entry, router: Router) -> Route:
        """Quantizers store experts one by one even where Transformers expects them stacked, so
        their names decide first."""
        route = router.route(entry)
        if not entry.modules or not route.operations <= _STACKING:
            return route
        for name in router.names_for(entry.modules[0]) if self.stacks else ():
            if not (expert := EXPERT.fullmatch(name)) or expert["stack"] not in self.stacks:
                continue
            stack, role = expert["stack"], _ROLES.get(expert["role"], expert["role"])
            kind = self.stacks[stack]
            if (shape := kind.shapes(self.modules[stack]).get(role)) is None:
                break
            if entry.is_stacked and role in kind.parameters:
                entry = dataclasses.replace(entry, is_transposed=kind.is_transposed)
                route = Route(f"{stack}.{role}", None, [entry], [None])
            self._named[entry] = [
                self._source(f"{stack}.{index}.{role}", entry, module, shape, kind.has_bias)
                for index, module in enumerate(entry.modules, int(expert["index"]))
            ]
            route.key = f"{stack}.{'down_proj' if role == 'down_proj' else kind.inner}"
            break
        return route

    def is_named_expert(self, entry: Entry) -> bool:
        return entry in self._named

    def sources(self, route: Route) -> Sources | None:
        """None if any of the route's parameters has to be dense."""
        if not all(entry.modules for entry in route.entries):
            return None
        if all(map(self.is_named_expert, route.entries)):
            return {route.key: [source for e in route.entries for source in self._named[e]]}
        entry = route.entries[0]
        if route.converter is not None or entry.is_stacked:
            return self._traced(route)
        name, _, leaf = route.key.rpartition(".")
        module = self.modules[name]
        shape = linear_shape(module)
        if leaf != "weight" or shape is None or not self._has_bias_for(module, entry):
            return None
        source = self._source(name, entry, entry.modules[0], shape, module.bias is not None)
        if entry.is_quantized:
            source = dataclasses.replace(
                source, format=self._checkpoint._summary(source.stored).format
            )
        return {route.key: [dataclasses.replace(source, is_transposed=isinstance(module, Conv1D))]}

    def stored_shape(self, entry: Entry, module: str) -> tuple[int, int]:
        if entry.is_rounded:
            rows, columns = self._checkpoint._outline(entry.key).shape
            return rows, columns
        summary = self._checkpoint._summary(module)
        return summary.out_features, summary.in_features

    def _has_bias_for(self, layer: Any, entry: Entry) -> bool:
        """A parameter such as in_proj_weight has its bias under a name that no reader knows."""
        return layer.bias is None or entry.key.endswith(".weight")

    def _source(
        self, name: str, entry: Entry, module: str, shape: tuple[int, int], has_bias: bool
    ) -> Source:
        return Source(name, module, shape, has_bias, self._schemes.get(module))

    def _traced(self, route: Route) -> Sources | None:
        entry_of = {module: entry for entry in route.entries for module in entry.modules}
        shapes = {module: self.stored_shape(entry, module) for module, entry in entry_of.items()}
        trace = Trace(self._model, route, {module: shape[0] for module, shape in shapes.items()})

        def layer(
            name: str, pieces: list[Piece] | None, shape: tuple[int, int], has_bias: bool
        ) -> list[Source]:
            """Nothing, unless the pieces make just such a layer."""
            parts = [
                dataclasses.replace(
                    self._source(name, entry_of[module], module, shapes[module], has_bias),
                    rows=rows,
                )
                for module, rows in pieces or ()
            ]
            outputs = sum(part.taken_shape[0] for part in parts)
            fits = outputs == shape[0] and all(part.shape[1] == shape[1] for part in parts)
            return parts if fits and self._can_be_cut_and_joined(parts) else []

        found: Sources = {}
        for key, labels in trace.labels.items():
            name, _, leaf = key.rpartition(".")
            module, kind = self.modules.get(name), self.stacks.get(name)
            layers: list[list[Source]] = []
            if isinstance(module, nn.Linear) and leaf == "weight":
                shape = linear_shape(module)
                if shape and all(self._has_bias_for(module, entry) for entry in route.entries):
                    layers = [layer(name, trace.pieces(labels), shape, module.bias is not None)]
            elif kind is not None and labels.ndim == 3 and leaf in kind.shapes(module):
                sizes = kind.shapes(module)
                for index, matrix in enumerate(labels.mT if kind.is_transposed else labels):
                    pieces = trace.pieces(matrix) or []
                    is_pair = leaf == "gate_up_proj" and kind.is_concatenated and len(pieces) == 2
                    roles = ("gate_proj", "up_proj") if is_pair else (leaf,)
                    if len(pieces) != len(roles):
                        return None
                    layers += [
                        layer(f"{name}.{index}.{role}", [piece], sizes[role], kind.has_bias)
                        for role, piece in zip(roles, pieces, strict=True)
                    ]
            if not layers or not all(layers):
                return None
            found[key] = [source for parts in layers for source in parts]
        return found or None

    def _can_be_cut_and_joined(self, parts: list[Source]) -> bool:
        """Not if a transform mixes outputs across a cut, or the parts' inputs differ in order."""
        is_whole = len(parts) == 1 and parts[0].rows is None
        if is_whole or all(p.rounding and p.rounding == parts[0].rounding for p in parts):
            return True
        try:
            read_joined(parts, self._checkpoint, without_codes=True)
        except Error:
            return False  # a fault of the checkpoint comes up again when it is read as dense
        return True
