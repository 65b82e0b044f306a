"""A registry of extensions by name, with aliases, groups and checks of the host."""

import re
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from bitkiln._errors import Error
from bitkiln.integrations.gptqmodel._catalog import CATALOG
from bitkiln.jit._bridge import InvalidValue, logger, words
from bitkiln.jit._extension import Extension, describe

__all__ = ["available_extensions", "error", "is_available", "load", "namespace", "op", "register"]

_ALL = "all"


@dataclass
class _Entry:
    name: str
    definition: Extension | Callable[[], Extension]
    supported: Callable[[], bool] | None
    unsupported_error: Callable[[], str] | None
    extension: Extension | None = None
    refusal: str = ""  # a failure that the extension itself never saw
    lock: Any = field(default_factory=threading.RLock)

    def passes_gate(self) -> bool:
        try:
            return self.supported is None or bool(self.supported())
        except Exception:
            logger.debug("the gate of %s failed", self.name, exc_info=True)
            return False

    def why_unsupported(self) -> str:
        try:
            reason = self.unsupported_error() if self.unsupported_error else ""
        except Exception:
            reason = ""
        return reason or "it is not supported on this host"

    def error(self) -> str:
        return self.refusal or (self.extension.last_error_message() if self.extension else "")

    def load(self, use_cache: bool) -> Extension | None:
        with self.lock:
            try:
                if not self.passes_gate():
                    raise Error(self.why_unsupported())
                if self.extension is None:
                    definition = self.definition
                    self.extension = definition() if callable(definition) else definition
                loaded = self.extension.load() if use_cache else self.extension._load_afresh()
            except Exception as failure:
                self.refusal = describe(failure)
                return None
            self.refusal = ""
            return self.extension if loaded else None


_registering = threading.Lock()
_entries: dict[str, _Entry] = {}
_by_name: dict[str, _Entry] = {}  # names and aliases
_groups: dict[str, list[_Entry]] = {}
_handles: dict[tuple[str, str | None], Any] = {}


def register(
    name: str,
    extension: Extension | Callable[[], Extension],
    *,
    aliases: Iterable[str] = (),
    groups: Iterable[str] = (),
    supported: Callable[[], bool] | None = None,
    unsupported_error: Callable[[], str] | None = None,
) -> None:
    """Adds an extension, or a function that makes one when it is first loaded.

    Where `supported` says no, `load("all")` leaves it out, and loading it by name fails with the
    text of `unsupported_error`.
    """
    names = [_normalize(spelling) for spelling in (name, *words(aliases, "aliases"))]
    group_names = dict.fromkeys(map(_normalize, words(groups, "groups")))
    entry = _Entry(names[0], extension, supported, unsupported_error)
    with _registering:
        taken = [each for each in names if each in (_ALL, *_by_name, *_groups, *group_names)]
        taken += [each for each in group_names if each in (_ALL, *_by_name)]
        if taken:
            raise InvalidValue(f"cannot register {name!r}: the name {taken[0]!r} is taken")
        _entries[entry.name] = entry
        _by_name.update(dict.fromkeys(names, entry))
        for group in group_names:
            _groups.setdefault(group, []).append(entry)
        _handles.clear()  # a group of one may have grown


def available_extensions() -> tuple[str, ...]:
    """The registered names, whether or not this host can load them."""
    return tuple(_entries)


def load(name: str | None = _ALL, *, use_cache: bool = True) -> dict[str, bool]:
    """Loads an extension, a group or all, and raises one error for all that fail."""
    selected = _select(name)
    names = [entry.name for entry in selected]
    logger.info("loading the extensions %s", names)
    if failed := [entry for entry in selected if entry.load(use_cache) is None]:
        raise Error("\n".join(f"{entry.name}: {entry.error()}" for entry in failed))
    logger.info("loaded the extensions %s", names)
    return dict.fromkeys(names, True)


def is_available(name: str, *, use_cache: bool = True) -> bool:
    """Whether the extension loads; this builds it if need be."""
    return _select_one(name).load(use_cache) is not None


def error(name: str) -> str:
    """Why the last attempt to load it failed, or an empty text. Loads nothing."""
    return _select_one(name).error()


def namespace(name: str, *, use_cache: bool = True) -> Any:
    """The extension's `torch.ops` namespace, after loading."""
    if not use_cache or (handle := _handles.get((name, None))) is None:
        handle = _handles[name, None] = _loaded(name, use_cache).namespace_object()
    return handle


def op(name: str, op_name: str, *, use_cache: bool = True) -> Any:
    """One operator, after loading. Later calls are one dictionary lookup, with no lock."""
    if not use_cache or (handle := _handles.get((name, op_name))) is None:
        handle = _handles[name, op_name] = _loaded(name, use_cache).op(op_name)
    return handle


def _normalize(name: str | None) -> str:
    if not isinstance(name, str | None):
        raise InvalidValue(f"an extension's name must be a text, not {name!r}")
    return re.sub(r"-|\s+", "_", (name or "").strip().lower()) or _ALL


def _select(name: str | None) -> list[_Entry]:
    wanted = _normalize(name)
    if wanted == _ALL:
        return [entry for entry in list(_entries.values()) if entry.passes_gate()]
    if wanted in _groups:
        return list(_groups[wanted])
    if wanted in _by_name:
        return [_by_name[wanted]]
    known = ", ".join(sorted([_ALL, *_entries, *_groups]))
    raise InvalidValue(f"unknown extension {name!r}; the names are {known}")


def _select_one(name: str) -> _Entry:
    selected = _select(name)
    if len(selected) != 1:
        names = ", ".join(entry.name for entry in selected) or "none"
        raise InvalidValue(f"{name!r} must stand for one extension, but stands for: {names}")
    return selected[0]


def _loaded(name: str, use_cache: bool) -> Extension:
    entry = _select_one(name)
    extension = entry.load(use_cache)
    if extension is None:
        raise Error(f"{entry.name}: {entry.error()}")
    return extension


for _listed in (each for each in CATALOG.values() if not each.added_with):
    register(
        _listed.name,
        _listed.extension,
        aliases=_listed.aliases,
        groups=_listed.groups,
        supported=_listed.is_supported,
        unsupported_error=_listed.why_unsupported,
    )
