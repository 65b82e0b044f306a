from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import torch
import transformers
from transformers import modeling_utils
from transformers.quantizers.auto import get_hf_quantizer
from transformers.utils import cached_file

from bitkiln._checkpoint import Checkpoint
from bitkiln._errors import Error, FormatError
from bitkiln._layout import Options
from bitkiln.integrations.transformers import _json_files
from bitkiln.integrations.transformers._parallel import join_ranks
from bitkiln.integrations.transformers._quantizer import RequestConfig, uses_gpu
from bitkiln.integrations.transformers._request import Request, Rounding

_METHODS = frozenset(
    {"gptq", "gptqmodel", "awq", "compressed-tensors", "exl2", "exl3", "qqq", "paroquant"}
    | {"fp8", "modelopt", "mxfp4"}
)
# Transformers does not download these, and they take precedence over config.json.
CONFIG_FILES = ("quantize_config.json", "quant_config.json", "hf_quant_config.json")
_HUB_KEYWORDS = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "revision",
    "subfolder",
    "token",
)

_is_enabled = False


def enable() -> None:
    global _is_enabled
    _is_enabled = True


def from_pretrained(
    name_or_path: str | os.PathLike[str],
    *,
    activations: str = "exact",
    batch_invariant: bool = False,
    fuse: bool = True,
    quantize: Mapping[str, Any] | None = None,
    **keywords: Any,
) -> Any:
    """Loads a model of Transformers, from the hub or a directory, with its linear layers packed.

    `quantize` rounds a dense model's weights as they load: dict(bits=4, group_size=128,
    symmetric=True, lm_head=False). `fuse` runs q, k and v, and gate and up, as one layer each.
    Other keywords are Transformers' own.
    """
    if keywords.get("quantization_config") is not None:
        raise Error(
            "the checkpoint's own quantization config is used; for a dense one, pass quantize="
        )
    rank, ranks = join_ranks(keywords)
    rounding = None if quantize is None else Rounding.parse(quantize)
    request = Request(Options(activations, batch_invariant), fuse, rounding, rank, ranks)
    name = os.fspath(name_or_path)
    directory = Path(name, keywords.get("subfolder", ""))
    _json_files.check_index(directory)
    weights_file = _unusual_weights_file(directory)
    keywords["quantization_config"] = RequestConfig(request, weights_file)
    hub = {key: keywords[key] for key in _HUB_KEYWORDS if key in keywords}
    try:
        config = keywords.get("config")
        if not isinstance(config, transformers.PreTrainedConfig):
            config = read_config(config or name, keywords.get("trust_remote_code"), **hub)
        for file in CONFIG_FILES:
            cached_file(name, file, _raise_exceptions_for_missing_entries=False, **hub)
        if _needs_narrower_dtype(config, keywords):
            keywords["dtype"] = torch.bfloat16
        return model_class(config).from_pretrained(name, **keywords)
    except safetensors.SafetensorError as error:
        raise FormatError(f"{name}: {error}") from error
    except OSError as error:
        raise Error(f"{name}: {error}") from error


def read_config(name: str, trust_remote_code: bool | None = None, **hub: Any) -> Any:
    if name.startswith((".", "/", "~")) and not os.path.exists(name):
        raise Error(f"{name}: no such directory")
    _json_files.check_configs(Path(name, hub.get("subfolder", "")))
    try:
        return transformers.AutoConfig.from_pretrained(
            name, trust_remote_code=trust_remote_code, **hub
        )
    except ValueError as error:
        raise FormatError(f"{name}: {error}") from error


def is_dense(name: str, config: Any) -> bool:
    """Whether the model has no quantized module. For one on the hub, its configs must tell."""
    if os.path.isdir(name):
        return not Checkpoint(name).modules
    files = (
        cached_file(name, f, _raise_exceptions_for_missing_entries=False) for f in CONFIG_FILES
    )
    return _stored_config(config) is None and not any(files)


def _stored_config(config: Any) -> Any:
    holders = (config, config.get_text_config(decoder=True))
    return next(filter(None, (getattr(h, "quantization_config", None) for h in holders)), None)


def model_class(config: Any) -> Any:
    """The class that saved the model, if Transformers has it; else that of a language model."""
    for architecture in config.architectures or ():
        if not getattr(config, "auto_map", None) and hasattr(transformers, architecture):
            return getattr(transformers, architecture)
    return transformers.AutoModelForCausalLM


def _unusual_weights_file(directory: Path) -> str | None:
    """Older quantizers name their one file after its settings."""
    names = [path.name for path in directory.glob("*.safetensors")]
    return names[0] if len(names) == 1 and not names[0].startswith(("model", "adapter")) else None


def _needs_narrower_dtype(config: Any, keywords: Mapping[str, Any]) -> bool:
    """Whether the model would default to float32 on a GPU, where layers take 16 bits."""
    asked = keywords.get("dtype") or keywords.get("torch_dtype") or "auto"
    is_wide = config.dtype in (None, torch.float32)
    return asked == "auto" and is_wide and uses_gpu(keywords.get("device_map"))


def _is_ours(config: Any, given: Any) -> bool:
    """Whether enable() covers this call of Transformers' own from_pretrained."""
    stored = _stored_config(config)
    if stored is None or getattr(given, "dequantize", False):
        return False
    settings = stored if isinstance(stored, Mapping) else stored.to_dict()
    method = settings.get("quant_method") or settings.get("method") or ""
    return str(getattr(method, "value", method)).lower() in _METHODS


def _choose_quantizer(config: Any, given: Any, *rest: Any, **keywords: Any) -> Any:
    """Hides the checkpoint's config from Transformers, whose own classes for it would ask for other
    packages, and refuse much that bitkiln reads. The library reads the files itself."""
    if _is_enabled and not isinstance(given, RequestConfig) and _is_ours(config, given):
        given = RequestConfig(Request())
    if isinstance(given, RequestConfig):
        for holder in (config, config.get_text_config(decoder=True)):
            vars(holder).pop("quantization_config", None)
        if given.weights_file is not None:
            config.transformers_weights = given.weights_file
    return get_hf_quantizer(config, given, *rest, **keywords)


modeling_utils.get_hf_quantizer = _choose_quantizer
_json_files.accept_byte_order_marks()
