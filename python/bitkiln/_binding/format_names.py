"""The names by which the library knows quantization configs."""

from ctypes import c_char_p, c_int32

from bitkiln._binding.native import function

_config_files = function("bitkiln_private_config_files", result=c_char_p)
_is_known_method = function("bitkiln_private_is_known_method", c_char_p, result=c_int32)


def config_files() -> list[str]:
    """Those beside config.json that the library reads."""
    return str(_config_files()).splitlines()


def is_known_method(name: str) -> bool:
    return name.isprintable() and bool(_is_known_method(name))
