"""How vLLM's models load through the plugin."""

import importlib.util

import pytest
import torch
import transformers

import bitkiln
from gguf_families import FAMILIES
from labelled import write_transformed
from layers import gptq, relative_error
from models import load_dense, read_tensors, rewrite, write_dense
from vllm_models import (
    BLOCK,
    MODELS,
    WIDE,
    add_to,
    with_quantized,
    write,
    write_deepseek,
    write_gguf,
    write_gpt_oss,
    write_mixed_experts,
)
from vllm_support import (
    assert_same_layers,
    packed_weights,
)

if importlib.util.find_spec("vllm") is None:
    pytest.skip("vLLM is not installed", allow_module_level=True)

pytest_plugins = ["vllm_fixtures"]
each_model = pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)

ATTENTION = f"{BLOCK}.self_attn"


@each_model
def test_a_model_holds_its_twins_weights_and_logs_no_warning(
    tmp_path, loaded, twin_of, logged_warnings, make
):
    pair = make(tmp_path)
    twin = twin_of(pair)
    logged_warnings.clear()
    assert len(assert_same_layers(packed_weights(loaded(pair[0])[0]), twin)) >= 4
    assert [message for message in logged_warnings if "weight" in message] == []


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
