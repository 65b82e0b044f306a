"""scikit-build-core, building against the torch that is installed already, if there is one.

The build needs only torch's headers and one library. As a plain build requirement, torch would be
fetched a second time, with gigabytes of CUDA libraries.
"""

import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403

_TORCH = Requirement("torch>=2.10")
_FIND_TORCH = (
    "import importlib.metadata as m, importlib.util as u;"
    "print(m.version('torch'), u.find_spec('torch').submodule_search_locations[0])"
)


def _installed_torch() -> Path | None:
    # pip hides the environment's packages from a build by PYTHONPATH, which -E ignores.
    found = subprocess.run([sys.executable, "-E", "-c", _FIND_TORCH], capture_output=True)
    version, _, directory = os.fsdecode(found.stdout).rstrip("\n").partition(" ")
    if found.returncode != 0 or not _TORCH.specifier.contains(version, prereleases=True):
        return None
    return Path(directory)


def _requiring_torch(hook: Callable[..., list[str]]) -> Callable[..., list[str]]:
    @functools.wraps(hook)
    def requirements(*arguments: Any, **keywords: Any) -> list[str]:
        return hook(*arguments, **keywords) + ([] if _installed_torch() else [str(_TORCH)])

    return requirements


def _showing_torch(hook: Callable[..., str]) -> Callable[..., str]:
    """Lets CMake find torch, and nothing else of the environment."""

    @functools.wraps(hook)
    def build_with_torch(*arguments: Any, **keywords: Any) -> str:
        with tempfile.TemporaryDirectory() as directory:
            if torch := _installed_torch():
                Path(directory, "torch").symlink_to(torch)
                paths = filter(None, [directory, os.environ.get("PYTHONPATH")])
                os.environ["PYTHONPATH"] = os.pathsep.join(paths)
            return hook(*arguments, **keywords)

    return build_with_torch


get_requires_for_build_wheel = _requiring_torch(build.get_requires_for_build_wheel)
get_requires_for_build_editable = _requiring_torch(build.get_requires_for_build_editable)
build_wheel = _showing_torch(build.build_wheel)
build_editable = _showing_torch(build.build_editable)
