from __future__ import annotations

import dataclasses
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from bitkiln._binding.weight import Weight
from bitkiln._errors import Error
from bitkiln._layout import Options
from bitkiln._tokenizer import read_tokenizer

_SCHEME_KEYS = ["bits", "group_size", "symmetric"]
_KEYS = [*_SCHEME_KEYS, "lm_head", "skip", "overrides", "calibration"]

# Weights that are rounded already, by the names of their layer and of their stored matrix.
Solved = dict[tuple[str, str], Weight]


@dataclasses.dataclass(frozen=True)
class Scheme:
    """How one layer is rounded."""

    bits: int
    group_size: int
    symmetric: bool
    solved: Solved = dataclasses.field(compare=False, repr=False)  # emptied once they are packed

    def round(self, dense: torch.Tensor, bias: torch.Tensor | None) -> Weight:
        return Weight.from_float(dense, bias, self.bits, self.group_size, self.symmetric)


@dataclasses.dataclass(frozen=True)
class Rounding:
    """How a dense model is quantized."""

    bits: int = 4
    group_size: int = 128
    symmetric: bool = True
    lm_head: bool = False
    skip: Sequence[str] = ()
    overrides: Mapping[str, Mapping[str, Any]] | None = None
    calibration: Sequence[Any] | None = None
    tokenizer: Any = None  # for the calibration's texts

    def __post_init__(self) -> None:
        skip = _listed(self.skip or (), "skip", "patterns")
        overrides = {} if self.overrides is None else self.overrides
        if not isinstance(overrides, Mapping):
            raise Error(f"overrides is {overrides!r}, but must be a dict from patterns to settings")
        for pattern in (*skip, *overrides):
            if not isinstance(pattern, str):
                raise Error(f"a pattern must be a string, not {pattern!r}")
        for pattern, changes in overrides.items():
            _check_keys(changes, f"overrides[{pattern!r}]", _SCHEME_KEYS)
        object.__setattr__(self, "skip", skip)
        if self.calibration is not None:
            samples = _listed(self.calibration, "calibration", "texts or of the model's inputs")
            if not samples:
                raise Error("the calibration is empty")
            object.__setattr__(self, "calibration", samples)

    @staticmethod
    def parse(settings: Any) -> Rounding:
        _check_keys(settings, "quantize", _KEYS)
        return Rounding(**settings)

    @property
    def has_texts(self) -> bool:
        return any(isinstance(sample, str) for sample in self.calibration or ())

    def with_tokenizer(self, name: str, **hub: Any) -> Rounding:
        """With that model's tokenizer, if the calibration needs one."""
        tokenizer = read_tokenizer(name, **hub) if self.has_texts else None
        return dataclasses.replace(self, tokenizer=tokenizer)

    def without_samples(self) -> Rounding:
        """For a model to keep, since a pickle of it should not hold the user's texts."""
        return dataclasses.replace(self, calibration=None, tokenizer=None)

    def settings(self) -> dict[str, Any]:
        """As the library takes them."""
        overrides = {key: _plain(changes) for key, changes in (self.overrides or {}).items()}
        usual = _plain({key: getattr(self, key) for key in _SCHEME_KEYS})
        return usual | {"skip": self.skip, "overrides": overrides}


def _check_keys(settings: Any, name: str, known: list[str]) -> None:
    if not isinstance(settings, Mapping):
        raise Error(f"{name} is {settings!r}, but must be a dict with keys among {known}")
    if unknown := [key for key in settings if key not in known]:
        raise Error(f"{name} has the key {unknown[0]!r}, but its keys must be among {known}")


def _listed(values: Any, name: str, what: str) -> tuple[Any, ...]:
    if not isinstance(values, Iterable) or isinstance(values, (str, bytes, Mapping, torch.Tensor)):
        raise Error(f"{name} is a {type(values).__name__}, but must be a list of {what}")
    return tuple(values)


def _plain(scheme: Mapping[str, Any]) -> dict[str, Any]:
    for key, value in scheme.items():
        if key != "symmetric" and not hasattr(value, "__index__"):
            raise Error(f"{key} is {value!r}; expected an integer")
    return {k: bool(v) if k == "symmetric" else operator.index(v) for k, v in scheme.items()}


@dataclasses.dataclass(frozen=True)
class Request:
    """What the caller of from_pretrained asks of bitkiln."""

    options: Options = dataclasses.field(default_factory=Options)
    fuse: bool = True
    rounding: Rounding | None = None
    rank: int = 0  # among the processes that share each layer
    ranks: int = 1
    task: str = ""  # of the adapter that will go on the model
