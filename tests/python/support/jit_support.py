"""A scratch project with its own cache, and a compiler that keeps a record and can misbehave.

PYTEST_DONT_REWRITE: the tests import this before they name it as a plugin.
"""

import ctypes
import itertools
import os
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

import bitkiln.jit

# BEFORE and AFTER are shell code that runs around each compile, with the compiler's arguments.
COMPILER = """#!/bin/sh
echo "$*" >> {record}
case " $* " in *" -c "*) eval "$BEFORE"; {real} "$@" || exit; eval "$AFTER"; exit 0;; esac
exec {real} "$@"
"""

# Declares the two functions of torch's C interface itself, so it compiles in a moment.
OPERATOR = """
#include <cstdint>
extern "C" {{
int32_t aoti_torch_library_init_def(const char*, const char*, uint32_t, void**);
int32_t aoti_torch_library_init_impl(const char*, const char*, const char*, uint32_t, void**);
int32_t aoti_torch_library_def(void*, const char*);
int32_t aoti_torch_library_impl(void*, const char*, void (*)(uint64_t*, uint64_t, uint64_t));
}}
static void answer(uint64_t* stack, uint64_t, uint64_t) {{ stack[0] = {value}; }}
static const int registered = [] {{
  void* library;
  aoti_torch_library_init_def("{namespace}", __FILE__, __LINE__, &library);
  aoti_torch_library_def(library, "answer() -> int");
  aoti_torch_library_init_impl("{namespace}", "CompositeExplicitAutograd", __FILE__, 0, &library);
  return aoti_torch_library_impl(library, "answer", answer);
}}();
"""

_serial_numbers = itertools.count()


def unique_name():
    return f"jit_test_{next(_serial_numbers)}"


class Project:
    def __init__(self, root, monkeypatch):
        self.root = root
        self.cache = root / "cache"
        self.setenv = monkeypatch.setenv
        self.delenv = monkeypatch.delenv
        self._record = root / "commands.txt"
        self._record.touch()
        for name in list(os.environ):
            if name.startswith(("GPTQMODEL_", "BITKILN_CACHE_", "TORCH_CUDA_", "NVCC_")):
                self.delenv(name)
        self.setenv("BITKILN_CACHE_DIR", str(self.cache))
        self.use_compiler("c++")

    def use_compiler(self, name):
        real = shutil.which(name) or pytest.skip(f"needs {name}")
        script = COMPILER.format(record=shlex.quote(str(self._record)), real=real)
        self.compiler = self.write("bin/compiler", script)
        self.compiler.chmod(0o755)
        self.setenv("CXX", str(self.compiler))

    def write(self, name, text):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
        return path

    def source(self, name="a.cpp", value=1, before="", function="value"):
        return self.write(name, f'{before}\nextern "C" int {function}() {{ return {value}; }}\n')

    def commands(self):
        """What the compiler was asked since the last call."""
        lines = self._record.read_text(encoding="utf-8").splitlines()
        self._record.write_text("")
        return lines

    def compiled(self):
        """The names of the sources compiled since the last call."""
        compiles = [line for line in self.commands() if " -c " in line]
        return sorted(Path(line.split(" -c ")[1].split(" -o ")[0]).name for line in compiles)

    def extension(self, value=42, before="", name=None, **keywords):
        name = name or unique_name()
        source = self.write(f"{name}.cpp", before + OPERATOR.format(namespace=name, value=value))
        defaults = {"namespace": name, "required_ops": ["answer"], "sources": [source]}
        return bitkiln.jit.Extension(name=name, **defaults | keywords)

    def start(self, code, *arguments, launcher=(), **variables):
        return subprocess.Popen(
            [*launcher, sys.executable, "-c", code, *map(str, arguments)],
            env=os.environ | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def start_build(self, *sources, name="lib", **options):
        """A process that builds the sources and prints their library's value and path."""
        code = (
            "import ctypes, sys, bitkiln.jit\n"
            "path = bitkiln.jit.build(sys.argv[1], sys.argv[2:])\n"
            "print(ctypes.CDLL(path).value(), path)"
        )
        return self.start(code, name, *sources, **options)

    def build_elsewhere(self, *sources, **options):
        value, path = output_of(self.start_build(*sources, **options)).split(" ", 1)
        return int(value), Path(path)


def output_of(process):
    output, errors = process.communicate(timeout=300)
    assert process.returncode == 0, errors
    return output.strip()


def value_of(sources, name="lib", **keywords):
    return ctypes.CDLL(str(bitkiln.jit.build(name, sources, **keywords))).value()


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture
def project(tmp_path, monkeypatch):
    return Project(tmp_path, monkeypatch)
