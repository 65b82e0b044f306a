"""Runs on the CPU, with any build of vLLM. Only one that has CPU kernels can generate."""

import contextlib
import importlib.util
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import bitkiln
from bitkiln._binding.layer_type import LayerType
from bitkiln._layout import Options
from bitkiln.integrations.transformers._outlines import model_outlines
from bitkiln.integrations.transformers._request import Request
from layers import gptq, layer_vector, layer_vector_names, relative_error
from models import PROMPT, load_dense, read_tensors, rewrite, write_dense, write_pair
from vllm_models import (
    BLOCK,
    FORMATS,
    with_quantized,
    write,
    write_gguf,
    write_gpt_oss,
    write_stacked_fp8,
)
from vllm_support import ON_CPU, assert_same_layers, environment_with_plugin, has_cpu_kernels

if importlib.util.find_spec("vllm") is None:
    pytest.skip("vLLM is not installed", allow_module_level=True)


@pytest.fixture
def start(tmp_path):
    """Starts a program of vllm_ranks.py, and gives a function that waits for its results."""
    variables = (
        environment_with_plugin(tmp_path) | ON_CPU | {"VLLM_CACHE_ROOT": str(tmp_path / "cache")}
    )
    processes = []

    def start(program, jobs, *rest):
        results = tmp_path / f"results{len(processes)}.pt"
        script = Path(__file__).parents[1] / "support" / "vllm_ranks.py"
        words = [script, program, results, json.dumps(jobs, default=str), *rest]
        process = subprocess.Popen(
            [sys.executable, *map(str, words)], env=variables, start_new_session=True
        )
        processes.append(process)

        def wait():
            assert process.wait(timeout=900) == 0
            return torch.load(results)

        return wait

    yield start
    for process in processes:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # with the engine's workers


@pytest.fixture
def load(start, tmp_path):
    def load(jobs, ranks=1):
        """For each job, the result on each rank."""
        store = tmp_path / "store"
        waits = [start("weights", jobs, rank, ranks, store) for rank in range(ranks)]
        return list(zip(*(wait() for wait in waits), strict=True))

    return load


def jobs_for(pair, **settings):
    return [{"model": pair[0]} | settings, {"model": pair[1], "quantization": None} | settings]


def test_every_format_loads(tmp_path, load):
    vectors = [layer_vector(name) for name in layer_vector_names()]
    # These configs name the layer, or would transform the dense ones too.
    vectors = [
        vector
        for vector in vectors
        if not any(map(vector.stored.config.get, ("dynamic", "transform_config")))
    ]
    for index, vector in enumerate(vectors):
        n, k = vector.stored.weight.shape
        sizes = {"hidden_size": n, "intermediate_size": k, "num_hidden_layers": 1}
        one_head = {"num_attention_heads": 1, "num_key_value_heads": 1}  # n may be odd
        path = write_dense(tmp_path / str(index), **sizes, **one_head)
        tensors = read_tensors(path)
        del tensors[f"{BLOCK}.mlp.down_proj.weight"]
        for leaf, tensor in vector.stored.tensors.items():
            if leaf != "bias":  # this model has none
                tensors[f"{BLOCK}.mlp.down_proj.{leaf}"] = tensor
        rewrite(path, tensors, quantization_config=vector.stored.config)
    results = load([{"model": tmp_path / str(index)} for index in range(len(vectors))])
    assert [layers for (layers,) in results if isinstance(layers, str)] == []
    for vector, (layers,) in zip(vectors, results, strict=True):
        assert relative_error(layers[f"{BLOCK}.mlp.down_proj"], vector.stored.weight) <= 2e-3


def test_two_ranks_hold_what_vllm_gives_them_of_the_dense_twin(tmp_path, load):
    mixture, stacked = write(tmp_path, "qwen3_moe", "awq"), write_stacked_fp8(tmp_path)
    gpt_oss = write_gpt_oss(tmp_path)
    # Each rank has four weights of one block (for gpt-oss, two and their biases), and maybe a head.
    cases = [
        *(jobs_for(write(tmp_path, "qwen2", kind)) for kind in FORMATS),
        jobs_for(write(tmp_path, "qwen2", "gptq", num_key_value_heads=1)),
        jobs_for(with_quantized(write(tmp_path, "phi3", "gptq"), "lm_head")),  # it is stored fused
        jobs_for(mixture),
        jobs_for(mixture, enable_expert_parallel=True),
        jobs_for(write(tmp_path, "mixtral", "act-order")),
        jobs_for(write(tmp_path, "qwen2", "dense k")),
        jobs_for(write_gguf(tmp_path, "llama", num_hidden_layers=1)),
        jobs_for(write_gguf(tmp_path, "qwen3_moe", num_hidden_layers=1)),
        jobs_for(write(tmp_path, "llama", "gptq", num_hidden_layers=2), pipeline_parallel_size=2),
        *(jobs_for(pair) for pair in (stacked, gpt_oss)),
        *(jobs_for(pair, enable_expert_parallel=True) for pair in (stacked, gpt_oss)),
    ]
    results = iter(load([job for case in cases for job in case], ranks=2))
    for case in cases:
        for packed, dense in zip(next(results), next(results), strict=True):
            names = assert_same_layers(packed, dense)
            model = str(case[0]["model"])
            assert len(names) == 4 + ("phi3" in model) + 2 * model.endswith(".gguf"), case


def test_two_ranks_hold_half_each_in_layouts_that_warm_knows(tmp_path, load):
    models = [
        write(tmp_path, "qwen2", "gptq")[0],
        write(tmp_path, "mixtral", "act-order", num_key_value_heads=1, intermediate_size=512)[0],
    ]
    results = load([{"model": model} for model in models], ranks=2)
    for model, ranks in zip(models, results, strict=True):
        checkpoint = bitkiln.Checkpoint(model)
        whole = sum(checkpoint.linear(name).nbytes for name in checkpoint.modules)
        outlines = model_outlines(checkpoint, Request(ranks=2))
        warmed = {LayerType.of(weight, "cuda", Options()).id for weight, _ in outlines}
        for packed in ranks:
            assert 0.45 * whole < packed["bytes"] < 0.57 * whole
            assert set(packed["GPU layouts"]) <= warmed


def test_the_mlps_that_a_gpu_fuses_compute_what_we_take_them_to(tmp_path, start):
    families = ["llama", "mistral", "granite", "gemma2", "gemma3_text", "qwen2", "qwen3"]
    jobs = [{"model": write(tmp_path, family, "gptq")[0]} for family in families]
    for family, found in zip(families, start("mlps", jobs, tmp_path / "store")(), strict=True):
        assert found and all(relative_error(*pair) <= 1e-5 for pair in found), family


def test_what_is_claimed_and_what_is_refused(tmp_path, load):
    def narrow_keys(name, k, n):
        return gptq(k, n, group_size=32 if "k_proj" in name else 128)

    rules = gptq().config | {"dynamic": {r".*\.k_proj": {"group_size": 32}}}
    mixed = write_pair(tmp_path / "mixed", make=narrow_keys, config=rules)
    tied, _ = with_quantized(
        write_pair(tmp_path / "tied", "qwen2", tie_word_embeddings=True), "lm_head"
    )
    empty = write_dense(tmp_path / "empty")
    rewrite(empty, quantization_config={"quant_method": "exl3"})

    jobs = [*jobs_for(mixed), *({"model": model} for model in (tied, empty))]
    results = [result for (result,) in load([*jobs, {"model": empty, "quantization": None}])]
    assert len(assert_same_layers(results[0], results[1])) == 8
    assert f"{BLOCK}.mlp.down_proj" in results[2] and "lm_head" not in results[2]
    assert "has no quantized layers" in results[3]
    assert "Unknown quantization method: exl3" in results[4]


@pytest.mark.skipif(not has_cpu_kernels(), reason="this build of vLLM has no CPU kernels")
@pytest.mark.parametrize(
    ("family", "kind", "settings"),
    [
        ("qwen2", "gptq", {}),
        ("qwen2", "act-order", {"tensor_parallel_size": 2, "enforce_eager": True}),
        ("qwen2", "exl3", {"enforce_eager": True}),
        ("qwen3_moe", "awq", {"enforce_eager": True}),
        ("qwen3_moe", "act-order", {"tensor_parallel_size": 2, "enforce_eager": True}),
        ("qwen2", "gguf", {}),
        ("qwen3_moe", "gguf", {"tensor_parallel_size": 2, "enforce_eager": True}),
    ],
    ids=[
        "compiled",
        "two-ranks",
        "exl3",
        "experts",
        "experts-on-two-ranks",
        "gguf",
        "gguf-on-two-ranks",
    ],
)
def test_the_engine_generates_the_twins_tokens(tmp_path, start, family, kind, settings):
    sizes = {"eos_token_id": None, "num_hidden_layers": 2}
    model, twin = (
        write_gguf(tmp_path, family) if kind == "gguf" else write(tmp_path, family, kind, **sizes)
    )
    wait = start(
        "generate", [{"settings": {"model": model} | settings, "prompts": PROMPT.tolist()}]
    )
    expected = load_dense(twin).generate(PROMPT, max_new_tokens=8, pad_token_id=0)
    assert wait() == [expected[:, PROMPT.shape[1] :].tolist()]
