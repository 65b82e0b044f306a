"""Which class loads a checkpoint."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from typing import Any

import torch
import transformers

# For a checkpoint whose class Transformers has under another name. The first that fits is taken.
_AUTO_CLASSES = (
    ("ForConditionalGeneration", "AutoModelForImageTextToText"),
    ("ForConditionalGeneration", "AutoModelForSeq2SeqLM"),
    ("ForMaskedLM", "AutoModelForMaskedLM"),
    ("", "AutoModelForCausalLM"),
    ("", "AutoModelForImageTextToText"),
    ("", "AutoModelForSeq2SeqLM"),
    ("", "AutoModelForMaskedLM"),
)
# By PEFT's task_type, the classes whose head an adapter brings with it.
_TASK_CLASSES = {
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
}


def model_class(config: Any, trust_remote_code: bool | None = None, task: str = "") -> Any:
    """The class that saved the model. Remote code is for when it is asked for, or needed."""
    if task in _TASK_CLASSES:
        classes = getattr(transformers, _TASK_CLASSES[task])._model_mapping
        if type(config) in classes:
            return classes[type(config)]
    remote = [key for key in getattr(config, "auto_map", None) or () if key.startswith("AutoModel")]
    is_remote_config = not type(config).__module__.startswith("transformers.")
    if not remote or not (trust_remote_code or is_remote_config):
        saved = list(config.architectures or [""])
        named = [getattr(transformers, name) for name in saved if hasattr(transformers, name)]
        # AutoConfig may know better: a "mistral" that has layer_types is a Ministral.
        if named and (
            type(config) is named[0].config_class
            or config.sub_configs
            or not saved[0].endswith("ForCausalLM")
        ):
            return named[0]
        for ending, name in _AUTO_CLASSES:
            classes = getattr(transformers, name)._model_mapping
            if saved[0].endswith(ending) and type(config) in classes:
                return classes[type(config)]
        if named:
            return named[0]
    names = [name for _, name in _AUTO_CLASSES if name in remote] + remote
    return getattr(transformers, names[0] if names else "AutoModelForCausalLM")


def without_absent_head(chosen: Any, config: Any, stored: Callable[[], Iterable[str]]) -> Any:
    """Sentence embedders often name the masked LM that they came from, but store its encoder alone.

    `stored` gives the names of the tensors, if they can be had.
    """
    encoders = transformers.AutoModel._model_mapping
    if not chosen.__name__.endswith("ForMaskedLM") or type(config) not in encoders:
        return chosen
    parts = {name.partition(".")[0] for name in stored()}
    if not parts or chosen.base_model_prefix in parts:
        return chosen
    with torch.device("meta"):
        encoder = transformers.AutoModel.from_config(copy.deepcopy(config), trust_remote_code=False)
    known = {name.partition(".")[0] for name in encoder.state_dict()}
    return type(encoder) if parts <= known else chosen
