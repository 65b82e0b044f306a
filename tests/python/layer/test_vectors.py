import pytest
import torch

import bitkiln
from bitkiln._bench import checkpoints
from bitkiln._binding.layer_type import LayerType
from bitkiln._binding.weight import Weight
from bitkiln._layout import Options
from layers import assert_matches, layer_vector, layer_vector_names, relative_error


@pytest.mark.parametrize("name", layer_vector_names())
def test_golden_vector(name, device):
    vector = layer_vector(name)
    layer = vector.stored.layer(device)
    expected = vector.stored.weight
    assert (layer.out_features, layer.in_features) == expected.shape
    assert relative_error(layer.dequantize(expected.dtype), expected) <= vector.weight_tolerance
    assert_matches(layer(vector.x.to(device)), vector.y)
    if device == "cpu":
        assert_matches(layer(vector.x.float()), vector.y)


def nvfp4(code_pairs, block_scales, k, multiplier, device):
    """A layer with one code and one block scale to each output."""
    tensors = {
        "weight": torch.tensor(code_pairs, dtype=torch.uint8)[:, None].repeat(1, k // 2),
        "weight_scale": torch.tensor(block_scales)[:, None].repeat(1, k // 16),
        "weight_scale_2": torch.tensor(multiplier),
    }
    tensors["weight_scale"] = tensors["weight_scale"].to(torch.float8_e4m3fn)
    config = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    return bitkiln.Linear.from_tensors(tensors, config, device=device)


@pytest.mark.parametrize("rows", [1, 200])
def test_a_sum_may_exceed_fp16_before_its_last_scale(device, rows):
    layer = nvfp4([0x77] * 16, [448.0] * 16, 256, 2.0**-12, device)
    assert layer(torch.ones(rows, 256).to(device, torch.float16)).tolist() == [[168] * 16] * rows


@pytest.mark.parametrize("rows", [1, 200])
def test_tiny_and_large_block_scales_share_a_layer(device, rows):
    layer = nvfp4([0x66, 0x22], [2.0**-9, 448.0], 64, 1.0, device)
    assert layer(torch.ones(rows, 64).to(device, torch.bfloat16)).tolist() == [[0.5, 28672]] * rows


@pytest.mark.parametrize("name", checkpoints.FORMATS)
def test_packed_size_is_that_of_the_checkpoint(name):
    tensors, config = checkpoints.FORMATS[name](4096, 4096)
    weight = Weight.from_tensors(tensors, config, "layer")
    for device_type in ("cpu", "cuda"):
        packed = LayerType.of(weight, device_type, Options()).nbytes
        # A K-quant's scales of 6 bits take a byte, and each half of its block has the factors.
        limit = 1.06 if name == "q4_k" else 1.05
        if (name, device_type) == ("tq1_0", "cpu"):
            # Three digits take five bits, so 128 weights and their scale take 29 bytes, not 27.
            limit = 1.075
        assert packed <= limit * sum(tensor.nbytes for tensor in tensors.values())
