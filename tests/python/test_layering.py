"""Dependencies point one way, as docs/architecture.md lists them."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
MAY_INCLUDE = {
    "core": set(),
    "formats": {"core"},
    "jit": {"core"},
    "cpu": {"core"},
    "cuda": {"core", "jit"},
    "model": {"core"},
    "api": {"bitkiln", "core", "formats", "jit", "cpu", "cuda", "model"},
    "torch": {"bitkiln", "core", "api"},
}


@pytest.mark.parametrize("directory", sorted(path.name for path in (ROOT / "src").iterdir()))
def test_a_directory_includes_only_those_below_it(directory):
    files = [path for path in (ROOT / "src" / directory).rglob("*") if path.is_file()]
    included = {name for f in files for name in re.findall(r'(?m)^#include "(\w+)/', f.read_text())}
    assert included - {directory} <= MAY_INCLUDE[directory]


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
    assert order.index("bitkiln._native") < order.index("bitkiln._linear")
