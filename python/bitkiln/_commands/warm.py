import argparse
import itertools
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tqdm import tqdm

import bitkiln
from bitkiln._binding import machine
from bitkiln._commands import _files, _model_flags, add_json_flag, positive_integer, print_report

_GPU_DTYPES = ("float16", "bfloat16")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _model_flags.add_arguments(parser)
    parser.add_argument(
        "--arch",
        action="append",
        help="such as sm_90a, or sm_89:76 with its SMs; repeatable. Default: this machine's GPUs",
    )
    parser.add_argument(
        "--dtype", action="append", choices=_GPU_DTYPES, help="repeatable. Default: both"
    )
    parser.add_argument(
        "--tp", type=positive_integer, default=1, metavar="N", help="the tensor-parallel ranks"
    )
    add_json_flag(parser)


def run(arguments: argparse.Namespace) -> None:
    present = (machine.device_arch(index) for index in range(machine.device_count()))
    architectures = sorted(set(arguments.arch or present))
    if not architectures:
        raise bitkiln.Error("this machine has no GPU, so name an architecture: --arch sm_90a")

    # These take seconds to import, which --help should not.
    import torch

    from bitkiln._binding.layer_type import LayerType
    from bitkiln._layout import Options
    from bitkiln.integrations.transformers._outlines import model_outlines
    from bitkiln.integrations.transformers._request import Request, Rounding
    from bitkiln.integrations.transformers.generation import warm_decoder

    checkpoint = bitkiln.Checkpoint(_files.locate(arguments.model))
    settings = _model_flags.rounding(arguments, is_dense=not checkpoint.modules)
    rounding = None if settings is None else Rounding.parse(settings)
    options = Options(arguments.activations, arguments.batch_invariant)
    request = Request(options, arguments.fuse, rounding, ranks=arguments.tp)
    kinds, layer_types = set(), set()
    models: list[Any] = []
    outlines = model_outlines(checkpoint, request, models)
    for weight, use in tqdm(outlines, "Reading layers", disable=None):
        kinds.add((LayerType.of(weight, "cuda", options), use.is_expert))
        layer_types.add((LayerType.of(weight, "cuda", use.options), use.is_expert))
    layer_types |= kinds  # vLLM packs an MLP's gates and ups as it does any other outputs

    dtypes = sorted(set(arguments.dtype or _GPU_DTYPES))
    jobs = [
        (layer_type, getattr(torch, dtype), arch, routed)
        for (layer_type, routed), dtype, arch in itertools.product(
            layer_types, dtypes, architectures
        )
    ]
    pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
    try:
        results = pool.map(lambda job: LayerType.warm(*job), jobs)
        counts = list(tqdm(results, "Compiling", len(jobs), disable=None))
    finally:
        pool.shutdown(cancel_futures=True)
    for model, dtype, arch in itertools.product(models, dtypes, architectures):
        try:
            counts.append(warm_decoder(model, getattr(torch, dtype), arch))
        except bitkiln.Error as error:
            # generate() does without the decoder for the same reason, and the layers are ready.
            print(f"the native decoder is left out for {arch}: {error}", file=sys.stderr)

    compiled, cached = (sum(count[column] for count in counts) for column in range(2))
    report = {
        "architectures": architectures,
        "dtypes": dtypes,
        "layouts": len(kinds),
        "compiled": compiled,
        "cached": cached,
    }
    text = (
        f"{len(kinds)} kinds of layer, for {', '.join(architectures)} in {' and '.join(dtypes)}: "
        f"compiled {compiled} kernels, and found {cached} in the cache"
    )
    print_report(arguments, report, text)
