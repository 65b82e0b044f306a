import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import bitkiln
from bitkiln._commands import _files, main
from layers import relative_error
from models import (
    assert_same_logits,
    load_dense,
    placement,
    read_tensors,
    rewrite,
    write_dense,
    write_pair,
    write_tokenizer,
)


def run(*words):
    return main([str(word) for word in words])


def names_in(directory):
    return sorted(path.name for path in directory.iterdir())


def test_inspect_reports_each_layer(tmp_path, capsys):
    quantized, _ = write_pair(tmp_path)
    capsys.readouterr()
    assert run("inspect", quantized, "--json") == 0
    layers = json.loads(capsys.readouterr().out)["layers"]
    checkpoint, tensors = bitkiln.Checkpoint(quantized), read_tensors(quantized)
    assert [layer["name"] for layer in layers] == checkpoint.modules
    for layer in layers:
        packed = checkpoint.linear(layer["name"])
        stored = [tensor for key, tensor in tensors.items() if key.startswith(layer["name"] + ".")]
        assert (layer["bits"], layer["group_size"]) == (4, 128)
        assert layer["in_features"] == packed.in_features
        assert layer["out_features"] == packed.out_features
        assert layer["bytes"] == sum(tensor.nbytes for tensor in stored)
        assert layer["kernel"] in packed.explain(1, torch.bfloat16)
    assert run("inspect", quantized) == 0
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == len(layers) + 2
    assert lines[-1].startswith(f"{len(layers)} quantized layers")


def test_the_commands_import_no_torch(tmp_path):
    write_dense(tmp_path / "dense")
    script = """
import sys
from bitkiln._commands import main
for words in "quantize dense small", "inspect small", "dequantize small again":
    assert main(words.split()) == 0
assert "torch" not in sys.modules
"""
    environment = os.environ | {"PYTHONPATH": str(Path(bitkiln.__file__).parents[1])}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)


@pytest.mark.parametrize("model", [{}, {"family": "gpt_oss", "make": lambda name, k, n: None}])
def test_dequantize_gives_the_twin(tmp_path, model):
    quantized, twin = write_pair(tmp_path, **model)
    write_tokenizer(quantized)
    assert run("dequantize", quantized, tmp_path / "dense") == 0
    assert names_in(tmp_path / "dense") == names_in(quantized)
    dense, expected = read_tensors(tmp_path / "dense"), read_tensors(twin)
    torch.testing.assert_close(dense, expected, rtol=0, atol=0)
    assert_same_logits(load_dense(tmp_path / "dense"), load_dense(twin))


def test_dequantize_writes_one_file(tmp_path):
    quantized, twin = write_pair(tmp_path)
    assert run("dequantize", quantized, tmp_path / "a.safetensors", "--dtype", "bfloat16") == 0
    name = "model.layers.1.mlp.up_proj.weight"
    expected = read_tensors(twin)[name].bfloat16()
    assert torch.equal(load_file(tmp_path / "a.safetensors")[name], expected)


@pytest.mark.parametrize(
    ("flags", "limit"), [([], 0.08), (["--bits", 6, "--asymmetric", "--group-size", 32], 0.02)]
)
def test_quantize_writes_a_model_that_loads(tmp_path, device, flags, limit):
    dense, small, again = write_dense(tmp_path / "dense"), tmp_path / "small", tmp_path / "again"
    assert run("quantize", dense, small, *flags) == 0
    assert run("dequantize", small, again) == 0
    before, after = read_tensors(dense), read_tensors(again)
    assert before.keys() == after.keys()
    for name in before:
        error = relative_error(after[name], before[name])
        assert 0 < error < limit if name.endswith("_proj.weight") else error == 0
    model = bitkiln.from_pretrained(small, **placement(device))
    assert_same_logits(model, load_dense(again, device))


def test_a_failure_leaves_nothing(tmp_path, capsys):
    dense = write_dense(tmp_path / "dense")
    tensors = read_tensors(dense)
    tensors["model.layers.1.mlp.up_proj.weight"][3, 4] = torch.nan
    rewrite(dense, tensors)
    assert run("quantize", dense, tmp_path / "out") == 1
    assert "model.layers.1.mlp.up_proj.weight: " in capsys.readouterr().err
    assert names_in(tmp_path) == ["dense"]


def test_termination_leaves_nothing(tmp_path, monkeypatch):
    def terminate(*arguments):
        step(*arguments)
        signal.raise_signal(signal.SIGTERM)

    step = _files._step
    monkeypatch.setattr(_files, "_step", terminate)
    with pytest.raises(SystemExit):
        run("quantize", write_dense(tmp_path / "dense"), tmp_path / "out")
    assert names_in(tmp_path) == ["dense"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("quantize twin twin", "exists already"),
        ("quantize twin out --bits 9", "bits is 9"),
        ("quantize quantized out", "quantized already"),
        ("dequantize twin out", "no quantized module"),
        ("inspect ./absent", "absent does not exist"),
    ],
)
def test_mistakes_are_named(tmp_path, monkeypatch, capsys, words, message):
    write_pair(tmp_path)
    monkeypatch.chdir(tmp_path)
    assert run(*words.split()) == 1
    assert message in capsys.readouterr().err
    assert names_in(tmp_path) == ["quantized", "twin"]
