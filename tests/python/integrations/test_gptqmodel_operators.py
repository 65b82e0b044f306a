"""The operators that stand in for GPTQModel's. None of this needs GPTQModel."""

import gc
import json
import subprocess
import sys
import weakref

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

import bitkiln
import bitkiln.ops
from bitkiln import extensions
from layers import E2M1, VECTORS, activations, assert_matches, gptq, layer_vector, pack_words
from stand_ins import operators

FORMATS = ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"]
TARGETS = [torch.bfloat16, torch.float16]


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert torch.equal(actual.isnan(), expected.isnan())
    assert torch.equal(*(each.nan_to_num(0).view(torch.int16) for each in (actual, expected)))


def test_nothing_is_defined_unasked_or_twice():
    code = """
import sys, bitkiln.extensions
assert "torch" not in sys.modules
import torch, bitkiln.ops
assert not [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("gptqmodel")]
torch.library.define("gptqmodel::pack_block_cpu", "() -> int")
torch.library.impl("gptqmodel::pack_block_cpu", "CompositeExplicitAutograd", lambda: 7)
assert bitkiln.extensions.op("pack", "pack_block_cpu")() == 7
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("path", sorted(VECTORS.glob("pack-block/b[2348]*")), ids=lambda p: p.stem)
def test_packing_gives_the_originals_bits(path):
    tensors = load_file(path)
    with safe_open(path, "pt") as file:
        bits = json.loads(file.metadata()["quantization_config"])["bits"]
    weight, scales, zeros, g_idx = (tensors[k] for k in ("weight", "scales", "zeros", "g_idx"))
    pack = extensions.op("pack_block", "pack_block_cpu")
    for inputs in (
        (weight, scales, zeros, g_idx),
        (weight.double(), scales.T.contiguous().T, zeros.float() + 0.75, g_idx.long()),
    ):
        qweight, qzeros = pack(*inputs, bits, 32, 8192, 1)
        assert torch.equal(qweight, tensors["expected.qweight"])
        assert torch.equal(qzeros, tensors["expected.qzeros"])


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        (0, torch.zeros(32), r"weight is float32 \[32\]"),
        (0, torch.zeros(32, 32, device="meta"), "must be on the CPU"),
        (3, torch.full((32,), 1), r"g_idx\[0\] is 1"),
        (4, 5, "bits is 5"),
        (5, 16, "word_bits is 16"),
    ],
)
def test_packing_names_a_bad_argument(place, value, message):
    arguments = [torch.zeros(32, 32), torch.ones(1, 32), torch.zeros(1, 32), torch.zeros(32)]
    arguments += [4, 32, 0, 0]
    arguments[place] = value
    with pytest.raises(RuntimeError, match=message):
        extensions.op("pack", "pack_block_cpu")(*arguments)


@pytest.mark.parametrize("target", [0, 1])
@pytest.mark.parametrize("code", range(len(FORMATS)), ids=FORMATS)
def test_every_fp8_code(code, target):
    source = torch.arange(256, dtype=torch.uint8)
    decoded = source.view(getattr(torch, FORMATS[code])).float().to(TARGETS[target])
    dequantize = extensions.op("floatx", "dequantize_fp8_cpu")
    assert_same_bits(dequantize(source, None, 0, 0, True, target, code, 0), decoded)
    scaled = dequantize(source, torch.tensor(0.3), 1, 0, True, target, code, 0)
    assert_same_bits(scaled, decoded * torch.tensor([0.3]).to(TARGETS[target]))


@pytest.mark.parametrize("four_bits", [False, True])
@pytest.mark.parametrize(
    ("shape", "scale_shape", "axis", "blocks"),
    [
        ((6, 10), (3,), None, (3, 1)),
        ((6, 10), (6,), 0, (6, 1)),
        ((6, 10), (10,), 1, (1, 10)),
        ((6, 10), (6, 10), None, (6, 10)),
        ((4500,), (3,), 1, (1, 3)),
        ((40, 4500), (8, 60), 0, (8, 60)),
        ((2, 4500), (2, 4500), 0, (2, 4500)),
    ],
)
def test_scales_are_rounded_and_spread(shape, scale_shape, axis, blocks, four_bits):
    floatx = extensions.namespace("floatx_cpu")
    codes = torch.randint(0, 16 if four_bits else 127, shape, dtype=torch.uint8)
    values = E2M1[codes.long()] if four_bits else codes.view(torch.float8_e4m3fn).float()
    source = codes[..., ::2] | codes[..., 1::2] << 4 if four_bits else codes
    source = torch.stack([source, source], -1)[..., 0]  # strided
    scale = torch.rand(scale_shape) + 0.01
    rows, columns = values.view(-1, shape[-1]).shape
    spread = scale.view(blocks).repeat_interleave(rows // blocks[0], 0)
    spread = spread.repeat_interleave(columns // blocks[1], 1).view(shape)
    for target, dtype in enumerate(TARGETS):
        for mode, combine in ((1, torch.mul), (2, torch.div)):
            arguments = source, scale, mode, axis or 0, axis is None, target
            if four_bits:
                actual = floatx.dequantize_fp4_cpu(*arguments, 4)
            else:
                actual = floatx.dequantize_fp8_cpu(*arguments, 0, 4)
            assert_same_bits(actual, combine(values, spread.to(dtype).float()).to(dtype))


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        (0, torch.zeros(4, 6), r"src is float32 \[4, 6\]"),
        (0, torch.zeros(2, 2, 2, dtype=torch.uint8), "a vector or a matrix"),
        (1, None, "there is no scale"),
        (1, torch.ones(3), r"\[3\] on cpu, which does not cut the result \[4, 6\]"),
        (1, torch.ones(0), "does not cut"),
        (1, torch.ones(4).half(), "must be float32"),
        (2, 3, "scale_mode is 3"),
        (3, 2, "axis is 2"),
        (5, -1, "target_dtype is -1"),
        (6, 5, "format_code is 5"),
    ],
)
def test_dequantizing_names_a_bad_argument(place, value, message):
    arguments = [torch.zeros(4, 6, dtype=torch.uint8), torch.ones(4), 1, 0, False, 0, 0, 0]
    arguments[place] = value
    with pytest.raises(RuntimeError, match=message):
        extensions.op("floatx", "dequantize_fp8_cpu")(*arguments)


class QMatrix:
    """A GPTQ layer, as GPTQModel hands it to ExLlamaV2."""

    def __init__(self, device, suffix="", with_g_idx=True, **settings):
        self.stored = gptq(**settings)
        namespace = operators(f"exllamav2{suffix}")
        self.gemm = getattr(namespace, f"gemm_half_q_half{suffix}")
        self.make = getattr(namespace, f"make_q_matrix{suffix}")
        tensors = self.stored.tensors
        self.q_weight = tensors["qweight"].to(device)
        self.tables = (
            (tensors["qzeros"] + pack_words(torch.ones(1, 8), 4)).to(device),
            tensors["scales"].to(device),
            tensors["g_idx"] if with_g_idx else None,
            torch.empty(0, device=device),
        )
        self.handle = self.make(self.q_weight, *[None] * 5, *self.tables)

    def __call__(self, a):
        c = a.new_full((len(a), len(self.stored.weight)), torch.nan)
        self.gemm(a, self.handle, c, False)
        return c


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"act_order": True, "group_size": 32},
        {"suffix": "_awq", "with_g_idx": False, "group_size": 64, "n": 96},
        {"with_g_idx": False, "k": 160, "group_size": 128},
        {"with_g_idx": False, "k": 480, "group_size": 96},
        {"with_g_idx": False, "k": 96, "group_size": 96},
    ],
    ids=str,
)
def test_exllamav2_multiplies(device, settings):
    matrix = QMatrix(device, **settings)
    for rows in (1, 7, 70):
        a = activations(rows, matrix.stored.weight.shape[1], device=device)
        assert_matches(matrix(a), matrix.stored.expected(a))
    assert matrix(a[:0]).shape == (0, len(matrix.stored.weight))


@pytest.mark.parametrize("name", ["b4_g128", "b8_6_5_4_3_2_g32"])
def test_exllamav2_takes_exl2(device, name):
    vector = layer_vector(f"exl2/{name}")
    tensors = {key: tensor.to(device) for key, tensor in vector.stored.tensors.items()}
    invperm = tensors["q_invperm"]
    exllama = operators("exllamav2")
    handle = exllama.make_q_matrix(
        *(tensors["q_weight"], invperm.argsort().short(), invperm.short(), tensors["q_scale"]),
        *(tensors["q_scale_max"] / 256, tensors["q_groups"], *[torch.empty(1, device="meta")] * 3),
        torch.empty(0, device=device),
    )
    a = activations(3, len(invperm), device=device)
    c = a.new_empty(3, tensors["q_weight"].shape[1])
    exllama.gemm_half_q_half(a, handle, c)
    expected = a.double().cpu() @ vector.stored.weight.double().T
    assert_matches(c[:, : expected.shape[1]], expected)


def test_a_handle_lives_as_long_as_its_weight(device):
    def allocated():
        gc.collect()
        return torch.cuda.memory_allocated() if device == "cuda" else 0

    a = activations(2, 256, device=device)
    before = allocated()
    with torch.inference_mode():
        matrix = QMatrix(device)
    storage, alias = weakref.ref(matrix.q_weight.untyped_storage()), matrix.q_weight[:1]
    del matrix.q_weight, matrix.tables
    matrix.stored.tensors.clear()
    # On a GPU, the reference would leave cuBLAS's workspace behind.
    assert_matches(matrix(a).cpu(), matrix.stored.expected(a.cpu()))
    del alias
    assert (allocated(), storage()) == (before, None)
    with pytest.raises(RuntimeError, match=f"{matrix.handle} is not the handle of a matrix"):
        matrix(a)


def test_exllamav2_refuses_what_would_give_garbage(device):
    matrix = QMatrix(device)
    with pytest.raises(bitkiln.Error, match="already"):
        matrix.make(matrix.q_weight.clone(), *[None] * 5, *matrix.tables)
    a = activations(2, 256, device=device)
    for c in (
        a.new_empty(2, 32),
        a.new_empty(3, 64),
        a.new_empty(64, 2).T,
        a.new_empty(2, 64).int(),
    ):
        with pytest.raises(RuntimeError, match=r"must be contiguous \[2, 64\]"):
            matrix.gemm(a, matrix.handle, c)
    with pytest.raises(RuntimeError, match="256"):
        matrix(a[:, :128])


@pytest.mark.parametrize("multiple", [1, 12, 20, 28, 40])
def test_hadamard(device, multiple):
    name = "fast_hadamard_transform" + (f"_{multiple}N" if multiple > 1 else "")
    x = activations(16 * multiple, 3, device=device).T
    y = getattr(operators("hadamard"), name)(x, 0.25)
    assert torch.equal(y, bitkiln.ops.hadamard(x, 0.25, multiple))


def test_paroquant_rotates_there_and_back(device):
    paroquant, x = operators("paroquant"), activations(3, 256, device=device, dtype=torch.float32)
    pairs = torch.rand(8, 2, 128).argsort().flatten(1).short().to(device)
    theta, scales = torch.randn(8, 128).to(device), torch.randn(1, 256).to(device)
    y = paroquant.rotate(x, pairs, theta, scales, 128, 16, 0)
    assert torch.equal(y, bitkiln.ops.rotate(x, pairs, theta, scales))
    assert_matches(paroquant.rotate(y, pairs, theta, scales[:0], 128, -1, -1, 1), x * scales)

    angles, gradient = theta[:1].clone().requires_grad_(), torch.randn_like(x)
    bitkiln.ops.rotate(x, pairs[:1], angles).backward(gradient)
    places = pairs[0] + torch.arange(256, device=device) // 128 * 128
    turn = places[::2], places[1::2], theta[0].sin(), theta[0].cos()
    assert_matches(paroquant.grad_theta(x, gradient, *turn), angles.grad[0])


def test_paroquants_launch_queries():
    paroquant, x = operators("paroquant"), torch.empty(2, 128)
    paroquant.clear_autotune_cache()
    assert paroquant.launch_config(x, 8, True, 128, 16, 0) == [16, 0]
    assert (paroquant.launch_config(x), paroquant.autotune_cache_size()) == ([4, 2], 0)
    for rows in (1, 2, 1):
        assert paroquant.launch_config(x[:rows], 8, True, 128, -2, -2) == [4, 2]
    assert paroquant.autotune_cache_size() == 2
    paroquant.clear_autotune_cache()
    assert paroquant.autotune_cache_size() == 0
    with pytest.raises(bitkiln.Error, match="cta_m is 5"):
        paroquant.launch_config(x, 8, True, 128, 5, 0)
