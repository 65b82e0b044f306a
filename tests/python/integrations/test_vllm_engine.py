"""vLLM's whole engine (on a GPU, with its compiler and graphs) against the dense twin."""

import importlib.util
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from conftest import NEEDS_GPU

import vllm_scenarios
from vllm_support import OFFLINE, ON_CPU, environment_with_plugin, has_cpu_kernels

if importlib.util.find_spec("vllm") is None:
    pytest.skip("vLLM is not installed", allow_module_level=True)

NEEDS_CPU_KERNELS = pytest.mark.skipif(
    not has_cpu_kernels(), reason="this build of vLLM has no CPU kernels"
)
CASES = [
    *(pytest.param(s.__name__, "cpu", marks=NEEDS_CPU_KERNELS) for s in vllm_scenarios.ANYWHERE),
    *(
        pytest.param(scenario.__name__, "cuda", marks=NEEDS_GPU)
        for scenario in vllm_scenarios.ANYWHERE + vllm_scenarios.ONLY_ON_A_GPU
    ),
]


@pytest.fixture(scope="module")
def runs(request, tmp_path_factory):
    """Starts all the chosen scenarios side by side, since an engine takes long to start."""
    root = tmp_path_factory.mktemp("engines")
    variables = environment_with_plugin(root) | OFFLINE | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}

    def run(scenario, platform):
        (directory := root / f"{scenario}-{platform}").mkdir()
        (directory / "steps.jsonl").touch()
        own = {"VLLM_CACHE_ROOT": str(directory / "cache")} | (ON_CPU if platform == "cpu" else {})
        with (directory / "engine.log").open("w") as log:
            subprocess.run(
                [sys.executable, "-u", vllm_scenarios.__file__, scenario, directory, platform],
                env=variables | own,
                stdout=log,
                stderr=log,
                timeout=1800,
            )
        return directory

    chosen = [
        (item.callspec.params["scenario"], item.callspec.params["platform"])
        for item in request.session.items
        if item.module is request.module
        and not any(mark.args[0] for mark in item.iter_markers("skipif"))
    ]
    with ThreadPoolExecutor(max(1, len(os.sched_getaffinity(0)) * 3 // 4)) as pool:
        yield {case: pool.submit(run, *case) for case in chosen}


@pytest.mark.parametrize(("scenario", "platform"), CASES)
def test_the_engine_gives_the_twins_logits(runs, scenario, platform):
    directory = runs[scenario, platform].result()
    steps = [json.loads(line) for line in (directory / "steps.jsonl").read_text().splitlines()]
    assert [step for step in steps if not step["is_right"]] == []
    assert steps[1:] and steps[-1]["step"] == "end", (directory / "engine.log").read_text()[-3000:]
