"""Loads a model's tokenizer, whose own parser takes no byte-order mark and names no file."""

import json
import tempfile
from pathlib import Path
from typing import Any

import transformers

from bitkiln._errors import FormatError


def read_tokenizer(name: str) -> Any:
    file = Path(name, "tokenizer.json")
    if not file.is_file():
        return transformers.AutoTokenizer.from_pretrained(name)
    data = file.read_bytes()
    try:
        content = json.loads(data)
    except (ValueError, RecursionError) as error:
        is_pointer = data.startswith(b"version https://git-lfs")
        fault = (
            "a Git LFS pointer; run `git lfs pull`" if is_pointer else f"not valid JSON: {error}"
        )
        raise FormatError(f"{file} is {fault}") from error
    with tempfile.NamedTemporaryFile("w", suffix=".json") as clean:
        clean.write(json.dumps(content))
        clean.flush()
        return transformers.AutoTokenizer.from_pretrained(name, tokenizer_file=clean.name)
