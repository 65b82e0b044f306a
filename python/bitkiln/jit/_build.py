from collections.abc import Iterable
from pathlib import Path
from typing import Any

from bitkiln.jit._bridge import InvalidValue, StrPath, Task, paths, words


def build(
    name: str,
    sources: Iterable[StrPath],
    cflags: Iterable[str] = (),
    cuda_cflags: Iterable[str] = (),
    include_paths: Iterable[StrPath] = (),
    ldflags: Iterable[StrPath] = (),
    *,
    rebuild: bool = False,
    verbose: bool = False,
) -> Path:
    """Returns a shared library of the C++ and CUDA sources, compiling only what is not cached.

    Needs no torch. Each flag is one argument of the compiler; no shell splits or expands it.
    """
    request = build_request(name, sources, cflags, cuda_cflags, include_paths, ldflags)
    with Task("build", {**request, "rebuild": bool(rebuild), "verbose": bool(verbose)}) as task:
        return task.keep_open(task.wait())


def build_request(
    name: str,
    sources: Iterable[StrPath] | None,
    cflags: Iterable[StrPath] | None,
    cuda_cflags: Iterable[StrPath] | None,
    include_paths: Iterable[StrPath] | None,
    ldflags: Iterable[StrPath] | None,
) -> dict[str, Any]:
    if not isinstance(name, str) or "\0" in name:
        raise InvalidValue(f"{name!r} cannot name a library")
    return {
        "name": name,
        "sources": paths(sources, "sources"),
        "cflags": words(cflags, "the C++ flags"),
        "cuda_cflags": words(cuda_cflags, "the CUDA flags"),
        "include_paths": paths(include_paths, "the include paths"),
        "ldflags": words(ldflags, "the link flags"),
    }
