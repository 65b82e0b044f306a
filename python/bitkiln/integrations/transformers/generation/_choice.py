"""How scores become the next token: Transformers' processors, its sampling, and its padding."""

from __future__ import annotations

import math
import threading
from typing import Any

import torch
from transformers import generation

from bitkiln._binding.decoder import Sampler

# While a thread captures a CUDA graph, torch may refuse random numbers to the others.
RANDOM_NUMBERS_LOCK = threading.Lock()

# The filters that the native sampler applies, last first, with their settings' names.
_NATIVE_FILTERS = {
    generation.MinPLogitsWarper: "min_p",
    generation.TopPLogitsWarper: "top_p",
    generation.TopKLogitsWarper: "top_k",
    generation.TemperatureLogitsWarper: "temperature",
}


def _is_usual(warper: Any) -> bool:
    return (
        getattr(warper, "min_tokens_to_keep", 1) == 1
        and getattr(warper, "filter_value", -math.inf) == -math.inf
        and getattr(warper, "top_p", 1) > 0
        and math.isfinite(getattr(warper, "temperature", 1))
    )


def _minimum_length(processor: Any) -> int | None:
    if type(processor) is generation.MinLengthLogitsProcessor:
        return int(processor.min_length)
    if type(processor) is generation.MinNewTokensLengthLogitsProcessor:
        return int(processor.prompt_length_to_skip + processor.min_new_tokens)
    return None


class Choice:
    def __init__(
        self, config: Any, processors: Any, criteria: Any, batch: int, device: torch.device
    ) -> None:
        self._samples, self._processors = bool(config.do_sample), list(processors)
        records = config.return_dict_in_generate
        self.scores: tuple[torch.Tensor, ...] | None = None
        self.logits: tuple[torch.Tensor, ...] | None = None
        if records and config.output_scores:
            self.scores = ()
        if records and config.output_logits:
            self.logits = ()
        self._banned_ends: dict[int, torch.Tensor] = {}

        self.finished = torch.zeros(batch, dtype=torch.int32, device=device)
        ends = [c.eos_token_id for c in criteria if type(c) is generation.EosTokenCriteria]
        self.end_tokens = [token for tokens in ends for token in tokens.flatten().tolist()]
        self._ends = torch.tensor(self.end_tokens, dtype=torch.int64, device=device)
        # Without an end token, Transformers lets a finished row go on.
        pads = config._pad_token_tensor is not None and any(
            hasattr(criterion, "eos_token_id") for criterion in criteria
        )
        self._pad_token = int(config._pad_token_tensor) if pads else None
        self._noise: torch.Tensor | None = None
        self._delegated = 0  # how many of the last processors the native sampler stands for

    def native_sampler(self, scores: torch.Tensor) -> Sampler:
        """From now on this sampler chooses, after process() and draw_noise()."""
        settings: dict[str, Any] = {}
        remaining = list(self._processors)
        if self._samples:
            self._noise = settings["noise"] = torch.empty_like(scores)
            for kind, name in _NATIVE_FILTERS.items() if self.scores is None else ():
                if remaining and type(remaining[-1]) is kind and _is_usual(remaining[-1]):
                    settings[name] = getattr(remaining.pop(), name)
        self._delegated = len(self._processors) - len(remaining)
        if self._pad_token is not None:
            ends = self._ends if self.end_tokens else None
            settings |= {"finished": self.finished, "end_tokens": ends}
            settings["pad_token"] = self._pad_token
        return Sampler(**settings)

    def process(self, text: torch.Tensor, scores: torch.Tensor, device: torch.device) -> None:
        """Applies the processors to `scores` in place. They expect their inputs on `device`."""
        processors = self._processors[: len(self._processors) - self._delegated]
        if self.scores is None and self.logits is None:
            while processors and (minimum := _minimum_length(processors[0])) is not None:
                if text.shape[1] < minimum:
                    self._ban_ends(processors[0], scores)
                del processors[0]
            if not processors:
                return
        logits = scores.to(device, copy=True)
        processed = generation.LogitsProcessorList(processors)(text.to(device, copy=True), logits)
        if self.logits is not None:
            self.logits += (logits,)
        if self.scores is not None:
            self.scores += (processed,)
        scores.copy_(processed)

    def _ban_ends(self, processor: Any, scores: torch.Tensor) -> None:
        """What a processor for a minimum length does, in one kernel instead of six."""
        if id(processor) not in self._banned_ends:
            ends = processor.eos_token_id.flatten().to(scores.device, torch.int64)
            self._banned_ends[id(processor)] = ends[(ends >= 0) & (ends < scores.shape[1])]
        scores.index_fill_(1, self._banned_ends[id(processor)], -math.inf)

    def draw_noise(self) -> None:
        if self._noise is not None:
            with RANDOM_NUMBERS_LOCK:
                self._noise.exponential_()

    def choose(self, scores: torch.Tensor) -> torch.Tensor:
        """What the native sampler does, in torch."""
        if self._samples:
            with RANDOM_NUMBERS_LOCK:
                tokens = torch.multinomial(scores.softmax(-1), 1).squeeze(1)
        else:
            tokens = scores.argmax(-1)
        # A lone row ends the call as it finishes.
        if self._pad_token is not None and len(tokens) > 1:
            tokens = torch.where(self.finished != 0, self._pad_token, tokens)
            self.finished |= (tokens[:, None] == self._ends).any(1)
        return tokens
