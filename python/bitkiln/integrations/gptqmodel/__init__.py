"""Stands in for GPTQModel's native code, and has the helpers of its extensions' wrappers."""

import importlib
from typing import Any

_FAMILIES = ("awq", "exllamav2_awq", "exllamav2_gptq", "exllamav3", "marlin", "qqq", "swordfish")
_PATTERNS = (
    "{}_runtime_available",
    "{}_runtime_error",
    "prewarm_{}_extension",
    "clear_{}_extension_cache",
)

# Each module is imported when first used: bitkiln.extensions imports this package, but not torch.
_NAMES_IN = {
    "_availability": (
        *(pattern.format(family) for family in _FAMILIES for pattern in _PATTERNS),
        "hadamard_available",
        "hadamard_runtime_error",
        "load_floatx_cpu_extension",
        "load_pack_block_extension",
    ),
    "_entry": ("enable",),
    "_exllamav2": ("ScratchSpace",),
    "_machete": (
        *(pattern.format("machete") for pattern in _PATTERNS),
        "check_machete_supports_shape",
        "machete_extension_available",
        "machete_extension_error",
        "machete_mm",
        "machete_prepack_B",
        "machete_supported_schedules",
        "pack_quantized_values_into_int32",
        "query_machete_supported_act_types",
        "query_machete_supported_group_sizes",
        "query_machete_supported_quant_types",
        "scalar_types",
        "unpack_quantized_values_into_int32",
    ),
    "_paroquant": (
        "apply_paroquant_rotation",
        "apply_paroquant_rotation_autograd",
        "build_identity_rotation_buffers",
        "clear_paroquant_rotation_autotune_cache",
        "clear_paroquant_rotation_extension_cache",
        "is_identity_rotation",
        "prewarm_paroquant_rotation_extension",
    ),
}
_MODULE_OF = {name: module for module, names in _NAMES_IN.items() for name in names}
__all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(
        importlib.import_module(f"{__name__}.{_MODULE_OF[name]}"), name
    )
    return value


def __dir__() -> list[str]:
    return __all__
