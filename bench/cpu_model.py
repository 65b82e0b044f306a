"""Measures a small model on the CPU: its perplexity, and the cost of one call.

    PYTHONPATH=python python bench/cpu_model.py [perplexity] [call] [--model NAME]

The model is dense, and is rounded to 4 bits in groups of 128 as it loads.
"""

import argparse
import timeit
from pathlib import Path
from pydoc_data.topics import topics
from statistics import mean, stdev
from typing import Any

import torch
import transformers

import bitkiln

WINDOW = 512


def load_models(name: str, dtype: torch.dtype) -> dict[str, Any]:
    def rounded(activations: str) -> Any:
        return bitkiln.from_pretrained(
            name, dtype=dtype, quantize={"bits": 4, "group_size": 128}, activations=activations
        )

    return {
        "dense": transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype),
        "4 bits": rounded("exact"),
        "4 bits, int8 activations": rounded("int8"),
    }


def report_perplexity(arguments: argparse.Namespace) -> None:
    """In float32, so that no other rounding hides that of the activations."""
    reference = "\n".join(dict.fromkeys(topics.values()))  # Python's language reference
    text = arguments.text.read_text() if arguments.text else reference
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    windows = torch.tensor(tokenizer(text).input_ids).unfold(0, WINDOW, WINDOW)
    windows = windows[:: max(len(windows) // arguments.windows, 1)][: arguments.windows, None]
    losses = []
    for name, model in load_models(arguments.model, torch.float32).items():
        losses.append([float(model(input_ids=ids, labels=ids).loss) for ids in windows])
        print(f"perplexity, {name}: {torch.tensor(losses[-1]).mean().exp():.3f}", flush=True)
    changes = [rounded - exact for exact, rounded in zip(*losses[1:], strict=True)]
    error = stdev(changes) / len(changes) ** 0.5
    print(f"change from int8 activations: {mean(changes):+.2%}, standard error {error:.2%}")


def report_call(_arguments: argparse.Namespace, side: int = 64, calls: int = 200) -> None:
    for dtype in (torch.float32, torch.bfloat16):
        dense = torch.nn.Linear(side, side, dtype=dtype)
        layers = {
            "nn.Linear": dense,
            "bitkiln": bitkiln.Linear.from_float(dense.weight, dense.bias),
        }
        x = torch.randn(1, side, dtype=dtype)
        best = dict.fromkeys(layers, float("inf"))
        for _ in range(50):
            for name, layer in layers.items():
                seconds = timeit.timeit("layer(x)", number=calls, globals={"layer": layer, "x": x})
                best[name] = min(best[name], 1e6 * seconds / calls)
        figures = ", ".join(f"{name} {cost:.1f}" for name, cost in best.items())
        print(f"microseconds per call, 1 x {side} x {side}, {dtype}: {figures}")


def main() -> None:
    reports = {"perplexity": report_perplexity, "call": report_call}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(reports)}; default: all")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, metavar="FILE", help="to measure perplexity on")
    parser.add_argument("--windows", type=int, default=12, help=f"of {WINDOW} tokens of it")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(reports):
        parser.error(f"there is no part {unknown.pop()!r}")
    transformers.utils.logging.disable_progress_bar()
    with torch.inference_mode():
        for part in arguments.parts or reports:
            reports[part](arguments)  # type: ignore[operator]


if __name__ == "__main__":
    main()
