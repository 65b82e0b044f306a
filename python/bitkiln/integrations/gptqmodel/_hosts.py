"""Why an extension cannot run here, or an empty text if it can."""

from typing import Any

from bitkiln.jit._torch_facts import torch

_OLDEST_FOR_BITKILN = (8, 0)
_HOPPER = (9, 0)
_MACHETE_SHARED_BYTES = 204800
_SWORDFISH_CAPABILITIES = ((10, 0), (10, 3), (11, 0))


def any_host() -> str:
    return ""


def any_gpu() -> str:
    return "" if torch().cuda.is_available() else "it needs CUDA, which is not available"


def nvidia_gpu() -> str:
    return "it does not run on ROCm" if torch().version.hip else any_gpu()


def bitkiln_runs_on_every_gpu() -> bool:
    return not nvidia_gpu() and all(_capability(gpu) >= _OLDEST_FOR_BITKILN for gpu in _gpus())


def machete_on(device: Any = None) -> str:
    if reason := nvidia_gpu():
        return reason
    gpu = torch().cuda.get_device_properties(device)
    if _capability(gpu) != _HOPPER:
        return f"it needs compute capability 9.0, but {gpu.name} has {gpu.major}.{gpu.minor}"
    if (shared := gpu.shared_memory_per_block_optin) < _MACHETE_SHARED_BYTES:
        return (
            f"it needs {_MACHETE_SHARED_BYTES} bytes of shared memory, but {gpu.name} has {shared}"
        )
    return ""


def machete() -> str:
    if reason := nvidia_gpu():
        return reason
    reasons = [machete_on(index) for index in range(torch().cuda.device_count())]
    return reasons[0] if all(reasons) else ""


def swordfish() -> str:
    if reason := nvidia_gpu():
        return reason
    if any(_capability(gpu) in _SWORDFISH_CAPABILITIES for gpu in _gpus()):
        return ""
    return "it needs a GPU of compute capability 10.0, 10.3 or 11.0"


def _gpus() -> list[Any]:
    cuda = torch().cuda
    return [cuda.get_device_properties(index) for index in range(cuda.device_count())]


def _capability(gpu: Any) -> tuple[int, int]:
    return gpu.major, gpu.minor
