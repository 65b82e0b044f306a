from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from bitkiln._binding.weight import gptq_config
from bitkiln._errors import Error
from bitkiln._layout import Options


@dataclasses.dataclass(frozen=True)
class Rounding:
    """How dense weights are quantized as they load."""

    bits: int = 4
    group_size: int = 128
    symmetric: bool = True
    lm_head: bool = False

    @staticmethod
    def parse(settings: Any) -> Rounding:
        known = [field.name for field in dataclasses.fields(Rounding)]
        if not isinstance(settings, Mapping) or not set(settings) <= set(known):
            raise Error(f"quantize is {settings!r}, but must be a dict with keys among {known}")
        return Rounding(**settings)

    def gptq_config(self) -> dict[str, Any]:
        return gptq_config(self.bits, self.group_size, self.symmetric) | {"lm_head": self.lm_head}


@dataclasses.dataclass(frozen=True)
class Request:
    """What the caller of from_pretrained asks of bitkiln."""

    options: Options = dataclasses.field(default_factory=Options)
    fuse: bool = True
    rounding: Rounding | None = None
    rank: int = 0  # among the processes that share each layer
    ranks: int = 1
