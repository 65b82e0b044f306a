"""A quantized model casts and counts as its dense twin does."""

import copy

import pytest
import torch

import bitkiln
from layers import relative_error
from models import load_dense, logits, write_pair


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gpt_oss"])
def test_packed_weights_count_as_parameters(tmp_path, family):
    make = {"make": lambda *_: None} if family == "gpt_oss" else {}  # only its experts are packed
    quantized, dense = write_pair(tmp_path, family, **make)
    model, twin = bitkiln.from_pretrained(quantized), load_dense(dense)
    assert model.num_parameters() == twin.num_parameters()
    assert model.model.num_parameters(False, True) == twin.model.num_parameters(False, True)
    assert model.requires_grad_(False).num_parameters(only_trainable=True) == 0
    assert model.dequantize().num_parameters() == twin.num_parameters()


def test_half_and_float(tmp_path):
    quantized, dense = write_pair(tmp_path, "qwen2")
    original, expected = bitkiln.from_pretrained(quantized), logits(load_dense(dense))
    model = copy.deepcopy(original)
    for cast, dtype in ((model.half, torch.float16), (model.float, torch.float32)):
        assert cast() is model
        assert (model.dtype, logits(model).dtype, original.dtype) == (dtype, dtype, torch.float32)
        assert relative_error(logits(model), expected) < 2e-2
