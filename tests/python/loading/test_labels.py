"""Checkpoints of bitsandbytes and MLX, and other writers' labels for the usual tensors."""

import pytest
import torch

import bitkiln
from bitkiln._commands import main
from labelled import quark_config, quark_int4, quark_scheme
from layers import (
    E2M1,
    Stored,
    activations,
    assert_matches,
    awq,
    exl3,
    gptq,
    layer_vector,
)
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


def fp8_blocks(k, n, side=128):
    codes = (torch.randn(n, k) * 32).to(torch.float8_e4m3fn)
    grid = (torch.rand(-(-n // side), -(-k // side)) + 0.5) / (32 * k**0.5)
    weight = codes.float() * grid.repeat_interleave(side, 0).repeat_interleave(side, 1)[:n, :k]
    return Stored({"weight": codes, "weight_scale": grid[:, None, :, None]}, {}, weight)


def fp8_rows(k, n):
    codes = (torch.randn(n, k) * 32).to(torch.float8_e4m3fn)
    scales = (torch.rand(n, 1) + 0.5) / (32 * k**0.5)
    return Stored({"weight": codes, "weight_scale": scales}, {}, codes.float() * scales)


def fp8_unblocked(shape):
    codes, scales = torch.randn(64, 256).to(torch.float8_e4m3fn), torch.rand(shape) + 0.5
    return Stored({"weight": codes, "weight_scale": scales}, {}, codes.float() * scales[..., None])


def mixed_entry(algorithm):
    size = {"FP8_PB_WO": 96, "MXFP8": 32, "NVFP4_AWQ": 16, "W4A16_AWQ": 128}.get(algorithm)
    return {"quant_algo": algorithm, "group_size": size}


def modelopt(algorithm, **others):
    return {"quant_method": "modelopt", "quant_algo": algorithm, **others}


AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 128, "sym": False}
EXTRA = {"model.layers.0.mlp.down_proj": {"bits": 8}, r".*\.o_proj": {"group_size": 32}}
LAYERS = {"model.layers.0.mlp.up_proj": {"quant_algo": "NVFP4"}, "other": {"quant_algo": "FP8"}}
QUARK_LAYERS = {"*.[!1].self_attn.?_proj": quark_scheme("fp8_e4m3", "per_channel")}
QUARK_INT4 = quark_scheme("int4", "per_group", group_size=32)
LABELS = {
    "quark": (
        lambda name, k, n: (fp8_rows if "0.self_attn" in name else quark_int4)(k, n),
        quark_config(QUARK_INT4, layer_quant_config=QUARK_LAYERS, exclude=["lm_*"]),
    ),
    "EXL3 at half bits": (lambda name, k, n: exl3(k, n, 2.5) if n % 128 == 0 else None, None),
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
    "FP8_PB_WO by 64": (
        lambda name, k, n: fp8_blocks(k, n, 64),
        modelopt("FP8_PB_WO", group_size=64),
    ),
    "fbgemm_fp8": (lambda name, k, n: fp8_rows(k, n), {"quant_method": "fbgemm_fp8"}),
}
MIXED = {
    "FP8": lambda: fp8_unblocked(()),
    "FP8_PER_CHANNEL_PER_TOKEN": lambda: fp8_unblocked((64,)),
    "FP8_PB_WO": lambda: fp8_blocks(256, 192, 96),
    "MXFP8": lambda: layer_vector("modelopt/mxfp8").stored,
    "NVFP4_AWQ": lambda: layer_vector("modelopt/nvfp4_awq").stored,
    "W4A16_MXFP4": lambda: layer_vector("modelopt/mxfp4").stored,
    "W4A16_AWQ": lambda: layer_vector("modelopt/int4_awq").stored,
    "W8A8_SQ_PER_CHANNEL": lambda: layer_vector("modelopt/int8_smoothquant").stored,
}
TWO_BLOCKS = {"a": mixed_entry("FP8_PB_WO"), "b": {"quant_algo": "FP8_PB_WO"}}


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


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize("algorithm", MIXED)
def test_mixed_precision_reads_each_algorithm_beside_all_others(algorithm, step):
    stored = MIXED[algorithm]()
    names = list(MIXED)[::step]
    config = modelopt("MIXED_PRECISION", quantized_layers={n: mixed_entry(n) for n in names})
    layer = bitkiln.Linear.from_tensors(stored.tensors, config)
    torch.testing.assert_close(layer.dequantize(torch.float32), stored.weight, rtol=1e-6, atol=0)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (AUTO_ROUND | {"packing_format": "auto_round:fp8"}, 'packing_format "auto_round:fp8"'),
        (AUTO_ROUND | {"packing_format": "auto_round", "rotation_config": {"a": 1}}, "rotation"),
        (AUTO_ROUND | {"packing_format": "auto_round:auto_gptq", "data_type": "mx_fp"}, "mx_fp"),
        (modelopt("MIXED_PRECISION", quantized_layers={"a": {"quant_algo": "INT8_SQ"}}), "int8_sq"),
        (modelopt("MIXED_PRECISION", quantized_layers=TWO_BLOCKS), "blocks of both 96 and 128"),
        (modelopt("FP8_PB_WO", group_size=-1), "group_size is -1"),
        ({"quant_method": "mlx", "mode": "ternary"}, "ternary"),
        ({"quant_method": "quark"}, "pack_method"),
        (quark_config(quark_scheme("fp6_e3m2", "per_group")), "fp6_e3m2"),
        (quark_config(quark_scheme("int4", "per_channel", ch_axis=1)), "ch_axis"),
        (quark_config(quark_scheme("int4", "per_tensor", zero_point_type="float32")), "float32"),
        (quark_config({"weight": [QUARK_INT4["weight"]] * 2}), "rounded 2 times"),
        (quark_config(QUARK_INT4 | {"bias": QUARK_INT4["weight"]}), "biases"),
        (quark_config(QUARK_INT4, export={"weight_format": "fake_quantized"}), "fake_quantized"),
        ({"quant_method": "awq", "pack_method": "reorder", "zero_point": False}, "Quark's AWQ"),
    ],
)
def test_other_labels_are_refused_by_name(config, message):
    with pytest.raises(bitkiln.FormatError, match=message):
        bitkiln.Linear.from_tensors(gptq().tensors, config)


@pytest.mark.parametrize(("bits", "message"), [(3.5, "only the codebook mul1"), (4.5, "or 3.5")])
def test_half_bits_that_exl3_does_not_have_are_refused(bits, message):
    stored = exl3(bits=5)
    stored.tensors["trellis"] = stored.tensors["trellis"][..., : int(16 * bits)].contiguous()
    with pytest.raises(bitkiln.FormatError, match=message):
        stored.layer()


@pytest.mark.parametrize("rows", [1, 16, 300])
@pytest.mark.parametrize("bits", [1.5, 2.5, 3.5])
def test_half_bits_multiply(device, bits, rows):
    stored = exl3(1024, 384, bits)
    x = activations(rows, 1024, device=device)
    assert_matches(stored.layer(device)(x), stored.expected(x))


def test_e8m0_weights_keep_the_32_largest_powers_of_a_row(device):
    codes = torch.stack([top - torch.arange(64) for top in (90, 130, 200)]).byte()
    codes = torch.cat([codes, torch.zeros_like(codes[:1])])
    scales = torch.tensor([2.0**37, 0.125, 2.0**-73, 1])
    tensors = {"weight": codes.view(torch.float8_e8m0fnu), "weight_scale": scales}
    weight = torch.zeros(4, 64)
    weight[:3, :32] = 0.5 ** torch.arange(32)
    stored = Stored(tensors, {"quant_method": "fp8"}, weight)
    assert torch.equal(stored.layer().dequantize(), weight)
    x = activations(3, 64, device=device)
    assert_matches(stored.layer(device)(x), stored.expected(x))
    codes[1, 7] = 255
    with pytest.raises(bitkiln.FormatError, match="output 1 hold a NaN"):
        stored.layer()


@pytest.mark.parametrize("name", ["quark/int4_group", "quark/uint2_group", "modelopt/int4_awq"])
@pytest.mark.parametrize("dim", [0, 1])
def test_a_shard_is_read_from_its_part_of_the_codes(tmp_path, name, dim):
    stored = layer_vector(name).stored
    axis = 1 - dim if "quark" in name else dim
    tensors = {
        f"layer.{leaf}": torch.cat([tensor.roll(i, -1) for i in range(9)], axis % tensor.ndim)
        if tensor.ndim == 2 or dim == 1
        else tensor
        for leaf, tensor in stored.tensors.items()
    }
    (tmp_path / "config.json").write_text("{}")
    rewrite(tmp_path, tensors, quantization_config=stored.config)
    checkpoint = bitkiln.Checkpoint(tmp_path)
    part = checkpoint._read("layer", cut=(dim, 160, 224)).dequantize(torch.float32)
    assert torch.equal(part, checkpoint.linear("layer").dequantize().narrow(dim, 160, 64))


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
