"""Loading operator libraries into torch, which cannot unload or replace one."""

import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bitkiln._errors import Error
from bitkiln.jit import _torch_facts


@dataclass(frozen=True)
class Operators:
    """The operators that one extension must register."""

    namespace: str
    names: tuple[str, ...]

    def scope(self) -> Any:
        return getattr(_torch_facts.torch().ops, self.namespace)

    def missing(self) -> list[str]:
        scope = self.scope()
        return [f"{self.namespace}::{name}" for name in self.names if not hasattr(scope, name)]

    def provider(self) -> Path | None:
        """The library that registered them, if it was loaded here."""
        return _providers.get(self)

    def load(self, library: Path) -> None:
        """Does nothing if they are registered already."""
        with _loading:
            if not self.missing():
                return
            earlier = _incomplete.get(self, library)
            if earlier != library:  # defining a namespace twice would abort the process
                raise Error(f"{earlier} has defined {self.namespace} already; restart the process")
            torch = _torch_facts.torch()
            try:
                torch.ops.load_library(str(library))
            except OSError as error:
                raise Error(f"{library} cannot be loaded: {error.__cause__ or error}") from error
            if missing := self.missing():
                prefix = f"{self.namespace}::"
                if any(name.startswith(prefix) for name in torch._C._dispatch_get_all_op_names()):
                    _incomplete[self] = library
                raise Error(f"{library} was loaded but did not register {', '.join(missing)}")
            _providers[self] = library


_loading = threading.Lock()
_providers: dict[Operators, Path] = {}
_incomplete: dict[Operators, Path] = {}
