"""Builds GPTQModel's own extensions with bitkiln.jit."""

import functools
import importlib
import inspect
import threading
from typing import Any

from bitkiln._errors import Error
from bitkiln.jit._extension import Extension

# Held while bitkiln fills one of GPTQModel's namespaces.
defining = threading.RLock()

_TWIN = "_bitkiln_extension"


class _Original(Extension):
    def _build_and_load(self, rebuild: bool) -> None:
        missing = self._operators.missing()
        if len(missing) < len(self.required_ops):  # defining the others again would abort
            raise Error(
                f"{self.namespace} was filled before GPTQModel was imported, and lacks "
                f"{', '.join(missing)}; import GPTQModel first"
            )
        super()._build_and_load(rebuild)


def extension_for(original: Any) -> Extension:
    """The Extension with the same definition as one of GPTQModel's, but in bitkiln's cache."""
    given = vars(original)
    if _TWIN not in given:
        keywords = set(inspect.signature(Extension).parameters) - {"default_build_root"}
        given.setdefault(_TWIN, _Original(**{key: given[key] for key in keywords & set(given)}))
    twin: Extension = given[_TWIN]
    return twin


@functools.cache
def take_over_builds() -> None:
    """Leaves alone the definitions of GPTQModel's users, which have other namespaces."""
    loader = importlib.import_module("gptqmodel.utils.cpp").TorchOpsJitExtension
    their_load, their_clear_cache = loader.load, loader.clear_cache

    def load(original: Any) -> bool:
        if not original.namespace.startswith("gptqmodel"):
            return bool(their_load(original))
        if original._namespace_cache is not None:
            return True
        twin = extension_for(original)
        loaded = twin.load() and bool(original._refresh_runtime_cache())
        original._last_error = twin.last_error_message()
        return loaded

    def clear_cache(original: Any) -> None:
        their_clear_cache(original)
        if original.namespace.startswith("gptqmodel"):
            extension_for(original).clear_cache()

    loader.load, loader.clear_cache = load, clear_cache
