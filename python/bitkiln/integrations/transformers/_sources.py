"""Which of a checkpoint's tensors give the weight of which module of a model."""

from __future__ import annotations

import dataclasses
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key
from transformers.pytorch_utils import Conv1D

from bitkiln._checkpoint import Checkpoint
from bitkiln._errors import Error, FormatError, naming
from bitkiln._weight import Weight
from bitkiln.integrations.transformers._request import Rounding

EXPERT = re.compile(r"(?P<stack>.+\.experts)\.(?P<index>\d+)\.(?P<role>\w+)")
_ROLES = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
# A router is tiny, and a rounding error in it sends a token to another expert.
_ROUTERS = ("gate", "router", "shared_expert_gate")


@dataclasses.dataclass(frozen=True)
class Source:
    name: str  # in the model; an expert that has no module of its own is "….experts.7.up_proj"
    stored: str  # in the checkpoint
    shape: tuple[int, int]  # [N, K], before any cut
    has_bias: bool
    rounding: Rounding | None = None  # for a dense weight
    is_transposed: bool = False  # the dense weight is [K, N]
    cut: tuple[int, int, int] | None = None  # this process's share: dim, start, stop
    is_tied: bool = False  # a head that reads the embedding's tensor

    @property
    def target(self) -> str:
        """Its name in a checkpoint that is saved."""
        return self.name if self.is_tied else self.stored

    def weight(self, checkpoint: Checkpoint, without_codes: bool = False) -> Weight:
        """This process's share, with the bias that the checkpoint has."""
        if self.rounding is None:
            out_features, in_features = self.shape
            return checkpoint._read(self.stored, in_features, out_features, without_codes, self.cut)
        dense = checkpoint._tensor(f"{self.stored}.weight")
        dense = dense.t() if self.is_transposed else dense
        with naming(self.stored):
            if dense.shape != self.shape:
                raise FormatError(f"the weight is {tuple(dense.shape)}, but must be {self.shape}")
            bias = checkpoint._tensor(f"{self.stored}.bias") if self.has_bias else None
            scheme = self.rounding.bits, self.rounding.group_size, self.rounding.symmetric
            whole = Weight.from_float(dense, bias, *scheme)
            return whole if self.cut is None else whole.shard(*self.cut)

    def read(self, checkpoint: Checkpoint, without_codes: bool = False) -> Weight:
        weight = self.weight(checkpoint, without_codes)
        bias = weight.bias()
        is_with_another_rank = self.cut is not None and self.cut[0] == 1 and self.cut[1] > 0
        if bias is None and self.has_bias and not is_with_another_rank:
            raise FormatError(f"the checkpoint has no tensor {self.stored}.bias")
        if bias is not None and not self.has_bias and not bias.any():
            return weight.with_bias(None)  # AutoGPTQ stores zeros for a layer without one
        return weight

    def estimated_bytes(self, checkpoint: Checkpoint) -> int:
        if self.rounding is None:
            return checkpoint._module_bytes(self.stored)
        group = self.shape[1] if self.rounding.group_size < 1 else self.rounding.group_size
        return int(self.shape[0] * self.shape[1] * (self.rounding.bits / 8 + 3 / group))


def is_stack_of_experts(module: nn.Module | None) -> bool:
    """Whether the module keeps all its experts in two parameters, as Transformers' own do."""
    names = ("gate_up_proj", "down_proj")
    return hasattr(module, "_apply_gate") and all(
        isinstance(getattr(module, name, None), nn.Parameter) for name in names
    )


def find_sources(model: Any, checkpoint: Checkpoint, rounding: Rounding | None) -> list[Source]:
    modules: dict[str, nn.Module] = dict(model.named_modules())
    rename = _renamer(model, modules)
    sources = list(_quantized_sources(checkpoint, modules, rename))
    if rounding is None:
        return sources
    if sources and not rounding.lm_head:
        raise Error("the checkpoint is quantized already; quantize= can only add lm_head=True")
    dense = {
        rename(stored): stored
        for key in checkpoint._tensor_names()
        if key.endswith(".weight")
        and not checkpoint._is_quantized(stored := key[: -len(".weight")])
    }
    if not sources:
        sources += _dense_sources(model, modules, dense, rounding)
    if rounding.lm_head:
        sources += _dense_head(model, modules, dense, rounding, {s.name for s in sources})
    return sources


def _renamer(model: Any, modules: dict[str, nn.Module]) -> Callable[[str], str]:
    """From a module's name in the checkpoint to its name in the model."""
    renamings = [c for c in get_model_conversion_mapping(model) if isinstance(c, WeightRenaming)]
    prefix = f"{model.base_model_prefix}."

    def rename(stored: str) -> str:
        renamed = rename_source_key(f"{stored}.weight", renamings, [])[0].removesuffix(".weight")
        for name in (renamed, stored, prefix + renamed, renamed.removeprefix(prefix)):
            expert = EXPERT.fullmatch(name)
            if name in modules or (expert and expert["stack"] in modules):
                return str(name)
        return str(renamed)

    return rename


def _source(name: str, stored: str, modules: dict[str, nn.Module]) -> Source | None:
    """None if the model has nothing there that a packed layer could replace."""
    module: Any = modules.get(name)
    if isinstance(module, (nn.Linear, Conv1D)):
        is_transposed = isinstance(module, Conv1D)
        rows, columns = module.weight.t().shape if is_transposed else module.weight.shape
        return Source(name, stored, (rows, columns), module.bias is not None, None, is_transposed)
    expert = EXPERT.fullmatch(name)
    if expert is None or not is_stack_of_experts(stack := modules.get(expert["stack"])):
        return None
    experts: Any = stack
    _, hidden, inner = (experts.down_proj.mT if experts.is_transposed else experts.down_proj).shape
    shapes = {
        "gate_proj": (inner, hidden),
        "up_proj": (inner, hidden),
        "gate_up_proj": (2 * inner, hidden),
        "down_proj": (hidden, inner),
    }
    role = _ROLES.get(expert["role"], expert["role"])
    if role not in shapes:
        return None
    name = f"{expert['stack']}.{expert['index']}.{role}"
    return Source(name, stored, shapes[role], experts.has_bias)


def _quantized_sources(
    checkpoint: Checkpoint, modules: dict[str, nn.Module], rename: Callable[[str], str]
) -> Iterator[Source]:
    for stored in checkpoint.modules:
        name = rename(stored)
        expert = EXPERT.fullmatch(name)
        place = modules.get(name, modules.get(expert["stack"]) if expert else None)
        if (source := _source(name, stored, modules)) is not None:
            yield source
        elif place is not None:
            raise FormatError(
                f"{stored} is quantized, but the model has a {type(place).__name__} there, which "
                "bitkiln cannot replace"
            )
        # Otherwise the model has no use for the module, or lacks a weight, which is found later.


def _dense_sources(
    model: Any, modules: dict[str, nn.Module], dense: dict[str, str], rounding: Rounding
) -> Iterator[Source]:
    """The linear layers in the blocks of the language model."""
    body = model if model.config.is_encoder_decoder else model.get_decoder()
    root = next((name for name, module in modules.items() if module is body), "")
    wide = [*(model._keep_in_fp32_modules or ()), *(model._keep_in_fp32_modules_strict or ())]
    stacks = {name for name, module in modules.items() if is_stack_of_experts(module)}
    for name, stored in dense.items():
        steps = name.split(".")
        is_in_block = name.startswith(root) and any(step.isdecimal() for step in steps)
        if not is_in_block or steps[-1] in _ROUTERS or any(step in wide for step in steps):
            continue
        if (source := _source(name, stored, modules)) is not None:
            stacks.discard(".".join(steps[:-2]))
            yield dataclasses.replace(source, rounding=rounding)
    if stacks:
        warnings.warn(
            f"{min(stacks)} and its like stay dense: their experts are stored as one tensor",
            stacklevel=2,
        )


def _dense_head(
    model: Any,
    modules: dict[str, nn.Module],
    dense: dict[str, str],
    rounding: Rounding,
    quantized: set[str],
) -> Iterator[Source]:
    head = model.get_output_embeddings()
    name = next((name for name, module in modules.items() if module is head), None)
    if name is None:
        raise Error(f"lm_head=True, but {type(model).__name__} has no output embeddings")
    if name in quantized:
        return
    tied_to = model.all_tied_weights_keys.get(f"{name}.weight", "").removesuffix(".weight")
    stored = dense.get(name, dense.get(tied_to))
    source = None if stored is None else _source(name, stored, modules)
    if source is None:
        raise FormatError(f"the checkpoint has no dense weight for {name}")
    yield dataclasses.replace(source, rounding=rounding, is_tied=name not in dense)
