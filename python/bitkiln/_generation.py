"""Generating tokens with a language model of Transformers, on a GPU by replaying one CUDA graph.

The graph is captured from the model's own eager code, so it is ready after two steps.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn import functional
from transformers import Cache, DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from bitkiln._errors import Error
from bitkiln._shortcuts import Shortcuts

# Attention kernels want the mask's rows aligned.
_CAPACITY_MULTIPLE = 64


@dataclasses.dataclass(frozen=True)
class Sampler:
    temperature: float = 0.0  # 0 always takes the likeliest token
    top_p: float = 1.0

    def __call__(self, logits: torch.Tensor) -> torch.Tensor:
        """[batch, vocabulary] -> [batch, 1], without waiting for the device."""
        if self.temperature == 0:
            return logits.argmax(-1, keepdim=True)
        odds, tokens = (logits.float() / self.temperature).softmax(-1).sort(-1, descending=True)
        odds = odds.masked_fill(odds.cumsum(-1) - odds >= self.top_p, 0)
        clocks = torch.empty_like(odds).exponential_()  # the first to ring is a fair draw
        return tokens.gather(-1, (odds / clocks).argmax(-1, keepdim=True))


def _takes(model: Any, keyword: str) -> bool:
    return keyword in inspect.signature(model.forward).parameters


def _cache_keyword(model: Any) -> str:
    """Transformers is renaming it, model by model."""
    return next((key for key in ("cache", "cache_params") if _takes(model, key)), "past_key_values")


def _cache_in(output: Any) -> Any:
    return next((value for value in output.values() if isinstance(value, Cache)), None)


def _next_logits(model: Any, tokens: torch.Tensor, **keywords: Any) -> torch.Tensor:
    logits: torch.Tensor = model(input_ids=tokens, use_cache=True, **keywords).logits[:, -1]
    return logits


class _FixedCache(DynamicCache):  # type: ignore[misc]
    """A copy of a cache, with room to grow in place. Each update writes at `position`."""

    def __init__(self, filled: Any, capacity: int, position: torch.Tensor) -> None:
        super().__init__()
        self._position, self._prompt_length = position, filled.get_seq_length()
        padding = (0, 0, 0, capacity - self._prompt_length)
        self._keys = [functional.pad(layer.keys, padding) for layer in filled.layers]
        self._values = [functional.pad(layer.values, padding) for layer in filled.layers]

    def update(
        self, keys: torch.Tensor, values: torch.Tensor, layer_idx: int, *_: Any, **__: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return (
            self._keys[layer_idx].index_copy_(2, self._position, keys),
            self._values[layer_idx].index_copy_(2, self._position, values),
        )

    def get_seq_length(self, layer_idx: int = 0) -> torch.Tensor:
        return self._position[0]


class StaticStep:
    """One token more, with every tensor at a fixed address and no work for the host."""

    def __init__(
        self, model: Any, cache: Any, tokens: torch.Tensor, total: int, sampler: Sampler
    ) -> None:
        length = cache.get_seq_length()
        capacity = -(-total // _CAPACITY_MULTIPLE) * _CAPACITY_MULTIPLE
        self._sampler, self._tokens = sampler, tokens.clone()
        self._position = torch.tensor([length], device=tokens.device)
        fixed = {_cache_keyword(model): _FixedCache(cache, capacity, self._position)}
        self._mask = torch.zeros(
            len(tokens), 1, 1, capacity, dtype=model.dtype, device=tokens.device
        )
        self._mask[..., length:] = torch.finfo(model.dtype).min
        self._shortcuts = Shortcuts(model)
        self._logits: Callable[..., torch.Tensor] = functools.partial(_next_logits, model, **fixed)
        self._graph: torch.cuda.CUDAGraph | None = None

    def compile(self) -> None:
        self._logits = torch.compile(self._logits, dynamic=False)

    def __call__(self) -> torch.Tensor:
        if self._graph is None:
            self._advance()
        else:
            self._graph.replay()
        return self._tokens

    def capture(self) -> None:
        """After a first step, which has loaded every kernel. Capturing runs nothing."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(self._tokens.device), torch.cuda.graph(graph):
            self._advance()
        self._graph = graph

    def _advance(self) -> None:
        self._mask.index_fill_(-1, self._position, 0)
        with self._shortcuts.applied():
            logits = self._logits(
                self._tokens,
                position_ids=self._position.expand(len(self._tokens), 1),
                attention_mask=self._mask,
            )
        self._tokens.copy_(self._sampler(logits))
        self._position.add_(1)


def why_not_static(model: Any, cache: Any, total: int) -> str | None:
    """What keeps a StaticStep from serving `total` positions of this model, if anything."""
    config = model.config.get_text_config(decoder=True)
    if not (model._can_compile_fullgraph and model._supports_attention_backend):
        return f"{type(model).__name__} does not run with fixed shapes"
    if config._attn_implementation not in ("sdpa", "eager"):
        return f"its attention is {config._attn_implementation}"
    if any(hasattr(module, "_hf_hook") for module in model.modules()):
        return "the model is spread over several devices"
    if any(kind in str(getattr(config, "rope_parameters", "")) for kind in ("dynamic", "longrope")):
        return "the host adapts the position embedding to the length"
    for layer in getattr(cache, "layers", [None]):
        is_wide_window = type(layer) is DynamicSlidingWindowLayer and layer.sliding_window > total
        if not (type(layer) is DynamicLayer or is_wide_window) or layer.keys is None:
            return "not every layer attends to the whole text"
    return None


@torch.no_grad()
def generate(
    model: Any,
    prompt: torch.Tensor,
    max_new_tokens: int,
    sampler: Sampler,
    *,
    static: bool,
    compiled: bool = False,
    notify: Callable[[str], None] = lambda _: None,
) -> Iterator[list[int]]:
    """Yields the next token of each row of `prompt` [batch, length], until the caller stops.

    `static` asks for fixed shapes and, on a GPU, a graph; `notify` hears why not, if it cannot be.
    """
    prompt = prompt.to(model.device)
    total = prompt.shape[1] + max_new_tokens
    only_the_last = {"logits_to_keep": 1} if _takes(model, "logits_to_keep") else {}
    output = model(input_ids=prompt, use_cache=True, **only_the_last)
    cache, tokens = _cache_in(output), sampler(output.logits[:, -1])
    del output
    if cache is None:
        raise Error(f"{type(model).__name__} keeps no cache; use its own generate()")
    yield tokens.flatten().tolist()

    if static and (reason := why_not_static(model, cache, total)):
        notify(f"running without a static cache or a CUDA graph, since {reason}")
        static = False
    if not static:
        growing = {_cache_keyword(model): cache}
        for _ in range(max_new_tokens - 1):
            tokens = sampler(_next_logits(model, tokens, **growing))
            yield tokens.flatten().tolist()
    elif max_new_tokens > 1:
        step = StaticStep(model, cache, tokens, total, sampler)
        del cache
        if compiled:
            step.compile()
        first = step().flatten().tolist()
        if tokens.is_cuda:
            step.capture()
        yield first
        yield from _one_step_ahead(step, max_new_tokens - 2)


def _one_step_ahead(step: StaticStep, count: int) -> Iterator[list[int]]:
    """Keeps a GPU busy with the next token while the caller deals with this one."""

    def start() -> Callable[[], list[int]]:
        tokens = step().flatten()
        host = tokens.to("cpu", non_blocking=True, copy=True)
        event = torch.cuda.current_stream(tokens.device).record_event() if tokens.is_cuda else None

        def finish() -> list[int]:
            if event is not None:
                event.synchronize()
            return host.tolist()

        return finish

    pending = [start() for _ in range(min(count, 1))]
    for remaining in reversed(range(count)):
        if remaining > 0:
            pending.append(start())
        yield pending.pop(0)()
