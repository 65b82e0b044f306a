"""What the builder must know about torch, Python and NVIDIA's wheels.

torch.utils.cpp_extension knows most of this, but importing it costs more than a cache hit.
"""

import importlib.machinery
import importlib.util
import os
import re
import sys
from pathlib import Path
from typing import Any

from bitkiln._errors import Error

_FIRST_CXX20_RELEASE = (2, 14)
_RELEASE = re.compile(r"(\d+)\.(\d+)")
_BUILD_TAG = re.compile(r"\+(cpu|cu\d+|rocm[\d.]+|xpu)$")
_NOT_IN_IDENTIFIERS = re.compile(r"\W", re.ASCII)

# What torch's own builder gives nvcc, so that sources written for it compile unchanged.
_NVCC_FLAGS = (
    "-D__CUDA_NO_HALF_OPERATORS__",
    "-D__CUDA_NO_HALF_CONVERSIONS__",
    "-D__CUDA_NO_BFLOAT16_CONVERSIONS__",
    "-D__CUDA_NO_HALF2_OPERATORS__",
    "--expt-relaxed-constexpr",
)


def torch() -> Any:
    return importlib.import_module("torch")


def release() -> tuple[int, int] | None:
    match = _RELEASE.match(torch().__version__)
    return (int(match[1]), int(match[2])) if match else None


def standard() -> str:
    return "c++20" if (release() or (0, 0)) >= _FIRST_CXX20_RELEASE else "c++17"


def cxx11_abi() -> bool:
    return bool(getattr(torch()._C, "_GLIBCXX_USE_CXX11_ABI", True))


def check_stable_target(target: tuple[int, int]) -> None:
    if (release() or (0, 0)) < target:
        raise Error(
            f"it targets the stable ABI of torch {target[0]}.{target[1]} and later, "
            f"but torch is {torch().__version__}"
        )


def gpus(merge_visible: bool) -> dict[str, Any]:
    cuda = torch().cuda
    count = cuda.device_count() if cuda.is_available() else 0
    capabilities = [cuda.get_device_capability(index) for index in range(count)]
    targets = re.findall(r"sm_(\d+)", " ".join(cuda.get_arch_list())) if count else []
    return {
        "visible": [10 * major + minor for major, minor in capabilities],
        "highest_supported": max(map(int, targets), default=0),
        "merge_visible": bool(merge_visible),
    }


def cuda_wheel_headers() -> list[Path]:
    package = importlib.util.find_spec("nvidia")
    roots = (package.submodule_search_locations or []) if package else []
    return sorted(path for root in roots for path in Path(root).glob("*/include"))


def _python_facts() -> tuple[str, str]:
    """Its SOABI and its headers' directory. Asking sysconfig would take half of a cache hit."""
    abi = importlib.machinery.EXTENSION_SUFFIXES[0].removesuffix(".so").lstrip(".")
    major, minor = sys.version_info[:2]
    return abi, f"{sys.base_prefix}/include/python{major}.{minor}{sys.abiflags}"


def add_torch(
    request: dict[str, Any],
    *,
    cuda: bool,
    python_abi_dependent: bool | None,
    stable_target: tuple[int, int] | None,
) -> None:
    """Turns a request for a plain library into one for a library of torch operators."""
    home = os.path.dirname(torch().__file__)
    version = str(torch().__version__)
    flags = [] if cxx11_abi() else ["-D_GLIBCXX_USE_CXX11_ABI=0"]
    if stable_target:
        version = "stable ABI {}.{}".format(*stable_target)
        target = stable_target[0] << 56 | stable_target[1] << 48
        flags.append(f"-DTORCH_TARGET_VERSION=0x{target:016X}")
    else:
        flags.append("-DTORCH_API_INCLUDE_EXTENSION_H")
        if not cuda:  # every build of one release has the same CPU interface
            version = _BUILD_TAG.sub("", version)
    for key, first in (("cflags", flags), ("cuda_cflags", [*flags, *_NVCC_FLAGS])):
        request[key] = [flag for flag in first if flag not in request[key]] + request[key]

    # Unless the definition says, a library depends on Python's ABI if it reads Python's headers.
    python_abi, python_headers = _python_facts()
    versions = {"torch": version}
    if python_abi_dependent:
        versions["Python"] = python_abi
    libraries = ["c10", "torch_cpu", "torch_python"]
    if cuda and torch().version.cuda:
        versions["torch's CUDA"] = torch().version.cuda
        libraries += ["c10_cuda", "torch_cuda"]
    request["host"] = {
        "headers": [
            {
                "name": "torch",
                "version": version,
                "directories": [f"{home}/include", f"{home}/include/torch/csrc/api/include"],
            },
            {
                "name": "Python",
                "version": "any" if python_abi_dependent is False else python_abi,
                "directories": [python_headers],
            },
        ],
        "versions": versions,
        "macros": ["TORCH_EXTENSION_NAME=" + _NOT_IN_IDENTIFIERS.sub("_", request["name"])],
        "libraries": libraries,
        "library_directories": [f"{home}/lib"],
        "standard": "c++20" if stable_target else standard(),  # so no upgrade changes the key
        "stable_abi_only": stable_target is not None,
        "needs_cuda": cuda,
        "cuda_wheel_headers": cuda_wheel_headers() if cuda else [],
    }
