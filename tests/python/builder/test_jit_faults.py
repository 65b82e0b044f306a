"""Crowds, kills, damage, full disks and bad compilers."""

import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import bitkiln
from bitkiln import jit
from jit_support import output_of, value_of, wait_until

pytest_plugins = ["jit_support"]


class Hang:
    """Makes each compile hang in a grandchild process."""

    def __init__(self, project):
        self._file = project.root / "sleeper.txt"
        self.code = f"sleep 300 & echo $! > {self._file}; wait"

    def has_begun(self):
        return self._file.exists() and self._file.read_text().endswith("\n")

    def is_over(self):
        try:
            status = Path(f"/proc/{int(self._file.read_text())}/stat").read_text()
        except OSError:
            return True
        return status.split()[2] == "Z"


def test_32_processes_compile_once(project):
    source = project.source(value=5)
    crowd = [project.start_build(source, BEFORE="sleep 1") for _ in range(32)]
    [answer] = {output_of(process) for process in crowd}
    assert answer.startswith("5 ")
    assert project.compiled() == ["a.cpp"]


KILLS = """
import ctypes, os, random, signal, sys, time
from bitkiln import jit

def build_in_child(point, kill_after=None):
    os.environ["BITKILN_CACHE_DIR"] = f"{sys.argv[1]}/{point}"
    start = time.monotonic()
    child = os.fork()
    if child == 0:
        os._exit(ctypes.CDLL(jit.build("lib", sys.argv[2:])).value())
    if kill_after is not None:
        time.sleep(kill_after)
        os.kill(child, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), time.monotonic() - start

duration = min(build_in_child(f"whole-{i}")[1] for i in range(3))
generator = random.Random(0)
killed = 0
for point in range(100):
    killed += build_in_child(point, generator.uniform(0, duration))[0] == -signal.SIGKILL
    assert build_in_child(point)[0] == 5, point
print(killed)
"""


def test_a_build_killed_at_any_point_needs_no_clean_up(project):
    # Were a dead builder's lock still held, the next one would time out at once.
    process = project.start(
        KILLS, project.root, project.source(value=5), CXX="", GPTQMODEL_TORCH_OPS_LOCK_TIMEOUT="2"
    )
    assert int(output_of(process)) > 0


@pytest.mark.parametrize("damage", [lambda data: data[:100], lambda data: data[:-1] + b"\xff"])
def test_damaged_entries_are_rebuilt(project, damage):
    source = project.source(value=5)
    _, library = project.build_elsewhere(source)
    for path in (library, *project.cache.rglob("*.o")):
        path.write_bytes(damage(path.read_bytes()))
    assert project.build_elsewhere(source)[0] == 5
    assert project.compiled() == ["a.cpp", "a.cpp"]


def test_a_compiler_out_of_room_is_sent_elsewhere(project):
    complain = "echo 'No space left on device' >&2; exit 1"
    project.setenv("BEFORE", f'case "$*" in *{project.cache}*) {complain};; esac')
    assert value_of([project.source(value=5)]) == 5


def test_a_full_disk_costs_only_time(project):
    project.cache.mkdir()
    mount = 'mount -t tmpfs -o size=8k,mode=700 none "$BITKILN_CACHE_DIR" && exec "$@"'
    launcher = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    if subprocess.run([*launcher, "true"], capture_output=True).returncode:
        pytest.skip("cannot mount a small file system")
    value, path = project.build_elsewhere(project.source(value=5), launcher=launcher)
    assert value == 5
    assert not path.is_relative_to(project.cache)
    assert not path.exists()


def test_a_read_only_cache_serves_hits_and_survives_misses(project):
    old, new = project.source(value=1), project.source("b.cpp", value=2)
    _, path = project.build_elsewhere(old)
    files = [project.cache, *project.cache.rglob("*")]
    for file in files:
        file.chmod(file.stat().st_mode & ~0o222)
    dates = [file.stat().st_mtime_ns for file in files]
    assert project.build_elsewhere(old) == (1, path)
    assert value_of([new]) == value_of([new]) == 2
    assert project.compiled() == ["a.cpp", "b.cpp"]
    assert [file.stat().st_mtime_ns for file in files] == dates


def test_a_cache_that_others_can_write_is_refused_unless_trusted(project):
    source = project.source()
    jit.build("lib", [source])
    assert project.cache.stat().st_mode & 0o777 == 0o700
    project.cache.chmod(0o777)
    with pytest.raises(bitkiln.Error, match=r"other users can write.*BITKILN_CACHE_TRUST"):
        jit.build("lib", [source])
    project.setenv("BITKILN_CACHE_TRUST", "1")
    assert value_of([source]) == 1


def test_a_failing_compiler_is_quoted_and_finished_objects_are_kept(project):
    project.setenv("MAX_JOBS", "1")
    good = project.source("good.cpp", function="good")
    with pytest.raises(bitkiln.Error, match=r"(?s)a\.cpp:2.*undeclared_name"):
        jit.build("lib", [good, project.source(value="undeclared_name")])
    assert value_of([good, project.source()]) == 1
    assert project.compiled() == ["a.cpp", "a.cpp", "good.cpp"]


@pytest.mark.parametrize(
    ("before", "message"), [("kill -KILL $$", "killed by signal 9"), ("exit 0", "did not write")]
)
def test_a_compiler_that_ends_without_output(project, before, message):
    project.setenv("BEFORE", before)
    with pytest.raises(bitkiln.Error, match=message):
        jit.build("lib", [project.source()])


@pytest.mark.parametrize("script", [None, "#!/no/such/interpreter\n"])
def test_a_compiler_that_cannot_be_started(project, script):
    project.compiler.write_text(script) if script else project.compiler.unlink()
    with pytest.raises(bitkiln.Error, match=f"cannot start.*{project.compiler}"):
        jit.build("lib", [project.source()])


def test_a_hanging_compiler_is_stopped(project):
    hang = Hang(project)
    project.setenv("BEFORE", hang.code)
    project.setenv("BITKILN_BUILD_TIMEOUT", "1")
    with pytest.raises(bitkiln.Error, match=r"timed out.*BITKILN_BUILD_TIMEOUT"):
        jit.build("lib", [project.source()])
    wait_until(hang.is_over)


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_compiler_outlives_its_builder(project, ending):
    hang, source = Hang(project), project.source()
    code = (
        "import signal, sys, bitkiln.jit\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "bitkiln.jit.build('lib', sys.argv[1:])"
    )
    builder = project.start(code, source, BEFORE=hang.code)
    wait_until(hang.has_begun)
    builder.send_signal(ending)
    builder.communicate(timeout=60)
    assert builder.returncode == -ending
    wait_until(hang.is_over)
    assert value_of([source]) == 1
    assert os.listdir(project.cache / "store-v1/drafts") == []


def test_a_build_holds_up_only_those_who_need_it(project):
    hang, cached, slow = Hang(project), project.source(), project.source("slow.cpp", 2)
    jit.build("lib", [cached])
    builder = project.start_build(slow, BEFORE=hang.code)
    try:
        wait_until(hang.has_begun)
        project.setenv("GPTQMODEL_TORCH_OPS_LOCK_TIMEOUT", "-1")
        assert value_of([cached]) == 1
        assert value_of([project.source("other.cpp", 3)]) == 3
        with pytest.raises(bitkiln.Error, match=r"locks/.*GPTQMODEL_TORCH_OPS_LOCK_TIMEOUT"):
            jit.build("lib", [slow])
    finally:
        builder.kill()
        builder.communicate()


@pytest.mark.parametrize("together", [True, False])
def test_compiles_run_side_by_side(project, together):
    # Neither compile goes on until both have begun.
    gate = project.root / "begun"
    gate.mkdir()
    wait = f'touch {gate}/$$; until [ "$(ls {gate} | wc -l)" = 2 ]; do sleep 0.01; done'
    project.setenv("BEFORE", wait)
    project.setenv("BITKILN_BUILD_TIMEOUT", "60")
    project.setenv("MAX_JOBS", "2")
    sources = [project.source(), project.source("b.cpp", function="other")]
    requests = [sources] if together else [[source] for source in sources]
    with ThreadPoolExecutor() as pool:
        assert all(pool.map(lambda request: jit.build("lib", request).exists(), requests))
