import importlib

from bitkiln._errors import Error

_LIBRARIES = ("gptqmodel", "transformers")


def enable(library: str) -> None:
    """From now on, that library's own calls load quantized layers as bitkiln's."""
    if library not in _LIBRARIES:
        choices = ", ".join(map(repr, _LIBRARIES))
        raise Error(f"cannot enable {library!r}; the choices are: {choices}")
    importlib.import_module(f"{__name__}.{library}").enable()
