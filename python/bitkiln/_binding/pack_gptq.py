import operator
from ctypes import POINTER, c_int32, c_void_p

import torch

from bitkiln._binding.native import function
from bitkiln._binding.views import View, host_tensor, host_view
from bitkiln._errors import Error

_pack = function(
    "bitkiln_pack_gptq", *[POINTER(View)] * 4, c_int32, c_int32, c_void_p, *[POINTER(View)] * 2
)


def pack_gptq(
    weight: torch.Tensor,
    scales: torch.Tensor,
    zeros: torch.Tensor,
    g_idx: torch.Tensor,
    bits: int,
    planar: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Rounds `weight` [N, K] to the grid of `scales` and `zeros` [G, N], and packs it as GPTQ does.

    `g_idx` [K] is each input's group. Returns int32 `qweight` and `qzeros` on the weight's device,
    with the zero points as they are (gptq_v2 or, if `planar`, gptq_p). The work is done on the CPU.
    """
    given = {"weight": weight, "scales": scales, "zeros": zeros, "g_idx": g_idx}
    inputs = [host_view(tensor, name) for name, tensor in given.items()]
    if not hasattr(bits, "__index__") or not 2 <= operator.index(bits) <= 8:
        raise Error(f"bits is {bits!r}; expected 2 to 8")
    for name in ("weight", "scales"):
        if given[name].ndim != 2:
            raise Error(f"{name} has shape {list(given[name].shape)}; expected a matrix")
    channels, columns = weight.shape
    shapes = ((columns * bits + 31) // 32, channels), (len(scales), (channels * bits + 31) // 32)
    qweight, qzeros = (host_tensor(shape, torch.int32) for shape in shapes)
    outputs = host_view(qweight, "qweight"), host_view(qzeros, "qzeros")
    _pack(*inputs, bits, bool(planar), None, *outputs)
    return qweight.to(weight.device), qzeros.to(weight.device)
