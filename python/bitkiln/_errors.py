import contextlib
from collections.abc import Iterator


class Error(RuntimeError):
    """Every failure of bitkiln."""

    __module__ = "bitkiln"


class FormatError(Error, ValueError):
    """A checkpoint, a configuration or a stored weight that cannot be read."""

    __module__ = "bitkiln"


@contextlib.contextmanager
def naming(subject: str, caught: type[Exception] = Error) -> Iterator[None]:
    """Puts `subject` before the message of a failure, which leaves as an Error."""
    try:
        yield
    except caught as error:
        kind = FormatError if isinstance(error, FormatError) else Error
        message = str(error)
        raise kind(message if message.startswith(subject) else f"{subject}: {message}") from None
