"""Checkpoints of bitsandbytes and MLX, and other writers' labels for the usual tensors."""

import pytest
import torch

import bitkiln
from bitkiln._commands import main
from layers import E2M1, Stored, activations, assert_matches, awq, exl3, fp8, gptq
from models import (
    assert_same_logits,
    load_dense,
    placement,
    read_tensors,
    rewrite,
    write_pair,
)
from other_writers import bitsandbytes, write_mlx

pytestmark = pytest.mark.filterwarnings("ignore:.*no packed layer can stand for .*mlp.gate,")


def nvfp4(k, n, smooths=False):
    codes = torch.randint(0, 16, (n, k), dtype=torch.uint8)
    scales = (torch.rand(n, k // 16) * 64 + 32).to(torch.float8_e4m3fn)
    outer = torch.tensor(1 / (190 * k**0.5))
    tensors = {"weight": codes[:, ::2] | codes[:, 1::2] << 4, "weight_scale": scales}
    weight = E2M1[codes.long()] * scales.float().repeat_interleave(16, 1) * outer
    if smooths:
        tensors["pre_quant_scale"] = torch.rand(k) + 0.5
        weight *= tensors["pre_quant_scale"]
    return Stored(tensors | {"weight_scale_2": outer}, {}, weight)


def fp8_blocks(k, n):
    stored = fp8(k, n)
    stored.tensors["weight_scale"] = stored.tensors.pop("weight_scale_inv")[:, None, :, None]
    return stored


def fp8_rows(k, n):
    codes = (torch.randn(n, k) * 32).to(torch.float8_e4m3fn)
    scales = (torch.rand(n, 1) + 0.5) / (32 * k**0.5)
    return Stored({"weight": codes, "weight_scale": scales}, {}, codes.float() * scales)


def modelopt(algorithm, **others):
    return {"quant_method": "modelopt", "quant_algo": algorithm, **others}


AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 128, "sym": False}
EXTRA = {"model.layers.0.mlp.down_proj": {"bits": 8}, r".*\.o_proj": {"group_size": 32}}
LAYERS = {"model.layers.0.mlp.up_proj": {"quant_algo": "NVFP4"}, "other": {"quant_algo": "FP8"}}
LABELS = {
    "bitsandbytes": (lambda name, k, n: bitsandbytes(k, n), None),
    "bitsandbytes for FSDP": (lambda name, k, n: bitsandbytes(k, n, torch.bfloat16), None),
    "auto-round as GPTQ": (
        lambda name, k, n: gptq(k, n, 8 if name in EXTRA else 4, 32 if "o_proj" in name else 128),
        AUTO_ROUND | {"packing_format": "auto_round:auto_gptq", "extra_config": EXTRA},
    ),
    "auto-round as AWQ": (
        lambda name, k, n: awq(k, n),
        AUTO_ROUND | {"packing_format": "auto_round:auto_awq"},
    ),
    "MIXED_PRECISION": (
        lambda name, k, n: (fp8_rows if "attn" in name else nvfp4)(k, n),
        modelopt("MIXED_PRECISION", quantized_layers=LAYERS),
    ),
    "W4A16_NVFP4": (lambda name, k, n: nvfp4(k, n), modelopt("W4A16_NVFP4")),
    "NVFP4_AWQ": (lambda name, k, n: nvfp4(k, n, smooths=True), modelopt("NVFP4_AWQ")),
    "FP8_PB_WO": (lambda name, k, n: fp8_blocks(k, n), modelopt("FP8_PB_WO")),
    "fbgemm_fp8": (lambda name, k, n: fp8_rows(k, n), {"quant_method": "fbgemm_fp8"}),
}


@pytest.mark.parametrize("label", LABELS)
def test_a_model_gives_its_twins_logits_and_is_saved_as_it_was(tmp_path, label):
    quantized, twin = write_pair(tmp_path, "qwen2", *LABELS[label])
    model = bitkiln.from_pretrained(quantized, dtype=torch.float32)
    assert isinstance(model.model.layers[1].mlp.down_proj, bitkiln.Linear)
    assert_same_logits(model, load_dense(twin))
    model.save_pretrained(tmp_path / "saved")
    stored, saved = read_tensors(quantized), read_tensors(tmp_path / "saved")
    assert saved.keys() == stored.keys()
    assert_same_logits(bitkiln.from_pretrained(tmp_path / "saved", dtype=torch.float32), model)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (AUTO_ROUND | {"packing_format": "auto_round"}, 'packing_format "auto_round"'),
        (AUTO_ROUND | {"packing_format": "auto_round:auto_gptq", "data_type": "mx_fp"}, "mx_fp"),
        (modelopt("MIXED_PRECISION", quantized_layers={"a": {"quant_algo": "INT8_SQ"}}), "int8_sq"),
        ({"quant_method": "mlx", "mode": "ternary"}, "ternary"),
        ({"quant_method": "quark"}, "quark"),
    ],
)
def test_other_labels_are_refused_by_name(config, message):
    with pytest.raises(bitkiln.FormatError, match=message):
        bitkiln.Linear.from_tensors(gptq().tensors, config)


def test_exl3_at_half_bits_is_refused_by_name():
    stored = exl3(bits=4)
    stored.tensors["trellis"] = stored.tensors["trellis"][..., :56].contiguous()
    with pytest.raises(bitkiln.FormatError, match=r"3\.5 bits; half bits"):
        stored.layer()


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_an_mlx_model_gives_its_twins_logits(tmp_path, family, device):
    quantized, twin = write_mlx(tmp_path, family)
    model = bitkiln.from_pretrained(quantized, **placement(device))
    assert model.model.embed_tokens._holder is model.lm_head
    assert_same_logits(model, load_dense(twin))
    assert main(["dequantize", str(quantized), str(tmp_path / "dense")]) == 0
    assert_same_logits(load_dense(tmp_path / "dense"), load_dense(twin))
    with pytest.raises(bitkiln.Error, match="does not write MLX"):
        model.save_pretrained(tmp_path / "saved")
    model.dequantize().save_pretrained(tmp_path / "saved")
    assert_same_logits(load_dense(tmp_path / "saved"), load_dense(twin))


def test_a_family_that_mlx_may_have_changed_is_refused(tmp_path):
    quantized, _ = write_mlx(tmp_path, "llama")
    rewrite(quantized, model_type="qwen3_next")
    with pytest.raises(bitkiln.FormatError, match="MLX checkpoints of the model type qwen3_next"):
        bitkiln.Checkpoint(quantized)


@pytest.mark.parametrize("rows", [1, 16, 300])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_an_offset_cancels_an_outliers_weight(device, rows, dtype):
    """Every weight is 3/4096 times its code less 5, and so 0 in the outlier's column."""
    codes = torch.randint(0, 16, (64, 512))
    codes[:, 0] = 5
    # Blocks of Q4_K with d, m, then scales of 3 and offsets of 15, then the codes.
    header = [
        *torch.tensor([2.0**-12] * 2).half().view(torch.uint8),
        *[3] * 4,
        *[15] * 4,
        *[243] * 4,
    ]
    halves = codes.view(64, 2, 4, 2, 32)
    nibbles = (halves[..., 0, :] | halves[..., 1, :] << 4).flatten(2)
    blocks = torch.cat([torch.tensor(header).expand(64, 2, -1), nibbles], 2).flatten(1).byte()
    tensors = {"ggml_blocks": blocks, "ggml_type": torch.tensor([12])}
    stored = Stored(tensors, {"quant_method": "gguf"}, (codes - 5) * 3 / 4096)
    x = activations(rows, 512, device=device, dtype=dtype)
    x[:, 0] = 10_000
    assert_matches(stored.layer(device)(x), stored.expected(x))
