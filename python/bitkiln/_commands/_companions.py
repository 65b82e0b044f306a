"""The files beside a model's weights, which a conversion carries over."""

import dataclasses
import fnmatch
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path

from bitkiln._errors import FormatError
from bitkiln._file_names import indexed_files, quantization_configs
from bitkiln._replacement import WORK_DIRECTORY, stands_for_no_file

# Copies of the model's weights in other containers, and their indexes. A folder such as 2_Dense/
# holds the weights of another part, which are carried over.
_CONTAINERS = ("bin", "pt", "pth", "ckpt", "h5", "msgpack", "ot", "tflite")
_EXPORT_FOLDERS = ("original", "onnx", "openvino", "coreml", "metal", "checkpoint-*")
OTHER_WEIGHTS = (
    *("*.gguf", "*.onnx", "*.onnx_data", "*.onnx.data", "consolidated*.pth"),
    *("pytorch_model*.bin", "tf_model*.h5", "flax_model*.msgpack", "rust_model.ot"),
    *(f"model.{kind}" for kind in _CONTAINERS),
    *(f"{folder}/*.{kind}" for folder in _EXPORT_FOLDERS for kind in (*_CONTAINERS, "safetensors")),
)
_WEIGHTS = (*OTHER_WEIGHTS, "model[.-]*safetensors", "consolidated*.safetensors")
_INDEXES = ("*.safetensors.index*.json", "*.bin.index*.json", "*.h5.index.json")

# What git, the hub's client and bitkiln keep for themselves.
_BOOKKEEPING = (".git", ".cache", WORK_DIRECTORY, ".bitkiln-partial-*")


def _is_config(name: str) -> bool:
    """It describes the old weights, and would outrank the new config."""
    return name in ("config.json", *quantization_configs())


def _matches(name: str, patterns: Collection[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def _files_read(source: Path) -> set[str]:
    """The files that hold the weights of Checkpoint(source)."""
    if not source.is_dir():
        return {source.name}
    indexed = {f for index in source.glob("*.safetensors.index.json") for f in indexed_files(index)}
    if indexed or (source / "model.safetensors").exists():
        return indexed | {"model.safetensors"}
    return {f.name for f in source.glob("*.safetensors") if not f.name.startswith("adapter_model")}


@dataclasses.dataclass
class Companions:
    directory: Path
    paths: list[str]  # of folders and files, each folder before its contents
    left_out: list[str]  # weights that the conversion did not read, and special files

    @staticmethod
    def of(source: Path, output: Path) -> "Companions":
        """`source` is a model's directory, or its one file. `output` may lie inside it."""
        directory = source if source.is_dir() else source.parent
        found, read = Companions(directory, [], []), _files_read(source)
        for path in _walk(directory, {directory.resolve(), output.resolve()}):
            name = path.relative_to(directory).as_posix()
            if name in read or _is_config(name) or ("/" not in name and _matches(name, _INDEXES)):
                continue
            if path.is_dir() or (path.is_file() and not _matches(name, _WEIGHTS)):
                found.paths.append(name)
            elif path.exists() or _matches(name, _WEIGHTS):
                found.left_out.append(name)
            else:
                raise FormatError(f"{path} is a symbolic link to a missing file; download it again")
        return found

    def copy_to(self, output: Path) -> None:
        """Links become the files that they lead to, so that the copy needs no hub's cache."""
        for name in self.paths:
            source = self.directory / name
            if source.is_dir():
                (output / name).mkdir()
                continue
            shutil.copyfile(source, output / name)
            mode = (output / name).stat().st_mode
            (output / name).chmod(mode | (source.stat().st_mode & (mode >> 2) & 0o111))


def _walk(folder: Path, closed: set[Path]) -> Iterator[Path]:
    """`closed` has the folders not to enter, among them those that a link could lead back to."""
    for path in sorted(folder.iterdir()):
        if _matches(path.name, _BOOKKEEPING) or stands_for_no_file(path):
            continue
        if not path.is_dir():
            yield path
        elif (real := path.resolve()) not in closed and not folder.resolve().is_relative_to(real):
            yield path
            yield from _walk(path, closed | {real})
