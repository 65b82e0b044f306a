import json
import os
import subprocess
import sys

import pytest
import torch

import bitkiln
from bitkiln._binding import machine
from bitkiln._binding.layer_type import LayerType
from bitkiln._binding.weight import Weight
from bitkiln._commands import main
from bitkiln._layout import Options
from layers import gptq
from models import write_pair


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    machine.offer_nvrtc_of_wheels()
    try:
        machine.nvrtc_version(0)
    except bitkiln.Error as error:
        pytest.skip(str(error))
    monkeypatch.setenv("BITKILN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def report(capsys):
    def report(*words):
        capsys.readouterr()
        status = main([*map(str, words), "--json"])
        out, err = capsys.readouterr()
        assert status == 0, err
        return json.loads(out)

    return report


def only_mlps(name, k, n):
    return None if "attn" in name else gptq(k, n)


@pytest.mark.parametrize(("family", "is_routed"), [("llama", False), ("qwen3_moe", True)])
def test_warm_needs_no_gpu(tmp_path, report, family, is_routed):
    model, _ = write_pair(tmp_path, family, only_mlps)
    words = ["warm", model, "--arch", "sm_90a", "--tp", 2, "--dtype", "float16"]
    first = report(*words)
    assert (first["layouts"], first["compiled"] > 0) == (2, True)
    second = report(*words)
    assert (second["compiled"], second["cached"]) == (0, first["compiled"] + first["cached"])
    names = [entry["name"] for entry in report("cache", "list")["entries"]]
    assert any(name.startswith("route") for name in names) == is_routed


@pytest.mark.parametrize("arch", ["pentium", "sm_89:", "sm_89:0", "sm_89:76x", "sm_89:99999999999"])
def test_an_unknown_architecture_is_named(tmp_path, capsys, arch):
    assert main(["warm", str(write_pair(tmp_path)[0]), "--arch", arch]) == 1
    assert arch in capsys.readouterr().err


def warm_a_layer(arch, k=256, n=64):
    weight = Weight.from_float(torch.randn(n, k), None, 4, 128, True)
    return LayerType.of(weight, "cuda", Options()).warm(torch.float16, arch, False)


@pytest.mark.parametrize("arch", ["sm_87", "sm_103", "sm_110", "sm_121"])
def test_jetsons_and_later_blackwells_can_be_warmed(arch):
    if arch != "sm_87" and machine.nvrtc_version(0) < 13000:
        pytest.skip("needs NVRTC 13")
    assert warm_a_layer(arch)[0] > 0


def test_a_number_of_sms_chooses_the_kernels():
    assert warm_a_layer("sm_87", 512, 2048)[0] > 0
    assert warm_a_layer("sm_87:16", 512, 2048)[0] == 0
    assert warm_a_layer("sm_87:128", 512, 2048)[0] > 0


_SERVE = """
import sys, torch, bitkiln
model = bitkiln.from_pretrained(sys.argv[1], device_map="cuda", dtype=torch.float16)
block = model.model.layers[0]
for layer in (block.self_attn.q_proj, block.self_attn.o_proj, block.mlp.experts.down):
    x = torch.randn(8192, layer.in_features, device="cuda").half()
    if isinstance(layer, bitkiln.Experts):
        inputs = x, torch.randint(0, 4, (8192, 2), device="cuda")
        every = torch.einsum("mk,enk->men", x.float(), layer._dense(torch.float32).cuda())
        expected = every.take_along_dim(inputs[1].unsqueeze(-1), 1)
    else:
        inputs, expected = (x,), x.float() @ layer.dequantize().T
    errors = [
        (layer(*(each[:rows] for each in inputs)) - expected[:rows]).abs().max()
        for rows in range(1, 8193)
    ]
    assert torch.stack(errors).max() <= 2e-3 * expected.abs().max(), layer
for tokens in (1, 7, 300, 2000):
    assert model(torch.ones(1, tokens, dtype=torch.long, device="cuda")).logits.isfinite().all()
"""


def test_a_cache_warmed_without_a_gpu_serves_any_number_of_rows(tmp_path, cache, gpu):
    model, _ = write_pair(tmp_path, "qwen3_moe", hidden_size=512, head_dim=128)
    warm = ["warm", model, "--arch", machine.device_arch(0), "--dtype", "float16"]
    no_gpu_or_nvcc = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PATH": ""}
    subprocess.run([sys.executable, "-m", "bitkiln", *warm], env=no_gpu_or_nvcc, check=True)
    files = sorted(cache.rglob("*"))
    subprocess.run(["chmod", "-R", "a-w", cache], check=True)
    no_compiles = os.environ | {"BITKILN_CACHE_ONLY": "1"}
    subprocess.run([sys.executable, "-c", _SERVE, model], env=no_compiles, check=True)
    subprocess.run(["chmod", "-R", "u+w", cache], check=True)
    assert sorted(cache.rglob("*")) == files
