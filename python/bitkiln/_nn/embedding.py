"""Embeddings that read their rows from a packed weight: their own, or that of a tied head."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import nn

from bitkiln._binding.layer_type import LayerType
from bitkiln._binding.weight import Weight
from bitkiln._errors import Error, naming
from bitkiln._layout import Options
from bitkiln._nn.linear import Linear
from bitkiln._nn.operators import is_traced, look_up
from bitkiln._nn.packed import PackedModule
from bitkiln._nn.placeholder import WeightPlaceholder

Self = TypeVar("Self", bound="Embedding")


def can_be_packed(weight: Weight) -> bool:
    """Whether every kind of device looks up its rows exactly. Its codes are not read."""
    return all(LayerType.of(weight, device, Options()).can_look_up for device in ("cpu", "cuda"))


class Embedding(PackedModule, nn.Embedding):
    """Gives the exact rows, rounded to the module's dtype, times `embed_scale` if it has one."""

    embed_scale: float
    dense_class: type[nn.Embedding]  # of the module that it stands for
    # It has no elements, and the rows get its dtype. Transformers takes a model's dtype and device
    # from its first parameter, and others cast a model by its parameters.
    like: nn.Parameter

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if is_traced():
            return self._rows(input)
        if self.like.requires_grad and torch.is_grad_enabled():
            warnings.warn(
                f"{self._name} is packed, and so is not trained. To train it, first call "
                "model.set_input_embeddings(model.get_input_embeddings().dense())",
                stacklevel=2,
            )
        self._holder._follow_packed_tensor()
        with naming(self._name, RuntimeError):
            if input.dtype not in (torch.int64, torch.int32):
                raise Error(f"the ids are {input.dtype}, but must be int64 or int32")
            if input.device != self._device:
                raise Error(f"the ids are on {input.device}, but the rows on {self._device}")
            return self._rows(input)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """The exact dense weight, on the module's device."""
        with naming(self._name):
            return next(self._weights()).dequantize(dtype).to(self._device)

    def dense(self, dtype: torch.dtype | None = None) -> nn.Embedding:
        """The module that this one stands for, with the exact weight, which can be trained."""
        is_scaled = hasattr(self, "embed_scale")
        settings: dict[str, Any] = {"embed_scale": self.embed_scale} if is_scaled else {}
        with torch.device("meta"):
            dense = self.dense_class(
                self.num_embeddings, self.embedding_dim, self.padding_idx, **settings
            )
        dense.weight = nn.Parameter(self.dequantize(dtype or self.like.dtype))
        if is_scaled:
            dense.embed_scale = torch.tensor(self.embed_scale, device=self._device)
        return dense.train(self.training)

    def prepare(self, dtype: torch.dtype) -> None:
        self._holder._follow_packed_tensor()
        self._look_up(torch.zeros(1, dtype=torch.int64, device=self._device), dtype)

    @property
    def weight(self) -> torch.Tensor:  # type: ignore[override]
        return WeightPlaceholder(
            (self.out_features, self.in_features), self.like.dtype, self._device
        )

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self._holder._type.describe()}"

    @classmethod
    def _empty_for(
        cls: type[Self],
        original: nn.Embedding,
        name: str,
        device: torch.device,
        dtype: torch.dtype,
        offload: bool = False,
    ) -> Self:
        """`original` is an nn.Embedding, or a subclass that only scales the rows, as in Gemma."""
        module = cls.__new__(cls)
        module._start(Options(), name, dtype, device if offload else None)
        module.like = nn.Parameter(torch.empty(0, dtype=dtype, device=device), requires_grad=False)
        for setting in nn.Embedding.__constants__:
            setattr(module, setting, getattr(original, setting))
        module.out_features, module.in_features = original.weight.shape
        module.dense_class = type(original)
        if hasattr(original, "scalar_embed_scale"):
            module.embed_scale = original.scalar_embed_scale  # type: ignore[assignment]
        return module

    @property
    def _holder(self) -> PackedModule:
        """The module that has the packed tensor."""
        return self

    def _look_up(self, ids: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        packed, layer_type = self._holder._packed.to(ids.device), self._holder._type
        like = packed.new_empty(0, dtype=dtype)
        rows: torch.Tensor = look_up(ids.long(), packed, like, layer_type.id)
        return rows

    def _rows(self, ids: torch.Tensor) -> torch.Tensor:
        rows = self._look_up(ids, self.like.dtype)
        return rows * self._rounded_scale() if hasattr(self, "embed_scale") else rows

    def _rounded_scale(self) -> torch.Tensor:
        scale = getattr(self, "embed_scale", 1.0)
        return torch.tensor(scale, dtype=torch.float32, device="cpu").to(self.like.dtype)

    def _trainable(self) -> nn.Module:
        return self.dense()

    def _state_keys(self) -> list[str]:
        return ["quantized_weight"]

    def _weights(self) -> Iterator[Weight]:
        yield self._holder._type.unpack(self._holder._packed)

    def _packing(
        self, weights: Iterable[Weight], device_type: str, storage: torch.device
    ) -> tuple[LayerType, torch.Tensor]:
        (weight,) = weights
        layer_type = LayerType.of(weight, device_type, self._options)
        return layer_type, layer_type.pack(weight).to(storage)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        del destination[f"{prefix}like"]

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        """A state with a dense weight makes this a dense module."""
        if f"{prefix}weight" not in state_dict:
            like = self.like.new_empty(0, device="cpu" if self.like.is_meta else None)
            return super()._load_from_state_dict(
                state_dict | {f"{prefix}like": like}, prefix, *others
            )
        dense = self.dense()
        kept = {name: value for name, value in vars(self).items() if "hook" in name}
        self.__class__ = type(dense)  # type: ignore[assignment]
        vars(self).clear()
        vars(self).update(vars(dense) | kept)
        return self._load_from_state_dict(state_dict, prefix, *others)


class TiedEmbedding(Embedding):
    """It holds nothing. Moving it, or loading a state into it, does that to the head too."""

    _head: Linear

    def _tie_to(self, head: Linear) -> TiedEmbedding:
        vars(self)["_head"] = head  # not as a child
        return self

    @property
    def nbytes(self) -> int:
        return 0

    @property
    def _weight_count(self) -> int:
        return 0

    @property
    def _holder(self) -> PackedModule:
        return self._head

    @property
    def _device(self) -> torch.device:
        return self._head._device

    def _move(self, device: torch.device) -> None:
        self._head._move(device)

    def _load_weights(self, weights: Iterable[Weight]) -> None:
        self._head._load_weights(weights)

    def __getstate__(self) -> dict[str, Any]:
        own = {"name": self._name, "dtype": self._dtype, "training": self.training}
        return own | {"head": self._head, "additions": self._additions()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._start(Options(), state["name"], state["dtype"])
        self._tie_to(state["head"]).training = state["training"]
        self._restore(state["additions"])
        self.out_features, self.in_features = self.num_embeddings, self.embedding_dim
