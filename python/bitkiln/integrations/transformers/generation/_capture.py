"""Captures work in a CUDA graph, after a run that shows whether it can be."""

from __future__ import annotations

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from bitkiln.integrations.transformers.generation._choice import RANDOM_NUMBERS_LOCK

_aten = torch.ops.aten
_READ_ON_THE_HOST = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)
_READING = (_aten.item, _aten.is_nonzero)
_INDEXING = (_aten.index, _aten.index_put, _aten.index_put_)
_COPYING = (_aten._to_copy, _aten.copy_, _aten.to)
_RANDOM = (_aten.native_dropout, _aten.bernoulli_, _aten.uniform_, _aten.normal_, _aten.rand_like)


def _devices(*values: Any) -> set[str]:
    return {value.device.type for value in values if isinstance(value, torch.Tensor)}


def _obstacle(operator: Any, arguments: Any, result: Any) -> str | None:
    name = operator.overloadpacket
    if name in _INDEXING:
        indices = [index for index in arguments[1] if index is not None]
        waits = any(index.dtype == torch.bool for index in indices)
        copies = len(_devices(arguments[0], *indices)) > 1
    else:
        waits = name in _READING or any(tag in operator.tags for tag in _READ_ON_THE_HOST)
        is_literal = name is _aten.lift_fresh and result.is_cuda
        copies = is_literal or (name in _COPYING and len(_devices(*arguments, result)) > 1)
    if waits:
        return f"waits for the device in {name.__name__}"
    if copies:
        return "copies between the host and the device"
    if name in _RANDOM or (name is _aten.dropout and arguments[1] > 0 and arguments[2]):
        return "draws random numbers, as dropout does until model.eval()"
    return None


class Rehearsal(TorchDispatchMode):
    """Watches this thread's operators for one that a graph cannot hold.

    A capture that fails may leave torch unable to use the GPU, so it is not simply tried.
    """

    obstacle: str | None = None

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        self.obstacle = self.obstacle or _obstacle(func, args, result)
        return result


@functools.cache
def _capturing_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def capture(
    work: Callable[[], None], device: torch.device, retired: torch.cuda.CUDAGraph | None
) -> torch.cuda.CUDAGraph:
    """Runs nothing and, unlike torch.cuda.graph, neither waits nor empties torch's cache.

    The new graph reuses the memory of a `retired` one, which torch would otherwise keep reserved.
    """
    graph, pool = torch.cuda.CUDAGraph(), None if retired is None else retired.pool()
    with RANDOM_NUMBERS_LOCK, torch.cuda.stream(_capturing_stream(device)), _no_collection():
        # This makes tensors for the generator, which later captures write in any mode.
        with torch.inference_mode(False):
            graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            work()
        finally:
            graph.capture_end()
    return graph


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """The destructor of some unrelated object might call CUDA in a way that ends the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
