"""vLLM's linear layers and its head, whole, fused or cut among ranks."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from bitkiln._binding.weight import Weight
from bitkiln._errors import Error
from bitkiln._layout import Options
from bitkiln._nn.fused import Gating, prepare_gating
from bitkiln._nn.linear import Linear
from bitkiln.integrations.vllm._catalog import Cut
from bitkiln.integrations.vllm._method import PackedMethod
from bitkiln.integrations.vllm._sinks import Sink, StandIn
from bitkiln.integrations.vllm._storage import Storage, changed_format

_QKV = {"q": 0, "k": 1, "v": 2}

# Subclasses may share their outputs among ranks in a way of their own.
_KNOWN_CUTS = (
    linear.ColumnParallelLinear,
    linear.MergedColumnParallelLinear,
    linear.QKVParallelLinear,
    linear.RowParallelLinear,
)


class _Section(NamedTuple):
    """One of the outputs that a layer fuses: its size, and the part that this rank computes."""

    size: int
    start: int
    stop: int


class _Piece(NamedTuple):
    """Some of this rank's outputs. Dense ones have no options."""

    weight: Weight | torch.Tensor
    options: Options | None


def _sections(layer: Any) -> list[_Section]:
    if isinstance(layer, VocabParallelEmbedding):
        rows = layer.shard_indices
        return [
            _Section(layer.org_vocab_size, rows.org_vocab_start_index, rows.org_vocab_end_index)
        ]
    if isinstance(layer, (linear.ReplicatedLinear, linear.RowParallelLinear)):
        return [_Section(size, 0, size) for size in layer.output_partition_sizes]
    sections = []
    for index, size in enumerate(layer.output_partition_sizes):
        # With fewer key heads than ranks, neighbouring ranks have the same one.
        copies = getattr(layer, "num_kv_head_replicas", 1) if index > 0 else 1
        start = layer.tp_rank // copies * size
        sections.append(_Section(layer.tp_size // copies * size, start, start + size))
    return sections


class _DensePart(nn.Module):
    def __init__(self, weight: torch.Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight, requires_grad=False)
        self.in_features = weight.shape[1]

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return nn.functional.linear(x, self.weight)


class LinearMethod(PackedMethod, linear.LinearMethodBase):  # type: ignore[misc]
    def __init__(self, modules: list[str | None], *context: Any) -> None:
        PackedMethod.__init__(self, *context)
        self._modules = modules
        self._arrived: dict[int, _Piece] = {}  # by section
        self._parts = nn.ModuleList()
        self._storages: list[Storage | torch.Tensor] = []
        self._offered: Gating | None = None
        self.gating: Gating | None = None  # that the layer's one part can apply itself

    def offer(self, gating: Gating) -> None:
        """Says that this activation follows the layer."""
        self._offered = gating

    def create_weights(self, layer: Any, *_sizes: Any, **settings: Any) -> None:
        is_head = isinstance(layer, VocabParallelEmbedding)
        is_cut = (
            layer.tp_size > 1 and not is_head and not isinstance(layer, linear.ReplicatedLinear)
        )
        if is_cut and type(layer) not in _KNOWN_CUTS:
            raise Error(f"{self._name}: bitkiln cannot cut a {type(layer).__name__} among ranks")
        self._dtype = settings.get("params_dtype") or layer.params_dtype
        self._sections = _sections(layer)
        self._in_features = layer.embedding_dim if is_head else layer.input_size
        self._input_cut: Cut | None = None
        if isinstance(layer, linear.RowParallelLinear):
            width = layer.input_size_per_partition
            self._input_cut = 1, layer.tp_rank * width, (layer.tp_rank + 1) * width
        _, start, stop = self._sections[0]
        self._padding = layer.num_embeddings_per_partition - (stop - start) if is_head else 0
        layer.weight = Sink.of(self._name, self._receive, 0, 0, dtype=self._dtype)

    def check_nothing_is_pending(self) -> None:
        arrived, self._arrived = self._arrived, {}
        if arrived:
            raise Error(
                f"{self._name} fuses {len(self._sections)} outputs, and got only {len(arrived)}"
            )

    def process_weights_after_loading(self, layer: Any) -> None:
        if hasattr(layer, "packed_parts"):
            return
        if self._is_dummy:
            self._take_dummies()
        self.check_nothing_is_pending()
        if not self._parts:
            raise Error(f"{self._name}: vLLM's loader did not bring it its weight")
        layer.packed_parts = self._parts

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        parts = layer.packed_parts
        if len(parts) == 1 and self._padding == 0 and isinstance(parts[0], Linear):
            y: torch.Tensor = parts[0]._multiply(x, bias)
            return y
        outputs = [part(x) for part in parts]
        if self._padding:
            outputs.append(x.new_zeros((*x.shape[:-1], self._padding)))
        y = torch.cat(outputs, -1)
        return y if bias is None else y + bias

    def _receive(self, param: Any, loaded_weight: torch.Tensor, shard_id: Any = None) -> None:
        if shard_id is None:
            indices = list(range(len(self._sections)))
        else:
            indices = [*shard_id] if isinstance(shard_id, tuple) else [_QKV.get(shard_id, shard_id)]
        if isinstance(loaded_weight, StandIn):
            source = loaded_weight.source
            (module,) = source.dense.modules
            source.was_packed = True
            self._take_quantized(indices, module, source.read)
        else:
            self._take_dense(indices, loaded_weight)

    def _take_dummies(self) -> None:
        # Where a layer has more outputs than modules, the first module has the extra ones.
        first = len(self._sections) - len(self._modules) + 1
        groups = [list(range(first)), *([index] for index in range(first, len(self._sections)))]
        for indices, module in zip(groups, self._modules, strict=True):
            if module is None:
                self._take_dense(indices, torch.zeros(()).expand(self._whole_shape(indices)))
            else:
                self._take_quantized(indices, module, self._catalog.read)

    def _whole_shape(self, indices: list[int]) -> tuple[int, int]:
        return sum(self._sections[index].size for index in indices), self._in_features

    def _cuts(self, indices: list[int]) -> Iterator[tuple[int, Cut]]:
        """This rank's part of each section, in a module that has those sections end to end."""
        offset = 0
        for index in indices:
            size, start, stop = self._sections[index]
            yield index, self._input_cut or (0, offset + start, offset + stop)
            offset += size

    def _take_quantized(self, indices: list[int], module: str, read: Callable[..., Weight]) -> None:
        outputs, inputs = self._whole_shape(indices)
        for index, cut in self._cuts(indices):
            weight = read(module, inputs, outputs, cut).with_bias(None)  # vLLM loads the bias
            self._arrived[index] = _Piece(weight, self._options_for(module, weight))
        self._pack_if_complete()

    def _take_dense(self, indices: list[int], weight: torch.Tensor) -> None:
        wanted = self._whole_shape(indices)
        if weight.shape != wanted or not weight.is_floating_point() or weight.element_size() < 2:
            found = f"{weight.dtype} {list(weight.shape)}"
            raise Error(f"{self._name}: expected a dense weight {list(wanted)}, not {found}")
        for index, (dim, start, stop) in self._cuts(indices):
            part = weight.narrow(dim, start, stop - start).to(self._device, self._dtype, copy=True)
            self._arrived[index] = _Piece(part.contiguous(), None)
        self._pack_if_complete()

    def _pack_if_complete(self) -> None:
        if len(self._arrived) < len(self._sections):
            return
        pieces = list(_fused([self._arrived.pop(index) for index in range(len(self._sections))]))
        if self._parts:
            self._overwrite(pieces)
            return
        offered = self._offered if len(pieces) == 1 else None
        for weight, options in pieces:
            if isinstance(weight, Weight) and options:
                options = dataclasses.replace(options, gate_and_up=offered is not None)
                part = Linear._of(weight, self._device, options, self._name, self._dtype)
                if offered and prepare_gating(part, offered, self._dtype):
                    self.gating = offered
                else:
                    part.prepare(self._dtype)
                self._parts.append(part)
                self._storages.append(Storage(part))
            elif isinstance(weight, torch.Tensor):
                self._parts.append(dense := _DensePart(weight))
                self._storages.append(dense.weight)

    def _overwrite(self, pieces: list[_Piece]) -> None:
        def kinds(holders: list[Any]) -> str:
            return " + ".join(
                f"dense {list(one.shape)}" if isinstance(one, torch.Tensor) else "quantized"
                for one in holders
            )

        weights: list[Any] = [piece.weight for piece in pieces]
        if kinds(weights) != kinds(self._storages):
            raise changed_format(self._name, kinds(self._storages), kinds(weights))
        for storage, weight in zip(self._storages, weights, strict=True):
            if isinstance(storage, Storage):
                storage.overwrite(weight)
            else:
                storage.data.copy_(weight)


def _fused(pieces: list[_Piece]) -> Iterator[_Piece]:
    """Joins neighbours that can share one multiplication."""
    for options, run in itertools.groupby(pieces, lambda piece: piece.options):
        weights: list[Any] = [piece.weight for piece in run]
        joined = Weight.fused_if_possible(weights) if options else [torch.cat(weights)]
        yield from (_Piece(weight, options) for weight in joined)
