"""Transformers builds the model and loads its dense weights; this loads the rest."""

from __future__ import annotations

import functools
import os
import warnings
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from torch import nn
from transformers.quantizers import HfQuantizer, register_quantizer
from transformers.utils import logging
from transformers.utils.quantization_config import QuantizationConfigMixin

from bitkiln import _machine
from bitkiln._checkpoint import Checkpoint
from bitkiln._errors import Error, FormatError
from bitkiln._layout import Layout
from bitkiln._linear import Linear
from bitkiln._views import usable_device
from bitkiln.integrations.transformers import _parallel, _saving
from bitkiln.integrations.transformers._modules import PackedExperts, Pending
from bitkiln.integrations.transformers._request import Request
from bitkiln.integrations.transformers._sources import Source, find_sources
from bitkiln.integrations.transformers._units import (
    ExpertsUnit,
    Placement,
    Unit,
    make_units,
    unfuse_hooked,
)
from bitkiln.integrations.transformers.generation import install, uninstall

_METHOD = "bitkiln"
# Parts of reading and packing a layer use one thread, so several layers are in flight at once.
_MAX_UNITS_IN_FLIGHT = 8


class RequestConfig(QuantizationConfigMixin):  # type: ignore[misc]
    """Carries a Request through Transformers, and selects the quantizer below."""

    def __init__(self, request: Request, weights_file: str | None = None) -> None:
        self.quant_method = _METHOD
        self.request, self.weights_file = request, weights_file

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": _METHOD}


def uses_gpu(device_map: Any) -> bool:
    devices = device_map.values() if isinstance(device_map, Mapping) else [device_map]
    wanted = any(str(device) not in ("cpu", "disk", "None") for device in devices)
    return wanted and torch.cuda.is_available()


def plan(model: Any, checkpoint: Checkpoint, request: Request) -> list[Unit]:
    """Reads no weights; `model` may be on the meta device."""
    sources = find_sources(model, checkpoint, request.rounding)
    if request.ranks > 1:
        sources = _parallel.cut_sources(model, sources, request.rank, request.ranks)
    return list(make_units(model, sources, request.fuse))


@register_quantizer(_METHOD)
class Quantizer(HfQuantizer):  # type: ignore[misc]
    checkpoint: Checkpoint
    sources: dict[str, list[Source]]  # by the module that they make
    request: Request

    @property
    def is_compileable(self) -> bool:
        # Transformers would capture a CUDA graph, and the host routes tokens to experts.
        return all(len(sources) == 1 for sources in self.sources.values())

    @property
    def is_trainable(self) -> bool:
        return True

    def is_serializable(self) -> bool:
        return True

    def param_element_size(self, model: Any, param_name: str, param: torch.Tensor) -> float:
        # Asked of a part of the model, this sizes the buffers that offloading cannot move.
        if model is self._model and param_name.endswith(".probe"):
            module = model.get_submodule(param_name.removesuffix(".probe"))
            if isinstance(module, Pending):
                return module.estimated_bytes
        return param.element_size()

    def _process_model_before_weight_loading(
        self,
        model: Any,
        checkpoint_files: list[str] | None = None,
        device_map: Any = None,
        **_keywords: Any,
    ) -> None:
        files = [Path(file) for file in checkpoint_files or ()]
        if not files or files[0].suffix != ".safetensors":
            raise FormatError(f"bitkiln reads safetensors files, not {files[0] if files else None}")
        self.request = self.quantization_config.request
        self.checkpoint = Checkpoint(files[0] if len(files) == 1 else files[0].parent)
        self._model, self._dtype = model, torch.get_default_dtype()
        self._units = plan(model, self.checkpoint, self.request)
        if self._units and uses_gpu(device_map):
            self._check_for_kernels()
        self.sources = {n: s for unit in self._units for n, s in unit.sources_by_module().items()}
        for name, sources in self.sources.items():
            size = sum(source.estimated_bytes(self.checkpoint) for source in sources)
            model.set_submodule(name, Pending(model.get_submodule(name), size))
            if model.all_tied_weights_keys.pop(f"{name}.weight", None):
                for config in (model.config, model.config.get_text_config(decoder=True)):
                    config.tie_word_embeddings = False
        # Only here does Transformers show which weights it did not find.
        adjust = model._adjust_missing_and_unexpected_keys
        model._adjust_missing_and_unexpected_keys = functools.partial(self._review_keys, adjust)

    def _check_for_kernels(self) -> None:
        """Fails before any weight is read, if neither NVRTC nor the cache can serve this driver."""
        _machine.offer_nvrtc_of_wheels()
        try:
            _machine.nvrtc_version(_machine.driver_version())
        except Error:
            weight = self._units[0].outlines(self.checkpoint)[0]
            layout = Layout.of(weight, "cuda", self.request.options)
            routed = isinstance(self._units[0], ExpertsUnit)
            layout.prepare(self._dtype, usable_device("cuda"), routed)

    def _review_keys(self, adjust: Any, report: Any) -> None:
        model = self._model
        del model._adjust_missing_and_unexpected_keys
        adjust(report)
        taken = {*self.sources, *(s.stored for sources in self.sources.values() for s in sources)}

        def is_taken(key: str) -> bool:
            return any(key[:end] in taken for end, letter in enumerate(key) if letter == ".")

        report.unexpected_keys = {key for key in report.unexpected_keys if not is_taken(key)}
        # A new head for another task is Transformers' to initialise, and to report.
        essential = {id(parameter) for parameter in model.base_model.parameters()}
        if (head := model.get_output_embeddings()) is not None:
            essential.update(id(parameter) for parameter in head.parameters())
        parameters = dict(model.named_parameters(remove_duplicate=False))
        missing = sorted(key for key in report.missing_keys if id(parameters.get(key)) in essential)
        if missing:
            raise FormatError(
                f"{self.checkpoint._path} has no weight, dense or in a format that bitkiln reads, "
                f"for {missing[0]}" + (f" and {len(missing) - 1} more" if missing[1:] else "")
            )

    def _process_model_after_weight_loading(self, model: Any, **_keywords: Any) -> Any:
        units = self._units
        del self._units, self._model
        if not units:
            warnings.warn(
                f"{model.name_or_path} is not quantized, so bitkiln runs none of it. "
                "Pass quantize=dict(bits=4, group_size=128) to round its weights as they load.",
                stacklevel=2,
            )
            self.remove_quantization_config(model)
        else:
            self._load(model, list(unfuse_hooked(model, units)))
            install(model)
            model.config.quantization_config = _saving.stored_config(self)
            model.save_pretrained = functools.partial(_saving.save_pretrained, model)
        if self.request.ranks > 1:
            _parallel.share_model(model, self.request.rank, self.request.ranks)
        return model

    def _load(self, model: Any, units: list[Unit]) -> None:
        placements = [self._placement(model, next(iter(u.sources_by_module()))) for u in units]
        pool = ThreadPoolExecutor(min(_MAX_UNITS_IN_FLIGHT, len(os.sched_getaffinity(0))))
        try:
            built = pool.map(lambda u, where: u.build(self.checkpoint, where), units, placements)
            progress = logging.tqdm(built, total=len(units), desc="Packing layers")
            for modules, unit, placement in zip(progress, units, placements, strict=True):
                for name, module in zip(unit.sources_by_module(), modules, strict=True):
                    if hasattr(model.get_submodule(name), "_hf_hook"):
                        _bring_inputs_to(module, placement.device)
                    model.set_submodule(name, module.eval())
        finally:
            pool.shutdown(cancel_futures=True)

    def _placement(self, model: Any, name: str) -> Placement:
        device = usable_device(model.get_submodule(name).probe.device)
        mapping = getattr(model, "hf_device_map", {})
        holders = [key for key in mapping if f"{name}.".startswith(f"{key}." if key else "")]
        home = str(mapping[max(holders, key=len)]) if holders else str(device)
        if home == "disk":
            raise Error(f"{name}: a quantized layer can be offloaded to 'cpu', but not to 'disk'")
        offload = home == "cpu" and device.type == "cuda"
        return Placement(device, self.request.options, self._dtype, offload)

    def get_state_dict_and_metadata(self, model: Any) -> tuple[Any, dict[str, str]]:
        if getattr(model, "_hf_peft_config_loaded", False):
            return None, {}  # only the adapter is saved
        return _saving.checkpoint_tensors(self, model), {}

    def _dequantize(self, model: Any, dtype: Any) -> Any:
        dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype  # as after saving
        dense: dict[str, nn.Module] = {}
        for name, module in model.named_modules():
            if isinstance(module, PackedExperts):
                dense[name] = module.dense(dtype)
            elif isinstance(module, Linear):
                dense[name] = _dense_linear(module, dtype)
        for name, module in dense.items():
            model.set_submodule(name, module)
        vars(model).pop("save_pretrained", None)
        uninstall(model)
        return model


def _bring_inputs_to(module: nn.Module, device: torch.device) -> None:
    hook = AlignDevicesHook()
    add_hook_to_module(module, hook)
    hook.execution_device = device  # only now, or the hook would move the packed tensor too


def _dense_linear(layer: Linear, dtype: torch.dtype) -> nn.Linear:
    dense = nn.Linear(layer.in_features, layer.out_features, bias=False, device="meta")
    dense.weight = nn.Parameter(layer.dequantize(dtype))
    if layer.bias is not None:
        dense.bias = nn.Parameter(layer.bias.detach().to(dtype, copy=True))
    return dense.train(layer.training)
