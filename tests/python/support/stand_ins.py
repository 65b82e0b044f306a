"""The operators that stand in for GPTQModel's, and weights as its layers hand them over."""

import torch

from bitkiln.integrations.gptqmodel import scalar_types
from bitkiln.integrations.gptqmodel._catalog import CATALOG, StandIn
from layers import pack_words


def operators(name):
    """Past the check for a GPU, since the adapters run on a CPU too."""
    return StandIn(CATALOG[name]).namespace_object()


def in_runs_of_64(table):
    return table.reshape(-1, 8, 8).transpose(1, 2).reshape(table.shape)


def in_runs_of_32(table):
    return table.reshape(-1, 4, 4, 2).transpose(1, 2).reshape(table.shape)


def evens_first(fields, bits):
    return pack_words(fields.unflatten(1, (-1, 16 // bits, 2)).transpose(2, 3).flatten(1), bits)


class Integers:
    """Random codes [K, N], with scales and zero points [G, N]."""

    def __init__(
        self,
        device,
        k=512,
        n=128,
        bits=4,
        group_size=128,
        symmetric=True,
        act_order=False,
        dtype=torch.float16,
    ):
        self.device, self.k, self.n, self.bits, self.dtype = device, k, n, bits, dtype
        self.group_size, self.symmetric = group_size, symmetric
        self.g_idx = torch.arange(k) // (k if group_size == -1 else group_size)
        self.g_idx = self.g_idx[torch.randperm(k)] if act_order else self.g_idx
        self.perm = self.g_idx.argsort().int().to(device) if act_order else None
        groups = int(self.g_idx.max()) + 1
        self.codes = torch.randint(0, 2**bits, (k, n))
        self.zeros = torch.randint(0, 2**bits, (groups, n))
        if symmetric:
            self.zeros.fill_(2 ** (bits - 1))
        self.scales = ((torch.rand(groups, n) + 0.5) / (2**bits * k**0.5)).to(device, dtype)
        kinds = {4: "uint4b8", 8: "uint8b128"} if symmetric else {4: "uint4", 8: "uint8"}
        self.type_id = getattr(scalar_types, kinds[bits]).id

    def gptq_words(self):
        return pack_words(self.codes.T, self.bits).T.contiguous().to(self.device)

    def awq_words(self, fields):
        return evens_first(fields, self.bits).to(self.device)

    def weight(self, bias=None, offsets=None):
        """With `offsets`, they and the constant `bias` take the place of the zero points."""
        scales = self.scales.double().cpu()[self.g_idx]
        if offsets is None:
            return (self.codes - self.zeros[self.g_idx]) * scales
        return (self.codes - bias) * scales + offsets.double().cpu()[self.g_idx]

    def inputs(self):
        """For each of the kernels' engines."""
        return [torch.randn(rows, self.k).to(self.device, self.dtype) for rows in (1, 40, 150)]


class Marlin:
    def __init__(self, weight, bias=None):
        self.weight = w = weight
        name = "fp16" if w.dtype == torch.float16 else "bf16"
        self.gemm = getattr(operators(f"marlin_{name}"), f"gptq_marlin_gemm_{name}")
        packer = operators("marlin_fp16")
        empty = torch.empty(0, dtype=torch.int32, device=w.device)
        perm = empty if w.perm is None else w.perm
        if w.symmetric:
            words, zeros = packer.gptq_marlin_repack(w.gptq_words(), perm, w.k, w.n, w.bits), empty
        else:
            words = packer.awq_marlin_repack(w.awq_words(w.codes), w.k, w.n, w.bits)
            zeros = w.awq_words(in_runs_of_64(w.zeros))
        self.arguments = {
            "c": None,
            "b_q_weight": words,
            "b_bias": None if bias is None else in_runs_of_32(bias),
            "b_scales": (in_runs_of_64 if len(w.scales) > 1 else in_runs_of_32)(w.scales),
            "global_scale": None,
            "b_zeros": zeros,
            "g_idx": empty if w.perm is None else w.g_idx.int().to(w.device)[perm],
            "perm": perm,
            "workspace": empty,
            "b_q_type_id": w.type_id,
            "size_n": w.n,
            "size_k": w.k,
        }

    def __call__(self, a, **changes):
        return self.gemm(a, **{"size_m": len(a)} | self.arguments | changes)
