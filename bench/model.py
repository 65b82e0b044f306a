"""Times the plain model.generate() on models of published shapes, with random weights.

    PYTHONPATH=python python bench/model.py [MODEL ...] [--cases CASE ...] [--profile]

"tokens/s" leaves out the time to the first token, and "whole call" includes it. Each figure is the
better of two calls. The first call includes whatever compiling the cache does not spare it.
"""

import argparse
import collections
import gc
import json
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from random_models import SHAPES, random_model

import bitkiln


class Case(NamedTuple):
    batch: int
    prompt: int
    top_p: float | None = None
    lengths_are_new: bool = False  # no call has had this prompt's length before
    transformers_loop: bool = False


CASES = {
    "greedy": Case(1, 32),
    "top-p": Case(1, 32, 0.9),
    "new-lengths": Case(1, 700, 0.9, lengths_are_new=True),
    "batch-16": Case(16, 32),
    "prompt-2048": Case(1, 2048),
    "prompt-16384": Case(1, 16384),
    "transformers-loop": Case(1, 32, transformers_loop=True),
}
EVERY_CASE_FOR = "llama-3-8b"
USUAL_CASES = ("greedy", "prompt-2048")


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def seconds_for(model: Any, case: Case, tokens: int, longer_by: int = 0) -> float:
    shape = (case.batch, case.prompt + longer_by)
    prompt = torch.randint(model.config.vocab_size, shape, device=model.device)
    sampling = {"do_sample": True, "top_p": case.top_p, "top_k": 0} if case.top_p else {}
    start = now()
    text = model.generate(
        prompt, max_new_tokens=tokens, disable_compile=case.transformers_loop, **sampling
    )
    assert text.shape[1] == shape[1] + tokens
    return now() - start


def time_case(model: Any, case: Case, tokens: int) -> dict[str, float]:
    seconds_for(model, case, 4)
    tokens = min(tokens, 32) if case.transformers_loop else tokens
    extras = (137, 411) if case.lengths_are_new else (0, 0)
    whole, first = min(
        (seconds_for(model, case, tokens, extra), seconds_for(model, case, 1, extra))
        for extra in extras
    )
    return {
        "tokens/s": case.batch * (tokens - 1) / (whole - first),
        "whole call": case.batch * tokens / whole,
        "ms to the first token": 1e3 * first,
    }


def kernel_times(model: Any, case: Case, tokens: int) -> dict[str, tuple[float, float]]:
    """For each kernel of one call, its launches and their microseconds."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        seconds_for(model, case, tokens)
    times: dict[str, list[float]] = collections.defaultdict(list)
    for event in profile.events():
        if event.device_type == torch.autograd.DeviceType.CUDA:
            times[event.name].append(event.device_time)
    return {name: (len(each), sum(each)) for name, each in times.items()}


def print_profile(model: Any, case: Case, steps: int = 8, lines: int = 14) -> None:
    """Kernels that overlap each count their whole time, so the sum can exceed a step's."""
    prompt, longer = kernel_times(model, case, 1), kernel_times(model, case, 1 + steps)
    step = {}
    for name, (count, total) in longer.items():
        prompt_count, prompt_total = prompt.get(name, (0, 0))
        if count > prompt_count:
            step[name] = (count - prompt_count) / steps, (total - prompt_total) / steps
    for title, kernels in (("the prompt", prompt), ("one step", step)):
        launches, total = (sum(pair[i] for pair in kernels.values()) for i in (0, 1))
        print(f"  {title}: {launches:.0f} launches, {total:.0f} us")
        for name, (count, total) in sorted(kernels.items(), key=lambda item: -item[1][1])[:lines]:
            print(f"    {total:9.1f} us = {count:6.1f} x {total / count:7.2f}  {name[:70]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", help=f"of {', '.join(SHAPES)}; default: all")
    parser.add_argument("--cases", nargs="+", choices=CASES)
    parser.add_argument("--tokens", type=int, default=256, help="to generate in each call")
    parser.add_argument("--blocks", type=int, help="fewer than the model has, for a quick look")
    parser.add_argument("--profile", action="store_true", help="list each case's GPU kernels")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results there")
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - set(SHAPES):
        parser.error(f"there is no model {unknown.pop()!r}")
    transformers.utils.logging.disable_progress_bar()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    results: dict[str, Any] = {
        "device": torch.cuda.get_device_name() if device == "cuda" else "cpu"
    }
    print(results["device"], "torch", torch.__version__, "transformers", transformers.__version__)

    def record(name: str, figures: dict[str, float]) -> None:
        results[name] = figures
        print(f"{name}: " + ", ".join(f"{k} {v:.4g}" for k, v in figures.items()), flush=True)
        if arguments.json:
            arguments.json.write_text(json.dumps(results, indent=2))

    for name in arguments.models or SHAPES:
        start = now()
        model = random_model(name, device, arguments.blocks)
        made = now() - start
        first = seconds_for(model, CASES["greedy"], 4)
        record(name, {"s to make": made, "s for the first call": first})
        for case in arguments.cases or (CASES if name == EVERY_CASE_FOR else USUAL_CASES):
            record(f"{name}, {case}", time_case(model, CASES[case], arguments.tokens))
            if arguments.profile:
                print_profile(model, CASES[case])
        print(bitkiln.explain(model).partition("\nPacked")[0])
        del model
        gc.collect()


if __name__ == "__main__":
    main()
