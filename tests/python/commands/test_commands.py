import ctypes
import json
import os
import subprocess
import sys

import pytest
import torch
import transformers

import bitkiln
from bitkiln._binding import native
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


@pytest.mark.parametrize("flag", ["--eager", "--compile", "--batch-invariant"])
def test_generate_gives_the_same_text_in_other_ways(tmp_path, run, flag):
    write_tokenizer(write_dense(tmp_path))
    words = ["generate", tmp_path, "--prompt", "w7", "--max-new-tokens", 6, "--device", "cpu"]
    expected = run(*words)[1]
    # The checkpoint's own suggestions do not count.
    transformers.GenerationConfig(do_sample=True, repetition_penalty=9.0).save_pretrained(tmp_path)
    assert run(*words, flag)[:2] == (0, expected)


def test_generate_with_an_encoder(tmp_path, run):
    sizes = {"d_model": 128, "d_ff": 128, "d_kv": 32, "num_heads": 4, "num_layers": 1}
    config = transformers.T5Config(vocab_size=96, decoder_start_token_id=0, **sizes)
    transformers.T5ForConditionalGeneration(config).save_pretrained(tmp_path)
    write_tokenizer(tmp_path)
    model = bitkiln.from_pretrained(tmp_path, quantize={})
    tokens = model.generate(torch.tensor([[7, 8]]), max_new_tokens=5)[0, 1:]
    words = ["--prompt", "w7 w8", "--raw", "--max-new-tokens", 5, "--device", "cpu", "--json"]
    status, out, _ = run("generate", tmp_path, *words)
    assert (status, json.loads(out)["text"].split()) == (0, [f"w{t}" for t in tokens.tolist()])


PROGRAM = """
import multiprocessing, sys
assert "torch" not in sys.modules
def load():
    {first}
    import transformers
    model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
    print(type(model.model.layers[0].mlp.down_proj).__module__, *sys.argv[2:], flush=True)
if __name__ == "__main__":
    {start}
    sys.exit(3)
"""
SPAWN = "child = multiprocessing.get_context('spawn').Process(target=load); child.start()"


@pytest.mark.parametrize(
    ("program", "first", "start"),
    [(["-m", "tool"], "", SPAWN), (["tool.py"], "from bitkiln import from_pretrained", "load()")],
    ids=["module", "script"],
)
def test_exec_puts_transformers_on_our_layers(tmp_path, program, first, start):
    (tmp_path / "tool.py").write_text(PROGRAM.format(first=first, start=start))
    words = ["exec", *program, write_pair(tmp_path)[0], "-m", "--help", "--", "x"]
    package = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    result = subprocess.run(
        [sys.executable, "-m", "bitkiln", *words],
        cwd=tmp_path,
        env=os.environ | package,
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stdout) == (3, "bitkiln -m --help -- x\n")


def test_the_library_has_the_packages_version():
    version = native.library()["bitkiln_version"]
    version.restype = ctypes.c_char_p
    assert version().decode() == bitkiln.__version__
