import ctypes
import json
import sys

from bitkiln import jit
from bitkiln._commands import main
from jit_support import value_of

pytest_plugins = ["jit_support"]


def report(capsys, *words, status=0):
    assert main(["cache", *words, "--json"]) == status
    return json.loads(capsys.readouterr().out)


def test_an_absent_cache_is_empty_and_stays_absent(project, capsys):
    for action in ("list", "verify", "prune", "clear"):
        assert report(capsys, action)["entries"] == []
    assert not project.cache.exists()


def test_list_names_the_entries(project, capsys):
    project.build_elsewhere(project.source())
    entries = [(entry["kind"], entry["name"]) for entry in report(capsys, "list")["entries"]]
    assert entries == [("library", "lib"), ("object", "lib: a.cpp")]
    assert main(["cache", "list"]) == 0
    assert "2 entries" in capsys.readouterr().out


def test_verify_finds_damage_and_prune_removes_it(project, capsys):
    _, library = project.build_elsewhere(project.source())
    assert report(capsys, "verify")["damaged"] == []
    library.write_bytes(b"junk")
    assert [entry["name"] for entry in report(capsys, "verify", status=1)["damaged"]] == ["lib"]
    assert [entry["name"] for entry in report(capsys, "prune")["removed"]] == ["lib"]
    assert report(capsys, "verify")["damaged"] == []


def test_prune_keeps_the_most_recently_used(project, capsys):
    old, new = project.source(), project.source("b.cpp", 2)
    for name, source in (("old", old), ("new", new), ("old", old)):
        project.build_elsewhere(source, name=name)
    size = report(capsys, "list")["entries"][0]["bytes"]
    kept = report(capsys, "prune", "--max-size", str(size))["entries"]
    assert [entry["name"] for entry in kept] == ["old"]
    assert main(["cache", "prune", "--max-size", "lots"]) == 1
    assert "'lots'" in capsys.readouterr().err


def test_clear_spares_other_files_and_running_processes(project, capsys):
    _, unused = project.build_elsewhere(project.source("b.cpp"), name="unused")
    source = project.source(value=5)
    not_yet_loaded = jit.build("lib", [source])
    mine = project.write("cache/notes.txt", "mine")
    assert report(capsys, "clear")["entries"] == []
    assert not unused.exists()
    assert mine.read_text() == "mine"
    assert ctypes.CDLL(str(not_yet_loaded)).value() == 5
    project.commands()
    assert value_of([source]) == 5
    assert project.compiled() == ["a.cpp"]


def test_clearing_in_the_middle_of_a_build_does_not_break_it(project):
    project.setenv("MAX_JOBS", "1")
    project.setenv("AFTER", f"{sys.executable} -m bitkiln cache clear")
    assert value_of([project.source("b.cpp", function="other"), project.source(value=5)]) == 5
