"""Holds the files that Transformers reads for itself to the rules of those that we read."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping
from ctypes import c_char_p
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from transformers.utils import cached_file

from bitkiln._binding.native import function
from bitkiln._checkpoint import Checkpoint
from bitkiln._errors import Error, FormatError
from bitkiln._marked_json import is_marked, without_marks

_MODEL_CONFIGS = ("config.json", "generation_config.json")
_INDEX = "model.safetensors.index.json"
_HUB_KEYWORDS = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "revision",
    "subfolder",
    "token",
)

check_config = function("bitkiln_private_check_config", c_char_p)


def hub_keywords(keywords: Mapping[str, Any]) -> dict[str, Any]:
    return {key: keywords[key] for key in _HUB_KEYWORDS if keywords.get(key) is not None}


def find_file(name: str, file: str, hub: Mapping[str, Any]) -> str | None:
    """Downloads it, if the model is on the hub and has it."""
    path: str | None = cached_file(name, file, _raise_exceptions_for_missing_entries=False, **hub)
    return path


def check_files(name: str, keywords: Mapping[str, Any]) -> None:
    """Transformers sets no limits, and passes over a broken generation config in silence."""
    if name.startswith((".", "/", "~")) and not os.path.exists(name):
        raise Error(f"{name}: no such directory")
    directory = Path(name, keywords.get("subfolder") or "")
    for file in _MODEL_CONFIGS:
        if (directory / file).is_file():
            check_config(directory / file)


def check_index(directory: Path, variant: str | None) -> None:
    if variant is None and (directory / _INDEX).is_file():
        Checkpoint(directory)


def unusual_weights_file(directory: Path) -> str | None:
    """Older quantizers name their one file after its settings."""
    names = [path.name for path in directory.glob("*.safetensors")]
    return names[0] if len(names) == 1 and not names[0].startswith(("model", "adapter")) else None


def names_in_single_file(name: str, keywords: Mapping[str, Any]) -> list[str]:
    """The model's tensors, if it has them all in the usual file."""
    hub = hub_keywords(keywords)
    file = None if keywords.get("variant") else find_file(name, "model.safetensors", hub)
    return [] if file is None else open_weights([file], None)._tensor_names()


@contextlib.contextmanager
def readable(name: str, hub: Mapping[str, Any]) -> Iterator[tuple[Path, Path] | None]:
    """The model's directory, and one to give Transformers in its place; None if it can read it."""
    subfolder = hub.get("subfolder", "")
    directory = Path(name, subfolder)
    if not os.path.exists(name):
        files = (find_file(name, file, hub) for file in (*_MODEL_CONFIGS, _INDEX))
        if any(file and is_marked(Path(file)) for file in files):
            wanted = [os.path.join(subfolder, f"*.{end}") for end in ("json", "safetensors", "py")]
            others = {key: value for key, value in hub.items() if key != "subfolder"}
            directory = Path(snapshot_download(name, allow_patterns=wanted, **others), subfolder)
    with without_marks(directory) as clean:
        yield None if clean is None else (directory, clean)


def open_weights(files: list[str], directory: Path | None) -> Checkpoint:
    """Just the files that Transformers chose, so that `variant` and its like hold for us too.

    If it found them in a stand-in for `directory`, the list gets the lasting paths.
    """
    paths = [Path(file).absolute() for file in files]
    if not paths or paths[0].suffix != ".safetensors":
        raise FormatError(f"bitkiln reads safetensors files, not {paths[0] if paths else None}")
    home = Path(os.path.commonpath([path.parent for path in paths]))
    if not (home / "config.json").exists() and (home.parent / "config.json").exists():
        home = home.parent  # an index may keep its shards in a folder
    names = [str(path.relative_to(home)) for path in paths]
    if directory is not None:
        files[:] = [str(directory / name) for name in names]
    return Checkpoint._of_files(directory or home, names)
