from __future__ import annotations

import collections
import re
from typing import Any

from torch import nn

from bitkiln._errors import Error
from bitkiln._nn.packed import PackedModule
from bitkiln.integrations.transformers.generation._generate import (
    GRAPH,
    NATIVE,
    ORDINARY,
    both,
    check_call,
    why_no_graph,
)
from bitkiln.integrations.transformers.generation._install import is_installed
from bitkiln.integrations.transformers.generation._plan import plan_for, record_of
from bitkiln.integrations.transformers.generation._request import Unserved


def explain(model: nn.Module) -> str:
    """How model.generate() runs and why, and which of the model's matrices are dense."""
    if not isinstance(model, nn.Module):
        raise Error(f"explain takes a model, not a {type(model).__name__}")
    # An adapter's or torch.compile's wrapper passes generate() on to the model inside.
    model = next(filter(is_installed, model.modules()), model)
    lines = [f"generate() uses {_way(model)}."]
    if (latest := record_of(model).latest_call) not in (None, _way(model)):
        lines.append(f"Its latest call used {latest}.")
    return "\n".join([*lines, *_weights(model)])


def _way(model: Any) -> str:
    if not is_installed(model):
        return f"{ORDINARY}, since bitkiln has not taken over this model's generate()"
    try:
        check_call(model, {})
        plan = plan_for(model)
        plan.check_surroundings(model.device)
    except Unserved as reason:
        return f"{ORDINARY}, since {reason}"
    if plan.native is not None:
        return NATIVE
    if (obstacle := why_no_graph(model, plan, compiles=False)) is None:
        return f"{GRAPH}, since {plan.why_not_native}"
    return f"{ORDINARY}, since {both(plan.why_not_native, obstacle)}"


def _megabytes(count: int) -> str:
    return f"{count / 1e6:,.2f} MB"


def _weights(model: nn.Module) -> list[str]:
    packed = [module for module in model.modules() if isinstance(module, PackedModule)]
    biases = {id(module.bias) for module in packed}
    were_quantized = getattr(getattr(model, "hf_quantizer", None), "made_dense", ())
    dense: collections.Counter[str] = collections.Counter()
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1 and id(parameter) not in biases:
            note = " (quantized in the checkpoint)" if name in were_quantized else ""
            pattern = re.sub(r"\.\d+(?=\.)", ".*", name).removesuffix(".weight")
            dense[pattern + note] += parameter.nbytes
    return [
        f"Packed: {len(packed)} layers, {_megabytes(sum(module.nbytes for module in packed))}.",
        f"Dense: {_megabytes(dense.total())}.",
        *(f"  {name}: {_megabytes(size)}" for name, size in dense.most_common()),
    ]
