"""The native decoder: a language model as plain data, whose steps the library runs.

The descriptions borrow their tensors, which must be contiguous and on one device. Activations and
dense weights have the embedding's dtype; biases, norms and other vectors may have any float type.
src/backend/step_ops.hpp defines each operation. A *slot* is a token's index in its sequence, with
any padding on the left counted.
"""

from __future__ import annotations

import ctypes
import dataclasses
import functools
import json
from collections.abc import Sequence
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_void_p
from typing import Any

import torch
from torch import Tensor

from bitkiln._binding.layer_type import WarmCounts
from bitkiln._binding.machine import offer_nvrtc_of_wheels
from bitkiln._binding.native import Handle, function
from bitkiln._binding.threads import torch_threads
from bitkiln._binding.views import DEVICE_TYPES, dtype_code
from bitkiln._errors import Error

# A KeyValueCache holds a multiple of this many slots.
CACHE_GRAIN = 64


@dataclasses.dataclass(frozen=True)
class Matrix:
    weight: Tensor  # packed bytes, [experts, bytes] for a stack; or dense [outputs, inputs]
    layer_type: int | None = None  # the id of a packed weight's LayerType
    bias: Tensor | None = None


@dataclasses.dataclass(frozen=True)
class MixedStacks:
    """One projection of experts that differ in format. Each expert is in one of the stacks."""

    stacks: tuple[Matrix, ...]
    places: Tensor  # int64 [stacks, experts + 1]: each expert's place in each stack, or -1


@dataclasses.dataclass(frozen=True)
class PackedEmbedding:
    matrix: Matrix
    dtype: torch.dtype  # of its rows
    shape: tuple[int, int]

    @property
    def device(self) -> torch.device:
        return self.matrix.weight.device


@dataclasses.dataclass(frozen=True)
class Norm:
    """x / sqrt(mean(x²) + epsilon) · (offset + weight)."""

    weight: Tensor
    epsilon: float
    offset: float = 0.0


@dataclasses.dataclass(frozen=True)
class Attention:
    inputs: tuple[Matrix, ...]  # their outputs, side by side, are the queries, keys and values
    output: Matrix
    heads: int
    key_heads: int
    head_dim: int
    scale: float
    rotary: int | None = 0  # an index into State.rotary
    window: int = 0  # a query sees this many keys, its own included; 0 for all
    soft_cap: float = 0.0
    sinks: Tensor | None = None  # [heads]
    query_norm: Norm | None = None  # of each head, before the rotation
    key_norm: Norm | None = None
    gated: bool = False  # each query head is followed by gates for its output


@dataclasses.dataclass(frozen=True)
class DeltaRule:
    inputs: tuple[Matrix, ...]  # their outputs, side by side, are qkv, z, b and a
    output: Matrix
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    convolution: Tensor  # [channels of qkv, 1, taps], followed by SiLU
    a_log: Tensor
    dt_bias: Tensor
    norm: Norm  # of each head's output, which silu(z) then multiplies


@dataclasses.dataclass(frozen=True)
class Mlp:
    # Their outputs, side by side, are the gates and the ups. Only experts may be mixed.
    inputs: tuple[Matrix | MixedStacks, ...]
    output: Matrix | MixedStacks
    activation: str = "silu"  # or gelu, gelu_tanh, relu, clamped_swiglu
    alpha: float = 0.0  # these two are clamped_swiglu's
    limit: float = 0.0
    alternates: bool = False  # one input gives a gate, its up, the next gate, and so on


@dataclasses.dataclass(frozen=True)
class Mixture:
    router: Matrix
    top_k: int
    renormalizes: bool  # the softmax is over the chosen experts, and not over all
    experts: Mlp  # of packed stacks
    shared: Mlp | None = None
    shared_gate: Matrix | None = None  # its sigmoid multiplies the shared expert


@dataclasses.dataclass(frozen=True)
class Branch:
    """residual += scale · after(body(before(residual)))."""

    before: Norm
    body: Attention | DeltaRule | Mlp | Mixture
    after: Norm | None = None
    scale: float = 1.0


@dataclasses.dataclass(frozen=True)
class Block:
    mixer: Branch  # of Attention or DeltaRule
    mlp: Branch  # of Mlp or Mixture


@dataclasses.dataclass(frozen=True)
class Model:
    embedding: Tensor | PackedEmbedding
    blocks: tuple[Block, ...]
    norm: Norm
    head: Matrix
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float = 0.0  # after the scale


@dataclasses.dataclass(frozen=True)
class KeyValueCache:
    """Slot s lies at s % capacity, so a layer with a window needs only window + tokens - 1 places
    for steps of `tokens`. Places that hold no visible slot are never used, whatever they hold."""

    keys: Tensor  # [batch, key_heads, capacity, head_dim]
    values: Tensor


@dataclasses.dataclass(frozen=True)
class DeltaRuleCache:
    """Both start as zeros."""

    # [batch, value_heads, taps - 1, 2 * key_dim + value_dim]: each value head's latest q, k and v
    # before the convolution, oldest first.
    history: Tensor
    state: Tensor  # float32 [batch, value_heads, key_dim, value_dim]


@dataclasses.dataclass(frozen=True)
class State:
    """A batch of sequences. A step past the end of these tensors gives wrong numbers."""

    tokens: Tensor  # int64 [batch, slots]: steps read theirs here, and samplers write the next
    lengths: Tensor  # int32 [batch]: the slots that the caches have seen; steps advance it
    starts: Tensor  # int32 [batch]: the slots before this one are padding
    # float32 [1 or batch, slots, width]: width / 2 cosines, then as many sines, which rotate a
    # head's entries i and i + width / 2.
    rotary: tuple[Tensor, ...]
    caches: tuple[KeyValueCache | DeltaRuleCache, ...]  # one for each block

    @functools.cached_property
    def _json(self) -> str:
        return _as_json(self, self.tokens.device)


@dataclasses.dataclass(frozen=True)
class Sampler:
    """Greedy without noise. Otherwise Transformers' filters apply in this order, and the token is
    the one that torch.multinomial would draw if `noise.exponential_()` came before each step."""

    noise: Tensor | None = None  # float32 [batch, vocabulary]
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    finished: Tensor | None = None  # int32 [batch]: those that are not 0 get the pad token
    end_tokens: Tensor | None = None  # int64 [count]: drawing one sets `finished`
    pad_token: int = 0


# Stands for the address of a tensor on the meta device, since 0 would mean that there is none.
_OUTLINE_ADDRESS = 256

_Allocate = ctypes.CFUNCTYPE(c_void_p, c_int64)

_new_decoder = function("bitkiln_private_decoder_new", c_char_p, c_int32, c_int32, result=c_void_p)
_warm = function(
    "bitkiln_private_decoder_warm", c_void_p, POINTER(c_int64), c_int64, c_char_p, result=WarmCounts
)
_new_step = function(
    "bitkiln_private_step_new", c_void_p, c_char_p, c_char_p, _Allocate, result=c_void_p
)
_run_step = function("bitkiln_private_step_run", c_void_p, c_void_p, c_void_p)
_describe_step = function("bitkiln_private_step_describe", c_void_p, result=c_char_p)


def _as_json(description: Any, device: torch.device, found: list[Tensor] | None = None) -> str:
    def plain(value: Any) -> dict[str, Any] | int:
        if isinstance(value, torch.dtype):
            return dtype_code(value)
        if not isinstance(value, Tensor):
            return {"type": type(value).__name__, **vars(value)}
        if value.device != device or not value.is_contiguous():
            raise Error(
                f"the decoder takes contiguous tensors on {device}, not one of shape "
                f"{list(value.shape)} and strides {value.stride()} on {value.device}"
            )
        if found is not None:
            found.append(value)
        address = _OUTLINE_ADDRESS if value.is_meta else value.data_ptr()
        return {"address": address, "dtype": dtype_code(value.dtype), "shape": value.shape}

    return json.dumps(description, default=plain, allow_nan=False)


class Decoder(Handle):
    """A Model that the library has checked. Any number of threads may make steps of one.

    A model on the meta device, with layer types for a GPU, can only be warmed.
    """

    def __init__(self, model: Model) -> None:
        self.model, self.device = model, model.embedding.device
        self.has_run = False
        kind = "cuda" if self.device.type == "meta" else self.device.type
        if kind == "cuda":
            offer_nvrtc_of_wheels()
        place = DEVICE_TYPES[kind], self.device.index or 0
        self._tensors: list[Tensor] = []
        pointer = _new_decoder(_as_json(model, self.device, self._tensors), *place)
        self._addresses = list(map(Tensor.data_ptr, self._tensors))
        super().__init__(pointer, "bitkiln_private_decoder_free")

    @property
    def is_intact(self) -> bool:
        """Whether every tensor still has the memory that the library was told of."""
        return self._addresses == list(map(Tensor.data_ptr, self._tensors))

    def warm(self, arch: str, rotary_widths: Sequence[int]) -> tuple[int, int]:
        """Fills the cache for `arch`; returns the numbers of kernels compiled and found."""
        widths = (c_int64 * len(rotary_widths))(*rotary_widths)
        counts = _warm(self, widths, len(widths), arch)
        return counts.compiled, counts.cached


class Step(Handle):
    """Gives each sequence the next `tokens` of state.tokens, or these `embeddings` in their place.

    It writes the logits after each sequence's last token into `scores`, float32 [batch,
    vocabulary], and a sampler then appends a token. A step of 0 tokens only samples from `scores`.
    Making a step compiles what it needs, and the Error for one that this device has no kernels for
    names the size or setting. It may run again and again, on one thread at a time.
    """

    def __init__(
        self,
        decoder: Decoder,
        state: State,
        tokens: int = 1,
        *,
        embeddings: Tensor | None = None,
        scores: Tensor | None = None,
        sampler: Sampler | None = None,
    ) -> None:
        self._device = device = decoder.device
        if device.type == "meta":
            raise Error("a model on the meta device cannot run")
        if state.tokens.device != device:
            raise Error(f"the state is on {state.tokens.device}, but the decoder is on {device}")
        request = {"tokens": tokens, "embeddings": embeddings, "scores": scores, "sampler": sampler}
        workspaces: list[Tensor] = []
        failures: list[BaseException] = []

        def allocate(count: int) -> int | None:
            try:
                workspaces.append(torch.empty(count + 256, dtype=torch.uint8, device=device))
            except BaseException as failure:  # ctypes would drop it
                failures.append(failure)
                return None
            return -(-workspaces[-1].data_ptr() // 256) * 256

        texts = state._json, _as_json(request, device)
        try:
            pointer = _new_step(decoder, *texts, _Allocate(allocate))
        except Error:
            if failures:
                raise failures[0] from None
            raise
        super().__init__(pointer, "bitkiln_private_step_free")
        self._decoder, self._borrowed = decoder, (state, request, workspaces)

    def run(self) -> None:
        """On a GPU, this queues the step on the current stream and does not wait."""
        self._decoder.has_run = True
        if self._device.type == "cuda":
            _run_step(self, None, torch.cuda.current_stream(self._device).cuda_stream)
        else:
            _run_step(self, torch_threads(), None)

    def describe(self) -> str:
        """A line for each kernel."""
        return str(_describe_step(self))
