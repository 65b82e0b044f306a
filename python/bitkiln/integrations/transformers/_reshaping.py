"""Other forms of a weight, with the same values."""

from collections.abc import Sequence
from ctypes import POINTER, c_int32, c_int64, c_void_p

from bitkiln._binding.native import function
from bitkiln._binding.weight import Weight

_select_outputs = function(
    "bitkiln_private_weight_select_outputs", c_void_p, POINTER(c_int32), c_int64, result=c_void_p
)
_generalized = function("bitkiln_private_weight_generalized", c_void_p, c_void_p, result=c_void_p)


def select_outputs(weight: Weight, outputs: Sequence[int]) -> Weight:
    if isinstance(outputs, range):
        return weight.shard(0, outputs.start, outputs.stop)
    return Weight(_select_outputs(weight, (c_int32 * len(outputs))(*outputs), len(outputs)))


def generalized(weight: Weight, other: Weight) -> Weight:
    """With the tables that `other` needs too, so that the two can share a layout."""
    return Weight(_generalized(weight, other))
