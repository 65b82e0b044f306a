"""save_pretrained writes a model as it is now."""

import copy
import re

import pytest
import torch
import transformers
from torch import nn

import bitkiln
from layers import relative_error as error_between
from models import logits, read_tensors, write_pair
from saved_models import (
    FORMATS,
    as_bytes,
    assert_round_trip,
    assert_same_part,
    compressed,
    config_in,
    rounded,
    swap,
    write,
)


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
