"""The layers that loading a model would make, without loading it."""

import dataclasses
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping

from bitkiln._binding.layer_type import LayerType
from bitkiln._binding.weight import Weight
from bitkiln._checkpoint import Checkpoint
from bitkiln._errors import Error
from bitkiln._layout import Options
from bitkiln._nn.embedding import Embedding
from bitkiln._nn.experts import Experts
from bitkiln._nn.fusion import empty_group
from bitkiln._nn.linear import Linear
from bitkiln._nn.mixed_experts import MixedExperts
from bitkiln.integrations.transformers._classes import model_class
from bitkiln.integrations.transformers._entry import read_config
from bitkiln.integrations.transformers._modules import PackedExperts
from bitkiln.integrations.transformers._plan import make_plan
from bitkiln.integrations.transformers._quantizer import plan_units
from bitkiln.integrations.transformers._request import Request
from bitkiln.integrations.transformers._units import (
    EmbeddingUnit,
    ExpertsUnit,
    LinearUnit,
    StackOutline,
    Unit,
)


@dataclasses.dataclass(frozen=True)
class Use:
    options: Options
    is_expert: bool = False


def _meta_model(checkpoint: Checkpoint) -> Any:
    """The checkpoint's model on the meta device, as it would be without quantization."""
    path = Path(checkpoint._path)
    name = checkpoint._gguf_file or str(path if path.is_dir() else path.parent)
    config = read_config(name, trust_remote_code=False)
    chosen = model_class(config)
    with torch.device("meta"):
        model = chosen.from_config(config) if hasattr(chosen, "from_config") else chosen(config)
    return model.eval()


def model_outlines(
    checkpoint: Checkpoint, request: Request, models: list[Any] | None = None
) -> Iterator[tuple[Weight, Use]]:
    """The weights of every rank. Those that are quantized already have zeros for codes.

    For a lone rank, `models` then receives the model on the meta device, with a GPU's layer types.
    """
    try:
        model = _meta_model(checkpoint)
    except (Error, OSError):
        # Layers that are no model of Transformers can only be used one by one.
        if request.ranks > 1 or request.rounding is not None:
            raise
        checkpoint._check_nothing_is_left()
        for name in checkpoint.modules:
            yield checkpoint._read(name, without_codes=True), Use(request.options)
        return
    conversions = get_model_conversion_mapping(model)
    plan = make_plan(model, conversions, checkpoint, request.rounding, torch.bfloat16)
    is_wanted = models is not None and request.ranks == 1
    for rank in range(request.ranks):
        for unit in plan_units(model, plan, dataclasses.replace(request, rank=rank)):
            if isinstance(unit, ExpertsUnit):
                projections = unit.stack_outlines(checkpoint, request.options)
                for stack in itertools.chain(*projections.values()):
                    yield stack.weight, Use(stack.options, is_expert=True)
                if is_wanted:
                    original = model.get_submodule(unit.name)
                    model.set_submodule(unit.name, _meta_experts(original, projections))
                continue
            outlines = unit.outlines(checkpoint, request.options)
            for weight, options in outlines:
                yield weight, Use(options)
            if not is_wanted:
                continue
            if isinstance(unit, EmbeddingUnit):
                model.set_submodule(unit.source.name, _meta_embedding(unit, checkpoint))
                if unit.head is None:
                    continue
                unit = LinearUnit([unit.head])
            for name, module in _meta_modules(model, unit, outlines).items():
                model.set_submodule(name, module.eval())
    if models is not None and is_wanted:
        models.append(model)


def _hold_outline(module: Any, weight: Weight, options: Options, *experts: int) -> None:
    layer_type = LayerType.of(weight, "cuda", options)
    size = layer_type.expert_stride if experts else layer_type.nbytes
    module._hold(layer_type, torch.empty(*experts, size, dtype=torch.uint8, device="meta"))
    if weight.bias() is not None:
        module._set_bias(torch.empty(*experts, module.out_features, device="meta"))


def _meta_embedding(unit: EmbeddingUnit, checkpoint: Checkpoint) -> Embedding:
    """One that is tied has the same kernel as one that is not."""
    embedding = Embedding._empty_for(
        unit.original, unit.source.name, torch.device("meta"), torch.bfloat16
    )
    _hold_outline(embedding, unit.source.read(checkpoint, without_codes=True), Options())
    return embedding.eval()


def _meta_modules(model: Any, unit: Unit, outlines: list[tuple[Weight, Options]]) -> dict[str, Any]:
    """What the unit would build, on the meta device."""
    originals = {name: model.get_submodule(name) for name in unit.sources_by_module()}
    if len(outlines) < len(originals):
        ((whole, options),) = outlines
        shapes = {name: tuple(module.weight.shape) for name, module in originals.items()}
        parts = empty_group(shapes, options, torch.bfloat16).parts
        _hold_outline(parts[0], whole, options)
        return dict(zip(originals, parts, strict=True))
    return {n: _meta_layer(Linear, n, *each) for n, each in zip(originals, outlines, strict=True)}


def _meta_layer(kind: Any, name: str, weight: Weight, options: Options, *experts: int) -> Any:
    module = kind.__new__(kind)
    module._start(options, name, torch.bfloat16)
    _hold_outline(module, weight, options, *experts)
    return module


def _meta_experts(original: nn.Module, projections: dict[str, list[StackOutline]]) -> PackedExperts:
    def stack(name: str, outline: StackOutline) -> Any:
        experts = _meta_layer(Experts, name, outline.weight, outline.options, len(outline.members))
        experts._count = len(outline.members)
        return experts

    def projection(name: str, outlines: list[StackOutline]) -> Any:
        stacks = [stack(name, outline) for outline in outlines]
        members = [outline.members for outline in outlines]
        return stacks[0] if len(stacks) == 1 else MixedExperts(stacks, members)

    *inner, down = itertools.starmap(projection, projections.items())
    return PackedExperts(original, inner, down).eval()
