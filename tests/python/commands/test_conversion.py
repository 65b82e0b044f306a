import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import bitkiln
from bitkiln._commands import _files, main
from layers import exl3, fp8, gptq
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
    assert run("inspect", quantized, "--all") == 0
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == len(layers) + 2
    assert lines[-1].startswith(f"{len(layers)} quantized layers")


def test_inspect_groups_equal_layers(tmp_path, capsys):
    def make(name, k, n):
        return gptq(k, n) if "1.mlp.experts.2" not in name and "experts" in name else None

    quantized, _ = write_pair(tmp_path, "qwen3_moe", make, num_hidden_layers=3)
    capsys.readouterr()
    assert run("inspect", quantized) == 0
    lines = capsys.readouterr().out.splitlines()[1:-1]
    assert [line.split()[:2] for line in lines] == [
        [f"model.layers.{{0-2}}.mlp.experts.{{0-3}}.{role}_proj", "11"]
        for role in ("down", "gate", "up")
    ]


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
    ("flags", "limit"), [([], 0.108), (["--bits", 6, "--asymmetric", "--group-size", 32], 0.019)]
)
def test_quantize_writes_a_model_that_loads(tmp_path, device, flags, limit):
    dense, small, again = write_dense(tmp_path / "dense"), tmp_path / "small", tmp_path / "again"
    assert run("quantize", dense, small, *flags) == 0
    assert run("dequantize", small, again) == 0
    before, after = read_tensors(dense), read_tensors(again)
    assert before.keys() == after.keys()
    for name in before:
        # Grids that just span each group would give 0.11 and 0.0192.
        error = (after[name] - before[name]).norm() / before[name].norm()
        assert 0 < error < limit if name.endswith("_proj.weight") else error == 0
    model = bitkiln.from_pretrained(small, **placement(device))
    assert_same_logits(model, load_dense(again, device))


def files_in(directory):
    paths = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


COMPANIONS = [
    *("README.md", "NOTICE", ".gitattributes", "merges.txt", "quantum_vocab.json", "voices.pt"),
    *("additional_chat_templates/tool_use.jinja", "code/deep/er/é.py", "original/tokenizer.model"),
    *("2_Dense/config.json", "2_Dense/model.safetensors", "training_args.bin", "tekken.index.json"),
]
OTHER_WEIGHTS = ["model-q4.gguf", "original/consolidated.00.pth", "pytorch_model.bin"]


@pytest.mark.parametrize("command", ["quantize", "dequantize"])
def test_every_file_but_the_weights_is_carried_over(tmp_path, capsys, command):
    model = write_pair(tmp_path)[command == "quantize"]
    for name in (*COMPANIONS, *OTHER_WEIGHTS, ".git/HEAD", "pytorch_model.bin.index.json"):
        (model / name).parent.mkdir(parents=True, exist_ok=True)
        (model / name).write_text(name)
    if command == "dequantize":
        (model / "quantize_config.json").write_text(json.dumps(bitkiln.Checkpoint(model).config))
    (model / "NOTICE").rename(tmp_path / "blob")
    (model / "NOTICE").symlink_to("../blob")
    (model / "code/loop").symlink_to("..")
    (model / "code/deep/er/é.py").chmod(0o755)
    (model / "empty").mkdir()
    capsys.readouterr()
    assert run(command, model, model / "out", "--json") == 0
    assert json.loads(capsys.readouterr().out)["files_left_out"] == OTHER_WEIGHTS
    files = files_in(model / "out")
    assert {name: files.pop(name).decode() for name in COMPANIONS} == {n: n for n in COMPANIONS}
    own = {"config.json", "generation_config.json", "model.safetensors"}
    assert set(files) == own | ({"quantize_config.json"} if command == "quantize" else set())
    assert (model / "out/empty").is_dir()
    assert not (model / "out/NOTICE").is_symlink()
    assert os.access(model / "out/code/deep/er/é.py", os.X_OK)


def test_a_file_that_cannot_be_carried_over_is_named(tmp_path, capsys):
    (write_dense(tmp_path / "dense") / "tokenizer.json").symlink_to("gone")
    assert run("quantize", tmp_path / "dense", tmp_path / "out") == 1
    assert "tokenizer.json is a symbolic link to a missing file" in capsys.readouterr().err
    assert names_in(tmp_path) == ["dense"]


def write_layer(directory, module, tensors, **config):
    directory.mkdir()
    save_file({f"{module}.{k}": v for k, v in tensors.items()}, directory / "model.safetensors")
    (directory / "config.json").write_text(json.dumps(config))
    return directory


PADDED = {"hidden_size": 192, "intermediate_size": 256, "num_attention_heads": 2, "vocab_size": 200}


@pytest.mark.parametrize(
    ("family", "module", "shape"),
    [
        ("llama", "model.layers.0.mlp.up_proj", (256, 192)),
        ("llama", "model.layers.1.mlp.down_proj", (192, 256)),
        ("llama", "lm_head", (200, 192)),
        ("mixtral", "model.layers.0.block_sparse_moe.experts.1.w2", (192, 256)),
    ],
)
def test_dequantize_cuts_padding_off(tmp_path, family, module, shape):
    stored, config = exl3(256, 256), PADDED | {"model_type": family, "num_hidden_layers": 2}
    model = write_layer(tmp_path / "exl3", module, stored.tensors, **config)
    assert run("dequantize", model, tmp_path / "out", "--dtype", "float32") == 0
    weight = read_tensors(tmp_path / "out")[f"{module}.weight"]
    assert torch.equal(weight, stored.weight[: shape[0], : shape[1]])


@pytest.mark.parametrize(("sizes", "cause"), [(PADDED, "any of"), ({"hidden_size": 64}, "no size")])
def test_dequantize_refuses_to_guess_a_shape(tmp_path, capsys, sizes, cause):
    model = write_layer(tmp_path / "exl3", "a.0.b", exl3(256, 256).tensors, model_type="x", **sizes)
    assert run("dequantize", model, tmp_path / "out") == 1
    assert f"true shape of a.0.b: one of its sides is padded to 256, and {cause}" in (
        capsys.readouterr().err
    )
    assert names_in(tmp_path) == ["exl3"]


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_dequantize_writes_no_infinity(tmp_path, capsys, family):
    stored = fp8()
    stored.tensors["weight_scale_inv"][0, 1] = 1e4
    config = {"quantization_config": stored.config, "model_type": family}
    model = write_layer(tmp_path / "fp8", "h.0.up", stored.tensors, **config)
    assert run("dequantize", model, tmp_path / "out") == 1
    assert "inf in float16; bfloat16 and float32" in capsys.readouterr().err
    assert names_in(tmp_path) == ["fp8"]
    assert run("dequantize", model, tmp_path / "out", "--dtype", "float32") == 0
    largest = stored.tensors["weight"][:, 128:].float().abs().max() * 1e4
    assert read_tensors(tmp_path / "out")["h.0.up.weight"].abs().max() == largest


def test_quantize_writes_no_infinite_scale(tmp_path, capsys):
    write_dense(dense := tmp_path / "dense")
    tensors = read_tensors(dense)
    tensors["model.layers.1.mlp.up_proj.weight"][3, 4] = 1e7
    rewrite(dense, tensors)
    assert run("quantize", dense, tmp_path / "out") == 1
    assert "beyond float16" in capsys.readouterr().err


@pytest.mark.parametrize("size", [100, None])
def test_a_source_that_changes_meanwhile_is_noticed(tmp_path, monkeypatch, capsys, size):
    def change(*arguments):
        step(*arguments)
        file.write_bytes(file.read_bytes()[:size])

    step, file = _files._step, write_dense(tmp_path / "dense") / "model.safetensors"
    monkeypatch.setattr(_files, "_step", change)
    assert run("quantize", file.parent, tmp_path / "out") == 1
    assert "model.safetensors has changed since it was opened" in capsys.readouterr().err
    assert names_in(tmp_path) == ["dense"]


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
