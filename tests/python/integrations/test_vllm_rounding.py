"""What a checkpoint declares of activations and of the KV cache holds in vLLM."""

import importlib.util

import pytest
import torch

import bitkiln
from labelled import quark_config
from layers import gptq, relative_error
from models import read_tensors
from vllm_models import (
    BLOCK,
    FP8_CACHE,
    add_to,
    compressed_tensors,
    write,
)

if importlib.util.find_spec("vllm") is None:
    pytest.skip("vLLM is not installed", allow_module_level=True)

pytest_plugins = ["vllm_fixtures"]

ATTENTION = f"{BLOCK}.self_attn"


def cache_scales(model):
    attention = model.model.layers[0].self_attn.attn
    assert attention.kv_cache_dtype.startswith("fp8")
    return [*attention._k_scale.flatten().tolist(), *attention._v_scale.flatten().tolist()]


@pytest.mark.parametrize(
    ("kind", "declared", "names"),
    [
        ("modelopt", {"kv_cache_scheme": FP8_CACHE}, ["k_proj.k_scale", "v_proj.v_scale"]),
        ("fp8", {}, ["k_scale", "v_scale"]),
        ("fp8", {}, ["k_proj.output_scale", "v_proj.output_scale"]),
        ("fp8", {}, ["kv_scale"]),
        ("gptq", {}, ["attn.k_scale", "attn.v_scale"]),
        ("exl3", {}, ["k_scale", "v_scale"]),
        (
            "w8a8",
            {"kv_cache_scheme": FP8_CACHE | {"strategy": "tensor", "symmetric": True}},
            ["k_scale", "v_scale"],
        ),
    ],
)
def test_an_fp8_cache_gets_its_scales(tmp_path, loaded, reload, kind, declared, names):
    def scales(*values):
        return {f"{ATTENTION}.{n}": torch.tensor(v) for n, v in zip(names, values, strict=False)}

    path = add_to(write(tmp_path, "llama", kind)[0], scales(0.25, 0.5), **declared)
    model, config = loaded(path, **{} if declared else {"kv_cache_dtype": "fp8"})
    assert cache_scales(model) == [0.25, 0.5 if names[1:] else 0.25]
    reload(model, config, read_tensors(path) | scales(2.0, 4.0))
    assert cache_scales(model) == [2.0, 4.0 if names[1:] else 2.0]


def test_each_head_gets_its_own_cache_scale(tmp_path, loaded):
    scales = {"k": [0.25, 0.5], "v": [2.0, 4.0]}
    tensors = {f"{ATTENTION}.{of}_scale": torch.tensor(scales[of]).view(2, 1, 1) for of in scales}
    scheme = FP8_CACHE | {"strategy": "attn_head", "symmetric": True}
    path = add_to(write(tmp_path, "llama", "w8a8")[0], tensors, kv_cache_scheme=scheme)
    assert cache_scales(loaded(path)[0]) == scales["k"] + scales["v"]


def test_cache_scales_are_needed_only_by_a_quantized_cache(tmp_path, loaded):
    path = write(tmp_path, "llama", "gptq")[0]
    assert cache_scales(loaded(path, kv_cache_dtype="fp8_e5m2")[0]) == [1, 1]
    add_to(path, {f"{BLOCK}.other_attn.k_scale": torch.tensor(0.5)})
    assert loaded(path)[0].model.layers[0].self_attn.attn._k_scale == 1
    with pytest.raises(bitkiln.Error, match=r"other_attn\.k_scale"):
        loaded(path, kv_cache_dtype="fp8")


def test_declared_int8_activations_are_used(tmp_path, loaded):
    def error_of(model):
        layer, x = model.model.layers[0].mlp.down_proj, torch.randn(64, 384)
        return relative_error(
            layer.quant_method.apply(layer, x),
            x @ read_tensors(twin)[f"{BLOCK}.mlp.down_proj.weight"].T,
        )

    path, twin = write(tmp_path, "llama", "w8a8")
    assert 1e-3 < error_of(loaded(path)[0]) < 3e-2
    exact = {"bitkiln": {"exact_activations": True}}
    assert error_of(loaded(path, additional_config=exact)[0]) < 1e-5
    assert error_of(loaded(add_to(path, **compressed_tensors("int")))[0]) < 1e-5


def test_what_a_config_declares_of_activations(store):
    from bitkiln.integrations.vllm._options import declared_activations

    groups = {
        "mlp": {"targets": ["re:.*mlp.*"], "input_activations": {"num_bits": 8, "type": "float"}},
        "narrow": {"targets": ["a.o_proj"], "input_activations": {"num_bits": 4, "type": "float"}},
        "rest": {"targets": ["Linear"], "input_activations": {"num_bits": 8, "type": "int"}},
    }
    mixed = {"quant_method": "compressed-tensors", "config_groups": groups}
    for config, module, expected in [
        (mixed, "a.mlp.up_proj", "fp8"),
        (mixed, "a.o_proj", "exact"),
        (mixed, "a.q_proj", "int8"),
        ({"quant_method": "fp8", "activation_scheme": "static"}, "a", "fp8"),
        ({"quant_method": "fp8"}, "a", "exact"),
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, "a", "fp8"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "a", "exact"),
        (gptq().config, "a", "exact"),
    ]:
        assert declared_activations(config, module) == expected, (config, module)


def test_what_quark_declares_of_activations(store):
    from bitkiln.integrations.vllm._options import declared_activations

    layers = {"*attn*": {"input_tensors": {"dtype": "int8"}}, "*down*": {"input_tensors": None}}
    config = quark_config({"input_tensors": {"dtype": "fp8_e4m3"}}, layer_quant_config=layers)
    modules = ("self_attn.q_proj", "mlp.down_proj", "mlp.up_proj")
    assert [declared_activations(config, name) for name in modules] == ["int8", "exact", "fp8"]
