"""Times making and tuning models of published shapes, with random weights.

    PYTHONPATH=python python bench/tuning.py [rounding] [calibration] [lora] [experts]

Rounding and calibration take two blocks of Llama-3-8B, and scale the time to all 32. A LoRA step is
the forward and backward pass on 1024 tokens, with adapters of rank 16, at the best of five.
"""

import argparse
import copy
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers
from random_models import DTYPE, SHAPES, config_of, random_model

import bitkiln

BLOCKS = 2
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]


def seconds(run: Callable[[], Any]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    run()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def dense_model(config: Any) -> Any:
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=DTYPE)


def time_making(parts: list[str]) -> None:
    model_type, sizes, _ = SHAPES["llama-3-8b"]
    config = config_of(model_type, sizes | {"num_hidden_layers": BLOCKS, "vocab_size": 1024})
    batches = list(torch.randint(1024, (32, 4, 2048)))
    cases = {"rounding": {}, "calibration": {"calibration": batches}}
    with tempfile.TemporaryDirectory() as directory:
        dense_model(config).save_pretrained(directory)
        for part in parts:
            keywords = {"quantize": cases[part], "device_map": "cuda"}
            torch.cuda.reset_peak_memory_stats()
            took = seconds(lambda k=keywords: bitkiln.from_pretrained(directory, **k))
            whole = took * sizes["num_hidden_layers"] / BLOCKS
            peak = torch.cuda.max_memory_allocated() / 2**30
            print(f"{part}: {took:.2f} s, so {whole:.0f} s for all; {peak:.1f} GiB", flush=True)


def time_steps(name: str, blocks: int | None, cases: list[Any]) -> None:
    import peft

    packed = random_model(name, "cuda", blocks)
    config = copy.deepcopy(packed.config)
    del config.quantization_config
    ids = torch.randint(config.vocab_size, (1, 1024), device="cuda")
    models = dense_model(config), packed
    for targets in cases:
        times = []
        for model in models:
            tuned = peft.get_peft_model(
                model, peft.LoraConfig(r=16, target_modules=targets)
            ).train()
            steps = (seconds(lambda m=tuned: m(ids, labels=ids).loss.backward()) for _ in range(5))
            times.append(1000 * min(steps))
            tuned.unload()
        print(
            f"{name}, {config.num_hidden_layers} blocks, LoRA on {targets}: "
            f"dense {times[0]:.0f} ms, packed {times[1]:.0f} ms, {times[1] / times[0]:.2f}x",
            flush=True,
        )


def main() -> None:
    every = ["rounding", "calibration", "lora", "experts"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", default=every)
    parts = parser.parse_args().parts
    transformers.logging.disable_progress_bar()
    if "lora" in parts:
        time_steps("llama-3-8b", None, ["all-linear"])
    if "experts" in parts:
        time_steps("qwen3-30b-a3b", 8, [ATTENTION, "all-linear"])
    if making := [part for part in every[:2] if part in parts]:
        time_making(making)


if __name__ == "__main__":
    main()
