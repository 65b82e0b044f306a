"""What a save must do about the files that are in its directory already."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path

from bitkiln._checkpoint import Checkpoint
from bitkiln._errors import Error
from bitkiln._file_names import indexed_files, quantization_configs

_SHARD = r"(-\d{5}-of-\d{5})?\.safetensors"


def superseded_files(directory: Path, variant: str | None) -> list[str]:
    """The files of the checkpoint that is there. Any of them could outrank the new ones."""
    infix = f".{variant}" if variant else ""
    index = f"model.safetensors.index{infix}.json"
    present = set(os.listdir(directory))
    weights = {name for name in present if re.fullmatch(f"model{re.escape(infix)}{_SHARD}", name)}
    weights |= {name for name in indexed_files(directory / index) if name.endswith(".safetensors")}
    if not variant and not weights:
        weights = _weights_under_other_names(directory, present)
    configs = ["config.json", *quantization_configs(), "generation_config.json"]
    return [*configs, index, *sorted(weights & present)]


def _weights_under_other_names(directory: Path, present: set[str]) -> set[str]:
    """Older quantizers name their files after their settings, and vLLM would load those too."""
    names = {name for name in present if name.endswith(".safetensors") and name[0] != "."}
    found = set()
    for name in names if "config.json" in present else ():
        with contextlib.suppress(Error):
            if not name.startswith("model.") and Checkpoint(directory / name).modules:
                found.add(name)
    indexes = {name for name in present if name.endswith(".safetensors.index.json")}
    for index in indexes:
        if (shards := indexed_files(directory / index)) & found:
            found |= {index, *(shards & names)}
    return found


def check_no_adapter(directory: Path) -> None:
    if (directory / "adapter_config.json").exists():
        raise Error(
            f"{directory} holds an adapter (adapter_config.json), which Transformers would load on "
            "top of the saved model; move it away, or save to another directory"
        )


def check_other_variants(directory: Path, staged: Path, variant: str | None) -> None:
    """All variants in a directory share its configs, so a new one must not relabel the others."""
    own = f"model{re.escape(f'.{variant}')}{_SHARD}"
    files = sorted(directory.glob("model*.safetensors")) if variant else []
    for path in files:
        if re.fullmatch(own, path.name):
            continue
        try:
            old = Checkpoint(path).config
        except Error:
            continue
        if old != Checkpoint(min(staged.glob("*.safetensors"))).config:
            raise Error(
                f"{path} has another quantization config than the variant {variant!r}, and the two "
                "cannot share a directory"
            )
        return
