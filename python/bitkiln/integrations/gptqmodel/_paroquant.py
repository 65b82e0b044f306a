"""ParoQuant's rotations, under the names that GPTQModel has for them."""

import torch

from bitkiln import extensions
from bitkiln._binding.views import DeviceLike
from bitkiln._nn.transforms import rotate
from bitkiln.integrations.gptqmodel._availability import clear
from bitkiln.jit._bridge import InvalidValue


def _group(group_size: int, in_features: int) -> int:
    size = in_features if group_size == -1 else group_size
    if size <= 0 or size % 2 != 0 or in_features % size != 0:
        raise InvalidValue(
            f"group_size is {group_size}, but must be even and divide the {in_features} inputs"
        )
    return size


def build_identity_rotation_buffers(
    *,
    in_features: int,
    group_size: int,
    krot: int,
    device: DeviceLike | None = None,
    dtype: torch.dtype = torch.float16,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The pairs, angles and channel scales of `krot` rounds that change nothing."""
    size = _group(group_size, in_features)
    if krot <= 0:
        raise InvalidValue(f"krot is {krot}, but must be positive")
    return (
        torch.arange(size, dtype=torch.int16, device=device).repeat(krot, in_features // size),
        torch.zeros(krot, in_features // 2, dtype=dtype, device=device),
        torch.ones(1, in_features, dtype=dtype, device=device),
    )


def is_identity_rotation(theta: torch.Tensor | None, channel_scales: torch.Tensor | None) -> bool:
    turns = theta is not None and bool(theta.any())
    return not turns and (channel_scales is None or bool((channel_scales == 1).all()))


def apply_paroquant_rotation(
    x: torch.Tensor,
    pairs: torch.Tensor,
    theta: torch.Tensor,
    scales: torch.Tensor | None = None,
    group_size: int = 128,
) -> torch.Tensor:
    """bitkiln.ops.rotate, which is differentiable and takes any group size on any device."""
    return rotate(x, pairs, theta, scales, _group(group_size, x.shape[-1]))


apply_paroquant_rotation_autograd = apply_paroquant_rotation


def prewarm_paroquant_rotation_extension(
    *, fused_rotation: bool, group_size: int, krot: int, device: DeviceLike | None = None
) -> bool:
    """Loads the extension if GPTQModel would use it for such rotations."""
    on_gpu = device is None or torch.device(device).type == "cuda"
    wanted = fused_rotation and group_size == 128 and krot in (1, 8) and on_gpu
    return wanted and extensions.is_available("paroquant")


def clear_paroquant_rotation_autotune_cache() -> None:
    """Loads nothing."""
    if hasattr(torch.ops.gptqmodel_paroquant, "clear_autotune_cache"):
        torch.ops.gptqmodel_paroquant.clear_autotune_cache()


def clear_paroquant_rotation_extension_cache() -> None:
    clear_paroquant_rotation_autotune_cache()
    clear("paroquant")
