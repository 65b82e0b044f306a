"""Rounds a model block by block, each on the inputs that the rounded blocks before it give."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only
from transformers.utils import logging

from bitkiln._binding.weight import Weight
from bitkiln._errors import naming
from bitkiln.integrations.transformers._request import Scheme
from bitkiln.integrations.transformers.rounding._matrices import Matrix, matrix_of
from bitkiln.integrations.transformers.rounding._passes import Call, Pass
from bitkiln.integrations.transformers.rounding._solver import solve
from bitkiln.integrations.transformers.rounding._statistics import Statistics

_CONTAINERS = (nn.ModuleList, nn.ModuleDict)


@dataclasses.dataclass
class Target:
    """A dense module of the model. Its parameters give only their shapes, and are left alone."""

    name: str
    schemes: dict[str, Scheme]  # by the name of each matrix: the module's own, or an expert's
    read: Callable[[str], Matrix]
    device: torch.device
    dtype: torch.dtype


def calibrate(
    model: nn.Module, targets: list[Target], forwards: Iterable[Callable[[], Any]]
) -> dict[str, Weight]:
    """Each of `forwards` runs the model on a batch. Matrices that are not solved are left out."""
    calibration = _Calibration(model, targets)
    passes = [Pass(forward) for forward in forwards]
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(_evaluating(model))
        for block in calibration.blocks:
            hook = block.register_forward_pre_hook(calibration.hold_back, with_kwargs=True)
            stack.callback(hook.remove)
        for each in passes:
            stack.callback(each.stop)
        calibration.run(passes)
    unseen = [m for target in targets for m in target.schemes if m not in calibration.seen]
    _report(unseen, "had no input from the calibration")
    _report(
        sorted(calibration.seen - calibration.solved.keys()), "had a Hessian that does not factor"
    )
    return calibration.solved


def _report(matrices: list[str], fault: str) -> None:
    if matrices:
        shown = ", ".join(matrices[:6]) + (", …" if len(matrices) > 6 else "")
        warnings.warn(
            f"{len(matrices)} of the model's matrices {fault}, and are rounded without it: {shown}",
            stacklevel=2,
        )


@contextlib.contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def _block_of(model: nn.Module, name: str) -> nn.Module:
    """The outermost numbered module around this one, such as a decoder layer; else itself."""
    module, is_numbered = model, False
    for step in name.split("."):
        module, is_numbered = module.get_submodule(step), is_numbered or step.isdecimal()
        if is_numbered and not isinstance(module, _CONTAINERS):
            break
    return module


class _Calibration:
    def __init__(self, model: nn.Module, targets: list[Target]) -> None:
        self.solved: dict[str, Weight] = {}
        self.seen: set[str] = set()  # the matrices that had inputs
        self._waiting = {model.get_submodule(target.name): target for target in targets}
        self._present: Mapping[nn.Module, Target] = {}
        # A target is a block too, in case the model calls it and not the module around it.
        self.blocks = {module: {module: target} for module, target in self._waiting.items()}
        for module, target in self._waiting.items():
            self.blocks.setdefault(_block_of(model, target.name), {})[module] = target

    def hold_back(self, block: nn.Module, arguments: Any, keywords: Any) -> None:
        """A forward pre-hook, which makes a pass wait until the block has its weights."""
        thread = threading.current_thread()
        if isinstance(thread, Pass) and not self.blocks[block].keys() <= self._present.keys():
            thread.pause(Call(block, arguments, keywords))

    def run(self, passes: list[Pass]) -> None:
        with logging.tqdm(total=len(self._waiting), desc="Calibrating layers") as progress:
            for each in passes:
                each.advance()
            while self._waiting and (calls := {p: p.waiting_at for p in passes if p.waiting_at}):
                block = next(iter(calls.values())).module
                calls = {each: call for each, call in calls.items() if call.module is block}
                with self._with_weights(self.blocks[block]):
                    progress.update(self._solve(block, calls.values()))
                    for each in calls if self._waiting else ():
                        each.advance()

    @contextlib.contextmanager
    def _with_weights(self, targets: Mapping[nn.Module, Target]) -> Iterator[None]:
        """Lends each module parameters of its own, which are rounded as far as they are solved."""
        originals = {module: dict(module._parameters) for module in targets}
        try:
            for module, target in targets.items():
                for leaf, old in list(module.named_parameters(recurse=False)):
                    new = torch.zeros(old.shape, dtype=target.dtype, device=target.device)
                    module._parameters[leaf] = nn.Parameter(new, requires_grad=False)
                for name in target.schemes:
                    for view, value in zip(matrix_of(module, name), target.read(name), strict=True):
                        if view is not None and value is not None:
                            view.copy_(value)
                    self._apply_solution(module, name)
            self._present = targets
            yield
        finally:
            self._present = {}
            for module, parameters in originals.items():
                module._parameters.update(parameters)

    def _apply_solution(self, module: nn.Module, name: str) -> None:
        if name in self.solved:
            view = matrix_of(module, name).weight
            view.copy_(self.solved[name].dequantize(view.dtype))

    def _solve(self, block: nn.Module, calls: Iterable[Call]) -> int:
        """Returns how many modules were new."""
        targets = {m: self._waiting.pop(m) for m in self.blocks[block] if m in self._waiting}
        statistics = Statistics()
        with contextlib.ExitStack() as hooks:
            for module in targets:
                hook = module.register_forward_pre_hook(statistics.observe, with_kwargs=True)
                hooks.callback(hook.remove)
            for call in calls if targets else ():
                # The pass will need its arguments again, and a block may change them in place.
                arguments, keywords = tree_map_only(torch.Tensor, torch.clone, call[1:])
                block(*arguments, **keywords)
        for module, target in targets.items():
            for name, inputs in statistics.take(target.name, module, list(target.schemes)):
                self.seen.add(name)
                with naming(name), torch.autocast(target.device.type, enabled=False):
                    weight = solve(matrix_of(module, name).weight, *inputs, target.schemes[name])
                if weight is not None:
                    self.solved[name] = weight
                    self._apply_solution(module, name)
        return len(targets)
