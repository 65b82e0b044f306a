"""Makes a model's Origin while it loads."""

from __future__ import annotations

import collections
import copy
import itertools
import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from bitkiln._binding.views import _DTYPES, stored_outline, stored_tensor
from bitkiln._binding.weight import Weight
from bitkiln._checkpoint import Checkpoint
from bitkiln._file_names import quantization_configs
from bitkiln.integrations.transformers._accounting import is_saved_class
from bitkiln.integrations.transformers._plan import Plan
from bitkiln.integrations.transformers._request import Request
from bitkiln.integrations.transformers._saving._configs import is_language_model_of
from bitkiln.integrations.transformers._saving._detaching import watch_offloaded
from bitkiln.integrations.transformers._saving._files import (
    Outline,
    SourceFiles,
    fingerprint_at,
    fingerprint_of,
)
from bitkiln.integrations.transformers._saving._origin import Bundle, Member, Origin, Piece
from bitkiln.integrations.transformers._saving._state import with_elements
from bitkiln.integrations.transformers._saving._structure import shapes_of
from bitkiln.integrations.transformers._sources import Source

# Unused tensors stay in memory up to this much in all. Scales fit, and whole layers do not.
_MAX_HELD_BYTES = 16 << 20


class Recorder:
    """Make it before any module of the model is replaced."""

    def __init__(
        self, model: nn.Module, checkpoint: Checkpoint, plan: Plan, request: Request
    ) -> None:
        self._checkpoint, self._plan, self._request = checkpoint, plan, request
        self._directory = Path(checkpoint._path)
        self._files = SourceFiles(self._directory / name for name in checkpoint._files)
        self._transposed = frozenset(
            f"{name}.weight" for name, module in model.named_modules() if isinstance(module, Conv1D)
        )
        self._fingerprints: dict[str, int] = {}
        self._members: dict[str, tuple[Member, Sequence[str], Sequence[str]]] = {}

    def quantization_config(self) -> dict[str, Any]:
        if self._checkpoint.modules or self._request.rounding is None:
            return copy.deepcopy(self._checkpoint.config)
        return copy.deepcopy(self._plan.choice.config)

    def note(self, sources: list[Source], weight: Weight) -> None:
        """These sources give one layer or expert this weight. Any thread may call it."""
        if self._request.ranks > 1 or sources[0].rounding is not None:
            return
        tensors = [name for source in sources for name in source.tensor_names(self._checkpoint)]
        member = Member(weight.fingerprint(), weight.bias())
        self._members[sources[0].name] = member, [source.stored for source in sources], tensors
        self._take_fingerprints(tensors)

    def finish(self, model: Any) -> Origin | None:
        """None for a model of which this process holds only a share."""
        if self._request.ranks > 1:
            return None
        checkpoint, plan = self._checkpoint, self._plan
        for route in plan.dense:
            modules = [module for entry in route.route.entries for module in entry.modules]
            for key in route.shapes:
                value = with_elements(model, key, model.get_parameter_or_buffer(key))
                self._members[key] = Member(fingerprint_of(value)), modules, route.tensor_names()
            self._take_fingerprints(route.tensor_names())
        paths = (self._directory / name for name in ("config.json", *quantization_configs()))
        configs = {p.name: p.read_text("utf-8-sig", "replace") for p in paths if p.is_file()}
        unused = self._unused(model, json.loads(configs.get("config.json", "{}")))
        self._take_fingerprints(unused)
        pieces = self._pieces()
        outlines = {name: self._outline(name) for name in checkpoint._tensor_names()}
        return Origin(
            quantization_config=self.quantization_config(),
            files=self._files,
            configs=configs,
            outlines=outlines,
            fingerprints=self._fingerprints,
            bundles=tuple(self._bundles({piece.layer for piece in pieces})),
            unused=tuple(unused),
            has_unused_layers=self._has_layers(set(unused)),
            transform_tensors=frozenset(checkpoint._transform_tensors()),
            held={name: checkpoint._tensor(name) for name in _smallest(unused, outlines)},
            names=self._names({piece.layer for piece in pieces}),
            pieces=tuple(pieces),
            rounded=frozenset(f"{s.target}.weight" for s in plan.sources if s.rounding is not None),
            transposed=self._transposed,
            shapes=shapes_of(model),
            dtype=model.dtype,
            offloaded_from=watch_offloaded(model, self._files.paths),
        )

    def _unused(self, model: Any, stored_config: dict[str, Any]) -> list[str]:
        """Without another task's head, since the model is saved under its own class."""
        if is_saved_class(model) or is_language_model_of(model, stored_config):
            return self._plan.unused
        declared = model._keys_to_ignore_on_load_unexpected or ()
        return [
            name
            for name in self._plan.unused
            if self._checkpoint._may_stay_unused(name) or any(re.search(p, name) for p in declared)
        ]

    def _has_layers(self, unused: set[str]) -> bool:
        checkpoint = self._checkpoint
        modules = set(checkpoint.modules) - {source.stored for source in self._plan.sources}
        return any(unused.issuperset(checkpoint._tensor_names(module)) for module in modules)

    def _pieces(self) -> list[Piece]:
        sources = self._plan.sources
        counts = collections.Counter(source.name for source in sources)
        ends: dict[str, int] = collections.Counter()
        pieces = []
        for source in sources:
            if source.rows is not None or counts[source.name] > 1:
                rows = range(source.shape[0]) if source.rows is None else source.rows
                pieces.append(Piece(source.target, rows, source.name, ends[source.name]))
                ends[source.name] += len(rows)
        return pieces

    def _names(self, in_pieces: set[str]) -> dict[str, str]:
        """For the keys that loading only renamed."""
        plan = self._plan
        routes = [*plan.ordinary, *(dense.route for dense in plan.dense)]
        names = {route.key: route.entries[0].key for route in routes if route.converter is None}
        for source in plan.sources:
            stored = f"{source.target}.weight"
            is_stacked = source.rounding is None and self._checkpoint._place(source.stored).experts
            if source.name not in in_pieces and not is_stacked:
                names[f"{source.name}.weight"] = stored
        return names

    def _outline(self, name: str) -> Outline:
        view = stored_outline(self._checkpoint._handle, name)
        return Outline(_DTYPES[view.dtype], tuple(view.shape[: view.ndim]))

    def _take_fingerprints(self, tensors: Iterable[str]) -> None:
        for name in tensors:
            if name not in self._fingerprints:
                data = stored_tensor(self._checkpoint._handle, name).data
                self._fingerprints[name] = fingerprint_at(data, self._outline(name).nbytes)

    def _bundles(self, in_pieces: set[str]) -> Iterable[Bundle]:
        """Members that share a tensor, however indirectly, are in one bundle."""
        whole = {source.name for source in self._plan.sources} - in_pieces
        users = collections.defaultdict(list)
        for name, (_, _, tensors) in self._members.items():
            for tensor in tensors:
                users[tensor].append(name)
        waiting = dict(sorted(self._members.items()))
        for first in list(waiting):
            members: dict[str, Member] = {}
            all_modules: set[str] = set()
            all_tensors: set[str] = set()
            found = [first]
            while found:
                if (name := found.pop()) in waiting:
                    members[name], modules, tensors = waiting.pop(name)
                    found += [user for tensor in tensors for user in users.pop(tensor, ())]
                    all_modules.update(modules)
                    all_tensors.update(tensors)
            if members:
                is_plain = len(members) == len(all_modules) == 1 and first in whole
                is_plain = is_plain and set(map(_module_of, all_tensors)) == all_modules
                yield Bundle(
                    tuple(sorted(all_tensors)), tuple(sorted(all_modules)), members, is_plain
                )


def _smallest(names: list[str], outlines: dict[str, Outline]) -> list[str]:
    by_size = sorted(names, key=lambda name: outlines[name].nbytes)
    totals = itertools.accumulate(outlines[name].nbytes for name in by_size)
    return [name for name, total in zip(by_size, totals, strict=True) if total <= _MAX_HELD_BYTES]


def _module_of(tensor: str) -> str:
    return tensor.rpartition(".")[0]
