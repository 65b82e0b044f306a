"""A fused layer is a layer like any other, and its block makes the one wide multiplication."""

import ast
import copy
import functools
import pickle
import re
from pathlib import Path

import pytest
import torch
import transformers

import bitkiln
from bitkiln.integrations.transformers.generation._fused_blocks import FUSABLE_CHILDREN
from layers import activations, assert_matches, relative_error
from models import logits, placement, write_pair

FUSED_PRODUCTS, PLAIN_PRODUCTS = 8, 14


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    settings = {"attention_bias": True, "mlp_bias": True}
    return write_pair(tmp_path_factory.mktemp("fusion"), "llama", **settings)[0]


def products_of(model):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        logits(model)
    return sum(event.name == "bitkiln::linear" for event in profile.events())


@pytest.mark.parametrize("name", ["self_attn.q", "self_attn.v", "mlp.gate", "mlp.up"])
def test_a_part_returns_a_tensor_of_its_own(checkpoint, device, name):
    block = bitkiln.from_pretrained(checkpoint, **placement(device)).model.layers[0]
    layer, x = block.get_submodule(f"{name}_proj"), activations(3, 128, device=device)
    with torch.inference_mode():
        x = x.clone()
        for change in (lambda: None, lambda: x.mul_(2), lambda: x.data.add_(1)):
            block.self_attn.k_proj(x), block.mlp.gate_proj(x)
            change()
            y = layer(x)
            assert_matches(y, x.double() @ layer.dequantize().double().T + layer.bias)
            assert y.is_contiguous()
            assert y.untyped_storage().nbytes() == y.nbytes
            y.zero_()


def test_parts_have_separate_backward_passes(checkpoint):
    attention = bitkiln.from_pretrained(checkpoint).model.layers[0].self_attn
    layers = attention.q_proj, attention.k_proj
    x = torch.randn(3, 128, requires_grad=True)
    attention.v_proj.bias.requires_grad_()
    for layer, y in [(layer, layer(x)) for layer in layers]:
        x.grad = None
        y.mul_(2).sum().backward()
        assert_matches(x.grad, 2 * layer.dequantize().double().sum(0).expand(3, -1))
    assert attention.v_proj.bias.grad is None


def zero_half(_module, arguments):
    arguments[0][..., :64] = 0


def replace_keys(block):
    torch.manual_seed(1)
    block.self_attn.k_proj = torch.nn.Linear(128, 64)


def swap_keys_and_values(block):
    attention = block.self_attn
    attention.k_proj, attention.v_proj = attention.v_proj, attention.k_proj


def override_forward(block):
    plain = block.mlp.up_proj.forward
    block.mlp.up_proj.forward = lambda x: plain(x) * 3


EDITS = {
    "input hook": lambda block: block.self_attn.v_proj.register_forward_pre_hook(zero_half),
    "output hook": lambda block: block.mlp.up_proj.register_forward_hook(lambda _, x, y: y * 3),
    "later hook": lambda block: block.mlp.act_fn.register_forward_pre_hook(
        lambda _, arguments: arguments[0].view(-1).mul_(3).view_as(arguments[0])
    ),
    "replacement": replace_keys,
    "swap": swap_keys_and_values,
    "forward": override_forward,
    "bias": lambda block: block.mlp.up_proj.bias.data.add_(1),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_block_computes_as_an_unfused_one(checkpoint, edit):
    results = []
    for fuse in (True, False):
        model = bitkiln.from_pretrained(checkpoint, fuse=fuse)
        before = logits(model)
        EDITS[edit](model.model.layers[0])
        with torch.inference_mode():
            results.append(logits(model))
    assert relative_error(*results) < 1e-5
    assert relative_error(results[0], before) > 1e-2


def test_a_global_hook_sees_every_part(checkpoint):
    model, seen = bitkiln.from_pretrained(checkpoint), []
    with torch.nn.modules.module.register_module_forward_hook(lambda m, *_: seen.append(m)):
        logits(model)
    assert sum(isinstance(module, bitkiln.Linear) for module in seen) == PLAIN_PRODUCTS


def test_an_attention_function_can_keep_notes_on_its_module(checkpoint):
    def noting(module, *arguments, **keywords):
        module.note = notes[module] = module.layer_idx
        return transformers.AttentionInterface()["sdpa"](module, *arguments, **keywords)

    transformers.AttentionInterface.register("noting", noting)
    model, notes = bitkiln.from_pretrained(checkpoint, attn_implementation="noting"), {}
    logits(model)
    last = model.model.layers[1].self_attn
    assert (last.note, notes[last]) == (1, 1)


def test_copies_and_adapters_stay_fused(checkpoint):
    peft = pytest.importorskip("peft")
    settings = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    models = [copy.deepcopy(bitkiln.from_pretrained(checkpoint, fuse=f)) for f in (True, False)]
    for index, model in enumerate(models):
        torch.manual_seed(1)
        models[index] = peft.get_peft_model(model, copy.deepcopy(settings)).eval()
    assert [products_of(model) for model in models] == [FUSED_PRODUCTS, PLAIN_PRODUCTS]
    assert relative_error(*map(logits, models)) < 1e-5


def test_transformers_own_classes_return(checkpoint):
    model = bitkiln.from_pretrained(checkpoint)
    own = transformers.models.llama.modeling_llama.LlamaMLP
    assert type(pickle.loads(pickle.dumps(model.model.layers[0])).mlp) is own
    assert type(model.dequantize().model.layers[0].mlp) is own


@functools.cache
def classes_of_transformers():
    """The source of each class in the table, found without importing its module."""
    wanted = re.compile(rf"(?ms)^class ({'|'.join(FUSABLE_CHILDREN)})\(.*?(?=^\S)")
    files = Path(transformers.__file__).parent.glob("models/*/modeling_*.py")
    return [(m[1], m[0]) for file in files for m in wanted.finditer(file.read_text())]


def test_each_block_in_the_table_gives_its_input_to_those_children():
    assert {name for name, _ in classes_of_transformers()} == set(FUSABLE_CHILDREN)
    for name, source in classes_of_transformers():
        (forward,) = (n for n in ast.parse(source).body[0].body if vars(n).get("name") == "forward")
        x, text = forward.args.args[1].arg, ast.unparse(forward)
        for child in FUSABLE_CHILDREN[name]:
            assert text.count(f"self.{child}") == text.count(f"self.{child}({x})") == 1, name
        calls = [text.index(f"self.{child}") for child in FUSABLE_CHILDREN[name]]
        between = text[min(calls) : max(calls)]
        assert not re.search(rf"\b{x}(\[.*\])? \S?= |\b{x}\.\w+_\(", between), name
        assert "super(" not in text, name
