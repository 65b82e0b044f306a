import json
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

import bitkiln

VECTORS = sorted((Path(__file__).parents[2] / "data/vectors/pack-block").iterdir())
INPUTS = ("weight", "scales", "zeros", "g_idx")


@pytest.mark.parametrize("path", VECTORS, ids=lambda path: path.stem)
def test_writes_the_producers_bits(path, device):
    tensors = load_file(path)
    with safe_open(path, "pt") as file:
        config = json.loads(file.metadata()["quantization_config"])
    weight, scales, zeros, g_idx = (tensors[name].to(device) for name in INPUTS)
    planar = config["checkpoint_format"] == "gptq_p"
    # Strided, with zero points as floats and groups counted from the end, as quantizers have them.
    from_the_end = torch.where(g_idx >= 0, g_idx - len(scales), g_idx).long()
    for inputs in (
        (weight, scales, zeros, g_idx),
        (weight.T.contiguous().T, scales, zeros.float(), from_the_end),
    ):
        qweight, qzeros = bitkiln.ops.pack_gptq(*inputs, config["bits"], planar)
        assert qweight.device == weight.device
        assert torch.equal(qweight.cpu(), tensors["expected.qweight"])
        assert torch.equal(qzeros.cpu(), tensors["expected.qzeros"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bits": 4.5}, "bits is 4.5"),
        ({"weight": torch.zeros(8)}, "weight has shape"),
        ({"scales": torch.ones(1, 9)}, r"scales is float32 \[1, 9\]"),
        ({"zeros": torch.full((1, 8), 0.5)}, r"zeros\[0, 0\] is 0.5"),
        ({"g_idx": torch.zeros(8)}, "g_idx is float32"),
    ],
)
def test_names_a_bad_argument(change, message):
    good = torch.zeros(8, 8), torch.ones(1, 8), torch.zeros(1, 8), torch.zeros(8, dtype=torch.int32)
    with pytest.raises(bitkiln.Error, match=message):
        bitkiln.ops.pack_gptq(**dict(zip(INPUTS, good, strict=True), bits=4) | change)
