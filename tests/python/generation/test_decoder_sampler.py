"""The native decoder's sampler against Transformers' warpers and torch.multinomial."""

import math

import pytest
import torch
import transformers
from conftest import NEEDS_GPU

from bitkiln._binding import decoder
from decoder_models import Builder

SLOT = 2
FILTERS = {
    "none": {},
    "temperature": {"temperature": 0.6},
    "top-1": {"top_k": 1},
    "top-k": {"top_k": 20, "temperature": 1.5},
    "large-top-k": {"top_k": 3000, "temperature": 3.0},
    "top-p": {"top_p": 0.8},
    "tiny-top-p": {"top_p": 1e-4},
    "min-p": {"min_p": 0.05},
    "top-k-top-p": {"top_k": 50, "top_p": 0.9, "temperature": 2.0},
    "all": {"temperature": 1.3, "top_k": 40, "top_p": 0.95, "min_p": 0.02},
}
SIZES = [(5, 67), (20, 1003), (2, 50257), (1, 151936), (2, 262144)]


@pytest.fixture(
    params=["cpu", *(pytest.param(f"cuda-{k}", marks=NEEDS_GPU) for k in ("native", "portable"))]
)
def device(request, monkeypatch):
    if request.param.endswith("portable"):
        monkeypatch.setenv("BITKILN_CUDA_PORTABLE", "1")
    return request.param.split("-")[0]


def sampling(scores, **fields):
    """A function that samples from `scores` as they then are, and returns the tokens."""
    build = Builder(scores.device.type, torch.bfloat16)
    head = torch.empty(scores.shape[1], 64, dtype=build.dtype, device=scores.device)
    model = decoder.Model(head, (), build.norm(64), decoder.Matrix(head))
    state = build.state(model, [0] * len(scores), seen=SLOT)
    sampler = decoder.Sampler(**fields)
    step = decoder.Step(decoder.Decoder(model), state, 0, scores=scores, sampler=sampler)

    def sample():
        before = scores.clone()
        state.tokens.fill_(-7)
        step.run()
        assert torch.equal(scores.view(torch.int32), before.view(torch.int32))
        assert state.lengths.eq(SLOT).all()
        assert state.tokens[:, :SLOT].eq(-7).all() and state.tokens[:, SLOT + 1 :].eq(-7).all()
        return state.tokens[:, SLOT].tolist()

    return sample


def warped(scores, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    scores = transformers.TemperatureLogitsWarper(temperature)(None, scores)
    if top_k:
        scores = transformers.TopKLogitsWarper(top_k)(None, scores)
    if top_p < 1:
        scores = transformers.TopPLogitsWarper(top_p)(None, scores)
    return transformers.MinPLogitsWarper(min_p)(None, scores) if min_p else scores


def ranking(scores):
    return scores.argsort(dim=1, stable=True).flip(1)


def warped_probabilities(scores, filters):
    """Transformers sorts unstably, so only the number of equal scores that it keeps is defined."""
    descending = warped(scores, **filters).double().softmax(1).sort(descending=True).values
    return descending.scatter(1, ranking(scores), descending)


def random_scores(batch, vocabulary, *, ties=False):
    """Sixty likely tokens, many unlikely ones, and some that a logits processor has ruled out."""
    scores = torch.randn(batch, vocabulary) * 2 - 11
    scores[torch.rand(batch, vocabulary) < 0.05] = -math.inf
    likely = torch.rand(batch, vocabulary).topk(60).indices
    scores.scatter_(1, likely, torch.randn(batch, 60) * 1.5 + 1)
    return (scores * 2).round() / 2 if ties else scores


@pytest.mark.parametrize(("batch", "vocabulary"), SIZES)
def test_greedy(device, batch, vocabulary):
    scores = random_scores(batch, vocabulary).to(device)
    sample = sampling(scores)
    assert sample() == scores.argmax(1).tolist()
    # The first of equal scores wins, and a NaN beats them all.
    for token, score in [(vocabulary - 1, 50), (vocabulary // 2, 50), (0, 50), (33, math.inf)]:
        scores[:, token] = score
        assert sample() == [token] * batch
    for token in (vocabulary - 2, 40):
        scores[:, token] = math.nan
        assert sample() == [token] * batch
    scores.fill_(-math.inf)
    assert sample() == [0] * batch
    scores[:, 5], scores[:, 9] = -0.0, 0.0
    assert sample() == [5] * batch


@pytest.mark.parametrize(("batch", "vocabulary"), SIZES[:4])
@pytest.mark.parametrize("filters", FILTERS)
def test_draws_what_multinomial_draws(device, filters, batch, vocabulary):
    scores = random_scores(batch, vocabulary).to(device)
    probabilities = warped(scores, **FILTERS[filters]).softmax(1)
    noise = torch.empty_like(scores)
    sample = sampling(scores, noise=noise, **FILTERS[filters])
    for seed in range(4):
        torch.manual_seed(seed)
        expected = torch.multinomial(probabilities, 1)[:, 0].tolist()
        torch.manual_seed(seed)
        noise.exponential_()
        assert sample() == expected


@pytest.mark.parametrize(("batch", "vocabulary"), [SIZES[0], SIZES[1], SIZES[4]])
@pytest.mark.parametrize("ties", [False, True], ids=["distinct", "ties"])
@pytest.mark.parametrize("filters", list(FILTERS)[2:])
def test_filters_cut_where_those_of_transformers_do(device, filters, ties, batch, vocabulary):
    """A token whose noise is next to nothing is drawn if, and only if, it is kept."""
    scores = random_scores(batch, vocabulary, ties=ties)
    probabilities = warped_probabilities(scores, FILTERS[filters])
    ranked = ranking(scores)
    kept = probabilities.count_nonzero(1)[:, None]
    noise = torch.empty_like(scores, device=device)
    sample = sampling(scores.to(device), noise=noise, **FILTERS[filters])
    plain_noise = torch.empty_like(scores).exponential_()
    for rank in (kept - 1, kept.clamp(max=vocabulary - 1)):
        rigged = plain_noise.scatter(1, ranked.gather(1, rank), 1e-20)
        noise.copy_(rigged)
        assert sample() == (probabilities / rigged).argmax(1).tolist()


@pytest.mark.parametrize("filters", ["none", "top-k", "top-p", "all"])
def test_equal_scores(device, filters):
    scores = torch.full((5, 1003), -3.0)
    noise = torch.empty_like(scores).exponential_()
    expected = (warped_probabilities(scores, FILTERS[filters]) / noise).argmax(1).tolist()
    assert sampling(scores.to(device), noise=noise.to(device), **FILTERS[filters])() == expected


@pytest.mark.parametrize("score", [math.nan, math.inf, -math.inf])
def test_scores_without_probabilities_give_no_token(device, score):
    scores = random_scores(3, 1003).to(device)
    scores[0], scores[1, 7] = score, score
    noise = torch.empty_like(scores).exponential_()
    tokens = sampling(scores, noise=noise, **FILTERS["all"])()
    assert [token == -1 for token in tokens] == [True, score != -math.inf, False]


@pytest.mark.parametrize("greedy", [True, False], ids=["greedy", "drawn"])
def test_end_tokens_finish_a_sequence(device, greedy):
    scores = torch.zeros(4, 67, device=device)
    scores[range(4), [5, 6, 7, 8]] = 100
    finished = torch.tensor([0, 0, 1, 0], dtype=torch.int32, device=device)
    end_tokens = torch.tensor([8, 60, 6], device=device)
    noise = None if greedy else torch.ones_like(scores)
    sample = sampling(scores, noise=noise, finished=finished, end_tokens=end_tokens, pad_token=66)
    assert sample() == [5, 6, 66, 8]
    assert finished.bool().tolist() == [False, True, True, True]
    assert sample() == [5, 66, 66, 66]
