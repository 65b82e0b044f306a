"""The layers that loading a model would make, without loading it."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

import torch

from bitkiln._checkpoint import Checkpoint
from bitkiln._errors import Error
from bitkiln._weight import Weight
from bitkiln.integrations.transformers._entry import model_class, read_config
from bitkiln.integrations.transformers._quantizer import plan
from bitkiln.integrations.transformers._request import Request


def model_outlines(checkpoint: Checkpoint, request: Request) -> Iterator[Weight]:
    """The weights of every rank, with zeros for the codes of those that are quantized already."""
    path = Path(checkpoint._path)
    directory = path if path.is_dir() else path.parent
    try:
        config = read_config(str(directory), trust_remote_code=False)
    except (Error, OSError):
        # Layers that are no model of Transformers can only be used one by one.
        if request.ranks > 1 or request.rounding is not None:
            raise
        yield from (checkpoint._read(name, without_codes=True) for name in checkpoint.modules)
        return
    chosen = model_class(config)
    with torch.device("meta"):
        model = chosen.from_config(config) if hasattr(chosen, "from_config") else chosen(config)
    for rank in range(request.ranks):
        for unit in plan(model, checkpoint, dataclasses.replace(request, rank=rank)):
            yield from unit.outlines(checkpoint)
