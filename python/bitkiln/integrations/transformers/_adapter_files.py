"""A directory or repository that holds only a PEFT adapter, and names its base model."""

from __future__ import annotations

import importlib
import importlib.util
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bitkiln._errors import Error, FormatError
from bitkiln.integrations.transformers import _model_files


def base_of(name: str, hub: Mapping[str, Any]) -> str | None:
    """None unless `name` is such an adapter."""
    if _model_files.find_file(name, "config.json", hub):
        return None
    if (file := _model_files.find_file(name, "adapter_config.json", hub)) is None:
        return None
    _model_files.check_config(file)
    base = json.loads(Path(file).read_bytes()).get("base_model_name_or_path")
    if not base or not isinstance(base, str):
        raise FormatError(f"{file} names no base model: its base_model_name_or_path is {base!r}")
    if importlib.util.find_spec("peft") is None:
        raise Error(f"{name} is an adapter, which needs PEFT: pip install peft")
    return base


def task_of(name: str, hub: Mapping[str, Any]) -> str:
    task = importlib.import_module("peft").PeftConfig.from_pretrained(name, **hub).task_type
    return str(getattr(task, "value", task or ""))


def with_adapter(model: Any, name: str, hub: Mapping[str, Any]) -> Any:
    """A PeftModel. PEFT passes over tensors that the model has no place for, and this does not."""
    peft = importlib.import_module("peft")
    config = peft.PeftConfig.from_pretrained(name, **hub)
    config.inference_mode = True
    tuned = peft.get_peft_model(model, config)
    report = tuned.load_adapter(name, "default", **hub)
    if report.unexpected_keys:
        raise FormatError(f"{name}: the model has no place for {min(report.unexpected_keys)}")
    if report.missing_keys:
        raise FormatError(f"{name} lacks {min(report.missing_keys)}")
    return tuned.eval()
