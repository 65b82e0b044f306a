"""`bitkiln warm` covers the native decoder, which it describes without loading the model."""

import dataclasses
import os
import re
import subprocess
import sys

import pytest
import torch

import bitkiln
from bitkiln._binding import machine
from bitkiln._binding.decoder import Matrix
from bitkiln._binding.layer_type import LayerType
from bitkiln.integrations.transformers._outlines import model_outlines
from bitkiln.integrations.transformers._request import Request
from bitkiln.integrations.transformers.generation._description import describe
from layers import gptq
from models import write_pair

FAMILIES = {
    "qwen2": {},
    "gemma3_text": {"layer_types": ["sliding_attention", "full_attention"]},
    "qwen3_moe": {},
    "gpt_oss": {},
    "mixed_experts": {},
}
WIDE_EXPERTS = r".*experts\.(1\.(gate|up)|[02]\.down)_proj"


def mixed(name, k, n):
    return gptq(k, n, 8 if re.match(WIDE_EXPERTS, name) else 4)


def write(directory, family):
    if family == "mixed_experts":
        config = gptq().config | {"dynamic": {WIDE_EXPERTS: {"bits": 8}}}
        return write_pair(directory, "qwen3_moe", mixed, config)[0]
    make = (lambda *_: None) if family == "gpt_oss" else (lambda _, k, n: gptq(k, n))
    return write_pair(directory, family, make, **FAMILIES[family])[0]


def shapes_of(value):
    """A description without what differs between devices."""
    if isinstance(value, Matrix) and value.layer_type is not None:
        layer_type = LayerType.with_id(value.layer_type)
        return (
            layer_type.out_features,
            layer_type.in_features,
            value.weight.ndim,
            shapes_of(value.bias),
        )
    if dataclasses.is_dataclass(value):
        return shapes_of(tuple(vars(value).values()))
    if isinstance(value, tuple):
        return [shapes_of(each) for each in value]
    return round(value, 5) if isinstance(value, float) else getattr(value, "shape", value)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_outline_is_described_as_the_model_is(tmp_path, family):
    directory, models = write(tmp_path, family), []
    list(model_outlines(bitkiln.Checkpoint(directory), Request(), models))
    outline, loaded = describe(*models), describe(bitkiln.from_pretrained(directory))
    assert shapes_of(outline.model) == shapes_of(loaded.model)
    tables = loaded.rotary.rows(torch.zeros(1, 1))
    assert outline.rotary.widths == [table.shape[-1] for table in tables]


def one_symmetric(name, k, n):
    """Expert 0 needs no table of zero points, and gets one to share the others' stack."""
    stored = gptq(k, n)
    if ".experts.0." in name:
        stored.tensors["qzeros"].fill_(0x77777777)
    return stored


@pytest.mark.parametrize("is_mixed", [True, False])
def test_the_outlines_have_the_layout_of_every_stack(tmp_path, is_mixed):
    if is_mixed:
        directory = write(tmp_path, "mixed_experts")
    else:
        directory, _ = write_pair(tmp_path, "qwen3_moe", one_symmetric)
    outlines = model_outlines(bitkiln.Checkpoint(directory), Request())
    warmed = [LayerType.of(w, "cuda", use.options).id for w, use in outlines if use.is_expert]
    modules = bitkiln.from_pretrained(directory).modules()
    stacks = [module for module in modules if isinstance(module, bitkiln.Experts)]
    assert len(stacks) == (8 if is_mixed else 4)
    assert sorted(warmed) == sorted(
        LayerType.of(next(stack._weights()), "cuda", stack._options).id for stack in stacks
    )


_GENERATE = """
import sys, torch, bitkiln
model = bitkiln.from_pretrained(sys.argv[1], device_map="cuda", dtype=torch.bfloat16)
for batch, length in ((1, 1), (1, 7), (3, 300), (16, 20), (40, 3), (1, 2000)):
    for samples in (False, True):
        prompt = torch.ones(batch, length, dtype=torch.long, device="cuda")
        model.generate(prompt, max_new_tokens=3, do_sample=samples, eos_token_id=None)
        assert bitkiln.explain(model).startswith("generate() uses the native decoder.\\nPacked")
"""


@pytest.mark.parametrize("family", ["qwen2", "gpt_oss", "mixed_experts"])
def test_a_cache_warmed_without_a_gpu_serves_generate(tmp_path, gpu, family):
    model = write(tmp_path, family)
    cached = os.environ | {"BITKILN_CACHE_DIR": str(tmp_path / "cache")}
    arch = f"{machine.device_arch(0)}:{torch.cuda.get_device_properties(0).multi_processor_count}"
    warm = ["warm", model, "--arch", arch, "--dtype", "bfloat16"]
    no_gpu, no_compiles = {"CUDA_VISIBLE_DEVICES": ""}, {"BITKILN_CACHE_ONLY": "1"}
    subprocess.run([sys.executable, "-m", "bitkiln", *warm], env=cached | no_gpu, check=True)
    subprocess.run([sys.executable, "-c", _GENERATE, model], env=cached | no_compiles, check=True)
