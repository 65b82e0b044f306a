"""save_pretrained: the checkpoint's own tensors for the quantized modules, byte for byte."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from bitkiln._errors import Error
from bitkiln._packed import PackedModule
from bitkiln.integrations.transformers._sources import Source

if TYPE_CHECKING:
    from bitkiln.integrations.transformers._quantizer import Quantizer

# Readers prefer this file, in which, unlike config.json, the per-module rules keep their order.
_CONFIG_FILE = "quantize_config.json"


def stored_config(quantizer: Quantizer) -> dict[str, Any]:
    """The quantization config that describes checkpoint_tensors()."""
    rounding = quantizer.request.rounding
    if quantizer.checkpoint.modules or rounding is None:
        return quantizer.checkpoint.config
    return rounding.gptq_config()


def save_pretrained(model: Any, save_directory: Any, *arguments: Any, **keywords: Any) -> None:
    """Takes the place of the model's own method."""
    saves_adapter = getattr(model, "_hf_peft_config_loaded", False)
    if not saves_adapter:
        _check_can_be_saved(model.hf_quantizer, model)  # before any file is written
    config, file = stored_config(model.hf_quantizer), Path(save_directory, _CONFIG_FILE)
    if not saves_adapter and (config.get("dynamic") or file.exists()):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(config, indent=2) + "\n")
    type(model).save_pretrained(model, save_directory, *arguments, **keywords)


def _check_can_be_saved(quantizer: Quantizer, model: Any) -> None:
    if quantizer.request.ranks > 1:
        raise Error("a model loaded with tp_plan holds only a share of each layer; load it whole")
    for name in quantizer.sources:
        module = model.get_submodule(name)
        layers = [layer for layer in module.modules() if isinstance(layer, PackedModule)]
        if hasattr(module, "base_layer"):
            raise Error(f"{name} has an adapter: call save_pretrained on the PeftModel")
        if not layers or not all(layer._is_as_loaded for layer in layers):
            raise Error(
                f"{name} no longer has the checkpoint's weight, so it cannot be saved in the "
                "checkpoint's format; save the model's state_dict() instead"
            )


def checkpoint_tensors(quantizer: Quantizer, model: Any) -> dict[str, torch.Tensor]:
    _check_can_be_saved(quantizer, model)
    modules = {name: model.get_submodule(name) for name in quantizer.sources}
    try:
        for name in modules:  # their state would take long to unpack, and is not wanted
            model.set_submodule(name, nn.Identity())
        tensors: dict[str, torch.Tensor] = model.state_dict()
    finally:
        for name, module in modules.items():
            model.set_submodule(name, module)

    for name, sources in quantizer.sources.items():
        for source in sources:
            _add_tensors(tensors, quantizer, source)
        stored = tensors.get(key := f"{sources[0].target}.bias")
        bias = getattr(modules[name], "bias", None)
        if bias is not None and (stored is None or not torch.equal(stored.to(bias), bias)):
            tensors[key] = bias.detach().clone()  # it has been trained
    return tensors


def _add_tensors(tensors: dict[str, torch.Tensor], quantizer: Quantizer, source: Source) -> None:
    checkpoint = quantizer.checkpoint
    if source.rounding is None:
        for name in checkpoint._tensor_names(source.stored):
            if name not in tensors:  # experts may share one
                tensors[name] = checkpoint._tensor(name)
    elif checkpoint.modules:
        # A head that was rounded on top of another format goes back to how the checkpoint had it.
        for leaf in ("weight", "bias") if source.has_bias else ("weight",):
            tensors[f"{source.target}.{leaf}"] = checkpoint._tensor(f"{source.stored}.{leaf}")
    else:
        weight = source.whole(checkpoint)
        for leaf, tensor in weight.as_gptq(source.rounding.bits, source.rounding.symmetric).items():
            tensors[f"{source.target}.{leaf}"] = tensor
