import os
import platform
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

from bitkiln._errors import Error
from bitkiln.jit import _torch_facts
from bitkiln.jit._bridge import (
    Interrupted,
    InvalidValue,
    StrPath,
    Task,
    ask,
    flag,
    logger,
    path_variable,
    words,
)
from bitkiln.jit._build import build_request
from bitkiln.jit._operators import Operators

_T = TypeVar("_T")
_LazyList = Iterable[StrPath] | Callable[[], Iterable[StrPath]]

_PARENT_VARIABLE = "GPTQMODEL_TORCH_EXTENSIONS_DIR"


def _evaluate(value: _T | Callable[[], _T]) -> _T:
    return value() if callable(value) else value


def _reusable(value: Any, what: str) -> Any:
    """An iterator would be empty the second time."""
    return value if callable(value) else words(value, what)


class Extension:
    """A library of torch operators, built from its sources when it is first needed.

    Sources, flags, include paths and the default root may be functions, which are called only if
    the cache has to be consulted. Each `*_env` is the name of an environment variable.
    """

    def __init__(
        self,
        *,
        name: str,
        namespace: str,
        required_ops: Iterable[str],
        sources: _LazyList,
        build_root_env: str | None = None,
        default_build_root: StrPath | Callable[[], StrPath] | None = None,
        display_name: str | None = None,
        extra_cflags: _LazyList | None = None,
        extra_cuda_cflags: _LazyList | None = None,
        extra_include_paths: _LazyList | None = None,
        extra_ldflags: _LazyList | None = None,
        force_rebuild_env: str | None = None,
        verbose_env: str | None = None,
        requires_cuda: bool = False,
        merge_visible_cuda_arch_override: bool = True,
        binary_names: Iterable[str] | None = None,
        python_abi_dependent: bool | None = None,
        torch_stable_abi_target: tuple[int, int] | None = None,
        prebuilt_library_env: str | None = None,
    ) -> None:
        self.name = name
        self.namespace = namespace
        self.required_ops = tuple(words(required_ops, "required_ops"))
        self.sources = _reusable(sources, "sources")
        self.build_root_env = build_root_env
        self.default_build_root = default_build_root
        self.display_name = display_name or name
        self.extra_cflags = _reusable(extra_cflags, "extra_cflags")
        self.extra_cuda_cflags = _reusable(extra_cuda_cflags, "extra_cuda_cflags")
        self.extra_include_paths = _reusable(extra_include_paths, "extra_include_paths")
        self.extra_ldflags = _reusable(extra_ldflags, "extra_ldflags")
        self.force_rebuild_env = force_rebuild_env
        self.verbose_env = verbose_env
        self.requires_cuda = requires_cuda
        self.merge_visible_cuda_arch_override = merge_visible_cuda_arch_override
        self.binary_names = tuple(words(binary_names, "binary_names")) or (name,)
        self.python_abi_dependent = python_abi_dependent
        self.torch_stable_abi_target = _stable_target(torch_stable_abi_target)
        self.prebuilt_library_env = prebuilt_library_env
        if not self.required_ops:
            raise InvalidValue(f"{name}: required_ops must name at least one operator")

        self._operators = Operators(namespace, self.required_ops)
        self._lock = threading.RLock()
        self._handles: dict[str, Any] = {}
        self._error = ""
        self._build_failed = False

    def load(self) -> bool:
        """Registers the operators, building them if need be.

        Returns False instead of raising; `last_error_message` then says why.
        """
        return self._load(rebuild=False)

    def last_error_message(self) -> str:
        return self._error

    def namespace_object(self) -> Any:
        """`torch.ops.<namespace>`, after loading."""
        if not self.load():
            raise Error(self._error)
        return self._operators.scope()

    def op(self, op_name: str) -> Any:
        """Any operator of the namespace, after loading. Later calls are one dictionary lookup."""
        handle = self._handles.get(op_name)
        if handle is None:
            handle = self._handles[op_name] = getattr(self.namespace_object(), op_name)
        return handle

    def force_rebuild_enabled(self) -> bool:
        return flag("GPTQMODEL_KERNEL_REBUILD", self.force_rebuild_env)

    def base_build_root(self) -> Path:
        """The cache that this extension uses."""
        if own := path_variable(self.build_root_env):
            return own
        given = _evaluate(self.default_build_root)
        default = Path(given).expanduser() if given else None
        parent = path_variable(_PARENT_VARIABLE)
        if parent and not (default and default.is_relative_to(parent)):
            return parent / self.name
        return default or Path(ask("cache_root", {}))

    def build_root(self) -> Path:
        """The directory of the library and its compile_commands.json. Builds nothing.

        If the library is not cached, this is a directory below which it will be put.
        """
        return Path(ask("directory", self._request(rebuild=False)))

    def clear_cache(self) -> None:
        """Forgets an earlier failure, and removes this extension's libraries and objects."""
        with self._lock:
            self._handles.clear()
            self._error, self._build_failed = "", False
            if path_variable(self.prebuilt_library_env):
                return
            removed = ask("forget", {"name": self.name, "cache_root": self.base_build_root()})
            logger.info(
                "process %d cleared the cache of %s: %s",
                *(os.getpid(), self.name, removed),
                stack_info=True,
            )

    def _load_afresh(self) -> bool:
        with self._lock:
            if not self._operators.missing():
                raise Error("its operators are registered already; restart the process to rebuild")
            self.clear_cache()
            return self._load(rebuild=True)

    def _load(self, rebuild: bool) -> bool:
        with self._lock:
            try:
                if self.torch_stable_abi_target:
                    _torch_facts.check_stable_target(self.torch_stable_abi_target)
                if prebuilt := path_variable(self.prebuilt_library_env):
                    self._load_prebuilt(prebuilt.resolve())
                elif self._operators.missing():
                    if self.requires_cuda and not _torch_facts.torch().cuda.is_available():
                        raise Error("it needs CUDA, which is not available")
                    rebuild = rebuild or self.force_rebuild_enabled()
                    if self._build_failed and not rebuild:
                        return False
                    self._build_and_load(rebuild)
            except Exception as error:  # the user's callbacks may raise anything
                logger.debug("%s cannot be loaded", self.display_name, exc_info=True)
                self._error = f"{self.display_name} cannot be loaded: {describe(error)}"
                return False
            self._error, self._build_failed = "", False
            return True

    def _load_prebuilt(self, library: Path) -> None:
        try:
            if not library.is_file():
                raise Error(f"the prebuilt library {library} does not exist")
            self._operators.load(library)
            if (provider := self._operators.provider()) != library:
                raise Error(
                    f"its operators are registered already, by {provider or 'another library'}; "
                    f"using {library} needs a new process"
                )
        except Error as error:
            raise Error(
                f"{error}. Unset {self.prebuilt_library_env} to build it instead"
            ) from error

    def _build_and_load(self, rebuild: bool) -> None:
        start = time.monotonic()
        facts = {}
        try:
            request = self._request(rebuild)
            facts["cache"] = str(request["cache_root"])
            with Task("build", request) as task:
                self._operators.load(Path(task.wait()))
        except Exception as error:
            self._build_failed = not isinstance(error, Interrupted)
            logger.warning(
                "%s is unavailable: building it failed after %.1f s",
                *(self.display_name, time.monotonic() - start),
            )
            facts |= {"Python": platform.python_version(), "process": str(os.getpid())}
            for variable in (_PARENT_VARIABLE, "TORCH_EXTENSIONS_DIR"):
                facts[variable] = os.environ.get(variable, "unset")
            context = ", ".join(f"{name}: {value}" for name, value in facts.items())
            raise Error(f"{describe(error).rstrip()}\n({context})") from error

    def _request(self, rebuild: bool) -> dict[str, Any]:
        request = build_request(
            self.name,
            _evaluate(self.sources),
            _evaluate(self.extra_cflags),
            _evaluate(self.extra_cuda_cflags),
            _evaluate(self.extra_include_paths),
            _evaluate(self.extra_ldflags),
        )
        cuda = bool(self.requires_cuda) or any(path.endswith(".cu") for path in request["sources"])
        _torch_facts.add_torch(
            request,
            cuda=cuda,
            python_abi_dependent=self.python_abi_dependent,
            stable_target=self.torch_stable_abi_target,
        )
        if cuda:
            request["gpus"] = _torch_facts.gpus(self.merge_visible_cuda_arch_override)
        request["cache_root"] = self.base_build_root()
        request["rebuild"] = rebuild
        request["verbose"] = flag("GPTQMODEL_EXT_VERBOSE", self.verbose_env)
        return request


def describe(error: Exception) -> str:
    return str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"


def _stable_target(target: Any) -> tuple[int, int] | None:
    match target:
        case None:
            return None
        case (int(major), int(minor)) if 0 <= major < 256 and 0 <= minor < 256:
            return major, minor
    raise InvalidValue(f"torch_stable_abi_target must be like (2, 10), not {target!r}")
