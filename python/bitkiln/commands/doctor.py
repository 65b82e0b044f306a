import argparse
import importlib.metadata
import platform
from collections.abc import Callable
from typing import Any

import bitkiln
from bitkiln import _machine, _native
from bitkiln.commands import add_json_flag, print_report

_TOLERANCE = 2e-3  # for float16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_json_flag(parser)


def _version(package: str) -> str:
    return importlib.metadata.version(package)


def _cuda_version(number: int) -> str:
    return f"{number // 1000}.{number % 1000 // 10}"


def _try_a_layer(device: str) -> str:
    import torch

    generator = torch.Generator().manual_seed(0)
    layer = bitkiln.Linear.from_float(torch.randn(256, 512, generator=generator)).to(device)
    x = torch.randn(4, 512, generator=generator).half().to(device)
    expected = x.double() @ layer.dequantize().double().T
    error = float((layer(x) - expected).abs().max() / expected.abs().max())
    if not error <= _TOLERANCE:
        raise bitkiln.Error(f"a test layer is wrong by {error:.2g} of its largest output")
    return f"a test layer gives the right result ({layer.explain(len(x), x.dtype)})"


def run(arguments: argparse.Namespace) -> int:
    checks: dict[str, dict[str, Any]] = {}

    def check(name: str, find: Callable[[], object], is_essential: bool = True) -> bool:
        try:
            checks[name] = {"status": "ok", "detail": str(find())}
        except (RuntimeError, ImportError, OSError) as error:
            checks[name] = {"status": "failed" if is_essential else "absent", "detail": str(error)}
        return bool(checks[name]["status"] == "ok")

    def nvrtc() -> str:
        _machine.offer_nvrtc_of_wheels()
        return _cuda_version(_machine.nvrtc_version(_machine.driver_version() if gpus else 0))

    check("python", lambda: f"{platform.python_version()} on {platform.machine()}")
    check("torch", lambda: _version("torch"))
    check("transformers", lambda: _version("transformers"), is_essential=False)
    if check("bitkiln", lambda: f"{bitkiln.__version__} ({_native.library()._name})"):
        check("cpu isa", _machine.cpu_isa)
        check("cpu", lambda: _try_a_layer("cpu"))
        gpus = _machine.device_count()
        check("driver", lambda: f"CUDA {_cuda_version(_machine.driver_version())}", False)
        check("nvrtc", nvrtc, is_essential=False)  # a filled cache does without it
        for index in range(gpus):
            device = f"cuda:{index}"
            name = f"{_machine.device_name(index)}, {_machine.device_arch(index)}"
            check(device, lambda: f"{name}: {_try_a_layer(device)}")  # noqa: B023

    lines = [f"{name:13}{entry['status']:8}{entry['detail']}" for name, entry in checks.items()]
    print_report(arguments, checks, "\n".join(lines))
    return int(any(entry["status"] == "failed" for entry in checks.values()))
