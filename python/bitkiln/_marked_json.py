"""Transformers reads no JSON file with a byte-order mark, which editors on Windows write."""

import codecs
import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path


def is_marked(file: Path) -> bool:
    if file.suffix != ".json" or not file.is_file():
        return False
    with file.open("rb") as stream:
        return stream.read(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8


@contextlib.contextmanager
def without_marks(directory: Path) -> Iterator[Path | None]:
    """A stand-in for a directory with such files: clean copies of them, and links to the rest.

    None if there is no need for one.
    """
    marked = set(filter(is_marked, directory.glob("*.json")))
    if not marked:
        yield None
        return
    with tempfile.TemporaryDirectory(prefix="bitkiln-") as scratch:
        for path in directory.iterdir():
            if path in marked:
                Path(scratch, path.name).write_bytes(path.read_bytes()[len(codecs.BOM_UTF8) :])
            else:
                Path(scratch, path.name).symlink_to(path.absolute())
        yield Path(scratch)
