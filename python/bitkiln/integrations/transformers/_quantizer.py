"""Transformers builds the model and loads its dense weights; this loads the rest."""

from __future__ import annotations

import dataclasses
import functools
import os
import re
import warnings
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from torch import nn
from transformers.integrations.accelerate import get_device
from transformers.pytorch_utils import Conv1D
from transformers.quantizers import HfQuantizer, register_quantizer
from transformers.utils import logging
from transformers.utils.quantization_config import QuantizationConfigMixin

from bitkiln._binding import machine
from bitkiln._binding.layer_type import LayerType
from bitkiln._binding.views import usable_device
from bitkiln._checkpoint import Checkpoint
from bitkiln._errors import Error
from bitkiln._nn.embedding import Embedding
from bitkiln._nn.linear import Linear
from bitkiln.integrations.transformers import _accounting, _model_files, _model_methods, _parallel
from bitkiln.integrations.transformers._modules import PackedExperts, Pending
from bitkiln.integrations.transformers._plan import Plan, make_plan
from bitkiln.integrations.transformers._request import Request
from bitkiln.integrations.transformers._saving import (
    Recorder,
    attach,
    detach_from_files,
    forget_quantization,
)
from bitkiln.integrations.transformers._sources import Source
from bitkiln.integrations.transformers._ties import untie
from bitkiln.integrations.transformers._units import (
    ExpertsUnit,
    Placement,
    Unit,
    make_units,
    unfuse_hooked,
)
from bitkiln.integrations.transformers.generation import install, uninstall
from bitkiln.integrations.transformers.rounding._loading import calibrate_pending

_METHOD = "bitkiln"
# Parts of reading and packing a layer use one thread, so several layers are in flight at once.
_MAX_UNITS_IN_FLIGHT = 8
_VOCABULARY_ROWS = 30_000


class RequestConfig(QuantizationConfigMixin):  # type: ignore[misc]
    """Carries a Request through Transformers, and selects the quantizer below."""

    def __init__(
        self,
        request: Request,
        is_by_enable: bool = False,
        directory: Path | None = None,
        checkpoint: Checkpoint | None = None,
    ) -> None:
        """`directory` is the model's own, if Transformers is given a stand-in. `checkpoint` is for
        a model of which it is given no file."""
        self.quant_method = _METHOD
        self.request, self.is_by_enable = request, is_by_enable
        self.directory, self.checkpoint = directory, checkpoint

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": _METHOD}


def uses_gpu(device_map: Any) -> bool:
    devices = device_map.values() if isinstance(device_map, Mapping) else [device_map]
    wanted = any(str(device) not in ("cpu", "disk", "None") for device in devices)
    return wanted and torch.cuda.is_available()


def plan_units(model: Any, plan: Plan, request: Request) -> list[Unit]:
    sources = plan.sources
    if request.ranks > 1:
        sources = _parallel.cut_sources(model, sources, request.rank, request.ranks)
    return list(make_units(model, sources, request.fuse))


@register_quantizer(_METHOD)
class Quantizer(HfQuantizer):  # type: ignore[misc]
    checkpoint: Checkpoint  # only while the model loads
    sources: dict[str, list[Source]]  # by the module that they make
    made_dense: list[str]  # parameters that were quantized
    odd_sized: list[str]  # layers that were not rounded, as their sizes fill no whole words
    request: Request
    _conv1d: frozenset[str] = frozenset()  # the packed layers that replaced one

    @property
    def is_compileable(self) -> bool:
        # Transformers would capture a CUDA graph, and the host routes tokens to experts.
        return all(sources[0].name == name for name, sources in self.sources.items())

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
        ours = self.quantization_config
        self.request = ours.request
        if ours.checkpoint is None:
            self.checkpoint = _model_files.open_weights(checkpoint_files or [], ours.directory)
        else:
            self.checkpoint, ours.checkpoint = ours.checkpoint, None
            model.name_or_path = model.config.name_or_path = self.checkpoint._gguf_file
        self._model, self._dtype = model, torch.get_default_dtype()
        self._uses_gpu = uses_gpu(device_map)

    def update_weight_conversions(self, conversions: list[Any], *_others: Any) -> list[Any]:
        """Transformers calls this next, and only here shows how it will rename the tensors."""
        if hasattr(self, "_model") and not hasattr(self, "_plan"):
            self._prepare(self._model, conversions)
        return conversions

    def _prepare(self, model: Any, conversions: list[Any]) -> None:
        rounding = self.request.rounding
        plan = self._plan = make_plan(model, conversions, self.checkpoint, rounding, self._dtype)
        self._units = plan_units(model, plan, self.request)
        if self._units:
            self._check_can_run()
        self.sources = {n: s for unit in self._units for n, s in unit.sources_by_module().items()}
        self.made_dense = [key for route in plan.dense for key in route.shapes]
        self.odd_sized = plan.choice.odd_sized
        self._conv1d = frozenset(source.name for source in plan.sources if source.is_transposed)
        self._recorder = Recorder(model, self.checkpoint, plan, self.request)
        for name, sources in self.sources.items():
            size = sum(source.estimated_bytes(self.checkpoint) for source in sources)
            model.set_submodule(name, Pending(model.get_submodule(name), size))
        untie(model, self.sources)
        self._hiding = model._register_state_dict_hook(functools.partial(self._hide_dense))
        # Transformers has no hooks for these two steps, so this one model gets its own, once.
        move = model._move_missing_keys_from_meta_to_device
        model._move_missing_keys_from_meta_to_device = functools.partial(self._fill_dense, move)
        adjust = model._adjust_missing_and_unexpected_keys
        model._adjust_missing_and_unexpected_keys = functools.partial(self._review_keys, adjust)

    def _check_can_run(self) -> None:
        usable = (torch.float16, torch.bfloat16, *([] if self._uses_gpu else [torch.float32]))
        if self.quantization_config.is_by_enable and self._dtype not in usable:
            raise Error(f"bitkiln's layers do not compute in {self._dtype} on this device")
        if self._uses_gpu:
            self._check_for_kernels()

    def _check_for_kernels(self) -> None:
        """Fails before any weight is read, if neither NVRTC nor the cache can serve this driver."""
        machine.offer_nvrtc_of_wheels()
        try:
            machine.nvrtc_version(machine.driver_version())
        except Error:
            unit = self._units[0]
            for weight, options in unit.outlines(self.checkpoint, self.request.options)[:1]:
                layer_type = LayerType.of(weight, "cuda", options)
                layer_type.prepare(
                    self._dtype, usable_device("cuda"), isinstance(unit, ExpertsUnit)
                )

    def _hide_dense(self, _model: Any, state: dict[str, Any], *_others: Any) -> None:
        """Keeps Transformers from loading codes into the parameters that _fill_dense() makes."""
        for key in self.made_dense:
            state.pop(key, None)

    def _fill_dense(self, move: Any, missing: Any, device_map: Any, *others: Any) -> None:
        model = self._model
        del model._move_missing_keys_from_meta_to_device
        self._hiding.remove()
        move(missing, device_map, *others)
        wide = "|".join(model._get_dtype_plan(self._dtype))
        for route in self._plan.dense:
            dtype = model.get_parameter_or_buffer(route.key).dtype
            for key, value in route.values(
                torch.float32 if wide and re.search(wide, route.key) else dtype
            ).items():
                device = get_device(device_map, key)
                if device == "disk":
                    raise Error(
                        f"{key}: a quantized weight can be offloaded to 'cpu', but not to 'disk'"
                    )
                _set_tensor(model, key, value.to(device).contiguous())

    def _review_keys(self, adjust: Any, report: Any) -> None:
        model = self._model
        del model._adjust_missing_and_unexpected_keys
        adjust(report)
        report.unexpected_keys = set()  # the plan has accounted for every tensor
        _accounting.check_missing(model, self.checkpoint, report.missing_keys)
        if self._units or self.made_dense:
            detach_from_files(model)

    def _process_model_after_weight_loading(self, model: Any, **_keywords: Any) -> Any:
        units, solved = self._units, self._plan.choice.solved
        _warn_of_dense(model, [*self.made_dense, *self._plan.left_dense])
        del self._units, self._model, self._plan, self._hiding
        if not units and not self.made_dense:
            if self.request.rounding is not None:
                odd = self.odd_sized
                why = f": the sizes of {odd[0]} fill no whole words of codes" if odd else ""
                raise Error(f"{model.name_or_path} has no linear layer that can be rounded{why}")
            warnings.warn(
                f"{model.name_or_path} is not quantized, so bitkiln runs none of it. "
                "Pass quantize=dict(bits=4, group_size=128) to round its weights as they load.",
                stacklevel=2,
            )
            self.remove_quantization_config(model)
        else:
            self._calibrate(model)
            self._load(model, list(unfuse_hooked(model, units)))
            solved.clear()
            install(model)
            _model_methods.install(model)
            model.config.quantization_config = self._recorder.quantization_config()
            attach(model, self._recorder.finish(model))
        del self.checkpoint, self._recorder
        if self.request.ranks > 1:
            _parallel.share_model(model, self.request.rank, self.request.ranks)
        return model

    def _calibrate(self, model: Any) -> None:
        rounding = self.request.rounding
        if rounding is not None and rounding.calibration is not None:
            calibrate_pending(model, self.sources, self.checkpoint, rounding, self._dtype)
            self.request = dataclasses.replace(self.request, rounding=rounding.without_samples())
            self.quantization_config.request = self.request

    def _load(self, model: Any, units: list[Unit]) -> None:
        # An embedding or a head takes many times as long as any other layer, so it starts first.
        units = sorted(units, key=lambda unit: unit.sources[0].shape[0] < _VOCABULARY_ROWS)
        placements = [self._placement(model, next(iter(u.sources_by_module()))) for u in units]
        pool = ThreadPoolExecutor(min(_MAX_UNITS_IN_FLIGHT, len(os.sched_getaffinity(0))))
        try:
            checkpoint, note = self.checkpoint, self._recorder.note
            built = pool.map(lambda u, where: u.build(checkpoint, where, note), units, placements)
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
        raise Error("call the model's own save_pretrained, not that of its class")

    def _dequantize(self, model: Any, dtype: Any) -> Any:
        dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype  # as after saving
        dense: dict[str, nn.Module] = {}
        for name, module in model.named_modules():
            if isinstance(module, (PackedExperts, Embedding)):
                dense[name] = module.dense(dtype)
            elif isinstance(module, Linear) and name in self._conv1d:
                dense[name] = _dense_conv1d(module, dtype)
            elif isinstance(module, Linear):
                dense[name] = _dense_linear(module, dtype)
        for name, module in dense.items():
            model.set_submodule(name, module)
        forget_quantization(model)
        uninstall(model)
        return model


def _set_tensor(model: Any, key: str, value: torch.Tensor) -> None:
    old = model.get_parameter_or_buffer(key)
    new: Any = nn.Parameter(value, old.requires_grad) if isinstance(old, nn.Parameter) else value
    new._is_hf_initialized = True
    holder, _, leaf = key.rpartition(".")
    setattr(model.get_submodule(holder), leaf, new)


def _warn_of_dense(model: Any, keys: list[str]) -> None:
    if not keys:
        return
    kinds = dict.fromkeys(re.sub(r"\.\d+(?=\.)", ".*", key).removesuffix(".weight") for key in keys)
    size = sum(model.get_parameter_or_buffer(key).nbytes for key in keys)
    warnings.warn(
        f"{model.name_or_path}: no packed layer can stand for {', '.join(kinds)}, which keep their "
        f"own code and get their exact dense weights: {size:,} bytes in all",
        stacklevel=2,
    )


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


def _dense_conv1d(layer: Linear, dtype: torch.dtype) -> nn.Module:
    linear = _dense_linear(layer, dtype)
    with torch.device("meta"):
        dense: nn.Module = Conv1D(layer.out_features, layer.in_features)
    dense.weight, dense.bias = nn.Parameter(linear.weight.detach().T.contiguous()), linear.bias
    return dense.train(layer.training)
