import re
from collections.abc import Callable, Iterable
from pathlib import Path, PurePosixPath

from bitkiln._errors import Error
from bitkiln.jit._bridge import InvalidValue, StrPath, flag, logger, path_variable, paths, words
from bitkiln.jit._trees import cached_tree, sha256_of

_OFFLINE_VARIABLES = ("BITKILN_OFFLINE", "GPTQMODEL_OFFLINE")


class PinnedArchive:
    """Third-party sources in a tar archive with a known SHA-256, fetched and unpacked once.

    `subdirectory` is the tree's place in the archive. A tree must hold the `required` paths and
    pass `validate`, which raises to say what is wrong. `timeout` bounds the download, in seconds.
    """

    def __init__(
        self,
        name: str,
        url: str,
        sha256: str,
        *,
        subdirectory: str = "",
        required: Iterable[str] = (),
        validate: Callable[[Path], None] | None = None,
        override_env: str | None = None,
        local_directories: Iterable[StrPath] = (),
        timeout: float = 600,
    ) -> None:
        self._name = name
        self._url = url
        self._sha256 = sha256.strip().lower()
        self._subdirectory = PurePosixPath(subdirectory)
        self._required = words(required, "required")
        self._validate = validate
        self._override_env = override_env
        self._local_directories = paths(local_directories, "local_directories")
        self._timeout = timeout
        if not re.fullmatch("[0-9a-f]{64}", self._sha256):
            raise InvalidValue(f"{name}: sha256 must be 64 hexadecimal digits, not {sha256!r}")
        if self._subdirectory.is_absolute() or ".." in self._subdirectory.parts:
            raise InvalidValue(f"{name}: the subdirectory {subdirectory!r} is outside the archive")

    def path(self) -> Path:
        """The tree: the override, else a valid local directory, else from the cache or the URL."""
        if override := path_variable(self._override_env):
            return self._checked(override.absolute(), f"{override} (from {self._override_env})")
        for directory in filter(Path.exists, map(Path, self._local_directories)):
            try:
                return self._checked(directory.absolute(), str(directory))
            except Error as error:
                logger.warning("%s; skipping it", error)
        tree = cached_tree("sources", self._name, [self._sha256], self._unpack)
        return self._checked(tree / self._subdirectory, self._url)

    def _checked(self, tree: Path, origin: str) -> Path:
        problem = f"{origin} is not a usable tree of {self._name}"
        if not tree.is_dir():
            raise Error(f"{problem}: {tree} is not a directory")
        if missing := [name for name in self._required if not (tree / name).exists()]:
            raise Error(f"{problem}: it lacks {', '.join(missing)}")
        try:
            if self._validate:
                self._validate(tree)
        except Exception as error:
            raise Error(f"{problem}: {error}") from error
        return tree

    def _unpack(self, destination: Path) -> None:
        from bitkiln.jit._extract import extract  # a cache hit needs no tarfile

        archive = cached_tree("archive", self._name, [self._sha256], self._fetch) / "archive"
        extract(archive, destination, self._url)
        self._checked(destination / self._subdirectory, self._url)

    def _fetch(self, destination: Path) -> None:
        from bitkiln.jit._download import download  # nor urllib

        for variable in filter(flag, _OFFLINE_VARIABLES):
            override = f", set {self._override_env} to a copy" if self._override_env else ""
            raise Error(
                f"the archive of {self._name} is missing from the cache, or damaged, and "
                f"{variable} forbids downloading it. Run once online{override}, or use a prebuilt "
                "library"
            )
        download(self._url, destination / "archive", self._name, self._timeout)
        if (actual := sha256_of(destination / "archive")) != self._sha256:
            raise Error(f"{self._url} has the SHA-256 {actual}, but {self._sha256} is pinned")
