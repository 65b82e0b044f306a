"""Checkpoints in published layouts that mean more than each module's own tensors say."""

import pytest
import torch

import bitkiln
from bitkiln._commands import main
from families import as_fp8, packed_names
from layers import Stored, awq, exl3, fp8, gptq, pack_words
from models import (
    assert_same_logits,
    load_dense,
    placement,
    read_tensors,
    rewrite,
    write_dense,
    write_pair,
)

MOE = {"num_experts_per_tok": 2, "moe_intermediate_size": 128}
LLAMA4 = {"num_local_experts": 4, "intermediate_size_mlp": 256}


def edit(pair, change):
    """`change` edits the tensors of the quantized model and of its twin."""
    stored, dense = map(read_tensors, pair)
    change(stored, dense)
    rewrite(pair[0], stored)
    rewrite(pair[1], dense)
    return pair


def replace(stored, dense, module, layer):
    for key in [key for key in stored if key.startswith(f"{module}.") and "bias" not in key]:
        del stored[key]
    stored |= {f"{module}.{leaf}": tensor for leaf, tensor in layer.tensors.items()}
    dense[f"{module}.weight"] = layer.weight


def assert_loads_exactly(pair, device="cpu"):
    model = bitkiln.from_pretrained(pair[0], **placement(device))
    assert_same_logits(model, load_dense(pair[1], device))
    return model


def assert_dequantizes_exactly(pair):
    output = pair[0].with_name("dequantized")
    assert main(["dequantize", str(pair[0]), str(output), "--dtype", "float32"]) == 0
    torch.testing.assert_close(read_tensors(output), read_tensors(pair[1]), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("family", "mlp", "activation", "layer"),
    [
        ("starcoder2", "model.layers.1.mlp", "act", "c_proj"),
        ("bloom", "transformer.h.1.mlp", "gelu_impl", "dense_4h_to_h"),
    ],
)
def test_awq_divides_an_activation_by_its_scales(tmp_path, device, family, mlp, activation, layer):
    def change(stored, dense):
        n, k = dense[f"{mlp}.{layer}.weight"].shape
        replace(stored, dense, f"{mlp}.{layer}", awq(k, n))
        stored[f"{mlp}.{activation}.scales"] = scales = (2 ** (4 * torch.rand(k) - 2)).half()
        dense[f"{mlp}.{layer}.weight"] /= scales

    pair = edit(write_pair(tmp_path, family, lambda _, k, n: awq(k, n), awq().config), change)
    assert f"{mlp}.{layer}" in packed_names(assert_loads_exactly(pair, device))
    assert_dequantizes_exactly(pair)


def stack_experts(stored, dense, is_transposed, encode):
    for stack in (f"model.layers.{index}.mlp.experts" for index in (0, 1)):
        for tensors in (stored, dense):
            for key in [key for key in tensors if key.startswith(stack)]:
                del tensors[key]
        for role, rows in (("gate_up_proj", 256), ("down_proj", 128)):  # the second is square
            codes, scales, dense[f"{stack}.{role}"] = encode(torch.randn(4, rows, 128) / 10)
            stored[f"{stack}.{role}"] = codes.mT if is_transposed else codes
            is_grid = is_transposed and scales.ndim == 3
            stored[f"{stack}.{role}_scale_inv"] = scales.mT if is_grid else scales
            stored[f"{stack}.{role}_activation_scale"] = torch.ones(4)


def scaled_by(*shape):
    def encode(weight):
        scales = (1 + torch.rand([size or weight.shape[1] for size in shape])) / 448
        spread = scales.view(*shape, *[1] * (3 - len(shape))) if all(shape) else scales
        codes = (weight / spread).to(torch.float8_e4m3fn)
        return codes, scales, codes.float() * spread

    return encode


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize(
    "encode",
    [lambda weight: as_fp8(weight, 64), scaled_by(4), scaled_by(4, 1, 1), scaled_by(4, 0, 1)],
    ids=["blocks", "experts", "experts in three axes", "rows"],
)
def test_stacked_fp8_experts(tmp_path, device, is_transposed, encode):
    pair = write_pair(tmp_path, "qwen3_moe", lambda _, k, n: fp8(k, n, 64))
    edit(pair, lambda stored, dense: stack_experts(stored, dense, is_transposed, encode))
    assert len(packed_names(assert_loads_exactly(pair, device), bitkiln.Experts)) == 4
    if not is_transposed:
        assert_dequantizes_exactly(pair)


def test_experts_without_a_gate(tmp_path, device):
    settings = {"layers_block_type": ["attention", "moe"], "n_routed_experts": 4}
    settings |= MOE | {"moe_shared_expert_intermediate_size": 128, "use_cache": False}
    pair = write_pair(tmp_path, "nemotron_h", **settings)
    model = assert_loads_exactly(pair, device)
    assert len(packed_names(model, bitkiln.Experts)) == 2
    assert_same_logits(model.dequantize(), load_dense(pair[1], device))


def test_llama4s_experts_stored_one_by_one(tmp_path, device):
    def change(stored, dense):
        for stack in (f"model.layers.{index}.feed_forward.experts" for index in (0, 1)):
            del stored[f"{stack}.gate_up_proj"], stored[f"{stack}.down_proj"]
            for index in range(4):
                gate, up, down = gptq(128, 256), gptq(128, 256), gptq(256, 128)
                for role, layer in (("gate", gate), ("up", up), ("down", down)):
                    replace(stored, {}, f"{stack}.{index}.{role}_proj", layer)
                dense[f"{stack}.gate_up_proj"][index] = torch.cat([gate.weight, up.weight]).T
                dense[f"{stack}.down_proj"][index] = down.weight.T

    pair = edit(write_pair(tmp_path, "llama4_text", **LLAMA4), change)
    assert len(packed_names(assert_loads_exactly(pair, device), bitkiln.Experts)) == 4


def with_scale(k, n, scale):
    codes = (torch.randn(n, k) * 32).to(torch.float8_e4m3fn)
    scale = torch.tensor(scale / (32 * k**0.5))
    tensors = {"weight": codes, "weight_scale": scale, "input_scale": torch.tensor(1.0)}
    config = {"quant_method": "modelopt", "quant_algo": "FP8"}
    return Stored(tensors, config, codes.float() * scale)


def with_one_zero_point(k, n):
    layer = gptq(k, n)
    layer.tensors["qzeros"] = pack_words(torch.full((k // 128, n), 7), 4)
    return Stored(layer.tensors, layer.config, layer.layer().dequantize())


@pytest.mark.parametrize(
    ("odd", "usual"),
    [
        (
            lambda k, n: with_scale(k, n, 1),
            lambda k, n: with_scale(k, n, 1 + torch.rand(()).item()),
        ),
        (with_one_zero_point, gptq),
        (lambda k, n: gptq(k, n, 4, 32), lambda k, n: gptq(k, n, 4, 32, act_order=True)),
    ],
    ids=["equal scales", "equal zero points", "inputs in order"],
)
@pytest.mark.parametrize("expert", [0, 2])
def test_an_expert_that_differs_by_chance(tmp_path, device, odd, usual, expert):
    def make(name, k, n):
        return (odd if f"experts.{expert}." in name else usual)(k, n)

    assert packed_names(
        assert_loads_exactly(write_pair(tmp_path, "qwen3_moe", make), device), bitkiln.Experts
    )


def test_exl3_has_divided_lagunas_experts(tmp_path):
    def change(stored, _dense):
        for key in [key for key in stored if key.endswith("up_proj.svh")]:
            stored[key] /= 128

    def make(name, k, n):
        return exl3(k, n) if ".experts." in name else None

    settings = MOE | {"num_experts": 4, "shared_expert_intermediate_size": 128}
    pair = edit(write_pair(tmp_path, "laguna", make, **settings), change)
    assert_loads_exactly(pair)
    assert_dequantizes_exactly(pair)


def test_mimos_blocks_start_again_at_each_head(tmp_path):
    def make(name, k, n):
        if not name.endswith("k_proj"):
            return None
        codes, scales, dense = as_fp8(torch.randn(n // 192, 192, k) / 10, 128)
        tensors = {"weight": codes.flatten(0, 1), "weight_scale_inv": scales.flatten(0, 1)}
        return Stored(tensors, fp8().config, dense.flatten(0, 1))

    settings = MOE | {"head_dim": 192, "n_routed_experts": 4}
    pair = write_pair(tmp_path, "mimo_v2_flash", make, **settings)
    assert_loads_exactly(pair)
    assert_dequantizes_exactly(pair)
    rewrite(pair[0], model_type="llama")  # of which no such thing is known
    with pytest.raises(bitkiln.FormatError, match=r"k_proj: weight_scale_inv is float32 \[4, 1\]"):
        bitkiln.Checkpoint(pair[0]).linear("model.layers.0.self_attn.k_proj")


def test_mimo_in_exl3_is_refused(tmp_path):
    def make(name, k, n):
        return exl3(k, n) if name.endswith("o_proj") else None

    pair = write_pair(tmp_path, "mimo_v2_flash", make, **MOE, head_dim=192, n_routed_experts=4)
    with pytest.raises(bitkiln.FormatError, match=r"o_proj: exllamav3 .* bakes factors"):
        bitkiln.from_pretrained(pair[0])


def compressed(k, n, bits):
    codes = torch.randint(0, 2**bits, (n, k))
    scales = (torch.rand(n, k // 32) + 0.5) / 2**bits
    tensors = {"weight_packed": pack_words(codes, bits), "weight_scale": scales}
    tensors["weight_shape"] = torch.tensor([n, k])
    return Stored(tensors, {}, (codes - 2 ** (bits - 1)) * scales.repeat_interleave(32, 1))


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_quantized_embedding_becomes_dense(tmp_path, device, is_tied):
    groups = {
        kind: {"targets": [kind], "weights": {"num_bits": bits, "group_size": 32}}
        for kind, bits in (("Linear", 4), ("Embedding", 8))
    }
    config = {"quant_method": "compressed-tensors", "config_groups": groups}
    pair = write_pair(
        tmp_path, "llama", lambda _, k, n: compressed(k, n, 4), config, tie_word_embeddings=is_tied
    )
    edit(pair, lambda *both: replace(*both, "model.embed_tokens", compressed(128, 96, 8)))
    with pytest.warns(UserWarning, match=r"model\.embed_tokens, .* \d\d,\d\d\d bytes") as caught:
        model = assert_loads_exactly(pair, device)
    assert len([warning for warning in caught if "dense weights" in str(warning.message)]) == 1
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == is_tied


@pytest.mark.parametrize(
    ("family", "router", "settings"),
    [
        ("qwen3_moe", "mlp.gate", {"num_experts": 8}),
        ("llama4_text", "feed_forward.router", LLAMA4 | {"num_local_experts": 8}),
        ("glm4_moe", "mlp.gate", MOE | {"n_routed_experts": 8}),  # it has a second tensor
    ],
)
def test_a_quantized_router_becomes_dense(tmp_path, family, router, settings):
    name = f"model.layers.1.{router}"
    pair = write_pair(tmp_path, family, **settings)
    edit(pair, lambda *both: replace(*both, name, gptq(128, 8)))
    with pytest.warns(UserWarning, match=router):
        assert name not in packed_names(assert_loads_exactly(pair))
    assert_dequantizes_exactly(pair)


def test_some_dense_experts_make_their_block_dense(tmp_path):
    def make(name, k, n):
        return None if "layers.1." in name and ".experts.2." in name else gptq(k, n)

    with pytest.warns(UserWarning, match="experts.gate_up_proj"):
        model = assert_loads_exactly(write_pair(tmp_path, "mixtral", make))
    assert len(packed_names(model, bitkiln.Experts)) == 2


def test_gpt2_in_fp8_that_was_not_transposed(tmp_path):
    def change(stored, dense):
        for key in [key for key in dense if ".c_" in key and key.endswith(".weight")]:
            stored[key], stored[f"{key}_scale_inv"], dense[key] = as_fp8(dense[key], 128)

    pair = edit(write_pair(tmp_path, "gpt2", lambda *_: None, fp8().config), change)
    assert len(packed_names(assert_loads_exactly(pair))) == 8
    assert_dequantizes_exactly(pair)

    def keep_the_square_ones(stored, dense):
        for key in [
            key for key in dense if f"{key}_scale_inv" in stored and "attn.c_proj" not in key
        ]:
            stored[key] = dense[key]
            del stored[f"{key}_scale_inv"]

    with pytest.raises(bitkiln.FormatError, match="does not tell whether"):
        bitkiln.from_pretrained(edit(pair, keep_the_square_ones)[0])


def test_a_model_without_a_language_model_is_rounded_too(tmp_path):
    dense = write_dense(tmp_path / "dense")
    renamed = {f"vision.{key}": value for key, value in read_tensors(dense).items()}
    rewrite(dense, renamed)
    assert main(["quantize", str(dense), str(tmp_path / "small")]) == 0
    assert len(bitkiln.Checkpoint(tmp_path / "small").modules) == 14
