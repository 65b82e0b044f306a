import pytest
import torch

import bitkiln
from bitkiln._generation import Sampler, generate
from bitkiln._shortcuts import rms_norm
from layers import assert_matches
from models import PROMPT, placement, write_dense, write_pair


def tokens_of(model, count=70, sampler=None, **keywords):
    notices = []
    steps = generate(model, PROMPT, count, sampler or Sampler(), notify=notices.append, **keywords)
    return torch.tensor(list(steps)).T, notices


def assert_greedy(model, tokens, prompt=PROMPT):
    """Each token is the likeliest, or as near to it as rounding allows, given those before it."""
    with torch.no_grad():
        text = torch.cat([prompt, tokens], 1).to(model.device)
        scores = model(text[:, :-1]).logits[:, prompt.shape[1] - 1 :].float().cpu()
    chosen = scores.gather(-1, tokens.unsqueeze(-1)).squeeze(-1)
    assert (scores.amax(-1) - chosen).max() <= (1e-3 if model.dtype == torch.float32 else 5e-2)


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "mistral", "gemma2"])
def test_greedy_tokens(tmp_path, device, family, static):
    model = bitkiln.from_pretrained(write_pair(tmp_path, family)[0], **placement(device))
    tokens, notices = tokens_of(model, static=static)
    assert (tokens.shape, notices) == ((2, 70), [])
    assert_greedy(model, tokens)


@pytest.mark.parametrize("count", [1, 2, 3, 4])
def test_few_tokens(tmp_path, device, count):
    model = bitkiln.from_pretrained(write_pair(tmp_path)[0], **placement(device))
    tokens, _ = tokens_of(model, count, static=True)
    assert tokens.shape == (2, count)
    assert_greedy(model, tokens)


def test_experts_run_in_the_static_step(tmp_path, device):
    path = write_dense(tmp_path, "mixtral")
    model = bitkiln.from_pretrained(path, quantize={}, **placement(device))
    tokens, notices = tokens_of(model, 12, static=True)
    assert notices == []
    assert_greedy(model, tokens)


def test_a_long_text_of_one_row(tmp_path, device):
    model = bitkiln.from_pretrained(write_pair(tmp_path)[0], **placement(device))
    prompt = torch.randint(model.config.vocab_size, (1, 600))
    tokens = torch.tensor(list(generate(model, prompt, 12, Sampler(), static=True))).T
    assert_greedy(model, tokens, prompt)


def test_says_why_it_runs_eagerly(tmp_path):
    model = bitkiln.from_pretrained(write_dense(tmp_path, "mistral", sliding_window=8), quantize={})
    tokens, (notice,) = tokens_of(model, 12, static=True)
    assert "whole text" in notice
    assert_greedy(model, tokens)


def test_sampling_draws_anew_at_each_step(tmp_path, device):
    model = bitkiln.from_pretrained(write_pair(tmp_path)[0], **placement(device))
    tokens, _ = tokens_of(model, sampler=Sampler(temperature=100), static=True)
    assert len(tokens[0].unique()) > 35


def test_sampler_follows_the_odds_within_top_p():
    logits = torch.tensor([0.15, 0.5, 0.05, 0.3]).log().expand(20_000, 4)
    shares = Sampler(1.0, top_p=0.9)(logits).flatten().bincount(minlength=4) / 20_000
    assert shares.tolist() == pytest.approx([0.15 / 0.95, 0.5 / 0.95, 0, 0.3 / 0.95], abs=0.015)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("width", [8, 100, 4104, 16384])
def test_rms_norm(device, dtype, width):
    x = (torch.randn(3, 2, width + 1, device=device) * 300).to(dtype)[..., 1:]
    x[0, 0] = 0
    weight = torch.randn(width, device=device).to(dtype)
    wide = x.double()
    expected = wide * (wide.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * weight.double()
    assert_matches(rms_norm(x, weight, 1e-5), expected.cpu())
    assert_matches(rms_norm(x[1, 1], weight, 1e-5), expected[1, 1].cpu())
