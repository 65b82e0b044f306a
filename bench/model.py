"""Times a model of Llama-3-8B's shape, with random 4-bit weights, through Transformers.

    PYTHONPATH=python python bench/model.py [--compile] [--json FILE]

It writes a GPTQ checkpoint of 5.7 GB to a temporary directory, and needs 24 GB of GPU memory.
"""

import argparse
import gc
import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file

import bitkiln
from bitkiln._generation import Sampler, generate

HIDDEN, INNER, KEYS, VOCABULARY, GROUP = 4096, 14336, 1024, 128256, 128
SHAPES = {
    "self_attn.q_proj": (HIDDEN, HIDDEN),
    "self_attn.k_proj": (HIDDEN, KEYS),
    "self_attn.v_proj": (HIDDEN, KEYS),
    "self_attn.o_proj": (HIDDEN, HIDDEN),
    "mlp.gate_proj": (HIDDEN, INNER),
    "mlp.up_proj": (HIDDEN, INNER),
    "mlp.down_proj": (INNER, HIDDEN),
}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": True}
# Name, batch and prompt length.
CASES = (("batch 1", 1, 32), ("batch 16", 16, 32), ("2048-token prompt", 1, 2048))
STARTING_TOKENS = 4
DTYPE = torch.bfloat16


def model_config(layers: int) -> Any:
    return transformers.LlamaConfig(
        hidden_size=HIDDEN,
        intermediate_size=INNER,
        num_hidden_layers=layers,
        num_attention_heads=32,
        num_key_value_heads=8,
        vocab_size=VOCABULARY,
        max_position_embeddings=8192,
        dtype=DTYPE,
    )


def gptq_tensors(k: int, n: int) -> dict[str, torch.Tensor]:
    return {
        "qweight": torch.randint(-(2**31), 2**31, (k // 8, n), dtype=torch.int32),
        "qzeros": torch.full((k // GROUP, n // 8), 0x77777777, dtype=torch.int32),
        "scales": (torch.randn(k // GROUP, n) * 0.1 / k**0.5).half(),
        "g_idx": (torch.arange(k) // GROUP).int(),
    }


def write_checkpoint(directory: Path, layers: int, device: str) -> None:
    block = {
        f"{module}.{name}": tensor
        for module, shape in SHAPES.items()
        for name, tensor in gptq_tensors(*shape).items()
    }
    for norm in ("input_layernorm", "post_attention_layernorm"):
        block[f"{norm}.weight"] = torch.ones(HIDDEN, dtype=DTYPE)
    table = (torch.randn(VOCABULARY, HIDDEN, dtype=DTYPE, device=device) * 0.02).cpu()
    shards = [{f"model.layers.{i}.{k}": v for k, v in block.items()} for i in range(layers)]
    shards.append({"model.embed_tokens.weight": table})
    shards.append({"lm_head.weight": table, "model.norm.weight": torch.ones(HIDDEN, dtype=DTYPE)})
    files = {}
    for index, shard in enumerate(shards):
        save_file(shard, directory / f"model-{index}.safetensors", {"format": "pt"})
        files |= dict.fromkeys(shard, f"model-{index}.safetensors")
    listing = {"metadata": {}, "weight_map": files}
    (directory / "model.safetensors.index.json").write_text(json.dumps(listing))
    config = model_config(layers)
    config.quantization_config = GPTQ
    config.save_pretrained(directory)


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def time_generation(model: Any, batch: int, length: int, tokens: int, compiled: bool) -> Any:
    prompt = torch.randint(VOCABULARY, (batch, length))
    next(generate(model, prompt, 1, Sampler(), static=False))  # loads the prompt's kernels
    count = STARTING_TOKENS + tokens
    start = now()
    steps = generate(model, prompt, count, Sampler(), static=True, compiled=compiled, notify=print)
    times = [time.perf_counter() for _ in steps]
    return {
        "tokens/s": batch * tokens / (times[-1] - times[STARTING_TOKENS - 1]),
        "prompt ms": 1e3 * (times[0] - start),
        "s until the graph is ready": times[1] - start,
    }


def replay_milliseconds(work: Callable[[], object], repeats: int = 20) -> float:
    work()
    if torch.cuda.is_available():
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            work()
        work = graph.replay
        work()
    start = now()
    for _ in range(repeats):
        work()
    return 1e3 * (now() - start) / repeats


def time_parts(model: Any, tokens_per_second: float) -> dict[str, float]:
    """Where a token's time goes: each part is replayed alone, and the rest is the difference."""
    x = {k: torch.randn(1, k, dtype=DTYPE, device=model.device) for k in (HIDDEN, INNER)}
    linears = [block.get_submodule(name) for block in model.model.layers for name in SHAPES]
    blocks = replay_milliseconds(lambda: [layer(x[layer.in_features]) for layer in linears])
    head = replay_milliseconds(lambda: model.lm_head(x[HIDDEN]))
    return {"linears": blocks, "head": head, "rest": 1e3 / tokens_per_second - blocks - head}


def time_host(device: str, calls: int = 300) -> dict[str, float]:
    """The layer is small and the calls are few, so that the queue of launches never fills."""
    weight = torch.randn(512, 512, dtype=DTYPE, device=device)
    layer, x = bitkiln.Linear.from_float(weight), weight[:1].clone()
    dense = torch.nn.Linear(512, 512, bias=False, dtype=DTYPE, device=device)
    contenders: dict[str, Callable[[], object]] = {
        "bitkiln.Linear": lambda: layer(x),
        "bitkiln.Linear.forward": lambda: layer.forward(x),
        "nn.Linear": lambda: dense(x),
        "F.linear": lambda: torch.nn.functional.linear(x, weight),
    }
    best = dict.fromkeys(contenders, float("inf"))
    for _ in range(15):
        for name, call in contenders.items():
            start = now()
            for _ in range(calls):
                call()
            best[name] = min(best[name], 1e6 * (time.perf_counter() - start) / calls)
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=92, help="to time in each case")
    parser.add_argument("--compile", action="store_true", help="time batch 1 under torch.compile")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results there")
    arguments = parser.parse_args()
    transformers.utils.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    on_gpu = torch.cuda.is_available()
    device = "cuda" if on_gpu else "cpu"
    results: dict[str, Any] = {"device": torch.cuda.get_device_name() if on_gpu else "cpu"}
    print(results["device"], "torch", torch.__version__, "transformers", transformers.__version__)

    def record(name: str, figures: dict[str, float]) -> None:
        results[name] = figures
        print(f"{name}: " + ", ".join(f"{k} {v:.4g}" for k, v in figures.items()), flush=True)
        if arguments.json:
            arguments.json.write_text(json.dumps(results, indent=2))

    def time_model(label: str, model: Any) -> None:
        for case, batch, length in CASES if on_gpu and not arguments.compile else CASES[:1]:
            figures = time_generation(model, batch, length, arguments.tokens, arguments.compile)
            record(f"{label}, {case}", figures)
        rate = results[f"{label}, batch 1"]["tokens/s"]
        record(f"{label}, ms of a token", time_parts(model, rate))

    def load(label: str, directory: Path, **keywords: Any) -> Any:
        gc.collect()
        if on_gpu:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        start = now()
        model = bitkiln.from_pretrained(directory, device_map=device, **keywords)
        figures = {"s": now() - start, "GB held": model.get_memory_footprint() / 1e9}
        if on_gpu:
            figures["peak GB allocated"] = torch.cuda.max_memory_allocated() / 1e9
            figures["peak GB reserved"] = torch.cuda.max_memory_reserved() / 1e9
        record(f"{label}, loading", figures)
        return model

    with tempfile.TemporaryDirectory() as name:
        write_checkpoint(Path(name), arguments.layers, device)
        for label, settings in (("4 bits", None), ("4 bits with the head", {"lm_head": True})):
            time_model(label, load(label, Path(name), quantize=settings))
    with torch.device(device):
        dense = transformers.AutoModelForCausalLM.from_config(
            model_config(arguments.layers), dtype=DTYPE
        )
    time_model("bfloat16", dense.eval())
    record("host microseconds per call", time_host(device))


if __name__ == "__main__":
    main()
