"""Writes the files of a saved model that are not weights."""

from __future__ import annotations

import copy
import json
import tempfile
from pathlib import Path
from typing import Any

import transformers
from transformers.dynamic_module_utils import custom_object_save

from bitkiln.integrations.transformers._saving._plan import Plan


def write_configs(directory: Path, model: Any, plan: Plan, untied: list[str]) -> Any:
    """Returns the model's config as it is saved."""
    origin = plan.origin
    config = copy.deepcopy(model.config)  # saving a config changes it
    config.dtype, config.architectures = model.dtype, [type(model).__name__]
    for holder in (config, config.get_text_config(decoder=True)):
        vars(holder).pop("quantization_config", None)
        # Where other ties remain, the flag still stands for them.
        if untied and len(untied) == len(model.all_tied_weights_keys):
            holder.tie_word_embeddings = False
    if model._auto_class is not None:
        custom_object_save(model, directory, config=config)
    config.save_pretrained(directory)
    if model.can_generate():
        copy.deepcopy(model.generation_config).save_pretrained(directory)

    written = json.loads((directory / "config.json").read_text())
    if not plan.names.prefix and "config.json" in origin.configs:
        written = _with_stored_identity(written, json.loads(origin.configs["config.json"]), model)
    if plan.quantized or (origin.has_unused_layers and not origin.is_dequantized):
        written["quantization_config"] = _write_quantization_configs(directory, plan)
    _write(directory / "config.json", written)
    return config


def _write(path: Path, content: Any) -> None:
    # The keys are not sorted, because the first rule that matches a module applies to it.
    path.write_text(json.dumps(content, indent=2) + "\n")


def is_language_model_of(model: Any, stored: dict[str, Any]) -> bool:
    """Whether only the language model was loaded from a checkpoint with this config."""
    text = stored.get("text_config")
    is_text = isinstance(text, dict) and text.get("model_type") == model.config.model_type
    return is_text and not hasattr(model.config, "text_config") and model.can_generate()


def _with_stored_identity(written: dict[str, Any], stored: dict[str, Any], model: Any) -> Any:
    """Transformers runs some models as others, and would save them under those others' names."""
    if is_language_model_of(model, stored):  # the other parts are among the unused tensors
        outer = {key: value for key, value in stored.items() if key != "quantization_config"}
        outer |= {key: written["dtype"] for key in ("dtype", "torch_dtype") if key in outer}
        outer |= {
            key: written[key] for key in {"tie_word_embeddings"} & outer.keys() & written.keys()
        }
        del written["architectures"]
        return outer | {"text_config": written}
    classes = stored.get("architectures") or []
    is_same_class = type(model).__name__ in classes
    is_same_class = is_same_class or not any(hasattr(transformers, name) for name in classes)
    if is_same_class or _config_class_of(stored) is type(model.config):
        _restore_model_types(written, stored)
        is_same_class = is_same_class or _name_in_family(model, stored["model_type"]) in classes
    if classes and is_same_class and type(model).__module__.startswith("transformers."):
        written["architectures"] = classes
    return written


def _config_class_of(stored: dict[str, Any]) -> type | None:
    """The class that Transformers picks for this config, which its other settings may change."""
    if stored.get("model_type") not in transformers.CONFIG_MAPPING:
        return None
    with tempfile.TemporaryDirectory() as directory:
        _write(Path(directory, "config.json"), stored)
        return type(transformers.AutoConfig.from_pretrained(directory, trust_remote_code=False))


def _name_in_family(model: Any, model_type: str) -> str:
    """The name of that family's class for the model's task."""
    configs = type(model.config), transformers.CONFIG_MAPPING[model_type]
    ours, theirs = (config.__name__.removesuffix("Config") for config in configs)
    return type(model).__name__.replace(ours, theirs, 1)


def _restore_model_types(written: dict[str, Any], stored: dict[str, Any]) -> None:
    for key, value in stored.items():
        if key == "model_type" and value:
            written[key] = value
        elif isinstance(value, dict) and isinstance(written.get(key), dict):
            _restore_model_types(written[key], value)


def _write_quantization_configs(directory: Path, plan: Plan) -> dict[str, Any]:
    """Writes the files that repeat the quantization config, and returns it for config.json."""
    origin, config = plan.origin, plan.rules.edited(plan.dense_layers)
    texts = {name: text for name, text in origin.configs.items() if name != "config.json"}
    if config == origin.quantization_config and origin.bundles:
        for name, text in texts.items():
            (directory / name).write_text(text)
    elif "hf_quant_config.json" in texts:
        content = json.loads(texts["hf_quant_config.json"])
        excluded = [*(content["quantization"].get("exclude_modules") or ()), *plan.dense_layers]
        content["quantization"]["exclude_modules"] = list(dict.fromkeys(excluded))
        _write(directory / "hf_quant_config.json", content)
    # Whoever saves config.json next sorts its keys, so the order of the rules needs this file.
    file = directory / "quantize_config.json"
    if (config.get("dynamic") or file.name in texts) and not file.exists():
        _write(file, config)
    stored = json.loads(origin.configs.get("config.json", "{}")).get("quantization_config")
    is_repeated = file.name in texts or "quant_config.json" in texts
    return stored if stored and is_repeated and config == origin.quantization_config else config
