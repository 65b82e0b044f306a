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
from bitkiln.integrations.transformers._units import ExpertsUnit


def model_outlines(checkpoint: Checkpoint, request: Request) -> Iterator[tuple[Weight, bool]]:
    """The weights of every rank, and whether each is an expert.

    Those that are quantized already have zeros for codes.
    """
    path = Path(checkpoint._path)
    directory = path if path.is_dir() else path.parent
    try:
        config = read_config(str(directory), trust_remote_code=False)
    except (Error, OSError):
        # Layers that are no model of Transformers can only be used one by one.
        if request.ranks > 1 or request.rounding is not None:
            raise
        for name in checkpoint.modules:
            yield checkpoint._read(name, without_codes=True), False
        return
    chosen = model_class(config)
    with torch.device("meta"):
        model = chosen.from_config(config) if hasattr(chosen, "from_config") else chosen(config)
    for rank in range(request.ranks):
        for unit in plan(model, checkpoint, dataclasses.replace(request, rank=rank)):
            for weight in unit.outlines(checkpoint):
                yield weight, isinstance(unit, ExpertsUnit)
