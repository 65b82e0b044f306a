"""What is rebuilt, and what is not."""

import ctypes
import json
import logging
import os
import shutil
import subprocess

import pytest

import bitkiln
from bitkiln import jit
from bitkiln._binding import native
from jit_support import output_of, value_of

pytest_plugins = ["jit_support"]


def test_a_hit_in_a_new_process_runs_no_compiler_and_imports_no_torch(project):
    source = project.source(value=7)
    path = jit.build("lib", [source])
    assert project.compiled() == ["a.cpp"]
    assert project.build_elsewhere(source) == (7, path)
    code = (
        "import sys, bitkiln.jit as j; j.build('lib', sys.argv[1]); print('torch' in sys.modules)"
    )
    assert output_of(project.start(code, source)) == "False"
    assert project.commands() == []


def test_editing_one_file_of_eight_compiles_one(project):
    sources = [project.source(f"{i}.cpp", i, function=f"f{i}") for i in range(7)]
    assert value_of([*sources, project.source()]) == 1
    assert len(project.compiled()) == 8
    assert value_of([*sources, project.source(value=2)]) == 2
    assert project.compiled() == ["a.cpp"]
    assert value_of([*sources, project.source(value=1)]) == 1
    assert project.commands() == []


@pytest.mark.parametrize(
    ("before", "flags"),
    [
        ('#include"include/v.h"', []),
        ('#define HEADER "include/v.h"\n#include HEADER', []),
        ('#include "{root}/include/v.h"', []),
        ("#include <v.h>", ["-I{root}/include"]),
        ("#include <v.h>", ["-isystem", "{root}/include"]),
        ("#include <../include/v.h>", ["-isystem{root}/include"]),
        ("#include <v.h>", ["-Wp,-I{root}/include"]),
        ("", ["-include", "{root}/include/v.h"]),
    ],
)
def test_a_header_counts_by_its_contents_however_it_is_reached(project, before, flags):
    source = project.source(value="V", before=before.format(root=project.root))
    flags = [flag.format(root=project.root) for flag in flags]
    header = project.write("include/v.h", "#define V 1")
    assert value_of([source], cflags=flags) == 1
    dates = header.stat()
    header.write_text("#define V 2")
    os.utime(header, ns=(dates.st_atime_ns, dates.st_mtime_ns))
    assert value_of([source], cflags=flags) == 2


def test_dates_and_unread_files_do_not_count(project):
    source = project.source(before='#include "used.h"\n#if 0\n#include "unused.h"\n#endif')
    headers = [project.write(name, "") for name in ("used.h", "unused.h")]
    path = jit.build("lib", [source])
    project.write("unused.h", "changed")
    project.write("new.h", "")
    for file in (source, *headers):
        os.utime(file, (0, 0))
    assert jit.build("lib", [source]) == path


def test_a_header_that_appears_earlier_in_the_search_counts(project):
    before = '#include "v.h"\n#if __has_include(<extra.h>)\n#define V 4\n#endif'
    source = project.source(value="V", before=before)
    directories = [project.root / "first", project.root / "second"]
    for value, header in enumerate(["second/v.h", "first/v.h", "v.h", "second/extra.h"], 1):
        project.write(header, f"#define V {value}")
        assert value_of([source], include_paths=directories) == value


@pytest.mark.parametrize("option", ["-I", "-isystem"])
def test_a_copied_checkout_hits_until_its_own_files_change(project, option):
    project.source("old/src/a.cpp", "A + B", '#include "../a.h"\n#include <b.h>')
    project.write("old/a.h", "#define A 1")
    project.write("old/include/b.h", '#include "../b.h"')
    project.write("old/b.h", "#define B 10")
    shutil.copytree(project.root / "old", project.root / "new")

    def value_in(name):
        checkout = project.root / name
        return value_of([checkout / "src/a.cpp"], cflags=[f"{option}{checkout}/include"])

    assert value_in("old") == value_in("new") == 11
    assert project.compiled() == ["a.cpp"]
    project.write("new/b.h", "#define B 20")
    assert (value_in("new"), value_in("old")) == (21, 11)
    assert project.compiled() == ["a.cpp"]


def test_flags_count_and_link_flags_only_relink(project):
    source = project.source(value="V")
    assert [value_of([source], cflags=[f"-DV={value}"]) for value in (1, 2)] == [1, 2]
    project.commands()
    jit.build("lib", [source], ["-DV=1"], ldflags=["-lm"])
    assert ["-shared" in line for line in project.commands() if " -E " not in f" {line}"] == [True]


def test_a_static_library_counts_by_its_contents(project):
    source = project.source(value="inner()", before='extern "C" int inner();')
    for value in (1, 2):
        inner = project.source("inner.cpp", value, function="inner")
        subprocess.run(["c++", "-fPIC", "-c", inner], cwd=project.root, check=True)
        subprocess.run(["ar", "rc", "libinner.a", "inner.o"], cwd=project.root, check=True)
        assert value_of([source], ldflags=[f"-L{project.root}", "-linner"]) == value


def test_another_compiler_rebuilds_and_none_uses_the_entry(project):
    source = project.source()
    jit.build("lib", [source])
    project.compiler.write_text(project.compiler.read_text() + "# a new release\n")
    path = jit.build("lib", [source])
    assert project.compiled() == ["a.cpp", "a.cpp"]
    project.delenv("CXX")
    project.setenv("PATH", str(project.root / "nowhere"))
    assert jit.build("lib", [source]) == path
    with pytest.raises(bitkiln.Error, match=r"no C\+\+ compiler"):
        jit.build("lib", [project.source(value=2)])


def test_a_miss_says_what_changed(project, caplog):
    source = project.source(before='#include "v.h"')
    header = project.write("v.h", "")
    caplog.set_level(logging.INFO, "bitkiln")
    jit.build("lib", [source])
    header.write_text("// edited")
    jit.build("lib", [source])
    assert f"{header} changed" in caplog.messages[-1]
    jit.build("lib", [source], ["-O1"])
    assert "flags changed" in caplog.messages[-1]
    assert "-O1" in caplog.messages[-1]
    jit.build("lib", [project.source(value=2)], ["-O1"])
    assert "a.cpp" in caplog.messages[-1]


def test_a_file_edited_during_its_compile_is_compiled_again(project):
    source = project.source(value="V", before='#include "v.h"')
    header = project.write("v.h", "#define V 1")
    project.setenv("AFTER", f"grep -q 2 {header} || echo '#define V 2' > {header}")
    assert value_of([source]) == 2


def test_a_forced_rebuild_compiles_everything(project):
    source = project.source()
    for _ in range(2):
        assert value_of([source], rebuild=True) == 1
        assert project.compiled() == ["a.cpp"]


def test_compile_commands_can_be_run(project):
    source = project.source(value="V")
    library = jit.build("lib", [source], ["-DV=1"])
    [command] = json.loads((library.parent / "compile_commands.json").read_text())
    assert command["file"] == str(source)
    subprocess.run(command["arguments"], cwd=command["directory"], check=True)


@pytest.mark.parametrize("suffix", [".cpp", ".cu"])
def test_odd_paths_stay_text(project, monkeypatch, suffix):
    monkeypatch.chdir(project.root)
    if suffix == ".cu" and jit.nvcc_version() == (0, 0):
        pytest.skip("needs nvcc")
    odd = "a b'c\"d$HOME`touch x`;é#,"
    project.setenv("BITKILN_CACHE_DIR", str(project.root / odd / "cache"))
    source = project.source(f"{odd}/{odd}{suffix}", "V", "#include <v $1.h>")
    header = project.write(f"{odd}/include/v $1.h", "#define V 1")
    arguments = {"name": odd, "include_paths": [header.parent]}
    assert value_of([source], **arguments) == 1
    assert not (project.root / "x").exists()
    header.write_text("#define V 2")
    project.setenv("BITKILN_CACHE_ONLY", "1")
    with pytest.raises(bitkiln.Error, match="not in the cache"):
        value_of([source], **arguments)
    header.write_text("#define V 1")
    assert value_of([source], **arguments) == 1


def test_a_flag_is_one_argument(project):
    assert value_of([project.source(value="sizeof(TEXT)")], cflags=['-DTEXT="$HOME \'x"']) == 9


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": "../up"}, "cannot name a library"),
        ({"name": ""}, "cannot name a library"),
        ({"sources": []}, "no sources"),
        ({"sources": ["absent.cpp"]}, "absent.cpp cannot be read"),
        ({"cflags": [3]}, "but has 3"),
        ({"cflags": ["-D\0"]}, "without NUL"),
        ({"ldflags": ["-lnothing_of_this_name"]}, "nothing_of_this_name"),
    ],
)
def test_bad_arguments_are_named(project, arguments, message):
    with pytest.raises(bitkiln.Error, match=message):
        jit.build(**{"name": "lib", "sources": [project.source()]} | arguments)


def test_the_c_function_shares_the_cache(project):
    source = project.source(value="V")
    path = ctypes.c_char_p()
    sources = (ctypes.c_char_p * 2)(bytes(source), None)
    flags = (ctypes.c_char_p * 2)(b"-DV=3", None)
    build = native.library().bitkiln_build
    assert build(b"lib", sources, flags, None, None, None, ctypes.byref(path)) == 0
    assert path.value == bytes(jit.build("lib", [source], ["-DV=3"]))
    assert build(b"lib", None, None, None, None, None, ctypes.byref(path)) != 0
