"""ExLlamaV2's scratch space, and the operator that turns a weight into a handle."""

import ctypes
import weakref

import torch

from bitkiln._binding.layer_type import LayerType
from bitkiln._binding.native import library_path
from bitkiln._binding.views import DeviceLike
from bitkiln._binding.weight import Weight
from bitkiln._errors import Error
from bitkiln._layout import Options
from bitkiln._nn.packed import wait_for
from bitkiln.integrations.gptqmodel._defining import define
from bitkiln.jit._bridge import InvalidValue

_SLICE_BYTES = 128
_CODES_PER_WORD = 8
_MAKE_SCHEMA = (
    "(Tensor q_weight, Tensor? q_perm, Tensor? q_invperm, Tensor? q_scale, Tensor? q_scale_max, "
    "Tensor? q_groups, Tensor? gptq_qzeros, Tensor? gptq_scales, Tensor? gptq_g_idx, "
    "Tensor temp_dq) -> int"
)
# Comes before the packed bytes, so that no copy of them is taken for a checkpoint's codes. Its
# length keeps them aligned.
_MARK = b"bitkiln q_matrix" * 16

_Optional = torch.Tensor | None


class ScratchSpace:
    """Uninitialised float16 memory, which all of a device's layers share."""

    def __init__(self, scratch_bytes: int, dev: DeviceLike) -> None:
        self.scratch_bytes = scratch_bytes
        self.scratch = torch.empty(scratch_bytes // 2, dtype=torch.float16, device=dev)

    def get_slice(self, size_bytes: int) -> torch.Tensor:
        """At least that many bytes, always from the start."""
        halves = -(-size_bytes // _SLICE_BYTES) * _SLICE_BYTES // 2
        if size_bytes < 0 or halves > len(self.scratch):
            raise InvalidValue(f"cannot take {size_bytes} of {self.scratch_bytes} bytes of scratch")
        return self.scratch[:halves]


def define_operators(namespace: str) -> None:
    suffix = "_awq" if namespace.endswith("_awq") else ""
    define(namespace, {f"make_q_matrix{suffix}{_MAKE_SCHEMA}": _make_q_matrix})


def _make_q_matrix(q_weight: torch.Tensor, *optional: _Optional) -> int:
    """Like the original, this leaves q_weight holding another layout, so no memory is doubled."""
    _, invperm, scale, scale_max, groups, zeros, scales, g_idx, _ = (
        None if tensor is None or tensor.is_meta else tensor for tensor in optional
    )
    if q_weight.dtype != torch.int32 or q_weight.ndim != 2 or q_weight.numel() == 0:
        raise Error(f"q_weight is {q_weight.dtype} {list(q_weight.shape)}, not a matrix of int32")
    codes = q_weight.cpu().contiguous()
    mark = torch.frombuffer(bytearray(_MARK), dtype=torch.uint8)
    if torch.equal(codes.flatten().view(torch.uint8)[: len(mark)], mark):
        raise Error(
            "q_weight has been through make_q_matrix already, and no longer holds its codes"
        )
    if scale_max is not None:
        # The caller has divided the checkpoint's values by 256.
        tensors = {"q_scale": scale, "q_scale_max": scale_max * 256, "q_groups": groups}
        weight = _read(tensors | {"q_weight": codes, "q_invperm": invperm}, quant_method="exl2")
    elif scales is not None and scales.ndim == 2 and len(scales) > 0:
        weight = _read(
            {"qweight": codes, "qzeros": zeros, "scales": scales, "g_idx": g_idx},
            format="gptq_v2",
            bits=4,
            group_size=_group_size(len(codes) * _CODES_PER_WORD, len(scales), g_idx),
            sym=False,
        )
    else:
        raise Error("make_q_matrix needs a matrix of gptq_scales, or EXL2's q_scale_max")

    layer_type = LayerType.of(weight, q_weight.device.type, Options())
    memory = wait_for(torch.cat([mark, layer_type.pack(weight)]).to(q_weight.device))
    handle: int = torch.ops.bitkiln._open_q_matrix(memory[len(mark) :], layer_type.id)
    # The handle owns the memory. q_weight gets it under a second storage, whose end closes it.
    storage = torch.from_dlpack(memory).untyped_storage()  # type: ignore[attr-defined]
    close = ctypes.CDLL(str(library_path("libbitkiln_torch.so"))).bitkiln_private_close_q_matrix
    weakref.finalize(storage, close, ctypes.c_int64(handle)).atexit = False
    with torch.inference_mode(q_weight.is_inference()), torch.no_grad():
        q_weight.set_(storage, 0, q_weight.shape, (q_weight.shape[1], 1))
    return handle


def _read(tensors: dict[str, _Optional], **config: object) -> Weight:
    given = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    return Weight.from_tensors(given, config, "make_q_matrix")


def _group_size(columns: int, groups: int, g_idx: _Optional) -> int:
    """It is not passed. Where a power of two fits, the original takes that."""
    if groups == 1:
        return -1
    if g_idx is not None and g_idx.numel() > 0:
        return int(g_idx.unique(return_counts=True)[1].max())
    even = -(-columns // groups)
    power = 1 << (even - 1).bit_length()
    return power if -(-columns // power) == groups else even
