import pickle

import pytest
import torch

import bitkiln
from layers import exl3, gptq
from models import PROMPT, assert_same_logits, load_dense, placement, read_tensors, write_pair


def bits_of(name):
    return {"1": 8, "3": 2}.get(name.partition(".experts.")[2][:1], 4)


MIXTURES = {
    "exl3": (lambda name, k, n: exl3(k, n, bits_of(name)), None),
    "gptq": (
        lambda name, k, n: gptq(k, n, bits_of(name)),
        gptq().config
        | {"dynamic": {r".*experts\.1\.": {"bits": 8}, r".*experts\.3\.": {"bits": 2}}},
    ),
}


@pytest.mark.parametrize("kind", MIXTURES)
def test_experts_of_one_layer_may_differ_in_format(tmp_path, kind, device):
    quantized, dense = write_pair(tmp_path, "qwen3_moe", *MIXTURES[kind], num_key_value_heads=4)
    model, twin = bitkiln.from_pretrained(quantized, **placement(device)), load_dense(dense, device)
    assert model.model.layers[0].mlp.experts.down.members == [[0, 2], [1], [3]]
    assert bitkiln.explain(model).startswith("generate() uses the native decoder.")
    assert_same_logits(model, twin)
    assert_same_logits(pickle.loads(pickle.dumps(model)), twin)
    settings = {"inputs": PROMPT.to(device), "max_new_tokens": 4, "do_sample": False}
    assert torch.equal(model.generate(**settings), model.generate(**settings, disable_compile=True))

    model.save_pretrained(tmp_path / "saved")
    stored, saved = read_tensors(quantized), read_tensors(tmp_path / "saved")
    assert saved.keys() == stored.keys()
    assert all(torch.equal(saved[name], stored[name]) for name in stored)
    assert_same_logits(model.dequantize(), twin)
