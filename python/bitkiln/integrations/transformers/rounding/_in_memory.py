"""Rounds a model that is in memory already."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import nn

from bitkiln._binding.rounding import Candidates, Kind
from bitkiln._binding.views import usable_device
from bitkiln._binding.weight import Weight
from bitkiln._errors import Error, naming
from bitkiln._layout import Options
from bitkiln._nn.packed import PackedModule
from bitkiln.integrations.transformers._known_modules import experts_kind, linear_shape
from bitkiln.integrations.transformers._request import Rounding, Scheme
from bitkiln.integrations.transformers._sources import Source
from bitkiln.integrations.transformers._units import Placement, make_units
from bitkiln.integrations.transformers._weight_readers import (
    FUSED_ENCODER_FLAGS,
    layers_with_read_weights,
)
from bitkiln.integrations.transformers.rounding._adoption import adopt
from bitkiln.integrations.transformers.rounding._calibration import Target, calibrate
from bitkiln.integrations.transformers.rounding._choice import Choice, name_of_head
from bitkiln.integrations.transformers.rounding._matrices import expert_roles, matrix_of
from bitkiln.integrations.transformers.rounding._samples import forwards_for

Module = TypeVar("Module", bound=nn.Module)

_ROUTERS = ("gate", "router", "shared_expert_gate")


def quantize(
    module: Module,
    *,
    bits: int = 4,
    group_size: int = 128,
    symmetric: bool = True,
    lm_head: bool = False,
    skip: Sequence[str] = (),
    overrides: Mapping[str, Mapping[str, Any]] | None = None,
    calibration: Sequence[Any] | None = None,
) -> Module:
    """Replaces the linear layers and experts inside a module with packed ones, and returns it.

    The settings are those of from_pretrained's `quantize`. Every weight is rounded before any is
    replaced, so a bad setting, weight or sample leaves the module as it was.
    """
    if not isinstance(module, nn.Module):
        raise Error(f"quantize takes a torch.nn.Module, not a {type(module).__name__}")
    if linear_shape(module) is not None:
        raise Error("a layer cannot be replaced in place; use bitkiln.Linear.from_float")
    for name, child in module.named_modules():
        if isinstance(child, PackedModule):
            raise Error(f"the model is quantized already ({name}, for one)")
        if hasattr(child, "base_layer"):
            raise Error(f"{name} has an adapter: merge it first, or add it after quantizing")
    rounding = Rounding(bits, group_size, symmetric, lm_head, skip, overrides, calibration)
    if rounding.has_texts and not getattr(module, "name_or_path", ""):
        raise Error(
            f"this {type(module).__name__} names no tokenizer for the calibration's texts, so give "
            "its inputs instead: tensors, tuples of arguments or dicts of keywords"
        )
    rounding = rounding.with_tokenizer(getattr(module, "name_or_path", ""))
    with _without_fused_encoders(module):
        _round(module, rounding)
    return module


@contextlib.contextmanager
def _without_fused_encoders(model: nn.Module) -> Iterator[None]:
    """For good, unless the rounding fails. Their kernel takes only dense weights."""
    with contextlib.ExitStack() as undo:
        for module in model.modules():
            for kind, flag in FUSED_ENCODER_FLAGS.items():
                if isinstance(module, kind):
                    undo.callback(setattr, module, flag, getattr(module, flag))
                    setattr(module, flag, False)
        yield
        undo.pop_all()


def _round(module: nn.Module, rounding: Rounding) -> None:
    choice, targets = _choose(module, rounding)
    solved: dict[str, Weight] = {}
    if rounding.calibration is not None:
        forwards = forwards_for(module, rounding.calibration, rounding.tokenizer)
        solved = calibrate(module, targets, forwards)
    sources = {target.name: list(_rounded_sources(target, solved)) for target in targets}
    with adopt(module, sources, choice, rounding):
        _replace(module, sources, targets)
    choice.solved.clear()


def _choose(model: nn.Module, rounding: Rounding) -> tuple[Choice, list[Target]]:
    head = name_of_head(model) if rounding.lm_head else None
    matrices = dict(_replaceable(model, head))
    if head is not None and head not in matrices:
        raise Error(f"lm_head=True, but {type(model).__name__} needs the weight of {head} dense")
    candidates: Candidates = {name: (Kind.OTHER, 0, 0) for name, _ in model.named_modules() if name}
    for name, shapes in matrices.items():
        kind = Kind.REQUIRED if name == head else Kind.LINEAR
        candidates |= {matrix: (kind, *shape) for matrix, shape in shapes.items()}
    model_type = getattr(getattr(model, "config", None), "model_type", "")
    choice = Choice.make(rounding, candidates, model_type=str(model_type))
    choice.config["lm_head"] = head in choice.schemes
    targets = [
        _target(name, model.get_submodule(name), {m: choice.schemes[m] for m in shapes})
        for name, shapes in matrices.items()
        if shapes.keys() <= choice.schemes.keys()
    ]
    if not targets:
        raise Error(
            f"{type(model).__name__} has no layer that can be rounded: an nn.Linear without hooks, "
            "whose weight is not shared or read by other code, and is of 16 bits on a GPU"
        )
    return choice, targets


def _replaceable(
    model: nn.Module, head: str | None
) -> Iterator[tuple[str, dict[str, tuple[int, int]]]]:
    """The modules that a packed one can stand for, with the shapes of their matrices."""
    uses = collections.Counter(id(p) for _, p in model.named_parameters(remove_duplicate=False))
    modules, read = dict(model.named_modules()), layers_with_read_weights(model)
    for name, module in modules.items():
        own = list(module.parameters(recurse=False))
        is_shared = any(uses[id(p)] > 1 for p in own if name != head or p.ndim == 1)
        if not name or name in read or is_shared or not all(map(_has_usable_type, own)):
            continue
        if (shape := linear_shape(module)) is not None and not _is_router(name, modules):
            yield name, {name: shape}
        elif (kind := experts_kind(module)) is not None:
            sizes, experts = kind.shapes(module), range(len(module.down_proj))
            yield name, {f"{name}.{i}.{r}": sizes[r] for i in experts for r in expert_roles(kind)}


def _has_usable_type(parameter: torch.Tensor) -> bool:
    is_narrow = parameter.dtype in (torch.float16, torch.bfloat16)
    return is_narrow or (parameter.dtype == torch.float32 and not parameter.is_cuda)


def _is_router(name: str, modules: Mapping[str, nn.Module]) -> bool:
    steps = name.split(".")
    parents = (modules[".".join(steps[:i])] for i, step in enumerate(steps) if step in _ROUTERS)
    return any(hasattr(parent, "experts") for parent in parents)


def _target(name: str, module: nn.Module, schemes: dict[str, Scheme]) -> Target:
    matrices = {matrix: matrix_of(module, matrix) for matrix in schemes}
    weight = next(iter(matrices.values())).weight
    with naming(name):
        return Target(
            name, schemes, matrices.__getitem__, usable_device(weight.device), weight.dtype
        )


def _rounded_sources(target: Target, solved: dict[str, Weight]) -> Iterator[Source]:
    for name, scheme in target.schemes.items():
        dense, bias = target.read(name)
        source = Source(name, name, (len(dense), dense.shape[1]), bias is not None, scheme)
        with naming(name):
            weight = (
                solved.pop(name).with_bias(bias) if name in solved else scheme.round(dense, bias)
            )
        source.keep_solution(weight)
        yield source


def _replace(model: nn.Module, sources: dict[str, list[Source]], targets: list[Target]) -> None:
    """Lets go of each dense weight as its layer is replaced."""
    placements = {t.name: Placement(t.device, Options(), t.dtype, offload=False) for t in targets}
    targets.clear()
    every = [source for each in sources.values() for source in each]
    no_checkpoint: Any = None  # every source has its weight
    for unit in list(make_units(model, every, should_fuse=True)):
        names = list(unit.sources_by_module())
        built = unit.build(no_checkpoint, placements[names[0]], lambda _sources, _weight: None)
        for name, packed in zip(names, built, strict=True):
            model.set_submodule(name, packed.train(model.get_submodule(name).training))
