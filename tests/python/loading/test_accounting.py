"""Every stored tensor is used, is known to be harmless, or is refused by name."""

import json
import re
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch import nn

import bitkiln
from bitkiln._commands import main
from bitkiln.integrations.transformers._weight_readers import layers_with_read_weights
from layers import fp8, gptq
from models import assert_same_logits, load_dense, read_tensors, rewrite, write_dense, write_pair

LAYER = "model.layers.0"
UP = f"{LAYER}.mlp.up_proj"


def with_tensors(directory, tensors, **config):
    rewrite(directory, read_tensors(directory) | tensors, **config)
    return directory


@pytest.mark.parametrize(
    ("name", "is_seen_without_the_model"),
    [
        (f"{UP}.pre_quant_scale", True),
        (f"{UP}.lora_A.weight", True),
        (f"{UP}.weight_scale", True),
        (f"{LAYER}.mlp.smoothing.scales", True),
        ("lm_head.weight_scale_inv", True),
        (f"{LAYER}.self_attn.q_norm.weight", False),
        ("model.layers.2.input_layernorm.weight", False),
        ("mystery", False),
    ],
)
def test_an_unused_tensor_is_refused(tmp_path, capsys, name, is_seen_without_the_model):
    quantized = with_tensors(write_pair(tmp_path)[0], {name: torch.ones(128)})
    words = name.removeprefix(f"{UP}.")
    with pytest.raises(bitkiln.FormatError, match=re.escape(words)):
        bitkiln.from_pretrained(quantized)
    commands = [["warm", quantized, "--arch", "sm_80"]]
    if is_seen_without_the_model:
        commands += [["inspect", quantized], ["dequantize", quantized, tmp_path / "out"]]
    for command in commands:
        assert main([str(word) for word in command]) == 1
        assert words in capsys.readouterr().err


def test_one_layer_with_an_unknown_tensor_is_refused(tmp_path):
    quantized = with_tensors(write_pair(tmp_path)[0], {f"{UP}.smoothing": torch.ones(128)})
    with pytest.raises(bitkiln.FormatError, match="smoothing"):
        bitkiln.Checkpoint(quantized).linear(UP)
    layer = gptq()
    with pytest.raises(bitkiln.FormatError, match="smoothing"):
        bitkiln.Linear.from_tensors(layer.tensors | {"smoothing": torch.ones(256)}, layer.config)


def test_harmless_tensors_may_stay(tmp_path):
    quantized, twin = write_pair(tmp_path)
    names = [f"{UP}.input_scale", f"{LAYER}.self_attn.k_scale", f"{LAYER}.self_attn.v_proj.v_scale"]
    names += [f"{LAYER}.self_attn.rotary_emb.inv_freq", "mtp.fc.weight", "model.layers.2.eh.weight"]
    names += [f"{LAYER}.input_layernorm.num_batches_tracked"]
    with_tensors(quantized, dict.fromkeys(names, torch.ones(1)), num_nextn_predict_layers=1)
    assert_same_logits(bitkiln.from_pretrained(quantized), load_dense(twin))
    assert main(["inspect", str(quantized)]) == 0


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int8, torch.int32])
@pytest.mark.parametrize("name", ["model.embed_tokens.weight", f"{LAYER}.mlp.experts.down_proj"])
def test_codes_never_pass_for_weights(tmp_path, name, dtype):
    dense = write_dense(tmp_path, "gpt_oss")
    codes = torch.ones_like(read_tensors(dense)[name]).to(dtype)
    with_tensors(dense, {name: codes}, quantization_config=fp8().config)
    with pytest.raises(bitkiln.FormatError, match=name.removesuffix(".weight")):
        bitkiln.from_pretrained(dense)


def test_what_can_be_read_in_two_ways_is_refused():
    layer = gptq(group_size=32, act_order=True)
    tensors = layer.tensors | {"g_idx": None}
    with pytest.raises(bitkiln.FormatError, match="act-order, but there is no g_idx"):
        bitkiln.Linear.from_tensors(tensors, layer.config)
    layer = gptq(group_size=32)
    static = layer.config | {"desc_act": True, "static_groups": True}
    in_order = bitkiln.Linear.from_tensors(layer.tensors | {"g_idx": None}, static)
    assert torch.equal(in_order.dequantize(), layer.weight)
    layer = fp8()
    with pytest.raises(bitkiln.FormatError, match="both weight_scale_inv and weight_scale"):
        bitkiln.Linear.from_tensors(layer.tensors | {"weight_scale": torch.ones(())}, layer.config)


def test_two_weights_for_one_parameter_are_refused(tmp_path):
    quantized = with_tensors(write_pair(tmp_path)[0], {"norm.weight": torch.zeros(128)})
    with pytest.raises(bitkiln.FormatError, match=r"two weights for model\.norm\.weight"):
        bitkiln.from_pretrained(quantized)


@pytest.mark.parametrize("shards", [1, 2])
def test_a_variant_in_a_subfolder_gives_all_the_weights(tmp_path, shards):
    usual, _ = write_pair(tmp_path)
    other, twin = write_pair(tmp_path / "other")
    tensors = read_tensors(other)
    files = {key: f"model.b-{i % shards}.safetensors" for i, key in enumerate(tensors)}
    for file in set(files.values()):
        save_file(
            {key: value for key, value in tensors.items() if files[key] == file}, usual / file
        )
    index = json.dumps({"metadata": {}, "weight_map": files})
    (usual / "model.safetensors.index.b.json").write_text(index)
    model = bitkiln.from_pretrained(tmp_path, subfolder=usual.name, variant="b")
    assert_same_logits(model, load_dense(twin))


def test_a_key_mapping_renames_quantized_modules_too(tmp_path):
    quantized, twin = write_pair(tmp_path)
    rewrite(quantized, {k.replace(".mlp.", ".ffn."): v for k, v in read_tensors(quantized).items()})
    model = bitkiln.from_pretrained(quantized, key_mapping={r"\.ffn\.": ".mlp."})
    assert_same_logits(model, load_dense(twin))


@pytest.mark.parametrize("saved_as", ["LlamaForCausalLM", "TheirLlamaForCausalLM"])
def test_an_auto_map_hides_no_class_of_transformers(tmp_path, saved_as):
    quantized, twin = write_pair(tmp_path)
    auto_map = {"AutoConfig": "theirs.Config", "AutoModelForCausalLM": f"theirs.{saved_as}"}
    rewrite(quantized, architectures=[saved_as], auto_map=auto_map)
    assert_same_logits(bitkiln.from_pretrained(quantized), load_dense(twin))


def test_a_multimodal_class_under_another_name_is_found():
    from bitkiln.integrations.transformers._classes import model_class

    config = transformers.LlavaConfig(architectures=["TheirsForConditionalGeneration"])
    config.auto_map = {"AutoModelForCausalLM": "theirs.TheirsForConditionalGeneration"}
    assert model_class(config) is transformers.LlavaForConditionalGeneration
    assert model_class(config, trust_remote_code=True) is transformers.AutoModelForCausalLM


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        for name in ("called", "inspected", "read", "aliased", "unless_fast"):
            self.add_module(name, nn.Linear(2, 2))
        self.listed = nn.ModuleList([nn.Linear(2, 2)])
        self.attention = nn.MultiheadAttention(2, 1)
        self.is_slow = False

    def forward(self, x):
        x = self.inspected(self.called(x).to(self.inspected.weight.dtype)) @ self.read.weight
        alias = self.aliased
        if self.is_slow:
            x = x @ self.unless_fast.weight
        return x @ alias.weight + sum(layer.weight for layer in self.listed)


def test_the_weights_that_a_model_reads_are_found():
    model = Reader()
    expected = {"read", "aliased", "listed", "listed.0", "attention.out_proj"}
    assert layers_with_read_weights(model) == expected
    model.is_slow = True
    assert layers_with_read_weights(model) == expected | {"unless_fast"}


_ENABLE = """
import sys, warnings, pytest, torch, transformers
from transformers import AutoModelForCausalLM, configuration_utils, modeling_utils
def patched():
    own = modeling_utils.get_hf_quantizer is transformers.quantizers.auto.get_hf_quantizer
    return not own or "open" in vars(configuration_utils)
import bitkiln
odd, unknown_to_them = sys.argv[1:]
with pytest.raises(bitkiln.FormatError, match="mystery"):
    bitkiln.from_pretrained(odd)
assert not patched()
prompt = torch.tensor([[1, 5, 9]])
before = AutoModelForCausalLM.from_pretrained(odd)(prompt).logits
bitkiln.enable("transformers")
with pytest.warns(UserWarning, match="without bitkiln.*mystery"):
    assert torch.equal(AutoModelForCausalLM.from_pretrained(odd)(prompt).logits, before)
with pytest.raises(bitkiln.FormatError, match="mystery"):
    AutoModelForCausalLM.from_pretrained(unknown_to_them)
"""


def test_only_enable_changes_transformers_and_it_breaks_nothing(tmp_path):
    modelopt = fp8().config | {"quant_method": "modelopt", "quant_algo": "FP8"}
    paths = [
        write_pair(
            tmp_path / name,
            "llama",
            lambda _, k, n: fp8(k, n, 64),
            config | {"weight_block_size": [64, 64]},
        )[0]
        for name, config in (("fp8", fp8().config), ("modelopt", modelopt))
    ]
    for path in paths:
        with_tensors(path, {"mystery": torch.ones(1)})
    command = [sys.executable, "-c", _ENABLE, *paths]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr


_REMOTE_CODE = """
import torch, transformers

class GainedLinear(torch.nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes, bias=False)
        self.gain = torch.nn.Parameter(torch.ones(self.out_features))

    def forward(self, x):
        return super().forward(x) * self.gain

class TheirModel(transformers.LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.model.layers[0].mlp.up_proj = GainedLinear(128, 256)
"""


def test_a_layer_of_remote_code_keeps_its_own_forward(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path))
    monkeypatch.syspath_prepend(tmp_path)
    quantized, twin = write_pair(tmp_path)
    gain = torch.rand(256) + 0.5
    (quantized / "theirs.py").write_text(_REMOTE_CODE)
    with_tensors(
        quantized, {f"{UP}.gain": gain}, auto_map={"AutoModelForCausalLM": "theirs.TheirModel"}
    )
    with_tensors(twin, {f"{UP}.weight": read_tensors(twin)[f"{UP}.weight"] * gain[:, None]})
    with pytest.warns(UserWarning, match="up_proj"):
        model = bitkiln.from_pretrained(quantized, trust_remote_code=True)
    assert type(model.get_submodule(UP)).__name__ == "GainedLinear"
    assert_same_logits(model, load_dense(twin))


ENCODER = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "vocab_size": 40,
}
IDS = {"input_ids": torch.tensor([[5, 9, 7]])}


def speech_model():
    convolutions = {"conv_dim": [32], "conv_stride": [5], "conv_kernel": [10]}
    config = transformers.Wav2Vec2Config(**ENCODER, **convolutions)
    return transformers.Wav2Vec2ForCTC(config), {"input_values": torch.randn(1, 200)}


def image_to_text_model():
    config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(
        transformers.ViTConfig(**ENCODER, image_size=16), transformers.BertConfig(**ENCODER)
    )
    inputs = {"pixel_values": torch.randn(1, 3, 16, 16), "decoder_input_ids": IDS["input_ids"]}
    return transformers.VisionEncoderDecoderModel(config), inputs


def save_without(directory, model, left_out):
    model.save_pretrained(directory)
    tensors = read_tensors(directory)
    kept = {key: value for key, value in tensors.items() if left_out not in key}
    assert len(kept) < len(tensors)
    rewrite(directory, kept)


def assert_loads_as(directory, dense, inputs):
    loaded = bitkiln.from_pretrained(directory, quantize={"group_size": 32})
    assert type(loaded) is type(dense)
    expected = bitkiln.quantize(dense.eval(), group_size=32)
    torch.testing.assert_close(loaded(**inputs)[0], expected(**inputs)[0])


@pytest.mark.parametrize(
    ("make", "left_out"), [(speech_model, "masked_spec_embed"), (image_to_text_model, "pooler")]
)
def test_a_weight_that_inference_does_not_read_may_be_missing(tmp_path, make, left_out):
    model, inputs = make()
    save_without(tmp_path, model, left_out)
    assert_loads_as(tmp_path, model, inputs)


@pytest.mark.parametrize(
    ("kind", "left_out"), [("BertForSequenceClassification", "pooler"), ("BertForMaskedLM", "cls.")]
)
def test_a_weight_that_the_head_reads_may_not(tmp_path, kind, left_out):
    save_without(
        tmp_path, getattr(transformers, kind)(transformers.BertConfig(**ENCODER)), left_out
    )
    with pytest.raises(bitkiln.FormatError, match=f"has no weight.*{left_out}"):
        bitkiln.from_pretrained(tmp_path, quantize={"group_size": 32})


@pytest.mark.parametrize("family", ["MPNet", "Roberta"])
def test_an_embedder_that_names_a_masked_lm_loads_as_its_encoder(tmp_path, family):
    config = getattr(transformers, f"{family}Config")(**ENCODER)
    encoder = transformers.AutoModel.from_config(config)
    dense, quantized = tmp_path / "dense", tmp_path / "quantized"
    encoder.save_pretrained(dense)
    rewrite(dense, architectures=[f"{family}ForMaskedLM"])
    assert_loads_as(dense, encoder, IDS)
    assert main(["quantize", str(dense), str(quantized), "--group-size", "32"]) == 0
    torch.testing.assert_close(bitkiln.from_pretrained(quantized)(**IDS)[0], encoder(**IDS)[0])
