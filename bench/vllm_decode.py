"""Times decoding in vLLM with bitkiln's plugin, and with vLLM's own choice of kernels.

    python bench/vllm_decode.py [MODEL ...]

Both engines get random GPTQ weights of a published shape, and keep their compiler and graphs. They
start side by side and are timed in turn. Tokens/s leaves out the time to the first token.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from typing import Any

from random_models import GPTQ, SHAPES, config_of

BATCHES = (1, 16, 64)
PROMPT, NEW_TOKENS = 32, 256
ARCHITECTURES = {"llama-3-8b": "LlamaForCausalLM", "qwen3-30b-a3b": "Qwen3MoeForCausalLM"}


def tokens_per_second(engine: Any, batch: int) -> float:
    from vllm import SamplingParams

    def seconds(tokens: int) -> float:
        prompts = [{"prompt_token_ids": list(range(i, i + PROMPT))} for i in range(batch)]
        settings = SamplingParams(
            temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False
        )
        start = time.perf_counter()
        engine.generate(prompts, settings, use_tqdm=False)
        return time.perf_counter() - start

    first, whole = (min(seconds(tokens) for _ in range(2)) for tokens in (1, 1 + NEW_TOKENS))
    return batch * NEW_TOKENS / (whole - first)


def serve(name: str, quantization: str | None, all_started: Any, gpu: Any) -> None:
    with tempfile.TemporaryDirectory() as directory:
        os.environ["VLLM_CACHE_ROOT"] = directory
        from vllm import LLM

        config = config_of(*SHAPES[name][:2])
        config.architectures = [ARCHITECTURES[name]]
        config.quantization_config = GPTQ | {"desc_act": False}
        config.save_pretrained(directory)
        try:
            engine = LLM(
                directory,
                quantization=quantization,
                load_format="dummy",
                skip_tokenizer_init=True,
                enable_prefix_caching=False,
                max_model_len=512,
                max_num_seqs=max(BATCHES),
                kv_cache_memory_bytes=3 << 30,
                gpu_memory_utilization=0.05,
                compilation_config={"cudagraph_capture_sizes": list(BATCHES)},
            )
        finally:
            all_started.wait()
        with gpu:
            rates = [f"{tokens_per_second(engine, batch):.0f}" for batch in BATCHES]
            kernels = quantization or "vLLM's own"
            print(f"{name}, {kernels}: {', '.join(rates)} tokens/s at {BATCHES}", flush=True)
        engine.llm_engine.engine_core.shutdown()  # or this process would wait for it forever


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", default=["llama-3-8b"])
    context = multiprocessing.get_context("spawn")
    for name in parser.parse_args().models:
        choices = ("bitkiln", None)
        turns = context.Barrier(len(choices)), context.Lock()
        engines = [context.Process(target=serve, args=(name, one, *turns)) for one in choices]
        for engine in engines:
            engine.start()
        for engine in engines:
            engine.join()


if __name__ == "__main__":
    main()
