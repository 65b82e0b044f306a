"""Whether the class and config that are saved would build a model that the saved weights fit."""

from __future__ import annotations

import copy
import functools
import warnings
from collections.abc import Collection
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from bitkiln._errors import Error
from bitkiln._nn.embedding import Embedding
from bitkiln._nn.linear import Linear
from bitkiln.integrations.transformers._saving._names import template_of
from bitkiln.integrations.transformers._saving._state import is_packed_experts

Shapes = dict[str, tuple[int, ...]]


def shapes_of(model: nn.Module, prefix: str = "") -> Shapes:
    """Of the parameters, alike for a dense module and the packed one that can stand for it."""
    shapes: Shapes = {}
    module: Any
    for name, module in model.named_modules(prefix=prefix[:-1], remove_duplicate=False):
        own = {key: tuple(p.shape) for key, p in module._parameters.items() if p is not None}
        if isinstance(module, Embedding):
            own = {"weight": (module.num_embeddings, module.embedding_dim)}
        elif isinstance(module, Linear):
            own["weight"] = (module.out_features, module.in_features)
        elif isinstance(module, Conv1D):
            own["weight"] = own["weight"][::-1]
        elif is_packed_experts(module):
            own = {"down_proj": (module.num_experts,)}
        elif len(own.get("down_proj", ())) == 3:
            own = {"down_proj": own["down_proj"][:1]}
        shapes |= {f"{name}.{key}" if name else key: shape for key, shape in own.items()}
    return shapes


class Structure:
    def __init__(self, model: Any, prefix: str, loaded: Shapes) -> None:
        """`loaded` is the shapes_of() the model as it was loaded."""
        self.model, self.shapes = model, shapes_of(model, prefix)
        self._class = type(model).__name__
        self._missing: Shapes = {}
        self._surplus: list[str] = []
        self.foreign: list[str] = []  # parameters of modules that the class does not have
        loaded = {key: shape for key, shape in loaded.items() if key.startswith(prefix)}
        if not loaded or self.shapes == loaded:
            return
        # Loading itself adds and removes some parameters, and those kinds are left out.
        known = set(map(template_of, loaded))
        built = shapes_of(self.built, prefix)
        kinds = set(map(template_of, built))
        for key, shape in built.items():
            if key not in self.shapes and template_of(key) in known:
                self._missing[key] = shape
            elif self.shapes.get(key, shape) not in (shape, loaded.get(key)):
                self._refuse(f"{key} is {list(self.shapes[key])}, and would be {list(shape)}")
        for key in self.shapes.keys() - built.keys():
            if template_of(key) in kinds and template_of(key) in known:
                self._refuse(f"it would have no {key}")
            elif template_of(key) not in known:
                is_bias = key.endswith(".bias") and key.removesuffix("bias") + "weight" in built
                (self._surplus if is_bias else self.foreign).append(key)
        for key in self._missing:
            if not key.endswith(".bias") or key.removesuffix("bias") + "weight" not in self.shapes:
                self._refuse(f"it would need {key}")

    def absent_biases(self) -> Shapes:
        """Those that the class has and the model lacks, for which zeros can stand."""
        return self._missing

    def check_additions(self, quantized: Collection[str]) -> None:
        """A quantized layer loads with a bias that its class does not have, but a dense one not."""
        for key in sorted(self._surplus):
            if key.removesuffix(".bias") not in quantized:
                self._refuse(f"it would have no {key}")
        if self.foreign:
            warnings.warn(
                f"{min(self.foreign)} is saved, but {self._class} has no place for it: load the "
                "checkpoint with a class that has",
                stacklevel=4,
            )

    @functools.cached_property
    def built(self) -> Any:
        """The dense model that the class and config give, on the meta device."""
        return self.build(copy.deepcopy(self.model.config))

    def build(self, config: Any) -> Any:
        try:
            with torch.device("meta"):
                return type(self.model)(config)
        except Exception as error:
            raise Error(f"the model's config builds no {self._class}: {error}") from error

    def _refuse(self, cause: str) -> None:
        raise Error(
            f"the saved model would not load, because its config builds another {self._class}: "
            f"{cause}. Make model.config describe the model, or keep it with torch.save(model)"
        )
