"""Times layers on a GPU, beside cuBLAS, the time to read the weights, and stored peers."""

import argparse
import copy
import functools
import itertools
import math
import os
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from ctypes import c_int32, c_int64, c_void_p
from unittest import mock

import torch
from torch.nn import functional
from tqdm import tqdm

from bitkiln._bench import checkpoints, gpu_report
from bitkiln._bench.gpu_report import Timing
from bitkiln._binding.native import function
from bitkiln._errors import Error
from bitkiln._nn.linear import Linear

# The linear layers of Llama-3-8B, then of Llama-3-70B, with q/k/v and gate/up fused.
_SHAPES = (
    *((4096, 4096), (4096, 6144), (4096, 28672), (14336, 4096)),
    *((8192, 8192), (8192, 10240), (8192, 57344), (28672, 8192)),
)
_ROWS = (1, 8, 16, 32, 64, 128, 256, 512, 1024, 4096)
_FORMAT_ROWS = (1, 16, 64, 128, 4096)

_GRAPH_MICROSECONDS = 500
_HEAVY_FLOPS = 20e9  # such calls reach the power limit, so each case starts after a pause
_PAUSE_SECONDS = 0.1
_TOLERANCE = {torch.float16: 2e-3, torch.bfloat16: 1e-2}

_MODES = {
    gpu_report.ALONE: {"BITKILN_PDL": "0"},
    gpu_report.OVERLAPPED: {"BITKILN_PDL": "1"},
    gpu_report.PORTABLE: {"BITKILN_CUDA_PORTABLE": "1"},
    gpu_report.SEPARATED: {"BITKILN_PDL": "1"},
}

_read = function(
    "bitkiln_private_gpu_read", c_void_p, c_int64, c_void_p, c_int32, c_int32, c_void_p
)


def _copies_beyond_cache(weight_bytes: int) -> int:
    cache = torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
    return max(2, math.ceil(4.2 * cache / weight_bytes))


def _replay_microseconds(graph: torch.cuda.CUDAGraph, count: int) -> list[float]:
    events = [torch.cuda.Event(enable_timing=True) for _ in range(count + 1)]
    for event in events[:-1]:
        event.record()
        graph.replay()
    events[-1].record()
    events[-1].synchronize()
    return [1000 * start.elapsed_time(end) for start, end in itertools.pairwise(events)]


def _captured(calls: Sequence[Callable[[], object]]) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    for call in calls:
        call()
    graph.capture_end()
    return graph


def microseconds_per_call(calls: Sequence[Callable[[], object]], flops: float = 0) -> float:
    """Each call has its own copy of the weights."""
    for call in calls:
        call()
    one_round = _replay_microseconds(_captured(calls), 2)[-1]
    rounds = math.ceil(_GRAPH_MICROSECONDS / one_round)
    graph = _captured([*calls] * rounds)
    if flops > _HEAVY_FLOPS:
        time.sleep(_PAUSE_SECONDS)
    return statistics.median(_replay_microseconds(graph, 9)[2:]) / (rounds * len(calls))


def _microseconds_when_separated(calls: Sequence[Callable[[], object]], flops: float) -> float:
    """An ordinary kernel follows each call, so only a call's own kernels can overlap."""
    counter = torch.zeros(1, device="cuda")

    def separator() -> None:
        counter.add_(1)

    steps = [step for call in calls for step in (call, separator)]
    return 2 * microseconds_per_call(steps, flops) - microseconds_per_call([separator] * 50)


def read_floor(copies: Sequence[torch.Tensor]) -> float:
    sink = torch.zeros(1, dtype=torch.int32, device="cuda")

    def read(packed: torch.Tensor, blocks_per_sm: int) -> None:
        stream = torch.cuda.current_stream()
        where = (blocks_per_sm, stream.device_index, stream.cuda_stream)
        _read(packed.data_ptr(), packed.nbytes, sink.data_ptr(), *where)

    return min(
        microseconds_per_call([functools.partial(read, packed, blocks) for packed in copies])
        for blocks in (1, 2, 4)
    )


def _error(layer: Linear, x: torch.Tensor, expected: torch.Tensor, tolerance: float) -> float:
    error = float((layer(x) - expected).abs_().max() / expected.abs().max())
    if not error <= tolerance:
        raise Error(
            f"off by {error:.1e} for x of {tuple(x.shape)}: {layer.explain(len(x), x.dtype)}"
        )
    return error


def _random_rows(m: int, k: int, dtype: torch.dtype, activations: str) -> torch.Tensor:
    """If the layer will round them, rows that are rounded already, so the tolerance still holds."""
    x = torch.randn(m, k, dtype=dtype, device="cuda")
    if activations == "exact":
        return x
    x = x.float() / x.abs().amax(1, keepdim=True)
    rounded = (127 * x).round() if activations == "int8" else (448 * x).to(torch.float8_e4m3fn)
    return rounded.to(dtype) / 64


def _time_shape(
    name: str, k: int, n: int, rows: Sequence[int], modes: Sequence[str], with_cublas: bool
) -> Iterator[Timing]:
    make, dtype, activations, invariant = checkpoints.GPU_FORMATS[name]
    first = Linear.from_tensors(
        *make(k, n), device="cuda", activations=activations, batch_invariant=invariant
    )
    layers = [first, *(copy.deepcopy(first) for _ in range(_copies_beyond_cache(first.nbytes) - 1))]
    weight = first.dequantize()
    dense = [weight.to(dtype, copy=True) for _ in range(_copies_beyond_cache(2 * k * n))]
    timing = functools.partial(Timing, name, k, n, weight_bytes=first.nbytes)
    if with_cublas:
        yield timing(1, gpu_report.FLOOR, read_floor([layer._packed for layer in layers]))
    for mode in modes:
        with mock.patch.dict(os.environ, _MODES[mode]):
            first.prepare(dtype)
    for m in rows:
        x = _random_rows(m, k, dtype, "int8" if name.startswith("qqq") else activations)
        expected = x.float() @ weight.T
        for mode in modes:
            with mock.patch.dict(os.environ, _MODES[mode]):
                error = _error(first, x, expected, _TOLERANCE[dtype])
                calls = [functools.partial(layer, x) for layer in layers]
                is_separated = mode == gpu_report.SEPARATED
                measure = _microseconds_when_separated if is_separated else microseconds_per_call
                yield timing(m, mode, measure(calls, 2 * m * k * n), error=error)
        if with_cublas:
            products = [functools.partial(functional.linear, x, each) for each in dense]
            yield timing(m, gpu_report.CUBLAS, microseconds_per_call(products, 2 * m * k * n))


def run(arguments: argparse.Namespace) -> tuple[Mapping[str, object], str]:
    """The report, and the same as text."""
    if not torch.cuda.is_available():
        raise Error("torch sees no GPU; --device cpu times the CPU")
    with_peers = arguments.formats is None
    names = [gpu_report.BASE_FORMAT]
    if not with_peers:
        chosen = checkpoints.chosen_formats(arguments.formats, checkpoints.GPU_FORMATS)
        names = list(dict.fromkeys([*names, *chosen]))
    shapes = arguments.shapes or (_SHAPES if with_peers else _SHAPES[:4])
    checkpoints.check_shapes(shapes, 32 if with_peers else checkpoints.GROUP_SIZE)
    rows = sorted(set(arguments.rows or (_ROWS if with_peers else _FORMAT_ROWS)))
    # Only Hopper's kernels overlap, and on any other GPU the portable one is all there is.
    modes = [gpu_report.ALONE]
    if torch.cuda.get_device_capability() == (9, 0):
        modes += [
            gpu_report.OVERLAPPED,
            gpu_report.PORTABLE if with_peers else gpu_report.SEPARATED,
        ]

    torch.manual_seed(0)
    timings: list[Timing] = []
    with torch.inference_mode(), torch.cuda.stream(torch.cuda.Stream()):
        for name, (k, n) in tqdm(list(itertools.product(names, shapes)), disable=None, leave=False):
            timings += _time_shape(name, k, n, rows, modes, name == gpu_report.BASE_FORMAT)
            torch.cuda.empty_cache()

    device = torch.cuda.get_device_name()
    if with_peers:
        timings += gpu_report.stored_peers(timings)
    report = {
        "device": device,
        "versions": {"torch": torch.__version__, "cuda": torch.version.cuda},
        "timings": [vars(timing) for timing in timings],
    }
    describe = gpu_report.describe_peers if with_peers else gpu_report.describe_formats
    if arguments.plot:
        gpu_report.plot(timings, device, arguments.plot)
    return report, f"{device}\n\n{describe(timings)}"
