"""save_pretrained, whatever has become of the checkpoint that the model came from."""

import copy
import os
import pickle
import shutil
from pathlib import Path

import pytest
import torch

import bitkiln
from bitkiln.integrations.transformers._saving import _recorder
from layers import relative_error as error_between
from models import logits, write_dense
from saved_models import (
    as_bytes,
    assert_round_trip,
    swap,
    write,
    write_with_unused_tensors,
)


def overwrite(source, other):
    shutil.copyfile(other / "model.safetensors", source / "model.safetensors")


def truncate(source, _other):
    os.truncate(source / "model.safetensors", 100)


def save_another(source, other):
    bitkiln.from_pretrained(other).save_pretrained(source)


def move(source, _other):
    source.rename(source.with_name("moved"))


def delete(source, _other):
    shutil.rmtree(source)


def touch(source, _other):
    (source / "model.safetensors").touch()


@pytest.mark.parametrize("change", [overwrite, truncate, save_another, move, delete, touch])
@pytest.mark.parametrize("format", ["compressed", "exl3"])
def test_a_change_to_the_source_changes_nothing_or_is_noticed(tmp_path, format, change):
    source, other = (write(tmp_path / name, format, num_hidden_layers=1) for name in "ab")
    original, model = as_bytes(source), bitkiln.from_pretrained(source)
    expected, pickled = logits(model), pickle.dumps(model)
    change(source, other)
    copies = {"itself": model, "deep": copy.deepcopy(model), "pickle": pickle.loads(pickled)}
    for name, twin in copies.items():
        assert error_between(logits(twin), expected) < 1e-6
        is_lost = change in (overwrite, truncate) or (name == "pickle" and change is not touch)
        if is_lost and format == "exl3":  # which has no writer
            with pytest.raises(bitkiln.Error, match="has changed or gone since the model was"):
                twin.save_pretrained(tmp_path / name)
            assert not (tmp_path / name).exists()
        else:
            twin.save_pretrained(tmp_path / name)
            assert as_bytes(tmp_path / name) == original


def test_a_module_on_disk_notices_a_change(tmp_path):
    source, other = (write(tmp_path / name) for name in "ab")
    places = {"model": "cpu", "lm_head": "disk"}
    model = bitkiln.from_pretrained(source, device_map=places, offload_folder=tmp_path / "offload")
    model.save_pretrained(tmp_path / "saved")
    assert as_bytes(tmp_path / "saved") == as_bytes(source)
    overwrite(source, other)
    for use in (lambda: logits(model), lambda: model.save_pretrained(tmp_path / "saved")):
        with pytest.raises(bitkiln.Error, match="has changed or gone"):
            use()


@pytest.mark.parametrize("family", ["qwen2", "mixtral"])
def test_a_model_pickled_before_origins_were_kept(tmp_path, family):
    model = bitkiln.from_pretrained(source := write(tmp_path, family=family))
    del model._bitkiln_origin
    method = pickle.loads(b"cbitkiln.integrations.transformers._saving\nsave_pretrained\n.")
    method(model, tmp_path / "saved")
    assert as_bytes(tmp_path / "saved") == as_bytes(source)


def test_a_copy_saves_itself(tmp_path):
    model = bitkiln.from_pretrained(write(tmp_path, "exl3"))
    for name, twin in [
        ("deep", copy.deepcopy(model)),
        ("pickle", pickle.loads(pickle.dumps(model))),
    ]:
        swap(twin)
        assert_round_trip(twin, tmp_path / name)


def test_lost_layers_for_speculation_are_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr(_recorder, "_MAX_HELD_BYTES", 100)
    model = bitkiln.from_pretrained(source := write_with_unused_tensors(tmp_path))
    truncate(source, None)
    with pytest.raises(bitkiln.Error, match=r"model\.layers\.2\..* must be copied from"):
        model.save_pretrained(tmp_path / "saved")


def test_a_model_rounded_on_load_needs_no_source(tmp_path):
    model = bitkiln.from_pretrained(dense := write_dense(tmp_path / "dense"), quantize={})
    assert str(dense) not in Path("/proc/self/maps").read_text()
    truncate(dense, None)
    assert_round_trip(model, tmp_path / "saved")


@pytest.mark.parametrize("change", [overwrite, truncate])
def test_an_open_checkpoint_notices_a_change(tmp_path, change):
    source, other = (write(tmp_path / name) for name in "ab")
    checkpoint = bitkiln.Checkpoint(source)
    expected = checkpoint.linear(checkpoint.modules[0]).dequantize()
    move(source, None)
    assert torch.equal(checkpoint.linear(checkpoint.modules[0]).dequantize(), expected)
    change(source.with_name("moved"), other)
    with pytest.raises(bitkiln.FormatError, match="has changed since it was opened"):
        checkpoint.linear(checkpoint.modules[0])
