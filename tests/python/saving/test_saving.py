"""save_pretrained writes the model as it is now, whatever has become of its source."""

import copy
import json
import os
import pickle
import re
import shutil
import types
import warnings
from pathlib import Path

import huggingface_hub
import pytest
import torch
import transformers
from torch import nn

import bitkiln
from bitkiln.integrations.transformers import _enabling
from bitkiln.integrations.transformers._saving import _recorder
from layers import Stored, awq, exl3, fp8, gptq, layer_vector, layer_vector_names, pack_words
from layers import relative_error as error_between
from models import PROMPT, logits, placement, read_tensors, rewrite, write_dense, write_pair


def compressed(k, n, bits=4):
    codes = torch.randint(0, 2**bits, (n, k))
    scales = ((torch.rand(n, k // 32) + 0.5) * 3 / (2**bits * k**0.5)).half()
    tensors = {"weight_packed": pack_words(codes, bits), "weight_scale": scales}
    weights = {"num_bits": bits, "type": "int", "strategy": "group", "group_size": 32}
    config = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    config |= {"config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}}}
    weight = (codes - 2 ** (bits - 1)) * scales.float().repeat_interleave(32, 1)
    tensors["weight_shape"] = torch.tensor([n, k])
    return Stored(tensors, config | {"ignore": ["lm_head"]}, weight)


def padded_exl3(k, n):
    stored = exl3(k, -(-n // 128) * 128)
    return Stored(stored.tensors, stored.config, stored.weight[:n])


FORMATS = {"gptq": gptq, "awq": awq, "compressed": compressed, "fp8": fp8, "exl3": padded_exl3}


def write(root, format="gptq", family="llama", **settings):
    def make(_name, k, n):
        return None if family == "gpt_oss" else FORMATS[format](k, n)

    return write_pair(root, family, make, **settings)[0]


def as_bytes(directory):
    tensors = read_tensors(directory).items()
    return {
        k: (v.dtype, v.shape, v.flatten().view(torch.uint8).numpy().tobytes()) for k, v in tensors
    }


def config_in(directory):
    return json.loads((directory / "config.json").read_text())


def packed_names(model):
    kinds = bitkiln.Linear, bitkiln.Experts
    modules = model.named_modules(remove_duplicate=False)
    return {name for name, module in modules if isinstance(module, kinds)}


def assert_round_trip(model, directory, **keywords):
    """The model comes back with the same layers packed and the same logits, and saves alike."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        model.save_pretrained(directory, **keywords)
    again = bitkiln.from_pretrained(directory, device_map=str(model.device))
    assert packed_names(again) == packed_names(model)
    assert error_between(logits(again), logits(model)) < (
        1e-5 if model.dtype.itemsize > 2 else 2e-2
    )
    again.save_pretrained(twice := directory.with_name(f"{directory.name}-twice"))
    assert as_bytes(twice) == as_bytes(directory)
    return again


@pytest.fixture
def enabled(monkeypatch):
    """bitkiln.enable("transformers"), for one test."""
    modeling, base = transformers.modeling_utils, transformers.PreTrainedModel
    monkeypatch.setattr(modeling, "get_hf_quantizer", modeling.get_hf_quantizer)
    monkeypatch.setattr(base, "from_pretrained", vars(base)["from_pretrained"])
    _enabling.enable.__wrapped__()


# Models that have not been edited.


@pytest.mark.parametrize("format", FORMATS)
def test_an_unedited_model_saves_byte_for_byte(tmp_path, device, format):
    source = write(tmp_path, format, "qwen2")
    model = bitkiln.from_pretrained(source, **placement(device))
    assert_round_trip(model, tmp_path / "saved", max_shard_size="100KB")
    assert as_bytes(tmp_path / "saved") == as_bytes(source)
    stored = config_in(source)["quantization_config"]
    assert config_in(tmp_path / "saved")["quantization_config"] == stored


@pytest.mark.parametrize("name", layer_vector_names())
def test_packing_keeps_the_fingerprint_of_every_format(device, name):
    stored = layer_vector(name).stored
    read = bitkiln._binding.weight.Weight.from_tensors(stored.tensors, stored.config, "layer")
    saved = stored.layer(device).state_dict()["quantized_weight"]
    assert bitkiln._binding.weight.Weight.from_saved(saved).fingerprint() == read.fingerprint()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_cast_of_loading_is_undone_and_a_later_one_is_not(tmp_path, dtype):
    source = write(tmp_path, family="qwen2")
    tensors = read_tensors(source)
    rewrite(source, {k: v.half() if v.is_floating_point() else v for k, v in tensors.items()})
    model = bitkiln.from_pretrained(source, dtype=dtype)
    assert assert_round_trip(model, tmp_path / "saved").dtype == dtype
    assert as_bytes(tmp_path / "saved") == as_bytes(source)
    model.model.norm.weight.data += 1e-1
    assert torch.equal(logits(assert_round_trip(model, tmp_path / "trained")), logits(model))
    other = torch.bfloat16 if dtype == torch.float32 else torch.float32
    assert_round_trip(model.to(other), tmp_path / "cast")
    assert read_tensors(tmp_path / "cast")["lm_head.weight"].dtype == other


def quantize_in_place(directory, pattern):
    tensors = read_tensors(directory)
    for key in [key for key in tensors if re.search(rf"{pattern}\.weight$", key)]:
        stored = compressed(*tensors.pop(key).T.shape)
        tensors |= {key.replace(".weight", f".{leaf}"): v for leaf, v in stored.tensors.items()}
    rewrite(directory, tensors, quantization_config=stored.config)
    return directory


def write_gemma3(directory):
    text = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4
    )
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained(directory)
    return quantize_in_place(directory, "language_model.*_proj")


def test_a_multimodal_model_keeps_its_names(tmp_path):
    source = write_gemma3(tmp_path / "source")
    model = bitkiln.from_pretrained(source)
    assert_round_trip(model, tmp_path / "saved")
    assert as_bytes(tmp_path / "saved") == as_bytes(source)
    layers = model.model.language_model.layers
    layers[0].mlp, layers[1].mlp = layers[1].mlp, layers[0].mlp
    assert_round_trip(model, tmp_path / "swapped")
    assert as_bytes(tmp_path / "swapped").keys() == as_bytes(source).keys()


def test_names_without_a_prefix_and_a_stored_tied_head_stay(tmp_path):
    source = write(tmp_path, tie_word_embeddings=True)
    tensors = {key.removeprefix("model."): value for key, value in read_tensors(source).items()}
    for more in ({}, {"lm_head.weight": tensors["embed_tokens.weight"]}):
        rewrite(source, tensors | more)
        assert_round_trip(bitkiln.from_pretrained(source), tmp_path / "saved")
        assert as_bytes(tmp_path / "saved") == as_bytes(source)


def test_the_checkpoints_model_type_stays(tmp_path):
    source = write(tmp_path, family="mistral")
    rewrite(source, layer_types=["full_attention", "sliding_attention"], sliding_window=4)
    assert transformers.AutoConfig.from_pretrained(source).model_type != "mistral"
    assert_round_trip(bitkiln.from_pretrained(source), tmp_path / "saved")
    for key in ("model_type", "architectures"):
        assert config_in(tmp_path / "saved")[key] == config_in(source)[key]


def test_a_model_for_another_task_is_saved_as_its_own_class(tmp_path, enabled):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        source := write(tmp_path), pad_token_id=0
    )
    assert type(assert_round_trip(model, tmp_path / "saved")) is type(model)
    assert as_bytes(tmp_path / "saved").keys() ^ as_bytes(source) == {
        "lm_head.weight",
        "score.weight",
    }


def test_a_language_model_loaded_alone_keeps_the_other_parts(tmp_path, enabled):
    text = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1, "layer_types": ["full_attention"]}
    vision = {"hidden_size": 32, "intermediate_size": 32, "depth": 1, "out_hidden_size": 64}
    config = transformers.Qwen3_5Config(text_config=text, vision_config=vision | {"num_heads": 2})
    transformers.Qwen3_5ForConditionalGeneration(config).save_pretrained(tmp_path / "source")
    source = quantize_in_place(tmp_path / "source", "mlp.*_proj")
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    assert not hasattr(model.config, "vision_config")
    model.save_pretrained(tmp_path / "saved")
    assert as_bytes(tmp_path / "saved") == as_bytes(source)
    whole = [bitkiln.from_pretrained(path) for path in (tmp_path / "saved", source)]
    assert torch.equal(*map(logits, whole))


def test_an_edited_quantization_config_is_saved_if_it_is_true(tmp_path):
    model = bitkiln.from_pretrained(write(tmp_path))
    model.config.quantization_config["note"] = "mine"
    assert assert_round_trip(model, tmp_path / "saved").config.quantization_config["note"] == "mine"
    model.config.quantization_config["checkpoint_format"] = "gptq_v2"
    with pytest.raises(bitkiln.Error, match="would get another weight"):
        model.save_pretrained(tmp_path / "saved")


def write_with_unused_tensors(root):
    """Two blocks with KV-cache scales, and a third for speculation."""
    sizes = {"n_routed_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
    sizes |= {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 0}
    source = write(root, "compressed", "glm4_moe", **sizes, num_nextn_predict_layers=1)
    tensors = read_tensors(source)
    tensors |= {k.replace("layers.1.", "layers.2."): v for k, v in tensors.items()}
    for block in (0, 1):
        tensors[f"model.layers.{block}.self_attn.k_scale"] = torch.tensor([block + 1.0])
        tensors[f"model.layers.{block}.self_attn.o_proj.input_scale"] = torch.tensor([block + 1.0])
    rewrite(source, tensors)
    return source


@pytest.mark.parametrize("held_bytes", [0, 1 << 20])
def test_unused_tensors_are_kept(tmp_path, monkeypatch, held_bytes):
    monkeypatch.setattr(_recorder, "_MAX_HELD_BYTES", held_bytes)
    source = write_with_unused_tensors(tmp_path)
    original, model = as_bytes(source), bitkiln.from_pretrained(source)
    assert_round_trip(model, tmp_path / "saved")
    assert as_bytes(tmp_path / "saved") == original

    del model.model.layers[0]
    model.config.num_hidden_layers, model.model.layers[0].self_attn.layer_idx = 1, 0
    assert_round_trip(model, tmp_path / "shorter")
    assert as_bytes(tmp_path / "shorter") == {
        re.sub(r"layers\.(\d)", lambda block: f"layers.{int(block[1]) - 1}", name): value
        for name, value in original.items()
        if "layers.0" not in name
    }


# Models that have.


def swap(model):
    first, second = model.model.layers
    first.mlp, second.mlp = second.mlp, first.mlp


def swap_fused_parts(model):
    attention = model.model.layers[0].self_attn
    attention.k_proj, attention.v_proj = attention.v_proj, attention.k_proj


def share(model):
    model.model.layers[1].mlp = model.model.layers[0].mlp


def set_blocks(model, blocks):
    model.model.layers = nn.ModuleList(blocks)
    model.config.num_hidden_layers = len(blocks)
    if getattr(model.config, "layer_types", None):
        model.config.layer_types = [model.config.layer_types[b.self_attn.layer_idx] for b in blocks]
    for index, block in enumerate(blocks):
        block.self_attn.layer_idx = index


def append(model):
    set_blocks(model, [*model.model.layers, copy.deepcopy(model.model.layers[0])])


def remove(model):
    set_blocks(model, [model.model.layers[1]])


def train(model):
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) / 64


def make_dense(model):
    model.model.layers[1].self_attn.o_proj = nn.Linear(128, 128, bias=False)


@pytest.mark.parametrize(
    ("format", "family", "edits"),
    [
        *((format, "qwen2", [swap, swap_fused_parts, share, make_dense]) for format in FORMATS),
        ("gptq", "qwen2", [train, append, remove]),
        ("awq", "mixtral", [swap, train, append, remove]),
        ("fp8", "qwen3_moe", [swap, append]),
        ("gptq", "gpt_oss", [swap, train, append, remove]),
    ],
)
def test_an_edited_model_is_saved_as_it_is(tmp_path, format, family, edits):
    source = write(tmp_path, format, family)
    templates = {re.sub(r"\d+", "#", name) for name in as_bytes(source)}
    model = bitkiln.from_pretrained(source)
    for edit in edits:
        before = logits(model)
        edit(model)
        assert not torch.equal(logits(model), before)
        assert_round_trip(model, saved := tmp_path / edit.__name__)
        assert edit is make_dense or {re.sub(r"\d+", "#", n) for n in as_bytes(saved)} == templates


def rounded(n, k, bias=None, **scheme):
    return bitkiln.Linear.from_float(torch.randn(n, k) / k**0.5, bias, **scheme)


@pytest.mark.parametrize(
    ("format", "schemes"),
    [
        ("gptq", [{}, {"bits": 8, "group_size": 32}, {"bits": 2, "symmetric": False}]),
        ("compressed", [{"group_size": 32}, {"bits": 8, "group_size": -1}, {"symmetric": False}]),
        ("awq", [{}, {"symmetric": False}, {}]),
        ("fp8", []),
    ],
)
def test_a_new_layer_is_written_in_the_checkpoints_format(tmp_path, format, schemes):
    model = bitkiln.from_pretrained(write(tmp_path, format))
    block = model.model.layers[0]
    block.self_attn.o_proj = FORMATS[format](128, 128).with_bias().layer().float()
    if schemes:
        block.mlp.down_proj, model.lm_head = rounded(128, 256, **schemes[0]), rounded(96, 128)
        block.mlp.up_proj = rounded(256, 128, **schemes[1])
        block.self_attn.k_proj = rounded(64, 128, torch.randn(64), **schemes[2])
    assert_round_trip(model, tmp_path / "saved")


@pytest.mark.parametrize(
    ("format", "bits", "listing"),
    [("gptq", 5, "dynamic"), ("compressed", 3, "ignore"), ("fp8", 4, "modules_to_not_convert")],
)
def test_a_layer_that_the_format_cannot_hold_is_saved_dense(tmp_path, format, bits, listing):
    model = bitkiln.from_pretrained(write(tmp_path, format))
    layer = model.model.layers[0].mlp.up_proj = rounded(256, 128, bits=bits)
    with pytest.warns(UserWarning, match=r"layers\.0\.mlp\.up_proj, cannot be written"):
        model.save_pretrained(tmp_path / "saved")
    saved = read_tensors(tmp_path / "saved")["model.layers.0.mlp.up_proj.weight"]
    assert torch.equal(saved, layer.dequantize())
    listed = config_in(tmp_path / "saved")["quantization_config"][listing]
    assert any("layers.0.mlp.up_proj" in entry.replace("\\", "") for entry in listed)
    assert error_between(logits(bitkiln.from_pretrained(tmp_path / "saved")), logits(model)) < 1e-5


@pytest.mark.parametrize(("format", "family"), [("exl3", "mixtral"), ("gptq", "gpt_oss")])
def test_experts_that_the_format_cannot_hold_are_saved_dense(tmp_path, format, family):
    model, other = (bitkiln.from_pretrained(write(tmp_path / n, format, family)) for n in "ab")
    model.model.layers[1].mlp = other.model.layers[0].mlp
    with pytest.warns(UserWarning, match=r"layers\.1\.mlp\.experts\..*cannot be written"):
        model.save_pretrained(tmp_path / "saved")
    again = bitkiln.from_pretrained(tmp_path / "saved").dequantize().state_dict()
    torch.testing.assert_close(again, model.dequantize().state_dict(), rtol=0, atol=0)


def test_a_transposed_layer_is_saved_as_its_class_has_it(tmp_path):
    config = transformers.GPT2Config(vocab_size=96, n_embd=64, n_layer=1, n_head=2)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "dense")
    model = bitkiln.from_pretrained(tmp_path / "dense", quantize={"group_size": 32})
    block = model.transformer.h[0]
    block.attn.c_proj, block.mlp.c_fc = nn.Linear(64, 64), rounded(256, 64, bits=6)
    with pytest.warns(UserWarning, match="cannot be written"):
        model.save_pretrained(tmp_path / "saved")
    assert error_between(logits(bitkiln.from_pretrained(tmp_path / "saved")), logits(model)) < 1e-5


@pytest.mark.parametrize("format", ["gptq", "compressed"])
def test_rules_follow_the_layers_that_move(tmp_path, format):
    def make(name, k, n):
        if name.startswith("model.layers.1.mlp.down"):
            return None
        bits = 8 if name.startswith("model.layers.0.mlp") else 4
        return FORMATS[format](k, n, bits)

    wide, dense = r"model\.layers\.0\.mlp", r"model\.layers\.1\.mlp\.down"
    config = FORMATS[format](128, 32).config
    if format == "gptq":
        config["dynamic"] = {wide: {"bits": 8}, f"-:{dense}": {}}
    else:
        group = compressed(128, 32, 8).config["config_groups"]["group_0"]
        config["config_groups"]["group_1"] = group | {"targets": [f"re:{wide}"]}
        config["ignore"].append(f"re:{dense}")
    model = bitkiln.from_pretrained(write_pair(tmp_path, make=make, config=config)[0])
    for edit in (swap, append):
        edit(model)
        assert_round_trip(model, tmp_path / edit.__name__)
    assert_same_part(model.model, tmp_path / "part")


def assert_same_part(part, directory):
    part.save_pretrained(directory)
    again = bitkiln.from_pretrained(directory)
    assert type(again) is type(part)
    assert packed_names(again) == packed_names(part)
    assert error_between(again(PROMPT).last_hidden_state, part(PROMPT).last_hidden_state) < 1e-5


@pytest.mark.parametrize(("format", "family"), [("exl3", "mixtral"), ("gptq", "gpt_oss")])
def test_a_submodule_saves_as_a_model_of_its_own(tmp_path, format, family):
    source = write(tmp_path, format, family)
    assert_same_part(bitkiln.from_pretrained(source).model, tmp_path / "part")
    expected = {k.removeprefix("model."): v for k, v in as_bytes(source).items() if "model." in k}
    assert as_bytes(tmp_path / "part") == expected


def test_the_parts_of_a_multimodal_model(tmp_path):
    model = bitkiln.from_pretrained(write_gemma3(tmp_path / "source"))
    assert_same_part(model.model, tmp_path / "both")
    assert_same_part(model.model.language_model, tmp_path / "text")
    model.model.vision_tower.save_pretrained(tmp_path / "vision")
    vision = type(model.model.vision_tower).from_pretrained(tmp_path / "vision")
    torch.testing.assert_close(vision.state_dict(), model.model.vision_tower.state_dict())


@pytest.mark.parametrize(("format", "family"), [("gptq", "qwen2"), ("fp8", "qwen3_moe")])
def test_a_state_dict_argument_is_what_is_saved(tmp_path, format, family):
    sources = [write(tmp_path / name, format, family) for name in "ab"]
    model, other = map(bitkiln.from_pretrained, sources)
    before, state = logits(model), other.state_dict()
    model.save_pretrained(tmp_path / "saved", state_dict=state)
    assert as_bytes(tmp_path / "saved") == as_bytes(sources[1])
    assert state.keys() == other.state_dict().keys()
    assert torch.equal(logits(model), before)

    part = {key: value for key, value in model.state_dict().items() if "layers.1." in key}
    model.save_pretrained(tmp_path / "part", True, part)
    expected = {key: value for key, value in as_bytes(sources[0]).items() if "layers.1." in key}
    assert as_bytes(tmp_path / "part") == expected


def test_a_head_that_is_no_longer_tied(tmp_path):
    model = bitkiln.from_pretrained(write(tmp_path, tie_word_embeddings=True))
    for head in (nn.Linear(128, 96, bias=False), rounded(96, 128)):
        model.lm_head = head
        assert not assert_round_trip(model, tmp_path / "saved").config.tie_word_embeddings
    assert model.config.tie_word_embeddings


def test_a_larger_vocabulary_and_a_dropped_bias(tmp_path):
    model = bitkiln.from_pretrained(write(tmp_path, family="qwen2", tie_word_embeddings=True))
    model.resize_token_embeddings(100, mean_resizing=False)
    model.model.layers[0].self_attn.q_proj = rounded(128, 128)
    model.model.layers[1].self_attn.k_proj = nn.Linear(128, 64, bias=False)
    assert_round_trip(model, tmp_path / "saved")


def test_a_module_that_the_class_lacks_is_saved_with_a_warning(tmp_path):
    model = bitkiln.from_pretrained(write(tmp_path))
    model.value_head = nn.Linear(128, 1)
    with pytest.warns(UserWarning, match="value_head.* is saved, but LlamaForCausalLM has no"):
        model.save_pretrained(tmp_path / "saved")
    assert torch.equal(read_tensors(tmp_path / "saved")["value_head.bias"], model.value_head.bias)


@pytest.mark.parametrize(
    ("name", "module", "cause"),
    [
        ("model.layers.0.mlp", nn.Identity, "it would need model.layers.0.mlp.gate_proj.weight"),
        ("model.layers.0.mlp.up_proj", lambda: rounded(64, 128), "[64, 128], and would be [256"),
        ("model.layers.0.mlp.up_proj", lambda: nn.Linear(128, 256), "no model.layers.0.mlp.up_p"),
        ("model.layers", nn.ModuleList, "it would need model.layers.0."),
    ],
)
def test_a_model_that_its_config_does_not_describe_is_refused(tmp_path, name, module, cause):
    source = write(tmp_path)
    original, model = as_bytes(source), bitkiln.from_pretrained(source)
    model.set_submodule(name, module())
    with pytest.raises(bitkiln.Error, match=re.escape(cause)):
        model.save_pretrained(source)
    assert as_bytes(source) == original


@pytest.mark.parametrize("family", ["qwen2", "mixtral", "gpt_oss"])
def test_a_dequantized_model_replaces_its_checkpoint(tmp_path, family):
    source = write(tmp_path, family=family)
    (source / "quantize_config.json").write_text(json.dumps(bitkiln.Checkpoint(source).config))
    bitkiln.from_pretrained(source).dequantize().save_pretrained(source)
    torch.testing.assert_close(
        read_tensors(source), read_tensors(tmp_path / "twin"), rtol=0, atol=0
    )
    assert bitkiln.Checkpoint(source).config == {}


def test_a_head_rounded_on_top_of_another_format(tmp_path):
    model = bitkiln.from_pretrained(write(tmp_path, "fp8"), quantize={"lm_head": True})
    with pytest.warns(UserWarning, match="lm_head, cannot be written"):
        model.save_pretrained(tmp_path / "saved")
    assert error_between(logits(bitkiln.from_pretrained(tmp_path / "saved")), logits(model)) < 1e-5


def test_the_other_arguments(tmp_path, monkeypatch):
    commits = []

    class Hub:
        def __init__(self, token):
            assert token == "secret"

        def create_repo(self, name, **_keywords):
            return types.SimpleNamespace(repo_id=f"me/{name}")

        def create_commit(self, name, operations, **_keywords):
            commits.append((name, sorted(operation.path_in_repo for operation in operations)))

    monkeypatch.setattr(huggingface_hub, "HfApi", Hub)
    model = bitkiln.from_pretrained(source := write(tmp_path))
    model.save_pretrained(tmp_path / "saved", is_main_process=False)
    assert not (tmp_path / "saved").exists()
    original = (source / "model.safetensors").read_bytes()
    swap(model)
    model.save_pretrained(source, variant="b", push_to_hub=True, token="secret")
    files = ["config.json", "generation_config.json", "model.b.safetensors"]
    assert commits == [("me/quantized", files)]
    assert (source / "model.safetensors").read_bytes() == original
    assert torch.equal(logits(bitkiln.from_pretrained(source, variant="b")), logits(model))


# What becomes of the source.


def overwrite(source, other):
    shutil.copyfile(other / "model.safetensors", source / "model.safetensors")


def truncate(source, _other):
    os.truncate(source / "model.safetensors", 100)


def save_another(source, other):
    bitkiln.from_pretrained(other).save_pretrained(source)


def move(source, _other):
    source.rename(source.with_name("moved"))


def delete(source, _other):
    shutil.rmtree(source)


def touch(source, _other):
    (source / "model.safetensors").touch()


@pytest.mark.parametrize("change", [overwrite, truncate, save_another, move, delete, touch])
@pytest.mark.parametrize("format", ["compressed", "exl3"])
def test_a_change_to_the_source_changes_nothing_or_is_noticed(tmp_path, format, change):
    source, other = (write(tmp_path / name, format, num_hidden_layers=1) for name in "ab")
    original, model = as_bytes(source), bitkiln.from_pretrained(source)
    expected, pickled = logits(model), pickle.dumps(model)
    change(source, other)
    copies = {"itself": model, "deep": copy.deepcopy(model), "pickle": pickle.loads(pickled)}
    for name, twin in copies.items():
        assert error_between(logits(twin), expected) < 1e-6
        is_lost = change in (overwrite, truncate) or (name == "pickle" and change is not touch)
        if is_lost and format == "exl3":  # which has no writer
            with pytest.raises(bitkiln.Error, match="has changed or gone since the model was"):
                twin.save_pretrained(tmp_path / name)
            assert not (tmp_path / name).exists()
        else:
            twin.save_pretrained(tmp_path / name)
            assert as_bytes(tmp_path / name) == original


def test_a_module_on_disk_notices_a_change(tmp_path):
    source, other = (write(tmp_path / name) for name in "ab")
    places = {"model": "cpu", "lm_head": "disk"}
    model = bitkiln.from_pretrained(source, device_map=places, offload_folder=tmp_path / "offload")
    model.save_pretrained(tmp_path / "saved")
    assert as_bytes(tmp_path / "saved") == as_bytes(source)
    overwrite(source, other)
    for use in (lambda: logits(model), lambda: model.save_pretrained(tmp_path / "saved")):
        with pytest.raises(bitkiln.Error, match="has changed or gone"):
            use()


@pytest.mark.parametrize("family", ["qwen2", "mixtral"])
def test_a_model_pickled_before_origins_were_kept(tmp_path, family):
    model = bitkiln.from_pretrained(source := write(tmp_path, family=family))
    del model._bitkiln_origin
    method = pickle.loads(b"cbitkiln.integrations.transformers._saving\nsave_pretrained\n.")
    method(model, tmp_path / "saved")
    assert as_bytes(tmp_path / "saved") == as_bytes(source)


def test_a_copy_saves_itself(tmp_path):
    model = bitkiln.from_pretrained(write(tmp_path, "exl3"))
    for name, twin in [
        ("deep", copy.deepcopy(model)),
        ("pickle", pickle.loads(pickle.dumps(model))),
    ]:
        swap(twin)
        assert_round_trip(twin, tmp_path / name)


def test_lost_layers_for_speculation_are_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr(_recorder, "_MAX_HELD_BYTES", 100)
    model = bitkiln.from_pretrained(source := write_with_unused_tensors(tmp_path))
    truncate(source, None)
    with pytest.raises(bitkiln.Error, match=r"model\.layers\.2\..* must be copied from"):
        model.save_pretrained(tmp_path / "saved")


def test_a_model_rounded_on_load_needs_no_source(tmp_path):
    model = bitkiln.from_pretrained(dense := write_dense(tmp_path / "dense"), quantize={})
    assert str(dense) not in Path("/proc/self/maps").read_text()
    truncate(dense, None)
    assert_round_trip(model, tmp_path / "saved")


@pytest.mark.parametrize("change", [overwrite, truncate])
def test_an_open_checkpoint_notices_a_change(tmp_path, change):
    source, other = (write(tmp_path / name) for name in "ab")
    checkpoint = bitkiln.Checkpoint(source)
    expected = checkpoint.linear(checkpoint.modules[0]).dequantize()
    move(source, None)
    assert torch.equal(checkpoint.linear(checkpoint.modules[0]).dequantize(), expected)
    change(source.with_name("moved"), other)
    with pytest.raises(bitkiln.FormatError, match="has changed since it was opened"):
        checkpoint.linear(checkpoint.modules[0])
