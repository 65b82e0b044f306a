"""Which layers are rounded and how, as a model loads, in memory and by the command."""

import copy
import json
import pickle

import pytest
import torch
from torch import nn

import bitkiln
from bitkiln._commands import main
from bitkiln._nn.packed import PackedModule
from layers import relative_error
from models import assert_same_logits, load_dense, logits, placement, write_dense

STACKED = {
    "gpt_oss": {},
    "llama4_text": {"num_local_experts": 4, "intermediate_size_mlp": 256},
}


def schemes_of(model):
    layers = ((n, m) for n, m in model.named_modules() if isinstance(m, bitkiln.Linear))
    return {name: layer._unpack().integer_scheme() for name, layer in layers}


@pytest.mark.parametrize("bits", [8, 6])
def test_every_way_obeys_skip_and_overrides_alike(tmp_path, bits):
    dense = write_dense(tmp_path / "dense")
    settings = {
        "group_size": 32,
        "skip": [r"layers\.0\.self_attn", "lm_head"],
        "overrides": {"v_proj": {"bits": bits}, "[vo]_proj$": {"symmetric": False}},
    }
    model = bitkiln.from_pretrained(dense, quantize=settings)
    found = {name: (s["bits"], s["sym"]) for name, s in schemes_of(model).items()}
    assert len(found) == 10
    assert not any("0.self_attn" in name for name in found)
    assert {name: scheme for name, scheme in found.items() if scheme != (4, True)} == {
        "model.layers.1.self_attn.v_proj": (bits, True),
        "model.layers.1.self_attn.o_proj": (4, False),
    }

    in_memory = bitkiln.quantize(load_dense(dense), **settings)
    model.save_pretrained(tmp_path / "loaded")
    in_memory.save_pretrained(tmp_path / "in_memory")
    flags = ["--group-size", "32", "--skip", r"layers\.0\.self_attn"]
    flags += ["--override", "v_proj", f"bits={bits}", "--override", "[vo]_proj$", "symmetric=false"]
    assert main(["quantize", str(dense), str(tmp_path / "command"), *flags]) == 0
    folders = [tmp_path / name for name in ("loaded", "in_memory", "command")]
    for other in (in_memory, *map(bitkiln.from_pretrained, folders)):
        assert schemes_of(other) == schemes_of(model)
        assert torch.equal(logits(other), logits(model))
    for folder in folders:  # other libraries go by the config alone
        rules = json.loads((folder / "config.json").read_text())["quantization_config"]["dynamic"]
        assert rules[r"-:model\.layers\.0\.self_attn\.q_proj$"] == {}
        assert rules[r"+:model\.layers\.1\.self_attn\.v_proj$"]["bits"] == bits


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"skip": ["donw_proj"]}, "'donw_proj' of skip matches no layer"),
        ({"skip": "down_proj"}, "skip is a str, but must be a list"),
        ({"skip": ["("]}, r"\("),
        ({"skip": ["."]}, "every layer is skipped"),
        ({"overrides": {"mlp": {"bit": 8}}}, "the key 'bit'"),
        ({"overrides": {"mlp": {"bits": 9}}}, "bits is 9"),
        ({"overrides": {"mlp": 8}}, "is 8, but must be a dict"),
        ({"bits": 4.5}, "bits is 4.5"),
        ({"calibration": "text"}, "calibration is a str"),
        ({"calibration": []}, "calibration is empty"),
    ],
)
def test_bad_settings_are_named(tmp_path, settings, message):
    dense = write_dense(tmp_path, num_hidden_layers=1)
    with pytest.raises(bitkiln.Error, match=message):
        bitkiln.from_pretrained(dense, quantize=settings)
    with pytest.raises(bitkiln.Error, match=message):
        bitkiln.quantize(load_dense(dense), **settings)


@pytest.mark.parametrize("family", STACKED)
def test_stacked_experts_are_rounded(tmp_path, family, device):
    dense = write_dense(tmp_path / "dense", family, **STACKED[family])
    settings = {"bits": 8, "group_size": 32}
    model = bitkiln.from_pretrained(dense, quantize=settings, **placement(device))
    assert sum(isinstance(module, bitkiln.Experts) for module in model.modules()) == 4
    twin, original = copy.deepcopy(model).dequantize(), load_dense(dense, device)
    for name, parameter in original.named_parameters():
        assert relative_error(twin.get_parameter(name), parameter) < 0.01, name
    assert_same_logits(model, twin)

    model.save_pretrained(tmp_path / "saved")
    words = ["quantize", dense, tmp_path / "command", "--bits", 8, "--group-size", 32]
    assert main(list(map(str, words))) == 0
    for name in ("saved", "command"):
        assert any(".experts.3.gate_proj" in m for m in bitkiln.Checkpoint(tmp_path / name).modules)
        again = bitkiln.from_pretrained(tmp_path / name, **placement(device))
        assert torch.equal(logits(again), logits(model))
    assert torch.equal(logits(bitkiln.quantize(original, **settings)), logits(model))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("family", ["gpt_oss", "mixtral"])
def test_skipped_experts_stay_dense_without_a_warning(tmp_path, family):
    model = bitkiln.from_pretrained(write_dense(tmp_path, family), quantize={"skip": ["experts"]})
    assert not any(isinstance(module, bitkiln.Experts) for module in model.modules())
    assert len(schemes_of(model)) == 8


class Classifier(nn.Module):
    """Has one of each kind of layer that must stay dense."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(64, 64), nn.GELU()) for _ in range(4))
        self.blocks[3][0].weight = self.blocks[2][0].weight
        self.attention = nn.ModuleList([nn.MultiheadAttention(64, 2)])
        self.classifier = nn.Linear(64, 8)

    def forward(self, x):
        for block in self.blocks:
            x = x + block(x)
        return self.classifier(self.attention[0](x, x, x)[0])


def test_any_module_is_rounded_in_place(device):
    dense = Classifier().to(device, placement(device)["dtype"])
    model = copy.deepcopy(dense)
    assert bitkiln.quantize(model, bits=8, group_size=32) is model
    assert list(schemes_of(model)) == ["blocks.0.0", "blocks.1.0"]
    x = torch.randn(5, 64).to(dense.classifier.weight)
    assert 0 < relative_error(model(x), dense(x)) < 0.01
    assert torch.equal(pickle.loads(pickle.dumps(model))(x), model(x))
    with pytest.raises(bitkiln.Error, match="quantized already"):
        bitkiln.quantize(model)


def test_a_bad_weight_leaves_the_module_as_it_was():
    model = Classifier()
    model.blocks[1][0].weight.data[3, 5] = torch.nan
    with pytest.raises(bitkiln.Error, match=r"blocks\.1\.0.*\[3, 5\]"):
        bitkiln.quantize(model)
    assert not any(isinstance(module, PackedModule) for module in model.modules())


def test_a_model_inside_another_module_saves_and_generates(tmp_path):
    dense = write_dense(tmp_path / "dense", tie_word_embeddings=True)
    outer = nn.ModuleDict({"text": load_dense(dense)})
    bitkiln.quantize(outer, overrides={"down_proj": {"bits": 8}})
    loaded = bitkiln.from_pretrained(dense, quantize={"overrides": {"down_proj": {"bits": 8}}})
    outer["text"].save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(bitkiln.from_pretrained(tmp_path / "saved")), logits(loaded))
    assert bitkiln.explain(outer["text"]) == bitkiln.explain(loaded)


def test_the_head_takes_an_override(tmp_path):
    dense = write_dense(tmp_path / "dense", tie_word_embeddings=True)
    settings = {"lm_head": True, "overrides": {"lm_head": {"bits": 8}}}
    loaded = bitkiln.from_pretrained(dense, quantize=settings)
    for index, model in enumerate((loaded, bitkiln.quantize(load_dense(dense), **settings))):
        model.save_pretrained(tmp_path / str(index))
        again = bitkiln.from_pretrained(tmp_path / str(index))
        assert schemes_of(again)["lm_head"]["bits"] == 8
        assert torch.equal(logits(again), logits(loaded))


def test_a_method_that_only_fuses_projections_keeps_no_layer_dense():
    class Attention(nn.Sequential):
        def fuse_projections(self):  # as in Diffusers
            return self.to_q.weight.data

    model = Attention()
    model.to_q = nn.Linear(128, 64)
    assert isinstance(bitkiln.quantize(model).to_q, bitkiln.Linear)


def test_torchs_encoder_is_rounded_and_leaves_its_fused_kernel():
    dense = nn.TransformerEncoder(nn.TransformerEncoderLayer(128, 4, 256, batch_first=True), 2)
    model, x = copy.deepcopy(dense.eval()), torch.randn(2, 70, 128)
    inputs = {"src": x, "src_key_padding_mask": torch.arange(70) > torch.tensor([[70], [50]])}
    with pytest.raises(bitkiln.Error, match="nothing"):
        bitkiln.quantize(model, skip=["nothing"])
    assert model.use_nested_tensor
    bitkiln.quantize(model, bits=8, calibration=[inputs])
    assert isinstance(model.layers[1].linear2, bitkiln.Linear)
    with torch.no_grad():
        assert 0 < relative_error(model(**inputs)[:, :50], dense(**inputs)[:, :50]) < 0.01
