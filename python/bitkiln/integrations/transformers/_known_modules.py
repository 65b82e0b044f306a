"""The modules whose computation we know, and which a packed one may therefore replace."""

from __future__ import annotations

import dataclasses
import inspect
from typing import Any

from torch import nn
from transformers.integrations.moe import use_experts_implementation
from transformers.pytorch_utils import Conv1D

# Its forward differs from nn.Linear's only in adding the bias in a step of its own.
_FALCON_LINEAR = "transformers.models.falcon.modeling_falcon.FalconLinear"
_LLAMA4_EXPERTS = "transformers.models.llama4.modeling_llama4.Llama4TextExperts"
# These multiply the rows by their embed_scale.
_SCALED_EMBEDDINGS = (
    "transformers.models.gemma2.modeling_gemma2.Gemma2TextScaledWordEmbedding",
    "transformers.models.gemma3.modeling_gemma3.Gemma3TextScaledWordEmbedding",
)
_HARMLESS_METHODS = {"__init__", "reset_parameters", "extra_repr"}

_KNOWN_SETTINGS = {"is_concatenated", "is_transposed", "has_bias", "has_gate"}
_KNOWN_SETTINGS |= {"has_post_expert_norm", "experts_class", "experts_interface"}
# A later Transformers may let its experts do more.
_NEW_SETTINGS = {
    name: parameter.default
    for name, parameter in inspect.signature(use_experts_implementation).parameters.items()
    if name not in _KNOWN_SETTINGS
}


def _class_name(module: object) -> str:
    return f"{type(module).__module__}.{type(module).__qualname__}"


def linear_shape(module: Any) -> tuple[int, int] | None:
    """[N, K], if the module does just what nn.Linear does."""
    if not isinstance(module, (nn.Linear, Conv1D)) or "forward" in vars(module):
        return None
    ancestors = type(module).__mro__
    subclasses = ancestors[: ancestors.index(Conv1D if isinstance(module, Conv1D) else nn.Linear)]
    methods = {name for kind in subclasses for name, item in vars(kind).items() if callable(item)}
    if not methods <= _HARMLESS_METHODS and _class_name(module) != _FALCON_LINEAR:
        return None
    has_hooks = module._forward_hooks or module._forward_pre_hooks
    if (
        has_hooks
        or module._buffers
        or module._modules
        or module._parameters.keys() - {"bias"} != {"weight"}
    ):
        return None
    rows, columns = module.weight.shape
    return (columns, rows) if isinstance(module, Conv1D) else (rows, columns)


def embedding_shape(module: Any) -> tuple[int, int] | None:
    """[rows, width], if the module only looks rows up, and perhaps scales them."""
    if type(module) is not nn.Embedding and _class_name(module) not in _SCALED_EMBEDDINGS:
        return None
    has_hooks = module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
    if has_hooks or module.max_norm is not None:
        return None
    return module.num_embeddings, module.embedding_dim


@dataclasses.dataclass(frozen=True)
class ExpertsKind:
    """How a module computes that keeps all its experts in two parameters."""

    has_gate: bool
    has_bias: bool
    is_transposed: bool  # the parameters are [experts, K, N]
    is_concatenated: bool  # otherwise the outputs of gate and up alternate
    takes_sorted_rows: bool = False  # Llama 4 passes every token to every expert, and no ids

    @property
    def inner(self) -> str:
        """The name of the first parameter. The second is down_proj."""
        return "gate_up_proj" if self.has_gate else "up_proj"

    @property
    def parameters(self) -> set[str]:
        weights = {self.inner, "down_proj"}
        return weights | {f"{name}_bias" for name in weights if self.has_bias}

    def shapes(self, module: Any) -> dict[str, tuple[int, int]]:
        """[N, K] of each matrix that an expert may be stored as."""
        _, hidden, inner = (module.down_proj.mT if self.is_transposed else module.down_proj).shape
        shapes = {"up_proj": (inner, hidden), "down_proj": (hidden, inner)}
        if self.has_gate:
            shapes |= {"gate_proj": (inner, hidden), "gate_up_proj": (2 * inner, hidden)}
        return shapes

    @staticmethod
    def of_settings(module: Any) -> ExpertsKind:
        if _class_name(module) == _LLAMA4_EXPERTS:
            return ExpertsKind(True, False, True, True, takes_sorted_rows=True)
        return ExpertsKind(
            module.has_gate, module.has_bias, module.is_transposed, module.is_concatenated
        )


def experts_kind(module: Any) -> ExpertsKind | None:
    """None unless the module is Llama 4's, or runs Transformers' common code for experts."""
    code = getattr(getattr(type(module), "forward", None), "__code__", None)
    is_common = code and code.co_filename == use_experts_implementation.__code__.co_filename
    if not is_common and _class_name(module) != _LLAMA4_EXPERTS:
        return None
    if any(getattr(module, name, usual) != usual for name, usual in _NEW_SETTINGS.items()):
        return None
    kind = ExpertsKind.of_settings(module)
    own = {name for name, parameter in module._parameters.items() if parameter is not None}
    return kind if own == kind.parameters and not module._buffers else None
