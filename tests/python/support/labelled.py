"""Layers as Quark stores them, and as compressed-tensors does with Hadamard transforms."""

import torch

from layers import Stored, pack_awq
from models import read_tensors, rewrite, write_pair


def quark_scheme(dtype, qscheme, **more):
    axis = {"per_channel": 0, "per_group": -1}.get(qscheme)
    return {"weight": {"dtype": dtype, "qscheme": qscheme, "ch_axis": axis, **more}}


def quark_config(scheme, **more):
    export = {"pack_method": "reorder", "weight_format": "real_quantized"}
    return {"quant_method": "quark", "global_quant_config": scheme, "export": export} | more


def quark_int4(k, n, group_size=32):
    codes, zeros = torch.randint(-8, 8, (k, n)), torch.randint(-2, 2, (k // group_size, n))
    scales = (torch.rand(len(zeros), n) + 0.5) / (6 * k**0.5)
    tensors = {"weight": pack_awq(codes & 15), "weight_zero_point": pack_awq(zeros & 15)}
    weight = (codes.view(-1, group_size, n) - zeros[:, None]) * scales[:, None]
    config = quark_config(quark_scheme("int4", "per_group", group_size=group_size))
    return Stored(tensors | {"weight_scale": scales}, config, weight.view(k, n).T)


def sylvester(size):
    pair = torch.tensor([[1.0, 1], [1, -1]])
    return pair if size == 2 else torch.kron(pair, sylvester(size // 2))


def transform_scheme(*locations, kind="random-hadamard", targets="Linear", **more):
    places = [
        {"targets": [targets], "ignore": ["lm_head"], "location": at, "inverse": at == "output"}
        for at in locations
    ]
    return {"type": kind, "head_dim": 64, "apply": places} | more


def write_transformed(root, family="llama", **settings):
    """Random transforms on both sides of each layer. Only the first layer stores the matrices."""
    before, after = (torch.randn(64, 1).sign() * sylvester(64) for _ in range(2))

    def make(name, k, n):
        codes = torch.randint(-127, 128, (n, k), dtype=torch.int8)
        scales = (torch.rand(n, 1) + 0.5) / (80 * k**0.5)
        left, right = (torch.block_diag(*[m / 8] * (s // 64)) for m, s in ((after, n), (before, k)))
        weight = left @ (codes * scales) @ right.T
        return Stored({"weight": codes, "weight_scale": scales}, {}, weight)

    group = {"targets": ["Linear"], "weights": {"num_bits": 8, "strategy": "channel"}}
    schemes = {"u": transform_scheme("output"), "v": transform_scheme("input", "weight_input")}
    config = {"quant_method": "compressed-tensors", "config_groups": {"all": group}}
    config |= {"ignore": ["lm_head"], "transform_config": {"config_groups": schemes}}
    quantized, twin = write_pair(root, family, make, config, **settings)
    holder = "model.layers.0.self_attn.q_proj"
    matrices = {f"{holder}.v_input.weight": before, f"{holder}.u_output.weight": after.double()}
    rewrite(quantized, read_tensors(quantized) | matrices)
    return quantized, twin
