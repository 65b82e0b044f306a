"""Stands between a stream of stored tensors and the model's own `load_weights`."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase

from bitkiln._checkpoint import Checkpoint
from bitkiln._errors import Error
from bitkiln.integrations.vllm._accounting import Ledger, is_tied_head
from bitkiln.integrations.vllm._cache_scales import CacheScales
from bitkiln.integrations.vllm._catalog import Catalog, open_checkpoint
from bitkiln.integrations.vllm._contents import Contents, Unit
from bitkiln.integrations.vllm._experts import ExpertsMethod
from bitkiln.integrations.vllm._method import PackedMethod, is_dummy
from bitkiln.integrations.vllm._sinks import Source, StandIn

_Stream = Iterable[tuple[str, torch.Tensor]]
_END = "bitkiln_end_of_loading"


def attach(
    model: Any, catalog: Catalog, vllm_config: Any, locate: Callable[[], str], is_draft: bool
) -> None:
    """`locate` gives the directory that the model's weights are now to come from."""
    for part in list(model.modules()):
        if hasattr(part, _END):  # a model within this one, which sees tensors under other names
            delattr(part, _END)
            del part.load_weights
    loading = Loading(model, catalog, vllm_config, locate, is_draft)
    model.load_weights = loading.load_weights
    model.add_module(_END, loading.end)


def _with_experts_apart(weights: _Stream) -> _Stream:
    """MLX stacks its experts under a name of its own, and a Checkpoint lists them one by one."""
    for name, tensor in weights:
        block, is_stack, rest = name.partition(".switch_mlp.")
        if is_stack and tensor.ndim == 3:
            yield from ((f"{block}.experts.{i}.{rest}", one) for i, one in enumerate(tensor))
        else:
            yield name, tensor


class Loading:
    def __init__(
        self,
        model: Any,
        catalog: Catalog,
        vllm_config: Any,
        locate: Callable[[], str],
        is_draft: bool,
    ) -> None:
        self._model, self._load_weights, self._catalog = model, model.load_weights, catalog
        self._vllm_config, self._locate, self._is_draft = vllm_config, locate, is_draft
        self._methods = {
            name: layer.quant_method
            for name, layer in model.named_modules()
            if isinstance(getattr(layer, "quant_method", None), PackedMethod)
        }
        self._experts_of = {
            module: name
            for name, method in self._methods.items()
            if isinstance(method, ExpertsMethod)
            for module in method.expert_of
        }
        self._origin = vllm_config.model_config.model
        checkpoint = catalog.checkpoint
        self._contents = Contents(checkpoint, self._experts_of) if checkpoint else None
        self._cache_scales = CacheScales(model, catalog)
        self.end = _EndOfLoading(self._finish)

        self._is_update = is_dummy(vllm_config)
        self._ledger = Ledger()
        self._first_sources: dict[Unit, list[Source]] = {}
        self._pending: dict[Unit, dict[str, torch.Tensor]] = {}

    def load_weights(self, weights: _Stream, *others: Any, **keywords: Any) -> set[str] | None:
        contents = self._current_contents()
        taken: set[str] = set()
        stream = self._translated(weights, contents, taken)
        if self._is_update:
            self.end.expect()
            loaded = self._load_weights(stream, *others, **keywords)
        else:
            with self._ledger:
                loaded = self._load_weights(stream, *others, **keywords)
            self._ledger.used.update(loaded or ())
        return None if loaded is None else taken.union(loaded)

    def _current_contents(self) -> Contents:
        if self._contents is None:
            raise Error(
                f"{self._origin} has no weight files, so its dummy layers cannot take new weights: "
                "start with a checkpoint that is quantized as those will be"
            )
        if (origin := self._vllm_config.model_config.model) != self._origin:
            self._contents = Contents(open_checkpoint(self._locate()), self._experts_of)
            self._origin = origin
        return self._contents

    def _translated(self, weights: _Stream, contents: Contents, taken: set[str]) -> _Stream:
        """The dense model's stream. `taken` gets the parameters that were loaded past vLLM."""
        for name, tensor in _with_experts_apart(weights):
            if unit := contents.unit_of.get(name):
                contents.check_as_stored(name, tensor)
                if opener := self._opener(unit, name, tensor, contents):
                    yield from self._stand_ins(unit, opener, taken)
            elif match := contents.cache_scales.get(name):
                self._ledger.note(name, self._cache_scales.load(match, tensor))
            elif name not in contents.withheld:
                if self._is_update:
                    contents.check_is_no_new_member(name)
                else:
                    self._ledger.watch(name, tensor)
                yield name, tensor

    def _opener(
        self, unit: Unit, name: str, tensor: torch.Tensor, contents: Contents
    ) -> Callable[[], Checkpoint] | None:
        """Where to read the unit from, once for each load, as soon as it can be read."""
        if not self._is_update:
            return None if unit in self._first_sources else lambda: contents.checkpoint
        pending = self._pending.setdefault(unit, {})
        # Senders reuse their buffers.
        pending[name] = tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        return contents.opener_of(self._pending.pop(unit)) if unit.names <= pending.keys() else None

    def _stand_ins(
        self, unit: Unit, opener: Callable[[], Checkpoint], taken: set[str]
    ) -> Iterator[tuple[str, StandIn]]:
        sources = [Source(dense, opener) for dense in unit.stands_for]
        if not self._is_update:
            self._first_sources[unit] = sources
        for source in sources:
            dense = source.dense
            layer = self._experts_of.get(dense.modules[0])
            # vLLM's loaders slice a stack of experts, and gpt-oss's also reads its bytes.
            if layer and (dense.is_stack or not self._methods[layer].is_routed_by_vllm):
                self._methods[layer].take(source)
                taken.update((f"{layer}.w13_weight", f"{layer}.w2_weight"))
            elif not is_tied_head(dense.name, self._vllm_config):
                dtype = self._vllm_config.model_config.dtype
                yield dense.name, StandIn.of(source, dense.shape, dtype)

    def _finish(self) -> None:
        self._catalog.is_loaded = True
        if self._is_update:
            self._check_update()
        elif self._contents is not None:
            self._is_update = True
            self._check_first_load(self._contents.checkpoint)

    def _check_first_load(self, checkpoint: Checkpoint) -> None:
        sources = [source for unit in self._first_sources.values() for source in unit]
        ledger, self._ledger, self._first_sources = self._ledger, Ledger(), {}
        for source in sources:
            ledger.note(source.dense.name, source.was_packed or source.dense_bytes > 0)
        if not self._is_draft:  # a draft takes only a few tensors of its target's files
            ledger.check(checkpoint, self._model, self._vllm_config)
        if dense := {one.dense.name: one.dense_bytes for one in sources if one.dense_bytes}:
            warnings.warn(
                f"vLLM's model needs {len(dense)} quantized weights in dense form, so they take "
                f"{sum(dense.values()):,} bytes before any cut among ranks: "
                + ", ".join(list(dense)[:4] + ["..."] * (len(dense) > 4)),
                stacklevel=1,
            )

    def _check_update(self) -> None:
        pending, self._pending = self._pending, {}
        failures = [
            f"the update has {min(tensors)}, but not {min(unit.names - tensors.keys())}"
            for unit, tensors in pending.items()
            if not self._is_on_another_rank(unit)
        ]
        for method in self._methods.values():
            try:
                method.check_nothing_is_pending()
            except Error as error:
                failures.append(str(error))
        if failures:
            raise Error(f"an update must bring all of a layer, or none: {failures[0]}")

    def _is_on_another_rank(self, unit: Unit) -> bool:
        """vLLM's filter for expert parallelism leaves out only the codes of such an expert."""
        modules = unit.stands_for[0].modules
        method = self._methods.get(self._experts_of.get(modules[0], ""))
        return method is not None and not any(map(method.holds, modules))


class _EndOfLoading(nn.Module):
    """A last layer that computes nothing, so that vLLM tells us when a load or an update ends."""

    def __init__(self, finish: Callable[[], None]) -> None:
        super().__init__()
        self.quant_method = _FinishingMethod(finish)
        self.register_buffer("progress", torch.zeros(1), persistent=False)
        # A layerwise reload finishes last the layers that have had some, but not all, elements.
        vars(self.progress).update(weight_loader=_copy, weight_loader_numel=2**62)

    def expect(self) -> None:
        progress: Any = self.progress
        progress.weight_loader(progress, torch.zeros(1, device="cpu"))


def _copy(param: torch.Tensor, loaded_weight: torch.Tensor) -> None:
    param.data.copy_(loaded_weight)


class _FinishingMethod(QuantizeMethodBase):  # type: ignore[misc]
    def __init__(self, finish: Callable[[], None]) -> None:
        self._finish = finish

    def create_weights(self, layer: nn.Module) -> None:
        """It has none."""

    def apply(self, layer: nn.Module) -> None:
        """It computes nothing."""

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        self._finish()
