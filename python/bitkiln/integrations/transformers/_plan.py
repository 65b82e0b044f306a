"""Decides what becomes of every tensor of a checkpoint, before any is loaded."""

from __future__ import annotations

import collections
import dataclasses
import re
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from bitkiln._checkpoint import Checkpoint
from bitkiln._errors import Error, FormatError
from bitkiln._nn.embedding import can_be_packed
from bitkiln.integrations.transformers import _accounting
from bitkiln.integrations.transformers._dense import DenseRoute
from bitkiln.integrations.transformers._known_modules import embedding_shape, linear_shape
from bitkiln.integrations.transformers._matching import Matcher, Sources
from bitkiln.integrations.transformers._request import Rounding, Scheme
from bitkiln.integrations.transformers._routes import Route, Router, list_entries
from bitkiln.integrations.transformers._sources import Source
from bitkiln.integrations.transformers._ties import Ties
from bitkiln.integrations.transformers._weight_readers import layers_with_read_weights
from bitkiln.integrations.transformers.rounding._choice import Choice
from bitkiln.integrations.transformers.rounding._planning import RoundingPlan

# By quant_method, the formats that save_pretrained cannot write.
UNWRITTEN_FORMATS = {"gguf": "GGUF", "mlx": "MLX's format"}


@dataclasses.dataclass
class Plan:
    sources: list[Source]  # of the packed layers
    dense: list[DenseRoute]  # quantized tensors for modules that keep their own code
    left_dense: list[str]  # parameters that were to be rounded, but cannot be packed
    ordinary: list[Route]  # dense tensors, which Transformers loads
    unused: list[str]  # stored tensors that cannot change the result
    choice: Choice  # of the layers that are rounded


def make_plan(
    model: Any,
    conversions: list[Any],
    checkpoint: Checkpoint,
    rounding: Rounding | None,
    dtype: torch.dtype,
) -> Plan:
    """Reads no codes; `model` is on the meta device."""
    rounded = RoundingPlan(model, conversions, checkpoint, rounding)
    router, matcher = Router(model, conversions), Matcher(model, checkpoint, rounded.matrices)
    routes: dict[str, Route] = {}
    strays: list[Route] = []
    for entry in list_entries(checkpoint, rounded.matrices):
        route = matcher.route(entry, router)
        if route.key not in router.state:
            strays.append(route)
        elif (first := routes.setdefault(route.key, route)) is not route:
            if first.converter is None and not matcher.is_named_expert(route.entries[0]):
                _accounting.check_duplicate(checkpoint, first, entry)
            else:
                first.entries += route.entries
                first.patterns += route.patterns

    wanted = {key: r for key, r in routes.items() if any(entry.modules for entry in r.entries)}
    kept = _modules_to_keep(model, matcher, dtype)
    ties = Ties(model, matcher.modules, routes.keys(), kept)
    packed = _packed_routes(matcher, wanted, kept | ties.kept, checkpoint)
    packed |= {name: s for name, s in rounded.stacked.items() if name not in kept | ties.kept}
    sources = [s for found in packed.values() for parts in found.values() for s in parts]
    sources += ties.copies_of(packed)
    # A checkpoint that is saved has to keep its tie, and these formats are never saved.
    if checkpoint.config.get("quant_method") in UNWRITTEN_FORMATS:
        sources += _head_of_quantized_embedding(model, matcher, routes)
        if embedding := _packed_embedding(model, matcher, routes, sources, kept, checkpoint):
            key = f"{embedding.name}.weight"
            packed[key] = {key: [embedding]}
            sources.append(embedding)
    if rounded.head is not None:
        sources += _rounded_head(model, *rounded.head, routes, sources)

    refused = [route for key, route in wanted.items() if key not in packed]
    dense = [
        DenseRoute(
            route,
            model,
            checkpoint,
            isinstance(matcher.modules[route.key.rpartition(".")[0]], Conv1D),
        )
        for route in refused
        if any(entry.is_quantized for entry in route.entries)
    ]
    left_dense = [route.key for route in refused if any(e.is_rounded for e in route.entries)]
    if rounding is not None and not checkpoint.modules:
        taken = {key for found in packed.values() for key in found}
        taken |= model.all_tied_weights_keys.keys()
        taken |= {key for key, route in routes.items() if rounded.is_skipped(route)}
        stacked = (
            f"{n}.{leaf}" for n, k in matcher.stacks.items() for leaf in (k.inner, "down_proj")
        )
        left_dense += [key for key in stacked if key not in taken and key not in left_dense]
    used = {
        name for source in sources if not source.is_tied for name in source.tensor_names(checkpoint)
    }
    made_dense = {route.key for route in dense}
    ordinary = [
        route
        for key, route in routes.items()
        if key not in made_dense and not all(e.key in used or e.is_quantized for e in route.entries)
    ]
    replaced = {key.rpartition(".")[0] for found in packed.values() for key in found}
    _accounting.check_ordinary(checkpoint, ordinary, router.state, replaced)
    strays = [route for route in strays if route.entries[0].key not in used]
    unused = _accounting.check_unused(model, checkpoint, strays)
    return Plan(sources, dense, left_dense, ordinary, unused, rounded.choice)


def _modules_to_keep(model: Any, matcher: Matcher, dtype: torch.dtype) -> set[str]:
    """Those that a packed layer cannot stand for in this model, whatever their class."""
    kept = layers_with_read_weights(model)
    uses = collections.Counter(map(id, matcher.modules.values()))
    kept.update(name for name, module in matcher.modules.items() if uses[id(module)] > 1)
    if wide := "|".join(model._get_dtype_plan(dtype)):  # a GPU's packed layers take 16 bits
        kept.update(name for name in matcher.modules if re.search(wide, f"{name}.weight"))
    return kept


def _packed_routes(
    matcher: Matcher, wanted: dict[str, Route], kept: set[str], checkpoint: Checkpoint
) -> dict[str, Sources]:
    packed: dict[str, Sources] = {}
    for key, route in wanted.items():
        is_router = not matcher.is_named_expert(route.entries[0]) and any(
            checkpoint._is_router(entry.modules[0]) for entry in route.entries if entry.modules
        )
        found = None if is_router else matcher.sources(route)
        if found and not any(target.rpartition(".")[0] in kept for target in found):
            packed[key] = found
    # A module of experts is replaced whole or not at all, and a route may feed two of them.
    while True:
        targets = {target for found in packed.values() for target in found}
        partial = {
            name
            for name, kind in matcher.stacks.items()
            if not {f"{name}.{kind.inner}", f"{name}.down_proj"} <= targets
        }
        spoilt = [
            k for k, found in packed.items() if any(t.rpartition(".")[0] in partial for t in found)
        ]
        if not spoilt:
            return packed
        for key in spoilt:
            del packed[key]


def _head_of_quantized_embedding(
    model: Any, matcher: Matcher, routes: dict[str, Route]
) -> list[Source]:
    """A tied head is packed from the embedding's codes."""
    head = model.get_output_embeddings()
    name = next((name for name, module in matcher.modules.items() if module is head), "")
    key, shape = f"{name}.weight", linear_shape(head)
    route = None if key in routes else routes.get(model.all_tied_weights_keys.get(key))
    if route is None or shape is None or head.bias is not None or not route.entries[0].is_quantized:
        return []
    return [Source(name, route.entries[0].modules[0], shape, False, is_tied=True)]


def _packed_embedding(
    model: Any,
    matcher: Matcher,
    routes: dict[str, Route],
    sources: list[Source],
    kept: set[str],
    checkpoint: Checkpoint,
) -> Source | None:
    """None if the model's embedding is not quantized, or has to be dense."""
    embedding = model.get_input_embeddings()
    name = next((name for name, module in matcher.modules.items() if module is embedding), "")
    key, shape = f"{name}.weight", embedding_shape(embedding)
    route = routes.get(key)
    if shape is None or name in kept or route is None or route.converter is not None:
        return None
    supplied = routes.keys() | {f"{source.name}.weight" for source in sources}
    tied = {target for target, source in model.all_tied_weights_keys.items() if source == key}
    if not route.entries[0].is_quantized or not tied <= supplied:
        return None
    source = Source(name, route.entries[0].modules[0], shape, False)
    return source if can_be_packed(source.read(checkpoint, without_codes=True)) else None


def _rounded_head(
    model: Any, name: str, scheme: Scheme, routes: dict[str, Route], sources: list[Source]
) -> list[Source]:
    head = model.get_submodule(name)
    key, ties = f"{name}.weight", model.all_tied_weights_keys
    if any(source.name == name for source in sources):
        return []
    shape = linear_shape(head)
    is_needed = key in ties.values() or f"{name}.bias" in {*ties, *ties.values()}
    is_needed |= key not in routes and getattr(head, "bias", None) is not None
    if shape is None or is_needed or name in layers_with_read_weights(model):
        raise Error(f"lm_head=True, but {type(model).__name__} needs the weight of {name} dense")
    route = routes.get(key, routes.get(ties.get(key)))
    if route is None or route.converter is not None or route.entries[0].is_quantized:
        raise FormatError(f"the checkpoint has no dense weight for {name}")
    stored = route.entries[0].key.removesuffix(".weight")
    return [Source(name, stored, shape, head.bias is not None, scheme, is_tied=key not in routes)]
