"""Times model.generate() on the CPU beside llama.cpp, on models of the same shapes.

    PYTHONPATH=python python bench/against_llama_cpp.py [MODEL ...] [--threads N ...]

It needs `gguf`, and `llama-cpp-python` built from source on this machine: a prebuilt one may lack
this CPU's instructions. Weights are random, with 4 bits and a float16 scale for each 32, the
head's too. That is symmetric GPTQ for bitkiln, and Q4_0 for llama.cpp.
"""

import argparse
import functools
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import gguf
import llama_cpp
import numpy as np
import torch
import transformers
from cpu_generation import (
    GROUP,
    SHAPES,
    Generate,
    Shape,
    bitkiln_generate,
    decoding_rate,
    prompt_rate,
    random_scales,
    write_gptq,
)

import bitkiln
from bitkiln._bench.cpu import let_threads_fall_asleep, measure_ceilings


def write_gguf(shape: Shape, path: Path) -> None:
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(4096)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.mlp_width)
    writer.add_block_count(shape.blocks)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.key_heads)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(shape.vocabulary)
    writer.add_tokenizer_model("no_vocab")
    if shape.experts:
        writer.add_expert_count(shape.experts)
        writer.add_expert_used_count(shape.top_k)

    def add_layer(name: str, *outputs: int, k: int) -> None:
        blocks = torch.randint(256, (*outputs, k // GROUP, 2 + GROUP // 2), dtype=torch.uint8)
        blocks[..., :2] = random_scales(*outputs, k // GROUP, 1, inputs=k).view(torch.uint8)
        data = blocks.flatten(-2).numpy()
        writer.add_tensor(f"{name}.weight", data, raw_dtype=gguf.GGMLQuantizationType.Q4_0)

    ones = np.ones(shape.width, np.float32)
    writer.add_tensor(
        "token_embd.weight", torch.randn(shape.vocabulary, shape.width).half().numpy()
    )
    writer.add_tensor("output_norm.weight", ones)
    add_layer("output", shape.vocabulary, k=shape.width)
    for block in (f"blk.{index}" for index in range(shape.blocks)):
        for norm in ("attn_norm", "ffn_norm"):
            writer.add_tensor(f"{block}.{norm}.weight", ones)
        for _, name, n, k in shape.attention_layers():
            add_layer(f"{block}.{name}", n, k=k)
        for _, name, n, k in shape.mlp_layers():
            if shape.experts:
                add_layer(f"{block}.{name}_exps", shape.experts, n, k=k)
            else:
                add_layer(f"{block}.{name}", n, k=k)
        if shape.experts:
            router = torch.randn(shape.experts, shape.width) / shape.width**0.5
            writer.add_tensor(f"{block}.ffn_gate_inp.weight", router.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class LlamaCpp:
    """Its C API with its default settings, which is quicker than the package's own loop."""

    def __init__(self, path: Path, vocabulary: int) -> None:
        self._vocabulary = vocabulary
        defaults = llama_cpp.llama_model_default_params()
        self._model = llama_cpp.llama_model_load_from_file(bytes(path), defaults)
        if not self._model:
            raise SystemExit(f"llama.cpp cannot load {path}")
        settings = llama_cpp.llama_context_default_params()
        self._context = llama_cpp.llama_init_from_model(self._model, settings)

    def close(self) -> None:
        llama_cpp.llama_free(self._context)
        llama_cpp.llama_model_free(self._model)

    def generate(self, prompt: list[int], count: int) -> list[float]:
        llama_cpp.llama_set_n_threads(self._context, *[torch.get_num_threads()] * 2)
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), False)
        times, tokens = [], prompt
        for _ in range(count):
            array = (llama_cpp.llama_token * len(tokens))(*tokens)
            if llama_cpp.llama_decode(
                self._context, llama_cpp.llama_batch_get_one(array, len(array))
            ):
                raise SystemExit("llama.cpp failed to decode")
            logits = llama_cpp.llama_get_logits_ith(self._context, -1)
            tokens = [int(np.ctypeslib.as_array(logits, [self._vocabulary]).argmax())]
            times.append(time.perf_counter())
        return times


def race(name: str, contenders: dict[str, Generate], rounds: int) -> None:
    """They take turns, so that a busy spell of the machine does not fall on one alone."""
    rates: dict[tuple[str, Any], list[float]] = {}
    bandwidth = measure_ceilings().read_gb_per_s
    for _ in range(rounds):
        for contender, generate in contenders.items():
            let_threads_fall_asleep()
            generate([0], 2)
            for measure in (decoding_rate, prompt_rate):
                rates.setdefault((contender, measure), []).append(measure(generate))
    bandwidth = max(bandwidth, measure_ceilings().read_gb_per_s)
    print(f"\n{name}, {torch.get_num_threads()} threads, which read {bandwidth:.0f} GB/s")
    print("| tokens/s, median (range) | decoding | of the bandwidth | prompt |\n|---|---|---|---|")
    for contender in contenders:
        decoding, prompt = (
            f"{median(own):.1f} ({min(own):.1f} to {max(own):.1f}), "
            f"{median(own) / median(rates['llama.cpp', measure]):.2f}x"
            for measure in (decoding_rate, prompt_rate)
            for own in [rates[contender, measure]]
        )
        read = median(rates[contender, decoding_rate]) * SHAPES[name].bytes_per_token() / 1e9
        print(f"| {contender} | {decoding} | {read / bandwidth:.0%} | {prompt} |", flush=True)


def compare(name: str, directory: Path, arguments: argparse.Namespace) -> None:
    shape = SHAPES[name]
    write_gptq(shape, directory)
    write_gguf(shape, directory / "model.gguf")
    peer = LlamaCpp(directory / "model.gguf", shape.vocabulary)
    contenders: dict[str, Generate] = {"llama.cpp": peer.generate}
    for activations in ("int8", "exact"):
        model = bitkiln.from_pretrained(
            directory, dtype=torch.bfloat16, device_map="cpu", activations=activations
        )
        contenders[f"bitkiln, {activations}"] = functools.partial(bitkiln_generate, model)
    for threads in arguments.threads:
        torch.set_num_threads(threads)
        race(name, contenders, arguments.rounds)
    peer.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", help=f"of {', '.join(SHAPES)}; default: all")
    parser.add_argument("--threads", type=int, nargs="+", default=[torch.get_num_threads()])
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - set(SHAPES):
        parser.error(f"there is no model {unknown.pop()!r}")
    transformers.utils.logging.disable_progress_bar()
    llama_cpp._logger.set_verbose(False)
    llama_cpp.llama_backend_init()
    print(
        f"llama-cpp-python {llama_cpp.__version__}: {llama_cpp.llama_print_system_info().decode()}"
    )
    torch.manual_seed(0)
    for name in arguments.models or SHAPES:
        with tempfile.TemporaryDirectory() as directory:
            compare(name, Path(directory), arguments)


if __name__ == "__main__":
    main()
