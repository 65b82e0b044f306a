"""Directories that Python fills and the store keeps."""

import hashlib
from collections.abc import Callable
from pathlib import Path

from bitkiln._errors import Error
from bitkiln.jit._bridge import Task, path_variable

CHUNK_BYTES = 1 << 20


def cached_tree(kind: str, name: str, fields: list[str], fill: Callable[[Path], None]) -> Path:
    """The tree that `fields` describe. On a miss one process calls `fill` on an empty directory."""
    root = path_variable("GPTQMODEL_CACHE_DIR") or ""
    with Task("tree", {"kind": kind, "name": name, "fields": fields, "cache_root": root}) as task:
        state = task.wait()
        while "path" not in state:
            try:
                fill(Path(state["draft"]))
            except (OSError, Error) as error:
                state = task.finish_tree(failure=str(error))
                if state is None and isinstance(error, Error):
                    raise
                if state is None:
                    raise Error(f"{name}: {error}") from error
            else:
                state = task.finish_tree()
        return task.keep_open(state["path"])


def sha256_of(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(CHUNK_BYTES):
            digest.update(chunk)
    return digest.hexdigest()
