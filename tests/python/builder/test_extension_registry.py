import importlib.util

import pytest

import bitkiln

pytest_plugins = ["jit_support"]


@pytest.fixture
def registry():
    """A private, empty copy of the module."""
    spec = importlib.util.find_spec("bitkiln.extensions")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    for table in (module._entries, module._by_name, module._groups):
        table.clear()
    return module


def fail():
    raise OSError("no way")


def test_names_aliases_and_groups(project, registry):
    registry.register("my_op", project.extension, aliases=["Old-Name"], groups=["both"])
    registry.register("other", project.extension(value=2), groups=["both"])
    assert registry.available_extensions() == ("my_op", "other")
    assert (registry.error("my_op"), project.commands()) == ("", [])
    assert registry.load("  OLD   name ") == {"my_op": True}
    for name in ("both", "ALL", "", None):
        assert registry.load(name) == {"my_op": True, "other": True}
    assert registry.op("other", "answer")() == 2
    assert registry.namespace("my-op").answer() == 42
    with pytest.raises(AttributeError):
        registry.op("other", "absent")
    with pytest.raises(ValueError, match=r"'nope'.*both, my_op, other"):
        registry.load("nope")
    with pytest.raises(ValueError, match="my_op, other"):
        registry.is_available("both")
    for taken in ("old name", "both", "all"):
        with pytest.raises(ValueError, match="taken"):
            registry.register(taken, fail)


def test_gates(registry):
    registry.register("a", fail, supported=lambda: False, unsupported_error=lambda: "needs Hopper")
    registry.register("b", fail, supported=fail, unsupported_error=fail)
    assert registry.load() == {}
    with pytest.raises(bitkiln.Error, match="a: needs Hopper"):
        registry.load("a")
    assert not registry.is_available("b")
    assert "not supported" in registry.error("b")


def test_loading_goes_on_past_failures(project, registry):
    registry.register("undefined", fail)
    registry.register("broken", project.extension(value="oops"))
    good = project.extension()
    registry.register("good", good)
    with pytest.raises(bitkiln.Error, match=r"(?s)^undefined: OSError: no way\nbroken: .*oops"):
        registry.load()
    assert "oops" in registry.error("broken")
    assert len(project.compiled()) == 2
    assert registry.is_available("good")
    assert project.commands() == []


def test_loading_without_the_cache(project, registry):
    extension = project.extension(value="oops")
    registry.register("op", extension)
    assert not registry.is_available("op")
    project.extension(name=extension.name)
    assert registry.op("op", "answer", use_cache=False)() == 42
    with pytest.raises(bitkiln.Error, match="restart"):
        registry.load("op", use_cache=False)
    assert list(extension.build_root().glob("*.so"))


def test_a_known_operator_costs_no_gate(project, registry):
    calls = []
    registry.register("op", project.extension(), supported=lambda: calls.append(1) or True)
    assert registry.op("op", "answer") is registry.op("op", "answer")
    assert len(calls) == 1
