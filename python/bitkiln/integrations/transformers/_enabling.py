"""enable("transformers"): the only code that changes Transformers itself, and only when asked."""

from __future__ import annotations

import contextvars
import dataclasses
import functools
import warnings
from collections.abc import Mapping
from typing import Any

from transformers import modeling_utils
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

from bitkiln._binding.format_names import is_known_method
from bitkiln.integrations.transformers._entry import hide_stored_config, stored_config
from bitkiln.integrations.transformers._quantizer import RequestConfig
from bitkiln.integrations.transformers._request import Request

# Transformers runs these in its own way, which enabling leaves alone.
_LEFT_TO_TRANSFORMERS = ("bitsandbytes", "gguf", "mlx")


@dataclasses.dataclass
class _Attempt:
    """One run of Transformers' from_pretrained."""

    may_take: bool
    taken_method: str | None = None


_attempt: contextvars.ContextVar[_Attempt | None] = contextvars.ContextVar("attempt", default=None)


@functools.cache
def enable() -> None:
    base = modeling_utils.PreTrainedModel
    base.from_pretrained = classmethod(_with_retreat(base.from_pretrained.__func__))
    modeling_utils.get_hf_quantizer = functools.partial(_choose, modeling_utils.get_hf_quantizer)


def _method_of(config: Any) -> str:
    stored = stored_config(config) or {}
    settings = stored if isinstance(stored, Mapping) else stored.to_dict()
    method = settings.get("quant_method") or settings.get("method") or ""
    return str(getattr(method, "value", method)).lower()


def _choose(choose: Any, config: Any, given: Any, *others: Any, **keywords: Any) -> Any:
    attempt, method = _attempt.get(), _method_of(config)
    is_for_transformers = (
        method in _LEFT_TO_TRANSFORMERS
        or getattr(given, "dequantize", False)
        or getattr(config, "distributed_config", None) is not None
        or keywords.get("gguf_file") is not None
    )
    if attempt and attempt.may_take and is_known_method(method) and not is_for_transformers:
        attempt.taken_method = method
        hide_stored_config(config)
        given = RequestConfig(Request(), is_by_enable=True)
    return choose(config, given, *others, **keywords)


def _with_retreat(load: Any) -> Any:
    """What bitkiln cannot load is left to Transformers, which may have a way."""

    def run(attempt: _Attempt, *arguments: Any, **keywords: Any) -> Any:
        token = _attempt.set(attempt)
        try:
            return load(*arguments, **keywords)
        finally:
            _attempt.reset(token)

    @functools.wraps(load)
    def from_pretrained(*arguments: Any, **keywords: Any) -> Any:
        attempt = _Attempt(may_take=True)
        try:
            return run(attempt, *arguments, **keywords)
        except Exception as error:
            # Transformers ignores a method that it does not know, and would draw random weights.
            if attempt.taken_method not in AUTO_QUANTIZATION_CONFIG_MAPPING:
                raise
            refusal = error.with_traceback(None)  # its frames hold the half-loaded model
        try:
            model = run(_Attempt(may_take=False), *arguments, **keywords)
        except Exception as error:
            raise refusal from error
        warnings.warn(f"Transformers loaded this model without bitkiln: {refusal}", stacklevel=2)
        return model

    return from_pretrained
