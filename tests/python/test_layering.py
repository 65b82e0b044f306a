"""Dependencies point one way, as docs/architecture.md lists them."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# Each room may include these, and whatever they may.
BELOW = {
    "base": [],
    "weight": ["base"],
    "backend": ["weight"],
    "jit": ["base"],
    "builder": ["jit"],
    "formats": ["weight"],
    "quantize": ["formats", "backend"],
    "cpu": ["backend"],
    "cuda": ["backend", "jit"],
    "model": ["backend"],
    "layer": ["bitkiln", "cpu", "cuda"],
    "gptqmodel": ["bitkiln", "cuda"],
    "api": ["builder", "quantize", "model", "layer"],
    "torch": ["api"],
    "gptqmodel/operators": ["gptqmodel", "torch"],
    "bitkiln": [],
}


def room_of(path):
    return max((room for room in BELOW if path.startswith(f"{room}/")), key=len)


def reachable(room):
    return {room}.union(*map(reachable, BELOW[room]))


@pytest.mark.parametrize("directory", sorted(path.name for path in (ROOT / "src").iterdir()))
def test_a_room_includes_only_those_below_it(directory):
    for file in (ROOT / "src" / directory).rglob("*.[ch]*"):
        allowed = reachable(room_of(str(file.relative_to(ROOT / "src"))))
        for included in re.findall(r'(?m)^#include "(.+)"', file.read_text()):
            assert room_of(included) in allowed, f"{file} includes {included}"


def test_the_binding_knows_no_module_or_integration():
    for file in (ROOT / "python/bitkiln/_binding").glob("*.py"):
        assert not re.search(r"bitkiln\.(_nn|_commands|integrations)", file.read_text()), file


def source_of(module, name):
    is_module = (ROOT / "python" / module.replace(".", "/") / f"{name}.py").exists()
    return f"{module}.{name}" if is_module else module


def test_python_modules_import_each_other_in_no_cycle():
    graph = {}
    for file in (ROOT / "python").rglob("*.py"):
        name = ".".join(file.relative_to(ROOT / "python").with_suffix("").parts)
        imports = [n for n in ast.parse(file.read_text()).body if isinstance(n, ast.ImportFrom)]
        graph[name.removesuffix(".__init__")] = {
            source_of(node.module, alias.name) for node in imports for alias in node.names
        }
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index("bitkiln._binding.native") < order.index("bitkiln._nn.linear")
