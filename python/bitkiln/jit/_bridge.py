"""Requests to the C++ builder, and the progress of those that take long."""

import contextlib
import ctypes
import json
import logging
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from bitkiln._binding import native
from bitkiln._errors import Error

StrPath = str | os.PathLike[str]

logger = logging.getLogger("bitkiln")

_POLL_MILLISECONDS = 100
_Text, _Pointer = ctypes.c_char_p, ctypes.c_void_p
_ask = native.function("bitkiln_private_jit_ask", _Text, _Text, result=_Text)
_start = native.function("bitkiln_private_jit_start", _Text, _Text, result=_Pointer)
_poll = native.function("bitkiln_private_jit_poll", _Pointer, ctypes.c_int32, result=_Text)
_finish_tree = native.function("bitkiln_private_jit_finish_tree", _Pointer, _Text, result=_Text)
_free = native.function("bitkiln_private_jit_free", _Pointer)


class Interrupted(Error):
    """A failure that says nothing about the sources, such as a time-out."""


class InvalidValue(Error, ValueError):
    """An argument or a variable with a value that it cannot have."""


def _encode(request: Any) -> bytes:
    text = json.dumps(request, ensure_ascii=False, default=os.fspath)
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        nearby = text[max(error.start - 60, 0) : error.end + 20]
        raise InvalidValue(f"a path or flag is not valid UTF-8: {nearby!a}") from None


def ask(question: str, request: Any) -> Any:
    return json.loads(_ask(question, _encode(request)))


def flag(*variables: str | None) -> bool:
    """Whether any of the variables is set to 1, true, yes, on or y."""
    return any(ask("flag", name) for name in variables if name and name in os.environ)


def path_variable(name: str | None) -> Path | None:
    value = os.environ.get(name, "") if name else ""
    return Path(value).expanduser() if value.strip() else None


def words(values: StrPath | Iterable[StrPath] | None, what: str) -> list[str]:
    """A list of texts. One text alone is one item, not a list of letters."""
    if values is None:
        return []
    items = (
        list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]
    )
    for item in items:
        if not isinstance(item, (str, os.PathLike)) or "\0" in os.fspath(item):
            raise InvalidValue(f"{what} must be texts or paths without NUL, but has {item!r}")
    return [os.fspath(item) for item in items]


def paths(values: StrPath | Iterable[StrPath] | None, what: str) -> list[str]:
    """Like `words`, with `~` expanded and without repeats."""
    return list(dict.fromkeys(map(os.path.expanduser, words(values, what))))


class Task:
    """Work in C++. Until it is closed, nothing that it found or made is deleted."""

    def __init__(self, kind: str, request: dict[str, Any]) -> None:
        self._title = request["name"]
        self._pointer = _start(kind, _encode(request))

    def __enter__(self) -> "Task":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Also stops whatever the task is running."""
        pointer, self._pointer = self._pointer, None
        _free(pointer)

    def wait(self) -> Any:
        with contextlib.ExitStack() as stack:
            bar = None
            while True:
                report = json.loads(_poll(self._pointer, _POLL_MILLISECONDS))
                if "interrupted" in report:
                    raise Interrupted(report["interrupted"])
                if report["activity"] and (bar is not None or "result" not in report):
                    if bar is None:
                        bar = stack.enter_context(progress_bar(self._title, unit="step"))
                    bar.total, bar.n = report["total"] or None, report["done"]
                    bar.set_postfix_str(report["activity"])
                if "result" in report:
                    if report["reason"]:
                        logger.info("built %s, since %s", self._title, report["reason"])
                    return report["result"]

    def finish_tree(self, failure: str | None = None) -> dict[str, str] | None:
        reason = None if failure is None else failure.encode(errors="replace").replace(b"\0", b"")
        state: dict[str, str] | None = json.loads(_finish_tree(self._pointer, reason))
        return state

    def keep_open(self, path: str) -> Path:
        """Makes `path`, the task's product, last as long as this process."""
        if _kept.setdefault(path, self._pointer) == self._pointer:
            self._pointer = None
        return Path(path)


_kept: dict[str, int] = {}


def progress_bar(title: str, **options: Any) -> Any:
    from tqdm import tqdm  # slow to import, and a cache hit shows nothing

    return tqdm(desc=title, disable=None, **options)
