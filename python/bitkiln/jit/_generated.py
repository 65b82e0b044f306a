import os
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from bitkiln._errors import Error
from bitkiln.jit._bridge import StrPath, Task, paths, words
from bitkiln.jit._trees import cached_tree, sha256_of

_SOURCE_SUFFIXES = (".cu", ".cpp", ".cc", ".cxx", ".c")
_HEADER_SUFFIXES = (".cuh", ".hpp", ".hh", ".h", ".inc", ".inl")


class GeneratedSources:
    """What a Python script writes when run as `script *arguments --output-dir DIRECTORY`.

    It runs again when the script, `arguments`, `versions`, a text among `variables`, or the
    contents of `inputs` (files and directories) change. No location counts, so a Path among
    `variables` does not: list what it holds in `inputs`. Those two may be functions.
    """

    def __init__(
        self,
        name: str,
        script: StrPath,
        *,
        inputs: Iterable[StrPath] | Callable[[], Iterable[StrPath]] = (),
        arguments: Iterable[str] = (),
        variables: Mapping[str, StrPath] | Callable[[], Mapping[str, StrPath]] | None = None,
        versions: Iterable[str] = (),
    ) -> None:
        self._name = name
        self._script = Path(script).expanduser().absolute()
        self._inputs = inputs if callable(inputs) else paths(inputs, "inputs")
        self._arguments = words(arguments, "arguments")
        self._variables = variables or {}
        self._versions = words(versions, "versions")

    def path(self) -> Path:
        """The directory of the output, which is generated if it is not in the cache."""
        variables = self._variables() if callable(self._variables) else self._variables
        signature = self._signature(variables)

        def generate(directory: Path) -> None:
            self._run(directory, variables)
            if self._signature(variables) != signature:
                raise Error(f"the inputs of {self._name} changed while it was being generated")

        return cached_tree("generated", self._name, signature, generate)

    def sources(self) -> list[Path]:
        """The generated C++ and CUDA sources, sorted."""
        return _sources_in(self.path())

    def _signature(self, variables: Mapping[str, StrPath]) -> list[str]:
        inputs = paths(self._inputs() if callable(self._inputs) else self._inputs, "inputs")
        settings = [
            (name, value if isinstance(value, str) else None) for name, value in variables.items()
        ]
        try:
            files = [_contents(path) for path in (self._script, *map(Path, inputs))]
        except OSError as error:
            raise Error(f"{self._name}: {error}") from error
        return [ascii(part) for part in (files, self._arguments, sorted(settings), self._versions)]

    def _run(self, directory: Path, variables: Mapping[str, StrPath]) -> None:
        request = {
            "name": self._name,
            "activity": f"running {self._script.name}",
            "words": [sys.executable, self._script, *self._arguments, "--output-dir", directory],
            # Bytecode would be written into the package, or into a checksummed tree.
            "variables": {**variables, "PYTHONDONTWRITEBYTECODE": "1"},
        }
        with Task("run", request) as task:
            outcome = task.wait()
        if outcome["failure"]:
            raise Error(f"{self._script} {outcome['failure']}\n{outcome['output']}")
        for path in directory.rglob("*"):
            is_code = path.is_file() and path.suffix in _SOURCE_SUFFIXES + _HEADER_SUFFIXES
            if path.is_symlink() or not (is_code or path.is_dir()):
                raise Error(f"{self._script} wrote {path.name}, which is no plain source or header")
        if not _sources_in(directory):
            raise Error(f"{self._script} wrote no C++ or CUDA source")


def _sources_in(directory: Path) -> list[Path]:
    return sorted(path for path in directory.rglob("*") if path.suffix in _SOURCE_SUFFIXES)


def _contents(path: Path) -> list[tuple[str, str]]:
    if not path.is_dir():
        return [(path.name, sha256_of(path) if path.exists() else "absent")]
    names = sorted(file.relative_to(path) for file in path.rglob("*") if file.is_file())
    return [
        (os.fspath(name), sha256_of(path / name))
        for name in names
        if "__pycache__" not in name.parts
    ]
