"""The registry's entries for GPTQModel, its wrappers' helpers, and `bitkiln exec`."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

import bitkiln
import bitkiln.integrations.gptqmodel as helpers
from bitkiln import extensions
from bitkiln.integrations.gptqmodel._catalog import CATALOG
from layers import pack_words


@pytest.fixture
def gpus(monkeypatch):
    def pretend(*capabilities, shared=232448, hip=None):
        found = [
            SimpleNamespace(
                name="G", major=major, minor=minor, shared_memory_per_block_optin=shared
            )
            for major, minor in capabilities
        ]
        monkeypatch.setattr(torch.version, "hip", hip)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(found))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(found))
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: found[index or 0])

    return pretend


def test_the_names_aliases_and_groups(gpus):
    assert " ".join(extensions.available_extensions()) == (
        "pack_block_cpu floatx_cpu awq qqq exllamav2 exllamav2_awq exllamav3 machete marlin_fp16 "
        "marlin_bf16 swordfish paroquant hadamard"
    )
    gpus()
    assert extensions.load() == {"pack_block_cpu": True, "floatx_cpu": True}
    assert extensions.load("Quant-Dtype CPU") == {"floatx_cpu": True}
    with pytest.raises(bitkiln.Error, match=r"(?s)marlin_fp16: it needs CUDA.*marlin_bf16"):
        extensions.load("marlin")
    assert helpers.load_pack_block_extension().pack_block_cpu
    assert helpers.load_floatx_cpu_extension(verbose=True).dequantize_fp4_cpu


def test_every_helper_answers_without_a_gpu(gpus):
    gpus()
    for name in helpers.__all__:
        helper = getattr(helpers, name)
        if name.endswith("_available"):
            assert helper() is False
        elif name.endswith("_error"):
            assert "needs CUDA" in helper()
        elif name.startswith("clear_"):
            assert helper() is None
        elif name.startswith("prewarm_") and "paroquant" not in name:
            with pytest.raises(bitkiln.Error, match="needs CUDA"):
                helper()
    assert not helpers.prewarm_paroquant_rotation_extension(
        fused_rotation=True, group_size=128, krot=8
    )


def test_no_gpu_operators_where_the_kernels_cannot_run(gpus):
    gpus((8, 0), (9, 0))
    assert CATALOG["exllamav2"].can_stand_in()
    gpus((9, 0), (7, 5))
    assert not CATALOG["exllamav2"].can_stand_in()
    gpus((9, 0), hip="6.4")
    assert not CATALOG["exllamav2"].can_stand_in()
    assert CATALOG["floatx_cpu"].can_stand_in()


def test_a_prebuilt_machete_is_left_alone(gpus, monkeypatch):
    gpus((9, 0))
    assert CATALOG["machete"].can_stand_in()
    monkeypatch.setenv("GPTQMODEL_MACHETE_PRECOMPILED_LIBRARY", "machete.so")
    assert not CATALOG["machete"].can_stand_in()


def test_machetes_device_test(gpus):
    gpus((8, 9), (9, 0))
    assert helpers.machete_runtime_error(0).endswith("but G has 8.9")
    assert CATALOG["machete"].host() == ""
    gpus((9, 0), shared=1000)
    assert "204800 bytes of shared memory, but G has 1000" in helpers.machete_runtime_error()
    gpus((9, 0), hip="6.4")
    assert "ROCm" in helpers.machete_runtime_error()


def test_machetes_queries():
    ids = [[kind.id for kind in helpers.query_machete_supported_quant_types(z)] for z in (1, 0)]
    assert ids == [[0x4000000000400, 0x4000000000800], [0x4000000100400, 0x4000001000800]]
    assert helpers.query_machete_supported_act_types(True) == [torch.float16, torch.bfloat16]
    assert helpers.query_machete_supported_group_sizes(torch.bfloat16) == [-1, 64, 128]
    assert helpers.query_machete_supported_group_sizes(torch.int8) == [-1, 128]
    assert helpers.check_machete_supports_shape(64, 128) == (True, None)
    assert "in_features is 96" in helpers.check_machete_supports_shape(96, 64)[1]
    assert "out_features is 64" in helpers.check_machete_supports_shape(64, 64)[1]


@pytest.mark.parametrize("bits", [3, 4, 8])
def test_packing_into_int32(bits):
    kind, codes = SimpleNamespace(size_bits=bits), torch.randint(0, 2**bits, (2, 40, 3))
    words = helpers.pack_quantized_values_into_int32(codes - 2**bits, kind, 1)
    assert words.dtype == torch.int32
    assert torch.equal(words[1].T, pack_words(codes[1].T, bits))
    assert torch.equal(helpers.unpack_quantized_values_into_int32(words, kind, 1), codes.int())
    with pytest.raises(ValueError, match="2 codes"):
        helpers.pack_quantized_values_into_int32(codes, kind)


def test_identity_rotations():
    pairs, theta, scales = helpers.build_identity_rotation_buffers(
        in_features=8, group_size=4, krot=2
    )
    assert pairs.tolist() == [[0, 1, 2, 3] * 2] * 2
    assert (theta.shape, scales.shape, scales.dtype) == ((2, 4), (1, 8), torch.float16)
    x = torch.randn(3, 8)
    assert torch.equal(helpers.apply_paroquant_rotation(x, pairs, theta, scales, 4), x)
    assert helpers.is_identity_rotation(theta, scales)
    assert helpers.is_identity_rotation(None, None)
    assert not helpers.is_identity_rotation(theta + 1, None)
    assert not helpers.is_identity_rotation(theta, scales * 2)
    for group_size, krot in ((3, 1), (6, 1), (0, 1), (-1, 0)):
        with pytest.raises(ValueError, match="must be"):
            helpers.build_identity_rotation_buffers(in_features=8, group_size=group_size, krot=krot)


def test_scratch_space():
    space = helpers.ScratchSpace(512, "cpu")
    assert [len(space.get_slice(size)) for size in (1, 128, 129, 512)] == [64, 64, 128, 256]
    assert space.get_slice(300).data_ptr() == space.scratch.data_ptr()
    with pytest.raises(ValueError, match="513 of 512"):
        space.get_slice(513)


def execute(*words):
    command = [sys.executable, "-m", "bitkiln", "exec", *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True)


def test_exec_enables_when_the_script_imports(tmp_path):
    (tmp_path / "gptqmodel.py").write_text("print('imported')")
    (tmp_path / "script.py").write_text("""
import importlib.util, sys, bitkiln
bitkiln.enable = print
print(__name__, sys.argv[1:], "torch" in sys.modules, bool(importlib.util.find_spec("gptqmodel")))
import gptqmodel
sys.exit(3)
""")
    result = execute(tmp_path / "script.py", "--help", "--", "x")
    assert result.stdout == "__main__ ['--help', '--', 'x'] False True\nimported\ngptqmodel\n"
    assert result.returncode == 3


def test_exec_shows_failures(tmp_path):
    (tmp_path / "script.py").write_text("\n1 / 0")
    result = execute(tmp_path / "script.py")
    assert (result.returncode, 'script.py", line 2' in result.stderr) == (1, True)
    assert execute(tmp_path / "no.py").stderr == f"bitkiln: there is no script {tmp_path}/no.py\n"
