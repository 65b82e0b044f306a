import functools
from collections.abc import Iterable
from typing import Any

from bitkiln._errors import Error
from bitkiln.jit import _torch_facts
from bitkiln.jit._bridge import InvalidValue, StrPath, ask, paths, words


def _flags(question: str, request: dict[str, Any]) -> list[str]:
    try:
        return list(ask(question, request))
    except Error as error:
        raise InvalidValue(str(error)) from None


def _common(opt_level: str | None, enable_bf16: bool, include_abi: bool) -> dict[str, Any]:
    return {
        "level": "" if opt_level is None else str(opt_level),
        "standard": _torch_facts.standard(),
        "enable_bf16": bool(enable_bf16),
        "cxx11_abi": _torch_facts.cxx11_abi() if include_abi else None,
    }


def default_cflags(
    *, opt_level: str | None = "O3", enable_bf16: bool = False, include_abi: bool = True
) -> list[str]:
    """The optimisation level, and the C++ standard and ABI that torch needs."""
    return _flags("cflags", _common(opt_level, enable_bf16, include_abi))


def default_cuda_cflags(
    *,
    opt_level: str | None = "O3",
    enable_bf16: bool = False,
    include_abi: bool = True,
    include_lineinfo: bool = False,
    include_nvcc_threads: bool = True,
    include_ptxas_optimizations: bool = False,
    include_ptxas_verbosity: bool = True,
    include_fatbin_compression: bool = False,
    include_diag_suppress: bool = False,
    nvcc_threads: str | int | None = None,
) -> list[str]:
    """`default_cflags`, then nvcc's own options."""
    options = {
        "parallel": bool(include_nvcc_threads),
        "threads": "" if nvcc_threads is None else str(nvcc_threads),
        "ptxas_optimizations": bool(include_ptxas_optimizations),
        "ptxas_verbose": bool(include_ptxas_verbosity),
        "line_info": bool(include_lineinfo),
        "compress_fatbin": bool(include_fatbin_compression),
        "suppress_diagnostics": bool(include_diag_suppress),
    }
    return _flags("cuda_cflags", _common(opt_level, enable_bf16, include_abi) | options)


def cuda_arch_flags(*, merge_visible: bool = True) -> list[str]:
    """nvcc's -gencode flags for TORCH_CUDA_ARCH_LIST and the visible GPUs."""
    return _flags("arch_flags", _torch_facts.gpus(merge_visible))


def cuda_include_paths(
    include_paths: Iterable[StrPath] = (), *, required_header_names: Iterable[str] = ()
) -> list[str]:
    """`include_paths`, the toolkit's headers, then the wheels' if the toolkit's do not suffice."""
    request = {
        "cuda_wheel_headers": _torch_facts.cuda_wheel_headers(),
        "required": words(required_header_names, "required_header_names"),
    }
    own = paths(include_paths, "include_paths")
    return list(dict.fromkeys([*own, *ask("cuda_headers", request)]))


@functools.cache
def nvcc_version() -> tuple[int, int]:
    """The version of the nvcc that would compile, or (0, 0)."""
    major, rest = divmod(int(ask("nvcc_version", None)), 1000)
    return major, rest // 10
