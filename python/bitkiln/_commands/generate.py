import argparse
import math
import sys
import time
from typing import Any

import bitkiln
from bitkiln._commands import _model_flags, add_json_flag, positive_integer, print_report

# The prompt gives the first token, and the second may wait for a graph.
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
    speed.add_argument("--eager", action="store_true", help="use Transformers' own loop")
    speed.add_argument(
        "--compile",
        action="store_true",
        help="use torch.compile where the native decoder cannot run",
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


def _end_tokens(model: Any, tokenizer: Any) -> list[int]:
    ends = model.generation_config.eos_token_id
    return sorted({*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id} - {None})


def _settings(arguments: argparse.Namespace, stored: Any, ends: list[int], budget: int) -> Any:
    """The flags alone decide how tokens are chosen, whatever the checkpoint suggests."""
    sampling = {"temperature": arguments.temperature, "top_p": arguments.top_p, "top_k": 0}
    return type(stored)(
        max_new_tokens=budget,
        eos_token_id=ends or None,
        pad_token_id=ends[0] if ends else None,
        bos_token_id=stored.bos_token_id,
        decoder_start_token_id=stored.decoder_start_token_id,
        forced_bos_token_id=stored.forced_bos_token_id,
        disable_compile=arguments.eager,
        do_sample=arguments.temperature > 0,
        **(sampling if arguments.temperature > 0 else {}),
    )


class _TimedStream:
    """A streamer that notes each token and when it came, and passes the text's tokens on."""

    def __init__(self, text: Any, ends: list[int]) -> None:
        self._text, self._ends, self._has_prompt = text, ends, False
        self.tokens: list[int] = []
        self.times = [time.perf_counter()]

    def put(self, tokens: Any) -> None:
        if self._has_prompt:
            self.times.append(time.perf_counter())
            self.tokens.append(int(tokens))
            if self._text is not None and self.tokens[-1] not in self._ends:
                self._text.put(tokens)
        self._has_prompt = True

    def end(self) -> None:
        if self._text is not None:
            self._text.end()


def _token_budget(config: Any, prompt_length: int, asked: int) -> int:
    if prompt_length == 0:
        raise bitkiln.Error("the prompt is empty")
    limit = getattr(config.get_text_config(decoder=True), "max_position_embeddings", None)
    if limit is not None and prompt_length >= limit:
        raise bitkiln.Error(f"the prompt has {prompt_length} tokens; the model's limit is {limit}")
    used = 1 if config.is_encoder_decoder else prompt_length
    return asked if limit is None else int(min(asked, limit - used))


def run(arguments: argparse.Namespace) -> None:
    if not (0 <= arguments.temperature < math.inf and 0 < arguments.top_p <= 1):
        raise bitkiln.Error("--temperature must be at least 0, and --top-p above 0 and at most 1")
    prompt = sys.stdin.read() if arguments.prompt == "-" else arguments.prompt

    # These take seconds to import, which --help should not.
    import torch
    import transformers

    from bitkiln._binding.views import usable_device
    from bitkiln.integrations.transformers._entry import is_dense, read_config

    _model_flags.quiet_progress()
    device = usable_device(arguments.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    base = _model_flags.base_of(arguments.model)
    config = read_config(base, trust_remote_code=False)
    tokenizer = _model_flags.tokenizer_of(arguments.model)
    tokens = _prompt_tokens(tokenizer, prompt, arguments.raw)
    budget = _token_budget(config, len(tokens), arguments.max_new_tokens)
    model_is_dense = is_dense(base, config)
    if model_is_dense:
        _say(f"{base} is dense: rounding it to {arguments.bits or 4} bits as it loads")
    model = bitkiln.from_pretrained(
        arguments.model,
        **_model_flags.layer_options(arguments),
        quantize=_model_flags.rounding(arguments, model_is_dense),
        device_map=device,
        dtype=arguments.dtype or "auto",
    )

    torch.seed() if arguments.seed is None else torch.manual_seed(arguments.seed)
    ends = _end_tokens(model, tokenizer)
    model.generation_config = _settings(arguments, model.generation_config, ends, budget)
    if base != arguments.model:
        model.get_base_model().generation_config = model.generation_config
    text = (
        None if arguments.json else transformers.TextStreamer(tokenizer, skip_special_tokens=True)
    )
    stream = _TimedStream(text, ends)
    ids = torch.tensor([tokens], device=device)
    compiling = {"compile_config": transformers.CompileConfig()} if arguments.compile else {}
    model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), streamer=stream, **compiling)

    new_tokens, times = stream.tokens, stream.times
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
    _say(
        f"{len(new_tokens)} tokens on {device}: {rate:.1f} tokens/s, "
        f"the first after {times[1] - times[0]:.2f} s"
    )
