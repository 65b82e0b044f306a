import json

import pytest
import torch
from safetensors.torch import save_file

import bitkiln
from layers import activations, gptq


@pytest.fixture(params=["first call", "later call"])
def layer(request, device):
    stored = gptq()
    made = bitkiln.Linear.from_tensors(stored.tensors, stored.config, "mlp.up_proj", device)
    if request.param == "later call":
        made(activations(1, 256, device=device))
    return made


@pytest.mark.parametrize("shape", [(3, 255), (256, 3), ()])
def test_wrong_shape(layer, device, shape):
    with pytest.raises(bitkiln.Error, match=r"mlp\.up_proj: x has shape .*256\]"):
        layer(activations(*shape, device=device))


@pytest.mark.parametrize("dtype", ["float64", "int32", "bool"])
def test_wrong_dtype(layer, device, dtype):
    with pytest.raises(bitkiln.Error, match=rf"mlp\.up_proj: x is {dtype}"):
        layer(torch.zeros(3, 256, dtype=getattr(torch, dtype), device=device))


def test_float32_on_a_gpu(gpu):
    with pytest.raises(bitkiln.Error, match="x is float32, but must be float16 or bfloat16"):
        gptq().layer(gpu)(torch.zeros(3, 256, device=gpu))


def test_wrong_device(layer, device):
    other = "meta" if device == "cpu" else "cpu"
    with pytest.raises(bitkiln.Error, match=rf"mlp\.up_proj: x is .*on {other}"):
        layer(activations(3, 256, device=other))


def test_not_a_tensor(layer):
    with pytest.raises(bitkiln.Error, match="x is a list"):
        layer([0.0] * 256)


@pytest.mark.parametrize("name", ["gpu", "mps", "meta", "cuda:99", None])
def test_no_such_device(name):
    with pytest.raises(bitkiln.Error, match=str(name)):
        gptq().layer(name)


def read(changes, config_changes=None):
    stored = gptq()
    config = stored.config | (config_changes or {})
    return bitkiln.Linear.from_tensors(stored.tensors | changes, config, "mlp.up_proj")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"scales": None}, "scales"),
        ({"qzeros": torch.ones(5, 8).int()}, r"qzeros.*\[5, 8\]"),
        ({"qweight": torch.ones(32, 64)}, "qweight.*float32"),
        ({"g_idx": torch.full((256,), 7, dtype=torch.int32)}, "g_idx.*7"),
        ({"g_idx": torch.full((256,), -1, dtype=torch.int32)}, "g_idx.*-1"),
        ({"bias": torch.ones(63).half()}, r"bias.*\[63\]"),
    ],
)
def test_bad_tensors(changes, message):
    with pytest.raises(bitkiln.FormatError, match=message) as failure:
        read(changes)
    assert "mlp.up_proj" in str(failure.value)
    assert isinstance(failure.value, ValueError)
    assert isinstance(failure.value, RuntimeError)


@pytest.mark.parametrize("scales", [[1.0], torch.ones(2, 64, device="meta"), torch.ones(2) * 1j])
def test_things_that_are_no_stored_tensor(scales):
    with pytest.raises(bitkiln.Error, match=r"mlp\.up_proj\.scales"):
        read({"scales": scales})


@pytest.mark.parametrize("method", ["hqq", "marlin", "unheard-of"])
def test_format_that_is_not_read(method):
    with pytest.raises(bitkiln.FormatError, match=method):
        read({}, {"quant_method": method})


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"bits": 9}, "9"),
        ({"bits": 2**32 + 4}, "4294967300"),
        ({"bits": "4"}, "'4'"),
        ({"group_size": 0}, "0"),
        ({"activations": "int4"}, "int4"),
        ({"bias": torch.ones(3)}, r"\[3\]"),
        ({"weight": torch.ones(8)}, r"\[8\]"),
        ({"weight": torch.full((8, 32), torch.nan)}, "(?i)nan|finite"),
    ],
)
def test_from_float_refuses(keywords, message):
    with pytest.raises(bitkiln.Error, match=message):
        bitkiln.Linear.from_float(**{"weight": torch.ones(8, 32)} | keywords)


def test_methods_refuse(layer):
    with pytest.raises(bitkiln.Error, match="int8"):
        layer.dequantize(torch.int8)
    with pytest.raises(bitkiln.Error, match="float64"):
        layer.prepare(torch.float64)
    with pytest.raises(bitkiln.Error, match="0 rows"):
        layer.explain(0)
    with pytest.raises(bitkiln.Error, match="float64"):
        layer.double()
    with pytest.raises(bitkiln.Error, match="dequantize"):
        layer.weight + 1
    with pytest.raises(bitkiln.Error, match="from_float"):
        bitkiln.Linear(256, 64)


def test_a_packed_tensor_of_another_size(layer, device):
    layer._packed = layer._packed[:-256]
    with pytest.raises(bitkiln.Error, match="contiguous bytes"):
        layer(activations(1, 256, device=device))


@pytest.fixture
def directory(tmp_path):
    stored = gptq()
    tensors = {f"up.{name}": tensor for name, tensor in stored.tensors.items()}
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "quantize_config.json").write_text(json.dumps(stored.config))
    return tmp_path


def test_no_such_module(directory):
    checkpoint = bitkiln.Checkpoint(directory)
    assert (checkpoint.modules, checkpoint.config["bits"]) == (["up"], 4)
    assert checkpoint.linear("up").out_features == 64
    with pytest.raises(bitkiln.Error, match="down"):
        checkpoint.linear("down")


@pytest.mark.parametrize("length", [0, 5, 100, -1])
def test_truncated_file(directory, length):
    file = directory / "model.safetensors"
    file.write_bytes(file.read_bytes()[:length])
    with pytest.raises(bitkiln.FormatError, match=r"model\.safetensors"):
        bitkiln.Checkpoint(directory)


@pytest.mark.parametrize("name", ["absent", "a\0b"])
def test_no_such_path(tmp_path, name):
    with pytest.raises(bitkiln.Error, match=tmp_path.name):
        bitkiln.Checkpoint(tmp_path / name)
