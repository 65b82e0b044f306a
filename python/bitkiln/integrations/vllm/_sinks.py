"""Empty parameters that take the quantized tensors from vLLM's weight loaders.

Layers read their shards from the checkpoint themselves, since no format is cut by slicing its
tensors. That is right only if vLLM's model means a layer to get those tensors as they are, and some
models reorder them on the way. So each is compared with the file at a few places.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from bitkiln._checkpoint import Checkpoint
from bitkiln._errors import Error
from bitkiln._views import bytes_of, stored_tensor

# vLLM finds the device of a quantized layer by a tensor of this name.
PROBE = "qweight"

# Steps of the golden ratio meet no period of a tensor's layout.
_PLACES = torch.arange(1, 17, dtype=torch.float64, device="cpu").mul(0.6180339887).frac()


def leaves_of(checkpoint: Checkpoint, modules: Iterable[str]) -> set[str]:
    """The names that the modules' tensors have within them."""
    return {name.rpartition(".")[2] for one in modules for name in checkpoint._tensor_names(one)}


def add_sinks(layer: nn.Module, names: Iterable[str], loader: Callable[..., Any]) -> None:
    for name in {*names, PROBE}:
        sink = nn.Parameter(torch.empty(0, dtype=torch.int32), requires_grad=False)
        # Models reorder only the tensors of parameters that have an output_dim.
        vars(sink).update(sink_name=name, weight_loader=loader, output_dim=0)
        layer.register_parameter(name, sink)


def remove_sinks(layer: nn.Module) -> torch.device:
    """Returns the layer's device."""
    for name, parameter in list(layer.named_parameters(recurse=False)):
        if hasattr(parameter, "sink_name") and name != PROBE:
            delattr(layer, name)
    return layer.get_parameter(PROBE).device


def is_stored_as(given: torch.Tensor, checkpoint: Checkpoint, name: str) -> bool:
    view = stored_tensor(checkpoint._handle, name)
    stored, flat = bytes_of(view), given.reshape(-1).view(torch.uint8)
    if len(flat) != len(stored) or (given.ndim > 1 and [*given.shape] != view.shape[: view.ndim]):
        return False
    places = (_PLACES * len(flat)).long()
    return len(flat) == 0 or torch.equal(flat[places].cpu(), stored[places])


def changed_by_vllm(layer: str, leaf: str) -> Error:
    return Error(
        f"{layer}: vLLM's model rearranges {leaf} as it loads it, which bitkiln cannot follow"
    )
