import argparse
import math
from pathlib import Path
from typing import Any

import bitkiln
from bitkiln._commands import (
    _model_flags,
    _rounding_flags,
    add_json_flag,
    positive_integer,
    print_report,
)

_ROWS_AT_ONCE = 256  # of logits, which are widened to float32


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _model_flags.add_arguments(parser, calibrates=True)
    parser.add_argument("--text", type=Path, metavar="FILE", required=True, help="to predict")
    parser.add_argument("--reference", metavar="DENSE", help="a model to compare with")
    parser.add_argument(
        "--window", type=positive_integer, metavar="N", help="tokens at once. Default: up to 2048"
    )
    parser.add_argument(
        "--max-tokens", type=positive_integer, metavar="N", help="default: the whole text"
    )
    parser.add_argument("--device", help="default: cuda if there is a GPU, else cpu")
    parser.add_argument(
        "--dtype", choices=_model_flags.DTYPES, help="default: the model's; float32 on a CPU"
    )
    add_json_flag(parser)


def _windows(arguments: argparse.Namespace, config: Any, text: str) -> list[list[int]]:
    from bitkiln._tokenizer import longest_window, token_windows

    positions = getattr(config.get_text_config(decoder=True), "max_position_embeddings", None)
    if arguments.window == 1 or (arguments.window or 0) > (positions or math.inf):
        raise bitkiln.Error(f"--window is {arguments.window}; expected 2 to {positions or 'any'}")
    tokenizer = _model_flags.tokenizer_of(arguments.model)
    length = arguments.window or longest_window(config, tokenizer)
    windows = token_windows(tokenizer, [text], length)
    if arguments.reference not in (None, arguments.model) and windows != token_windows(
        _model_flags.tokenizer_of(arguments.reference), [text], length
    ):
        raise bitkiln.Error(f"{arguments.reference} has another tokenizer than {arguments.model}")
    if arguments.max_tokens is not None:
        windows = [w[: max(0, arguments.max_tokens - i * length)] for i, w in enumerate(windows)]
    if not (windows := [window for window in windows if len(window) > 1]):
        raise bitkiln.Error(f"{arguments.text} gives fewer than 2 tokens")
    return windows


def _load(name: str, arguments: argparse.Namespace, is_reference: bool) -> Any:
    """A dense model stays dense, unless it is the one to evaluate and a flag rounds it."""
    import torch

    from bitkiln._binding.views import usable_device
    from bitkiln.integrations.transformers._adapter_files import with_adapter
    from bitkiln.integrations.transformers._classes import model_class
    from bitkiln.integrations.transformers._entry import is_dense, read_config

    device = usable_device(arguments.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    dtype = arguments.dtype or ("float32" if device.type == "cpu" else "auto")
    base = _model_flags.base_of(name)
    config = read_config(base, trust_remote_code=False)
    rounding = None if is_reference else _model_flags.rounding(arguments, is_dense=False)
    if rounding is None and is_dense(base, config):
        model = model_class(config).from_pretrained(base, device_map=device, dtype=dtype)
        model = model if base == name else with_adapter(model, name, {})
    else:
        options = {} if is_reference else _model_flags.layer_options(arguments)
        model = bitkiln.from_pretrained(
            name, quantize=rounding, device_map=device, dtype=dtype, **options
        )
    if config.is_encoder_decoder or not model.can_generate():
        raise bitkiln.Error(f"{name} is a {type(model).__name__}, not a causal language model")
    return model


def _sums(logits: list[Any], following: Any) -> Any:
    """Over these tokens: each model's loss, and with a reference the divergence and agreements."""
    import torch

    ours, *theirs = logs = [each.float().log_softmax(-1) for each in logits]
    columns = [-each.gather(1, following[:, None])[:, 0] for each in logs]
    for reference in theirs:
        if reference.shape != ours.shape:
            sizes = f"{reference.shape[1]} tokens, and the model {ours.shape[1]}"
            raise bitkiln.Error(f"the reference has a vocabulary of {sizes}")
        terms = torch.where(reference.isneginf(), 0, reference.exp() * (reference - ours))
        columns += [terms.sum(-1), reference.argmax(-1) == ours.argmax(-1)]
    return torch.stack([column.double().sum() for column in columns])


def _means(models: list[Any], windows: list[list[int]]) -> list[float]:
    import torch
    from tqdm import tqdm

    total: Any = 0
    for window in tqdm(windows, "Evaluating", disable=None):
        ids = torch.tensor(window, device=models[0].device)
        with torch.no_grad():
            outputs = (model(input_ids=ids[None], use_cache=False) for model in models)
            # An adapter may put tokens of its own first.
            logits = [each.logits[0, -len(ids) : -1] for each in outputs]
        runs = (each.split(_ROWS_AT_ONCE) for each in (*logits, ids[1:]))
        for *rows, following in zip(*runs, strict=True):
            total = total + _sums(rows, following)
    if not total.isfinite().all():
        raise bitkiln.Error("the logits are not all finite; in float16, try --dtype bfloat16")
    return list((total / sum(len(window) - 1 for window in windows)).tolist())


def run(arguments: argparse.Namespace) -> None:
    text = _rounding_flags.read_text(arguments.text)

    # This takes seconds to import, which --help should not.
    from bitkiln.integrations.transformers._entry import read_config

    _model_flags.quiet_progress()
    config = read_config(_model_flags.base_of(arguments.model), trust_remote_code=False)
    windows = _windows(arguments, config, text)
    models = [_load(arguments.model, arguments, is_reference=False)]
    if arguments.reference is not None:
        models.append(_load(arguments.reference, arguments, is_reference=True))
    loss, *compared = _means(models, windows)
    tokens = sum(len(window) - 1 for window in windows)
    report = {"tokens": tokens, "window": len(windows[0]), "perplexity": math.exp(loss)}
    lines = [
        f"{tokens} tokens predicted, in windows of {len(windows[0])}",
        f"perplexity       {math.exp(loss):.3f}",
    ]
    if compared:
        theirs, divergence, agreement = compared
        report["reference_perplexity"] = math.exp(theirs)
        report |= {"kl_divergence": divergence, "top1_agreement": agreement}
        lines[-1] += f", {math.expm1(loss - theirs):+.1%} on the reference's {math.exp(theirs):.3f}"
        lines += [f"KL divergence    {divergence:.4f}", f"top-1 agreement  {agreement:.1%}"]
    print_report(arguments, report, "\n".join(lines))
