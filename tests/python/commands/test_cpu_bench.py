import json

import pytest

from bitkiln._bench import checkpoints, cpu
from bitkiln._commands import main


@pytest.fixture
def bench(monkeypatch, capsys):
    monkeypatch.setattr(cpu, "_uncached_bytes", lambda: 1 << 18)
    monkeypatch.setattr(cpu, "_ROUNDS", 2)
    monkeypatch.setattr(cpu, "_SECONDS_PER_TURN", 0)
    monkeypatch.setattr(cpu, "_SECONDS_TO_DOZE", 0)

    def bench(*flags):
        return main(["bench", "--device", "cpu", *flags]), *capsys.readouterr()

    return bench


def test_every_contender_is_checked_and_timed(bench):
    status, out, _ = bench("--shapes", "256x128", "--rows", "1", "20", "--json")
    assert status == 0
    report = json.loads(out)
    assert report["ceilings"]["read_gb_per_s"] > 0
    assert {"fp32", "int8"} <= set(report["ceilings"]["gops"])
    cases = {(timing["name"], timing["m"]) for timing in report["timings"]}
    assert {(name, m) for name in ("bitkiln-int8", "torch-int4") for m in (1, 20)} <= cases
    assert all(line["speedups"]["torch-bf16"] > 0 for line in report["summary"])


def test_every_format_is_timed(bench):
    status, out, _ = bench("--shapes", "256x128", "--formats")
    assert status == 0
    assert all(f"\n{name} " in out for name in checkpoints.FORMATS)


def test_plot(bench, tmp_path):
    pytest.importorskip("matplotlib")
    path = tmp_path / "speed.svg"
    assert bench("--shapes", "128x128", "--formats", "int4", "--plot", str(path))[0] == 0
    assert "<svg" in path.read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--shapes", "100x128"], "100x128"), (["--formats", "int9"], "no format 'int9'")],
)
def test_bad_requests_are_named(bench, flags, message):
    status, _, err = bench(*flags)
    assert status == 1
    assert message in err
