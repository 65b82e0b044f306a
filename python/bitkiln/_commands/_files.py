"""The model that a command reads, and the one that it writes. Nothing here imports torch."""

import argparse
import contextlib
import json
import os
import re
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from ctypes import c_char_p, c_int64, c_void_p
from pathlib import Path
from typing import Any

from bitkiln._binding.native import Handle, function
from bitkiln._checkpoint import Checkpoint
from bitkiln._commands._companions import OTHER_WEIGHTS, Companions
from bitkiln._errors import Error, FormatError
from bitkiln._replacement import flush

_describe = function("bitkiln_private_conversion_describe", c_void_p, result=c_char_p)
_step = function("bitkiln_private_conversion_step", c_void_p, c_char_p, c_int64)


def add_model_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="a directory, a safetensors or GGUF file, or a name on the hub",
    )


def locate(model: str) -> Path:
    """Downloads a model that is not on disk, without the copies of its weights in other formats."""
    if os.path.lexists(model):
        return Path(model)
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", model) or model.endswith(
        (".safetensors", ".gguf")
    ):
        raise FormatError(f"{model} does not exist")
    try:
        from huggingface_hub import snapshot_download

        return Path(snapshot_download(model, ignore_patterns=list(OTHER_WEIGHTS)))
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise Error(f"{model} does not exist here, and cannot be downloaded: {cause}") from error


def left_out_text(report: dict[str, Any]) -> str:
    """A further line for the report of a conversion, if it has anything to say."""
    names = report["files_left_out"]
    return f"\nNot copied: {', '.join(names)}" if names else ""


def size_text(size: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if size < 1024:
            return f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.2f} GiB"


@contextlib.contextmanager
def _exiting_when_terminated() -> Iterator[None]:
    """Lets clean-up run on SIGTERM, as it does on Ctrl-C."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, lambda number, _frame: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def _check_free(output: Path, is_file: bool) -> None:
    is_empty_directory = not is_file and output.is_dir() and not any(output.iterdir())
    if os.path.lexists(output) and not is_empty_directory:
        raise Error(f"{output} exists already; remove it, or choose another name")


def write_model(
    source: Path | None, output: Path, fill: Callable[[Path], dict[str, Any]], is_file: bool = False
) -> dict[str, Any]:
    """Builds the model beside `output` and renames it, so it is there whole or not at all.

    `fill` writes the weights and configs into a directory, and returns its part of the report. The
    other files are those of `source`.
    """
    output = output.resolve()
    _check_free(output, is_file)
    companions = Companions.of(source, output) if source and not is_file else None
    output.parent.mkdir(parents=True, exist_ok=True)
    with (
        _exiting_when_terminated(),
        tempfile.TemporaryDirectory(prefix=".bitkiln-partial-", dir=output.parent) as scratch,
    ):
        # A temporary directory is private, but one made inside it has the usual permissions.
        staged = Path(scratch, "model")
        staged.mkdir()
        report = fill(staged)
        size = sum(file.stat().st_size for file in staged.glob("*.safetensors"))
        if companions is not None:
            companions.copy_to(staged)
        for path in (*staged.rglob("*"), staged):
            flush(path)
        _check_free(output, is_file)
        (staged / "model.safetensors" if is_file else staged).rename(output)
        flush(output.parent)
    left_out = companions.left_out if companions else []
    return {"output": str(output), "bytes": size, **report, "files_left_out": left_out}


def write_configs(directory: Path, config: Any, quantization_config: Any) -> None:
    for name, content in (("config.json", config), ("quantize_config.json", quantization_config)):
        if content is not None:
            (directory / name).write_text(json.dumps(content, indent=2) + "\n")


class Conversion:
    """A planned rewriting of a checkpoint."""

    def __init__(self, pointer: int, source: Path, checkpoint: Checkpoint) -> None:
        self._handle = Handle(pointer, "bitkiln_private_conversion_free")
        self._checkpoint = checkpoint  # the plan refers to it
        self._source = source
        self._facts = json.loads(_describe(self._handle))

    def write(self, output: Path, activity: str, is_file: bool = False) -> dict[str, Any]:
        facts = self._facts

        def fill(staged: Path) -> dict[str, Any]:
            self._write_weights(staged / "model.safetensors", activity)
            write_configs(staged, facts["config"], facts["quantization_config"])
            return {"layers": facts["converted"], "left_dense": facts["skipped"]}

        # A lone file without a config.json lies among files that are no model's.
        is_a_model = self._source.is_dir() or facts["config"] is not None
        has_companions = is_a_model and not self._checkpoint._gguf_file
        return write_model(self._source if has_companions else None, output, fill, is_file)

    def _write_weights(self, path: Path, activity: str) -> None:
        from tqdm import tqdm

        sizes = self._facts["step_bytes"]
        with tqdm(desc=activity, total=sum(sizes), unit="B", unit_scale=True) as progress:
            for index, size in enumerate(sizes):
                _step(self._handle, path, index)
                progress.update(size)
