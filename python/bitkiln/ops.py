"""Operations that quantizers and rotated models need beside the layers."""

from bitkiln._pack_gptq import pack_gptq

__all__ = ["pack_gptq"]
