import ctypes
import json

import pytest
import torch

import bitkiln
from bitkiln import _native
from bitkiln._commands import main
from models import load_dense, write_dense, write_pair, write_tokenizer


@pytest.fixture
def run(capsys):
    def run(*words):
        capsys.readouterr()
        return main([str(word) for word in words]), *capsys.readouterr()

    return run


@pytest.mark.parametrize(("flags", "prompt"), [([], [1, 7, 8, 3]), (["--raw"], [7, 8])])
def test_generate_streams_the_twins_text(tmp_path, run, flags, prompt):
    quantized, twin = write_pair(tmp_path)
    write_tokenizer(quantized)
    tokens = load_dense(twin).generate(torch.tensor([prompt]), max_new_tokens=6)[0, len(prompt) :]
    status, out, err = run(
        "generate", quantized, "--prompt", "w7 w8", "--max-new-tokens", 6, "--device", "cpu", *flags
    )
    assert (status, out.split()) == (0, [f"w{token}" for token in tokens.tolist() if token != 2])
    assert "tokens/s" in err


def test_generate_rounds_a_dense_model(tmp_path, run, device):
    write_tokenizer(write_dense(tmp_path, eos_token_id=None))
    words = ["generate", tmp_path, "--prompt", "w7", "--max-new-tokens", 9, "--device", device]
    status, out, err = run(*words, "--json", "--temperature", 1, "--seed", 3)
    report = json.loads(out)
    assert (status, report["prompt_tokens"], report["new_tokens"]) == (0, 3, 9)
    assert "rounding it to 4 bits" in err
    again = json.loads(run(*words, "--json", "--temperature", 1, "--seed", 3)[1])
    assert again["text"] == report["text"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--prompt", "", "--raw"], "empty"),
        (["--prompt", "w5 " * 3000], "limit is 2048"),
        (["--prompt", "w5", "--top-p", "0"], "--top-p"),
        (["--prompt", "w5", "--device", "tpu"], "tpu"),
        (["--prompt", "w5", "--bits", "11"], "11"),
    ],
)
def test_generate_fails_with_one_message(tmp_path, run, flags, message):
    write_tokenizer(write_dense(tmp_path))
    status, out, err = run("generate", tmp_path, *flags)
    assert (status, out) == (1, "")
    assert message in err.splitlines()[-1]


def test_the_library_has_the_packages_version():
    version = _native.library()["bitkiln_version"]
    version.restype = ctypes.c_char_p
    assert version().decode() == bitkiln.__version__
