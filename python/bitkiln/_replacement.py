"""Replaces several files of a directory in one step, and leaves its other files alone.

A rename replaces only one name. So for a moment each name becomes a symbolic link that leads
through one more link, `current`, to the old file. One rename then turns `current` to the new files:

    config.json -> .bitkiln-saving/current/config.json
    .bitkiln-saving/current -> old, then new

Last, the files take the places of their links. Whenever the process dies, any reader finds all the
old files or all the new ones. A link that leads nowhere stands for a file that is absent.
"""

import contextlib
import errno
import fcntl
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

# src/formats/mapped_file.cpp knows this name too.
WORK_DIRECTORY = ".bitkiln-saving"

_UNSUPPORTED = (errno.EPERM, errno.ENOSYS, errno.EOPNOTSUPP, errno.EINVAL)


@contextlib.contextmanager
def replacing(directory: Path, superseded: Callable[[], Iterable[str]]) -> Iterator[Path]:
    """Yields an empty folder, whose files go into `directory` if the block ends without an error.

    `superseded` names old files that must go at the same moment, if they exist. It should name
    first the file without which nothing can be read.
    """
    is_new = not directory.exists()
    directory.mkdir(parents=True, exist_ok=True)
    work = directory / WORK_DIRECTORY
    with _locked(directory):
        _settle(directory)  # after a process that was killed
        try:
            (work / "new").mkdir(parents=True)
            yield work / "new"
            new = os.listdir(work / "new")
            for name in new:
                flush(work / "new" / name)
            names = dict.fromkeys([*superseded(), *new])
            _switch(directory, [n for n in names if n in new or os.path.lexists(directory / n)])
        except BaseException:
            with contextlib.suppress(OSError):  # the first error is the one to report
                _settle(directory)
                if is_new:
                    directory.rmdir()
            raise
        _settle(directory)


def stands_for_no_file(path: Path) -> bool:
    """Whether this is a link by which an interrupted replacement marks a file as absent."""
    return path.is_symlink() and os.readlink(path) == _link_text(path.name) and not path.exists()


def flush(path: Path) -> None:
    """Waits until a file, or a directory's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _locked(directory: Path) -> Iterator[None]:
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        with contextlib.suppress(OSError):  # some network file systems have no locks
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        with contextlib.suppress(OSError):  # a child that was forked meanwhile shares the lock
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def _link_text(name: str) -> str:
    return f"{WORK_DIRECTORY}/current/{name}"


def _point(link: Path, target: str, work: Path) -> None:
    os.symlink(target, work / "link")
    os.replace(work / "link", link)


def _switch(directory: Path, names: list[str]) -> None:
    work = directory / WORK_DIRECTORY
    for name in names:
        if (directory / name).is_dir():
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(directory / name))
    try:
        os.symlink("old", work / "current")
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        _switch_without_links(directory, names)
        return
    (work / "old").mkdir()
    for name in names:
        _keep(directory / name, work / "old" / name)
    for folder in (work / "old", work / "new", work, directory):
        flush(folder)
    for name in names:
        _point(directory / name, _link_text(name), work)
    flush(directory)
    _point(work / "current", "new", work)
    flush(work)


def _keep(file: Path, kept: Path) -> None:
    if file.is_symlink():  # as in a hub's cache, whose blobs must stay as they are
        os.symlink(os.path.realpath(file), kept)
    elif file.exists():
        try:
            os.link(file, kept)
        except OSError:  # Linux refuses a hard link to another user's file
            shutil.copy2(file, kept)
            flush(kept)


def _switch_without_links(directory: Path, names: list[str]) -> None:
    """The first name leaves first and returns last, so that no mixture can be read in between."""
    work = directory / WORK_DIRECTORY
    (work / "leaving").mkdir()
    for name in names:
        if os.path.lexists(directory / name):
            os.replace(directory / name, work / "leaving" / name)
    (work / "complete").touch()
    flush(work)
    for name in reversed(names):
        if (work / "new" / name).exists():
            os.replace(work / "new" / name, directory / name)


def _settle(directory: Path) -> None:
    """Leaves plain files, old or new, whichever a reader would find now."""
    work = directory / WORK_DIRECTORY
    if not os.path.lexists(work):
        return
    if work.is_symlink():
        raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), str(work))
    for entry in list(os.scandir(directory)):
        if entry.is_symlink() and os.readlink(entry) == _link_text(entry.name):
            if os.path.lexists(file := directory / _link_text(entry.name)):
                os.replace(file, entry)
            else:
                os.unlink(entry)
    if (work / "leaving").is_dir():
        waiting = work / ("new" if (work / "complete").exists() else "leaving")
        for name in sorted(os.listdir(waiting), key=lambda name: name == "config.json"):
            os.replace(waiting / name, directory / name)
        shutil.rmtree(work / "leaving")  # before `complete`, or the old files could come back
    flush(directory)
    shutil.rmtree(work)
