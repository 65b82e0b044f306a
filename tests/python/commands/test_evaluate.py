import json
import math

import pytest
import torch

import bitkiln
from bitkiln._commands import main
from bitkiln._tokenizer import read_tokenizer, token_windows
from models import load_dense, write_dense, write_tokenizer

TOKENS = [(7 * index) % 90 + 4 for index in range(70)]


@pytest.fixture
def dense(tmp_path):
    write_tokenizer(write_dense(tmp_path / "dense", max_position_embeddings=32))
    (tmp_path / "text").write_text(" ".join(f"w{token}" for token in TOKENS))
    return tmp_path / "dense"


def evaluate(dense, *flags):
    words = ["evaluate", dense, "--text", dense.parent / "text", "--device", "cpu", *flags]
    return main([str(word) for word in words])


def test_the_figures_are_those_of_their_definitions(dense, capsys):
    assert evaluate(dense, "--bits", 3, "--reference", dense, "--json") == 0
    report = json.loads(capsys.readouterr().out)
    windows = torch.tensor(TOKENS).split(32)
    following = torch.cat([window[1:] for window in windows])
    with torch.no_grad():
        ours, theirs = (
            torch.cat([model(window[None]).logits[0, :-1] for window in windows])
            for model in (bitkiln.from_pretrained(dense, quantize={"bits": 3}), load_dense(dense))
        )
    distributions = (torch.distributions.Categorical(logits=each) for each in (theirs, ours))
    assert report == pytest.approx(
        {
            "tokens": 67,
            "window": 32,
            "perplexity": math.exp(torch.nn.functional.cross_entropy(ours, following)),
            "reference_perplexity": math.exp(torch.nn.functional.cross_entropy(theirs, following)),
            "kl_divergence": float(torch.distributions.kl_divergence(*distributions).mean()),
            "top1_agreement": float((ours.argmax(-1) == theirs.argmax(-1)).float().mean()),
        },
        rel=1e-4,
    )


def test_a_dense_model_stays_dense_without_a_flag(dense, capsys):
    assert evaluate(dense, "--reference", dense, "--max-tokens", 20, "--window", 8) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == "17 tokens predicted, in windows of 8"
    assert lines[2:] == ["KL divergence    0.0000", "top-1 agreement  100.0%"]


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        (b" \r\n", [], "has no text"),
        (b"caf\xe9 w4", [], "not text in UTF-8: see its byte 3"),
        ("w4 w5".encode("utf-16-le"), [], "NUL"),
        (b"w4", [], "fewer than 2 tokens"),
        (b"w4 w5", ["--window", 33], "expected 2 to 32"),
        (b"w4 w5", ["--override", "mlp", "8"], "expected bits=N"),
    ],
)
def test_bad_input_is_named(dense, capsys, text, flags, message):
    (dense.parent / "text").write_bytes(text)
    assert evaluate(dense, *flags) == 1
    assert message in capsys.readouterr().err


def test_every_window_has_the_tokenizers_first_token(dense):
    tokenizer = read_tokenizer(str(dense))
    tokenizer.bos_token, tokenizer.add_bos_token = "w1", True
    assert token_windows(tokenizer, ["w4 w5 w6 w7", "w8"], 4) == [[1, 4, 5, 6], [1, 7, 1, 8]]
