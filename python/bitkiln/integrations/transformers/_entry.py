from __future__ import annotations

import copy
import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import torch
import transformers
from huggingface_hub.errors import StrictDataclassError

from bitkiln._binding.format_names import config_files
from bitkiln._checkpoint import Checkpoint
from bitkiln._errors import Error, FormatError
from bitkiln._gguf import open_gguf
from bitkiln._layout import Options
from bitkiln.integrations.transformers import _adapter_files, _model_files
from bitkiln.integrations.transformers._classes import model_class, without_absent_head
from bitkiln.integrations.transformers._parallel import join_ranks
from bitkiln.integrations.transformers._quantizer import RequestConfig, uses_gpu
from bitkiln.integrations.transformers._request import Request, Rounding


def from_pretrained(
    name_or_path: str | os.PathLike[str],
    *,
    activations: str = "exact",
    batch_invariant: bool = False,
    fuse: bool = True,
    quantize: Mapping[str, Any] | None = None,
    **keywords: Any,
) -> Any:
    """Loads a model of Transformers, from the hub, a directory or a GGUF file, with packed layers.

    `quantize` rounds a dense model's weights as they load: dict(bits=4, group_size=128,
    symmetric=True, lm_head=False, skip=[], overrides={}, calibration=None). `fuse` runs q, k and v,
    and gate and up, as one layer each. Other keywords are Transformers' own.
    """
    if keywords.get("quantization_config") is not None:
        raise Error(
            "the checkpoint's own quantization config is used; for a dense one, pass quantize="
        )
    rank, ranks = join_ranks(keywords)
    rounding = None if quantize is None else Rounding.parse(quantize)
    request = Request(Options(activations, batch_invariant), fuse, rounding, rank, ranks)
    if ranks > 1 and rounding is not None and rounding.calibration is not None:
        raise Error("calibration needs whole layers: run `bitkiln quantize`, and load its result")
    return _load_named(os.fspath(name_or_path), request, keywords, may_be_adapter=True)


def _load_named(name: str, request: Request, keywords: dict[str, Any], may_be_adapter: bool) -> Any:
    hub = _model_files.hub_keywords(keywords)
    try:
        if (gguf := open_gguf(name, keywords.pop("gguf_file", None), **hub)) is not None:
            return _load_gguf(gguf, request, keywords)
        _model_files.check_files(name, keywords)
        if may_be_adapter and (base := _adapter_files.base_of(name, hub)) is not None:
            return _load_adapted(name, base, request, keywords)
        _model_files.check_index(Path(name, hub.get("subfolder", "")), keywords.get("variant"))
        if (rounding := request.rounding) is not None:
            request = dataclasses.replace(request, rounding=rounding.with_tokenizer(name, **hub))
        with _model_files.readable(name, hub) as stand_in:
            if stand_in is None:
                return _load(name, RequestConfig(request), keywords)
            directory, clean = stand_in
            keywords["subfolder"] = ""
            loaded = _load(str(clean), RequestConfig(request, directory=directory), keywords)
    except safetensors.SafetensorError as error:
        raise FormatError(f"{name}: {error}") from error
    except OSError as error:
        raise Error(f"{name}: {error}") from error
    model = loaded[0] if isinstance(loaded, tuple) else loaded
    model.name_or_path = model.config.name_or_path = name
    return loaded


def _load_adapted(name: str, base: str, request: Request, keywords: dict[str, Any]) -> Any:
    if request.ranks > 1 or keywords.get("output_loading_info"):
        raise Error(f"{name} is an adapter, which takes neither tp_plan nor output_loading_info")
    others = {key: value for key, value in keywords.items() if key not in ("revision", "subfolder")}
    hub = _model_files.hub_keywords(keywords)
    request = dataclasses.replace(request, task=_adapter_files.task_of(name, hub))
    model = _load_named(base, request, others, may_be_adapter=False)
    return _adapter_files.with_adapter(model, name, hub)


def _load(name: str, ours: RequestConfig, keywords: dict[str, Any]) -> Any:
    hub = _model_files.hub_keywords(keywords)
    trusts_code = keywords.get("trust_remote_code")
    given = keywords.pop("config", None)
    if isinstance(given, transformers.PreTrainedConfig):
        config = copy.deepcopy(given)
        chosen = model_class(config, trusts_code, ours.request.task)
    else:
        config = read_config(os.fspath(given or name), trusts_code, **hub)
        chosen = model_class(config, trusts_code, ours.request.task)
        config = _config_for(chosen, config, given or name, keywords)
    for file in config_files():  # Transformers does not download these
        _model_files.find_file(name, file, hub)
    hide_stored_config(config)
    chosen = without_absent_head(
        chosen, config, lambda: _model_files.names_in_single_file(name, keywords)
    )
    if keywords.get("variant") is None:
        unusual = _model_files.unusual_weights_file(Path(name, hub.get("subfolder", "")))
        if unusual is not None:
            config.transformers_weights = unusual
    if _needs_narrower_dtype(config, keywords):
        keywords["dtype"] = torch.bfloat16
    return chosen.from_pretrained(
        name, **keywords | {"config": config, "quantization_config": ours}
    )


def _load_gguf(checkpoint: Checkpoint, request: Request, keywords: dict[str, Any]) -> Any:
    """Transformers is given no file, but the config and the dense tensors."""
    for key in _model_files.hub_keywords(keywords):
        del keywords[key]
    given = keywords.pop("config", None)
    if isinstance(given, transformers.PreTrainedConfig):
        config = copy.deepcopy(given)
    else:
        config = read_config(os.fspath(given)) if given else gguf_config(checkpoint)
        for key in (keywords.keys() & vars(config).keys()) - {"dtype", "quantization_config"}:
            setattr(config, key, keywords.pop(key))
    hide_stored_config(config)
    if _needs_narrower_dtype(config, keywords):
        keywords["dtype"] = torch.bfloat16
    keywords.setdefault(
        "generation_config", transformers.GenerationConfig.from_model_config(config)
    )
    of_layers = {
        name
        for module in checkpoint.modules
        for name in checkpoint._tensor_names(module)
        if not name.endswith(".bias")
    }
    dense = {n: checkpoint._tensor(n) for n in checkpoint._tensor_names() if n not in of_layers}
    if config.model_type == "gpt_oss" and any(n.endswith("down_proj.weight") for n in dense):
        raise FormatError(
            f"{checkpoint._gguf_file}: gpt-oss's experts are dense, and are supported only if they "
            "are quantized, as in its MXFP4 files"
        )
    ours = RequestConfig(request, checkpoint=checkpoint)
    return model_class(config, task=request.task).from_pretrained(
        None, **keywords | {"config": config, "state_dict": dense, "quantization_config": ours}
    )


def gguf_config(checkpoint: Checkpoint) -> Any:
    """The file does not say which type its model had. Nearly all have bfloat16."""
    try:
        return transformers.AutoConfig.for_model(
            **checkpoint._gguf_model_config(), dtype="bfloat16"
        )
    except (ValueError, StrictDataclassError) as error:
        raise FormatError(f"{checkpoint._gguf_file}: {error}") from error


def _config_for(chosen: Any, found: Any, name: Any, keywords: dict[str, Any]) -> Any:
    """The config that the class would read itself. It takes the keywords that set its fields."""
    hub = _model_files.hub_keywords(keywords)
    kept = {*hub, "dtype", "torch_dtype", "quantization_config", "trust_remote_code"}
    offered = {key: value for key, value in keywords.items() if key not in kept}
    kind = getattr(chosen, "config_class", None) or type(found)
    config, others = kind.from_pretrained(name, return_unused_kwargs=True, **hub, **offered)
    for key in offered.keys() - others.keys() - {"proxies"}:
        del keywords[key]
    return config


def read_config(name: str, trust_remote_code: bool | None = None, **hub: Any) -> Any:
    if (gguf := open_gguf(name, **hub)) is not None:
        return gguf_config(gguf)
    _model_files.check_files(name, hub)
    try:
        with _model_files.readable(name, hub) as stand_in:
            place = hub if stand_in is None else {}
            return transformers.AutoConfig.from_pretrained(
                name if stand_in is None else stand_in[1],
                trust_remote_code=trust_remote_code,
                **place,
            )
    except ValueError as error:
        raise FormatError(f"{name}: {error}") from error


def is_dense(name: str, config: Any) -> bool:
    """Whether the model has no quantized module. For one on the hub, its configs must tell."""
    if os.path.exists(name):
        checkpoint = Checkpoint(name)
        if not checkpoint.modules:
            checkpoint._check_nothing_is_left()
        return not checkpoint.modules
    files = (_model_files.find_file(name, file, {}) for file in config_files())
    is_mlx = getattr(config, "quantization", None) is not None
    return stored_config(config) is None and not is_mlx and not any(files)


def stored_config(config: Any) -> Any:
    holders = (config, config.get_text_config(decoder=True))
    return next(filter(None, (getattr(h, "quantization_config", None) for h in holders)), None)


def hide_stored_config(config: Any) -> None:
    """Transformers' own classes for it would ask for other packages, and refuse much that bitkiln
    reads. The library reads the files itself."""
    for holder in (config, config.get_text_config(decoder=True)):
        vars(holder).pop("quantization_config", None)
    if isinstance(getattr(config, "quantization", None), dict) and "bits" in config.quantization:
        del config.quantization  # MLX's name for it


def _needs_narrower_dtype(config: Any, keywords: Mapping[str, Any]) -> bool:
    """Whether the model would default to float32 on a GPU, where layers take 16 bits."""
    asked = keywords.get("dtype") or keywords.get("torch_dtype") or "auto"
    is_wide = config.dtype in (None, torch.float32)
    return asked == "auto" and is_wide and uses_gpu(keywords.get("device_map"))
