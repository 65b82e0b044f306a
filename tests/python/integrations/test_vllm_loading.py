"""How vLLM's models load, and load again, through the plugin: on one rank, on the CPU."""

import contextlib
import importlib.util
import logging
import os
import re
import shutil
from unittest import mock

import pytest
import torch
import transformers

import bitkiln
from gguf_families import FAMILIES
from labelled import quark_config, quark_int4, write_transformed
from layers import gptq, relative_error
from models import load_dense, read_tensors, rewrite, write_dense, write_pair
from other_writers import bitsandbytes, write_mlx
from vllm_models import (
    BLOCK,
    FP8_CACHE,
    WIDE,
    add_to,
    compressed_tensors,
    with_quantized,
    write,
    write_deepseek,
    write_gguf,
    write_gpt_oss,
    write_mixed_experts,
    write_stacked_fp8,
)
from vllm_support import (
    ON_CPU,
    assert_same_layers,
    configured,
    dense_weights,
    packed_weights,
)

if importlib.util.find_spec("vllm") is None:
    pytest.skip("vLLM is not installed", allow_module_level=True)

ATTENTION = f"{BLOCK}.self_attn"
MODELS = {
    "act-order with biases": lambda root: write(root, "qwen2", "act-order"),
    "fp8": lambda root: write(root, "llama", "fp8"),
    "modelopt": lambda root: write(root, "llama", "modelopt"),
    "exl3": lambda root: write(root, "llama", "exl3"),
    "quark": lambda root: write_pair(root, "qwen3_moe", lambda _, k, n: quark_int4(k, n), **WIDE),
    "partly quantized": lambda root: write(root, "qwen2", "dense k"),
    "head": lambda root: with_quantized(write(root, "phi3", "gptq"), "lm_head"),
    "experts": lambda root: write(root, "qwen3_moe", "awq"),
    "mixed experts": write_mixed_experts,
    "stacked fp8": write_stacked_fp8,
    "gpt-oss": write_gpt_oss,
    "mlx": lambda root: write_mlx(root, "llama"),
    "mlx with experts": lambda root: write_mlx(root, "qwen3_moe"),
    "bitsandbytes": lambda root: write_pair(root, "qwen2", lambda name, k, n: bitsandbytes(k, n)),
}
each_model = pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    if torch.cuda.is_available():
        pytest.skip("vLLM would choose the GPU; hide it with CUDA_VISIBLE_DEVICES")
    cache = {"VLLM_CACHE_ROOT": str(tmp_path_factory.mktemp("cache"))}
    with mock.patch.dict(os.environ, ON_CPU | cache):
        from vllm.platforms import current_platform

        from bitkiln.integrations.vllm import register

        register()
        choose = current_platform.get_attn_backend_cls

        # Attention never runs here, so the CPU's may stand in where it lacks FP8 or sparsity.
        def choose_plain(backend, attn_selector_config, **others):
            plain = attn_selector_config._replace(kv_cache_dtype="auto", use_sparse=False)
            return choose(backend, plain, **others)

        with mock.patch.object(
            type(current_platform), "get_attn_backend_cls", staticmethod(choose_plain)
        ):
            yield tmp_path_factory.mktemp("vllm") / "store"


@pytest.fixture
def loaded(store):
    """Loads a model, and keeps its config current."""
    from vllm.model_executor.model_loader import get_model

    with contextlib.ExitStack() as stack:

        def load(path, **settings):
            config = stack.enter_context(configured({"model": path} | settings, store))
            return get_model(vllm_config=config), config

        yield load


@pytest.fixture
def twin_of(store):
    def weights(pair, **settings):
        with configured({"model": pair[1], "quantization": None} | settings, store) as config:
            return dense_weights(config)

    return weights


@pytest.fixture
def logged_warnings(store):
    handler = logging.Handler(logging.WARNING)
    messages = []
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("vllm.model_executor").addHandler(handler)
    yield messages
    logging.getLogger("vllm.model_executor").removeHandler(handler)


@pytest.fixture(params=["layerwise", "auto"])
def reload(request, store, monkeypatch):
    """Later releases of vLLM reload in place unless they are told otherwise."""
    from vllm.model_executor.model_loader.reload.inplace import reload_weights

    monkeypatch.setenv("VLLM_RELOAD_MODE", request.param)

    def run(model, config, tensors=None, path=None):
        stream = tensors and iter(sorted(tensors.items()))
        reload_weights(config, model, stream, path and str(path), True)

    return run


def addresses(model):
    return {name: one.data_ptr() for name, one in model.named_buffers() if "_packed" in name}


@each_model
def test_a_model_holds_its_twins_weights_and_logs_no_warning(
    tmp_path, loaded, twin_of, logged_warnings, make
):
    pair = make(tmp_path)
    twin = twin_of(pair)
    logged_warnings.clear()
    assert len(assert_same_layers(packed_weights(loaded(pair[0])[0]), twin)) >= 4
    assert [message for message in logged_warnings if "weight" in message] == []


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


@pytest.mark.parametrize("family", FAMILIES)
def test_a_gguf_file_gives_its_twins_weights(tmp_path, loaded, twin_of, family):
    pair = write_gguf(tmp_path, family)
    twin, (model, config) = twin_of(pair), loaded(pair[0])
    assert config.model_config.served_model_name == str(pair[0])
    assert len(assert_same_layers(packed_weights(model), twin)) >= 9
    others = {n.removesuffix(".weight"): p for n, p in model.named_parameters() if p.numel()}
    assert len(assert_same_layers({n: p for n, p in others.items() if n in twin}, twin)) >= 5
    ids = torch.tensor([0, 95, 17])
    name = "model.embedding" if family == "gpt_oss" else "model.embed_tokens"
    embedding = model.get_submodule(name)
    assert torch.equal(embedding(ids), twin[name][ids])
    head = getattr(model, "lm_head", embedding)  # Gemma 2 has none
    is_shared = head.packed_parts is embedding.packed_parts
    assert is_shared == config.model_config.hf_config.tie_word_embeddings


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


def test_a_split_gguf_file_brings_its_tokenizer(tmp_path, loaded):
    from gguf_files import random_model, write_gguf

    def add_tokenizer(writer):
        writer.add_tokenizer_model("gpt2")
        writer.add_token_list(["a", "b", "ab", *(f"w{index}" for index in range(93))])
        writer.add_token_types([1] * 96)
        writer.add_token_merges(["a b"])

    twin = random_model("qwen2")
    write_gguf(tmp_path / "model.gguf", twin, "Q8_0", prepare=add_tokenizer, split_max_tensors=20)
    model, config = loaded(max(tmp_path.iterdir()), skip_tokenizer_init=False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(config.model_config.tokenizer)
    assert tokenizer.encode("abb", add_special_tokens=False) == [2, 1]
    assert relative_error(packed_weights(model)["lm_head"][:96], twin.lm_head.weight) <= 2e-3
    with pytest.raises(bitkiln.Error, match="--load-format safetensors cannot read"):
        loaded(max(tmp_path.iterdir()), load_format="safetensors")


def test_experts_of_several_formats_compute_as_their_twins(tmp_path, loaded, twin_of):
    pair = write_mixed_experts(tmp_path)
    twin, name = twin_of(pair), f"{BLOCK}.mlp.experts.routed_experts"
    layer = loaded(pair[0])[0].get_submodule(name)
    assert layer.packed_stacks[-1].members == [[0, 2, 3], [1]]
    x, ids, shares = torch.randn(3, 256), torch.tensor([[1, 3], [0, 1], [2, 0]]), torch.rand(3, 2)

    def activate(both):
        gates, ups = both.chunk(2, -1)
        return torch.nn.functional.silu(gates) * ups

    layer.quant_method._experts._activation_in_torch = activate  # vLLM may lack CPU kernels
    inner = activate(torch.einsum("mk,mjnk->mjn", x, twin[f"{name}.w13_weight"][ids]))
    expected = torch.einsum("mj,mjk,mjnk->mn", shares, inner, twin[f"{name}.w2_weight"][ids])
    assert relative_error(layer.quant_method.apply(layer, x, shares, ids), expected) <= 2e-3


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


def test_the_indexer_of_deepseek_v32_gets_its_dense_weight(tmp_path, loaded, reload, monkeypatch):
    from vllm.v1.attention.backends.mla.cpu_mla import CPUMLAImpl

    monkeypatch.setattr(CPUMLAImpl, "is_sparse", True, raising=False)
    first, second = (write_deepseek(tmp_path / name, "deepseek_v32", "fp8") for name in "ab")

    def assert_holds(twin):
        stored, indexer = read_tensors(twin), model.model.layers[0].self_attn.indexer
        parts = [stored[f"{ATTENTION}.indexer.{name}.weight"] for name in ("wk", "weights_proj")]
        fused = indexer.wk_weights_proj(torch.eye(256))[0].T
        assert relative_error(fused, torch.cat(parts)) <= 1e-6
        query = packed_weights(model)[f"{ATTENTION}.indexer.wq_b"]
        assert relative_error(query, stored[f"{ATTENTION}.indexer.wq_b.weight"]) <= 2e-3

    with pytest.warns(UserWarning, match=r"1 quantized weights in dense form.*indexer\.wk"):
        model, config = loaded(first[0])
    assert_holds(first[1])
    reload(model, config, read_tensors(second[0]))
    assert_holds(second[1])


@pytest.mark.parametrize(
    ("family", "module", "settings"),
    [
        ("llama", "model.embed_tokens", {}),
        ("mixtral", f"{BLOCK}.block_sparse_moe.gate", {"num_local_experts": 8}),
    ],
)
def test_what_vllm_keeps_dense_gets_the_exact_weight(tmp_path, loaded, family, module, settings):
    path, twin = with_quantized(write(tmp_path, family, "gptq", **settings), module)
    with pytest.warns(UserWarning, match=f"1 quantized weights in dense form.*{module}"):
        model, _ = loaded(path)
    expected, layer = read_tensors(twin)[f"{module}.weight"], model.get_submodule(module)
    held = layer.weight if "embed" in module else layer(torch.eye(256))[0].T
    assert relative_error(held[: len(expected)], expected) <= 1e-6


def test_a_weight_that_the_model_reorders_is_right(tmp_path, loaded, twin_of):
    pair = [write_dense(tmp_path / name, "bloom", n_layer=1) for name in ("model", "twin")]
    rewrite(pair[0], quantization_config=gptq().config)
    for leaf in ("query_key_value", "dense"):
        with_quantized(pair, f"transformer.h.0.self_attention.{leaf}")
    twin = twin_of(pair)
    with pytest.warns(UserWarning, match="1 quantized weights in dense form.*query_key_value"):
        assert len(assert_same_layers(packed_weights(loaded(pair[0])[0]), twin)) == 2


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("llama", f"{BLOCK}.mlp.down_proj.bias"),
        ("llama", f"{ATTENTION}.q_proj.bias"),
        ("llama", f"{BLOCK}.input_layernorm.bias"),
        ("llama", f"{BLOCK}.mlp.down_proj.pre_quant_scale"),
        ("gpt_oss", f"{BLOCK}.mlp.gain"),
        ("gpt_oss", "model.layers.1.input_layernorm.weight"),
    ],
)
def test_a_tensor_that_nothing_uses_is_refused(tmp_path, loaded, family, name):
    path = add_to(
        write(tmp_path, family, "gptq" if family == "llama" else "none")[0], {name: torch.ones(256)}
    )
    with pytest.raises(bitkiln.FormatError, match=name.rpartition(".")[2]):
        loaded(path)


def test_some_tensors_may_stay_unused(tmp_path, loaded):
    harmless = {
        f"{BLOCK}.mlp.down_proj.bias": torch.zeros(256),
        f"{BLOCK}.mlp.down_proj.input_scale": torch.tensor(0.5),
        f"{ATTENTION}.rotary_emb.inv_freq": torch.ones(32),
        "lm_head.weight": torch.ones(96, 256),
    }
    path = write(tmp_path, "llama", "fp8", tie_word_embeddings=True)[0]
    harmless["lm_head.weight"] = read_tensors(path)["model.embed_tokens.weight"]
    assert len(packed_weights(loaded(add_to(path, harmless))[0])) == 4

    add_to(path, {"model.norm.bias": torch.ones(256)})
    allowed = {"bitkiln": {"unused_tensors": r"^model\.norm\.bias$"}}
    assert len(packed_weights(loaded(path, additional_config=allowed)[0])) == 4
    with pytest.raises(bitkiln.Error, match="takes exact_activations"):
        loaded(path, additional_config={"bitkiln": {"unused": ".*"}})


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


def test_experts_can_take_adapters(tmp_path, loaded):
    """vLLM's kernels for them need a GPU, so test_vllm_engine.py checks the numbers."""
    from vllm.lora.layers import FusedMoEWithLoRA

    model, config = loaded(write(tmp_path, "qwen3_moe", "gptq")[0], enable_lora=True)
    runner = model.model.layers[0].mlp.experts
    adapted = FusedMoEWithLoRA(runner)
    adapted.create_lora_weights(1, config.lora_config, config.model_config.hf_config)
    adapted.set_mapping(punica := object())
    assert runner._quant_method.moe_kernel.fused_experts._lora_context.punica_wrapper is punica


@pytest.mark.parametrize("enable_lora", [False, True])
def test_gpt_oss_experts_compute_what_transformers_does(tmp_path, loaded, enable_lora):
    path, twin = write_gpt_oss(tmp_path)
    layer = loaded(path, enable_lora=enable_lora)[0].model.layers[0].mlp.experts.routed_experts
    x, weights = torch.randn(5, 256), torch.rand(5, 2)
    ids = torch.rand(5, 4).argsort()[:, :2].contiguous()
    expected = load_dense(twin).model.layers[0].mlp.experts(x, ids, weights)
    assert relative_error(layer.forward_modular(x, weights, ids.int()), expected) <= 2e-3


def test_online_transforms_load_and_vllm_does_not_see_their_matrices(tmp_path, loaded, twin_of):
    pair = write_transformed(tmp_path, **WIDE)
    expected = twin_of(pair)
    assert_same_layers(packed_weights(loaded(pair[0])[0]), expected)


def test_what_quark_declares_of_activations(store):
    from bitkiln.integrations.vllm._options import declared_activations

    layers = {"*attn*": {"input_tensors": {"dtype": "int8"}}, "*down*": {"input_tensors": None}}
    config = quark_config({"input_tensors": {"dtype": "fp8_e4m3"}}, layer_quant_config=layers)
    modules = ("self_attn.q_proj", "mlp.down_proj", "mlp.up_proj")
    assert [declared_activations(config, name) for name in modules] == ["int8", "exact", "fp8"]
