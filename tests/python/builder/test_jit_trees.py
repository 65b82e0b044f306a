"""Pinned archives and generated sources."""

import hashlib
import http.server
import io
import re
import shutil
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import bitkiln
from bitkiln import jit
from jit_support import value_of
from manual import examples

pytest_plugins = ["jit_support"]

HEADER = ("lib-1/include/v.h", tarfile.REGTYPE)


def archive_of(*members):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as tar:
        for name, kind in members:
            data = b"#define V 6" if kind == tarfile.REGTYPE else b""
            member = tarfile.TarInfo(name)
            member.type, member.size, member.linkname = kind, len(data), "lib-1/include/v.h"
            tar.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.requests += 1
        fault = server.faults.pop(0) if server.faults else None
        if isinstance(fault, int):
            return self.send_error(fault)
        self.send_response(200)
        self.send_header("Content-Length", str(len(server.body)))
        self.end_headers()
        self.wfile.write(server.body[:10] if fault else server.body)
        if fault == "stall":
            server.closing.wait()

    def log_message(self, *arguments):
        pass


class Server(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.body, self.faults, self.requests = archive_of(HEADER), [], 0
        self.closing = threading.Event()

    def pin(self, **keywords):
        defaults = {"sha256": hashlib.sha256(self.body).hexdigest(), "subdirectory": "lib-1"}
        url = f"http://127.0.0.1:{self.server_port}/lib.tar.gz"
        return jit.PinnedArchive("lib", url, required=["include/v.h"], **defaults | keywords)


@pytest.fixture
def server(project):
    project.setenv("no_proxy", "127.0.0.1")
    project.delenv("BITKILN_OFFLINE", raising=False)
    with Server() as running:
        threading.Thread(target=running.serve_forever, args=(0.01,)).start()
        yield running
        running.closing.set()
        running.shutdown()


def test_an_archive_is_fetched_once_and_can_be_built_against(project, server):
    with ThreadPoolExecutor(4) as pool:
        [tree] = set(pool.map(lambda _: server.pin().path(), range(4)))
    source = project.source(value="V", before="#include <v.h>")
    assert value_of([source], include_paths=[tree / "include"]) == 6
    assert server.requests == 1


@pytest.mark.parametrize("variable", ["BITKILN_OFFLINE", "GPTQMODEL_OFFLINE"])
def test_offline_a_damaged_tree_comes_again_from_the_archive(project, server, variable):
    pin = server.pin(override_env="LIB_DIR")
    (pin.path() / "include/v.h").write_text("altered")
    project.setenv(variable, "1")
    assert (pin.path() / "include/v.h").read_text() == "#define V 6"
    (pin.path() / "include/v.h").unlink()
    next(project.cache.rglob("files/archive")).write_bytes(b"junk")
    with pytest.raises(bitkiln.Error, match=f"{variable}.*LIB_DIR"):
        pin.path()
    assert server.requests == 1


def test_a_wrong_hash_names_both_and_keeps_nothing(project, server):
    actual = hashlib.sha256(server.body).hexdigest()
    with pytest.raises(bitkiln.Error, match=f"{actual}.*{'0' * 64}"):
        server.pin(sha256="0" * 64).path()
    assert [path for path in project.cache.rglob("*") if path.is_file()] == []


def test_passing_faults_are_retried_and_lasting_ones_are_not(server):
    server.faults = [404]
    with pytest.raises(bitkiln.Error, match="404"):
        server.pin().path()
    server.faults = ["stall"]
    with pytest.raises(bitkiln.Error, match="timed out"):
        server.pin(timeout=0.3).path()
    server.faults = [503, "cut short"]
    assert server.pin().path().is_dir()
    assert server.requests == 5


@pytest.mark.parametrize(
    "member",
    [
        ("../outside", tarfile.REGTYPE),
        ("lib-1/../../outside", tarfile.REGTYPE),
        ("{root}/outside", tarfile.REGTYPE),
        ("lib-1/link", tarfile.SYMTYPE),
        ("lib-1/hard", tarfile.LNKTYPE),
        ("lib-1/pipe", tarfile.FIFOTYPE),
    ],
)
def test_a_bad_member_rejects_the_archive(project, server, member):
    name = member[0].format(root=project.root)
    server.body = archive_of(HEADER, (name, member[1]))
    with pytest.raises(bitkiln.Error, match=re.escape(name)):
        server.pin().path()
    assert [*project.root.rglob("outside"), *project.root.rglob("v.h")] == []


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b"<html>", "not a readable tar"),
        (archive_of(("lib-1/x", tarfile.REGTYPE)), "lacks include"),
    ],
    ids=["no archive", "incomplete"],
)
def test_an_archive_that_is_not_the_tree(server, body, message):
    server.body = body
    with pytest.raises(bitkiln.Error, match=message):
        server.pin().path()


def test_an_override_is_authoritative_and_a_local_directory_is_not(project, server):
    good = project.write("good/include/v.h", "").parents[1]
    bad = project.write("bad/readme", "").parent
    pin = server.pin(override_env="LIB_DIR", local_directories=[bad, good])
    assert pin.path() == good
    project.setenv("LIB_DIR", str(bad))
    with pytest.raises(bitkiln.Error, match=r"LIB_DIR.*lacks include/v\.h"):
        pin.path()
    assert server.requests == 0


def test_the_manuals_cutlass_pin_checks_the_version(project):
    [code] = [block for block in examples("docs/extensions.md", "python") if "CUTLASS" in block]
    names = {"__file__": str(project.root / "package.py")}
    exec(code, names)
    project.setenv("BITKILN_OFFLINE", "1")
    project.setenv("CUTLASS_DIR", str(project.root / "copy"))
    for name in (
        "include/cutlass/cutlass.h",
        "tools/library/include/x",
        "python/cutlass_library/x",
    ):
        project.write(f"copy/{name}", "")
    version = "#define CUTLASS_MAJOR 4\n#define CUTLASS_MINOR {}\n#define CUTLASS_PATCH 1\n"
    project.write("copy/include/cutlass/version.h", version.format(2))
    with pytest.raises(bitkiln.Error, match=r"4\.2\.1.*4\.7\.1"):
        names["cutlass"].path()
    project.write("copy/include/cutlass/version.h", version.format(7))
    assert names["cutlass"].path() == project.root / "copy"


def generator(project, body):
    prelude = "import os, pathlib, sys\nout = pathlib.Path(sys.argv[-1])\n"
    return project.write("old/generate.py", prelude + body)


def test_sources_are_generated_once_for_each_content(project):
    body = (
        "from data.values import VALUE\n"
        "open(os.environ['RUNS'], 'a').write('x')\n"
        "(out / 'b.cpp').write_text(f'extern \"C\" int value() {{ return {VALUE}; }}')\n"
        "(out / 'a.cpp').touch()\n"
        "(out / 'a.h').touch()"
    )
    generator(project, body)
    project.write("old/data/values.py", "VALUE = 1")
    shutil.copytree(project.root / "old", project.root / "new")
    runs = project.write("runs", "")

    def sources(name):
        home = project.root / name
        keywords = {"inputs": [home / "data"], "variables": {"RUNS": runs}}
        return jit.GeneratedSources("table", home / "generate.py", **keywords).sources()

    assert [path.name for path in sources("old")] == ["a.cpp", "b.cpp"]
    assert (value_of(sources("new")), runs.read_text()) == (1, "x")
    sources("old")[1].write_text("altered")
    assert (value_of(sources("old")), runs.read_text()) == (1, "xx")
    project.write("new/data/values.py", "VALUE = 2")
    assert (value_of(sources("new")), runs.read_text()) == (2, "xxx")
    assert list(project.root.rglob("__pycache__")) == []


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("print('out', flush=True); print('err', file=sys.stderr); exit(3)", "status 3\nout\nerr"),
        ("", "no C.. or CUDA source"),
        ("(out / 'a.cu').symlink_to(__file__)", r"a\.cu"),
        ("(out / 'a.cu').touch(); (out / 'notes.txt').touch()", r"notes\.txt"),
    ],
)
def test_a_bad_generator(project, body, message):
    with pytest.raises(bitkiln.Error, match=message):
        jit.GeneratedSources("table", generator(project, body)).path()
