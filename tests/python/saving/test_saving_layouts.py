"""Saving checkpoints whose tensors are not simply the model's layers."""

import warnings

import pytest
import torch
from torch import nn

import bitkiln
import families
from layers import awq, relative_error
from models import read_tensors, rewrite, write_pair
from saved_models import as_bytes
from shrinking import logits_of, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:.*no packed layer can stand for")

SPLIT, MADE_DENSE = "NomicBertForMaskedLM", "MambaForCausalLM"
STACKED, TRANSPOSED = "GraniteMoeForCausalLM", "Qwen3VLMoeForConditionalGeneration"


def write(root, class_name, way):
    """The dense checkpoint, the quantized one, and its dense twin."""
    model, paths = tiny_model(class_name), [root / name for name in ("dense", "quantized", "twin")]
    model.save_pretrained(paths[0])
    families._write(model, way, *paths)
    return paths


def assert_loads_as(directory, model):
    assert relative_error(logits_of(bitkiln.from_pretrained(directory)), logits_of(model)) < 1e-5


def blocks_of(model):
    return next(m for m in model.modules() if isinstance(m, nn.ModuleList) and len(m) > 1)


def swap_blocks(model):
    """Their children, so that each keeps its place in the cache."""
    first, second = blocks_of(getattr(model.base_model, "language_model", model))[:2]
    for name in ("mlp", "block_sparse_moe", "mixer", "self_attn"):
        if hasattr(first, name):
            first._modules[name], second._modules[name] = (
                second._modules[name],
                first._modules[name],
            )
            for index, block in enumerate((first, second)):
                block._modules[name].layer_idx = index


@pytest.mark.parametrize("class_name", [SPLIT, MADE_DENSE, STACKED, TRANSPOSED])
def test_stored_tensors_are_kept_and_move_with_their_block(tmp_path, class_name):
    _, quantized, twin = write(tmp_path, class_name, "fp8")
    model, saved = bitkiln.from_pretrained(quantized), tmp_path / "saved"
    model.save_pretrained(saved)
    assert as_bytes(saved) == as_bytes(quantized)

    swap_blocks(model)
    model.save_pretrained(saved)
    assert as_bytes(saved) != as_bytes(quantized)
    assert sorted(map(str, as_bytes(saved).values())) == sorted(
        map(str, as_bytes(quantized).values())
    )
    assert_loads_as(saved, model)

    swap_blocks(model)
    model.dequantize().save_pretrained(saved)
    assert as_bytes(saved) == as_bytes(twin)


@pytest.mark.parametrize("class_name", [SPLIT, MADE_DENSE, STACKED, TRANSPOSED])
def test_another_checkpoints_state_is_saved(tmp_path, class_name):
    model = bitkiln.from_pretrained(write(tmp_path, class_name, "fp8")[1])
    source = tmp_path / "quantized"
    rewrite(source, {k: 2 * v if "scale_inv" in k else v for k, v in read_tensors(source).items()})
    other = bitkiln.from_pretrained(source)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.save_pretrained(tmp_path / "saved", state_dict=other.state_dict())
    is_dense = any("saved in float32" in str(warning.message) for warning in caught)
    assert is_dense == (class_name in (STACKED, TRANSPOSED))
    assert_loads_as(tmp_path / "saved", other)


def test_a_split_weight_is_put_together_again(tmp_path):
    dense, quantized, _ = write(tmp_path, SPLIT, "rounded")
    model, saved = bitkiln.from_pretrained(dense, quantize={"group_size": 32}), tmp_path / "saved"
    model.save_pretrained(saved)
    assert as_bytes(saved) == as_bytes(quantized)

    attention = blocks_of(model)[0].self_attn
    attention.q_proj, attention.k_proj = attention.k_proj, attention.q_proj
    model.save_pretrained(saved)
    assert as_bytes(saved).keys() == as_bytes(quantized).keys()
    assert_loads_as(saved, model)

    attention.v_proj = nn.Linear(*attention.v_proj.weight.shape, bias=False)
    with pytest.warns(UserWarning, match="2 of the model's layers"):
        model.save_pretrained(saved)
    assert any(name.endswith("0.attn.Wqkv.weight") for name in as_bytes(saved))
    assert_loads_as(saved, model)


def test_awqs_activation_scales_stay_with_their_layer(tmp_path):
    source = write_pair(tmp_path, "starcoder2", lambda *_: None)[0]
    tensors = read_tensors(source)
    for block in (0, 1):
        mlp, stored = f"model.layers.{block}.mlp", awq(256, 128)
        del tensors[f"{mlp}.c_proj.weight"]
        tensors |= {f"{mlp}.c_proj.{leaf}": value for leaf, value in stored.tensors.items()}
        tensors[f"{mlp}.act.scales"] = (torch.rand(256) + 0.5).half()
    rewrite(source, tensors, quantization_config=stored.config)
    model, saved = bitkiln.from_pretrained(source), tmp_path / "saved"
    model.save_pretrained(saved)
    assert as_bytes(saved) == as_bytes(source)

    swap_blocks(model)
    blocks_of(model)[0].mlp.c_proj.bias.data += 1
    model.save_pretrained(saved)
    assert as_bytes(saved).keys() == as_bytes(source).keys()
    assert_loads_as(saved, model)
