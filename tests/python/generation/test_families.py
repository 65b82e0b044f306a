"""Each family in the table computes what Transformers' own code does, with each of its settings."""

import dataclasses
import importlib
import inspect
import re

import pytest
import torch
import transformers

import bitkiln
from bitkiln.integrations.transformers.generation import _families, _lean_model, _lean_rotary
from generating import (
    GRAPH,
    NATIVE,
    ORDINARY,
    as_on_a_gpu,  # noqa: F401
    assert_as_transformers,
    assert_close,
    assert_continues,
    following,
    generate,
    ordinary,
    padded,
)
from layers import exl3
from models import placement, read_tensors, rewrite, write_pair

SIZES = {
    "vocab_size": 96,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "rms_norm_eps": 1e-3,
    "initializer_range": 0.1,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 5}
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 16,
}


def rope(kind="default", **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 100.0, **settings}}


def longrope(limit, angles=16, **settings):
    factors = {"short_factor": [1.1] * angles, "long_factor": [1.0 + i for i in range(angles)]}
    original = {"original_max_position_embeddings": limit}
    return rope("longrope", **factors, **original, **settings) | original


ORIGINAL = {"factor": 4.0, "original_max_position_embeddings": 16}
MROPE = rope(mrope_section=[6, 5, 5])
HYBRID_ROPE = rope(mrope_section=[2, 1, 1], partial_rotary_factor=0.25)
CASES = {
    "llama": ("llama", {}),
    "llama, biases": ("llama", {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"}),
    "llama, tied": ("llama", {"tie_word_embeddings": True, "head_dim": 48, "hidden_act": "relu"}),
    "llama, one key head": ("llama", {"num_key_value_heads": 1} | rope("linear", factor=3.0)),
    "llama3": ("llama", rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **ORIGINAL)),
    "yarn": ("llama", rope("yarn", **ORIGINAL) | {"max_position_embeddings": 64}),
    "dynamic": ("llama", rope("dynamic", factor=4.0) | {"max_position_embeddings": 14}),
    "longrope": ("llama", longrope(14, factor=4.0) | {"max_position_embeddings": 56}),
    "mistral": ("mistral", {"sliding_window": 5}),
    "mistral, no window": ("mistral", {"sliding_window": None, "num_key_value_heads": 4}),
    "ministral": ("ministral", MIXED),
    "mixtral": ("mixtral", {"num_local_experts": 4, "sliding_window": 5}),
    "phi3": ("phi3", {"sliding_window": 5, "resid_pdrop": 0.5} | rope(partial_rotary_factor=0.5)),
    "granite": (
        "granite",
        {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "attention_bias": True}
        | {"attention_multiplier": 0.1, "logits_scaling": 4.0, "mlp_bias": True},
    ),
    "qwen2": ("qwen2", QWEN_WINDOW),
    "qwen3": ("qwen3", QWEN_WINDOW | {"attention_bias": True}),
    "qwen3_moe": ("qwen3_moe", EXPERTS | QWEN_WINDOW | {"mlp_only_layers": [0]}),
    "qwen3_moe, normalized": ("qwen3_moe", EXPERTS | {"norm_topk_prob": True}),
    "qwen3_5": ("qwen3_5_text", HYBRID | HYBRID_ROPE | {"attention_bias": True}),
    "qwen3_5_moe": (
        "qwen3_5_moe_text",
        HYBRID
        | HYBRID_ROPE
        | EXPERTS
        | {"shared_expert_intermediate_size": 64, "linear_conv_kernel_dim": 3},
    ),
    "gemma2": (
        "gemma2",
        MIXED
        | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 2.0}
        | {"query_pre_attn_scalar": 20, "attention_bias": True},
    ),
    "gemma2, no caps": (
        "gemma2",
        {"attn_logit_softcapping": None, "final_logit_softcapping": None},
    ),
    "gemma3": (
        "gemma3_text",
        MIXED
        | {"final_logit_softcapping": 2.0, "attn_logit_softcapping": 1.5}
        | {
            "rope_parameters": {
                "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
                "full_attention": {"rope_type": "linear", "rope_theta": 900.0, "factor": 8.0},
            }
        },
    ),
}


def store_experts_apart(directory, dense):
    """As quantizers store them."""
    tensors = {key: value for key, value in read_tensors(directory).items() if "experts" not in key}
    for name, stack in dense.named_modules():
        for index in range(stack.num_experts) if name.endswith("experts") else ():
            matrices = *stack.gate_up_proj.data[index].chunk(2), stack.down_proj.data[index]
            for role, matrix in zip(("gate", "up", "down"), matrices, strict=True):
                tensors[f"{name}.{index}.{role}_proj.weight"] = matrix
    rewrite(directory, tensors)


def load(directory, config, device, auto=transformers.AutoModelForCausalLM, **keywords):
    """A model with every vector random, rounded as it loads."""
    dense = auto.from_config(config)
    for parameter in dense.parameters():
        if parameter.ndim == 1:
            parameter.data.add_(torch.randn_like(parameter), alpha=0.2)
    dense.save_pretrained(directory)
    if config.model_type == "qwen3_vl_moe":
        store_experts_apart(directory, dense)
    settings = {"group_size": 32} | keywords.pop("quantize", {})
    return bitkiln.from_pretrained(directory, quantize=settings, **placement(device), **keywords)


def text_model(directory, model_type, settings, device, **keywords):
    config = transformers.AutoConfig.for_model(model_type, **SIZES | settings)
    return load(directory, config, device, **keywords)


def check(model, way):
    inputs = padded(model.device)
    ours, theirs = assert_as_transformers(model, way, **inputs)
    assert_continues(model, way, ours, theirs, inputs["attention_mask"])


@pytest.mark.parametrize(
    ("case", "length", "way"),
    [("llama", 30, NATIVE), ("longrope", 12, NATIVE), ("longrope", 30, ORDINARY)],
)
def test_a_prompt_in_chunks_gets_the_angles_of_its_chunks(tmp_path, device, case, length, way):
    model = text_model(tmp_path, *CASES[case], device)
    assert_as_transformers(model, way, **padded(device, (length, 5)), prefill_chunk_size=7)


@pytest.mark.parametrize("case", CASES)
def test_a_family(tmp_path, device, case):
    eager = {"attn_implementation": "eager"} if case == "gemma2" else {}
    model = text_model(tmp_path, *CASES[case], device, **eager)
    if case == "dynamic":  # The module remembers the longest text, so both must start afresh.
        assert_as_transformers(model, NATIVE, **padded(device))
    else:
        check(model, NATIVE)


@pytest.mark.parametrize("keywords", [{"fuse": False}, {"quantize": {"lm_head": True, "bits": 3}}])
def test_layers_of_other_kinds(tmp_path, device, keywords):
    check(text_model(tmp_path, "qwen2", {}, device, **keywords), NATIVE)


@pytest.mark.usefixtures("as_on_a_gpu")
@pytest.mark.parametrize(("case", "way"), [("qwen3_5", NATIVE), ("lfm2", GRAPH)])
def test_a_recurrent_state_stops_at_the_end_token(tmp_path, device, case, way):
    model = text_model(tmp_path, *(CASES | OTHER_CASES)[case], device)
    inputs = padded(device, (6,)) | {"max_new_tokens": 9, "return_dict_in_generate": True}
    text = generate(model, way, **inputs, eos_token_id=None).sequences
    inputs |= {"eos_token_id": int(text[0, 9]), "logits_processor": following(text)}
    ours, theirs = generate(model, way, **inputs), ordinary(model, **inputs)
    assert_continues(model, way, ours, theirs, inputs["attention_mask"])


# Each case has its bits by pattern, and the number of stacks of each projection.
MIXED_EXPERTS = {
    "gate and up": ("qwen3_moe", {r"experts\.[13]\.(gate|up)": 8}, [2, 1]),
    "down": ("qwen3_moe", {r"experts\.0\.down": 3}, [1, 2]),
    "both, and a shared expert": (
        "qwen3_5_moe",
        {r"experts\.1\.(gate|up)": 8, r"experts\.2\.(gate|up)": 3, r"experts\.[01]\.down": 2},
        [3, 2],
    ),
    "one gate": ("qwen3_moe, normalized", {r"experts\.2\.gate": 8}, [2, 1, 1]),
    "every up": ("qwen3_moe, normalized", {r"experts\.\d\.up": 8}, [1, 1, 1]),
    "gates and ups": ("qwen3_moe", {r"experts\.(0\.gate|[01]\.up|3\.down)": 8}, [2, 2, 2]),
}


def stack_counts(model):
    projections = model.model.layers[-1].mlp.experts.stacks.values()
    return [len(getattr(each, "stacks", [each])) for each in projections]


def with_mixed_experts(directory, case, device, **keywords):
    family, bits, counts = MIXED_EXPERTS[case]
    quantize = {"overrides": {pattern: {"bits": count} for pattern, count in bits.items()}}
    model = text_model(directory, *CASES[family], device, quantize=quantize, **keywords)
    assert stack_counts(model) == counts
    return model


@pytest.mark.parametrize("case", MIXED_EXPERTS)
def test_mixed_experts(tmp_path, device, case):
    model = with_mixed_experts(tmp_path, case, device)
    check(model, NATIVE)
    assert_as_transformers(model, NATIVE, **padded(device, (1,)))


def test_mixed_experts_of_exl3(tmp_path, device):
    def make(name, k, n):
        return exl3(k, n, 2 + sum(name.encode()) % 3)

    quantized, _ = write_pair(tmp_path, "qwen3_moe", make, num_key_value_heads=4)
    model = bitkiln.from_pretrained(quantized, **placement(device))
    assert stack_counts(model) == [3, 3, 3]
    check(model, NATIVE)


@pytest.mark.parametrize(
    ("pattern", "counts"), [(r"experts\.1\.", [2, 2]), (r"experts\.1\.(gate|down)", [2, 1, 2])]
)
def test_mixed_experts_with_biases(tmp_path, device, pattern, counts):
    config = transformers.AutoConfig.for_model("gpt_oss", **SIZES, num_local_experts=6)
    model = load(tmp_path, config, device, quantize={"overrides": {pattern: {"bits": 8}}})
    assert stack_counts(model) == counts
    for stack in model.modules():
        if isinstance(stack, bitkiln.Experts):
            stack.bias.data.normal_(0, 0.3)
    check(model, NATIVE)


@pytest.mark.usefixtures("as_on_a_gpu")
def test_mixed_experts_that_the_decoder_cannot_serve_take_the_next_way(tmp_path, device):
    model = with_mixed_experts(tmp_path, "down", device, batch_invariant=True)
    check(model, GRAPH)
    assert "the layers are batch invariant" in bitkiln.explain(model)
    model = with_mixed_experts(tmp_path, "down", device)
    model.model.layers[1].mlp.experts.down.stacks[1].register_forward_hook(lambda *_: None)
    generate(model, ORDINARY, **padded(device), max_new_tokens=2)
    assert "experts.down.stacks.1 has a hook" in bitkiln.explain(model)


def test_gpt_oss(tmp_path, device):
    quantized, _ = write_pair(tmp_path, "gpt_oss", lambda *_: None, sliding_window=5)
    model = bitkiln.from_pretrained(quantized, **placement(device))
    for layer in model.model.layers:
        layer.self_attn.sinks.data.normal_(2, 1)
        layer.mlp.experts.activation.limit = 0.5
    check(model, NATIVE)


@pytest.mark.parametrize("lengths", [(9, 4), (14, 3), (20, 17)])
def test_phi3_computes_the_text_again_as_it_becomes_long(tmp_path, device, lengths):
    model = text_model(tmp_path, "phi3", longrope(14) | {"max_position_embeddings": 56}, device)
    inputs = padded(device, lengths)
    settings = {"return_dict_in_generate": True, "output_logits": True, "eos_token_id": None}
    ours = generate(model, NATIVE, **inputs, max_new_tokens=9, **settings)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 9), value=1)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    for stop, logits in enumerate(ours.logits, max(lengths)):
        with torch.no_grad():
            whole = model(ours.sequences[:, :stop], mask[:, :stop], positions[:, :stop])
        assert_close(logits, whole.logits[:, -1], model)


TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
SQUARES = TOWER | {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
PATCHES = {"depth": 1, "num_heads": 2, "patch_size": 2, "intermediate_size": 32}
QWEN_TOWER = PATCHES | {"hidden_size": 32, "out_hidden_size": 128}
QWEN3_TOWER = QWEN_TOWER | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
VISION = {
    "llava": ({"model_type": "llama"}, SQUARES | {"model_type": "clip_vision_model"}),
    "mistral3": ({"model_type": "mistral"}, SQUARES | {"model_type": "pixtral", "head_dim": 16}),
    "gemma3": (MIXED | {"final_logit_softcapping": 2.0}, SQUARES),
    "qwen2_vl": (MROPE, PATCHES | {"embed_dim": 32, "hidden_size": 128}),
    "qwen2_5_vl": (MROPE | QWEN_WINDOW, QWEN_TOWER | {"window_size": 8}),
    "qwen3_vl": (MROPE, QWEN3_TOWER),
    "qwen3_vl_moe": (MROPE | EXPERTS, QWEN3_TOWER),
    "qwen3_5": (HYBRID | HYBRID_ROPE, QWEN3_TOWER),
    "qwen3_5_moe": (CASES["qwen3_5_moe"][1], QWEN3_TOWER),
}
IMAGE_TOKEN = 95


@pytest.mark.parametrize("model_type", VISION)
def test_a_model_with_vision(tmp_path, device, model_type):
    text, vision = VISION[model_type]
    is_qwen = model_type.startswith("qwen")
    settings = {"image_token_id" if is_qwen else "image_token_index": IMAGE_TOKEN}
    settings |= {"mm_tokens_per_image": 4, "spatial_merge_size": 1, "vision_feature_layer": -1}
    config = transformers.AutoConfig.for_model(
        model_type, text_config=SIZES | text, vision_config=vision, **settings
    )
    model = load(tmp_path, config, device, transformers.AutoModelForImageTextToText)
    inputs = padded(device, (9, 7))
    assert_as_transformers(model, NATIVE, 6, **inputs)

    inputs["input_ids"][:, 3:7] = IMAGE_TOKEN
    is_image = (inputs["input_ids"] == IMAGE_TOKEN).long()
    shape = (32, 24) if is_qwen else (2, 3, 8, 8)
    inputs["pixel_values"] = torch.randn(shape).to(device, model.dtype)
    if is_qwen:
        inputs["image_grid_thw"] = torch.tensor([[1, 4, 4]] * 2, device=device)
        inputs["mm_token_type_ids"] = is_image
    elif model_type == "gemma3":
        inputs["token_type_ids"] = is_image
    elif model_type == "mistral3":
        inputs["image_sizes"] = torch.tensor([[8, 8]] * 2, device=device)
    assert_as_transformers(model, NATIVE, 6, **inputs)


def test_every_setting_of_every_family_is_known():
    general = {field.name for field in dataclasses.fields(transformers.PreTrainedConfig)}
    model_types = {"gpt_oss", *(model_type for model_type, _ in CASES.values())}
    for model_type in model_types | {f"{name}_text" for name in VISION if "_vl" in name}:
        names = {f.name for f in dataclasses.fields(transformers.CONFIG_MAPPING[model_type])}
        assert names - general <= _families.KNOWN_SETTINGS


def test_a_setting_that_is_not_known_takes_the_next_way(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "bitkiln.integrations.transformers.generation._description.KNOWN_SETTINGS",
        _families.KNOWN_SETTINGS - {"mlp_bias"},
    )
    assert NATIVE in bitkiln.explain(text_model(tmp_path, "llama", {}, "cpu"))
    assert "mlp_bias" in bitkiln.explain(text_model(tmp_path, "llama", {"mlp_bias": True}, "cpu"))


OTHER_CASES = {
    "activation": ("llama", {"hidden_act": "mish"}),
    "cohere2": ("cohere2", MIXED),
    "olmo2": ("olmo2", {}),
    "smollm3": ("smollm3", {"no_rope_layers": [1, 0]}),
    "starcoder2": ("starcoder2", {"sliding_window": 5}),
    "qwen2_moe": ("qwen2_moe", EXPERTS | {"shared_expert_intermediate_size": 64}),
    "lfm2": ("lfm2", {"layer_types": ["conv", "full_attention"]}),
}


@pytest.mark.usefixtures("as_on_a_gpu")
@pytest.mark.parametrize("case", OTHER_CASES)
def test_another_family_runs_its_own_forward(tmp_path, device, case):
    check(text_model(tmp_path, *OTHER_CASES[case], device), GRAPH)


@pytest.mark.usefixtures("as_on_a_gpu")
@pytest.mark.parametrize("case", ["mistral", "gemma2", "gemma3", "mixtral"])
def test_batch_invariant_layers_run_in_the_models_own_forward(tmp_path, device, case):
    check(text_model(tmp_path, *CASES[case], device, batch_invariant=True), GRAPH)


@pytest.mark.usefixtures("as_on_a_gpu")
def test_a_graph_cannot_follow_a_rotary_embedding_that_changes(tmp_path):
    model = text_model(tmp_path, *CASES["dynamic"], "cpu", batch_invariant=True)
    generate(model, ORDINARY, **padded("cpu"), max_new_tokens=2)
    assert "dynamic rotary" in bitkiln.explain(model)


def code_of(name, suffix):
    families = {n.replace("_", ""): n for n in dir(transformers.models) if n[0] != "_"}
    family = name.lower().removesuffix(suffix).removesuffix("text").replace("_", "")
    package = families[family.replace("hunyuan", "hunyuanv1").removesuffix("v1")]
    return importlib.import_module(f"transformers.models.{package}.modeling_{package}")


def test_the_plain_rotary_embeddings_are_plain():
    arguments = torch.randn(2, 4, 1, 16), torch.randn(2, 2, 1, 16), *torch.randn(2, 2, 1, 16)
    for name in _lean_rotary.PLAIN_ROTARY:
        code = code_of(name, "attention")
        source = inspect.getsource(getattr(code, name).forward)
        assert re.search(r"apply_rotary_pos_emb\(\w+, \w+, cos, sin\)", source), name
        expected = code.apply_rotary_pos_emb(*arguments)
        torch.testing.assert_close(_lean_rotary.rotate(*arguments), expected, msg=name)


def test_the_plain_norms_are_plain():
    x = torch.randn(2, 3, 16)
    for name in _lean_model.PLAIN_NORMS:
        norm = getattr(code_of(name, "rmsnorm"), name)(16, eps=0.3)
        torch.nn.init.normal_(norm.weight)
        torch.testing.assert_close(_lean_model.lean_twin(norm)(x), norm(x))
