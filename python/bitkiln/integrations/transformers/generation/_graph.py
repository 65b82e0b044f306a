"""Generating by replaying the model's own forward in a CUDA graph."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from transformers import DynamicCache, GenerationMixin
from transformers.cache_utils import DynamicLayer

from bitkiln.integrations.transformers.generation import _caches
from bitkiln.integrations.transformers.generation._caches import EVERY_SLOT, RECURRENT_STATE
from bitkiln.integrations.transformers.generation._capture import Rehearsal, capture
from bitkiln.integrations.transformers.generation._choice import Choice
from bitkiln.integrations.transformers.generation._engine import Engine
from bitkiln.integrations.transformers.generation._families import HEADS, STATIC_ROPE_TYPES
from bitkiln.integrations.transformers.generation._lean_model import lean_twin
from bitkiln.integrations.transformers.generation._request import Request, Unserved

# Attention reads the whole capacity, and each new capacity needs a new graph. Capacities are
# multiples of this, and about a quarter apart.
CAPACITY_GRAIN = 256
# A graph is kept for the next call, with its cache, unless that is larger than this.
_MAX_KEPT_BYTES = 1 << 28
_LAYER_TYPES = ("full_attention", "sliding_attention", "linear_attention", "conv")


class GraphPlan:
    """What is known of a model whose forward runs with tensors of a fixed size."""

    def __init__(self, model: Any) -> None:
        kind, config = type(model), model.config.get_text_config(decoder=True)
        if not (model._can_compile_fullgraph and model._supports_attention_backend):
            raise Unserved(f"{kind.__name__} does not run with fixed shapes")
        for method in ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation"):
            is_usual = getattr(kind, method) is getattr(GenerationMixin, method)
            if not is_usual and kind.__name__ not in HEADS:
                raise Unserved(f"{kind.__name__} prepares each step in its own way")
        if config._attn_implementation not in ("sdpa", "eager"):
            raise Unserved(f"the model's attention is {config._attn_implementation}")
        rope = getattr(config, "rope_parameters", None) or {}
        for each in (rope, *(value for value in rope.values() if isinstance(value, dict))):
            if each.get("rope_type", "default") not in STATIC_ROPE_TYPES:
                raise Unserved(f"the host adapts the {each['rope_type']} rotary embedding")

        self.needed = _caches.kept_by_default(model.config)
        self.layer_types = getattr(config, "layer_types", None)
        if unknown := set(self.layer_types or ()) - set(_LAYER_TYPES):
            raise Unserved(f"the config has a layer of type {min(unknown)}")
        if not self.layer_types and getattr(config, "attention_chunk_size", None):
            raise Unserved("the model attends in chunks")
        if self.needed == [RECURRENT_STATE] * len(self.needed):
            raise Unserved("the model has no attention")
        if len(self.needed) != config.num_hidden_layers:
            raise Unserved("some of the model's layers share a cache")
        # A model with one mask applies the window to every layer, whatever layer_types says.
        self.has_one_mask = not self.layer_types or not hasattr(type(config), "layer_types")
        window = getattr(config, "sliding_window", None) or EVERY_SLOT
        if self.has_one_mask and set(self.needed) != {window}:
            raise Unserved("the config's layer_types disagree with its model")
        self.max_positions: int | None = getattr(config, "max_position_embeddings", None)
        self.obstacle: str | None = None  # what a rehearsal has found
        self.is_rehearsed = False
        # From the latest call: its step, if that is worth keeping, and its graph. A list, so that
        # only one thread can take them.
        self.spare: list[tuple[FixedStep | None, torch.cuda.CUDAGraph | None]] = []


class _FixedLayer(DynamicLayer):  # type: ignore[misc]
    """One layer's keys and values. Each update writes at `place`."""

    def __init__(self, like: Any, capacity: int, place: torch.Tensor, slot: torch.Tensor) -> None:
        super().__init__()
        self.keys, self.values = (
            x.new_empty(*x.shape[:2], capacity, x.shape[3]) for x in (like.keys, like.values)
        )
        self._place, self._slot, self.is_initialized = place, slot, True

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> Any:
        self.keys.index_copy_(2, self._place, keys)
        self.values.index_copy_(2, self._place, values)
        return self.keys, self.values

    def get_seq_length(self) -> torch.Tensor:
        return self._slot[0]


class FixedStep:
    """One token more, with every tensor at a fixed address and no work for the host.

    A layer with a window has exactly that many places, so each key replaces the one that expires.
    """

    def __init__(
        self, plan: GraphPlan, kept: list[int], like: Any, capacity: int, dtype: torch.dtype
    ) -> None:
        example = next(layer.keys for layer in like.layers if hasattr(layer, "keys"))
        self.capacity, self.kept, self._needed = capacity, kept, plan.needed
        self.tokens = example.new_zeros(len(example), 1, dtype=torch.int64)
        self.slot = example.new_zeros(1, dtype=torch.int64)
        self.positions = self.scores = torch.empty(0)
        self.graph: torch.cuda.CUDAGraph | None = None
        # By what a layer keeps.
        sizes = {k: min(k or capacity, capacity) for k in kept if k != RECURRENT_STATE}
        self._places = {k: torch.zeros_like(self.slot) for k in sizes}
        self._sizes = sizes
        self.cache = DynamicCache()
        self.cache.layers = [
            _FixedLayer(layer, sizes[k], self._places[k], self.slot) if k in sizes else layer
            for k, layer in zip(kept, like.layers, strict=True)
        ]
        # By what a layer keeps, and by how much of that it sees.
        self._masks = {
            (k, window): example.new_empty(len(example), 1, 1, sizes[k], dtype=dtype)
            for k, window in zip(kept, plan.needed, strict=True)
            if k in sizes
        }
        masks = [self._masks.get(pair) for pair in zip(kept, plan.needed, strict=True)]
        self._mask_argument: Any = masks[0]
        if not plan.has_one_mask:
            self._mask_argument = dict(zip(plan.layer_types or (), masks, strict=True))

    @property
    def nbytes(self) -> int:
        fixed = (layer for layer in self.cache.layers if isinstance(layer, _FixedLayer))
        return sum(layer.keys.nbytes + layer.values.nbytes for layer in fixed)

    def load(self, cache: Any, visible: torch.Tensor) -> None:
        """`visible` [batch, seen] is false at padding."""
        seen = visible.shape[1]
        self.slot.fill_(seen)
        for ours, theirs in zip(self.cache.layers, cache.layers, strict=True):
            if isinstance(ours, _FixedLayer):
                # A masked NaN would still spoil the sum.
                _caches.write_slots(ours.keys.zero_(), theirs.keys, seen)
                _caches.write_slots(ours.values.zero_(), theirs.values, seen)
        for (_, window), mask in self._masks.items():
            hidden = torch.finfo(mask.dtype).min
            recent = visible[:, None, _caches.first_kept(window, seen) :, None]
            values = torch.where(recent, 0, hidden).to(mask.dtype)
            _caches.write_slots(mask.fill_(hidden).mT, values, seen)

    def store(self, cache: Any, seen: int) -> None:
        """Copies the first `seen` slots into Transformers' cache."""
        for index, (kept, ours) in enumerate(zip(self.kept, self.cache.layers, strict=True)):
            if isinstance(ours, _FixedLayer):
                first = _caches.first_kept(kept, seen)
                keys, values = (
                    _caches.read_slots(x, first, seen).clone() for x in (ours.keys, ours.values)
                )
                _caches.store_keys(cache, index, keys, values, seen)

    def run(self, forward: Callable[..., Any], cache_keyword: str) -> None:
        for kept, place in self._places.items():
            torch.remainder(self.slot, self._sizes[kept], out=place)
        for (kept, window), mask in self._masks.items():
            mask.index_fill_(-1, self._places[kept], 0)
            if kept != window and window < self.capacity:
                # Until a slot expires, this hides a place that no slot has reached.
                expired = (self.slot - window) % self.capacity
                mask.index_fill_(-1, expired, torch.finfo(mask.dtype).min)
        outputs = forward(
            input_ids=self.tokens,
            position_ids=self.positions,
            attention_mask=self._mask_argument,
            use_cache=True,
            return_dict=True,
            **{cache_keyword: self.cache},
        )
        self.scores.copy_(outputs.logits[:, -1])
        self.slot.add_(1)
        self.positions.add_(1)


class GraphEngine(Engine):
    def __init__(self, model: Any, plan: GraphPlan, request: Request, choice: Choice) -> None:
        if plan.obstacle is not None:
            raise Unserved(plan.obstacle)
        super().__init__(request, model.device, _caches.kept_by_given(request.cache, plan.needed))
        self._model, self._plan, self._choice = model, plan, choice
        self._compiles = request.config.compile_config is not None
        self._step: FixedStep | None = None
        # Whether this thread has run the step's shapes, and so loaded all that they need.
        self._is_warm = False
        self._retired: torch.cuda.CUDAGraph | None = None
        self._make_room_for_tokens(self._capacity())

    def _capacity(self) -> int:
        slots = min(self.length + max(self.length // 8, 64), self._request.max_slots)
        grain = max(CAPACITY_GRAIN, 1 << max(slots.bit_length() - 3, 0))
        return -(-slots // grain) * grain

    @functools.cached_property
    def _twin(self) -> Any:
        return self._model if self._compiles else lean_twin(self._model)

    @functools.cached_property
    def _forward(self) -> Any:
        return torch.compile(self._twin.forward, dynamic=False) if self._compiles else self._twin

    def start(self) -> None:
        self.scores = self._request.prefill(self._model)

    def append(self) -> None:
        self._tokens[:, self.length] = self._choice.choose(self.scores)
        self.length += 1

    def may_run_ahead(self) -> bool:
        # A table of learned positions ends there.
        is_within = self._plan.max_positions is None or self.length <= self._plan.max_positions
        return is_within and super().may_run_ahead()

    def _next_step(self) -> FixedStep:
        """A step with room for more tokens, which has seen every slot but the last."""
        request, seen = self._request, self.length - 1
        cache, capacity = request.cache, self._capacity()
        if self._step is not None:
            self._step.store(cache, seen)
            self._retired, self._step = self._step.graph or self._retired, None
        positions = request.positions[..., -1:].to(self.device)
        positions = positions + (self.length - request.prompt_slots)

        step = self._take_spare(capacity, positions)
        if step is None:
            step = FixedStep(self._plan, self._kept, cache, capacity, self._model.dtype)
            step.positions, step.scores = torch.empty_like(positions), self.scores
        self.scores = step.scores
        self._make_room_for_tokens(step.capacity)
        step.positions.copy_(positions)
        visible = torch.ones(request.batch, seen, dtype=torch.bool, device=self.device)
        if request.mask is not None:
            visible[:, : request.prompt_slots] = request.mask
        step.load(cache, visible)
        if not request.returns_cache:
            for layer in cache.layers:
                if hasattr(layer, "keys"):
                    layer.keys = layer.values = None
        return step

    def _take_spare(self, capacity: int, positions: torch.Tensor) -> FixedStep | None:
        try:
            step, graph = self._plan.spare.pop()
        except IndexError:
            return None
        if (
            step is not None
            and not self._compiles
            and capacity <= step.capacity <= max(2 * capacity, 4 * CAPACITY_GRAIN)
            and (step.kept, len(step.tokens)) == (self._kept, self._request.batch)
            and step.positions.shape == positions.shape
        ):
            return step
        self._retired = self._retired or graph
        return None

    def advance(self) -> None:
        if self._step is None or self.length >= self._step.capacity:
            self._step, self._is_warm = self._next_step(), False
        step, plan, keyword = self._step, self._plan, self._request.cache_keyword
        step.tokens.copy_(self._tokens[:, self.length - 1 : self.length])
        if not plan.is_rehearsed:
            with Rehearsal() as rehearsal:
                step.run(self._twin, keyword)
            if rehearsal.obstacle is not None:
                plan.obstacle = f"the model's forward {rehearsal.obstacle}"
            plan.is_rehearsed, self._is_warm = True, not self._compiles
            return
        can_capture = self._is_warm and plan.obstacle is None and self.device.type == "cuda"
        if step.graph is None and can_capture:
            work = functools.partial(step.run, self._forward, keyword)
            step.graph, self._retired = capture(work, self.device, self._retired), None
        if step.graph is None:
            step.run(self._forward, keyword)
            self._is_warm = True
        else:
            step.graph.replay()

    def finish(self) -> None:
        step = self._step
        if step is None:
            return
        if self._request.returns_cache:
            step.store(self._request.cache, self.length - 1)
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()  # the next call may use another
        # Recurrent layers keep their state in the caller's cache, so their step serves no other.
        is_kept = RECURRENT_STATE not in self._kept and step.nbytes <= _MAX_KEPT_BYTES
        self._plan.spare[:] = [(step if is_kept else None, step.graph or self._retired)]
