"""Times loading and decoding a GGUF file of Llama-3-8B's shapes, with the types of Q4_K_M.

    PYTHONPATH=python python bench/gguf_model.py [--blocks N] [--vocabulary N] [--llama-cpp]

The weights are random. The file takes 4.9 GB in TMPDIR, and is in the page cache when it is
loaded. With --llama-cpp, which needs what against_llama_cpp.py needs, the two decode it in turns
on the CPU.
"""

import argparse
import functools
import itertools
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gguf
import numpy as np
import torch
import transformers
from model import CASES, now, time_case

import bitkiln
from bitkiln._bench import checkpoints

WIDTH, MLP_WIDTH, KEY_WIDTH = 4096, 14336, 1024


@functools.cache
def random_blocks(kind: str) -> memoryview:
    """A few megabytes, which every matrix repeats: drawing gigabytes takes longer than the rest."""
    return checkpoints.FORMATS[kind](256, 32749)[0]["ggml_blocks"].flatten().numpy().data


def fill(descriptor: int, pattern: memoryview, offset: int, size: int) -> None:
    for start in range(0, size, len(pattern)):
        os.pwrite(descriptor, pattern[: size - start], offset + start)


def write(path: Path, blocks: int, vocabulary: int) -> None:
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(blocks)
    writer.add_context_length(8192)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(MLP_WIDTH)
    writer.add_head_count(32)
    writer.add_head_count_kv(8)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(vocabulary)
    writer.add_tokenizer_model("none")

    contents: list[tuple[memoryview, int]] = []  # a pattern and a size for each tensor

    def add(name: str, kind: str, inputs: int, outputs: int) -> None:
        number = gguf.GGMLQuantizationType[kind.upper()]
        shape = gguf.quant_shape_to_byte_shape((outputs, inputs), number)
        writer.add_tensor_info(
            f"{name}.weight", shape, np.dtype(np.uint8), shape[0] * shape[1], number
        )
        contents.append((random_blocks(kind), shape[0] * shape[1]))

    def add_norm(name: str) -> None:
        ones = np.ones(WIDTH, np.float32)
        writer.add_tensor_info(f"{name}.weight", ones.shape, ones.dtype, ones.nbytes)
        contents.append((ones.data.cast("B"), ones.nbytes))

    add("token_embd", "q4_k", WIDTH, vocabulary)
    add("output", "q6_k", WIDTH, vocabulary)
    add_norm("output_norm")
    for index in range(blocks):
        wider = "q6_k" if index % 2 else "q4_k"  # half of the blocks have more bits for two layers
        add(f"blk.{index}.attn_q", "q4_k", WIDTH, WIDTH)
        add(f"blk.{index}.attn_k", "q4_k", WIDTH, KEY_WIDTH)
        add(f"blk.{index}.attn_v", wider, WIDTH, KEY_WIDTH)
        add(f"blk.{index}.attn_output", "q4_k", WIDTH, WIDTH)
        add(f"blk.{index}.ffn_gate", "q4_k", WIDTH, MLP_WIDTH)
        add(f"blk.{index}.ffn_up", "q4_k", WIDTH, MLP_WIDTH)
        add(f"blk.{index}.ffn_down", wider, MLP_WIDTH, WIDTH)
        add_norm(f"blk.{index}.attn_norm")
        add_norm(f"blk.{index}.ffn_norm")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()

    patterns, sizes = zip(*contents, strict=True)
    lengths = (
        writer.ggml_pad(size, writer.data_alignment) for size in (path.stat().st_size, *sizes)
    )
    *offsets, end = itertools.accumulate(lengths)
    with path.open("r+b") as file, ThreadPoolExecutor() as pool:
        file.truncate(end)
        list(pool.map(functools.partial(fill, file.fileno()), patterns, offsets, sizes))


def race_on_cpu(path: Path, vocabulary: int) -> None:
    from against_llama_cpp import LlamaCpp, bitkiln_generate, decoding_rate

    contenders = {"llama.cpp": LlamaCpp(path, vocabulary).generate}
    for activations in ("int8", "exact"):
        model = bitkiln.from_pretrained(path, device_map="cpu", activations=activations)
        contenders[f"bitkiln, {activations}"] = functools.partial(bitkiln_generate, model)
    rounds = [[decoding_rate(generate) for generate in contenders.values()] for _ in range(3)]
    for name, rates in zip(contenders, zip(*rounds, strict=True), strict=True):
        least, median, most = sorted(rates)
        print(f"{name}: {median:.1f} tokens/s ({least:.1f} to {most:.1f})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--blocks", type=int, default=32)
    parser.add_argument("--vocabulary", type=int, default=128256)
    parser.add_argument("--tokens", type=int, default=256, help="to generate in each call")
    parser.add_argument("--llama-cpp", action="store_true")
    arguments = parser.parse_args()
    transformers.utils.logging.disable_progress_bar()
    load = bitkiln.from_pretrained  # so that its imports are not timed
    with tempfile.TemporaryDirectory() as directory:
        start = now()
        write(path := Path(directory, "model.gguf"), arguments.blocks, arguments.vocabulary)
        print(f"{now() - start:.1f} s to write the file", flush=True)
        if arguments.llama_cpp:
            return race_on_cpu(path, arguments.vocabulary)
        start = now()
        model = load(path, device_map="cuda" if torch.cuda.is_available() else "cpu")
        print(f"{now() - start:.1f} s to load {path.stat().st_size / 1e9:.2f} GB", flush=True)
    print(f"{time_case(model, CASES['greedy'], arguments.tokens)['tokens/s']:.1f} tokens/s")
    print(bitkiln.explain(model).partition("\nPacked")[0])


if __name__ == "__main__":
    main()
