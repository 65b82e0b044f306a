import logging
import shutil
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import bitkiln
from bitkiln import jit
from jit_support import output_of, unique_name
from manual import examples

pytest_plugins = ["jit_support"]


def never():
    raise AssertionError("a callback was called")


def failure_of(extension):
    assert extension.load() is False
    return extension.last_error_message()


def is_cached(extension):
    return (extension.build_root() / f"{extension.name}.so").exists()


def test_the_manuals_example_runs(project):
    project.write("clip.cpp", examples("docs/extensions.md", "cpp")[0])
    script = project.write("clip.py", examples("docs/extensions.md", "python")[0])
    process = project.start("import runpy, sys; runpy.run_path(sys.argv[1])", script)
    assert output_of(process) == "tensor([-1.0000,  0.5000,  1.0000])"


def test_callbacks_are_lazy_and_threads_share_one_build(project):
    calls = []
    extension = project.extension(value="V", extra_cflags=lambda: calls.append(1) or ["-DV=3"])
    assert (calls, extension.last_error_message()) == ([], "")
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda _: extension.op("answer")(), range(8))) == [3] * 8
    assert (len(calls), len(project.compiled())) == (1, 1)
    assert extension.namespace_object() is getattr(torch.ops, extension.name)
    with pytest.raises(AttributeError):
        extension.op("absent")
    assert project.extension(name=extension.name, sources=never, default_build_root=never).load()


def test_a_failure_is_described_and_remembered_until_cleared_or_forced(project):
    extension = project.extension(value="oops", display_name="My op", force_rebuild_env="AGAIN")
    message = failure_of(extension)
    assert all(part in message for part in ("My op", "oops", str(project.cache), "Python"))
    with pytest.raises(bitkiln.Error, match="oops"):
        extension.op("answer")
    assert len(project.compiled()) == 1
    extension.clear_cache()
    assert extension.last_error_message() == ""
    assert failure_of(extension)
    project.extension(name=extension.name)
    assert failure_of(extension)
    project.setenv("AGAIN", " Yes ")
    assert extension.load()
    assert extension.last_error_message() == ""


def test_a_time_out_is_not_remembered(project):
    extension = project.extension()
    project.setenv("BITKILN_BUILD_TIMEOUT", "0")
    assert "timed out" in failure_of(extension)
    project.delenv("BITKILN_BUILD_TIMEOUT")
    assert extension.load()


def test_a_callbacks_exception_is_a_failure_like_any_other(project):
    assert "ZeroDivisionError" in failure_of(project.extension(extra_ldflags=lambda: 1 / 0))


def test_a_library_without_its_operators_cannot_be_replaced_in_this_process(project):
    extension = project.extension(required_ops=["answer", "other"])
    assert f"did not register {extension.name}::other" in failure_of(extension)
    edited = project.extension(name=extension.name, value=1, required_ops=["answer", "other"])
    assert "restart" in failure_of(edited)


def test_cuda_is_required_before_any_work(project, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "needs CUDA" in failure_of(project.extension(requires_cuda=True, sources=never))


def test_the_cache_root(project):
    extension = project.extension(build_root_env="MY_ROOT")
    assert extension.base_build_root() == project.cache
    extension.default_build_root = lambda: project.root / "default"
    assert extension.base_build_root() == project.root / "default"
    project.setenv("GPTQMODEL_TORCH_EXTENSIONS_DIR", str(project.root))
    assert extension.base_build_root() == project.root / "default"
    project.setenv("GPTQMODEL_TORCH_EXTENSIONS_DIR", "~/all")
    project.setenv("MY_ROOT", "")
    assert extension.base_build_root() == Path.home() / "all" / extension.name
    project.setenv("MY_ROOT", str(project.root / "own"))
    assert extension.load()
    assert extension.build_root().is_relative_to(project.root / "own")


def test_clearing_removes_one_extension_alone(project, caplog):
    caplog.set_level(logging.INFO, "bitkiln")
    cleared, kept = project.extension(), project.extension()
    assert cleared.load() and kept.load()
    cleared.clear_cache()
    assert (is_cached(cleared), is_cached(kept)) == (False, True)
    assert cleared.op("answer")() == 42
    assert caplog.records[-1].stack_info


@pytest.mark.parametrize(
    ("target", "old", "new", "is_shared"),
    [
        ((2, 10), "2.10.0+cpu", "2.15.1+cu130", True),
        (None, "2.11.0+cpu", "2.11.0+cu130", True),
        (None, "2.11.0", "2.11.0+mine", False),
        (None, "2.11.0", "2.12.0", False),
    ],
)
def test_which_torch_versions_share_a_library(project, monkeypatch, target, old, new, is_shared):
    extension = project.extension(torch_stable_abi_target=target)
    monkeypatch.setattr(torch, "__version__", old)
    assert extension.load()
    monkeypatch.setattr(torch, "__version__", new)
    assert is_cached(extension) == is_shared


@pytest.mark.parametrize(
    ("includes_python", "declared", "is_shared"),
    [(False, None, True), (True, None, False), (True, False, True), (False, True, False)],
)
def test_which_pythons_share_a_library(project, monkeypatch, includes_python, declared, is_shared):
    if not Path(sysconfig.get_path("include", "posix_prefix"), "Python.h").exists():
        pytest.skip("needs Python's headers")
    before = "#include <patchlevel.h>" if includes_python else ""
    extension = project.extension(before=before, python_abi_dependent=declared)
    assert extension.load()
    monkeypatch.setattr("importlib.machinery.EXTENSION_SUFFIXES", [".cpython-399.so"])
    assert is_cached(extension) == is_shared


def test_a_stable_target_is_defined_and_checked(project):
    stable = {"torch_stable_abi_target": (2, 10)}
    extension = project.extension(value="TORCH_TARGET_VERSION", **stable)
    assert extension.op("answer")() == 0x020A000000000000
    project.write("inner.h", "#include <ATen/ATen.h>")
    before = '#include <c10/core/Device.h>\n#include "inner.h"'
    assert "<ATen/ATen.h>" in failure_of(project.extension(before=before, **stable))
    message = failure_of(project.extension(torch_stable_abi_target=(99, 1)))
    assert "99.1" in message and torch.__version__ in message


def test_a_prebuilt_library_is_authoritative(project):
    name = unique_name()
    extension = project.extension(name=name, sources=never, prebuilt_library_env="PREBUILT")
    libtorch = Path(torch.__file__).parent / "lib/libtorch_cpu.so"
    good = jit.build("good", [project.root / f"{name}.cpp"], ldflags=[libtorch])
    copy = shutil.copy(good, project.root / "copy.so")
    project.setenv("GPTQMODEL_KERNEL_REBUILD", "1")

    def check_failure(path, *parts):
        project.setenv("PREBUILT", str(path))
        message = failure_of(extension)
        assert all(part in message for part in (str(path), "PREBUILT", *parts)), message

    check_failure(project.root / "absent.so", "does not exist")
    check_failure(project.write("junk.so", "junk"), "too short")
    check_failure(jit.build("empty", [project.source()]), f"{name}::answer")
    project.setenv("PREBUILT", str(good))
    assert extension.load() and extension.load()
    extension.clear_cache()
    assert extension.op("answer")() == 42
    check_failure(copy, str(good), "new process")


@pytest.mark.parametrize("compiler", ["g++", "clang++"])
def test_shared_torch_headers_are_precompiled_once(project, compiler, capfd):
    project.use_compiler(compiler)
    project.setenv("MAX_JOBS", "1")
    project.write("common.h", "#pragma once\n#include <c10/macros/Macros.h>\n")
    before = '#include "common.h"'
    sources = [project.source(f"{name}.cpp", before=before, function=name) for name in "ab"]
    for precompiles in (1, 0):
        extension = project.extension(before=before, verbose_env="LOUD")
        extension.sources += sources
        project.setenv("LOUD", "1")
        assert extension.op("answer")() == 42
        commands = project.commands()
        assert sum("c++-header" in line for line in commands) == precompiles
        assert ["/precompiled/" in line for line in commands if " -c " in line] == [True] * 3
    shown = capfd.readouterr().err
    assert "-shared" in shown and "warning" not in shown and "refused" not in shown
