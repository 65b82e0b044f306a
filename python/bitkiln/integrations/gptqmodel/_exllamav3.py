"""The operators of EXL3 that are a few of torch's. src/core/trellis.hpp describes a tile."""

import math

import torch

from bitkiln._errors import Error
from bitkiln._nn.transforms import hadamard
from bitkiln.integrations.gptqmodel._defining import define, expect

_BLOCK = 128
_STATES = 256
_STATE_BITS = 16
_FLOATS = torch.float16, torch.float32


def define_operators(namespace: str) -> None:
    define(
        namespace,
        {
            "had_paley(Tensor(a!) h) -> ()": _had_paley,
            "had_paley2(Tensor(a!) h) -> ()": _had_paley2,
            "pack_trellis(Tensor(a!) packed, Tensor unpacked, int K) -> ()": _pack_trellis,
            "unpack_trellis(Tensor(a!) unpacked, Tensor packed, int K) -> ()": _unpack_trellis,
            "pack_signs(Tensor(a!) packed, Tensor unpacked) -> ()": _pack_signs,
            "had_r_128(Tensor input, Tensor(a!) output, Tensor? pre_scale, Tensor? post_scale, "
            "float scale) -> ()": _had_r_128,
            "hgemm(Tensor a, Tensor b, Tensor(a!) c) -> ()": _hgemm,
        },
    )


def _paley_core(h: torch.Tensor, block: int) -> torch.Tensor:
    """Ones, but for -1 at [i + 1, j + 1] where i - j is not a square modulo the prime."""
    order = len(h) if h.ndim else 0
    expect("h", h, (order, order), *_FLOATS)
    prime, remainder = order // block - 1, 3 if block == 1 else 1
    composite = prime < 2 or any(prime % factor == 0 for factor in range(2, math.isqrt(prime) + 1))
    if order % block != 0 or composite or prime % 4 != remainder:
        raise Error(f"h has order {order}, not {block} (p + 1) for a prime p = 4 i + {remainder}")
    numbers = torch.arange(prime, device=h.device)
    characters = h.new_full((prime,), -1).index_fill(0, numbers * numbers % prime, 1)
    return torch.nn.functional.pad(characters[numbers[:, None] - numbers], (1, 0, 1, 0), value=1)


def _had_paley(h: torch.Tensor) -> None:
    h.copy_(_paley_core(h, 1))
    h[1:, 0] = -1


def _had_paley2(h: torch.Tensor) -> None:
    core = _paley_core(h, 2).fill_diagonal_(0)
    diagonal = torch.kron(torch.eye(len(core)).to(h), h.new_tensor([[1, -1], [-1, -1]]))
    h.copy_(torch.kron(core, h.new_tensor([[1, 1], [1, -1]])) + diagonal)


def _check_tiles(packed: torch.Tensor, unpacked: torch.Tensor, bits: int) -> None:
    if not 1 <= bits <= 8:
        raise Error(f"K is {bits}, but codes have 1 to 8 bits")
    expect("unpacked", unpacked, (*unpacked.shape[:-1], _STATES), torch.int16)
    expect("packed", packed, (*unpacked.shape[:-1], _STATES * bits // 16), torch.int16)


def _recut(fields: torch.Tensor, bits: int, new_bits: int) -> torch.Tensor:
    """The same string of bits in fields of another width, each from its top bit down."""
    run = math.lcm(bits, new_bits)  # at most 56
    numbers = torch.zeros(len(fields) * bits // run, dtype=torch.int64, device=fields.device)
    for field in fields.view(-1, run // bits).unbind(1):
        numbers = numbers << bits | field & (1 << bits) - 1
    shifts = range(run - new_bits, -1, -new_bits)
    parts = [(numbers >> shift & (1 << new_bits) - 1).to(torch.uint8) for shift in shifts]
    return torch.stack(parts, 1).flatten()


def _swap_bytes_of_words(stream: torch.Tensor) -> torch.Tensor:
    return stream.view(-1, 4).flip(1).flatten()


def _pack_trellis(packed: torch.Tensor, unpacked: torch.Tensor, bits: int) -> None:
    _check_tiles(packed, unpacked, bits)
    stream = _recut(unpacked.contiguous().view(-1), bits, 8)
    packed.copy_(_swap_bytes_of_words(stream).view(torch.int16).view(packed.shape))


def _unpack_trellis(unpacked: torch.Tensor, packed: torch.Tensor, bits: int) -> None:
    _check_tiles(packed, unpacked, bits)
    stream = _swap_bytes_of_words(packed.contiguous().view(torch.uint8))
    codes = _recut(stream, 8, bits).view(unpacked.shape).short()
    unpacked.zero_()
    for back in range(-(-_STATE_BITS // bits)):
        unpacked |= codes.roll(back, -1) << back * bits


def _pack_signs(packed: torch.Tensor, unpacked: torch.Tensor) -> None:
    expect("packed", packed, packed.shape, torch.int16)
    expect("unpacked", unpacked.flatten(), (16 * packed.numel(),), *_FLOATS)
    signs = unpacked.signbit().reshape(*packed.shape, 16).int()
    packed.copy_((signs << torch.arange(16, device=signs.device)).sum(-1))


def _had_r_128(
    rows: torch.Tensor,
    output: torch.Tensor,
    pre_scale: torch.Tensor | None,
    post_scale: torch.Tensor | None,
    scale: float,
) -> None:
    if rows.ndim != 2 or rows.shape[1] % _BLOCK != 0:
        raise Error(f"input has shape {list(rows.shape)}, not rows of whole blocks of {_BLOCK}")
    expect("output", output, rows.shape, *_FLOATS)
    for name, scales in (("pre_scale", pre_scale), ("post_scale", post_scale)):
        if scales is not None:
            expect(name, scales.flatten(), rows.shape[1:], *_FLOATS)
    wide = rows.detach().float()
    if pre_scale is not None:
        wide = wide * pre_scale.flatten()
    wide = hadamard(wide.reshape(-1, _BLOCK), scale / _BLOCK**0.5).view(rows.shape)
    if post_scale is None:
        output.copy_(wide)
    else:
        torch.mul(wide, post_scale.flatten(), out=output)


def _hgemm(a: torch.Tensor, b: torch.Tensor, c: torch.Tensor) -> None:
    expect("c", c, (*a.shape[:-1], *b.shape[-1:]), *_FLOATS)
    c.copy_(a.to(c.dtype) @ b.to(c.dtype))
