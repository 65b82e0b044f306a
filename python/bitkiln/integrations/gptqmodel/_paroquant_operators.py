"""ParoQuant's operators, over bitkiln::rotate."""

import torch

from bitkiln._errors import Error
from bitkiln._nn.transforms import rotate
from bitkiln.integrations.gptqmodel._defining import define

_DEFAULT, _TUNED = -1, -2
_CHOICES = {"cta_m": (4, 8, 16), "row_pad": (2, 0)}  # the default first

# bitkiln's kernel plans its own launch, so every choice takes as long, and tuning times nothing.
_tuned: set[tuple[object, ...]] = set()


def define_operators(namespace: str) -> None:
    define(
        namespace,
        {
            "rotate(Tensor x, Tensor idx_ij, Tensor theta, Tensor? scales=None, "
            "int group_size=128, int cta_m=-1, int row_pad=-1, int reverse=0) -> Tensor": _rotate,
            "grad_theta(Tensor rot, Tensor grad, Tensor idx_i, Tensor idx_j, Tensor sin_t, "
            "Tensor cos_t) -> Tensor": _grad_theta,
            "launch_config(Tensor x, int krot=8, bool has_scale=True, int group_size=128, "
            "int cta_m=-1, int row_pad=-1) -> int[]": _launch_config,
            "clear_autotune_cache() -> ()": lambda: _tuned.clear(),
            "autotune_cache_size() -> int": lambda: len(_tuned),
        },
    )


def _rotate(
    x: torch.Tensor,
    pairs: torch.Tensor,
    theta: torch.Tensor,
    scales: torch.Tensor | None = None,
    group_size: int = 128,
    _cta_m: int = _DEFAULT,
    _row_pad: int = _DEFAULT,
    reverse: int = 0,
) -> torch.Tensor:
    if reverse:
        pairs, theta = pairs.flip(0), -theta.flip(0)
    with torch.no_grad():
        return rotate(
            x, pairs, theta, None if scales is None or not scales.numel() else scales, group_size
        )


def _grad_theta(
    rotated: torch.Tensor,
    gradient: torch.Tensor,
    first: torch.Tensor,
    second: torch.Tensor,
    sines: torch.Tensor,
    cosines: torch.Tensor,
) -> torch.Tensor:
    """By the angles of one round, given its input and the gradient at its output."""
    x, g = (torch.complex(each[:, first], each[:, second]) for each in (rotated, gradient))
    product = (g.conj() * x).sum(0)
    return product.imag * cosines - product.real * sines


def _launch_config(
    x: torch.Tensor,
    krot: int = 8,
    has_scale: bool = True,
    group_size: int = 128,
    cta_m: int = _DEFAULT,
    row_pad: int = _DEFAULT,
) -> list[int]:
    resolved = []
    for (name, choices), asked in zip(_CHOICES.items(), (cta_m, row_pad), strict=True):
        if asked not in (*choices, _DEFAULT, _TUNED):
            raise Error(f"{name} is {asked}, not one of {sorted((*choices, _DEFAULT, _TUNED))}")
        resolved.append(asked if asked in choices else choices[0])
    if _TUNED in (cta_m, row_pad):
        _tuned.add((x.device, x.dtype, x.numel(), x.shape[-1:], krot, has_scale, group_size))
    return resolved
