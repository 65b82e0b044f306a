"""One call of generate(), as Transformers has prepared it."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from transformers import DynamicCache
from transformers.generation import GenerationMode

_CACHE_KEYWORDS = ("cache", "past_key_values")  # Transformers is renaming it
_TEXT_INPUTS = {"attention_mask", "position_ids", "use_cache", "logits_to_keep", *_CACHE_KEYWORDS}


class Unserved(Exception):
    """Why a way of generating cannot be used, as a clause that can follow "since".

    It is raised only before anything that the caller can see has changed.
    """


@dataclasses.dataclass(frozen=True)
class Request:
    """A slot is a token's index in its row, counting padding and what the cache has seen."""

    input_ids: torch.Tensor  # the last slots of the prompt: all, some, or none beside embeddings
    config: Any  # a GenerationConfig
    model_inputs: dict[str, Any]
    cache_keyword: str
    cached: int  # the slots that the cache has seen
    prompt_slots: int
    max_slots: int
    mask: torch.Tensor | None  # bool [batch, prompt_slots] on the host; None if nothing is masked
    positions: torch.Tensor  # [..., 1 or batch, prompt_slots]

    @staticmethod
    def of(
        input_ids: torch.Tensor, config: Any, max_length: int, model_inputs: dict[str, Any]
    ) -> Request:
        mode = config.get_generation_mode()
        if mode not in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE):
            raise Unserved(f"the call asks for {mode.value.replace('_', ' ')}")
        if config.output_attentions or config.output_hidden_states:
            raise Unserved("the call asks for attentions or hidden states")
        keyword = next((key for key in _CACHE_KEYWORDS if model_inputs.get(key) is not None), None)
        if keyword is None or not config.use_cache:
            raise Unserved("the call keeps no cache of keys and values")
        cache = model_inputs[keyword]
        if type(cache) is not DynamicCache or cache.offloading:
            raise Unserved(f"the cache is not a plain DynamicCache, but a {type(cache).__name__}")
        if any(getattr(layer, "record_past", False) for layer in cache.layers):
            raise Unserved("the cache records its past")

        cached, mask = int(cache.get_seq_length()), model_inputs.get("attention_mask")
        slots = _prompt_slots(input_ids, config, model_inputs, cached)
        positions = model_inputs.get("position_ids")
        if positions is None or positions.ndim < 2 or positions.shape[-1] < slots - cached:
            raise Unserved("the model takes no position for each token")
        if positions.shape[-1] != slots:
            positions = torch.nn.functional.pad(positions[..., cached - slots :], (cached, 0))
        mask = None if mask is None else mask.bool().cpu()
        mask = None if mask is None or mask.all() else mask
        max_slots = slots + max(max_length - input_ids.shape[1], 1)
        return Request(
            input_ids, config, model_inputs, keyword, cached, slots, max_slots, mask, positions
        )

    @property
    def batch(self) -> int:
        return len(self.input_ids)

    @property
    def cache(self) -> Any:
        return self.model_inputs[self.cache_keyword]

    @property
    def returns_cache(self) -> bool:
        """Whether the caller can see the cache afterwards."""
        is_callers = getattr(self.cache, "_is_user_defined", False)
        return bool(self.config.return_dict_in_generate or is_callers)

    @property
    def other_inputs(self) -> set[str]:
        """What the model is given besides tokens, such as embeddings and images."""
        given = self.model_inputs.items()
        present = {key for key, value in given if value is not None and not _is_empty(value)}
        return present - _TEXT_INPUTS

    def prefill(self, model: Any) -> torch.Tensor:
        """Runs the prompt through the model's own code, into the cache; returns the scores."""
        outputs = model._prefill(self.input_ids, self.config, self.model_inputs)
        scores: torch.Tensor = outputs.logits[:, -1].to(torch.float32, copy=True)
        return scores


def _is_empty(value: Any) -> bool:
    return isinstance(value, dict) and all(each is None for each in value.values())


def _prompt_slots(ids: torch.Tensor, config: Any, model_inputs: dict[str, Any], cached: int) -> int:
    """The prompt either includes what the cache has seen, or follows it. The mask tells which."""
    mask, embeddings = model_inputs.get("attention_mask"), model_inputs.get("inputs_embeds")
    # Transformers drops a mask that hides nothing, and notes its length.
    masked = getattr(config, "_mask_length", None) if mask is None else mask.shape[-1]
    given = (ids if embeddings is None else embeddings).shape[1]
    slots = given if masked == given or embeddings is not None else cached + given
    if slots <= cached or slots < ids.shape[1] or masked not in (None, slots):
        raise Unserved("the lengths of the prompt, its mask and the cache do not agree")
    return int(slots)
