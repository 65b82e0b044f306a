"""Each part of the native decoder against decoder_reference.py."""

import dataclasses
import math

import pytest
import torch
from conftest import NEEDS_GPU

import bitkiln
from bitkiln._binding import decoder as _decoder
from decoder_models import FORMATS, VOCABULARY, WIDTH, Builder
from decoder_reference import Reference, dense_weight, exact

# Of a row's largest entry. A step rounds its activations about ten times, so the 16-bit types get
# three times what one layer does.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 6e-3, torch.bfloat16: 3e-2}

# Each sequence's padding, and the tokens of each step.
RUNS = {
    "1-single": ([0], [1, 1, 1]),
    "2-single": ([1, 0], [1, 1, 1]),
    "5-single": ([0, 2, 1, 0, 2], [1, 1, 1]),
    "16-single": ([0, 1] * 8, [1, 1]),
    "20-single": ([0, 1] * 10, [1, 1]),
    "1-prompt": ([0], [150, 1]),
    "2-chunks": ([0, 45], [37, 37, 3, 1]),
    "5-prompt": ([0, 36, 1, 17, 32], [37, 1]),
}
SHORT_RUNS = ["1-single", "2-chunks"]


@pytest.fixture(
    params=[
        *(f"cpu-{dtype}" for dtype in ("float32", "float16", "bfloat16")),
        *(
            pytest.param(f"cuda-{dtype}-{kernels}", marks=NEEDS_GPU)
            for dtype in ("bfloat16", "float16")
            for kernels in ("native", "portable")
        ),
    ]
)
def build(request, monkeypatch):
    device, dtype, *kernels = request.param.split("-")
    if kernels == ["portable"]:
        monkeypatch.setenv("BITKILN_CUDA_PORTABLE", "1")
    return Builder(device, getattr(torch, dtype))


def each(name, cases):
    """Parametrizes by the values of a dict, under its keys."""
    return pytest.mark.parametrize(name, cases.values(), ids=cases.keys())


def assert_rows_match(actual, expected, dtype, what):
    actual = exact(actual)
    assert expected.isfinite().all(), f"the reference's {what} are not finite"
    errors = (actual - expected).abs().amax(-1).nan_to_num(math.inf)
    errors = errors / expected.abs().amax(-1).clamp(min=1e-30)
    wrong = (errors > TOLERANCE[dtype]).nonzero().tolist()
    assert not wrong, f"{what}: {len(wrong)} rows are off by up to {errors.max():.3g}: {wrong[:8]}"


def assert_caches_match(state, reference, dtype, tokens):
    for block, (cache, expected) in enumerate(zip(state.caches, reference.caches, strict=True)):
        for name, tensor in vars(cache).items():
            for sequence, length in enumerate(reference.lengths):
                actual, wanted = tensor[sequence].cpu(), getattr(expected, name)[sequence]
                if isinstance(cache, _decoder.KeyValueCache):
                    slots = torch.arange(length - tokens, length)
                    places = slots[slots >= reference.starts[sequence]] % actual.shape[1]
                    actual, wanted = actual[:, places].transpose(0, 1), wanted[:, places]
                    wanted = wanted.transpose(0, 1)
                if wanted.numel():
                    what = f"{name} of block {block}, sequence {sequence}, at length {length}"
                    assert_rows_match(actual.flatten(1), wanted.flatten(1), dtype, what)


def check_steps(model, state, tokens, embeddings=None, form=None):
    """Steps of equal size are runs of one Step. Returns the last scores."""
    decoder, reference = _decoder.Decoder(model), Reference(model, state)
    dtype, outputs = model.embedding.dtype, len(dense_weight(model.head))
    if form == "exl3" and dtype == torch.float32:
        dtype = (
            torch.float16
        )  # The format rounds its weights to that, and the CPU's kernels do not.
    scores = torch.empty(len(state.tokens), outputs, device=decoder.device)
    steps = {
        n: _decoder.Step(decoder, state, n, embeddings=embeddings, scores=scores) for n in tokens
    }
    for count in tokens:
        scores.fill_(math.nan)
        steps[count].run()
        expected = reference.step(count, embeddings)
        assert state.lengths.tolist() == reference.lengths
        assert_caches_match(state, reference, dtype, count)
        is_real = (state.lengths > state.starts).cpu()
        what = f"scores at length {reference.lengths[0]}"
        assert_rows_match(scores.cpu()[is_real], expected[is_real], dtype, what)
    return scores


def check(build, model, run, form=None, **state):
    starts, tokens = RUNS[run] if isinstance(run, str) else run
    return check_steps(model, build.state(model, starts, tokens=tokens, **state), tokens, form=form)


def check_body(build, body, run, **options):
    check(build, build.model_of(body), run, **options)


# The embedding, the norms and the head.


@pytest.mark.parametrize("run", RUNS)
def test_embedding_and_head(build, run):
    check(build, build.model(), run)


@each(
    "fields",
    {
        "scale": {"logit_scale": 0.3},
        "cap": {"logit_cap": 1.5},
        "both": {"logit_scale": 3.0, "logit_cap": 4.0},
    },
)
def test_scaled_and_capped_logits(build, fields):
    check(build, build.model(**fields), "2-single")


@pytest.mark.parametrize("run", ["1-single", "20-single"])
@pytest.mark.parametrize(("form", "outputs"), [("dense", 1003), ("int4", 1000)])
def test_a_head_of_odd_size_with_a_bias(build, form, outputs, run):
    check(build, build.model(head=build.matrix(WIDTH, outputs, form, bias=True)), run)


@pytest.mark.parametrize("run", SHORT_RUNS)
@pytest.mark.parametrize("norm_dtype", [None, torch.float32], ids=["same", "float32"])
def test_norms_and_scales_around_branches(build, norm_dtype, run):
    def norm():
        return build.norm(offset=1.0, epsilon=0.3, dtype=norm_dtype)

    mixer = _decoder.Branch(norm(), build.attention(), norm(), 0.6)
    mlp = _decoder.Branch(norm(), build.mlp(), norm(), 1.7)
    blocks = _decoder.Block(mixer, mlp), build.block()
    check(build, build.model(*blocks, norm=norm(), embedding_scale=0.5), run)


@pytest.mark.parametrize("run", SHORT_RUNS)
@pytest.mark.parametrize("form", ["dense", "int4"])
def test_a_residual_beyond_the_range_of_float16(build, form, run):
    block = build.block(mlp=build.branch(build.mlp(form), scale=2e5))
    check(build, build.model(block, build.block(), embedding_scale=1e5), run)


@pytest.mark.parametrize("tokens", [1, 37])
def test_embeddings_in_place_of_tokens(build, tokens):
    model = build.model(build.block(mlp=build.branch(build.mlp())), embedding_scale=9.0)
    state = build.state(model, [0, 0], tokens=[tokens] * 2)
    check_steps(model, state, [tokens] * 2, build.place(torch.randn(2, tokens, WIDTH)))


@pytest.mark.parametrize("token", [-1, VOCABULARY, 2**32])
def test_a_token_outside_the_vocabulary_spoils_only_its_sequence(build, token):
    model = build.model(build.block())
    state = build.state(model, [0, 0])
    expected = Reference(model, state).step()
    state.tokens[0, 0] = token
    scores = torch.zeros(2, VOCABULARY, device=build.device)
    _decoder.Step(_decoder.Decoder(model), state, scores=scores).run()
    assert scores[0].isnan().all()
    assert_rows_match(scores[1:], expected[1:], build.dtype, "scores")


# MLPs.


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize("form", ["dense", "int4"])
def test_mlp(build, form, run):
    check_body(build, build.mlp(form, paired=form != "dense"), run)


@pytest.mark.parametrize("run", SHORT_RUNS)
@pytest.mark.parametrize("form", ["dense", *FORMATS])
@each("inputs", {"joined": {}, "paired": {"paired": True}, "separate": {"joins": (1, 1)}})
def test_mlp_in_each_format(build, form, inputs, run):
    check_body(build, build.mlp(form, bias=True, **inputs), run, form=form)


@pytest.mark.parametrize("run", SHORT_RUNS)
@each("inputs", {"paired": {"paired": True}, "alternating": {"alternates": True}})
@each(
    "activation",
    {
        **{name: {"activation": name} for name in ("gelu", "gelu_tanh", "relu")},
        "clamped_swiglu": {"activation": "clamped_swiglu", "alpha": 1.702, "limit": 1.25},
    },
)
def test_activations(build, activation, inputs, run):
    check_body(build, build.mlp("int4", **activation, **inputs), run)


def test_a_prompt_of_more_rows_than_a_layer_takes_at_once(build):
    check_body(build, build.mlp("int4", joins=(1, 1)), ([0, 5], [300]))


# Attention.


@pytest.mark.parametrize("run", RUNS)
def test_attention(build, run):
    check_body(build, build.attention(), run)


@pytest.mark.parametrize("run", SHORT_RUNS)
@pytest.mark.parametrize("joins", [(3,), (1, 1, 1), (1, 2)], ids=str)
@pytest.mark.parametrize("form", ["dense", "int4", "act-order", "exl3"])
def test_attention_projections(build, form, joins, run):
    check_body(build, build.attention(form=form, joins=joins, bias=True), run, form=form)


@pytest.mark.parametrize("tokens", [1, 37])
@pytest.mark.parametrize(
    ("heads", "key_heads", "head_dim"),
    [
        *[(4, 2, size) for size in (32, 96, 128, 256)],
        *[(2 * group, 2, 64) for group in (1, 3, 4, 7, 8, 16)],
        (16, 1, 128),
        (8, 1, 256),
    ],
)
def test_attention_heads(build, heads, key_heads, head_dim, tokens):
    attention = build.attention(heads, key_heads, head_dim)
    check_body(build, attention, ([0, 21], [tokens] * 2), seen=100)


ATTENTION_SETTINGS = {
    "no-rotary": lambda build: {"rotary": None},
    "partial-rotary": lambda build: {"rotary": 1},
    "soft-cap": lambda build: {"soft_cap": 2.0},
    "sinks": lambda build: {"sinks": build.place(torch.tensor([6.0, -2, 4, 30]))},
    "query-norm": lambda build: {"query_norm": build.norm(64, epsilon=0.5)},
    "key-norm": lambda build: {"key_norm": build.norm(64, offset=1.0, dtype=torch.float32)},
    "gated": lambda build: {"gated": True},
    "window": lambda build: {"window": 24},
}


@pytest.mark.parametrize("tokens", [1, 37])
@pytest.mark.parametrize("names", [*ATTENTION_SETTINGS, "all"])
def test_attention_settings(build, names, tokens):
    fields = {}
    for name in ATTENTION_SETTINGS if names == "all" else [names]:
        fields |= ATTENTION_SETTINGS[name](build)
    state = {"seen": 300, "rotary": [64, 16], "shares_rotary": False}
    check_body(build, build.attention(**fields), ([0, 290], [tokens] * 2), **state)


@pytest.mark.parametrize("tokens", [[1] * 4, [37] * 4 + [1]], ids=["single", "chunks"])
@pytest.mark.parametrize(("window", "seen"), [(1, 0), (2, 62), (28, 0), (64, 126), (200, 1022)])
def test_a_window_in_a_cache_that_wraps(build, window, seen, tokens):
    check_body(build, build.attention(window=window), ([0, 2], tokens), seen=seen)


@pytest.mark.parametrize("tokens", [1, 37])
@pytest.mark.parametrize("seen", [62, 255, 1000, 4095])
def test_long_contexts(build, seen, tokens):
    check_body(build, build.attention(), ([0, seen - 5], [tokens] * 3), seen=seen)


@pytest.mark.parametrize("tokens", [1, 37])
@pytest.mark.parametrize(
    ("batch", "seen", "window"),
    [(1, 5, 0), (1, 129, 0), (1, 3001, 0), (5, 2047, 0), (20, 700, 0), (2, 3001, 1000)],
)
def test_every_visible_key_counts_once(build, batch, seen, window, tokens):
    """Keys weigh the same, and each value nearly cancels the one before. So one more or fewer
    among thousands changes the sum by its own size."""
    attention = build.attention(window=window, scale=2.0**-40)
    block = build.block(mixer=build.branch(attention, scale=16.0 * seen))
    model = build.model(block, build.block())
    starts = [sequence * 97 % seen for sequence in range(batch)]
    state = build.state(model, starts, seen=seen, tokens=[tokens])
    values = state.caches[0].values
    levels = build.place(torch.randint(-4, 5, values.shape))
    values.copy_((levels - levels.roll(1, 2)).where(values.isfinite(), math.nan))
    check_steps(model, state, [tokens])


@pytest.mark.parametrize("tokens", [1, 37])
def test_sequences_of_different_lengths(build, tokens):
    model = build.model_of(build.attention())
    state = build.state(model, [0, 3, 0], seen=300, tokens=[tokens] * 2)
    state.lengths.copy_(torch.tensor([300, 64, 0]))
    check_steps(model, state, [tokens] * 2)


# The delta rule.


@pytest.mark.parametrize("run", RUNS)
def test_delta_rule(build, run):
    check_body(build, build.delta_rule(), run)


@pytest.mark.parametrize("run", SHORT_RUNS)
@each(
    "shape",
    {
        "128x128": {"key_heads": 1, "value_heads": 2, "key_dim": 128, "value_dim": 128},
        "32x16": {"key_heads": 4, "value_heads": 4, "key_dim": 32, "value_dim": 16},
        "96x48": {"key_heads": 1, "value_heads": 4, "key_dim": 96, "value_dim": 48},
        "two-taps": {"taps": 2},
        "separate": {"joins": (1, 1, 1, 1)},
        "pairs": {"joins": (2, 2)},
    },
)
def test_delta_rule_shapes(build, shape, run):
    check_body(build, build.delta_rule(**shape), run)


# Experts.


@pytest.mark.parametrize("run", RUNS)
def test_experts(build, run):
    check_body(build, build.mixture(paired=True), run)


@pytest.mark.parametrize("run", SHORT_RUNS)
@each(
    "settings",
    {
        "softmax-over-all": {"renormalizes": False},
        "one-of-8": {"top_k": 1, "renormalizes": False},
        "all-of-4": {"experts": 4, "top_k": 4},
        "8-of-128": {"experts": 128, "top_k": 8, "form": "mxfp4"},
        "6-of-60": {"experts": 60, "top_k": 6, "form": "mxfp4", "renormalizes": False},
        "separate": {"joins": (1, 1), "bias": True},
        **{form: {"form": form} for form in ("act-order", "fp8", "exl3")},
        "gpt-oss": {"form": "mxfp4", "bias": True, "alternates": True, "top_k": 4}
        | {"activation": "clamped_swiglu", "alpha": 1.702, "limit": 1.25},
    },
)
def test_expert_settings(build, settings, run):
    check_body(build, build.mixture(**settings), run, form=settings.get("form"))


@pytest.mark.parametrize("run", SHORT_RUNS)
@pytest.mark.parametrize("gated", [False, True], ids=["plain", "gated"])
def test_a_shared_expert(build, gated, run):
    shared = {"shared": build.mlp("int4"), "shared_gate": build.matrix(WIDTH, 1) if gated else None}
    check_body(build, dataclasses.replace(build.mixture(), **shared), run)


@pytest.mark.parametrize("run", SHORT_RUNS)
def test_of_equal_experts_the_first_is_chosen(build, run):
    mixture = build.mixture(top_k=3)
    mixture.router.weight[4:] = mixture.router.weight[:4]
    check_body(build, mixture, run)


def test_many_tokens_for_each_expert(build):
    check_body(build, build.mixture(experts=4), ([0, 5], [300]))


# Experts that differ in format.

ALIKE = ["int4"] * 8
THIRDS = ["int4", "int8", "int4", "int3", "int8", "int4", "int4", "int8"]
HALVES = ["fp8"] * 3 + ["int4"] * 4 + ["fp8"]
TRANSFORMED = ["exl3", "int4", "act-order", "exl3", "mxfp4", "exl3", "act-order", "int4"]


@pytest.mark.parametrize("run", RUNS)
@each("forms", {"gate-up": (THIRDS, ALIKE), "down": (ALIKE, THIRDS), "both": (THIRDS, HALVES)})
def test_mixed_experts(build, forms, run):
    check_body(build, build.mixed_mixture(forms[0], down=forms[1]), run)


@pytest.mark.parametrize("run", SHORT_RUNS)
@each(
    "settings",
    {
        "biases": {"biased": FORMATS},
        "some-biases": {"biased": ["int8", "fp8"]},
        "all-of-8": {"top_k": 8},
        "only-gate": {"inner": [THIRDS, ALIKE], "down": ALIKE},
        "only-up": {"inner": [ALIKE, THIRDS], "down": ALIKE},
        "gate-and-up-apart": {"inner": [HALVES, THIRDS], "biased": FORMATS},
        "transforms": {"inner": [TRANSFORMED], "down": TRANSFORMED[::-1], "biased": FORMATS},
        # A GPU leaves so few routes unsorted for the large stack, but not for the small one.
        "4-of-40": {"inner": [["mxfp4"] * 37 + ["int8"] * 3], "down": HALVES * 5, "top_k": 4},
        "gpt-oss": {"alternates": True, "biased": FORMATS}
        | {"activation": "clamped_swiglu", "alpha": 1.702, "limit": 1.25},
    },
)
def test_mixed_expert_settings(build, settings, run):
    settings = {"inner": [THIRDS], "down": HALVES} | settings
    form = "exl3" if "exl3" in settings["down"] else None
    check_body(build, build.mixed_mixture(*settings.pop("inner"), **settings), run, form=form)


@pytest.mark.parametrize("run", SHORT_RUNS)
def test_mixed_experts_beside_a_shared_one(build, run):
    shared = {"shared": build.mlp("int4", paired=True), "shared_gate": build.matrix(WIDTH, 1)}
    check_body(build, dataclasses.replace(build.mixed_mixture(THIRDS, down=HALVES), **shared), run)


def test_many_tokens_for_each_of_mixed_experts(build):
    check_body(build, build.mixed_mixture(THIRDS[:4], down=HALVES[:4]), ([0, 5], [300]))


def test_on_a_cpu_mixed_experts_take_no_more_stages():
    build = Builder("cpu", torch.float32)

    def stages(inner, down):
        model = build.model_of(build.mixed_mixture(inner, down=down))
        return _decoder.Step(_decoder.Decoder(model), build.state(model)).describe()

    assert stages(THIRDS, HALVES) == stages(ALIKE, ALIKE)


def test_mixed_stacks_that_do_not_fit_are_refused():
    build = Builder("cpu", torch.float32)
    mixture = build.mixed_mixture(THIRDS, down=HALVES)
    down, narrow = mixture.experts.output, build.matrix(256, WIDTH, "int4", experts=4)
    for change, message in [
        ({"stacks": down.stacks[:1]}, "has 4 experts, but the router has 8"),
        ({"stacks": (down.stacks[0], narrow)}, r"stacks\[1\] is \[256, 256\], but must be"),
        ({"stacks": (build.matrix(128, WIDTH, "int4"),)}, "must be a stack of experts"),
        ({"places": down.places[:1]}, r"places is .*\[1, 9\], but must be .*\[2, 9\]"),
        ({"places": down.places.where(down.places != 3, 4)}, "has a place in none of its 2 stacks"),
    ]:
        experts = dataclasses.replace(mixture.experts, output=dataclasses.replace(down, **change))
        model = build.model_of(dataclasses.replace(mixture, experts=experts))
        with pytest.raises(bitkiln.Error, match=message):
            _decoder.Step(_decoder.Decoder(model), build.state(model)).run()


# Whole models.


def hybrid_model(build):
    mixers = [
        build.attention(form="int4", window=24),
        build.delta_rule(),
        build.attention(form="int4", rotary=None),
    ]
    mlps = [build.mlp("int4", paired=True), build.mlp(), build.mixture(experts=4, top_k=4)]
    branches = [[build.branch(body, scale=0.5) for body in part] for part in (mixers, mlps)]
    return build.model(*map(_decoder.Block, *branches))


@pytest.mark.parametrize("run", RUNS)
def test_blocks_of_every_kind(build, run):
    check(build, hybrid_model(build), run)


def test_the_same_steps_give_the_same_bits(build):
    model, results = hybrid_model(build), []
    for _ in range(3):
        torch.manual_seed(1)
        results.append(check(build, model, ([0, 45], [37, 1]), seen=500))
    assert all(torch.equal(scores, results[0]) for scores in results)


def test_steps_continue_from_the_tokens_that_they_sample(build):
    model = hybrid_model(build)
    state = build.state(model, [0, 4], tokens=[37] + [1] * 6)
    decoder, reference = _decoder.Decoder(model), Reference(model, state)
    scores = torch.empty(2, VOCABULARY, device=build.device)
    _decoder.Step(decoder, state, 37).run()
    reference.step(37)
    step = _decoder.Step(decoder, state, scores=scores, sampler=_decoder.Sampler())
    assert step.describe().strip()
    for slot in range(38, 44):
        step.run()
        assert_rows_match(scores, reference.step(), build.dtype, f"scores for slot {slot}")
        assert torch.equal(state.tokens[:, slot], scores.argmax(1))
        reference.tokens[:, slot] = scores.argmax(1).cpu()
