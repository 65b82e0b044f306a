"""Loads a model's tokenizer, whose own parser takes no byte-order mark and names no file."""

import json
from pathlib import Path
from typing import Any

import transformers

from bitkiln._errors import FormatError
from bitkiln._gguf import open_gguf
from bitkiln._marked_json import without_marks

_LONGEST_WINDOW = 2048


def read_tokenizer(name: str, **hub: Any) -> Any:
    if (checkpoint := open_gguf(name)) is not None:
        return _read_from_gguf(Path(checkpoint._gguf_file))
    if (file := Path(name, "tokenizer.json")).is_file():
        _check_json(file)
    with without_marks(Path(name)) as clean:
        return transformers.AutoTokenizer.from_pretrained(clean or name, **hub)


def longest_window(config: Any, tokenizer: Any) -> int:
    """The most tokens that calibration and evaluation give a model at once."""
    positions = getattr(config.get_text_config(decoder=True), "max_position_embeddings", None)
    limits = (_LONGEST_WINDOW, positions, tokenizer.model_max_length)
    return min(limit for limit in limits if isinstance(limit, int) and limit > 1)


def token_windows(tokenizer: Any, texts: list[str], length: int) -> list[list[int]]:
    """The texts' tokens, end to end, in runs of `length` and perhaps a shorter last one.

    Each starts with the tokenizer's first token if it adds one, which some models depend on.
    """
    bos = tokenizer.bos_token_id
    start = [bos] if tokenizer("")["input_ids"][:1] == [bos] else []
    encoded = tokenizer(texts, verbose=False)["input_ids"]
    tokens = [token for each in encoded for token in each][len(start) :]
    step = length - len(start)
    return [start + tokens[first : first + step] for first in range(0, len(tokens), step)]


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
