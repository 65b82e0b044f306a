"""model.generate(): Transformers prepares the call, and the fastest way that can serve it does."""

from __future__ import annotations

import functools
import inspect
import logging
from typing import Any

import torch
from transformers import GenerationMixin, StoppingCriteriaList, StopStringCriteria

from bitkiln._errors import Error
from bitkiln.integrations.transformers.generation import _loop
from bitkiln.integrations.transformers.generation._choice import Choice
from bitkiln.integrations.transformers.generation._engine import Engine
from bitkiln.integrations.transformers.generation._families import HEADS
from bitkiln.integrations.transformers.generation._graph import GraphEngine
from bitkiln.integrations.transformers.generation._native import NativeEngine
from bitkiln.integrations.transformers.generation._plan import (
    Plan,
    plan_for,
    record_of,
    unchecked_native_plan,
)
from bitkiln.integrations.transformers.generation._request import Request, Unserved

NATIVE = "the native decoder"
GRAPH = "the model's own forward in a CUDA graph"
ORDINARY = "Transformers' own loop"
# Without a graph to replay, tensors of a fixed size gain nothing unless they are compiled for.
GRAPH_DEVICES = ("cuda",)

_POSITIONAL = list(inspect.signature(GenerationMixin.generate).parameters)[1:-1]
# Transformers acts on these before it hands over the loop, or withholds what they need.
_ORDINARY_ARGUMENTS = ("custom_generate", "assistant_model", "synced_gpus")
_ORDINARY_SETTINGS = ("disable_compile", "token_healing", "is_assistant")
_OPTED_OUT = "disable_compile is set"
_PLAIN_CACHES = (None, "dynamic", "hybrid")

_logger = logging.getLogger("bitkiln")


def _setting(model: Any, call: dict[str, Any], name: str) -> Any:
    if name in call:
        return call[name]
    configs = (call.get("generation_config"), model.generation_config)
    return next((v for c in configs if (v := getattr(c, name, None)) is not None), None)


def check_call(model: Any, call: dict[str, Any]) -> None:
    for name in _ORDINARY_ARGUMENTS:
        if call.get(name) not in (None, False):
            raise Unserved(f"the call has {name}")
    for name in _ORDINARY_SETTINGS:
        if _setting(model, call, name):
            raise Unserved(f"{name} is set")
    if (_setting(model, call, "num_beams") or 1) > 1:
        raise Unserved("the call asks for beam search")
    if (cache := _setting(model, call, "cache_implementation")) not in _PLAIN_CACHES:
        raise Unserved(f"the call asks for a {cache} cache")


def why_no_graph(model: Any, plan: Plan, compiles: bool) -> str | None:
    if plan.graph is None:
        return plan.why_not_graph
    if model.device.type not in GRAPH_DEVICES and not compiles:
        return "the model is not on a GPU"
    return plan.graph.obstacle


def both(first: str, second: str) -> str:
    return first if first == second else f"{first}, and {second}"


def _note(model: Any, way: str, reason: str | None, is_unforeseen: bool = False) -> None:
    record = record_of(model)
    record.latest_call = way if reason is None else f"{way}, since {reason}"
    is_far_slower = way == ORDINARY and model.device.type == "cuda" and reason != _OPTED_OUT
    if (is_far_slower or is_unforeseen) and record.latest_call not in record.reported:
        record.reported.add(record.latest_call)
        _logger.warning("bitkiln generates with %s", record.latest_call)


def _engine(model: Any, plan: Plan, request: Request, new_choice: Any) -> tuple[Engine, Choice]:
    head = HEADS.get(type(model).__name__)
    if unknown := request.other_inputs - {"inputs_embeds", *(head.prompt_inputs if head else ())}:
        raise Unserved(f"the call passes {min(unknown)} to the model")
    reason, has_failed = plan.why_not_native, False
    if plan.native is not None:
        try:
            engine = NativeEngine(model, *plan.native, request, choice := new_choice())
        except (Unserved, Error) as refusal:
            reason, has_failed = str(refusal), isinstance(refusal, Error)
        else:
            _note(model, NATIVE, None)
            return engine, choice
    obstacle = why_no_graph(model, plan, request.config.compile_config is not None)
    if plan.graph is None or obstacle is not None:
        if has_failed:
            _note(model, ORDINARY, both(reason, str(obstacle)), has_failed)
        raise Unserved(both(reason, str(obstacle)))
    graph_engine = GraphEngine(model, plan.graph, request, choice := new_choice())
    _note(model, GRAPH, reason, has_failed)
    return graph_engine, choice


def _with_stop_strings(model: Any, call: dict[str, Any]) -> dict[str, Any]:
    """Transformers withholds the tokenizer from another loop, even for its own stop strings."""
    strings, tokenizer = _setting(model, call, "stop_strings"), call.get("tokenizer")
    if strings is None or tokenizer is None:
        return call
    criteria = StoppingCriteriaList(call.get("stopping_criteria") or ())
    if not any(type(criterion) is StopStringCriteria for criterion in criteria):
        criteria.insert(0, StopStringCriteria(tokenizer, strings))
    return {**call, "stop_strings": None, "stopping_criteria": criteria}


def _started_if_current(
    model: Any, plan: Plan, request: Request, new_choice: Any
) -> tuple[Engine, Choice] | None:
    if plan.native is None or request.other_inputs:
        return None
    try:
        plan.check_surroundings(model.device)
        engine = NativeEngine(model, *plan.native, request, choice := new_choice())
    except Exception:  # unless the stale plan caused it, it comes again with the checked one
        return None
    return (engine, choice) if plan_for(model) is plan else None


def _engine_ahead_of_check(
    model: Any, plan: Plan, request: Request, new_choice: Any
) -> tuple[Engine, Choice]:
    """Checking that a model has not changed takes several milliseconds. So a GPU starts on the
    prompt with the latest plan, and that work is dropped if the check then fails."""
    if started := _started_if_current(model, plan, request, new_choice):
        _note(model, NATIVE, None)
        return started
    compiles = request.config.compile_config is not None
    return _engine(model, _usable_plan(model, compiles), request, new_choice)


def _usable_plan(model: Any, compiles: bool) -> Plan:
    plan = plan_for(model)
    plan.check_surroundings(model.device)
    obstacle = why_no_graph(model, plan, compiles)
    if plan.native is None and obstacle is not None:
        raise Unserved(both(plan.why_not_native, obstacle))
    return plan


def _generate_fast(model: Any, call: dict[str, Any]) -> Any:
    check_call(model, call)
    is_queued = model.device.type in _loop.QUEUEING_DEVICES
    unchecked = unchecked_native_plan(model) if is_queued else None
    plan = unchecked or _usable_plan(model, _setting(model, call, "compile_config") is not None)
    new_engine = _engine_ahead_of_check if unchecked else _engine

    def loop(
        model: Any,
        input_ids: torch.Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **model_kwargs: Any,
    ) -> Any:
        limit = _loop.max_length(stopping_criteria)
        request = Request.of(input_ids, generation_config, limit, model_kwargs)
        settings = generation_config, logits_processor, stopping_criteria
        new_choice = functools.partial(Choice, *settings, request.batch, model.device)
        engine, choice = new_engine(model, plan, request, new_choice)
        return _loop.run(engine, request, choice, stopping_criteria, call.get("streamer"))

    # The streamer hears of the prompt only once it is certain which loop will run.
    ours = {**_with_stop_strings(model, call), "streamer": None, "custom_generate": loop}
    return type(model).generate(model, **ours)


@functools.wraps(GenerationMixin.generate, assigned=("__doc__",), updated=())
def generate(model: Any, /, *arguments: Any, **keywords: Any) -> Any:
    positional = dict(zip(_POSITIONAL, arguments, strict=False))
    if len(positional) == len(arguments) and not positional.keys() & keywords.keys():
        try:
            return _generate_fast(model, positional | keywords)
        except Unserved as reason:
            _note(model, ORDINARY, str(reason))
    return type(model).generate(model, *arguments, **keywords)


# Pickled models refer to the function by this name.
generate.__module__ = __name__.rpartition(".")[0]
