"""This machine's GPUs and NVRTC, as the library sees them. Nothing here imports torch."""

import functools
import importlib.util
from ctypes import c_char_p, c_int32
from pathlib import Path

from bitkiln._binding.native import function, library

cpu_isa = function("bitkiln_private_cpu_isa", result=c_char_p)
# Raises an Error that says why, if no GPU can be used.
driver_version = function("bitkiln_private_cuda_driver_version", result=c_int32)
device_name = function("bitkiln_private_cuda_device_name", c_int32, result=c_char_p)
device_arch = function("bitkiln_private_cuda_device_arch", c_int32, result=c_char_p)
nvrtc_version = function("bitkiln_private_nvrtc_version", c_int32, result=c_int32)
_add_nvrtc_directory = function("bitkiln_private_add_nvrtc_directory", c_char_p)


def device_count() -> int:
    return int(library().bitkiln_cuda_device_count())


@functools.cache
def offer_nvrtc_of_wheels() -> None:
    """Tells the library where NVIDIA's wheels, which torch brings, keep their NVRTC."""
    wheels = importlib.util.find_spec("nvidia")
    for root in (wheels and wheels.submodule_search_locations) or ():
        for directory in sorted({path.parent for path in Path(root).glob("*/lib/libnvrtc.so*")}):
            _add_nvrtc_directory(directory)
