"""The pieces in which a model is loaded: a layer, fused layers, an embedding, or experts."""

from __future__ import annotations

import abc
import collections
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from bitkiln._binding.layer_type import LayerType
from bitkiln._binding.weight import Weight
from bitkiln._checkpoint import Checkpoint
from bitkiln._errors import Error, FormatError
from bitkiln._layout import Options
from bitkiln._nn.embedding import Embedding, TiedEmbedding
from bitkiln._nn.experts import Experts
from bitkiln._nn.fusion import fuse
from bitkiln._nn.linear import Linear
from bitkiln._nn.mixed_experts import MixedExperts
from bitkiln.integrations.transformers._known_modules import ExpertsKind
from bitkiln.integrations.transformers._modules import PackedExperts, PackedSortedExperts, Stack
from bitkiln.integrations.transformers._reshaping import generalized
from bitkiln.integrations.transformers._sources import EXPERT, Source, read_joined
from bitkiln.integrations.transformers.generation import fusable_children

Note = Callable[[list[Source], Weight], None]


@dataclasses.dataclass(frozen=True)
class Placement:
    device: torch.device
    options: Options
    dtype: torch.dtype
    offload: bool


class Unit(abc.ABC):
    sources: list[Source]

    @abc.abstractmethod
    def sources_by_module(self) -> dict[str, list[Source]]:
        """The model's modules that this replaces."""

    @abc.abstractmethod
    def build(self, checkpoint: Checkpoint, placement: Placement, note: Note) -> list[nn.Module]:
        """Their replacements. `note` is shown the weight of each layer and expert."""

    @abc.abstractmethod
    def outlines(self, checkpoint: Checkpoint, options: Options) -> list[tuple[Weight, Options]]:
        """A weight of each layout that build() would pack, without reading any codes."""


def _options_for(options: Options, names: Iterable[str]) -> Options:
    """For one matrix with the outputs of these layers in turn."""
    leaves = [name.rpartition(".")[2] for name in names]
    is_gated = leaves in (["gate_proj", "up_proj"], ["gate_up_proj"])
    return dataclasses.replace(options, gate_and_up=is_gated)


class LinearUnit(Unit):
    def __init__(self, sources: list[Source]) -> None:
        self.sources = sources

    def sources_by_module(self) -> dict[str, list[Source]]:
        grouped: dict[str, list[Source]] = {}
        for source in self.sources:
            grouped.setdefault(source.name, []).append(source)
        return grouped

    def build(self, checkpoint: Checkpoint, placement: Placement, note: Note) -> list[nn.Module]:
        weights = {
            n: read_joined(parts, checkpoint) for n, parts in self.sources_by_module().items()
        }
        for name, parts in self.sources_by_module().items():
            note(parts, weights[name])
        device, options, dtype, offload = vars(placement).values()
        if len(fused := Weight.fused_if_possible(list(weights.values()))) < len(weights):
            options = _options_for(options, weights)
            return list(fuse(fused[0], weights, device, options, dtype, offload))
        return [
            Linear._of(weight, device, _options_for(options, [name]), name, dtype, offload)
            for name, weight in weights.items()
        ]

    def outlines(self, checkpoint: Checkpoint, options: Options) -> list[tuple[Weight, Options]]:
        layers = self.sources_by_module().items()
        weights = {name: read_joined(parts, checkpoint, True) for name, parts in layers}
        if len(fused := Weight.fused_if_possible(list(weights.values()))) < len(weights):
            return [(fused[0], _options_for(options, weights))]
        return [(weight, _options_for(options, [name])) for name, weight in weights.items()]


class EmbeddingUnit(Unit):
    """An embedding, and the head that is tied to it if there is one."""

    def __init__(self, original: nn.Embedding, source: Source, head: Source | None = None) -> None:
        self.original, self.source, self.head = original, source, head
        self.sources = [source] if head is None else [source, head]

    def sources_by_module(self) -> dict[str, list[Source]]:
        return {source.name: [source] for source in self.sources}

    def build(self, checkpoint: Checkpoint, placement: Placement, note: Note) -> list[nn.Module]:
        device, _, dtype, offload = vars(placement).values()
        settings = self.original, self.source.name, device, dtype
        if self.head is not None:
            head: Any = LinearUnit([self.head]).build(checkpoint, placement, note)[0]
            return [TiedEmbedding._empty_for(*settings)._tie_to(head), head]
        note(self.sources, weight := self.source.read(checkpoint))
        embedding = Embedding._empty_for(*settings, offload)
        embedding._pack([weight], device)
        return [embedding]

    def outlines(self, checkpoint: Checkpoint, options: Options) -> list[tuple[Weight, Options]]:
        """Only a head's, since nothing multiplies by an embedding."""
        return [] if self.head is None else LinearUnit([self.head]).outlines(checkpoint, options)


@dataclasses.dataclass(frozen=True)
class StackOutline:
    weight: Weight  # of the stack's layout
    options: Options
    members: list[int]  # the numbers of its experts


def _by_layout(weights: Iterable[Weight], device_type: str, options: Options) -> list[StackOutline]:
    stacks: dict[int, StackOutline] = {}
    for index, weight in enumerate(weights):
        layout = LayerType.of(weight, device_type, options).id
        stacks.setdefault(layout, StackOutline(weight, options, [])).members.append(index)
    return list(stacks.values())


class ExpertsUnit(Unit):
    def __init__(self, name: str, original: Any, sources: list[Source]) -> None:
        self.name, self.sources, self._original = name, sources, original
        self._by_name = {source.name: source for source in sources}
        self._count = len(original.down_proj)
        self._kind = ExpertsKind.of_settings(original)
        is_single = f"{name}.0.gate_up_proj" in self._by_name or not self._kind.has_gate
        self._inner_roles = (self._kind.inner,) if is_single else ("gate_proj", "up_proj")
        if len(self._by_name) < len(sources):
            raise FormatError(f"the checkpoint has two weights for an expert of {name}")
        wanted = {
            f"{name}.{index}.{role}"
            for index in range(self._count)
            for role in (*self._inner_roles, "down_proj")
        }
        if absent := wanted - set(self._by_name):
            raise FormatError(
                f"{name} has quantized experts, but the checkpoint has no quantized {min(absent)}"
            )
        if extra := set(self._by_name) - wanted:
            raise FormatError(f"the model has {self._count} experts, and no place for {min(extra)}")

    def sources_by_module(self) -> dict[str, list[Source]]:
        return {self.name: self.sources}

    def build(self, checkpoint: Checkpoint, placement: Placement, note: Note) -> list[nn.Module]:
        device, options, dtype, offload = vars(placement).values()

        def stack(roles: tuple[str, ...]) -> Stack:
            everyone = range(self._count)
            name, own = self._stack_name(roles), self._options(options, roles)

            def weights(numbers: Iterable[int], without_codes: bool = False) -> Iterator[Weight]:
                for index in numbers:
                    parts = self._parts(checkpoint, index, roles, without_codes)
                    for role, part in () if without_codes else zip(roles, parts, strict=True):
                        note([self._by_name[f"{self.name}.{index}.{role}"]], part)
                    yield Weight.concat(parts)

            def packed(each: Iterator[Weight], count: int = self._count) -> Experts:
                return Experts._of(each, count, device, own, name, dtype, offload)

            # A fault other than a difference in layout comes again in the last of these three ways.
            with contextlib.suppress(Error):
                return packed(weights(everyone))
            with contextlib.suppress(Error):  # experts of one format may differ in layout by chance
                widest = functools.reduce(generalized, weights(everyone, without_codes=True))
                return packed(generalized(weight, widest) for weight in weights(everyone))
            outlines = _by_layout(weights(everyone, without_codes=True), device.type, own)
            members = [outline.members for outline in outlines]
            return MixedExperts([packed(weights(each), len(each)) for each in members], members)

        *inner, down = map(stack, self._roles_by_stack(checkpoint))
        kind = PackedSortedExperts if self._kind.takes_sorted_rows else PackedExperts
        return [kind(self._original, inner, down)]

    def outlines(self, checkpoint: Checkpoint, options: Options) -> list[tuple[Weight, Options]]:
        projections = self.stack_outlines(checkpoint, options).values()
        return [(stack.weight, stack.options) for stacks in projections for stack in stacks]

    def stack_outlines(
        self, checkpoint: Checkpoint, options: Options
    ) -> dict[str, list[StackOutline]]:
        """What build() would pack for a GPU: each projection's name, and its stacks."""
        return {
            self._stack_name(roles): self._outline(checkpoint, self._options(options, roles), roles)
            for roles in self._roles_by_stack(checkpoint)
        }

    def _outline(
        self, checkpoint: Checkpoint, options: Options, roles: tuple[str, ...]
    ) -> list[StackOutline]:
        everyone = range(self._count)

        def weights() -> Iterator[Weight]:
            return (Weight.concat(self._parts(checkpoint, i, roles, True)) for i in everyone)

        if self._is_rounded_alike(roles):  # reading the others would round them all
            return [StackOutline(next(weights()), options, list(everyone))]
        stacks = _by_layout(weights(), "cuda", options)
        if len(stacks) > 1:
            with contextlib.suppress(Error):
                widest = functools.reduce(generalized, weights())
                alike = _by_layout((generalized(w, widest) for w in weights()), "cuda", options)
                return alike if len(alike) == 1 else stacks
        return stacks

    def _stack_name(self, roles: tuple[str, ...]) -> str:
        """PackedExperts reads what a stack holds from it."""
        return f"{self.name}.{'+'.join(roles)}"

    def _is_rounded_alike(self, roles: tuple[str, ...]) -> bool:
        schemes = {s.rounding for s in self.sources if s.name.endswith(roles)}
        return len(schemes) == 1 and None not in schemes

    def _options(self, options: Options, roles: tuple[str, ...]) -> Options:
        alternates = roles == ("gate_up_proj",) and not self._kind.is_concatenated
        return options if alternates else _options_for(options, roles)

    def _parts(
        self, checkpoint: Checkpoint, index: int, roles: tuple[str, ...], without_codes: bool
    ) -> list[Weight]:
        sources = (self._by_name[f"{self.name}.{index}.{role}"] for role in roles)
        return [source.read(checkpoint, without_codes) for source in sources]

    def _roles_by_stack(self, checkpoint: Checkpoint) -> list[tuple[str, ...]]:
        """Gate and up share a stack, if they can be concatenated in every expert."""
        roles = self._inner_roles
        pairs = (self._parts(checkpoint, index, roles, True) for index in range(self._count))
        can_be_joined = (len(Weight.fused_if_possible(pair)) == 1 for pair in pairs)
        if len(roles) == 1 or self._is_rounded_alike(roles) or all(can_be_joined):
            return [roles, ("down_proj",)]
        return [(role,) for role in (*roles, "down_proj")]


def make_units(model: Any, sources: list[Source], should_fuse: bool) -> Iterator[Unit]:
    modules = dict(model.named_modules())
    stacks: dict[str, list[Source]] = collections.defaultdict(list)
    linears: dict[str, list[Source]] = collections.defaultdict(list)
    for source in sources:
        if source.name not in modules and (expert := EXPERT.fullmatch(source.name)):
            stacks[expert["stack"]].append(source)
        else:
            linears[source.name].append(source)

    embeddings = []
    for name in [name for name in linears if isinstance(modules[name], nn.Embedding)]:
        (source,) = linears.pop(name)
        head = next((s for s in sources if s.is_tied and s.stored == source.stored), None)
        embeddings.append(EmbeddingUnit(modules[name], source, head and linears.pop(head.name)[0]))

    for parent, block in modules.items() if should_fuse else ():
        names = [f"{parent}.{leaf}" for leaf in fusable_children(block)]
        # The last children may be dense, as Qwen3.5's two small ones often are.
        names = list(itertools.takewhile(linears.__contains__, names))
        # Or they may have another format, as v_proj often has in a GGUF file.
        formats = [linears[name][0].format for name in names]
        while len(set(formats[: len(names)])) > 1:
            names.pop()
        if len(names) > 1:
            yield LinearUnit([source for name in names for source in linears.pop(name)])
    yield from (LinearUnit(parts) for parts in linears.values())
    yield from (ExpertsUnit(name, modules[name], members) for name, members in stacks.items())
    yield from embeddings


def unfuse_hooked(model: Any, units: list[Unit]) -> Iterator[Unit]:
    """Where a device map has put hooks on the layers, their block will call each by itself. An
    embedding and its head may then be on different devices."""
    for unit in units:
        modules = map(model.get_submodule, unit.sources_by_module())
        is_hooked = any(hasattr(module, "_hf_hook") for module in modules)
        if is_hooked and isinstance(unit, LinearUnit):
            yield from (LinearUnit(sources) for sources in unit.sources_by_module().values())
        elif is_hooked and isinstance(unit, EmbeddingUnit) and unit.head is not None:
            yield from (EmbeddingUnit(unit.original, unit.source), LinearUnit([unit.head]))
        else:
            yield unit
