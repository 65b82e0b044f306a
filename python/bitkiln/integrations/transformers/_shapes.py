"""The shapes that a model's config gives its layers, under the names that checkpoints use."""

from collections.abc import Iterable
from pathlib import Path

import torch
from transformers.core_model_loading import revert_weight_conversion
from transformers.pytorch_utils import Conv1D

from bitkiln._errors import Error
from bitkiln.integrations.transformers._classes import model_class
from bitkiln.integrations.transformers._entry import read_config


def layer_shapes(directory: Path, modules: Iterable[str]) -> dict[str, tuple[int, int]]:
    """[N, K] of those stored modules that Transformers' own class for the model has a place for."""
    try:
        config = read_config(str(directory.absolute()), trust_remote_code=False)
        chosen = model_class(config)
        with torch.device("meta"):
            model = chosen.from_config(config) if hasattr(chosen, "from_config") else chosen(config)
    except (Error, OSError, ValueError):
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
