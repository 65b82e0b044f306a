"""Finds the GGUF file that a model's name stands for. Nothing here imports torch."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

from bitkiln._checkpoint import Checkpoint

_PART = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")


def open_gguf(name: str, file: str | None = None, **hub: Any) -> Checkpoint | None:
    """None unless `file` is given, or `name` is a GGUF file or a directory of only such weights."""
    if file is not None:
        return Checkpoint(_locate(name, file, **hub))
    path = Path(name, hub.get("subfolder", ""))
    if not path.is_dir():
        return Checkpoint(path) if path.suffix.lower() == ".gguf" else None
    is_gguf = any(path.glob("*.gguf")) and not any(path.glob("*.safetensors*"))
    return Checkpoint(path) if is_gguf else None


def parts_of(file: str) -> list[str]:
    """The names of all the parts, if this is one of a split file."""
    if (split := _PART.search(file)) is None:
        return [file]
    stem, count = file[: split.start()], split[1]
    return [f"{stem}-{number:05}-of-{count}.gguf" for number in range(1, int(count) + 1)] or [file]


def _locate(name: str, file: str, subfolder: str = "", **hub: Any) -> Path:
    """Downloads the file, or all its parts, if `name` is on the hub."""
    if os.path.exists(name) or name.startswith((".", "/", "~")):
        return Path(name, subfolder, file)
    from huggingface_hub import hf_hub_download

    paths = [hf_hub_download(name, part, subfolder=subfolder, **hub) for part in parts_of(file)]
    return Path(paths[0])
