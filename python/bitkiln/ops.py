"""Operations that quantizers and rotated models need beside the layers."""

from bitkiln._binding.pack_gptq import pack_gptq
from bitkiln._nn.transforms import hadamard, hadamard_rotation, rotate

__all__ = ["hadamard", "hadamard_rotation", "pack_gptq", "rotate"]
