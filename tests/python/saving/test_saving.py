"""save_pretrained gives back the checkpoint of a model that has not been edited."""

import re

import pytest
import torch
import transformers

import bitkiln
from bitkiln.integrations.transformers import _enabling
from bitkiln.integrations.transformers._saving import _recorder
from layers import layer_vector, layer_vector_names
from models import logits, placement, read_tensors, rewrite
from saved_models import (
    FORMATS,
    as_bytes,
    assert_round_trip,
    config_in,
    quantize_in_place,
    write,
    write_gemma3,
    write_with_unused_tensors,
)


@pytest.fixture
def enabled(monkeypatch):
    """bitkiln.enable("transformers"), for one test."""
    modeling, base = transformers.modeling_utils, transformers.PreTrainedModel
    monkeypatch.setattr(modeling, "get_hf_quantizer", modeling.get_hf_quantizer)
    monkeypatch.setattr(base, "from_pretrained", vars(base)["from_pretrained"])
    _enabling.enable.__wrapped__()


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
