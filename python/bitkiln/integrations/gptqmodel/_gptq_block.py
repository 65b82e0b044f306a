"""The inner step of GPTQModel's GPTQ, by bitkiln's own column solver."""

from bitkiln._binding.rounding import solve_columns
from bitkiln.integrations.gptqmodel._defining import define

_SCHEMA = (
    "block_update(Tensor(a!) work, Tensor hinv, Tensor scale, Tensor zero, Tensor column_group, "
    "Tensor(b!) quantized, Tensor(c!) errors, Tensor(d!) losses, int maxq) -> ()"
)


def define_operators(namespace: str) -> None:
    define(namespace, {_SCHEMA: solve_columns})
