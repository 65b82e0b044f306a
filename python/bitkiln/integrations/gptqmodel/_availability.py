"""Whether each extension loads, under the names that GPTQModel's wrappers have for that."""

from collections.abc import Callable
from typing import Any

import torch

from bitkiln import extensions
from bitkiln.integrations.gptqmodel._catalog import CATALOG
from bitkiln.jit._bridge import InvalidValue

_MARLIN_FOR = {None: "marlin_fp16", torch.float16: "marlin_fp16", torch.bfloat16: "marlin_bf16"}


def why_unavailable(name: str) -> str:
    return "" if extensions.is_available(name) else extensions.error(name)


def prewarm(name: str) -> bool:
    return extensions.load(name)[name]


def clear(name: str) -> None:
    """bitkiln's own operators have no cache of their own to clear."""
    if CATALOG[name].is_supported() and not CATALOG[name].can_stand_in():
        CATALOG[name].extension().clear_cache()


def _helpers(name: str) -> tuple[Callable[[], Any], ...]:
    return (
        lambda: extensions.is_available(name),
        lambda: why_unavailable(name),
        lambda: prewarm(name),
        lambda: clear(name),
    )


awq_runtime_available, awq_runtime_error, prewarm_awq_extension, clear_awq_extension_cache = (
    _helpers("awq")
)
qqq_runtime_available, qqq_runtime_error, prewarm_qqq_extension, clear_qqq_extension_cache = (
    _helpers("qqq")
)
(
    exllamav2_gptq_runtime_available,
    exllamav2_gptq_runtime_error,
    prewarm_exllamav2_gptq_extension,
    clear_exllamav2_gptq_extension_cache,
) = _helpers("exllamav2")
(
    exllamav2_awq_runtime_available,
    exllamav2_awq_runtime_error,
    prewarm_exllamav2_awq_extension,
    clear_exllamav2_awq_extension_cache,
) = _helpers("exllamav2_awq")
(
    exllamav3_runtime_available,
    exllamav3_runtime_error,
    prewarm_exllamav3_extension,
    clear_exllamav3_extension_cache,
) = _helpers("exllamav3")
(
    swordfish_runtime_available,
    swordfish_runtime_error,
    prewarm_swordfish_extension,
    clear_swordfish_extension_cache,
) = _helpers("swordfish")
hadamard_available, hadamard_runtime_error, *_ = _helpers("hadamard")


def _marlin(dtype: torch.dtype | None) -> str:
    if dtype not in _MARLIN_FOR:
        raise InvalidValue(f"Marlin takes float16 or bfloat16, not {dtype}")
    return _MARLIN_FOR[dtype]


def marlin_runtime_available(dtype: torch.dtype | None = None) -> bool:
    return extensions.is_available(_marlin(dtype))


def marlin_runtime_error(dtype: torch.dtype | None = None) -> str:
    return why_unavailable(_marlin(dtype))


def prewarm_marlin_extension(dtype: torch.dtype | None = None) -> bool:
    return prewarm(_marlin(dtype))


def clear_marlin_extension_cache() -> None:
    clear("marlin_fp16")
    clear("marlin_bf16")


def _namespace_or_none(name: str) -> Any:
    return extensions.namespace(name) if extensions.is_available(name) else None


def load_pack_block_extension(*, verbose: bool = False) -> Any:
    """The operators' namespace, or None. No compiler runs, so `verbose` has nothing to show."""
    return _namespace_or_none("pack_block_cpu")


def load_floatx_cpu_extension(*, verbose: bool = False) -> Any:
    """The operators' namespace, or None. No compiler runs, so `verbose` has nothing to show."""
    return _namespace_or_none("floatx_cpu")
