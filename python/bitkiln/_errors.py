class Error(RuntimeError):
    """Every failure of bitkiln."""

    __module__ = "bitkiln"


class FormatError(Error, ValueError):
    """A checkpoint, a configuration or a stored weight that cannot be read."""

    __module__ = "bitkiln"
