"""model.generate() keeps Transformers' meaning, whichever way it runs."""

import copy
import gc
import inspect
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

import bitkiln
from bitkiln.integrations.transformers.generation import _graph, _lean_model, _native
from bitkiln.integrations.transformers.generation._capture import Rehearsal
from bitkiln.integrations.transformers.generation._plan import plan_for
from generating import (
    EVERYTHING,
    GRAPH,
    NATIVE,
    ORDINARY,
    as_on_a_gpu,  # noqa: F401
    assert_as_transformers,
    assert_close,
    assert_continues,
    cache_of,
    generate,
    ordinary,
    padded,
)
from layers import assert_matches
from models import PROMPT, load_dense, placement, write_pair, write_tokenizer

pytestmark = pytest.mark.usefixtures("as_on_a_gpu")
CACHE = "cache" if hasattr(transformers.generation.GenerateDecoderOnlyOutput, "cache") else None
CACHE = CACHE or "past_key_values"


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    torch.manual_seed(0)
    window = {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}
    directories = write_pair(tmp_path_factory.mktemp("generation"), "qwen2", **window)
    write_tokenizer(directories[0])
    return directories


@pytest.fixture(params=[NATIVE, GRAPH], ids=["native", "graph"])
def way(request):
    return request.param


@pytest.fixture
def model(pair, device, way):
    return bitkiln.from_pretrained(pair[0], batch_invariant=way == GRAPH, **placement(device))


def assert_same_tokens(model, way, inputs=None, **keywords):
    """Transformers' loop is given our logits, so that rounding cannot make it choose otherwise."""
    keywords = (
        {"max_new_tokens": 14, "pad_token_id": 0} | (inputs or padded(model.device)) | keywords
    )
    torch.manual_seed(1)
    ours = generate(model, way, **keywords)
    next_number = torch.rand(1, device=model.device)
    torch.manual_seed(1)
    logits = iter(generate(model, way, **keywords | EVERYTHING).logits)
    torch.manual_seed(1)
    with model.lm_head.register_forward_hook(lambda *_: next(logits)[:, None]):
        theirs = ordinary(model, **keywords)
    assert next_number == torch.rand(1, device=model.device)
    assert torch.equal(*(x if torch.is_tensor(x) else x.sequences for x in (ours, theirs)))
    return ours, theirs


def test_the_dense_twins_tokens(model, way, pair, device):
    tokens = generate(model, way, PROMPT.to(device), max_new_tokens=20, eos_token_id=None)
    with torch.no_grad():
        scores = load_dense(pair[1], device)(tokens[:, :-1]).logits[:, -20:].float()
    chosen = scores.gather(-1, tokens[:, -20:, None]).squeeze(-1)
    assert (scores.amax(-1) - chosen).max() <= (1e-3 if device == "cpu" else 5e-2)


@pytest.mark.parametrize("count", [1, 2, 3, 4])
def test_few_tokens_and_their_cache(model, way, device, count):
    inputs = padded(device)
    ours, theirs = assert_as_transformers(model, way, count, **inputs)
    assert_continues(model, way, ours, theirs, inputs["attention_mask"])


def test_a_text_that_outgrows_its_room(model, way, device, monkeypatch):
    monkeypatch.setattr(_native, "SPARE_TOKENS", 1)
    monkeypatch.setattr(_native, "PROMPT_ROWS", {device: 32})
    monkeypatch.setattr(_graph, "CAPACITY_GRAIN", 8)
    inputs = padded(device, (50, 3))
    ours, theirs = assert_as_transformers(model, way, 90, **inputs)
    assert_continues(model, way, ours, theirs, inputs["attention_mask"])


def test_a_long_prompt_of_one_row(model, way, device):
    assert_as_transformers(model, way, 4, **padded(device, (600,)))


def test_memory_follows_the_text_and_not_its_limit(model, way, device):
    first = generate(model, way, PROMPT[:1].to(device), max_new_tokens=5)[0, -1]
    tokens = generate(model, way, PROMPT[:1].to(device), max_length=2**40, eos_token_id=int(first))
    assert tokens[0, -1] == first


def ends_of(model, way):
    """Tokens that end the rows after different numbers of steps."""
    tokens = generate(model, way, **padded(model.device), max_new_tokens=8, eos_token_id=None)
    return [int(tokens[row, column]) for row, column in enumerate((-7, -2, -4))]


def test_end_tokens_pad_each_row_and_leave_the_cache_right(model, way, device):
    ours, theirs = assert_same_tokens(model, way, eos_token_id=ends_of(model, way), **EVERYTHING)
    assert ours.sequences.shape[1] < 9 + 14
    assert (ours.sequences[:, -1] == 0).any()
    assert_continues(model, way, ours, theirs, padded(device)["attention_mask"])


def test_a_minimum_length(model, way):
    assert_same_tokens(model, way, eos_token_id=[*ends_of(model, way), 500], min_new_tokens=9)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.7, "top_k": 9, "top_p": 0.8, "min_p": 0.2},
        {"top_k": 0, "top_p": 0.0},
        {"top_p": 0.9, "repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
        {"top_k": 20, "typical_p": 0.6, "num_return_sequences": 2},
    ],
    ids=str,
)
def test_sampling_draws_transformers_tokens(model, way, settings):
    assert_same_tokens(model, way, do_sample=True, **settings)


def test_scores_are_the_processed_logits(model, way):
    settings = {"do_sample": True, "top_k": 5, "min_new_tokens": 3, "output_scores": True}
    ours, theirs = assert_same_tokens(model, way, **settings, **EVERYTHING)
    assert ours.keys() == theirs.keys()
    assert torch.equal(torch.stack(ours.scores), torch.stack(theirs.scores))


class Recorder(list):
    def put(self, tokens):
        self.append((tokens.device.type, tokens.tolist()))

    def end(self):
        self.append("end")


@pytest.mark.parametrize("eos_token_id", [None, 2])
def test_the_callers_code_sees_what_it_would(model, way, device, eos_token_id):
    def run(call):
        seen, streamer = [], Recorder()

        def processor(ids, scores):
            seen.append(ids)
            return scores + 100 * torch.eye(96, device=device)[ids.sum(1) % 90 + 3]

        def criterion(ids, _scores):
            seen.append(ids)
            return ids.shape[1] == torch.tensor([11, 15, 13], device=device)

        extras = {"logits_processor": [processor], "stopping_criteria": [criterion]}
        lengths = {"max_new_tokens": 20, "eos_token_id": eos_token_id}
        tokens = call(**padded(device), **extras, **lengths, streamer=streamer)
        return tokens.tolist(), [ids.tolist() for ids in seen], streamer

    assert run(lambda **k: generate(model, way, **k)) == run(lambda **k: ordinary(model, **k))


def tokenizer_of(pair):
    return transformers.PreTrainedTokenizerFast.from_pretrained(pair[0])


def test_stop_strings(model, way, pair):
    tokenizer = tokenizer_of(pair)
    tokenizer.add_tokens(["abcdef"])  # StopStringCriteria encodes this
    strings = [f"w{token}" for token in ends_of(model, way)]
    ours, _ = assert_same_tokens(model, way, stop_strings=strings, tokenizer=tokenizer)
    assert ours.shape[1] < 9 + 14


def test_embeddings_as_the_prompt(model, way, device):
    inputs = padded(device)
    inputs["inputs_embeds"] = model.get_input_embeddings()(inputs.pop("input_ids")).detach()
    ours, _ = assert_as_transformers(model, way, **inputs)
    assert ours.sequences.shape == (3, 12)


def test_the_callers_positions(model, way, device):
    positions = torch.arange(9, device=device)[None] * 3 + 5
    assert_as_transformers(model, way, **padded(device), position_ids=positions)


def test_a_mask_with_holes(model, device):
    inputs = padded(device)
    inputs["attention_mask"][0, 5:7] = 0
    assert_as_transformers(model, GRAPH, **inputs)


def test_the_callers_own_cache_is_filled(model, way, device):
    caches = transformers.DynamicCache(), transformers.DynamicCache()
    inputs = padded(device)
    ours, theirs = assert_as_transformers(
        model, way, reference={CACHE: caches[1]}, **inputs, **{CACHE: caches[0]}
    )
    assert cache_of(ours) is caches[0]
    generate(model, way, **padded(device, (2, 5, 9)), max_new_tokens=12)  # must not disturb it
    assert_continues(model, way, ours, theirs, inputs["attention_mask"])


def test_a_prompt_on_the_host(model, way):
    settings = {"max_new_tokens": 5, "repetition_penalty": 1.3, "min_new_tokens": 2}
    tokens = generate(model, way, PROMPT.int(), **settings)
    assert torch.equal(tokens, model.generate(PROMPT.to(model.device), **settings).cpu())


def test_a_token_outside_the_vocabulary(pair):
    with pytest.raises(IndexError):
        bitkiln.from_pretrained(pair[0]).generate(PROMPT + 90, max_new_tokens=2)


def test_threads(model, way, device):
    def run(length):
        return generate(model, way, **padded(device, (length, 3)), max_new_tokens=15).tolist()

    lengths = [4, 9, 30, 9, 4, 12]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(run, lengths)) == list(map(run, lengths))


def test_inference_mode_and_then_not(model, way, device):
    with torch.inference_mode():
        first = generate(model, way, PROMPT.to(device), max_new_tokens=6)
    assert torch.equal(generate(model, way, PROMPT.to(device), max_new_tokens=6), first)


def test_a_pipeline(model, way, pair):
    pipeline = transformers.pipeline("text-generation", model, tokenizer=tokenizer_of(pair))
    (result,) = pipeline("w7 w8", max_new_tokens=5, do_sample=False, return_tensors=True)
    assert "latest call" not in bitkiln.explain(model)
    expected = generate(model, way, torch.tensor([[7, 8]]).to(model.device), max_new_tokens=5)
    assert result["generated_token_ids"] == expected[0].tolist()


def new_layer(block):
    block.mlp.down_proj = torch.nn.Linear(256, 128).to(block.input_layernorm.weight).eval()


CHANGES = {
    "weight": lambda block: block.input_layernorm.weight.data.mul_(2),
    "tensor": lambda block: setattr(w := block.input_layernorm.weight, "data", w.data * 2),
    "bias": lambda block: block.self_attn.v_proj.bias.data.add_(1),
    "attribute": lambda block: setattr(block.self_attn, "scaling", 0.01),
    "layer": new_layer,
    "activation": lambda block: setattr(block.mlp, "act_fn", torch.nn.ReLU()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_calls_is_noticed(model, way, device, change):
    before, _ = assert_as_transformers(model, way, 4, **padded(device))
    assert plan_for(model) is plan_for(model)
    CHANGES[change](model.model.layers[1])
    after, _ = assert_as_transformers(model, way, 4, **padded(device))
    with pytest.raises(AssertionError):
        assert_close(after.logits[0], before.logits[0], model)


def test_a_weight_that_was_freed_and_restored_between_calls(model, way, device):
    before, _ = assert_as_transformers(model, way, 4, **padded(device))
    weight = model.lm_head.weight
    saved, storage = weight.detach().clone(), weight.untyped_storage()
    storage.resize_(0)
    taker = torch.full_like(saved, torch.nan)  # of the old memory
    storage.resize_(saved.nbytes)
    weight.data.copy_(saved)
    after, _ = assert_as_transformers(model, way, 4, **padded(device))
    assert torch.equal(after.sequences, before.sequences) and taker.isnan().all()


def test_a_hook_runs_at_every_step(model, way, device):
    inputs, calls = padded(device) | {"max_new_tokens": 5, "eos_token_id": None}, []
    generate(model, way, **inputs)
    with model.model.layers[1].mlp.register_forward_hook(lambda *_: calls.append(1)):
        generate(model, ORDINARY, **inputs)
        assert "model.layers.1.mlp has a hook" in bitkiln.explain(model)
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: None):
        generate(model, ORDINARY, **inputs)
    generate(model, way, **inputs)
    assert len(calls) == 5


@pytest.mark.parametrize("name", ["Qwen2RMSNorm.forward", "Qwen2MLP.forward", "rotate_half"])
def test_patched_code_runs(pair, monkeypatch, name):
    model = bitkiln.from_pretrained(pair[0])
    before = generate(model, NATIVE, PROMPT, max_new_tokens=5)
    monkeypatch.setattr(
        f"transformers.models.qwen2.modeling_qwen2.{name}", lambda *given: given[-1]
    )
    assert not torch.equal(generate(model, ORDINARY, PROMPT, max_new_tokens=5), before)


@pytest.mark.parametrize(
    "keywords",
    [
        {"num_beams": 2},
        {"prompt_lookup_num_tokens": 2},
        {"use_cache": False},
        {"disable_compile": True},
        {"cache_implementation": "static"},
        {"output_hidden_states": True},
    ],
    ids=str,
)
def test_what_takes_transformers_own_loop(pair, keywords):
    model, streamers = bitkiln.from_pretrained(pair[0]), (Recorder(), Recorder())
    streamers = (None, None) if "num_beams" in keywords else streamers
    ours = generate(
        model, ORDINARY, PROMPT[:1], max_new_tokens=4, streamer=streamers[0], **keywords
    )
    assert "Its latest call used Transformers' own loop, since" in bitkiln.explain(model)
    theirs = ordinary(model, PROMPT[:1], max_new_tokens=4, streamer=streamers[1], **keywords)
    assert (ours.tolist(), streamers[0]) == (theirs.tolist(), streamers[1])
    generate(model, NATIVE, PROMPT, max_new_tokens=2)


def test_lora(pair, device):
    peft = pytest.importorskip("peft")
    model = bitkiln.from_pretrained(pair[0], **placement(device))
    plain, _ = assert_as_transformers(model, NATIVE, **padded(device))
    settings = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(model, settings).eval()
    adapted, _ = assert_as_transformers(model, GRAPH, **padded(device))
    assert not torch.equal(adapted.sequences, plain.sequences)
    assert "peft.tuners.lora" in bitkiln.explain(model)
    with model.disable_adapter():
        assert_as_transformers(model, GRAPH, **padded(device))
    model.model.model.layers[0].mlp.up_proj.scale_layer(5)
    assert_as_transformers(model, GRAPH, **padded(device))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_generates_for_itself(model, way, device, duplicate):
    generate(model, way, PROMPT.to(device), max_new_tokens=4)
    twin = duplicate(model)
    twin.model.norm.weight.data.neg_()
    assert_as_transformers(twin, way, **padded(device))


def test_nothing_keeps_the_weights_of_a_model_that_has_moved_or_gone(model, way, device):
    twin = copy.deepcopy(model)
    for each in (model, twin):
        generate(each, way, PROMPT.to(device), max_new_tokens=4)
    watched = [weakref.ref(x) for x in (plan_for(model), plan_for(twin), twin)]
    model.to("meta")
    del twin, each
    gc.collect()
    assert [reference() for reference in watched] == [None] * 3


def test_generate_keeps_its_signature(pair):
    model = bitkiln.from_pretrained(pair[0])
    assert "streamer" in inspect.signature(model.generate).parameters
    config = transformers.GenerationConfig(max_new_tokens=3, eos_token_id=95)
    assert generate(model, NATIVE, PROMPT, config).shape == (2, 10)
    with pytest.raises(ValueError, match="not used by the model"):
        model.generate(PROMPT, no_such_setting=1)


def test_explain(pair):
    model = bitkiln.from_pretrained(pair[0])
    assert bitkiln.explain(model).splitlines()[0] == "generate() uses the native decoder."
    assert "  lm_head: 0.05 MB" in bitkiln.explain(model).splitlines()
    assert "training mode" in bitkiln.explain(model.train())
    assert "model.layers.*.mlp.up_proj" in bitkiln.explain(model.dequantize())
    assert "has not taken over" in bitkiln.explain(model)


@pytest.mark.parametrize(
    ("work", "obstacle"),
    [
        (lambda x: x[x.argmax()[None]] * 2, None),
        (lambda x: bool(x.sum() > 0), "waits"),
        (lambda x: x[x > 0], "waits"),
        (lambda x: x.nonzero(), "waits"),
        (lambda x: torch.nn.functional.dropout(x), "random"),
    ],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_rehearsal_finds_what_a_graph_cannot_hold(device, mode, work, obstacle):
    x = torch.randn(8, device=device)
    with mode(), Rehearsal() as rehearsal:
        work(x)
    assert obstacle in rehearsal.obstacle if obstacle else rehearsal.obstacle is None


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("width", [8, 100, 4104, 16384])
def test_rms_norm(device, dtype, width):
    x = (torch.randn(3, 2, width + 1, device=device) * 300).to(dtype)[..., 1:]
    x[0, 0] = 0
    weight = torch.randn(width, device=device).to(dtype)
    wide = x.double()
    expected = wide * (wide.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * weight.double()
    assert_matches(_lean_model.rms_norm(x, weight, 1e-5), expected.cpu())
    assert_matches(_lean_model.rms_norm(x[1, 1], weight, 1e-5), expected[1, 1].cpu())
