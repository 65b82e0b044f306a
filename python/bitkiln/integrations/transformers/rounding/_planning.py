"""Chooses what is rounded as a checkpoint loads, experts that it stacks in one tensor included."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

from bitkiln._binding.rounding import Candidates, Kind
from bitkiln._checkpoint import Checkpoint
from bitkiln._errors import Error
from bitkiln.integrations.transformers._known_modules import ExpertsKind, experts_kind
from bitkiln.integrations.transformers._request import Rounding, Scheme
from bitkiln.integrations.transformers._routes import Route, Router, list_entries
from bitkiln.integrations.transformers._sources import InStack, Source
from bitkiln.integrations.transformers.rounding._choice import Choice, name_of_head
from bitkiln.integrations.transformers.rounding._matrices import expert_roles, place_of_role


class RoundingPlan:
    def __init__(
        self, model: Any, conversions: list[Any], checkpoint: Checkpoint, rounding: Rounding | None
    ) -> None:
        self.choice = Choice()
        self.matrices: dict[str, Scheme] = {}  # by stored module, for those with a `weight`
        self.stacked: dict[str, dict[str, list[Source]]] = {}  # by module and parameter
        self.head: tuple[str, Scheme] | None = None
        if rounding is None:
            return
        if checkpoint.modules and (rounding.calibration is not None or not rounding.lm_head):
            raise Error("the checkpoint is quantized already; quantize= can only add lm_head=True")
        dense = None if checkpoint.modules else checkpoint
        stacks = dict(stacked_experts(model, conversions, dense)) if dense else {}
        candidates: Candidates = {
            source.stored: (Kind.LINEAR, *source.shape)
            for stack in stacks.values()
            for sources in stack.values()
            for source in sources
        }
        head = name_of_head(model) if rounding.lm_head else None
        if head is not None:
            candidates[head] = Kind.REQUIRED, 0, 0
        self.choice = Choice.make(rounding, candidates, dense)
        schemes = self.choice.schemes
        self.choice.config["lm_head"] = head in schemes
        self.head = (head, schemes[head]) if head in schemes else None
        self.matrices = {name: schemes[name] for name in schemes.keys() - candidates.keys()}
        for name, stack in stacks.items():
            self._add_stack(name, stack)

    def _add_stack(self, name: str, stack: dict[str, list[Source]]) -> None:
        """A module of experts is rounded whole or not at all."""
        schemes, skipped = self.choice.schemes, self.choice.skipped
        for sources in stack.values():
            if sources[0].stored in skipped and sources[0].in_stack is not None:
                skipped.add(sources[0].in_stack.weight.removesuffix(".weight"))
        if all(source.stored in schemes for sources in stack.values() for source in sources):
            self.stacked[name] = {
                key: [dataclasses.replace(s, rounding=schemes[s.stored]) for s in sources]
                for key, sources in stack.items()
            }

    def is_skipped(self, route: Route) -> bool:
        return all(
            entry.key.removesuffix(".weight") in self.choice.skipped for entry in route.entries
        )


def stacked_experts(
    model: Any, conversions: list[Any], checkpoint: Checkpoint
) -> Iterator[tuple[str, dict[str, list[Source]]]]:
    """Each module of experts whose parameters are stored whole, with the sources of each."""
    kinds = {name: kind for name, m in model.named_modules() if (kind := experts_kind(m))}
    if not kinds:
        return
    router = Router(model, conversions)
    routes = {route.key: route for route in map(router.route, list_entries(checkpoint, ()))}
    for name, kind in kinds.items():
        module = model.get_submodule(name)
        stored = {
            leaf: _stored_whole(routes.get(f"{name}.{leaf}"), getattr(module, leaf), checkpoint)
            for leaf in kind.parameters
        }
        if all(stored.values()):
            yield name, _sources_of(name, module, kind, stored)


def _stored_whole(
    route: Route | None, parameter: Any, checkpoint: Checkpoint
) -> tuple[str, bool] | None:
    """The one tensor that gives the parameter, and whether Transformers would transpose it."""
    if route is None:
        return None
    key, shape = route.entries[0].key, checkpoint._outline(route.entries[0].key).shape
    is_turned = False
    for step in getattr(route.converter, "operations", ()):
        if type(step).__name__ != "Transpose" or {step.dim0 % 3, step.dim1 % 3} != {1, 2}:
            return None
        is_turned = shape != parameter.shape if step.check_dims else not is_turned
    return (key, is_turned) if shape == (parameter.mT if is_turned else parameter).shape else None


def _sources_of(
    name: str, module: Any, kind: ExpertsKind, stored: dict[str, Any]
) -> dict[str, list[Source]]:
    # Saved one by one, the experts keep the checkpoint's prefix if the loader will know it.
    key = stored["down_proj"][0]
    prefix = key.removesuffix(".down_proj") if key.endswith(".experts.down_proj") else name
    sources: dict[str, list[Source]] = {}
    for role in expert_roles(kind):
        parameter, outputs = place_of_role(module, role)
        weight, is_turned = stored[parameter]
        bias = stored[f"{parameter}_bias"][0] if kind.has_bias else None
        sources.setdefault(f"{name}.{parameter}", []).extend(
            Source(
                f"{name}.{index}.{role}",
                f"{prefix}.{index}.{role}",
                kind.shapes(module)[role],
                kind.has_bias,
                is_transposed=kind.is_transposed != is_turned,
                in_stack=InStack(weight, bias, index, outputs),
            )
            for index in range(len(module.down_proj))
        )
    return sources
