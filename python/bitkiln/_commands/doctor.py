import argparse
import functools
import importlib.metadata
import platform
import re
import textwrap
from collections.abc import Callable

import bitkiln
from bitkiln._binding import machine, native
from bitkiln._commands import add_json_flag, print_report
from bitkiln.jit._bridge import ask

# The oldest release that works, and the first major version that does not, if one is known.
_RELEASES = {"torch": ((2, 10), None), "transformers": ((5, 17), 6)}
_TOLERANCE = 2e-3  # for float16
_ROWS_OF_EACH_ENGINE = (1, 16, 64, 1024)
_OLDEST_GPU = 80
_OLDEST_WITH_FP8 = 89


class _Report:
    def __init__(self) -> None:
        self.checks: dict[str, dict[str, str]] = {}

    def check(self, name: str, find: Callable[[], str], advice: str, lack: str = "failed") -> bool:
        """`lack` is "absent" for what only some uses need."""
        try:
            self.checks[name] = {"status": "ok", "detail": find()}
        except (RuntimeError, ImportError, OSError) as error:
            self.checks[name] = {"status": lack, "detail": str(error), "advice": advice}
        return self.checks[name]["status"] == "ok"

    def text(self) -> str:
        lines = []
        for name, entry in self.checks.items():
            lines.append(f"{name:13}{entry['status']:8}{entry['detail']}")
            lines += [" " * 21 + line for line in textwrap.wrap(entry.get("advice", ""), 78)]
        return "\n".join(lines)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_json_flag(parser)


def _release(package: str) -> str:
    oldest, too_new = _RELEASES[package]
    version = importlib.metadata.version(package)
    numbers = tuple(map(int, re.findall(r"\d+", version)))
    if numbers < oldest or (too_new and numbers[0] >= too_new):
        raise bitkiln.Error(f"{version} is not supported")
    return version


def _requirement(package: str) -> str:
    (major, minor), too_new = _RELEASES[package]
    return f"{package}>={major}.{minor}" + (f",<{too_new}" if too_new else "")


def _cuda_version(number: int) -> str:
    return f"{number // 1000}.{number % 1000 // 10}"


def _cache() -> str:
    root = str(ask("cache_root", {}))
    if not ask("cache_is_writable", {}):
        raise bitkiln.Error(f"{root} cannot be written")
    return root


def _nvrtc() -> str:
    machine.offer_nvrtc_of_wheels()
    driver = machine.driver_version() if machine.device_count() else 0
    return _cuda_version(machine.nvrtc_version(driver))


def _torch_cuda() -> str:
    import torch

    if torch.version.cuda is None:
        raise bitkiln.Error("this torch was built without CUDA")
    if not torch.cuda.is_available():
        raise bitkiln.Error(f"torch was built for CUDA {torch.version.cuda}, and sees no GPU")
    return f"CUDA {torch.version.cuda}"


def _try_a_layer(device: str) -> str:
    import torch

    generator = torch.Generator().manual_seed(0)
    layer = bitkiln.Linear.from_float(torch.randn(256, 512, generator=generator)).to(device)
    dense, kernels = layer.dequantize().double(), []
    for rows in _ROWS_OF_EACH_ENGINE:
        x = torch.randn(rows, 512, generator=generator).half().to(device)
        expected, kernel = x.double() @ dense.T, layer.explain(rows, x.dtype)
        error = float((layer(x) - expected).abs().max() / expected.abs().max())
        if not error <= _TOLERANCE:
            raise bitkiln.Error(
                f"a test layer is wrong by {error:.2g} of its largest output ({kernel})"
            )
        kernels.append(re.split("[,;]", kernel)[0])
    return f"a test layer gives the right result ({', '.join(dict.fromkeys(kernels))})"


def _check_gpu(report: _Report, index: int) -> None:
    device, arch = f"cuda:{index}", machine.device_arch(index)
    capability = int(re.findall(r"\d+", arch)[0])
    title = f"{machine.device_name(index)}, {arch}"
    if capability < _OLDEST_WITH_FP8:
        title += ', without activations="fp8"'
    advice = (
        "Use the CPU, or hide this GPU with CUDA_VISIBLE_DEVICES."
        if capability < _OLDEST_GPU
        else "BITKILN_LOG=1 shows each compile, and `bitkiln cache verify` checks the cache."
    )
    report.check(device, lambda: f"{title}: {_try_a_layer(device)}", advice)


def _check_devices(report: _Report, has_torch: bool) -> None:
    advice = "Unset BITKILN_CPU_ISA, or use a CPU with AVX2 or with Arm's dot products."
    if report.check("cpu isa", machine.cpu_isa, advice) and has_torch:
        report.check("cpu", lambda: _try_a_layer("cpu"), "Reinstall bitkiln and torch.")
    report.check(
        "driver",
        lambda: f"CUDA {_cuda_version(machine.driver_version())}",
        "Layers will run on the CPU only. For an NVIDIA GPU, install a driver for CUDA 12 or "
        "later; in a container, also pass the GPU in.",
        "absent",
    )
    report.check(
        "nvrtc",
        _nvrtc,
        "A GPU can run only the kernels that `bitkiln warm` has cached. A CUDA build of torch "
        "brings NVRTC.",
        "absent",
    )
    advice = "Install a build of torch for the driver's version of CUDA, or for an earlier one."
    if has_torch and machine.device_count() and report.check("torch cuda", _torch_cuda, advice):
        for index in range(machine.device_count()):
            _check_gpu(report, index)


def run(arguments: argparse.Namespace) -> int:
    report = _Report()
    report.check("python", lambda: f"{platform.python_version()} on {platform.machine()}", "")
    for package, users, lack in (
        ("torch", "Layers need", "failed"),
        ("transformers", "from_pretrained, generate and warm need", "absent"),
    ):
        advice = f"{users} it: pip install '{_requirement(package)}'"
        report.check(package, functools.partial(_release, package), advice, lack)
    if report.check(
        "bitkiln",
        lambda: f"{bitkiln.__version__} ({native.library()._name})",
        "Nothing will run. Install bitkiln again, on this machine.",
    ):
        _check_devices(report, report.checks["torch"]["status"] == "ok")
        report.check(
            "cache",
            _cache,
            "Nothing that is compiled will be kept. Set BITKILN_CACHE_DIR to a directory that only "
            "you can write.",
            "absent",
        )
        report.check(
            "compiler",
            lambda: " ".join(ask("compiler", {})),
            "Layers need none. For bitkiln.jit, install g++ or set CXX.",
            "absent",
        )
    print_report(arguments, report.checks, report.text())
    return int(any(entry["status"] == "failed" for entry in report.checks.values()))
