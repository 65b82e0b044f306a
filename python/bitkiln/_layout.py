"""The options that a packed layout depends on. Pickled models refer to them by this module."""

import dataclasses

from bitkiln._errors import Error

ACTIVATIONS = ("exact", "int8", "fp8")


@dataclasses.dataclass(frozen=True)
class Options:
    activations: str = "exact"
    batch_invariant: bool = False
    # The outputs are an MLP's gates, then its ups. This changes only how a GPU packs them.
    gate_and_up: bool = False

    def __post_init__(self) -> None:
        if self.activations not in ACTIVATIONS:
            raise Error(f"activations is {self.activations!r}, not one of {ACTIVATIONS}")
        if self.batch_invariant not in (True, False):
            raise Error(f"batch_invariant is {self.batch_invariant!r}, not True or False")
