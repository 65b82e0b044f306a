"""Calls at the edges: odd memory, bad numbers, crowds, forks, exhaustion and long runs."""

import math
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import bitkiln
from bitkiln._bench.checkpoints import FORMATS
from layers import activations, assert_matches, gptq

KINDS = ["int4", "int4-act-order", "int8", "fp8", "nvfp4", "exl2", "exl3", "paroquant", "qqq-g128"]


def run_alone(script):
    start = "import os, resource, torch, bitkiln\nfrom layers import *\n"
    done = subprocess.run(
        [sys.executable, "-c", start + textwrap.dedent(script)],
        cwd=Path(__file__).parents[1] / "support",
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(params=KINDS)
def layer(request, device):
    return bitkiln.Linear.from_tensors(*FORMATS[request.param](256, 128), device=device)


def test_no_rows(layer, device):
    assert layer(activations(2, 0, 256, device=device)).shape == (2, 0, 128)


@pytest.mark.parametrize("rows", [3, 70])
def test_rows_at_any_address_give_the_same_bits(layer, device, rows):
    x = activations(rows, 259, device=device)[:, 1:257]
    assert torch.equal(layer(x), layer(x.contiguous()))
    repeated = x[:1].expand(rows, -1)
    assert torch.equal(layer(repeated), layer(repeated.contiguous()))


def assert_spoils_only_its_row(layer, x):
    clean = layer(x)
    for value in (math.nan, math.inf, -math.inf):
        spoiled = x.clone()
        spoiled[1, 77] = value
        y = layer(spoiled)
        assert not y[1].isfinite().all()
        y[1] = clean[1]
        assert torch.equal(y, clean)


@pytest.mark.parametrize("rows", [3, 70])
def test_nan_and_infinity_stay_in_their_row(layer, device, rows):
    assert_spoils_only_its_row(layer, activations(rows, 256, device=device))


@pytest.mark.parametrize("rows", [3, 70])
def test_they_do_so_when_rows_are_rounded(device, rows):
    layer = gptq().layer(device, activations="int8")
    assert_spoils_only_its_row(layer, activations(rows, 256, device=device))


def test_many_streams_share_a_layer(gpu):
    stored = gptq(1024, 512, act_order=True)  # so each call has a workspace
    layer = stored.layer(gpu)
    inputs = [activations(rows, 1024, device=gpu) for rows in (1, 1, 7, 7, 40, 40, 300, 300)]
    torch.cuda.synchronize()

    def repeat(x):
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            results = [layer(x) for _ in range(200)]
        stream.synchronize()
        return results

    with ThreadPoolExecutor(len(inputs)) as pool:
        for x, results in zip(inputs, list(pool.map(repeat, inputs)), strict=True):
            assert_matches(results[0], stored.expected(x))
            assert all(torch.equal(y, results[0]) for y in results)


def test_a_forked_child_multiplies_and_makes_layers():
    out = run_alone("""
        import signal
        torch.set_num_threads(4)
        stored, x = gptq(2048, 2048), activations(8, 2048)
        layer = stored.layer()
        y = layer(x).tolist()
        if (child := os.fork()) == 0:
            signal.alarm(60)
            os._exit(0 if layer(x).tolist() == y == stored.layer()(x).tolist() else 1)
        print(os.waitpid(child, 0)[1], layer(x).tolist() == y)
    """)
    assert out.split() == ["0", "True"]


def test_a_good_call_follows_one_that_ran_out_of_memory(device):
    stored = gptq(act_order=True)
    layer, x = stored.layer(device), activations(3, 256, device=device)
    with pytest.raises(bitkiln.Error, match="out of memory"):
        layer(x[:1].expand(2**42, -1))
    assert_matches(layer(x), stored.expected(x))


def test_a_layer_is_whole_after_the_host_ran_out_of_memory():
    out = run_alone("""
        stored, x = gptq(4096, 4096), activations(2, 4096)
        layer = stored.layer()
        y = layer(x)
        size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (size + 2**20, -1))
        for attempt in (lambda: layer.concat([layer] * 64), layer.dequantize):
            try:
                attempt()
            except bitkiln.Error as error:
                print("memory" in str(error))
        resource.setrlimit(resource.RLIMIT_AS, (-1, -1))
        print(torch.equal(layer(x), y))
    """)
    assert out.split() == ["True"] * 3


def held_bytes(device):
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * 4096
    return resident + (torch.cuda.memory_reserved() if device == "cuda" else 0)


def test_a_million_calls_hold_no_more_memory(device):
    layer = gptq(128, 16, group_size=32, act_order=True).layer(device)
    x = activations(1, 128, device=device)
    first = layer(x)
    for _ in range(20_000):
        layer(x)
    before = held_bytes(device)
    for _ in range(1_000_000):
        y = layer(x)
    assert held_bytes(device) - before < 2**20
    assert torch.equal(y, first)
