"""Gradients through packed weights, and PEFT's adapters beside those of a dense twin."""

import copy
import json
import pickle

import pytest
import torch
import transformers

import bitkiln
from bitkiln._binding.layer_type import LayerType
from bitkiln._binding.weight import Weight
from bitkiln._commands import main
from bitkiln._layout import Options
from bitkiln._nn import gradients
from layers import assert_matches, awq, exl3, gptq, layer_vector, layer_vector_names, relative_error
from models import (
    PROMPT,
    assert_same_logits,
    load_dense,
    logits,
    placement,
    write_dense,
    write_pair,
    write_tokenizer,
)

peft = pytest.importorskip("peft", reason="PEFT is not installed")

STACKS = ["experts.gate_up_proj", "experts.down_proj"]
ADAPTERS = {
    "all-linear": ("qwen3_moe", {"target_modules": "all-linear"}),
    "regex": ("qwen3_moe", {"target_modules": r".*\.(q|gate|up|down)_proj"}),
    "mixtral": ("mixtral", {"target_modules": ["w1", "w2", "w3"]}),
    "gpt_oss": ("gpt_oss", {"target_modules": [], "target_parameters": STACKS}),
    "llama4": ("llama4_text", {"target_modules": [], "target_parameters": STACKS}),
    "dora": ("llama", {"target_modules": "all-linear", "use_dora": True}),
}


@pytest.mark.parametrize("name", layer_vector_names())
def test_every_format_expands_on_the_gpu(gpu, name):
    stored = layer_vector(name).stored
    layer, exact = stored.layer(gpu), stored.layer().dequantize()
    assert torch.equal(layer.dequantize().cpu(), exact)
    if not layer._type.expansion.has_transforms:
        assert (
            relative_error(gradients.expand(layer._packed, exact, layer._type.id), exact) <= 2**-10
        )


def rotated_gptq():
    stored = gptq(640, 64, act_order=True)
    config = stored.config | {"rotation": "hadamard"}
    weight = Weight.from_tensors(stored.tensors, config, "mlp.down_proj")
    return weight, stored.weight


def paroquant():
    stored = layer_vector("paroquant/g128_krot8").stored
    tensors = stored.tensors | {"theta": torch.randn_like(stored.tensors["theta"])}
    plain = {name: tensors[name] for name in ("qweight", "qzeros", "scales")}
    inner = Weight.from_tensors(plain, stored.config | {"quant_method": "awq"}, "layer")
    return Weight.from_tensors(tensors, stored.config, "layer"), inner.dequantize(torch.float32)


def padded_exl3():
    stored = exl3(256, 128)
    ones = {"suh": torch.ones(256).half(), "svh": torch.ones(128).half()}
    mixed = Weight.from_tensors(stored.tensors | ones, stored.config, "layer")
    inner = bitkiln.ops.hadamard(mixed.dequantize(torch.float32).view(128, 2, 128), 1 / 128)
    inner = bitkiln.ops.hadamard(inner.flatten(1).T.contiguous()).T
    tensors = stored.tensors | {"bias": torch.zeros(120)}
    return Weight.from_tensors(tensors, stored.config, "layer").with_bias(None), inner


@pytest.mark.parametrize("make", [rotated_gptq, paroquant, padded_exl3])
def test_gradients_pass_the_transposed_transforms(device, make, monkeypatch):
    weights, matrices = zip(*(make() for _ in range(3)), strict=True)
    facts = LayerType.of(weights[0], "cuda", Options())
    stack = torch.stack([facts.pack(weight) for weight in weights])
    stack = torch.nn.functional.pad(stack, (0, facts.expert_stride - facts.nbytes)).to(device)
    dense = torch.stack([weight.dequantize(torch.float32) for weight in weights]).double()
    if device == "cpu":  # which has the GPU's transforms, but not its expansion
        inner = torch.stack(matrices).float()
        monkeypatch.setattr(
            gradients,
            "expand",
            lambda packed, *_: (inner if packed.ndim == 2 else inner[0]).clone(),
        )
    ids = torch.randint(-1, 4, (9, 2))
    routed = dense[ids.clamp(0, 2)] * ((ids >= 0) & (ids < 3))[..., None, None]
    for dtype in [torch.float32] if device == "cpu" else [torch.float16, torch.bfloat16]:
        rows = torch.randn(9, 2, facts.out_features).to(dtype)
        alone = gradients._expanded_product(rows.to(device), stack[0, : facts.nbytes], facts)
        assert_matches(alone, rows.double() @ dense[0])
        by_expert = gradients._expanded_product(rows.to(device), stack, facts, ids.to(device))
        assert_matches(by_expert, (rows.double().unsqueeze(2) @ routed).squeeze(2))


@pytest.mark.parametrize(("height", "width"), [(32, 16), (21, 10)])
def test_routed_products_need_no_loop(device, height, width):
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    rows, matrices = torch.randn(9, 2, height).to(dtype), torch.randn(5, height, width).to(dtype)
    ids = torch.tensor([-2, -1, 0, 1, 3, 4, 5, 7])[torch.randint(0, 8, (9, 2))]
    expected = (rows.double().unsqueeze(2) @ matrices.double()[ids.clamp(0, 4)]).squeeze(2)
    expected[(ids < 0) | (ids > 4)] = 0
    actual = gradients.routed_product(*(each.to(device) for each in (rows, ids, matrices)))
    assert_matches(actual, expected)


@pytest.mark.parametrize("make", [gptq, awq, exl3])
def test_experts_backward_pass_does_not_wait_for_the_gpu(gpu, make, monkeypatch):
    stored = [make(256, 128) for _ in range(5)]
    monkeypatch.setattr(gradients, "_EXPANDED_BYTES", 2 * 2 * 256 * 128)
    experts = bitkiln.Experts([each.layer(gpu) for each in stored])
    ids = torch.randint(-1, 5, (33, 2), device=gpu)
    x = torch.randn(33, 256).to(gpu, torch.bfloat16).requires_grad_()
    gradient = torch.randn(33, 2, 128).to(x)
    y = experts(x, ids)
    is_hopper = torch.cuda.get_device_capability()[0] == 9  # elsewhere torch's own product waits
    torch.cuda.set_sync_debug_mode("error" if is_hopper else "default")
    try:
        y.backward(gradient)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    weights = torch.stack([each.weight for each in stored]).to(gpu).double()
    weights = weights[ids] * (ids >= 0)[..., None, None]
    assert_matches(x.grad, (gradient.double().unsqueeze(2) @ weights).sum((1, 2)))


def pair_for(root, family, device):
    if family == "llama4_text":
        dense = write_dense(root / "dense", family, num_local_experts=4, intermediate_size_mlp=256)
        model = bitkiln.from_pretrained(dense, quantize={}, **placement(device))
        return model, copy.deepcopy(model).dequantize()
    make = {"make": lambda name, k, n: None} if family == "gpt_oss" else {}
    quantized, twin = write_pair(root, family, **make)
    return bitkiln.from_pretrained(quantized, **placement(device)), load_dense(twin, device)


def tuned(model, **settings):
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, **settings))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=0.1)
    return model


def trainable(model):
    return {name: p for name, p in model.named_parameters() if p.requires_grad}


@pytest.mark.parametrize("case", ADAPTERS)
def test_adapters_train_as_on_the_twin(tmp_path, case, device):
    family, settings = ADAPTERS[case]
    model, twin = pair_for(tmp_path, family, device)
    untuned = logits(model)
    model, twin = tuned(model, **settings), tuned(twin, **settings)
    ours, theirs = trainable(model), trainable(twin)
    assert {n: p.shape for n, p in ours.items()} == {n: p.shape for n, p in theirs.items()}
    assert case == "dora" or any(".experts." in name for name in ours)
    twin.save_pretrained(tmp_path / "adapter")
    model.load_adapter(tmp_path / "adapter", "default", is_trainable=True)
    if device == "cpu":  # in float16 a token may go to another expert
        for each in (model, twin):
            each(PROMPT, labels=PROMPT).loss.backward()
        assert max(relative_error(ours[name].grad, theirs[name].grad) for name in ours) <= 2e-3
    assert_same_logits(model, twin)
    assert relative_error(logits(model), untuned) > 0.1
    with model.disable_adapter():
        assert relative_error(logits(model), untuned) <= 2e-3


def test_an_adapter_on_experts_saves_loads_and_merges(tmp_path):
    model, twin = pair_for(tmp_path, "qwen3_moe", "cpu")
    model = tuned(pickle.loads(pickle.dumps(model)), target_modules="all-linear").eval()
    model.save_pretrained(tmp_path / "adapter")
    again = bitkiln.from_pretrained(tmp_path / "adapter")
    assert torch.equal(logits(again), logits(model))
    twin = peft.PeftModel.from_pretrained(twin, tmp_path / "adapter")
    assert_same_logits(again, twin)
    greedy = {"max_new_tokens": 4, "do_sample": False}
    assert torch.equal(again.generate(PROMPT, **greedy), twin.generate(PROMPT, **greedy))

    by_transformers = bitkiln.from_pretrained(tmp_path / "quantized")
    by_transformers.load_adapter(str(tmp_path / "adapter"))
    assert_same_logits(by_transformers, twin)
    assert torch.equal(by_transformers.generate(PROMPT, **greedy), twin.generate(PROMPT, **greedy))

    for safe_merge in (False, True):
        with pytest.raises(bitkiln.Error, match="dequantize"):
            again.base_model.model.model.layers[0].mlp.experts.merge(safe_merge)
    again.dequantize()
    assert_same_logits(again.merge_and_unload(), twin)


def test_experts_show_their_shape_but_hold_and_save_nothing_more(tmp_path):
    model, twin = pair_for(tmp_path, "qwen3_moe", "cpu")
    assert model.num_parameters() == twin.num_parameters()
    assert not any(key.endswith(tuple(STACKS)) for key in model.state_dict())
    model.load_state_dict(model.state_dict())
    name = "model.layers.0.mlp.experts.gate_up_proj"
    for target in (torch.bfloat16, "meta"):
        assert model.to(target).get_parameter(name).shape == twin.get_parameter(name).shape


def test_two_adapters_on_experts_add_up(tmp_path):
    models = pair_for(tmp_path, "qwen3_moe", "cpu")
    settings = {"target_modules": [], "target_parameters": STACKS}
    tuned(copy.deepcopy(models[1]), **settings).save_pretrained(tmp_path / "adapter")
    model, twin = (peft.PeftModel.from_pretrained(m, tmp_path / "adapter") for m in models)
    for each in (model, twin):
        each.load_adapter(tmp_path / "adapter", "second")
        each.base_model.set_adapter(["default", "second"])
    assert_same_logits(model, twin)


def test_an_adapter_that_does_not_fit_is_refused(tmp_path):
    model, _ = pair_for(tmp_path, "llama", "cpu")
    tuned(model, target_modules=["q_proj", "v_proj"]).save_pretrained(tmp_path / "adapter")
    file = tmp_path / "adapter" / "adapter_config.json"
    config = json.loads(file.read_text())
    for change, message in (
        ({"target_modules": ["q_proj"]}, "no place for .*v_proj"),
        ({"target_modules": ["q_proj", "k_proj", "v_proj"]}, "lacks .*k_proj"),
        ({"base_model_name_or_path": None}, "names no base model"),
    ):
        file.write_text(json.dumps(config | change))
        with pytest.raises(bitkiln.FormatError, match=message):
            bitkiln.from_pretrained(tmp_path / "adapter")


def test_a_classifiers_adapter_brings_its_head_to_a_language_model(tmp_path):
    quantized, twin = write_pair(tmp_path, pad_token_id=0)
    twin = transformers.AutoModelForSequenceClassification.from_pretrained(twin, num_labels=3)
    twin = tuned(twin, task_type="SEQ_CLS").eval()
    twin.peft_config["default"].base_model_name_or_path = str(quantized)
    twin.save_pretrained(tmp_path / "adapter")
    model = bitkiln.from_pretrained(tmp_path / "adapter", num_labels=3)
    assert relative_error(logits(model), logits(twin)) <= 2e-3


def test_the_commands_take_an_adapter(tmp_path, capsys):
    def report(*words):
        assert main([*map(str, words), "--json", "--device", "cpu"]) == 0
        return json.loads(capsys.readouterr().out)

    quantized, dense = write_pair(tmp_path)
    twin = tuned(load_dense(dense), target_modules="all-linear").eval()
    for base in (dense, quantized):
        write_tokenizer(base)
        twin.peft_config["default"].base_model_name_or_path = str(base)
        twin.save_pretrained(tmp_path / f"on {base.name}")
    adapter, text = tmp_path / "on quantized", tmp_path / "text"
    text.write_text(words := " ".join(f"w{token}" for token in PROMPT[0].tolist()))
    measured = report("evaluate", adapter, "--text", text, "--reference", tmp_path / "on twin")
    expected = twin(PROMPT[:1], labels=PROMPT[:1]).loss.exp().item()
    assert measured["perplexity"] == pytest.approx(expected, rel=1e-4)
    assert measured["kl_divergence"] < 1e-6
    tokens = twin.generate(PROMPT[:1], max_new_tokens=3, do_sample=False)[0, -3:].tolist()
    generated = report("generate", adapter, "--prompt", words, "--raw", "--max-new-tokens", 3)
    assert generated["text"] == " ".join(f"w{token}" for token in tokens)


def test_modules_to_save_are_trained_as_dense_copies(tmp_path, device):
    path, twin = write_pair(tmp_path, "qwen2")
    config = peft.LoraConfig(target_modules=["o_proj"], modules_to_save=["q_proj", "mlp"])
    bases = bitkiln.from_pretrained(path, **placement(device)), load_dense(twin)
    packed, dense = (peft.get_peft_model(base, copy.deepcopy(config)) for base in bases)
    assert_same_logits(packed, dense)
    trained = [
        {name: p for name, p in model.named_parameters() if p.requires_grad}
        for model in (packed, dense)
    ]
    assert trained[0].keys() == trained[1].keys()
    with torch.no_grad():
        for name, parameter in trained[0].items():
            if "modules_to_save" in name:
                parameter.mul_(0.5)
                trained[1][name].mul_(0.5)
    packed.save_pretrained(tmp_path / "adapter")
    assert_same_logits(bitkiln.from_pretrained(tmp_path / "adapter", **placement(device)), dense)
