"""The stand-ins that take a checkpoint's tensors as they are: AWQ, QQQ and EXL3."""

import pytest
import torch
from safetensors.torch import load_file

import bitkiln
from layers import VECTORS, activations, assert_matches, layer_vector, relative_error
from stand_ins import Integers, operators


def stored_on(device, name):
    vector = layer_vector(name)
    tensors = {key: tensor.to(device) for key, tensor in vector.stored.tensors.items()}
    return vector, tensors


def captured(device, name):
    """What GPTQModel's kernels were given, and what they gave."""
    return load_file(VECTORS / f"{name}.safetensors", device)


def gemm_tensors(weight):
    return weight.awq_words(weight.codes), weight.scales, weight.awq_words(weight.zeros)


@pytest.mark.parametrize("name", ["gemm_g128", "gemm_g32_bf16", "gemm_g64_k192_n40"])
def test_awq_gemm(device, name):
    vector, tensors = stored_on(device, f"awq/{name}")
    awq, weight = operators("awq"), vector.stored.weight.double().T
    stored = tensors["qweight"], tensors["scales"], tensors["qzeros"]
    x = vector.x.to(device, tensors["scales"].dtype)
    y = awq.gemm_forward(x, *stored, 8, True)
    assert_matches(y, x.double().cpu() @ weight)
    assert torch.equal(awq.gemm_forward_fp32_reduce(x, *stored, 8), y)
    dense = awq.dequantize_weights(*stored, 0, 0, 0, False)
    assert torch.equal(dense.cpu(), weight.to(x.dtype))
    stacked = [torch.stack([tensor.roll(1, 1), tensor]) for tensor in stored]
    assert torch.equal(awq.dequantize_weights(*stacked, 0, 0, 0, False)[1], dense)
    assert torch.equal(awq.dequantize_weights(*(t[1:] for t in stacked), 0, 0, 0, False), dense)


def test_awq_rounds_partial_sums_only_when_asked(device):
    weight, awq = Integers(device, k=1024, symmetric=False), operators("awq")
    weight.scales.fill_(2**-7)
    x = weight.inputs()[2]
    exact = x.double().cpu() @ weight.weight()
    rounded, summed = (awq.gemm_forward(x, *gemm_tensors(weight), 3, flag) for flag in (0, 1))
    assert_matches(rounded, exact)
    errors = [float((y.cpu() - exact.half()).float().abs().mean()) for y in (rounded, summed)]
    assert errors[1] < errors[0] / 10


@pytest.mark.parametrize("group_size", [32, 64, 128])
def test_awq_gemv(device, group_size):
    vector, tensors = stored_on(device, f"awq/gemv_g{group_size}")
    awq, x = operators("awq"), vector.x.to(device)
    arguments = x, tensors["qweight"], tensors["scales"], tensors["qzeros"], group_size
    y = awq.gemv_forward(*arguments)
    assert_matches(y, x.double().cpu() @ vector.stored.weight.double().T)
    assert torch.equal(awq.gemmv2_forward(*arguments, 8), y)


@pytest.mark.parametrize("name", ["gemv_fast_g128", "gemv_fast_g64_rounded_zeros", "llm_awq_g128"])
def test_awq_gemv_fast(device, name):
    vector, tensors = stored_on(device, f"awq/{name}")
    awq, x = operators("awq"), vector.x.to(device)[:, None]
    offsets = tensors["scaled_zeros" if "llm" in name else "qzeros"]
    arguments = x, tensors["qweight"], tensors["scales"], offsets
    y = awq.gemm_fast_forward_prefill(*arguments)
    assert_matches(y, x.double().cpu() @ vector.stored.weight.double().T)
    sizes = len(x), *vector.stored.weight.shape, vector.stored.config["group_size"]
    assert torch.equal(awq.gemv_fast_forward_decode(*arguments, *sizes), y)


def prefill_and_decode(device, k, group_size, table_rows, dead_groups=0):
    """Both of AWQ's fast products, of which only the second is told the group size."""
    awq, live = operators("awq"), k // group_size - dead_groups
    scales = torch.zeros(table_rows, 64)
    scales[:live] = (torch.rand(live, 64) + 0.5) / 64
    words = torch.randint(-(2**15), 2**15, (16, k), dtype=torch.int16)
    tensors = torch.randn(1, 9, k).half(), words, scales.half(), -8 * scales.half()
    arguments = [tensor.to(device) for tensor in tensors]
    expected = awq.gemv_fast_forward_decode(*arguments, 9, 64, k, group_size)
    return awq.gemm_fast_forward_prefill(*arguments), expected


@pytest.mark.parametrize(
    "sizes",
    [
        (128, 128, 8),
        (256, 128, 8),
        (1024, 128, 8),
        (1024, 128, 8, 1),
        (256, 64, 16),
        (256, 32, 32),
        (2048, 128, 16),
        (2048, 256, 8),
        (2048, 512, 8),
        (2048, 2048, 8),
        (4096, 256, 16),
    ],
    ids=str,
)
def test_awqs_prefill_finds_the_group_size(device, sizes):
    assert torch.equal(*prefill_and_decode(device, *sizes))


@pytest.mark.parametrize(("k", "group_size"), [(256, 256), (640, 160), (1024, 256), (1024, 1024)])
def test_awqs_prefill_refuses_groups_that_could_be_of_128(device, k, group_size):
    with pytest.raises(RuntimeError, match=f"{k} inputs may be {group_size} or 128"):
        prefill_and_decode(device, k, group_size, 8)


def test_awq_names_a_bad_argument():
    weight, awq = Integers("cpu", symmetric=False), operators("awq")
    x, (words, scales, zeros) = weight.inputs()[0], gemm_tensors(weight)
    for arguments, message in (
        ((x[:, :256], words, scales, zeros, 8), r"in_feats is float16 \[1, 256\]"),
        ((x.float(), words, scales, zeros, 8), "in_feats is float32"),
        ((x, words, scales, zeros[:2], 8), r"zeros is int32 \[2, 16\]"),
        ((x, words[0], scales, zeros, 8), "must be a matrix"),
        ((x, words, scales, zeros, 0), "split_k_iters is 0"),
    ):
        with pytest.raises(RuntimeError, match=message):
            awq.gemm_forward(*arguments)
    with pytest.raises(RuntimeError, match=r"zeros is int32 \[4, 16\]"):
        awq.gemv_forward(x, words, scales, zeros, 128)


@pytest.mark.parametrize("name", ["g128", "channel"])
def test_qqq(device, name):
    tensors = captured(device, f"qqq-gpu/qqq_{name}")
    y, unused = torch.full_like(tensors["y"], torch.nan), tensors["B"].new_empty(0)
    scales = tensors["x_scale"], tensors["s_channel"], tensors["s_group"]
    qqq_gemm = operators("qqq").qqq_gemm
    qqq_gemm(tensors["x_int8"], tensors["B"], unused, y, *scales, unused, -1, -1, -1, 16)
    assert_matches(y, tensors["y"])


@pytest.mark.parametrize("name", ["b2_default", "b3_mcg", "b5_mul1", "b8_default"])
def test_exl3_multiplies_both_ways(device, name):
    tensors, exl3 = captured(device, f"exl3/exl3_{name}"), operators("exllamav3")
    x, trellis, expected = tensors["x"], tensors["trellis"], tensors["y"]
    bits, codebook = trellis.shape[2] // 16, ("mcg" in tensors, "mul1" in tensors)
    scales, dense = (tensors["suh"], tensors["svh"]), torch.empty_like(tensors["reconstruct"])
    exl3.reconstruct(dense, trellis, bits, *codebook)
    assert torch.equal(dense, tensors["reconstruct"])
    for dtype, bias in ((torch.float16, expected[0]), (torch.float32, None)):
        y, rotated = torch.full_like(expected, torch.nan, dtype=dtype), torch.empty_like(x)
        exl3.bc_linear_exl3_run(trellis, *scales, bits, bias, *codebook, x[:1], x, y)
        assert_matches(y, expected if bias is None else expected.float() + bias)
        exl3.had_r_128(x, rotated, scales[0], None, 2.0)
        exl3.hgemm(rotated, dense, y)
        exl3.had_r_128(y, y, None, scales[1], 0.5)
        assert_matches(y, tensors["y_reconstruct_path"])


def test_exl3s_float32_result_may_exceed_float16(device):
    tensors = captured(device, "exl3/exl3_b2_default")
    x, expected = tensors["x"], tensors["y"].float()
    gain = 2.0 ** (18 - int(expected.abs().max().log2()))
    scales, bias = (tensors["suh"], tensors["svh"].float() * gain), expected[0] * gain / 4
    y = torch.empty_like(expected)
    run = operators("exllamav3").bc_linear_exl3_run
    run(tensors["trellis"], *scales, 2, bias, False, False, x[:1], x, y)
    assert_matches(y, expected * gain + bias)


def tiles_of(exl3, packed, bits, codebook):
    """The values of the tiles [1, n, 16 bits], in the order of their states."""
    dense = packed.new_empty(16, 16 * packed.shape[1], dtype=torch.float16)
    exl3.reconstruct(dense, packed, bits, *codebook)
    return dense.view(2, 4, 2, -1, 2, 8).permute(3, 5, 1, 4, 0, 2).reshape(-1, 256).float()


def quantized(exl3, weights, bits, codebook):
    values, states = torch.empty_like(weights), torch.empty_like(weights, dtype=torch.int16)
    edges = states.new_empty(2, 256, 65536 >> bits)
    exl3.quantize_tiles(weights, values, states, values.new_empty(0), edges, bits, *codebook)
    packed = states.new_empty(1, len(weights), 16 * bits)
    exl3.pack_trellis(packed, states[None], bits)
    assert torch.equal(tiles_of(exl3, packed, bits, codebook), values)
    return values


@pytest.mark.parametrize(
    ("bits", "codebook"), [(2, (False, False)), (4, (True, False)), (8, (False, True))]
)
def test_exl3_quantizes_near_the_bound(device, bits, codebook):
    exl3 = operators("exllamav3")
    weights = torch.randn(2 if device == "cpu" else 9, 256).to(device)
    weights = (0.9 * weights).clamp(-2.5, 2.5)  # within the codebooks' range
    weights[0, :3] = torch.tensor([torch.nan, torch.inf, -1e30])
    errors = (quantized(exl3, weights, bits, codebook) - weights)[1:]
    # No code of that rate does better on average than 4^-bits of the variance.
    assert errors.square().mean() < 1.5 * 4**-bits


@pytest.mark.parametrize("bits", range(1, 9))
def test_exl3_packs_and_unpacks(device, bits):
    exl3 = operators("exllamav3")
    packed = torch.randint(-(2**15), 2**15, (1, 3, 16 * bits), dtype=torch.int16).to(device)
    states, again = packed.new_empty(1, 3, 256), torch.empty_like(packed)
    exl3.unpack_trellis(states, packed, bits)
    exl3.pack_trellis(again, states, bits)
    assert torch.equal(again, packed)
    hashes = ((states[0].long() & 0xFFFF) * 0xCBAC1FED & 0x8FFF8FFF ^ 0x3B603B60).int()
    values = hashes[..., None].view(torch.float16).sum(-1).float()
    assert torch.equal(tiles_of(exl3, packed, bits, (True, False)), values)


def test_exl3_packs_signs(device):
    values = activations(32, device=device).abs()
    values[[0, 15, 17]] *= -1
    packed = torch.empty(2, dtype=torch.int16, device=device)
    operators("exllamav3").pack_signs(packed, values)
    assert packed.tolist() == [1 - 2**15, 2]


@pytest.mark.parametrize(
    ("name", "order", "corner"),
    [
        ("had_paley", 12, [[1, 1, 1], [-1, 1, -1], [-1, 1, 1]]),
        ("had_paley2", 28, [[1, -1, 1], [-1, -1, 1], [1, 1, 1]]),
    ],
)
def test_paleys_matrices(name, order, corner):
    fill, h = getattr(operators("exllamav3"), name), torch.empty(order, order, dtype=torch.float16)
    fill(h)
    assert h[:3, :3].tolist() == corner
    assert relative_error(h @ h.T, order * torch.eye(order)) == 0
    with pytest.raises(bitkiln.Error, match="order 16"):
        fill(h.new_empty(16, 16))


def test_exl3_names_a_bad_argument():
    exl3, tiles = operators("exllamav3"), torch.zeros(8, 8, 32, dtype=torch.int16)
    dense = torch.empty(128, 128, dtype=torch.float16)
    for arguments, message in (
        ((dense, tiles, 3, False, False), r"the trellis is int16 \[8, 8, 32\]"),
        ((dense, tiles, 9, False, False), "K is 9"),
        ((dense, tiles, 2, True, True), "one codebook"),
        ((dense[:64], tiles, 2, False, False), r"unpacked is float16 \[64, 128\]"),
        ((dense.T, tiles, 2, False, False), "not contiguous"),
    ):
        with pytest.raises(RuntimeError, match=message):
            exl3.reconstruct(*arguments)
    weights, states = torch.zeros(1, 256), tiles.new_empty(1, 256)
    with pytest.raises(RuntimeError, match="temp_edges"):
        exl3.quantize_tiles(weights, weights.clone(), states, dense, tiles, 4, False, False)
