"""The layers that loading a model would make, without loading it."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

import torch
from transformers.conversion_mapping import get_model_conversion_mapping

from bitkiln._checkpoint import Checkpoint
from bitkiln._errors import Error
from bitkiln._layout import Options
from bitkiln._weight import Weight
from bitkiln.integrations.transformers._classes import model_class
from bitkiln.integrations.transformers._entry import read_config
from bitkiln.integrations.transformers._plan import make_plan
from bitkiln.integrations.transformers._quantizer import plan_units
from bitkiln.integrations.transformers._request import Request
from bitkiln.integrations.transformers._units import ExpertsUnit


@dataclasses.dataclass(frozen=True)
class Use:
    options: Options
    is_expert: bool = False


def model_outlines(checkpoint: Checkpoint, request: Request) -> Iterator[tuple[Weight, Use]]:
    """The weights of every rank. Those that are quantized already have zeros for codes."""
    path = Path(checkpoint._path)
    directory = path if path.is_dir() else path.parent
    try:
        config = read_config(str(directory), trust_remote_code=False)
    except (Error, OSError):
        # Layers that are no model of Transformers can only be used one by one.
        if request.ranks > 1 or request.rounding is not None:
            raise
        checkpoint._check_nothing_is_left()
        for name in checkpoint.modules:
            yield checkpoint._read(name, without_codes=True), Use(request.options)
        return
    chosen = model_class(config)
    with torch.device("meta"):
        model = chosen.from_config(config) if hasattr(chosen, "from_config") else chosen(config)
    conversions = get_model_conversion_mapping(model)
    plan = make_plan(model, conversions, checkpoint, request.rounding, torch.bfloat16)
    for rank in range(request.ranks):
        for unit in plan_units(model, plan, dataclasses.replace(request, rank=rank)):
            for weight, options in unit.outlines(checkpoint, request.options):
                yield weight, Use(options, isinstance(unit, ExpertsUnit))
