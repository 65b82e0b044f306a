"""A config's patterns have one budget of work, which those of real checkpoints are far within."""

import json
import re

import pytest
from safetensors.torch import save_file

import bitkiln
from layers import gptq

STORED = gptq(128, 8)


def costly(count):
    return {f"-:(?:.*){{3}}[^\\w.]{{1,{i + 1}}}": {} for i in range(count)}


def checkpoint(directory, modules, rules):
    tensors = {f"{m}.{leaf}": t.clone() for m in modules for leaf, t in STORED.tensors.items()}
    save_file(tensors, directory / "model.safetensors")
    (directory / "quantize_config.json").write_text(json.dumps(STORED.config | {"dynamic": rules}))
    return bitkiln.Checkpoint(directory)


def experts(count):
    return [f"model.layers.{i // 100}.mlp.experts.{i % 100}.up_proj" for i in range(count)]


def test_many_costly_patterns_are_refused_at_the_first_module(tmp_path):
    with pytest.raises(bitkiln.FormatError, match=r"60000 patterns.*too much work.*one module"):
        checkpoint(tmp_path, experts(1), costly(60000)).linear(experts(1)[0])


def test_a_few_are_refused_over_many_modules_but_not_over_many_reads(tmp_path):
    names = experts(100)
    opened = checkpoint(tmp_path, names, costly(200))
    for _ in names:
        assert opened.linear(names[0]).out_features == 8
    with pytest.raises(bitkiln.FormatError, match=r"too much work.*all modules"):
        [opened.linear(name) for name in names]


@pytest.mark.parametrize("spell", [lambda name: f".*{re.escape(name)}.*", "^{}$".format])
def test_each_of_thousands_of_modules_may_have_a_pattern(tmp_path, spell):
    names = experts(20000)
    rules = {f"+:{spell(name)}": {"bits": 4} for name in names} | {"+:.*": {"bits": 8}}
    opened = checkpoint(tmp_path, names[::20], rules)
    assert all(opened.linear(name).in_features == 128 for name in names[::20])


@pytest.mark.parametrize(
    "pattern",
    [r"ab\.c", "a.*c$", "^a..c", "abx*", "abx?", "x|ab", "(?i)AB", r"\x61b", "a.*?c", "ax{0}", "c"],
)
def test_patterns_match_as_pythons_do(pattern):
    config = STORED.config | {"bits": 8, "dynamic": {pattern: {"bits": 4}}}
    if re.match(pattern, "ab.c"):
        assert bitkiln.Linear.from_tensors(STORED.tensors, config, "ab.c").in_features == 128
    else:
        with pytest.raises(bitkiln.FormatError):
            bitkiln.Linear.from_tensors(STORED.tensors, config, "ab.c")
