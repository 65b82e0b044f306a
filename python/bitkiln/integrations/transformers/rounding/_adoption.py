"""Makes a model of Transformers that is rounded in memory like one that from_pretrained gave."""

from __future__ import annotations

import contextlib
import dataclasses
import re
from collections.abc import Iterator
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from bitkiln.integrations.transformers import _model_methods
from bitkiln.integrations.transformers._quantizer import Quantizer, RequestConfig
from bitkiln.integrations.transformers._request import Request, Rounding
from bitkiln.integrations.transformers._saving import attach
from bitkiln.integrations.transformers._saving._origin import Origin
from bitkiln.integrations.transformers._saving._structure import shapes_of
from bitkiln.integrations.transformers._sources import Source
from bitkiln.integrations.transformers._ties import untie
from bitkiln.integrations.transformers.generation import install
from bitkiln.integrations.transformers.rounding._choice import Choice


@contextlib.contextmanager
def adopt(
    root: nn.Module, sources: dict[str, list[Source]], choice: Choice, rounding: Rounding
) -> Iterator[None]:
    """Surrounds the replacement of the modules that `sources` has, and serves each model inside."""
    conv1d = {name for name, module in root.named_modules() if isinstance(module, Conv1D)}
    yield
    for prefix, model in _outermost_models(root, ""):
        own = {
            name.removeprefix(prefix): [_within(prefix, source) for source in each]
            for name, each in sources.items()
            if name.startswith(prefix)
        }
        if own:
            transposed = {name.removeprefix(prefix) for name in conv1d if name.startswith(prefix)}
            request = Request(rounding=rounding.without_samples())
            _equip(model, own, transposed, _config_within(prefix, choice.config), request)


def _outermost_models(module: nn.Module, prefix: str) -> Iterator[tuple[str, Any]]:
    if isinstance(module, PreTrainedModel):
        yield prefix, module
        return
    for name, child in module.named_children():
        yield from _outermost_models(child, f"{prefix}{name}.")


def _within(prefix: str, source: Source) -> Source:
    name = source.name.removeprefix(prefix)
    return dataclasses.replace(source, name=name, stored=name)


def _config_within(prefix: str, config: dict[str, Any]) -> dict[str, Any]:
    """A rule's key is "+:" or "-:", and then a layer's name as a pattern."""
    start = re.escape(prefix)
    rules = {
        key.replace(start, "", 1): rule
        for key, rule in config.get("dynamic", {}).items()
        if key[2:].startswith(start)
    }
    return config | ({"dynamic": rules} if "dynamic" in config else {})


def _equip(
    model: Any,
    sources: dict[str, list[Source]],
    conv1d: set[str],
    config: dict[str, Any],
    request: Request,
) -> None:
    untie(model, sources)
    quantizer = model.hf_quantizer = Quantizer(RequestConfig(request), pre_quantized=False)
    quantizer.request, quantizer.sources, quantizer.made_dense = request, sources, []
    quantizer._conv1d = frozenset(conv1d & sources.keys())
    model.is_quantized = True
    model.quantization_method = quantizer.quantization_config.quant_method
    model.config.quantization_config = dict(config)
    install(model)
    _model_methods.install(model)
    keys = [f"{source.name}.weight" for each in sources.values() for source in each]
    origin = Origin(
        config,
        names=dict(zip(keys, keys, strict=True)),
        rounded=frozenset(keys),
        transposed=frozenset(f"{name}.weight" for name in conv1d),
        shapes=shapes_of(model),
        dtype=model.dtype,
    )
    attach(model, origin)
