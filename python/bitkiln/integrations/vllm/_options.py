"""The options of a layer: what the checkpoint declares, and what vLLM was asked for."""

import dataclasses
import fnmatch
from typing import Any

import torch
from vllm import envs
from vllm.model_executor.layers.quantization.compressed_tensors.utils import find_matched_target

from bitkiln._binding.layer_type import LayerType
from bitkiln._binding.weight import Weight
from bitkiln._errors import Error
from bitkiln._layout import Options

_OLDEST_WITH_FP8 = (8, 9)


@dataclasses.dataclass(frozen=True)
class Settings:
    """From `--additional-config '{"bitkiln": {...}}'`."""

    exact_activations: bool = False
    unused_tensors: str | None = None  # a pattern for more tensors that the model may leave unused

    @staticmethod
    def of(vllm_config: Any) -> "Settings":
        additional = vllm_config.additional_config
        given = additional.get("bitkiln", {}) if isinstance(additional, dict) else {}
        kinds = {"exact_activations": bool, "unused_tensors": str}
        if not isinstance(given, dict) or any(
            type(v) is not kinds.get(k) for k, v in given.items()
        ):
            raise Error(
                f"additional_config has {given!r} for bitkiln, which takes exact_activations "
                "(true or false) and unused_tensors (a regular expression)"
            )
        return Settings(**given)


class OptionChooser:
    def __init__(self, config: dict[str, Any], settings: Settings, device: torch.device) -> None:
        self._config, self._settings, self._device = config, settings, device

    def __call__(self, module: str, weight: Weight) -> Options:
        """Activations stay exact where this device has no kernel for the declared pair of types."""
        exact = Options(batch_invariant=bool(envs.VLLM_BATCH_INVARIANT))
        declared = declared_activations(self._config, module)
        if declared == "exact" or self._settings.exact_activations:
            return exact
        if declared == "fp8" and not self._multiplies_fp8():
            return exact
        rounding = dataclasses.replace(exact, activations=declared)
        try:
            LayerType.of(weight, self._device.type, rounding)
        except Error:  # as with FP8 activations for 4-bit weights
            return exact
        return rounding

    def _multiplies_fp8(self) -> bool:
        device = self._device
        return (
            device.type == "cuda" and torch.cuda.get_device_capability(device) >= _OLDEST_WITH_FP8
        )


def declared_activations(config: dict[str, Any], module: str) -> str:
    """ "int8", "fp8" or, for any other width, "exact"."""
    method = str(config.get("quant_method")).lower()
    if method == "fp8":
        return "fp8" if config.get("activation_scheme") in ("dynamic", "static") else "exact"
    if method.startswith("modelopt"):
        algorithm = str(config.get("quant_algo")).upper()
        return "fp8" if algorithm in ("FP8", "FP8_PER_CHANNEL_PER_TOKEN") else "exact"
    if method == "quark":
        return _declared_by_quark(config, module)
    by_target = {
        target: group.get("input_activations")
        for group in (config.get("config_groups") or {}).values()
        for target in group.get("targets") or ()
    }
    declared = by_target.get(find_matched_target(module, _Linear(), by_target)) if by_target else {}
    if not declared or declared.get("num_bits") != 8:
        return "exact"
    return "fp8" if declared.get("type") == "float" else "int8"


def _declared_by_quark(config: dict[str, Any], module: str) -> str:
    by_name = config.get("layer_quant_config") or {}
    layers = [layer for pattern, layer in by_name.items() if fnmatch.fnmatchcase(module, pattern)]
    layers += [(config.get("layer_type_quant_config") or {}).get("Linear")]
    layer = next(filter(None, layers), config.get("global_quant_config") or {})
    inputs = layer.get("input_tensors")
    kind = inputs.get("dtype") if isinstance(inputs, dict) else None
    return "fp8" if kind == "fp8_e4m3" else "int8" if kind == "int8" else "exact"


class _Linear:
    """A target may name the class Linear, which vLLM looks for in the name of a module's class."""
