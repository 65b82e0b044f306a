import json
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import save_file

import bitkiln
from layers import assert_matches, awq, fp8, gptq, layer_vector, layer_vector_names
from models import (
    PROMPT,
    assert_same_logits,
    load_dense,
    logits,
    placement,
    read_tensors,
    rewrite,
    write_dense,
    write_pair,
)

FORMATS = {
    "gptq": lambda name, k, n: gptq(k, n),
    "act-order": lambda name, k, n: gptq(k, n, group_size=32, act_order=True),
    "awq": lambda name, k, n: awq(k, n),
    "fp8": lambda name, k, n: fp8(k, n),
}
UP = "model.layers.0.mlp.up_proj"


def packed_modules(model, kind=None):
    return [n for n, module in model.named_modules() if isinstance(module, kind or bitkiln.Linear)]


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("kind", FORMATS)
def test_logits_equal_the_dense_twins(tmp_path, device, kind, fuse):
    quantized, twin = write_pair(tmp_path, "qwen2", FORMATS[kind])
    model, report = bitkiln.from_pretrained(
        quantized, fuse=fuse, output_loading_info=True, **placement(device)
    )
    assert not any(report.values())
    assert len(packed_modules(model)) == 14
    assert_same_logits(model, load_dense(twin, device))


@pytest.mark.parametrize("name", layer_vector_names())
def test_every_format_loads(tmp_path, name):
    vector = layer_vector(name)
    n, k = vector.stored.weight.shape
    write_dense(
        tmp_path,
        hidden_size=k,
        intermediate_size=n,
        num_hidden_layers=1,
        num_attention_heads=1,
        num_key_value_heads=1,
    )
    tensors = read_tensors(tmp_path)
    del tensors[f"{UP}.weight"]
    tensors |= {f"{UP}.{leaf}": tensor for leaf, tensor in vector.stored.tensors.items()}
    config = vector.stored.config
    if "dynamic" in config:  # its rules are for a module named "layer"
        rules = config["dynamic"].items()
        config["dynamic"] = {rule.replace("+:lay", "+:mod"): settings for rule, settings in rules}
    if "layer" in (rules := config.get("layer_quant_config") or {}):  # as are Quark's
        rules[UP] = rules.pop("layer")
    for group in (config.get("transform_config") or {}).get("config_groups", {}).values():
        for use in group["apply"]:  # the other layers are dense, and have no transform
            use["targets"] = [UP]
    rewrite(tmp_path, tensors, quantization_config=config)
    model = bitkiln.from_pretrained(tmp_path)
    assert packed_modules(model) == [UP]
    assert_matches(model.get_submodule(UP)(vector.x), vector.y)
    assert logits(model).isfinite().all()


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral"])
def test_mixtures_of_experts(tmp_path, device, family, kind):
    quantized, twin = write_pair(tmp_path, family, FORMATS[kind])
    model, report = bitkiln.from_pretrained(
        quantized, output_loading_info=True, **placement(device)
    )
    assert not any(report.values())
    assert len(packed_modules(model, bitkiln.Experts)) == (6 if kind == "act-order" else 4)
    assert_same_logits(model, load_dense(twin, device))


def test_gpt_oss(tmp_path, device):
    quantized, twin = write_pair(tmp_path, "gpt_oss", lambda name, k, n: None)
    model, report = bitkiln.from_pretrained(
        quantized, output_loading_info=True, **placement(device)
    )
    assert not any(report.values())
    assert len(packed_modules(model, bitkiln.Experts)) == 4
    assert_same_logits(model, load_dense(twin, device))


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("narrow", ["q_proj|k_proj|v_proj", "k_proj"])
def test_per_module_overrides(tmp_path, device, fuse, narrow):
    def make(name, k, n):
        return gptq(k, n, group_size=32 if name.endswith(tuple(narrow.split("|"))) else 128)

    config = gptq().config | {"dynamic": {rf"+:.*\.({narrow})": {"group_size": 32}}}
    quantized, twin = write_pair(tmp_path, make=make, config=config)
    model = bitkiln.from_pretrained(quantized, fuse=fuse, **placement(device))
    dense = load_dense(twin)
    for name in packed_modules(model):
        assert torch.equal(
            model.get_submodule(name).dequantize().cpu(), dense.get_submodule(name).weight
        )
    assert_same_logits(model, load_dense(twin, device))


def test_shards_and_a_config_file_of_its_own(tmp_path):
    quantized, twin = write_pair(tmp_path)
    tensors = read_tensors(quantized)
    (quantized / "model.safetensors").unlink()
    files = {key: f"model-{index % 2}.safetensors" for index, key in enumerate(tensors)}
    for file in set(files.values()):
        save_file({k: v for k, v in tensors.items() if files[k] == file}, quantized / file)
    index = {"metadata": {}, "weight_map": files}
    (quantized / "model.safetensors.index.json").write_text(json.dumps(index))
    (quantized / "quantize_config.json").write_text(json.dumps(gptq().config))
    rewrite(quantized, quantization_config=None)
    assert_same_logits(bitkiln.from_pretrained(quantized), load_dense(twin))


def test_an_older_quantizers_file(tmp_path):
    quantized, twin = write_pair(tmp_path)
    rewrite(quantized, read_tensors(quantized) | {f"{UP}.bias": torch.zeros(256).half()})
    (quantized / "model.safetensors").rename(quantized / "gptq_model-4bit-128g.safetensors")
    model = bitkiln.from_pretrained(quantized)
    assert model.get_submodule(UP).bias is None
    assert_same_logits(model, load_dense(twin))


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3_moe"])
@pytest.mark.parametrize("lm_head", [False, True])
def test_rounding_on_load(tmp_path, device, family, lm_head):
    write_dense(tmp_path, family, tie_word_embeddings=True)
    settings = {"bits": 8, "group_size": 32, "lm_head": lm_head}
    model = bitkiln.from_pretrained(tmp_path, quantize=settings, **placement(device))
    assert isinstance(model.lm_head, bitkiln.Linear) == lm_head
    assert len(packed_modules(model)) == (14 if family == "llama" else 8) + lm_head
    actual, dense = logits(model).flatten(), logits(load_dense(tmp_path, device)).flatten()
    assert not torch.equal(actual, dense)
    assert torch.cosine_similarity(actual.float(), dense.float(), 0) > 0.99
    assert_matches(logits(model.dequantize()).bfloat16(), actual.view(2, 7, -1))


def test_rounding_the_head_of_a_quantized_model(tmp_path):
    quantized, _ = write_pair(tmp_path)
    model = bitkiln.from_pretrained(quantized, quantize={"lm_head": True})
    assert len(packed_modules(model)) == 15
    with pytest.raises(bitkiln.Error, match="quantized already"):
        bitkiln.from_pretrained(quantized, quantize={"bits": 4})
    with pytest.raises(bitkiln.Error, match="groupsize"):
        bitkiln.from_pretrained(quantized, quantize={"groupsize": 4})


def test_a_dense_model_stays_dense_with_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="not quantized"):
        model = bitkiln.from_pretrained(write_dense(tmp_path))
    assert torch.equal(logits(model), logits(load_dense(tmp_path)))


def test_a_wide_model_is_narrowed_for_a_gpu(tmp_path, gpu):
    model = bitkiln.from_pretrained(write_pair(tmp_path)[0], device_map=gpu)
    assert logits(model).dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("family", "lost"),
    [
        ("llama", f"{UP}.qweight"),
        ("llama", f"{UP}.scales"),
        ("llama", f"{UP}."),
        ("llama", "lm_head.weight"),
        ("qwen2", "model.layers.1.self_attn.q_proj.bias"),
        ("qwen3_moe", "model.layers.1.mlp.experts.2.up_proj.qzeros"),
        ("qwen3_moe", "model.layers.1.mlp.experts.2."),
        ("qwen3_moe", "model.layers.1.mlp.experts."),
    ],
)
def test_a_missing_tensor_is_an_error(tmp_path, family, lost):
    quantized, _ = write_pair(tmp_path, family)
    rewrite(quantized, {k: v for k, v in read_tensors(quantized).items() if not k.startswith(lost)})
    with pytest.raises(bitkiln.FormatError, match=lost.rpartition(".")[0]):
        bitkiln.from_pretrained(quantized)


def test_other_faults_of_a_checkpoint(tmp_path):
    quantized, _ = write_pair(tmp_path)
    with pytest.raises(bitkiln.FormatError, match=r"mlp\.\w+_proj.*512"):
        bitkiln.from_pretrained(quantized, intermediate_size=512)
    with pytest.raises(bitkiln.Error, match="disk"):
        device_map = {"model": "disk", "lm_head": "cpu"}
        bitkiln.from_pretrained(quantized, device_map=device_map, offload_folder=tmp_path / "disk")
    file = quantized / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(bitkiln.FormatError, match=r"model\.safetensors"):
        bitkiln.from_pretrained(quantized)
    with pytest.raises(bitkiln.Error, match="absent"):
        bitkiln.from_pretrained(tmp_path / "absent")


def test_offloading_to_the_cpu(tmp_path, gpu):
    quantized, twin = write_pair(tmp_path, "qwen2")
    parts = ("model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.norm", "lm_head")
    device_map = dict.fromkeys(parts, 0) | {"model.layers.1": "cpu"}
    model = bitkiln.from_pretrained(quantized, device_map=device_map, dtype=torch.float16)
    for _ in range(2):
        assert_same_logits(model, load_dense(twin, gpu))
    assert [layer.mlp.down_proj._packed.device.type for layer in model.model.layers] == [gpu, "cpu"]


def test_an_automatic_device_map_counts_the_packed_layers(tmp_path):
    quantized, twin = write_pair(tmp_path)
    model = bitkiln.from_pretrained(quantized, device_map="auto", max_memory={"cpu": 400_000})
    assert_same_logits(model, load_dense(twin))
    with pytest.raises(bitkiln.Error, match="disk"):
        bitkiln.from_pretrained(
            quantized, device_map="auto", max_memory={"cpu": 200_000}, offload_folder=tmp_path
        )


_ENABLE = """
import sys, torch, bitkiln
from transformers import AutoModel, AutoModelForCausalLM, GPTQConfig
bitkiln.enable("transformers")
quantized, twin = sys.argv[1:]
prompt = torch.tensor([[1, 5, 9]])
model, dense = (AutoModelForCausalLM.from_pretrained(path) for path in (quantized, twin))
assert isinstance(model.model.layers[0].mlp.up_proj, bitkiln.Linear)
assert not hasattr(dense, "hf_quantizer")
torch.testing.assert_close(model(prompt).logits, dense(prompt).logits, rtol=0, atol=1e-2)
body = AutoModel.from_pretrained(quantized, quantization_config=GPTQConfig(4))
assert torch.equal(body(prompt)[0], model.model(prompt)[0])
"""


def test_enable(tmp_path):
    command = [sys.executable, "-c", _ENABLE, *write_pair(tmp_path)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    with pytest.raises(bitkiln.Error, match="tensorflow"):
        bitkiln.enable("tensorflow")


def test_transformers_own_generation(tmp_path):
    quantized, twin = write_pair(tmp_path)
    settings = transformers.GenerationConfig(max_new_tokens=8, do_sample=False, pad_token_id=0)
    tokens = bitkiln.from_pretrained(quantized).generate(PROMPT, settings)
    assert torch.equal(tokens, load_dense(twin).generate(PROMPT, settings))
