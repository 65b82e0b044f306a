"""Times model.generate() on the CPU with different numbers of threads.

    PYTHONPATH=python python bench/cpu_threads.py [MODEL ...] [--threads N ...]

The models are those of against_llama_cpp.py. A figure is the best of the rounds.
"""

import argparse
import functools
import tempfile
from pathlib import Path

import torch
import transformers
from cpu_generation import (
    SHAPES,
    Generate,
    bitkiln_generate,
    decoding_rate,
    prompt_rate,
    write_gptq,
)

import bitkiln
from bitkiln._bench.cpu import measure_ceilings


def load(name: str, activations: str) -> Generate:
    with tempfile.TemporaryDirectory() as directory:
        write_gptq(SHAPES[name], Path(directory))
        model = bitkiln.from_pretrained(
            directory, dtype=torch.bfloat16, device_map="cpu", activations=activations
        )
    return functools.partial(bitkiln_generate, model)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", help=f"of {', '.join(SHAPES)}; default: all")
    parser.add_argument("--threads", type=int, nargs="+", default=[2, 4, 8, 16])
    parser.add_argument("--activations", choices=["exact", "int8"], default="exact")
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - set(SHAPES):
        parser.error(f"there is no model {unknown.pop()!r}")
    transformers.utils.logging.disable_progress_bar()
    torch.manual_seed(0)
    models = {name: load(name, arguments.activations) for name in arguments.models or SHAPES}
    print("| tokens/s | threads | decoding | of the bandwidth | prompt |\n|---|---|---|---|---|")
    for threads in sorted(arguments.threads, reverse=True):
        torch.set_num_threads(threads)
        bandwidth = measure_ceilings().read_gb_per_s
        for name, generate in models.items():
            generate([0], 2)
            decoding, prompt = (
                max(measure(generate) for _ in range(arguments.rounds))
                for measure in (decoding_rate, prompt_rate)
            )
            share = decoding * SHAPES[name].bytes_per_token() / 1e9 / bandwidth
            read = f"{share:.0%} of {bandwidth:.0f} GB/s"
            print(f"| {name} | {threads} | {decoding:.1f} | {read} | {prompt:.0f} |", flush=True)


if __name__ == "__main__":
    main()
