"""A large input whose weights are zero adds nothing to the result, not even a rounding error."""

import pytest
import torch
from conftest import NEEDS_GPU

import bitkiln
from layers import assert_matches
from stand_ins import Integers, Marlin, operators

DEAD = [7, 8, 509]
ROWS = (1, 3, 16, 40, 300)  # for each engine, and each way to apply scales
HALF_TYPES = (torch.float16, torch.bfloat16)


@pytest.fixture(params=["cpu", *(pytest.param(n, marks=NEEDS_GPU) for n in ("cuda", "portable"))])
def target(request, monkeypatch):
    """The C++ tests try each of a CPU's instruction sets."""
    monkeypatch.setenv("BITKILN_CUDA_PORTABLE", str(int(request.param == "portable")))
    return "cpu" if request.param == "cpu" else "cuda"


def inputs(device, *shape, dtype):
    x = torch.randn(*shape, 512) / 1000
    x[..., DEAD] = 1e4
    return x.to(device, dtype)


def dtypes(device):
    return (*HALF_TYPES, torch.float32) if device == "cpu" else HALF_TYPES


def rounded(device, **settings):
    weight = torch.randn(80, 512) / 30
    weight[:, DEAD] = 0
    layer = bitkiln.Linear.from_float(weight.to(device), **{"symmetric": False} | settings)
    assert not layer.dequantize()[:, DEAD].any()
    return layer


def assert_outliers_vanish(layer, device, row_counts=ROWS):
    weight = layer.dequantize().double()
    for dtype in dtypes(device):
        for rows in row_counts:
            x = inputs(device, rows, dtype=dtype)
            assert_matches(layer(x), x.double() @ weight.T)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"symmetric": True},
        {"symmetric": True, "bits": 2, "group_size": 32},
        {"bits": 3, "group_size": 32},
        {"bits": 8, "group_size": -1},
        {"batch_invariant": True},
    ],
    ids=str,
)
def test_layers(target, settings):
    assert_outliers_vanish(rounded(target, **settings), target)


def test_a_ragged_layer(target):
    assert_outliers_vanish(rounded(target, group_size=8), target, (1, 40))


def test_experts(target):
    layers = [rounded(target) for _ in range(3)]
    experts = bitkiln.Experts(layers)
    weights = torch.stack([layer.dequantize() for layer in layers]).double()
    for dtype in dtypes(target):
        for rows in (1, 100):
            x, ids = inputs(target, rows, dtype=dtype), torch.randint(3, (rows, 2), device=target)
            every = torch.einsum("mk,enk->men", x.double(), weights)
            assert_matches(experts(x, ids), every.take_along_dim(ids[..., None], 1))


def foreign(device, **settings):
    weight = Integers(device, symmetric=False, **settings)
    weight.codes[DEAD] = weight.zeros[weight.g_idx[DEAD]]
    return weight


def test_another_librarys_zero_points(target):
    weight = foreign(target)
    weight.scales *= 16
    for rows in (1, 150):
        x = inputs(target, rows, dtype=weight.dtype)
        assert_matches(Marlin(weight)(x), x.double().cpu() @ weight.weight())


@pytest.mark.parametrize("stored_type", HALF_TYPES, ids=str)
def test_another_librarys_offsets(target, stored_type):
    weight, machete = foreign(target, dtype=stored_type), operators("machete")
    # The scales have as many bits as leave their products with the zero points exact.
    largest = 128 if stored_type == torch.float16 else 16
    multiples = torch.randint(largest // 2, largest, weight.scales.shape)
    weight.scales = (multiples / largest / 128).to(target, stored_type)
    offsets = -weight.scales * weight.zeros.to(target)
    packed = machete.machete_prepack_B(weight.gptq_words(), stored_type, weight.type_id)
    for dtype in HALF_TYPES:
        for rows in (1, 150):
            x = inputs(target, rows, dtype=dtype)
            y = machete.machete_mm(x, packed, weight.type_id, None, weight.scales, offsets, 128)
            assert_matches(y, x.double().cpu() @ weight.weight())
