"""Generating with the native decoder."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from bitkiln._binding.decoder import (
    CACHE_GRAIN,
    Attention,
    Decoder,
    DeltaRuleCache,
    KeyValueCache,
    State,
    Step,
)
from bitkiln.integrations.transformers.generation import _caches
from bitkiln.integrations.transformers.generation._choice import Choice
from bitkiln.integrations.transformers.generation._description import Description
from bitkiln.integrations.transformers.generation._engine import Engine
from bitkiln.integrations.transformers.generation._request import Request, Unserved

# A prompt runs in pieces of this many rows, which bounds the workspace.
PROMPT_ROWS = {"cuda": 4096, "cpu": 1024}
# Making room takes a few milliseconds. It is made for a quarter more text, or for this many more
# tokens in the whole batch.
SPARE_TOKENS = 2048


def _whole_grains(slots: int) -> int:
    return -(-slots // CACHE_GRAIN) * CACHE_GRAIN


def _padding_lengths(request: Request) -> torch.Tensor:
    mask = request.mask
    if mask is None:
        return torch.zeros(request.batch, dtype=torch.int32, device="cpu")
    if not mask[:, -1].all() or (mask[:, :-1] & ~mask[:, 1:]).any():
        raise Unserved("the attention mask hides more than padding on the left")
    return (~mask).sum(1, dtype=torch.int32)


class NativeEngine(Engine):
    def __init__(
        self,
        model: Any,
        description: Description,
        decoder: Decoder,
        request: Request,
        choice: Choice,
    ) -> None:
        kept = _caches.kept_by_given(request.cache, description.needed_slots)
        super().__init__(request, decoder.device, kept)
        self._model, self._decoder, self._choice = model, decoder, choice
        self._rotary, self._embedding = description.rotary, description.model.embedding
        self._mixers: list[Any] = [block.mixer.body for block in description.model.blocks]
        self._starts = _padding_lengths(request).to(self.device)
        self._positions = request.positions.to(self.device)
        chunk = request.config.prefill_chunk_size or self.length
        if chunk < self.length and self._rotary.depends_on_length(request.positions):
            raise Unserved("prefill_chunk_size changes this model's rotary angles")
        self._prompt_is_native = not request.other_inputs and self._knows_every_token()
        self._first_to_run, self._recomputes_at = request.cached, self._recomputation()
        if self._recomputes_at is not None and self._recomputes_at <= self.length:
            self._first_to_run, self._recomputes_at = 0, None
        self._piece = max(PROMPT_ROWS[self.device.type] // request.batch, 1)
        if self._recomputes_at is None:
            self._piece = min(self._piece, self.length - self._first_to_run)

        description.refresh()
        self.scores = self._new(request.batch, description.vocabulary, dtype=torch.float32)
        self._sampler = choice.native_sampler(self.scores)
        rows = self._rotary.rows(self._positions[..., self._first_to_run :])
        self._tables = [self._new(len(r), 0, r.shape[2], dtype=torch.float32) for r in rows]
        self._caches: list[Any] = [None] * len(self._mixers)
        self._lengths = torch.full_like(self._starts, self._first_to_run)
        self._make_room(0)
        self._write_rotary(self._first_to_run, rows)
        if self._prompt_is_native and self._first_to_run > 0:
            self._load_cache(self._first_to_run)
        # This prompt writes only the engine's own tensors, so it may run before start().
        self._make_steps(self.length - self._first_to_run if self._prompt_is_native else 0)

    def _knows_every_token(self) -> bool:
        """If not, the model's own code gives the token its meaning, or the usual error."""
        least, most = torch.stack(self._tokens.aminmax()).tolist()
        return bool(least >= 0 and most < self._embedding.shape[0])

    def _recomputation(self) -> int | None:
        """The length at which the whole text must run again, if it is still to come."""
        limit, request = self._rotary.recomputes_after, self._request
        if limit is None or request.cached > limit or request.max_slots <= limit + 1:
            return None
        has_every_position = request.model_inputs["position_ids"].shape[-1] == self.length
        if self._first_given > 0 or not (self._prompt_is_native and has_every_position):
            raise Unserved("the text may have to be computed again, but not all of it is given")
        return limit + 1

    # Memory.

    def _new(self, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        return torch.empty(
            shape, dtype=dtype or self._embedding.dtype, device=self._embedding.device
        )

    def _make_room(self, seen: int) -> None:
        """Makes a larger state, which holds the first `seen` slots of the present one."""
        spare = max(self.length // 4, SPARE_TOKENS // self._request.batch, 1)
        slots = _whole_grains(min(self.length + spare, self._request.max_slots))
        self._make_room_for_tokens(slots)
        pad = torch.nn.functional.pad
        self._tables = [pad(t, (0, 0, 0, slots - t.shape[1])) for t in self._tables]
        # Nothing else may hold the old caches, so that each is freed as soon as it is copied.
        self._state: Any = None
        self._decode: Any = None
        self._sample: Any = None
        for index, (mixer, old) in enumerate(zip(self._mixers, self._caches, strict=True)):
            if isinstance(mixer, Attention):
                self._caches[index] = self._key_value_cache(index, slots, old, seen)
            elif old is None:
                self._caches[index] = self._delta_rule_cache(mixer)
        self._state = State(
            self._tokens, self._lengths, self._starts, tuple(self._tables), tuple(self._caches)
        )

    def _key_value_cache(self, index: int, slots: int, old: Any, seen: int) -> KeyValueCache:
        mixer, kept = self._mixers[index], self._kept[index]
        if kept != _caches.EVERY_SLOT:
            slots = min(slots, _whole_grains(kept + self._piece - 1))
        if old is not None and old.keys.shape[2] == slots:
            return KeyValueCache(old.keys, old.values)
        both = self._new(2, self._request.batch, mixer.key_heads, slots, mixer.head_dim)
        cache = KeyValueCache(*both.unbind())
        if old is not None:
            first = _caches.first_kept(kept, seen)
            _caches.write_slots(cache.keys, _caches.read_slots(old.keys, first, seen), seen)
            _caches.write_slots(cache.values, _caches.read_slots(old.values, first, seen), seen)
        return cache

    def _delta_rule_cache(self, rule: Any) -> DeltaRuleCache:
        heads, taps = (self._request.batch, rule.value_heads), rule.convolution.shape[-1]
        return DeltaRuleCache(
            self._new(*heads, taps - 1, 2 * rule.key_dim + rule.value_dim).zero_(),
            self._new(*heads, rule.key_dim, rule.value_dim, dtype=torch.float32).zero_(),
        )

    def _write_rotary(self, first: int, rows: list[torch.Tensor]) -> None:
        self._rotary_filled = first + rows[0].shape[1]
        for table, values in zip(self._tables, rows, strict=True):
            table[:, first : self._rotary_filled] = values

    def _load_cache(self, seen: int) -> None:
        layers = self._request.cache.layers
        for mixer, layer, ours in zip(self._mixers, layers, self._caches, strict=True):
            if isinstance(mixer, Attention):
                _caches.write_slots(ours.keys, layer.keys, seen)
                _caches.write_slots(ours.values, layer.values, seen)
            else:
                _caches.load_delta_rule(mixer, layer, ours)
        self._lengths.fill_(seen)

    # Steps.

    def _make_steps(self, prompt_tokens: int = 0) -> None:
        """Makes the steps of the present state, and runs this many tokens of a prompt."""
        whole, last = divmod(prompt_tokens - 1, self._piece) if prompt_tokens else (0, 0)
        on_gpu = self.device.type == "cuda"
        stream = torch.cuda.current_stream(self.device) if on_gpu else None

        def make(tokens: int, **outputs: Any) -> Step:
            # A workspace belongs to the stream that is current when it is allocated.
            with torch.cuda.stream(stream) if on_gpu else contextlib.nullcontext():
                return Step(self._decoder, self._state, tokens, **outputs)

        may_compile = not self._decoder.has_run
        decodes = self._request.max_slots > self._request.prompt_slots + 1
        with ThreadPoolExecutor() as pool:

            def later(tokens: int, **outputs: Any) -> Callable[[], Step]:
                # A first call's steps compile side by side. Later ones are made as the prompt runs.
                job = functools.partial(make, tokens, **outputs)
                return pool.submit(job).result if may_compile else job

            sample = later(0, scores=self.scores, sampler=self._sampler)
            decode = later(1, scores=self.scores) if decodes else None
            ending = later(last + 1, scores=self.scores) if prompt_tokens else None
            for step in [make(self._piece)] * whole if whole else ():
                step.run()
            if ending is not None:
                ending().run()
            self._sample, self._decode = sample(), decode and decode()

    def start(self) -> None:
        if self._prompt_is_native:
            return
        self.scores.copy_(self._request.prefill(self._model))
        self._load_cache(self.length)
        if not self._request.returns_cache:
            self._request.cache.layers.clear()

    def append(self) -> None:
        self._choice.draw_noise()
        self._sample.run()
        self.length += 1

    def may_run_ahead(self) -> bool:
        return super().may_run_ahead() and self.length != self._recomputes_at

    def advance(self) -> None:
        slot = self.length - 1
        if self.length == self._tokens.shape[1]:
            self._make_room(slot)
            self._make_steps()
        if self.length == self._recomputes_at:
            self._recompute()
            return
        if slot == self._rotary_filled:
            first = self._positions[..., -1:] + (self.length - self._request.prompt_slots)
            self._write_rotary(slot, self._rotary.rows_from(first, self._tokens.shape[1] - slot))
        self._decode.run()

    def _recompute(self) -> None:
        offsets = torch.arange(self.length - self._request.prompt_slots, device=self.device)
        positions = torch.cat([self._positions, self._positions[..., -1:] + 1 + offsets], -1)
        self._write_rotary(0, self._rotary.rows(positions))
        self._lengths.zero_()
        self._make_steps(self.length)

    def finish(self) -> None:
        cache, seen = self._request.cache, self.length - 1
        for index, ours in enumerate(self._caches if self._request.returns_cache else ()):
            if isinstance(ours, KeyValueCache):
                first = _caches.first_kept(self._kept[index], seen)
                keys, values = (_caches.read_slots(x, first, seen) for x in vars(ours).values())
                _caches.store_keys(cache, index, keys, values, seen)
            else:
                _caches.store_delta_rule(self._mixers[index], cache.layers[index], ours, seen)
