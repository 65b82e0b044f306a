"""Runs the examples of docs/ on a small model. Those of extensions.md are with its other tests."""

import re
import shlex

import peft
import pytest
import torch

import bitkiln
from bitkiln._commands import main
from layers import activations, gptq
from manual import ROOT, examples
from models import load_dense, write_pair, write_tokenizer

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.fixture
def models(tmp_path, monkeypatch):
    monkeypatch.setenv("BITKILN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    pair = write_pair(tmp_path, num_hidden_layers=1, num_attention_heads=8, num_key_value_heads=8)
    for directory in pair:
        write_tokenizer(directory)
    return pair


def test_the_layers_operators_and_packing():
    names = {
        "bitkiln": bitkiln,
        "layers": [gptq().layer(), gptq().layer()],
        "x": activations(2, 256),
        "expert_ids": torch.tensor([[0, 1], [1, -1]]),
        "weights": torch.rand(2, 2),
        "pairs": torch.arange(128).repeat(1, 2).short(),
        "theta": torch.rand(1, 128),
        "weight": torch.randn(32, 256),
        "scales": torch.ones(2, 32),
        "zeros": torch.full((2, 32), 8),
        "g_idx": torch.arange(256) // 128,
        "bits": 4,
    }
    for page in ("layers", "transforms", "formats"):
        for code in examples(f"docs/{page}.md", "python"):
            exec(code, names)
    assert (names["experts"].out_features, names["qweight"].shape) == (64, (32, 32))


@pytest.mark.parametrize("subject", ["device_map", "peft"])
def test_loading_a_model(models, device, subject):
    (code,) = (code for code in examples("docs/models.md", "python") if subject in code)
    names = {"bitkiln": bitkiln, "peft": peft, "name": models[0], "name_or_directory": models[0]}
    exec(code.replace('"cuda"', repr(device)), names)
    assert any(isinstance(module, bitkiln.Linear) for module in names["model"].modules())


@pytest.mark.parametrize("command", ["generate", "inspect", "quantize", "dequantize"])
def test_a_command(models, command):
    lines = "".join(examples("docs/commands.md", "sh")).splitlines()
    (words,) = (shlex.split(line)[1:] for line in lines if line.split()[1] == command)
    model = str(models[command == "quantize"])
    assert main([model if word == "MODEL" else word for word in words]) == 0


def test_quantizing_a_model(models):
    (code,) = examples("docs/quantizing.md", "python")
    names = {"bitkiln": bitkiln, "name": models[1], "texts": ["w4 w5 w6"]}
    names["module"] = load_dense(models[1])
    exec(code, names)
    assert "8-bit" in repr(names["model"].model.layers[0].self_attn.v_proj)


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?s)```.*?```", "", page.read_text())
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)
