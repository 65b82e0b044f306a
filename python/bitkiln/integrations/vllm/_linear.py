"""vLLM's linear layers and its head, whole, fused or cut among ranks."""

import itertools
from typing import Any

import torch
from torch import nn
from vllm import envs
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from bitkiln._checkpoint import Checkpoint
from bitkiln._errors import Error
from bitkiln._layout import Options
from bitkiln._linear import Linear
from bitkiln._views import usable_device
from bitkiln._weight import Weight
from bitkiln.integrations.vllm import _sinks

# The size of an output, and the part of it that this rank computes.
_Section = tuple[int, int, int]

_QKV = {"q": 0, "k": 1, "v": 2}

# Subclasses may share their outputs among ranks in a way of their own.
_KNOWN_CUTS = (
    linear.ColumnParallelLinear,
    linear.MergedColumnParallelLinear,
    linear.QKVParallelLinear,
    linear.RowParallelLinear,
)


def options() -> Options:
    return Options(batch_invariant=bool(envs.VLLM_BATCH_INVARIANT))


def _sections(layer: Any) -> list[_Section]:
    if isinstance(layer, ParallelLMHead):
        rows = layer.shard_indices
        return [(layer.org_vocab_size, rows.org_vocab_start_index, rows.org_vocab_end_index)]
    if isinstance(layer, (linear.ReplicatedLinear, linear.RowParallelLinear)):
        return [(size, 0, size) for size in layer.output_partition_sizes]
    sections = []
    for index, size in enumerate(layer.output_partition_sizes):
        # With fewer key heads than ranks, neighbouring ranks have the same one.
        copies = getattr(layer, "num_kv_head_replicas", 1) if index > 0 else 1
        start = layer.tp_rank // copies * size
        sections.append((layer.tp_size // copies * size, start, start + size))
    return sections


class LinearMethod(linear.LinearMethodBase):  # type: ignore[misc]
    def __init__(self, checkpoint: Checkpoint, modules: list[str], name: str) -> None:
        self._checkpoint, self._modules, self._name = checkpoint, modules, name
        self._unseen = set(modules)
        self._padding = 0

    def create_weights(self, layer: Any, *_sizes: Any, **_settings: Any) -> None:
        is_cut = layer.tp_size > 1 and not isinstance(
            layer, (linear.ReplicatedLinear, ParallelLMHead)
        )
        if is_cut and type(layer) not in _KNOWN_CUTS:
            raise Error(f"{self._name}: bitkiln cannot cut a {type(layer).__name__} among ranks")
        self._outputs = len(_sections(layer))
        leaves = _sinks.leaves_of(self._checkpoint, self._modules) - {"bias"}  # which vLLM loads
        _sinks.add_sinks(layer, leaves, self._receive)

    def _receive(self, param: Any, loaded_weight: torch.Tensor, shard_id: Any = None) -> None:
        checkpoint, candidates = self._checkpoint, self._modules
        index = _QKV.get(shard_id, shard_id)
        if isinstance(index, int) and len(candidates) == self._outputs:
            candidates = [candidates[index]]
        senders = {
            module
            for module in candidates
            if (name := f"{module}.{param.sink_name}") in checkpoint._tensor_names(module)
            and _sinks.is_stored_as(loaded_weight, checkpoint, name)
        }
        if not senders:
            raise _sinks.changed_by_vllm(self._name, param.sink_name)
        self._unseen -= senders

    def process_weights_after_loading(self, layer: Any) -> None:
        if hasattr(layer, "packed_parts"):
            return
        if self._unseen:
            raise Error(f"{self._name}: vLLM's loader did not bring it {min(self._unseen)}")
        device = usable_device(_sinks.remove_sinks(layer))
        weights = [weight.with_bias(None) for weight in self._read(layer)]
        layer.packed_parts = nn.ModuleList(
            Linear._of(weight, device, options(), self._name, layer.params_dtype)
            for weight in Weight.fused_if_possible(weights)
        )
        for part in layer.packed_parts:
            part.prepare(layer.params_dtype)
        if isinstance(layer, ParallelLMHead):
            self._padding = layer.num_embeddings_per_partition - weights[0].shape[0]

    def _read(self, layer: Any) -> list[Weight]:
        sections = _sections(layer)
        is_head = isinstance(layer, ParallelLMHead)
        in_features = layer.embedding_dim if is_head else layer.input_size
        sizes = self._module_sizes([size for size, _, _ in sections])
        if isinstance(layer, linear.RowParallelLinear):
            width = layer.input_size_per_partition
            cut = 1, layer.tp_rank * width, (layer.tp_rank + 1) * width
            return [self._checkpoint._read(self._modules[0], in_features, sizes[0], cut=cut)]

        # Both the sections and the modules lie end to end along the outputs.
        offsets = itertools.accumulate((size for size, _, _ in sections), initial=0)
        weights = []
        for offset, (_, start, stop) in zip(offsets, sections, strict=False):
            start, stop = start + offset, stop + offset
            for module, size in zip(self._modules, sizes, strict=True):
                if start < size and stop > 0:
                    cut = 0, max(start, 0), min(stop, size)
                    weights.append(self._checkpoint._read(module, in_features, size, cut=cut))
                start, stop = start - size, stop - size
        return weights

    def _module_sizes(self, outputs: list[int]) -> list[int]:
        """The model's own where they tell, since some formats store more outputs than there are."""
        if len(self._modules) == len(outputs):
            return outputs
        later = [self._checkpoint._read(m, without_codes=True).shape[0] for m in self._modules[1:]]
        return [sum(outputs) - sum(later), *later]

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        parts = layer.packed_parts
        if len(parts) == 1 and self._padding == 0:
            y: torch.Tensor = parts[0]._multiply(x, bias)
            return y
        outputs = [part(x) for part in parts]
        if self._padding:
            outputs.append(x.new_zeros((*x.shape[:-1], self._padding)))
        y = torch.cat(outputs, -1)
        return y if bias is None else y + bias
