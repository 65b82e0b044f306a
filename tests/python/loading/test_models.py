"""What people do with a model once it has loaded."""

import copy
import json
import pickle

import pytest
import torch

import bitkiln
from layers import activations, assert_matches, awq, fp8, gptq, relative_error
from models import (
    PROMPT,
    assert_same_logits,
    load_dense,
    logits,
    placement,
    read_tensors,
    write_dense,
    write_pair,
)


@pytest.fixture(params=["qwen2", "qwen3_moe"])
def pair(request, tmp_path):
    return write_pair(tmp_path, request.param)


def test_moving(pair, device):
    model = bitkiln.from_pretrained(pair[0])
    logits(model)
    model.to(device, placement(device)["dtype"])
    assert_same_logits(model, load_dense(pair[1], device))
    assert_same_logits(model.to("cpu", torch.float32), load_dense(pair[1]))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copying(pair, device, duplicate):
    model = bitkiln.from_pretrained(pair[0], **placement(device))
    assert_same_logits(duplicate(model), load_dense(pair[1], device))


@pytest.mark.parametrize("act_order", [False, True])
def test_state_dict_moves_between_fused_and_plain_layers(tmp_path, device, act_order):
    other = write_pair(tmp_path / "other", "qwen2")[0]
    quantized, twin = write_pair(tmp_path, "qwen2", lambda _, k, n: gptq(k, n, 4, 32, act_order))
    state = bitkiln.from_pretrained(quantized, fuse=False).state_dict()
    model = bitkiln.from_pretrained(other, **placement(device))
    logits(model)
    model.load_state_dict(state)
    assert_same_logits(model, load_dense(twin, device))
    assert model.state_dict().keys() == state.keys()
    model.save_pretrained(tmp_path / "saved")
    saved, stored = as_bytes(tmp_path / "saved"), as_bytes(quantized)
    # On a GPU the model is float16, so the dense tensors that it was given are saved as that.
    kept = [key for key in stored if device == "cpu" or stored[key][0] != torch.float32]
    assert saved.keys() == stored.keys()
    assert {key: saved[key] for key in kept} == {key: stored[key] for key in kept}


def count_products(function):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function()
    return sum(event.name == "bitkiln::linear" for event in profile.events())


@pytest.mark.parametrize(("fuse", "products"), [(True, 8), (False, 14)])
def test_fusing_saves_products(tmp_path, fuse, products):
    model = bitkiln.from_pretrained(write_pair(tmp_path, "qwen2")[0], fuse=fuse)
    assert count_products(lambda: logits(model)) == products


def test_a_fused_layer_is_right_on_its_own(tmp_path, device):
    model = bitkiln.from_pretrained(write_pair(tmp_path, "qwen2")[0], **placement(device))
    q, k, v = (model.get_submodule(f"model.layers.0.self_attn.{name}_proj") for name in "qkv")
    x, other = activations(3, 128, device=device), activations(3, 128, device=device)

    def check(layer, x):
        assert_matches(layer(x), x.double() @ layer.dequantize().double().T + layer.bias)

    for layer, given in [(v, x), (q, x), (k, other), (k, other), (v, x)]:
        check(layer, given)
    x.mul_(2)
    check(k, x)
    v.bias.add_(1)
    k.bias = torch.nn.Parameter(k.bias + 1, requires_grad=False)
    check(v, other)
    check(k, other)
    assert q.nbytes == 2 * k.nbytes
    check(bitkiln.Linear.concat([k.shard(0, 8, 24), v]), x)


def test_a_whole_model_compiles_to_one_graph(pair, device):
    torch.compiler.reset()
    model = bitkiln.from_pretrained(pair[0], **placement(device))
    expected = logits(model)
    model.compile(fullgraph=True, backend="aot_eager")
    assert relative_error(logits(model), expected) < 2e-3


def as_bytes(directory):
    tensors = read_tensors(directory).items()
    return {k: (v.dtype, v.shape, v.flatten().view(torch.uint8).tolist()) for k, v in tensors}


@pytest.mark.parametrize(
    ("family", "make"),
    [
        ("qwen2", lambda _, k, n: gptq(k, n, group_size=32, act_order=True)),
        ("qwen3_moe", lambda _, k, n: fp8(k, n)),
        ("mixtral", lambda _, k, n: awq(k, n)),
        ("gpt_oss", lambda _, k, n: None),
    ],
)
def test_saving_gives_back_the_checkpoint(tmp_path, family, make):
    quantized, twin = write_pair(tmp_path, family, make)
    original = as_bytes(quantized)
    model = bitkiln.from_pretrained(quantized)
    model.load_state_dict(model.state_dict())
    model.save_pretrained(tmp_path / "saved", max_shard_size="100KB")
    assert as_bytes(tmp_path / "saved") == original
    assert torch.equal(logits(bitkiln.from_pretrained(tmp_path / "saved")), logits(model))
    assert_same_logits(model.dequantize(), load_dense(twin))


def test_saving_over_the_checkpoint(tmp_path):
    quantized, _ = write_pair(tmp_path)
    original, model = as_bytes(quantized), bitkiln.from_pretrained(quantized)
    for _ in range(2):
        model.save_pretrained(quantized)
    assert as_bytes(quantized) == original


def test_saving_keeps_the_order_of_rules_and_a_trained_bias(tmp_path):
    rules = {r".*\.q_proj": {"group_size": 32}, ".*": {"group_size": 64}}
    quantized, _ = write_pair(
        tmp_path,
        "qwen2",
        lambda name, k, n: gptq(k, n, group_size=32 if name.endswith("q_proj") else 64),
        gptq().config | {"dynamic": rules},
    )
    model = bitkiln.from_pretrained(quantized)
    model.model.layers[0].self_attn.v_proj.bias.add_(1)
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(bitkiln.from_pretrained(tmp_path / "saved")), logits(model))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen2", {}),
        ("qwen2", {"bits": 3, "group_size": 32, "symmetric": False, "lm_head": True}),
        ("mixtral", {"bits": 8, "group_size": -1}),
    ],
)
def test_a_model_rounded_on_load_saves_as_gptq(tmp_path, family, settings):
    dense = write_dense(tmp_path / "dense", family, tie_word_embeddings=True)
    model = bitkiln.from_pretrained(dense, quantize=settings)
    model.save_pretrained(tmp_path / "saved")
    config = json.loads((tmp_path / "saved" / "config.json").read_text())["quantization_config"]
    assert (config["quant_method"], config["bits"]) == ("gptq", settings.get("bits", 4))
    assert torch.equal(logits(bitkiln.from_pretrained(tmp_path / "saved")), logits(model))


def with_lora(model):
    peft = pytest.importorskip("peft")
    torch.manual_seed(1)
    settings = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj", "o_proj"])
    return peft.get_peft_model(model, settings)


def train(model, steps=6):
    prompt, losses = PROMPT.to(model.device), []
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        loss = model(prompt, labels=prompt).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def test_lora_trains_as_on_the_dense_twin(pair, device):
    losses = train(with_lora(bitkiln.from_pretrained(pair[0], **placement(device))))
    assert losses[-1] < losses[0] - 0.1
    assert losses == pytest.approx(train(with_lora(load_dense(pair[1], device))), rel=2e-2)


def test_lora_with_gradient_checkpointing(tmp_path):
    quantized, _ = write_pair(tmp_path, "qwen2")
    model = bitkiln.from_pretrained(quantized)
    model.gradient_checkpointing_enable()
    expected = train(with_lora(bitkiln.from_pretrained(quantized)), 3)
    assert train(with_lora(model).train(), 3) == pytest.approx(expected)


def test_lora_saves_reloads_and_merges(tmp_path):
    peft = pytest.importorskip("peft")
    quantized, _ = write_pair(tmp_path, "qwen2")
    model = with_lora(bitkiln.from_pretrained(quantized))
    train(model)
    model.save_pretrained(tmp_path / "adapter")
    reloaded = peft.PeftModel.from_pretrained(
        bitkiln.from_pretrained(quantized), tmp_path / "adapter"
    )
    assert torch.equal(logits(reloaded), logits(model))
    with pytest.raises(bitkiln.Error, match=r"first call the model's dequantize\(\)"):
        reloaded.merge_and_unload()
    reloaded.dequantize()
    assert_same_logits(reloaded.merge_and_unload(), model)
