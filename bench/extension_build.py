"""Times bitkiln.jit.Extension beside torch.utils.cpp_extension.load, which needs ninja.

Both build the same eight sources with the same flags and number of jobs, each step in a new
process that has imported torch. The clock stops before the dlopen at which both end. It starts
after the builder's own import, but for one row.
"""

import argparse
import gc
import importlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

NAME = "timed_ops"
FLAGS = ["-O2"]
MODULES = {"torch": "torch.utils.cpp_extension", "bitkiln": "bitkiln.jit"}
SOURCES = 8
WARM_RUNS = 5

SOURCE = """{includes}

static at::Tensor shift(const at::Tensor& x) {{ return x + {amount}; }}

TORCH_LIBRARY_FRAGMENT(timed_ops, m) {{ m.def("shift{index}", shift); }}
"""


def time_load(builder: str, directory: Path, amount: int) -> tuple[float, float]:
    """Seconds without and with the builder's import."""
    import torch

    gc.collect()  # or the collection that importing torch made due lands in either clock
    before_import = time.perf_counter()
    module = importlib.import_module(MODULES[builder])
    import_seconds = time.perf_counter() - before_import
    sources = sorted(map(str, directory.glob("*.cpp")))
    cache = directory / builder
    cache.mkdir(mode=0o700, exist_ok=True)
    found_at = []
    load_library = torch.ops.load_library

    def stop_clock_and_load(path: str) -> None:
        found_at.append(time.perf_counter())
        load_library(path)

    torch.ops.load_library = stop_clock_and_load
    start = time.perf_counter()
    if builder == "torch":
        module.load(NAME, sources, FLAGS, build_directory=str(cache), is_python_module=False)
    else:
        module.Extension(
            name=NAME,
            namespace=NAME,
            required_ops=["shift0"],
            sources=sources,
            extra_cflags=FLAGS,
            default_build_root=cache,
        ).namespace_object()
    if torch.ops.timed_ops.shift0(torch.zeros(1)).item() != amount:
        sys.exit(f"{builder} loaded a stale library")
    return found_at[0] - start, found_at[0] - start + import_seconds


def compare(titles: list[str], directory: Path, amount: int, runs: int = 1) -> None:
    def measure(builder: str) -> list[float]:
        command = [sys.executable, __file__, "--child", builder, str(directory), str(amount)]
        samples = [map(float, subprocess.check_output(command).split()) for _ in range(runs)]
        return list(map(statistics.median, zip(*samples, strict=True)))

    for title, theirs, ours in zip(titles, measure("torch"), measure("bitkiln"), strict=False):
        print(f"{title:<24}{theirs:>10.4f}{ours:>10.4f}{theirs / ours:>8.1f}x", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--headers", nargs="+", default=["ATen/ATen.h", "torch/library.h"])
    parser.add_argument("--child", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        builder, directory, amount = arguments.child
        print(*time_load(builder, Path(directory), int(amount)))
        return

    os.environ.setdefault("MAX_JOBS", str(len(os.sched_getaffinity(0))))
    includes = "\n".join(f"#include <{header}>" for header in arguments.headers)
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)

        def write(index: int, amount: int) -> None:
            text = SOURCE.format(includes=includes, index=index, amount=amount)
            (root / f"op{index}.cpp").write_text(text)

        print(f"{'seconds':<24}{'torch':>10}{'bitkiln':>10}")
        for index in range(SOURCES):
            write(index, 1)
        compare(["cold"], root, 1)
        compare(["warm", "warm, with the import"], root, 1, WARM_RUNS)
        write(0, 2)
        compare(["one source edited"], root, 2)


if __name__ == "__main__":
    main()
