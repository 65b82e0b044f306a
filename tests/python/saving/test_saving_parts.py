"""save_pretrained on parts of a model, on changed ties and sizes, and with its arguments."""

import json
import re
import types

import huggingface_hub
import pytest
import torch
from torch import nn

import bitkiln
from layers import relative_error as error_between
from models import logits, read_tensors
from saved_models import (
    as_bytes,
    assert_round_trip,
    assert_same_part,
    rounded,
    swap,
    write,
    write_gemma3,
)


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
