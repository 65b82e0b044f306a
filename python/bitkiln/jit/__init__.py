"""Builds and caches your own C++ and CUDA code. Importing this imports no torch."""

from bitkiln.jit._archive import PinnedArchive
from bitkiln.jit._build import build
from bitkiln.jit._extension import Extension
from bitkiln.jit._flags import (
    cuda_arch_flags,
    cuda_include_paths,
    default_cflags,
    default_cuda_cflags,
    nvcc_version,
)
from bitkiln.jit._generated import GeneratedSources

__all__ = [
    "Extension",
    "GeneratedSources",
    "PinnedArchive",
    "build",
    "cuda_arch_flags",
    "cuda_include_paths",
    "default_cflags",
    "default_cuda_cflags",
    "nvcc_version",
]
