"""Turns what the user gives for calibration into calls of the model."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from bitkiln._errors import Error
from bitkiln._tokenizer import longest_window, token_windows

_TOKENS_PER_BATCH = 8192
_MOST_BATCHES = 1024  # each takes a thread, and keeps its activations on the device


def forwards_for(model: Any, samples: Sequence[Any], tokenizer: Any) -> list[Callable[[], Any]]:
    """A sample is a text, or else a batch: a tensor, a tuple of arguments or a dict of keywords."""
    batches = [sample for sample in samples if not isinstance(sample, str)]
    if texts := [sample for sample in samples if isinstance(sample, str)]:
        batches += _batches_of(model, texts, tokenizer)
    if len(batches) > _MOST_BATCHES:
        raise Error(
            f"the calibration has {len(batches)} batches, counting one for {_TOKENS_PER_BATCH} "
            f"tokens of text; the limit is {_MOST_BATCHES}"
        )
    return [functools.partial(_run, model, batch) for batch in batches]


def _batches_of(model: Any, texts: list[str], tokenizer: Any) -> list[dict[str, torch.Tensor]]:
    length = longest_window(model.config, tokenizer)
    windows = token_windows(tokenizer, texts, length)
    if not windows:
        raise Error("the calibration's text has no tokens")
    whole = [window for window in windows if len(window) == length]
    count = _TOKENS_PER_BATCH // length
    groups = [whole[start : start + count] for start in range(0, len(whole), count)]
    groups += [[window] for window in windows if len(window) < length]
    names = ["input_ids", *(["decoder_input_ids"] if model.config.is_encoder_decoder else [])]
    return [dict.fromkeys(names, torch.tensor(group)) for group in groups]


def _run(model: Any, batch: Any) -> None:
    devices = (parameter.device for parameter in model.parameters() if not parameter.is_meta)
    device = next(devices, torch.device("cpu"))
    batch = dict(batch) if isinstance(batch, Mapping) else batch
    batch = tree_map_only(torch.Tensor, lambda tensor: tensor.to(device, copy=True), batch)
    keywords = batch if isinstance(batch, dict) else {}
    arguments = () if isinstance(batch, dict) else batch if isinstance(batch, tuple) else (batch,)
    # Each block runs twice on a batch, and would append to a cache both times.
    parameters = inspect.signature(model.forward).parameters
    if parameters.keys() & {"use_cache", "past_key_values", "cache_params"}:
        keywords["use_cache"] = False
    model(*arguments, **keywords)
