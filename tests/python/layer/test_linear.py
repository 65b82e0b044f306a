import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import bitkiln
from layers import activations, assert_matches, awq, gptq, pack_awq, pack_words, relative_error


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("shape", [(256,), (1, 256), (5, 256), (2, 3, 7, 256), (300, 256)])
def test_any_leading_shape(device, dtype, shape):
    stored = gptq().with_bias()
    x = activations(*shape, device=device, dtype=dtype)
    layer = stored.layer(device)
    y = layer(x)
    assert y.dtype == dtype
    assert_matches(y, stored.expected(x))
    assert torch.equal(layer(x), y)


def test_no_rows(device):
    assert gptq().layer(device)(activations(2, 0, 256, device=device)).shape == (2, 0, 64)


@pytest.mark.parametrize("group_size", [64, 128])
def test_inputs_that_are_no_multiple_of_128(device, group_size):
    stored = awq(10944, 2048, group_size)
    layer = stored.layer(device)
    for rows in (1, 33):
        x = activations(rows, 10944, device=device)
        assert_matches(layer(x), stored.expected(x))


@pytest.mark.parametrize("n", [48, 96])
def test_narrow_outputs(device, n):
    stored = gptq(5120, n)
    x = activations(3, 5120, device=device)
    assert_matches(stored.layer(device)(x), stored.expected(x))


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[0, :, :512],
        lambda x: x[0, :, 1:513],
        lambda x: x[:, :3, :512],
        lambda x: x[:, :, :512].transpose(0, 1),
        lambda x: x.flatten()[:7168:2].view(7, 512),
        lambda x: x[0, :1, :512].expand(7, 512),
        lambda x: x.flatten()[:3584].view(512, 7).T,
    ],
    ids=["columns", "misaligned", "uneven", "swapped", "every-other", "repeated", "transposed"],
)
def test_strided_input_equals_its_copy(device, view):
    layer = gptq(512).layer(device)
    x = view(activations(2, 7, 576, device=device))
    assert torch.equal(layer(x), layer(x.clone(memory_format=torch.contiguous_format)))


def test_bfloat16_keeps_its_range(device):
    tensors = {
        "qweight": pack_awq(torch.full((128, 32), 9)),
        "qzeros": pack_awq(torch.full((1, 32), 8)),
        "scales": torch.full((1, 32), 0.5).half(),
    }
    layer = bitkiln.Linear.from_tensors(tensors, awq().config, device=device)
    x = torch.zeros(1, 128, dtype=torch.bfloat16, device=device)
    x[0, 5] = 131072
    assert layer(x).tolist() == [[65536] * 32]


def nines(stored_zeros):
    return {
        "qweight": pack_words(torch.full((8, 128), 9), 4).T.contiguous(),
        "qzeros": torch.tensor([[stored_zeros]], dtype=torch.int32),
        "scales": torch.full((1, 8), 0.5).half(),
    }


@pytest.mark.parametrize(("convention", "weight"), [("gptq", 0.5), ("gptq_v2", 1.0)])
def test_both_gptq_conventions(device, convention, weight):
    config = {"quant_method": "gptq", "checkpoint_format": convention, "sym": False}
    layer = bitkiln.Linear.from_tensors(nines(0x77777777), config, device=device)
    assert layer(torch.ones(1, 128, device=device).half()).tolist() == [[128 * weight] * 8]


def test_zero_point_of_zero_borrows_from_its_neighbour(device):
    config = {"quant_method": "gptq", "sym": False, "meta": {"quantizer": ["gptqmodel:5.0.0"]}}
    layer = bitkiln.Linear.from_tensors(nines(0x7777776F), config, device=device)
    assert layer(torch.ones(1, 128, device=device).half()).tolist() == [[576] + [64] * 7]


def test_a_row_does_not_depend_on_its_neighbours(device):
    layer = gptq(4096, 4096).layer(device, batch_invariant=True)
    assert layer.nbytes < 0.55 * 4096 * 4096
    row = activations(4096, device=device)
    expected = layer(row)
    for rows in (2, 17, 64, 300):
        x = activations(rows, 4096, device=device)
        places = [0, rows // 2, rows - 1]
        x[places] = row
        assert all(torch.equal(y, expected) for y in layer(x)[places])


@pytest.mark.parametrize(("bits", "limit"), [(4, 0.15), (8, 0.01)])
@pytest.mark.parametrize("symmetric", [True, False])
def test_from_float(device, bits, limit, symmetric):
    weight, bias = torch.randn(40, 200, device=device), torch.randn(40, device=device)
    layer = bitkiln.Linear.from_float(weight, bias, bits, 64, symmetric)
    dense = layer.dequantize()
    assert dense.device == weight.device
    assert 0 < relative_error(dense, weight) < limit
    x = activations(3, 200, device=device)
    assert_matches(layer(x), x.double() @ dense.double().T + bias)


def test_the_layer_keeps_nothing_of_its_tensors():
    stored = gptq().with_bias()
    x = activations(2, 256)
    layer, expected = stored.layer(), stored.expected(x)
    for tensor in stored.tensors.values():
        tensor.zero_()
    assert_matches(layer(x), expected)


def test_packed_size(device):
    stored = gptq(4096, 1024)
    size = sum(tensor.nbytes for tensor in stored.tensors.values())
    assert 0.95 * size < stored.layer(device).nbytes <= 1.05 * size


def test_prepare_and_explain(device):
    layer = gptq().layer(device)
    layer.prepare(torch.bfloat16)
    assert layer.explain(1) != layer.explain(4096)
    assert "4-bit" in repr(layer)


def test_autocast(device):
    stored = gptq().with_bias()
    layer, x = stored.layer(device), torch.randn(3, 256, device=device)
    for _ in range(2):
        with torch.autocast(device, torch.bfloat16):
            y = layer(x)
        assert y.dtype == torch.bfloat16
        assert_matches(y, stored.expected(x.bfloat16()))


def test_many_threads_share_a_layer(device):
    layer = gptq().layer(device)
    inputs = [activations(rows, 256, device=device) for rows in range(1, 33)]
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(layer, inputs))
    assert all(torch.equal(y, layer(x)) for x, y in zip(inputs, outputs, strict=True))


def test_a_second_gpu(gpu):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    stored = gptq(4096, 4096, group_size=64)
    for device in ("cuda:0", "cuda:1"):
        x = activations(3, 4096, device=device)
        assert_matches(stored.layer(device)(x), stored.expected(x))
        assert torch.cuda.current_device() == 0


@pytest.mark.parametrize(("m", "n"), [(524289, 1536), (10752, 28672)])
def test_offsets_past_32_bits(gpu, m, n):
    if torch.cuda.mem_get_info()[0] < 24 << 30:
        pytest.skip("needs 24 GiB of GPU memory")
    stored = gptq(4096, n)
    x = torch.randn(m, 4096, device=gpu, dtype=torch.float16)
    assert_matches(stored.layer(gpu)(x)[[0, -1]], stored.expected(x[[0, -1]]))


def test_input_offsets_past_32_bits_on_a_cpu():
    stored = gptq()
    memory = torch.empty(2**31 + 512, dtype=torch.float16)  # mostly never touched
    x = memory.as_strided((2, 256), (2**31 + 256, 1)).copy_(activations(2, 256))
    assert_matches(stored.layer()(x), stored.expected(x))


def test_importing_the_package_does_not_import_torch():
    code = "import sys, bitkiln; bitkiln.Checkpoint; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
