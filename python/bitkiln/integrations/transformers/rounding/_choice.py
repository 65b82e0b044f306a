"""Which layers are rounded, and how. The rules are those of src/quantize/layer_choice.cpp."""

from __future__ import annotations

import dataclasses
from typing import Any

from bitkiln._binding.rounding import Candidates, choose_layers
from bitkiln._checkpoint import Checkpoint
from bitkiln._errors import Error
from bitkiln.integrations.transformers._request import Rounding, Scheme, Solved


@dataclasses.dataclass
class Choice:
    schemes: dict[str, Scheme] = dataclasses.field(default_factory=dict)  # of the rounded layers
    skipped: set[str] = dataclasses.field(default_factory=set)
    odd_sized: list[str] = dataclasses.field(default_factory=list)
    config: dict[str, Any] = dataclasses.field(default_factory=dict)  # for saving them as GPTQ
    solved: Solved = dataclasses.field(default_factory=dict)  # which all the schemes share

    @staticmethod
    def make(
        rounding: Rounding,
        candidates: Candidates,
        checkpoint: Checkpoint | None = None,
        model_type: str = "",
    ) -> Choice:
        """Among the candidates, and the modules of the checkpoint if there is one."""
        settings = rounding.settings() | {"model_type": model_type}
        found = choose_layers(checkpoint._handle if checkpoint else None, candidates, settings)
        if found["skipped"] and not found["rounded"]:
            raise Error("every layer is skipped")
        solved: Solved = {}
        schemes = {name: Scheme(b, g, s, solved) for name, (b, g, s) in found["rounded"].items()}
        return Choice(schemes, set(found["skipped"]), found["odd_sized"], found["config"], solved)


def name_of_head(model: Any) -> str:
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    name = next((name for name, module in model.named_modules() if module is head), None)
    if name is None:
        raise Error(f"lm_head=True, but {type(model).__name__} has no output embeddings")
    return str(name)
