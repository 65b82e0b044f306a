import argparse
import functools
import importlib.abc
import importlib.machinery
import importlib.util
import multiprocessing
import os
import runpy
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

import bitkiln

_LIBRARIES = ("gptqmodel", "transformers")
_INTEGRATIONS = {f"bitkiln.integrations.{library}": library for library in _LIBRARIES}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-m", dest="module", nargs=argparse.REMAINDER, help="MODULE [ARGUMENT ...], as for python"
    )
    parser.add_argument("words", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGUMENT ...]")


def run(arguments: argparse.Namespace) -> int:
    # argparse ends a module's words at "--", and gives the rest to the script's.
    words = [*(arguments.module or ()), *arguments.words]
    if not words:
        raise bitkiln.Error("exec needs a script to run, or -m and a module")
    # Each process that multiprocessing starts gets a copy of these settings. Transformers' server
    # loads its model in one.
    vars(multiprocessing.current_process())["_config"]["bitkiln"] = _enable_on_import()
    if arguments.module is None:
        script = Path(words[0])
        if not script.is_file():
            raise bitkiln.Error(f"there is no script {script}")
        sys.path.insert(0, str(script.resolve().parent))
        start = functools.partial(runpy.run_path, str(script), run_name="__main__")
    else:
        sys.path.insert(0, os.getcwd())
        if importlib.util.find_spec(words[0].partition(".")[0]) is None:
            raise bitkiln.Error(f"there is no module {words[0]}")
        start = functools.partial(runpy.run_module, words[0], run_name="__main__", alter_sys=True)
    sys.argv = words
    try:
        start()
    except Exception:
        traceback.print_exc()
        return 1
    return 0


def _enable_on_import() -> "_EnableOnImport":
    for library in _LIBRARIES:
        if library in sys.modules:
            bitkiln.enable(library)
    sys.meta_path.insert(0, finder := _EnableOnImport())
    return finder


class _EnableOnImport(importlib.abc.MetaPathFinder):
    """Waits for the program's own import, since programs first set variables that torch reads."""

    def __init__(self) -> None:
        self._importing: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return _enable_on_import, ()

    def find_spec(
        self, fullname: str, path: Any, *_rest: Any
    ) -> importlib.machinery.ModuleSpec | None:
        if fullname not in (*_LIBRARIES, *_INTEGRATIONS):
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(fullname, path) for finder in others)), None)
        if spec is None or spec.loader is None:
            return spec
        execute, library = spec.loader.exec_module, _INTEGRATIONS.get(fullname, fullname)

        def execute_and_enable(module: ModuleType) -> None:
            # A library and its integration may import each other. The outer import enables.
            is_outer = library not in self._importing
            self._importing.add(library)
            try:
                execute(module)
                if is_outer and library in sys.modules:
                    bitkiln.enable(library)
            finally:
                if is_outer:
                    self._importing.remove(library)

        spec.loader.exec_module = execute_and_enable  # type: ignore[method-assign]
        return spec
