"""Made-up weights for `--load-format dummy`, where a model has a config and no weight files."""

import functools
import json
from ctypes import c_char_p
from pathlib import Path
from typing import Any

import torch

from bitkiln._binding.native import function
from bitkiln._binding.weight import Weight
from bitkiln._errors import Error
from bitkiln.integrations.vllm._catalog import Catalog, Cut

_module_settings = function("bitkiln_private_module_settings", c_char_p, c_char_p, result=c_char_p)

# Quantizers leave heads and routers dense without always saying so. vLLM's fused layers are asked
# for by their parts, which is how a config names them.
_NEVER_STORED = ("lm_head", "gate", "router", "shared_expert_gate", "qkv_proj", "gate_up_proj")
_MAGNITUDE = 1e-3  # as vLLM's own dummy weights have


class DummyCatalog(Catalog):
    def __init__(self, path: str) -> None:
        # vLLM's copy of the config will not do: it renames some methods after its own kernels.
        model = json.loads(Path(path, "config.json").read_bytes())
        config = (model.get("text_config", {}) | model).get("quantization_config")
        if not config:
            raise Error(f"{path} has no weight files, and its config.json no quantization_config")
        super().__init__(config)
        self._config_text = json.dumps(config)
        self._weight = functools.cache(_made_up)

    def find(self, name: str) -> str | None:
        if name.rpartition(".")[2] in _NEVER_STORED:
            return None
        # gpt-oss's config lists what is dense with wildcards, and quantizes only experts.
        if self.config.get("quant_method") == "mxfp4" and ".experts." not in name:
            return None
        return None if json.loads(_module_settings(self._config_text, name))["skipped"] else name

    def read(
        self, module: str, in_features: int, out_features: int, cut: Cut, outline: bool = False
    ) -> Weight:
        settings = _module_settings(self._config_text, module)
        return self._weight(settings, in_features, out_features).shard(*cut)


def _made_up(settings_text: str, k: int, n: int) -> Weight:
    """A weight whose codes and scales have the sizes that the settings give them."""
    settings = json.loads(settings_text)
    method, layout = settings["method"], settings["format"]
    dense = torch.randn(n, k, dtype=torch.float32, device="cpu") * _MAGNITUDE
    if method in ("gptq", "awq", "compressed-tensors") and not settings["float_codes"]:
        numbers = settings["bits"], settings["group_size"], settings["symmetric"]
        return Weight.from_float(dense, None, *numbers)

    def filled(columns: int, value: float, dtype: torch.dtype, rows: int = n) -> torch.Tensor:
        return torch.full((rows, columns), value, device="cpu").to(dtype)

    config: dict[str, Any] = {"quant_method": "fp8"}
    pairs = torch.randint(256, (n, k // 2), dtype=torch.uint8, device="cpu")
    if "nvfp4" in layout:
        config = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
        tensors = {"weight": pairs, "weight_scale": filled(k // 16, 1.0, torch.float8_e4m3fn)}
        tensors["weight_scale_2"] = filled(1, _MAGNITUDE, torch.float32, 1).reshape(())
    elif "mxfp4" in layout:
        scales = filled(k // 32, _MAGNITUDE, torch.float8_e8m0fnu)
        tensors = {"weight": pairs.view(torch.int8), "scale": scales}
    elif method in ("fp8", "modelopt", "compressed-tensors") and "mxfp8" not in layout:
        tensors = {"weight": (dense / _MAGNITUDE).to(torch.float8_e4m3fn)}
        rows, columns = settings["block"]
        if columns:
            config["weight_block_size"] = [rows, columns]
            grid = filled(-(-k // columns), _MAGNITUDE, torch.float32, -(-n // rows))
            tensors["weight_scale_inv"] = grid
        else:
            tensors["weight_scale"] = filled(1, _MAGNITUDE, torch.float32)
    else:
        raise Error(f"--load-format dummy needs the weight files of a model in the format {layout}")
    return Weight.from_tensors(tensors, config, "a dummy layer")
