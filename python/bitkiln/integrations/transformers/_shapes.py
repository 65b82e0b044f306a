"""What the commands ask of a model's class, under the names that checkpoints use."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import revert_weight_conversion
from transformers.pytorch_utils import Conv1D

from bitkiln._checkpoint import Checkpoint
from bitkiln._errors import Error
from bitkiln.integrations.transformers._classes import model_class
from bitkiln.integrations.transformers._entry import read_config
from bitkiln.integrations.transformers._known_modules import experts_kind
from bitkiln.integrations.transformers._routes import Entry, Router
from bitkiln.integrations.transformers.rounding._planning import stacked_experts


def _meta_model(directory: Path) -> Any:
    """None unless Transformers has a class for the model."""
    try:
        config = read_config(str(directory.absolute()), trust_remote_code=False)
        chosen = model_class(config)
        with torch.device("meta"):
            return chosen.from_config(config) if hasattr(chosen, "from_config") else chosen(config)
    except (Error, OSError, ValueError):
        return None


def stores_stacked_experts(directory: Path, checkpoint: Checkpoint) -> bool:
    """Whether this dense checkpoint has stacks of experts that can be rounded."""
    model = _meta_model(directory)
    if model is None:
        return False
    return any(stacked_experts(model, get_model_conversion_mapping(model), checkpoint))


def takes_only_stacked_experts(directory: Path, experts: Iterable[str]) -> bool:
    """Whether Transformers would pass over the dense weights of these stored modules."""
    model = _meta_model(directory)
    if model is None or not any(map(experts_kind, model.modules())):
        return False
    router = Router(model, get_model_conversion_mapping(model))
    return not any(router.route(Entry(f"{name}.weight")).key in router.state for name in experts)


def layer_shapes(directory: Path, modules: Iterable[str]) -> dict[str, tuple[int, int]]:
    """[N, K] of those stored modules that Transformers' own class for the model has a place for."""
    if (model := _meta_model(directory)) is None:
        return {}
    state = model.state_dict()
    for name, module in model.named_modules():
        if isinstance(module, Conv1D):
            state[f"{name}.weight"] = module.weight.t()
    with torch.device("meta"):
        tensors = state | revert_weight_conversion(model, dict(state))
    prefix = f"{model.base_model_prefix}."
    shapes = {
        key.removeprefix(prefix): (tensor.shape[0], tensor.shape[1])
        for key, tensor in tensors.items()
        if tensor.ndim == 2
    }
    keys = {module: f"{module}.weight".removeprefix(prefix) for module in modules}
    return {module: shapes[key] for module, key in keys.items() if key in shapes}
