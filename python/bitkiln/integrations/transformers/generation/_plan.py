"""Which ways of generating can serve a model. A plan is kept until the model changes."""

from __future__ import annotations

import dataclasses
import sys
import weakref
from typing import Any

import torch

from bitkiln._binding.decoder import Decoder
from bitkiln._errors import Error
from bitkiln._nn.packed import PackedModule
from bitkiln.integrations.transformers.generation._description import Description, describe
from bitkiln.integrations.transformers.generation._fingerprint import fingerprint
from bitkiln.integrations.transformers.generation._fused_blocks import original_class
from bitkiln.integrations.transformers.generation._graph import GraphPlan
from bitkiln.integrations.transformers.generation._hooks import (
    has_global_hooks,
    is_intercepted,
    is_known_class,
    is_known_code,
)
from bitkiln.integrations.transformers.generation._request import Unserved

# Methods that Transformers' loop calls at each step, and ours does not.
_STEP_METHODS = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation")
# Functions that people replace in a family's Python module, or in Transformers' table.
_PATCHED_FUNCTIONS = ("apply_rotary_pos_emb", "rotate_half", "eager_attention_forward")


def _check_nothing_watches(model: Any) -> None:
    """Python code that is not known must run at every step, which only the ordinary loop does."""
    if model.config.is_encoder_decoder:
        raise Unserved("the model has an encoder")
    if model.training:
        raise Unserved("the model is in training mode")
    config = model.config.get_text_config(decoder=True)
    if getattr(config, "use_bidirectional_attention", None) not in (None, False, "vision"):
        raise Unserved("the model's attention is not causal")
    if not getattr(config, "is_causal", True):
        raise Unserved("the model's attention is not causal")
    for name in _STEP_METHODS:
        method = getattr(model, name)
        if getattr(method, "__self__", None) is not model or not is_known_code(method):
            raise Unserved(f"the model's {name} has been replaced")
    for name, module in model.named_modules():
        if hasattr(module, "_hf_hook"):
            raise Unserved("the model is spread over several devices")
        if is_intercepted(module):
            raise Unserved(f"{name or 'the model'} has a hook, or a forward of its own")
        if not is_known_class(original_class(module)):
            raise Unserved(f"{name or 'the model'} runs code that is not Transformers' own")
    if model.device.type == "meta":
        raise Unserved("the model is on the meta device")
    if len({tensor.device for tensor in (*model.parameters(), *model.buffers())}) > 1:
        raise Unserved("the model is spread over several devices")


class Plan:
    """Holds no reference to the model itself, which would keep it from being freed."""

    def __init__(self, model: Any) -> None:
        self.native: tuple[Description, Decoder] | None = None
        self.graph: GraphPlan | None = None
        self.why_not_native = self.why_not_graph = ""
        sources = {original_class(module).__module__ for module in model.modules()}
        self._sources = [name for name in sources if name.startswith("transformers.models.")]
        try:
            _check_nothing_watches(model)
        except Unserved as reason:
            self.why_not_native = self.why_not_graph = str(reason)
            return
        try:
            description = describe(model)
            self.native = description, Decoder(description.model)
        except (Unserved, Error) as reason:
            self.why_not_native = str(reason)
        try:
            self.graph = GraphPlan(model)
        except Unserved as reason:
            self.why_not_graph = str(reason)

    def check_surroundings(self, device: torch.device) -> None:
        """What is no part of the model, and yet changes what it does."""
        if has_global_hooks():
            raise Unserved("there is a hook on every module")
        if device.type in ("cpu", "cuda") and torch.is_autocast_enabled(device.type):
            raise Unserved("autocast is on")
        for source in self._sources:
            for name in _PATCHED_FUNCTIONS:
                function = vars(sys.modules[source]).get(name)
                if hasattr(function, "__globals__") and not is_known_code(function):
                    raise Unserved(f"{source}.{name} has been replaced")


@dataclasses.dataclass
class Record:
    """What is remembered of one model between calls."""

    planned: tuple[list[Any], Plan, list[Any]] | None = None
    latest_call: str | None = None
    reported: set[str] = dataclasses.field(default_factory=set)

    def forget_plan(self, _freed: Any = None) -> None:
        self.planned = None


_RECORDS: weakref.WeakKeyDictionary[Any, Record] = weakref.WeakKeyDictionary()


def record_of(model: Any) -> Record:
    return _RECORDS.setdefault(model, Record())


def unchecked_native_plan(model: Any) -> Plan | None:
    """The latest plan, if running its decoder is safe even though the model may have changed."""
    planned = record_of(model).planned
    if planned is None or planned[1].native is None or not planned[1].native[1].is_intact:
        return None
    return planned[1] if planned[0][0] == torch.is_inference_mode_enabled() else None


def plan_for(model: Any) -> Plan:
    record = record_of(model)
    # Tensors that are made in inference mode cannot be written outside it.
    notes = [torch.is_inference_mode_enabled(), *fingerprint(model)]
    planned = record.planned
    if planned is None or planned[0] != notes:
        planned = record.planned = None  # frees its memory first
        with torch.no_grad():
            plan = Plan(model)
        # A plan keeps the weights' memory, so it must go as soon as the model moves elsewhere.
        packed = (m._packed for m in model.modules() if isinstance(m, PackedModule))
        watchers = [weakref.ref(t, record.forget_plan) for t in packed if t is not None]
        planned = record.planned = notes, plan, watchers
    return planned[1]
