import argparse
import math
import sys
import time
from typing import Any

import bitkiln
from bitkiln._commands import _model_flags, add_json_flag, positive_integer, print_report

# The prompt gives the first token, and the second waits for the graph.
_STARTING_TOKENS = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _model_flags.add_arguments(parser)
    parser.add_argument("--prompt", metavar="TEXT", required=True, help="'-' reads standard input")
    parser.add_argument("--raw", action="store_true", help="do not apply the chat template")
    parser.add_argument("--max-new-tokens", type=positive_integer, default=128, metavar="N")
    parser.add_argument("--temperature", type=float, default=0.0, help="default: 0, the likeliest")
    parser.add_argument("--top-p", type=float, default=1.0, metavar="P")
    parser.add_argument("--seed", type=int, help="for a temperature above 0")
    parser.add_argument("--device", help="default: cuda if there is a GPU, else cpu")
    parser.add_argument("--dtype", choices=_model_flags.DTYPES, help="default: the model's")
    speed = parser.add_mutually_exclusive_group()
    speed.add_argument("--eager", action="store_true", help="use no static cache or CUDA graph")
    speed.add_argument(
        "--compile", action="store_true", help="also use torch.compile, which starts far later"
    )
    add_json_flag(parser)


def _say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def _prompt_tokens(tokenizer: Any, prompt: str, raw: bool) -> list[int]:
    if raw or tokenizer.chat_template is None:
        return list(tokenizer(prompt)["input_ids"])
    chat = [{"role": "user", "content": prompt}]
    encoded = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)
    return list(encoded["input_ids"])


def _end_tokens(model: Any, tokenizer: Any) -> set[int | None]:
    ends = model.generation_config.eos_token_id
    return {*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id}


def _token_budget(config: Any, prompt_length: int, asked: int) -> int:
    if prompt_length == 0:
        raise bitkiln.Error("the prompt is empty")
    limit = getattr(config.get_text_config(decoder=True), "max_position_embeddings", None)
    if limit is not None and prompt_length >= limit:
        raise bitkiln.Error(f"the prompt has {prompt_length} tokens; the model's limit is {limit}")
    return asked if limit is None else int(min(asked, limit - prompt_length))


def run(arguments: argparse.Namespace) -> None:
    if not (0 <= arguments.temperature < math.inf and 0 < arguments.top_p <= 1):
        raise bitkiln.Error("--temperature must be at least 0, and --top-p above 0 and at most 1")
    prompt = sys.stdin.read() if arguments.prompt == "-" else arguments.prompt

    # These take seconds to import, which --help should not.
    import torch
    import transformers

    from bitkiln import _generation
    from bitkiln._tokenizer import read_tokenizer
    from bitkiln._views import usable_device
    from bitkiln.integrations.transformers._entry import is_dense, read_config

    if not sys.stderr.isatty():
        transformers.utils.logging.disable_progress_bar()
    device = usable_device(arguments.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    config = read_config(arguments.model, trust_remote_code=False)
    tokenizer = read_tokenizer(arguments.model)
    tokens = _prompt_tokens(tokenizer, prompt, arguments.raw)
    budget = _token_budget(config, len(tokens), arguments.max_new_tokens)
    model_is_dense = is_dense(arguments.model, config)
    if model_is_dense:
        _say(f"{arguments.model} is dense: rounding it to {arguments.bits or 4} bits as it loads")
    model = bitkiln.from_pretrained(
        arguments.model,
        activations=arguments.activations,
        batch_invariant=arguments.batch_invariant,
        fuse=arguments.fuse,
        quantize=_model_flags.rounding(arguments, model_is_dense),
        device_map=device,
        dtype=arguments.dtype or "auto",
    )

    torch.seed() if arguments.seed is None else torch.manual_seed(arguments.seed)
    steps = _generation.generate(
        model,
        torch.tensor([tokens]),
        budget,
        _generation.Sampler(arguments.temperature, arguments.top_p),
        static=arguments.compile or (device.type == "cuda" and not arguments.eager),
        compiled=arguments.compile,
        notify=_say,
    )
    streamer = transformers.TextStreamer(tokenizer, skip_special_tokens=True)
    ends = _end_tokens(model, tokenizer)
    new_tokens: list[int] = []
    times = [time.perf_counter()]
    for (token,) in steps:
        times.append(time.perf_counter())
        new_tokens.append(token)
        if token in ends:
            break
        if not arguments.json:
            streamer.put(torch.tensor([token]))

    skipped = _STARTING_TOKENS if len(new_tokens) > _STARTING_TOKENS else 0
    rate = (len(new_tokens) - skipped) / (times[-1] - times[skipped])
    report = {
        "text": tokenizer.decode(new_tokens, skip_special_tokens=True),
        "device": str(device),
        "prompt_tokens": len(tokens),
        "new_tokens": len(new_tokens),
        "seconds_to_first_token": times[1] - times[0],
        "tokens_per_second": rate,
    }
    if arguments.json:
        print_report(arguments, report, "")
        return
    streamer.end()
    _say(
        f"{len(new_tokens)} tokens on {device}: {rate:.1f} tokens/s, "
        f"the first after {times[1] - times[0]:.2f} s"
    )
