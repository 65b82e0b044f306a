import argparse
import importlib.abc
import importlib.machinery
import importlib.util
import runpy
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

import bitkiln


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("words", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGUMENT ...]")


def run(arguments: argparse.Namespace) -> int:
    if not arguments.words:
        raise bitkiln.Error("exec needs a script to run")
    script = Path(arguments.words[0])
    if not script.is_file():
        raise bitkiln.Error(f"there is no script {script}")
    sys.argv = arguments.words
    sys.path.insert(0, str(script.resolve().parent))
    sys.meta_path.insert(0, _EnableOnImport())
    try:
        runpy.run_path(str(script), run_name="__main__")
    except Exception:
        traceback.print_exc()
        return 1
    return 0


class _EnableOnImport(importlib.abc.MetaPathFinder):
    """Waits for the script's own import, since scripts first set variables that torch reads."""

    def find_spec(self, fullname: str, *_rest: Any) -> importlib.machinery.ModuleSpec | None:
        if fullname != "gptqmodel":
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(fullname, None) for finder in others)), None)
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_enable(module: ModuleType) -> None:
            execute(module)
            bitkiln.enable("gptqmodel")

        spec.loader.exec_module = execute_and_enable  # type: ignore[method-assign]
        return spec
