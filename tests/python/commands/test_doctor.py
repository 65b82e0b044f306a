import importlib.metadata
import json
from pathlib import Path

import pytest
import torch

from bitkiln._binding import machine
from bitkiln._commands import doctor, main


@pytest.fixture
def examine(capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("BITKILN_CACHE_DIR", str(tmp_path / "cache"))
    return lambda: (main(["doctor", "--json"]), json.loads(capsys.readouterr().out))


def test_a_layer_runs_on_each_device(examine, device):
    status, report = examine()
    assert (status, report["cache"]["status"]) == (0, "ok")
    assert "right result" in report["cpu" if device == "cpu" else "cuda:0"]["detail"]
    assert all(("advice" in entry) == (entry["status"] != "ok") for entry in report.values())


def test_what_layers_can_do_without_is_no_failure(examine, tmp_path, monkeypatch):
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache").chmod(0o777)
    monkeypatch.setenv("CXX", "no-such-compiler")
    status, report = examine()
    assert (status, report["cache"]["status"], report["compiler"]["status"]) == (0, *["absent"] * 2)
    assert "other users can write" in report["cache"]["detail"]
    assert "no-such-compiler" in report["compiler"]["detail"]


@pytest.mark.parametrize(
    ("package", "version", "expected"),
    [("torch", "2.9.1+cpu", 1), ("transformers", "5.9.0", 0), ("transformers", "6.0.0rc1", 0)],
)
def test_an_unsupported_release_is_named_with_the_requirement(
    examine, monkeypatch, package, version, expected
):
    real = importlib.metadata.version
    monkeypatch.setattr(
        importlib.metadata, "version", lambda p: version if p == package else real(p)
    )
    status, report = examine()
    assert (status, "cpu" in report) == (expected, package != "torch")
    assert version in report[package]["detail"]
    requirement = report[package]["advice"].split("'")[1]
    assert f'"{requirement}"' in (Path(__file__).parents[3] / "pyproject.toml").read_text()


def test_a_torch_without_cuda_beside_a_gpu(examine, monkeypatch):
    monkeypatch.setattr(machine, "device_count", lambda: 1)
    monkeypatch.setattr(torch.version, "cuda", None)
    status, report = examine()
    assert (status, report["cpu"]["status"]) == (1, "ok")
    assert "without CUDA" in report["torch cuda"]["detail"]


def test_advice_follows_its_finding(capsys, monkeypatch):
    monkeypatch.setattr(doctor, "_TOLERANCE", 0)
    assert main(["doctor"]) == 1
    lines = capsys.readouterr().out.splitlines()
    at = next(i for i, line in enumerate(lines) if line.split()[:2] == ["cpu", "failed"])
    assert "Reinstall" in lines[at + 1]
