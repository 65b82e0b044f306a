"""How loaded and dummy models of vLLM take new weights."""

import importlib.util
import re
import shutil

import pytest
import torch

import bitkiln
from layers import gptq
from models import read_tensors, write_pair
from vllm_models import (
    BLOCK,
    MODELS,
    WIDE,
    write,
    write_gguf,
)
from vllm_support import (
    assert_same_layers,
    packed_weights,
)

if importlib.util.find_spec("vllm") is None:
    pytest.skip("vLLM is not installed", allow_module_level=True)

pytest_plugins = ["vllm_fixtures"]
each_model = pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)


def addresses(model):
    return {name: one.data_ptr() for name, one in model.named_buffers() if "_packed" in name}


@each_model
def test_updates_give_the_new_weights_in_the_old_memory(
    tmp_path, loaded, twin_of, reload, logged_warnings, make
):
    first, second, third = (make(tmp_path / name) for name in "abc")
    twins = [twin_of(pair) for pair in (first, second, third)]
    model, config = loaded(first[0])
    before = addresses(model)
    logged_warnings.clear()

    for parameter in model.parameters():  # as sleep at level 2 leaves them
        parameter.data.zero_()
    assert not any(one.any() for name, one in model.named_buffers() if name in before)
    reload(model, config)
    assert_same_layers(packed_weights(model), twins[0])

    shutil.rmtree(first[0])
    reload(model, config, read_tensors(second[0]))
    assert_same_layers(packed_weights(model), twins[1])

    reload(model, config, path=third[0])
    assert_same_layers(packed_weights(model), twins[2])
    assert_same_layers(
        {k: v for k, v in model.named_parameters() if k.endswith(".bias") and k in twins[2]},
        twins[2],
    )
    assert addresses(model) == before != {}
    assert [
        message
        for message in logged_warnings
        if re.match(".*(Linear|Experts|Part|Loading):", message)
    ] == []


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
def test_a_gguf_file_is_reloaded(tmp_path, loaded, twin_of, reload, load_format):
    first, second = (write_gguf(tmp_path / name, "qwen3_moe") for name in "ab")
    twins = twin_of(first), twin_of(second)
    model, config = loaded(first[0], load_format=load_format)
    config.load_config.load_format = "bitkiln"
    for parameter in model.parameters():
        parameter.data.zero_()
    reload(model, config)
    assert_same_layers(packed_weights(model), twins[0])
    reload(model, config, path=second[0])
    assert_same_layers(packed_weights(model), twins[1])


def test_an_update_is_refused_unless_it_is_whole_and_in_the_same_format(
    tmp_path, loaded, twin_of, reload
):
    pair = write(tmp_path, "qwen2", "gptq")
    twin, tensors = twin_of(pair), read_tensors(pair[0])
    finer, _ = write_pair(
        tmp_path / "finer",
        "qwen2",
        lambda name, k, n: gptq(k, n, group_size=32),
        **WIDE,
    )
    for message, update in {
        "but not .*down_proj.scales|did not load .*down_proj": {
            "tensors": without(tensors, "down_proj.scales")
        },
        "qkv_proj fuses 3 outputs, and got only 2": {"tensors": without(tensors, "k_proj.[gqs]")},
        "must be quantized alike": {"tensors": read_tensors(finer)},
        "has no .*down_proj.g_idx_2": {
            "tensors": tensors | {f"{BLOCK}.mlp.down_proj.g_idx_2": torch.ones(1)}
        },
        "must keep a layer's format": {"path": finer},
        "it was quantized and is now dense": {"tensors": read_tensors(pair[1])},
    }.items():
        model, config = loaded(pair[0])
        with pytest.raises(RuntimeError, match=message):
            reload(model, config, **update)
    model, config = loaded(pair[0])
    with pytest.raises(bitkiln.Error):
        reload(model, config, without(tensors, "k_proj.[gqs]"))
    reload(model, config, tensors)
    assert_same_layers(packed_weights(model), twin)


def without(tensors, pattern):
    return {name: tensor for name, tensor in tensors.items() if not re.search(pattern, name)}


@each_model
def test_dummy_layers_take_the_real_weights_later(tmp_path, loaded, twin_of, reload, make):
    pair = make(tmp_path)
    twin = twin_of(pair)
    model, config = loaded(pair[0], load_format="dummy")
    assert all(weight.isfinite().all() for weight in packed_weights(model).values())
    reload(model, config, read_tensors(pair[0]))
    assert len(assert_same_layers(packed_weights(model), twin)) >= 4


@pytest.mark.parametrize("kind", ["fp8", "modelopt", "experts", "gpt-oss", "act-order with biases"])
def test_dummy_layers_need_only_a_config(tmp_path, loaded, reload, kind):
    path, _ = MODELS[kind](tmp_path)
    tensors, real = read_tensors(path), loaded(path)[0]
    (path / "model.safetensors").unlink()
    model, config = loaded(path, load_format="dummy")
    weights, real_weights = packed_weights(model), without(packed_weights(real), "_bias")
    assert {k: v.shape for k, v in weights.items()} == {k: v.shape for k, v in real_weights.items()}
    assert all(0 < weight.abs().max() < 1 for weight in weights.values())
    with pytest.raises(bitkiln.Error, match="has no weight files"):
        reload(model, config, tensors)
