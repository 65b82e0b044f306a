"""Inputs that only the linker, the assembler or a response file knows of cause a rebuild too."""

import shutil
import subprocess

import pytest

import bitkiln
from bitkiln import jit
from jit_support import value_of

pytest_plugins = ["jit_support"]

EMBEDS = r"""
asm(".section .rodata\n.local blob\nblob: {directive}\n.previous");
extern "C" __attribute__((visibility("hidden"))) const char blob[];
"""


def archive(project, value, directory="a $b#", mode="rc"):
    home = project.source(f"{directory}/inner.cpp", value, function="inner").parent
    subprocess.run(["c++", "-fPIC", "-c", "inner.cpp"], cwd=home, check=True)
    # A thin archive stays as it is when a member changes.
    if "T" not in mode or not (home / "libinner.a").exists():
        subprocess.run(["ar", mode, "libinner.a", "inner.o"], cwd=home, check=True)
    return home


def caller(project):
    return project.source(value="inner()", before='extern "C" int inner();')


def assert_follows(project, change, source, **keywords):
    for value in (1, 2):
        change(value)
        assert value_of([source], **keywords) == value
    project.commands()
    assert value_of([source], **keywords) == 2
    assert project.commands() == []


@pytest.mark.parametrize("mode", ["rc", "rcT"])
@pytest.mark.parametrize("linker", ["bfd", "gold", "lld"])
def test_an_archive_that_the_linker_finds(project, linker, mode):
    if shutil.which(f"ld.{linker}") is None:
        pytest.skip(f"needs ld.{linker}")
    flags = [f"-fuse-ld={linker}", f"-L{project.root}/a $b#"]
    flags += ["-Wl,--whole-archive,-linner,--no-whole-archive"]
    assert_follows(
        project, lambda value: archive(project, value, mode=mode), caller(project), ldflags=flags
    )


@pytest.mark.parametrize("flags", [["script.ld"], ["-L.", "-lscript"], ["-Wl,@outer.rsp"]], ids=str)
def test_an_archive_behind_another_file(project, monkeypatch, flags):
    monkeypatch.chdir(project.root)
    for name in ("script.ld", "libscript.so"):
        project.write(name, "INPUT(lib/libinner.a)")
    project.write("outer.rsp", "@inner.rsp")
    project.write("inner.rsp", "-Llib -linner")
    assert_follows(
        project, lambda value: archive(project, value, "lib"), caller(project), ldflags=flags
    )


def test_an_archive_that_appears_earlier_in_the_search(project):
    flags = [f"-Wl,-L,{project.root}/2", f"-Wl,-L{project.root}/1", "-Wl,-linner"]
    assert_follows(
        project, lambda value: archive(project, value, str(value)), caller(project), ldflags=flags
    )


def test_the_linkers_variable_counts(project):
    def change(value):
        project.setenv("LIBRARY_PATH", str(archive(project, value, str(value))))

    assert_follows(project, change, caller(project), ldflags=["-linner"])


def test_an_archive_that_is_named_in_full_may_move(project):
    source, old = caller(project), archive(project, 1, "old")
    path = jit.build("lib", [source], ldflags=[f"{old}/libinner.a"])
    new = old.rename(project.root / "new")
    assert jit.build("lib", [source], ldflags=[f"{new}/libinner.a"]) == path


def test_a_linker_that_can_only_trace(project):
    refusal = 'case "$*" in *--dependency-file*) echo "unknown --dependency-file"; exit 1;; esac\n'
    project.compiler.write_text(project.compiler.read_text().replace("echo", refusal + "echo", 1))
    flags = [f"-L{project.root}/a $b#", "-linner"]
    assert_follows(project, lambda value: archive(project, value), caller(project), ldflags=flags)


def test_a_linkers_message_has_no_list_of_files(project):
    with pytest.raises(bitkiln.Error, match="inner") as failure:
        jit.build("lib", [caller(project)], ldflags=["-Wl,--no-undefined"])
    assert "libgcc" not in str(failure.value)


@pytest.mark.parametrize("spelling", ["@{}", "-Wp,@{}"])
def test_response_files_at_any_depth(project, spelling):
    outer = project.write("a.rsp", f"-O1\n'@{project.root}/b =.rsp'")
    project.write("b =.rsp", f"@{project.root}/c.rsp")
    assert_follows(
        project,
        lambda value: project.write("c.rsp", f"-DV={value}"),
        project.source(value="V"),
        cflags=[spelling.format(outer)],
    )


def test_a_response_file_that_names_itself_is_an_error(project):
    loop = project.write("a.rsp", f"@{project.root}/a.rsp")
    with pytest.raises(bitkiln.Error, match="@"):
        jit.build("lib", [project.source()], [f"@{loop}"])


def test_a_response_file_may_name_the_standard_and_the_search_path(project):
    flags = project.write("a.rsp", f"-std=c++20 -I{project.root}/2 -I{project.root}/1")
    source = project.source(
        value="V", before="#include <v.h>\nstatic_assert(__cplusplus > 202000);"
    )
    (project.root / "2").mkdir()
    assert_follows(
        project,
        lambda value: project.write(f"{value}/v.h", f"#define V {value}"),
        source,
        cflags=[f"@{flags}"],
    )


@pytest.mark.parametrize(
    ("compiler", "suffix", "flags"),
    [("g++", ".cpp", []), ("g++", ".cpp", ["-flto"]), ("clang++", ".cpp", []), ("g++", ".cu", [])],
    ids=str,
)
def test_an_embedded_file(project, compiler, suffix, flags):
    if suffix == ".cu" and jit.nvcc_version() == (0, 0):
        pytest.skip("needs nvcc")
    project.use_compiler(compiler)
    before = EMBEDS.format(directive=rf".incbin \"{project.root}/a $b.bin\"")
    source = project.source(f"a{suffix}", "blob[0]", before)
    assert_follows(
        project, lambda value: project.write("a $b.bin", chr(value)), source, cflags=flags
    )


def test_embedded_files_on_the_search_path(project):
    source = project.source(value="blob[0]", before='#include "embeds.h"')
    project.write("embeds.h", EMBEDS.format(directive=r".include \"data.s\""))
    project.write("1/data.s", '.incbin "data.bin"\n')
    assert_follows(
        project,
        lambda value: project.write(f"{value}/data.bin", chr(value)),
        source,
        include_paths=[project.root / "2", project.root / "1"],
    )


def behind_a_wrapper(project, command):
    project.write("bin/inner", f'#!/bin/sh\nexec c++ {command} "$@"').chmod(0o755)
    project.compiler.write_text(f'#!/bin/sh\nexec {project.root}/bin/inner "$@"')


def test_a_compiler_behind_a_wrapper(project):
    source = project.source(value="V")
    assert_follows(project, lambda value: behind_a_wrapper(project, f"-DV={value}"), source)


def test_a_system_header(project):
    behind_a_wrapper(project, f"-isystem {project.root}/system")
    source = project.source("src/a.cpp", "V", "#include <v.h>")
    assert_follows(project, lambda value: project.write("system/v.h", f"#define V {value}"), source)
    (project.root / "system/v.h").unlink()
    project.delenv("CXX")
    project.setenv("PATH", str(project.root / "nowhere"))
    assert value_of([source]) == 2
