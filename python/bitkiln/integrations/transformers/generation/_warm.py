"""Compiles the native decoder's kernels for a model that has not been loaded."""

from __future__ import annotations

from typing import Any

import torch

from bitkiln._binding.decoder import Decoder
from bitkiln.integrations.transformers.generation._description import describe
from bitkiln.integrations.transformers.generation._request import Unserved


def warm_decoder(model: Any, dtype: torch.dtype, arch: str) -> tuple[int, int]:
    """The numbers of kernels compiled and found; none for a model that the decoder cannot run.

    `model` is on the meta device, with the layouts of a GPU, and is cast to `dtype`.
    """
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    try:
        description = describe(model)
    except Unserved:
        return 0, 0
    return Decoder(description.model).warm(arch, description.rotary.widths)
