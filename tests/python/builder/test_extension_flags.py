import re

import pytest
import torch

import bitkiln
from bitkiln import jit

pytest_plugins = ["jit_support"]


@pytest.fixture
def gpus(monkeypatch):
    def pretend(*capabilities):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(capabilities))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
        monkeypatch.setattr(torch.cuda, "get_device_capability", capabilities.__getitem__)
        monkeypatch.setattr(
            torch.cuda, "get_arch_list", lambda: ["sm_80", "sm_120a", "compute_130"]
        )

    return pretend


def test_default_flags(project, monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.13.0")
    common = ["-O2", "-std=c++17", "-DENABLE_BF16", "-D_GLIBCXX_USE_CXX11_ABI=1"]
    assert jit.default_cflags(opt_level="O2", enable_bf16=True) == common
    assert jit.default_cuda_cflags(
        opt_level="O2",
        enable_bf16=True,
        include_lineinfo=True,
        include_ptxas_optimizations=True,
        include_fatbin_compression=True,
        include_diag_suppress=True,
    ) == [
        *common,
        *("--threads", "8", "--optimize=2", "-Xptxas", "-v,-O2,-dlcm=ca", "-lineinfo"),
        *("-Xfatbin", "-compress-all", "-diag-suppress=179,39,177"),
    ]
    monkeypatch.setattr(torch, "__version__", "2.14.0")
    project.setenv("NVCC_THREADS", "3")
    plain = {"opt_level": None, "include_abi": False}
    assert jit.default_cuda_cflags(**plain) == ["-std=c++20", "--threads", "3"]
    assert jit.default_cuda_cflags(**plain, nvcc_threads=16)[-1] == "16"


@pytest.mark.parametrize(
    ("setting", "level"), [(" -o1 ", ["-O1"]), ("O0", ["-O0"]), ("", []), ("off", []), ("0", [])]
)
def test_the_level_variable(project, setting, level):
    project.setenv("GPTQMODEL_NVCC_COMPILE_LEVEL", setting)
    assert jit.default_cflags(include_abi=False)[:-1] == level


@pytest.mark.parametrize(
    ("variable", "function"),
    [
        ("GPTQMODEL_NVCC_COMPILE_LEVEL", jit.default_cflags),
        ("TORCH_CUDA_ARCH_LIST", jit.cuda_arch_flags),
    ],
)
def test_a_bad_variable_is_named(project, variable, function):
    project.setenv(variable, "9.0$x")
    with pytest.raises(ValueError, match=rf"{variable}.*9\.0\$x") as failure:
        function()
    assert isinstance(failure.value, bitkiln.Error)


@pytest.mark.parametrize(
    ("listed", "visible", "merge", "codes"),
    [
        ("", [], True, ""),
        ("", [(9, 0), (8, 0), (9, 0)], True, "sm_80 sm_90 compute_90"),
        ("9.0a, 8.0+PTX", [(8, 0), (9, 0)], True, "sm_90a sm_80 compute_80 sm_90"),
        ("9.0a", [(8, 0)], False, "sm_90a"),
        ("8.0;Hopper", [(12, 1)], True, "sm_80 sm_90 compute_90 sm_120"),
    ],
)
def test_architectures(project, gpus, listed, visible, merge, codes):
    project.setenv("TORCH_CUDA_ARCH_LIST", listed)
    gpus(*visible)
    flags = jit.cuda_arch_flags(merge_visible=merge)
    assert re.findall(r"-gencode=arch=compute_\w+,code=(\w+)", " ".join(flags)) == codes.split()


def test_architectures_are_in_the_key_and_thread_counts_are_not(project, gpus):
    def root(*flags):
        sources = [project.write("k.cu", "")]
        return project.extension(name="k", sources=sources, extra_cuda_cflags=flags).build_root()

    gpus((8, 0))
    first = root()
    assert root("--threads", "4", "--split-compile=2") == first
    gpus((9, 0))
    assert root() != first


def test_wheel_headers_fill_in_for_the_toolkit(project, monkeypatch):
    nvcc = project.write("cuda/bin/nvcc", "#!/bin/sh\necho 'Cuda tools, release 12.8, V12.8.93'")
    nvcc.chmod(0o755)
    toolkit = str(project.write("cuda/include/cuda.h", "").parent)
    wheel = str(project.write("site/nvidia/cusparse/include/cusparse.h", "").parent)
    project.setenv("CUDA_HOME", str(project.root / "cuda"))
    project.delenv("CUDA_PATH", raising=False)
    monkeypatch.syspath_prepend(project.root / "site")
    assert jit.nvcc_version.__wrapped__() == (12, 8)
    assert jit.cuda_include_paths(["a", "a"], required_header_names=["cuda.h"]) == ["a", toolkit]
    paths = jit.cuda_include_paths(["a"], required_header_names=["cusparse.h"])
    assert paths[:2] == ["a", toolkit] and wheel in paths
