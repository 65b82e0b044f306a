"""Saves that are killed or starved, and destinations that are not empty."""

import contextlib
import errno
import itertools
import json
import os
import random
import resource
import shutil
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import save_file

import bitkiln
from bitkiln._replacement import WORK_DIRECTORY, replacing
from bitkiln.integrations.transformers._saving import _files
from layers import awq, gptq
from models import logits, write_pair

CALLS = [(os, name) for name in ("replace", "link", "symlink", "unlink", "mkdir", "rmdir", "fsync")]
CALLS += [(_files, "_append"), (_files, "_finish")]
OWN_FILES = {"notes.txt": b"mine", "tokenizer.json": b"{}", "runs/log": b"1"}


@contextlib.contextmanager
def fault_at(step, fault):
    """Calls `fault` before that call of the file system. Yields a list of the calls made."""
    calls = []

    def counted(function):
        def call(*arguments, **keywords):
            calls.append(function)
            if len(calls) == step:
                fault()
            return function(*arguments, **keywords)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for holder, name in CALLS:
            patch.setattr(holder, name, counted(getattr(holder, name)))
        yield calls


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def run_out_of_space():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def interrupt():
    raise KeyboardInterrupt


def exit_code_of(function, kill_after=None):
    if (child := os.fork()) == 0:
        try:
            torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
            function()
            os._exit(0)
        finally:
            os._exit(1)
    if kill_after is not None:
        time.sleep(kill_after)
        os.kill(child, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def visible(directory):
    """What a reader finds there."""
    names = {path: path.relative_to(directory).as_posix() for path in directory.rglob("*")}
    files = (path for path in names if path.is_file() and WORK_DIRECTORY not in path.parts)
    return {names[path]: path.read_bytes() for path in files}


def is_tidy(directory):
    return not any(p.is_symlink() or p.name == WORK_DIRECTORY for p in directory.iterdir())


def fill(directory, files):
    shutil.rmtree(directory, ignore_errors=True)
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)


OLD = {"config.json": b"old", "both": b"old", "gone": b"old"} | OWN_FILES
NEW = {"config.json": b"new", "both": b"new", "added": b"new"} | OWN_FILES


def replace_files(directory):
    with replacing(directory, lambda: ["config.json", "gone", "absent"]) as staged:
        for name in NEW.keys() - OWN_FILES.keys():
            (staged / name).write_bytes(NEW[name])


def refuse(*_arguments, **_keywords):
    raise OSError(errno.EPERM, os.strerror(errno.EPERM))


@pytest.mark.parametrize("fault", [die, run_out_of_space, interrupt])
@pytest.mark.parametrize("lacks", [None, "link", "symlink"])
def test_a_replacement_that_stops_at_any_step(tmp_path, monkeypatch, fault, lacks):
    monkeypatch.setattr(os, "fsync", lambda _: None)  # it matters only when the power fails
    if lacks:
        monkeypatch.setattr(os, lacks, refuse)
    directory, outcomes = tmp_path / "model", []
    fill(directory, OLD)
    with fault_at(0, None) as calls:
        replace_files(directory)

    def attempt(step):
        with fault_at(step, fault), contextlib.suppress(OSError, KeyboardInterrupt):
            replace_files(directory)

    for step in range(1, len(calls) + 1):
        fill(directory, OLD)
        if fault is die:
            assert exit_code_of(lambda step=step: attempt(step)) == -signal.SIGKILL
        else:
            attempt(step)
        found = visible(directory)
        if lacks == "symlink" and fault is die and "config.json" not in found:
            # Without links there is a moment at which nothing loads. The next save mends it first.
            with pytest.raises(KeyboardInterrupt), replacing(directory, list):
                interrupt()
            found = visible(directory)
        assert found in (OLD, NEW), step
        assert fault is die or found == NEW or is_tidy(directory), step
        outcomes.append(found == NEW)
        replace_files(directory)
        assert visible(directory) == NEW
        assert is_tidy(directory)
    assert set(outcomes) == {False, True}


def test_a_replacement_spares_what_old_links_lead_to(tmp_path):
    fill(tmp_path / "model", OLD)
    (tmp_path / "model/both").rename(tmp_path / "blob")
    (tmp_path / "model/both").symlink_to("../blob")
    replace_files(tmp_path / "model")
    assert visible(tmp_path / "model") == NEW
    assert (tmp_path / "blob").read_bytes() == b"old"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Two whose tensors have the same names and shapes, so that a mixture would load."""
    torch.manual_seed(0)
    root = tmp_path_factory.mktemp("models")
    first = write_pair(root / "first", num_hidden_layers=1)[0]
    config = gptq().config | {"checkpoint_format": "gptq_v2", "dynamic": {"-:lm_head": {}}}
    second = write_pair(root / "second", config=config, num_hidden_layers=1, rms_norm_eps=0.1)[0]
    return bitkiln.from_pretrained(first), bitkiln.from_pretrained(second)


@pytest.mark.parametrize(
    ("seed", "old_shard", "new_shard"),
    [(0, "1GB", "40KB"), (1, "40KB", "1GB"), (2, "40KB", "40KB")],
)
def test_a_save_that_is_killed_or_starved(tmp_path, models, seed, old_shard, new_shard):
    chance, directory = random.Random(seed), tmp_path / "model"
    old, new = models[::-1] if seed % 2 else models

    def save():
        new.save_pretrained(directory, max_shard_size=new_shard)

    fill(directory, OWN_FILES)
    old.save_pretrained(directory, max_shard_size=old_shard)
    before, start = visible(directory), time.monotonic()
    with fault_at(0, None) as calls:
        save()
    after, duration = visible(directory), time.monotonic() - start
    assert OWN_FILES.items() <= after.items()

    def killed(step):
        with fault_at(step, die):
            save()

    def starved(step):
        with fault_at(step, run_out_of_space), contextlib.suppress(bitkiln.Error):
            save()

    def limited(size):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
        with pytest.raises(bitkiln.Error, match="File too large"):
            save()
        assert is_tidy(directory)

    # Most calls only append a tensor, and the steps after the last of those matter most.
    switch = max(step for step, call in enumerate(calls) if call is _files._finish)
    early, late = range(1, switch), range(switch, len(calls) + 1)
    trials = [(killed, s, -9) for s in chance.sample(early, 3) + chance.sample(late, 12)]
    trials += [(starved, s, 0) for s in chance.sample(early, 2) + chance.sample(late, 6)]
    trials += [(limited, size, 0) for size in (0, chance.randrange(900), chance.randrange(40_000))]
    trials += [(None, chance.uniform(0, 2 * duration), None) for _ in range(4)]
    outcomes = set()
    for trial, value, code in trials:
        fill(directory, before)
        if trial is None:
            exit_code_of(save, kill_after=value)
        else:
            assert exit_code_of(lambda trial=trial, value=value: trial(value)) == code
        found = visible(directory)
        assert found in (before, after), (trial, value)
        has_links = any(path.is_symlink() for path in directory.iterdir())
        if has_links or (found == after, False) not in outcomes:
            expected = logits(new if found == after else old)
            assert torch.equal(logits(bitkiln.from_pretrained(directory)), expected)
        outcomes.add((found == after, has_links))
    assert outcomes == set(itertools.product([False, True], repeat=2))


def test_a_first_save_that_fails_leaves_nothing(tmp_path, models):
    with fault_at(8, run_out_of_space), pytest.raises(bitkiln.Error, match="No space left"):
        models[0].save_pretrained(tmp_path / "saved")
    assert not (tmp_path / "saved").exists()


@pytest.mark.parametrize("shard", ["1GB", "40KB"])
def test_old_files_cannot_outrank_new_ones(tmp_path, models, shard):
    models[1].save_pretrained(tmp_path / "sharded", max_shard_size="60KB")
    models[1].save_pretrained(tmp_path / "whole")
    files = visible(tmp_path / "sharded") | visible(tmp_path / "whole")
    files["quant_config.json"] = json.dumps({"wbits": 8, "group_size": 32}).encode()
    files["hf_quant_config.json"] = json.dumps({"quantization": {"quant_algo": "FP8"}}).encode()
    fill(tmp_path / "used", files | OWN_FILES)
    for name in ("used", "fresh"):
        models[0].save_pretrained(tmp_path / name, max_shard_size=shard)
    assert visible(tmp_path / "used") == visible(tmp_path / "fresh") | OWN_FILES
    assert torch.equal(logits(bitkiln.from_pretrained(tmp_path / "used")), logits(models[0]))


def test_old_weights_under_another_name_go_and_other_tensors_stay(tmp_path):
    directory = write_pair(tmp_path)[0]
    (directory / "model.safetensors").rename(directory / "gptq_model-4bit-128g.safetensors")
    model = bitkiln.from_pretrained(directory)
    save_file({"vector": torch.ones(3)}, directory / "steering.safetensors")
    model.save_pretrained(directory)
    names = sorted(path.name for path in directory.glob("*.safetensors"))
    assert names == ["model.safetensors", "steering.safetensors"]
    assert torch.equal(logits(bitkiln.from_pretrained(directory)), logits(model))


def test_saving_into_the_working_directory(tmp_path, monkeypatch, models):
    monkeypatch.chdir(tmp_path)
    for model in models:
        model.save_pretrained(".")
        assert torch.equal(logits(bitkiln.from_pretrained(".")), logits(model))


def test_destinations_that_would_load_otherwise_are_refused(tmp_path, models):
    fill(tmp_path / "tuned", {"adapter_config.json": b"{}"})
    with pytest.raises(bitkiln.Error, match="holds an adapter"):
        models[0].save_pretrained(tmp_path / "tuned")
    with pytest.raises(bitkiln.Error, match="cannot save to"):
        models[0].save_pretrained(tmp_path / "tuned/adapter_config.json")
    other = write_pair(tmp_path, make=lambda _, k, n: awq(k, n))[0]
    before = visible(other)
    with pytest.raises(bitkiln.Error, match="another quantization config than the variant"):
        models[0].save_pretrained(other, variant="b")
    assert visible(other) == before


def test_saves_to_one_directory_take_turns(tmp_path, models):
    outcomes = []
    for model in models:
        model.save_pretrained(tmp_path, max_shard_size="40KB")
        outcomes.append(visible(tmp_path))

    def save(model):
        for _ in range(3):
            model.save_pretrained(tmp_path, max_shard_size="40KB")

    with ThreadPoolExecutor() as pool:
        list(pool.map(save, models))
    assert visible(tmp_path) in outcomes


def test_saving_does_not_disturb_the_model(tmp_path, models):
    model, done = models[0], threading.Event()
    expected, config = logits(model), model.config.to_dict()
    config_dtype, random_state = model.config.dtype, torch.get_rng_state()

    def serve():
        results = []
        while not done.is_set():
            results.append(torch.equal(logits(model), expected))
        return results

    interval = sys.getswitchinterval()
    with ThreadPoolExecutor() as pool:
        serving = pool.submit(serve)
        try:
            sys.setswitchinterval(1e-4)
            for _ in range(10):
                model.save_pretrained(tmp_path)
        finally:
            sys.setswitchinterval(interval)
            done.set()
    assert set(serving.result()) == {True}
    assert (model.config.to_dict(), model.config.dtype) == (config, config_dtype)
    assert torch.equal(torch.get_rng_state(), random_state)
