"""Keeps a model's dense weights from changing with the files that they were loaded from."""

import functools
import itertools
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import nn

from bitkiln._errors import Error

Stamps = dict[str, tuple[int, int] | None]


def detach_from_files(model: nn.Module) -> None:
    """On a CPU, Transformers leaves dense weights as views of the mapped files.

    They would change when the files are overwritten, and raise SIGBUS when those are cut short.
    """
    for tensor in itertools.chain(model.parameters(), model.buffers()):
        if tensor.is_cpu and not tensor.untyped_storage().resizable():
            tensor.data = tensor.data.clone()


def watch_offloaded(model: Any, files: Iterable[Path]) -> Stamps:
    """Modules that are offloaded to disk read the files at each call, so they first check them."""
    names = [name for name, home in getattr(model, "hf_device_map", {}).items() if home == "disk"]
    stamps = {str(file): _stamp(file) for file in files} if names else {}
    for name, module in model.named_modules():
        if name in names:
            module.register_forward_pre_hook(functools.partial(check_stamps, stamps))
    return stamps


def _stamp(file: str | Path) -> tuple[int, int] | None:
    try:
        status = os.stat(file)
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


def check_stamps(stamps: Stamps, *_hook_arguments: Any) -> None:
    for file, stamp in stamps.items():
        if _stamp(file) != stamp:
            raise Error(
                f"{file} has changed or gone, and the modules that are offloaded to disk read "
                "their weights from it; load the model again"
            )
