"""Pins all that programs may rely on. What surface.txt lists may grow, but never shrink."""

import argparse
import copy
import importlib
import inspect
import re
import subprocess
from pathlib import Path

import torch

import bitkiln
from bitkiln import _commands
from bitkiln._binding import native

ROOT = Path(__file__).parents[2]
MODULES = ["", ".extensions", ".jit", ".ops", ".integrations.gptqmodel"]


def signature(function):
    full = inspect.signature(function)
    plain = [each.replace(annotation=each.empty) for each in full.parameters.values()]
    return str(full.replace(parameters=plain, return_annotation=full.empty))


def python_lines(name, value):
    if not inspect.isclass(value):
        yield name + (signature(value) if callable(value) else "")
        return
    bases = [c.__name__ for c in value.__mro__[1:-1] if not c.__module__.startswith("bitkiln._")]
    yield f"{name}: {' '.join(bases) or 'object'}"
    ours = [c for c in value.__mro__ if c.__module__.startswith("bitkiln")]
    for member in sorted({member for c in ours for member in vars(c)}):
        if member == "__init__" or not member.startswith("_"):
            yield from python_lines(f"{name}.{member}", getattr(value, member))


def python_surface():
    for suffix in MODULES:
        module = importlib.import_module(f"bitkiln{suffix}")
        for name in module.__all__:
            yield from python_lines(f"{module.__name__}.{name}", getattr(module, name))


def c_surface():
    header = (ROOT / "include/bitkiln/bitkiln.h").read_text()
    code = " ".join(re.sub(r'(?ms)/\*.*?\*/|^(#|extern "C"|}$)[^\n]*', "", header).split())
    for declaration in re.findall(r"(?:[^;{]|\{[^}]*\})+;", code):
        yield declaration.strip().removeprefix("BITKILN_API ").replace("( ", "(")


def command_lines(words, parser):
    yield words
    for action in parser._actions[1:]:
        if isinstance(action, argparse._SubParsersAction):
            for name, subparser in action.choices.items():
                yield from command_lines(f"{words} {name}", subparser)
            continue
        facts = {key: getattr(action, key) for key in ("nargs", "default", "choices")}
        facts["choices"] = action.choices and tuple(action.choices)
        given = [f"{key}={value!r}" for key, value in facts.items() if value is not None]
        name = "/".join(action.option_strings) or action.dest.upper()
        yield " ".join([words, name, *given, *["required"] * action.required])


def command_surface():
    for name in _commands._COMMANDS:
        parser = argparse.ArgumentParser()
        importlib.import_module(f"bitkiln._commands.{name}").add_arguments(parser)
        yield from command_lines(f"bitkiln {name}", parser)


def documented_variables():
    rows = re.findall(r"(?m)^\| (`.*?) \|", (ROOT / "docs/variables.md").read_text())
    return sorted(re.findall(r"`(\w+)`", " ".join(rows)))


def surface():
    variables = (f"${name}" for name in documented_variables())
    return [*python_surface(), *c_surface(), *command_surface(), *variables]


def test_the_surface_is_as_pinned():
    assert surface() == (ROOT / "tests/data/surface.txt").read_text().splitlines()


def test_the_library_exports_the_headers_functions():
    listing = ["nm", "-D", "--defined-only", native.library_path("libbitkiln.so")]
    exported = re.findall(
        r" T (bitkiln_(?!private_)\w+)", subprocess.check_output(listing, text=True)
    )
    assert sorted(exported) == sorted(re.findall(r"(bitkiln_\w+)\(", "\n".join(c_surface())))


def test_the_variables_that_are_read_are_those_documented():
    sources = [*ROOT.glob("src/**/*.[ch]pp"), *ROOT.glob("python/**/*.py")]
    quoted = {name for file in sources for name in re.findall(r'"([A-Z_]+)"', file.read_text())}
    ours = {name for name in quoted if name.startswith(("BITKILN_", "GPTQMODEL_"))}
    assert ours <= set(documented_variables()) <= quoted


def test_a_layer_shows_no_state_but_what_is_documented():
    layer = bitkiln.Linear.from_float(torch.ones(8, 32), torch.ones(8))
    for module in (layer, copy.deepcopy(layer), bitkiln.Experts([layer])):
        names = {*vars(module), *module._buffers, *module._parameters}
        shown = {name for name in names if not name.startswith("_")}
        assert shown == {"in_features", "out_features", "bias", "training"}


if __name__ == "__main__":
    print(*surface(), sep="\n")
