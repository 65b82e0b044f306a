"""compressed-tensors' transform_config."""

import json

import pytest
import torch

import bitkiln
from bitkiln._commands import main
from labelled import transform_scheme, write_transformed
from models import PROMPT, assert_same_logits, load_dense, placement, read_tensors, rewrite

HOLDER = "model.layers.0.self_attn.q_proj"
ATTENTION = "re:.*self_attn$"


def with_schemes(directory, **schemes):
    config = json.loads((directory / "config.json").read_text())["quantization_config"]
    config["transform_config"]["config_groups"] |= schemes
    rewrite(directory, quantization_config=config)


def test_a_model_runs_as_its_twin(tmp_path, device):
    quantized, twin = write_transformed(tmp_path)
    # Rotations of queries and keys cancel, and the weights have the others in them already.
    with_schemes(
        quantized,
        R3=transform_scheme("q_attn", "k_cache", targets=ATTENTION),
        R2=transform_scheme("weight_input", "weight_output", kind="random-matrix"),
    )
    model, twin = bitkiln.from_pretrained(quantized, **placement(device)), load_dense(twin, device)
    assert isinstance(model.model.layers[1].mlp.down_proj, bitkiln.Linear)
    assert_same_logits(model, twin)
    if device == "cpu":
        greedy = {"max_new_tokens": 4, "do_sample": False}
        assert torch.equal(model.generate(PROMPT, **greedy), twin.generate(PROMPT, **greedy))


def test_the_matrices_are_saved_while_a_layer_needs_them(tmp_path):
    quantized, twin = write_transformed(tmp_path)
    model, saved = bitkiln.from_pretrained(quantized, dtype=torch.float32), tmp_path / "saved"
    model.save_pretrained(saved)
    assert read_tensors(saved).keys() == read_tensors(quantized).keys()

    model.set_submodule(HOLDER, load_dense(twin).get_submodule(HOLDER))
    model.save_pretrained(saved)
    assert_same_logits(bitkiln.from_pretrained(saved, dtype=torch.float32), load_dense(twin))

    model.dequantize().save_pretrained(saved)
    assert main(["dequantize", str(quantized), str(tmp_path / "dense")]) == 0
    for dense in (saved, tmp_path / "dense"):
        assert read_tensors(dense).keys() == read_tensors(twin).keys()
        assert_same_logits(load_dense(dense), load_dense(twin))


@pytest.mark.parametrize(
    ("scheme", "message"),
    [
        (transform_scheme("input", kind="random-matrix"), '"random-matrix"'),
        (transform_scheme("input", randomize=True), "randomize"),
        (transform_scheme("input", head_dim=48), "mixes 48 of"),
        (transform_scheme("input", head_dim=32), r"expected .* \[32, 32\]"),
        (transform_scheme("input", "input"), "second transform of its input"),
        (transform_scheme("input", targets="re:.*mlp$"), "mlp has the transform v"),
        (transform_scheme("input", targets="LlamaMLP"), "no class but Linear"),
        (transform_scheme("q_attn", targets=ATTENTION), "queries and keys share it"),
        (transform_scheme("elsewhere"), "elsewhere"),
        (transform_scheme(*["input"] * 17), "limit of 16"),
        (
            transform_scheme() | {"apply": [{"targets": "Linear", "location": "input"}]},
            "lm_head has the transform v",
        ),
    ],
)
def test_other_transforms_are_refused_by_name(tmp_path, scheme, message):
    quantized, _ = write_transformed(tmp_path, num_hidden_layers=1, tie_word_embeddings=True)
    with_schemes(quantized, v=scheme)
    with pytest.raises(bitkiln.FormatError, match=message):
        bitkiln.from_pretrained(quantized)


def test_matrices_that_are_learned_or_ambiguous_are_refused(tmp_path):
    quantized, _ = write_transformed(tmp_path, num_hidden_layers=1)
    tensors = read_tensors(quantized)
    matrix = tensors[f"{HOLDER}.v_input.weight"]
    rewrite(quantized, tensors | {"model.layers.0.mlp.up_proj.v_input.weight": -matrix})
    with pytest.raises(bitkiln.FormatError, match="those of other layers differ"):
        bitkiln.from_pretrained(quantized)
    matrix[5, 9] = 0.5
    rewrite(quantized, tensors)
    with pytest.raises(bitkiln.FormatError, match=r"has 0.5 at \[5, 9\]"):
        bitkiln.from_pretrained(quantized)


def test_a_bias_inside_a_transform_is_refused(tmp_path):
    quantized, _ = write_transformed(tmp_path, "qwen2", num_hidden_layers=1)
    with pytest.raises(bitkiln.FormatError, match="not supported with a bias"):
        bitkiln.from_pretrained(quantized)
