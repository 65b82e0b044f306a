"""Models as editors and interrupted downloads leave them, through from_pretrained."""

import json

import pytest
import torch
from safetensors.torch import save_file

import bitkiln
from bitkiln._commands import main
from bitkiln._tokenizer import read_tokenizer
from models import logits, read_tensors, write_pair, write_tokenizer

INDEX = "model.safetensors.index.json"
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]


@pytest.fixture(params=["quantized", "dense"])
def model(request, tmp_path):
    directory = write_pair(tmp_path)[request.param == "dense"]
    tensors = read_tensors(directory)
    (directory / "model.safetensors").unlink()
    files = {name: SHARDS[index % 2] for index, name in enumerate(sorted(tensors))}
    for shard in SHARDS:
        save_file(
            {k: v.clone() for k, v in tensors.items() if files[k] == shard}, directory / shard
        )
    (directory / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": files}, indent=2))
    return directory


def load(directory):
    return bitkiln.from_pretrained(directory, quantize={"lm_head": True})


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def test_files_saved_on_windows(model):
    write_tokenizer(model)
    (model / "generation_config.json").write_text('{"max_new_tokens": 77}')
    expected = logits(load(model))
    for file in model.glob("*.json"):
        file.write_text(file.read_text(), encoding="utf-8-sig", newline="\r\n")
    loaded = load(model)
    assert torch.equal(logits(loaded), expected)
    assert loaded.generation_config.max_new_tokens == 77
    assert read_tokenizer(str(model))("w7")["input_ids"] == [7]


def test_a_hubs_cache_of_links(model, tmp_path):
    expected = logits(load(model))
    for index, file in enumerate(list(model.iterdir())):
        file.symlink_to(file.rename(tmp_path / f"blob{index}"))
    assert torch.equal(logits(load(model)), expected)


def halve(model):
    file = model / SHARDS[1]
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


def point_outside(model):
    (model / SHARDS[1]).rename(model.parent / SHARDS[1])
    edit(model / INDEX, SHARDS[1], f"../{SHARDS[1]}")


def keep_only_a_pickle(model):
    for name in (INDEX, *SHARDS):
        (model / name).unlink()
    (model / "pytorch_model.bin").write_bytes(b"unpickling this would fail in other words")


def writing(name, text):
    return lambda model: (model / name).write_text(text)


FAULTS = {
    "00002.safetensors is truncated": halve,
    "00002.safetensors is a Git LFS pointer": writing(
        SHARDS[1], "version https://git-lfs.github.com/spec/v1\n"
    ),
    "00002.safetensors.*missing": lambda model: (model / SHARDS[1]).unlink(),
    r"index\.json.*\.\./model": point_outside,
    "safetensors files, not .*pytorch_model.bin": keep_only_a_pickle,
    "generation_config.json is not valid JSON.*line 2": writing("generation_config.json", "{\n,}"),
    "config.json is nested more than": writing("config.json", '{"a":' + "[" * 100_000),
    r"index\.json is nested more than": writing(INDEX, '{"a":' + "[" * 100_000),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_named(model, message):
    FAULTS[message](model)
    with pytest.raises(bitkiln.FormatError, match=message):
        load(model)


@pytest.mark.parametrize(
    ("text", "fault"),
    [("version https://git-lfs.github.com/spec/v1\n", "a Git LFS"), ('{"mod', "not valid JSON")],
)
def test_a_broken_tokenizer_is_named(model, capsys, text, fault):
    write_tokenizer(model)
    (model / "tokenizer.json").write_text(text)
    assert main(["generate", str(model), "--prompt", "w7"]) == 1
    assert f"tokenizer.json is {fault}" in capsys.readouterr().err
