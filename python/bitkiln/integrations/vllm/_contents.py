"""Which tensors of a checkpoint are read together, in the first load and in an update."""

from __future__ import annotations

import dataclasses
import functools
import json
import tempfile
from collections.abc import Callable, Container
from pathlib import Path

import torch
from safetensors.torch import save_file

from bitkiln._checkpoint import Checkpoint
from bitkiln._errors import Error
from bitkiln.integrations.vllm._cache_scales import stored_scales
from bitkiln.integrations.vllm._sinks import DenseTensor


@dataclasses.dataclass(eq=False)
class Unit:
    """A module's tensors, or those of a block's stacks, which tell each other's orientation."""

    names: set[str] = dataclasses.field(default_factory=set)
    stands_for: list[DenseTensor] = dataclasses.field(default_factory=list)


class Contents:
    def __init__(self, checkpoint: Checkpoint, packed_experts: Container[str]) -> None:
        """vLLM loads every bias itself, but for those of `packed_experts`."""
        self.checkpoint = checkpoint
        self._modules, self._stored = set(checkpoint.modules), set(checkpoint._tensor_names())
        self.cache_scales = stored_scales(checkpoint)
        self.unit_of: dict[str, Unit] = {}
        self.withheld = set(
            checkpoint._transform_tensors()
        )  # from vLLM, as activations' scales are
        # An update may come after the files have gone.
        if checkpoint._gguf_file:
            self._model_config = json.dumps(checkpoint._gguf_model_config()).encode()
        else:
            self._model_config = Path(checkpoint._path, "config.json").read_bytes()

        modules_of: dict[str, dict[int, str]] = {}
        for module in checkpoint.modules:
            place = checkpoint._place(module)
            modules_of.setdefault(place.dense_name, {})[place.expert] = module
        units: dict[str, Unit] = {}
        for by_expert in modules_of.values():
            modules = [by_expert[expert] for expert in sorted(by_expert)]
            dense = self._dense_tensor(modules)
            owner = modules[0].rsplit(".", 2)[0] if dense.is_stack else modules[0]
            unit = units.setdefault(owner, Unit())
            unit.stands_for.append(dense)
            self._add_tensors(unit, modules[0], modules[0] in packed_experts)

    def check_as_stored(self, name: str, tensor: torch.Tensor) -> None:
        stored = self.checkpoint._outline(name)
        if (tensor.dtype, tensor.shape) != (stored.dtype, stored.shape):
            raise Error(
                f"{name} is {tensor.dtype} {list(tensor.shape)}, but {self.checkpoint._path} has "
                f"it as {stored.dtype} {list(stored.shape)}; new weights must be quantized alike"
            )

    def check_is_no_new_member(self, name: str) -> None:
        """vLLM would drop a g_idx, say, that the first checkpoint's module did not have."""
        module, _, leaf = name.rpartition(".")
        if module not in self._modules or leaf in ("weight", "bias") or name in self._stored:
            return
        raise Error(f"{self.checkpoint._path} has no {name}; new weights must be quantized alike")

    def opener_of(self, tensors: dict[str, torch.Tensor]) -> Callable[[], Checkpoint]:
        """For a checkpoint like this one, of only these tensors.

        They pass through a file, so that they are read exactly as stored ones are: the model's
        config, and tensors of other modules, can take part in that.
        """

        @functools.cache
        def open_them() -> Checkpoint:
            with tempfile.TemporaryDirectory(prefix="bitkiln-update-") as directory:
                Path(directory, "config.json").write_bytes(self._model_config)
                if config := self.checkpoint.config:
                    Path(directory, "quantize_config.json").write_text(json.dumps(config))
                save_file(tensors, Path(directory, "model.safetensors"))
                tensors.clear()
                return Checkpoint(directory)  # its mapping outlives the file

        return open_them

    def _dense_tensor(self, modules: list[str]) -> DenseTensor:
        place, summary = self.checkpoint._place(modules[0]), self.checkpoint._summary(modules[0])
        shape: tuple[int, ...] = (summary.out_features, summary.in_features)
        shape = shape[::-1] if place.is_transposed else shape
        return DenseTensor(
            place.dense_name,
            (place.experts, *shape) if place.experts else shape,
            modules,
            place.is_transposed,
            place.dense_name in self.checkpoint._tensor_names(modules[0]),
        )

    def _add_tensors(self, unit: Unit, module: str, has_own_bias: bool) -> None:
        names = self.checkpoint._tensor_names(module)
        # The list of unused tensors has q_scale for attention's sake, but EXL2 reads its own.
        needed = {name.removesuffix("_max") for name in names if name.endswith(".q_scale_max")}
        for name in names:
            if name in self.cache_scales or (name.endswith("bias") and not has_own_bias):
                continue
            # Only the last word is asked about: a draft model does use its speculative layers.
            if self.checkpoint._may_stay_unused(name.rpartition(".")[2]) and name not in needed:
                self.withheld.add(name)
            else:
                unit.names.add(name)
                self.unit_of[name] = unit
