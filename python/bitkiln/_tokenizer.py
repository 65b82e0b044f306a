"""Loads a model's tokenizer, whose own parser takes no byte-order mark and names no file."""

import json
from pathlib import Path
from typing import Any

import transformers

from bitkiln._errors import FormatError
from bitkiln._gguf import open_gguf
from bitkiln._marked_json import without_marks


def read_tokenizer(name: str) -> Any:
    if (checkpoint := open_gguf(name)) is not None:
        return _read_from_gguf(Path(checkpoint._gguf_file))
    if (file := Path(name, "tokenizer.json")).is_file():
        _check_json(file)
    with without_marks(Path(name)) as clean:
        return transformers.AutoTokenizer.from_pretrained(clean or name)


def _read_from_gguf(file: Path) -> Any:
    try:
        return transformers.AutoTokenizer.from_pretrained(file.parent, gguf_file=file.name)
    except (ImportError, KeyError, ValueError) as error:
        raise FormatError(f"Transformers cannot read the tokenizer in {file}: {error}") from error


def _check_json(file: Path) -> None:
    data = file.read_bytes()
    try:
        json.loads(data)
    except (ValueError, RecursionError) as error:
        is_pointer = data.startswith(b"version https://git-lfs")
        fault = (
            "a Git LFS pointer; run `git lfs pull`" if is_pointer else f"not valid JSON: {error}"
        )
        raise FormatError(f"{file} is {fault}") from error
