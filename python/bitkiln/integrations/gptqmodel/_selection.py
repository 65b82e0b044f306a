"""Makes GPTQModel's automatic choice of a QuantLinear class fall on bitkiln's."""

import functools
import inspect
import sys
from collections import OrderedDict
from typing import Any

from gptqmodel.nn_modules.qlinear import BaseQuantLinear
from gptqmodel.utils import importer
from gptqmodel.utils.backend import BACKEND, normalize_backend

from bitkiln.integrations.gptqmodel._layers import LAYERS

_AUTOMATIC = (None, BACKEND.AUTO, BACKEND.AUTO_TRAINABLE)


@functools.cache
def choose_our_layers_first() -> None:
    # BACKEND is a closed enum, so our classes skip discovery and go straight into its result.
    for layer in LAYERS:
        for method in layer.SUPPORTS_METHODS:
            orders = importer.AUTO_BACKEND_KERNEL_MAPPING[method]
            for format_ in layer.SUPPORTS_FORMATS:
                orders[format_] = OrderedDict({"bitkiln": layer, **orders.get(format_, {})})

    theirs = importer.select_quant_linear
    ours = _without_probing(theirs)
    for name, module in list(sys.modules.items()):
        if name.startswith("gptqmodel.") and vars(module).get("select_quant_linear") is theirs:
            vars(module)["select_quant_linear"] = ours

    # A class may have found its operators missing before bitkiln defined them.
    BaseQuantLinear.cached_validate_once.cache_clear()
    if hasattr(importer, "clear_validation_cache"):  # 7.3.4 has none
        importer.clear_validation_cache()


def _without_probing(select: Any) -> Any:
    """To list the candidates, or find one that packs, GPTQModel builds the extension of each."""
    signature = inspect.signature(select)

    @functools.wraps(select)
    def select_quant_linear(*arguments: Any, **keywords: Any) -> Any:
        request = signature.bind(*arguments, **keywords).arguments
        packs, several = request.get("pack"), request.get("multi_select")
        automatic = normalize_backend(request.get("backend")) in _AUTOMATIC
        if not automatic or not (packs or several):
            return select(**request)
        if first := _first_choice(select, request):
            candidates = [first, first.portable]
        else:
            candidates = select(**request) if several else [select(**request)]
        if packs:  # a layer that is being written must keep the tensors that ours lets go
            portable = (layer.portable if layer in LAYERS else layer for layer in candidates)
            candidates = list(dict.fromkeys(portable))
        return candidates if several else candidates[0]

    return select_quant_linear


def _first_choice(select: Any, request: dict[str, Any]) -> Any:
    """Our class, if one serves the whole model."""
    try:
        first = select(**{**request, "pack": False, "multi_select": False})
    except (NotImplementedError, ValueError):  # with `dynamic`, several classes may share the model
        return None
    return first if first in LAYERS else None
