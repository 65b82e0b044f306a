"""Holds model.generate() against Transformers' own code on the same model."""

import pytest
import torch
import transformers

import bitkiln
from bitkiln.integrations.transformers.generation import _generate, _loop
from bitkiln.integrations.transformers.generation._plan import record_of
from layers import relative_error
from models import router_margins

NATIVE, GRAPH, ORDINARY = _generate.NATIVE, _generate.GRAPH, _generate.ORDINARY
EVERYTHING = {"return_dict_in_generate": True, "output_logits": True}


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """A CPU then runs a step ahead, and runs the step of fixed size that a GPU would capture."""
    monkeypatch.setattr(_loop, "QUEUEING_DEVICES", ("cpu", "cuda"))
    monkeypatch.setattr(_generate, "GRAPH_DEVICES", ("cpu", "cuda"))


def padded(device, lengths=(9, 4, 7), vocabulary=90):
    """Prompts with padding on the left."""
    generator = torch.Generator().manual_seed(sum(lengths))
    mask = torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]
    ids = torch.randint(3, vocabulary, mask.shape, generator=generator) * mask
    return {"input_ids": ids.to(device), "attention_mask": mask.long().to(device)}


def generate(model, way, *arguments, **keywords):
    """Fails unless the call takes this way."""
    result = model.generate(*arguments, **keywords)
    inner = model.get_base_model() if hasattr(model, "peft_config") else model
    assert record_of(inner).latest_call.startswith(way), bitkiln.explain(model)
    assert way == ORDINARY or "forward waits" not in bitkiln.explain(model)
    return result


def ordinary(model, *arguments, **keywords):
    inner = model.get_base_model() if hasattr(model, "peft_config") else model
    return transformers.GenerationMixin.generate(inner, *arguments, **keywords)


def following(sequences):
    """A processor that makes generate() repeat these sequences, whatever their scores."""

    def follow(ids, scores):
        return torch.full_like(scores, -torch.inf).scatter(1, sequences[:, [ids.shape[1]]], 0)

    return [follow]


def assert_close(ours, theirs, model):
    # In float16 Transformers' own code rounds at every step of every block.
    assert relative_error(ours, theirs) <= (1e-4 if model.dtype == torch.float32 else 2e-2)


def decided_steps(margins, steps, batch):
    """[steps, batch]: false where a router is at a tie, so that either expert is a right choice."""
    if not margins:
        return torch.ones(steps, batch, dtype=torch.bool)
    of_last_tokens = torch.stack([margin.view(batch, -1)[:, -1] for margin in margins])
    return of_last_tokens.view(steps, -1, batch).amin(1) > 2


def assert_as_transformers(model, way, count=12, reference=None, **inputs):
    """Each step's logits are those of Transformers' loop over the same text, and each token is
    their largest. Returns both results."""
    settings = EVERYTHING | {"max_new_tokens": count, "eos_token_id": None, "do_sample": False}
    ours = generate(model, way, **inputs, **settings)
    follow = following(ours.sequences)
    with router_margins(model) as margins:
        theirs = ordinary(model, **inputs | (reference or {}), **settings, logits_processor=follow)
    ours_logits, theirs_logits = torch.stack(ours.logits), torch.stack(theirs.logits)
    is_decided = decided_steps(margins, *ours_logits.shape[:2]).to(ours_logits.device)
    assert is_decided.float().mean() > 0.75
    assert_close(ours_logits[is_decided], theirs_logits[is_decided], model)
    assert torch.equal(ours.sequences[:, -count:], torch.stack(ours.logits, 1).argmax(-1))
    return ours, theirs


def cache_of(result):
    return next(value for value in result.values() if isinstance(value, transformers.Cache))


def assert_continues(model, way, ours, theirs, mask):
    """Each loop can go on from the other's cache, after more tokens of a prompt."""
    ids = torch.cat([ours.sequences, ours.sequences[:, -3:]], 1)
    mask = torch.nn.functional.pad(mask, (0, ids.shape[1] - mask.shape[1]), value=1)
    assert int(cache_of(ours).get_seq_length()) == int(cache_of(theirs).get_seq_length())
    keyword = next(key for key, value in ours.items() if value is cache_of(ours))
    inputs = {"input_ids": ids, "attention_mask": mask, keyword: cache_of(theirs)}
    assert_as_transformers(model, way, 3, {keyword: cache_of(ours)}, **inputs)
