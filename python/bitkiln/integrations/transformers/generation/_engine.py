"""What the loop of generate() needs from a way of running a model."""

from __future__ import annotations

import abc

import torch

from bitkiln.integrations.transformers.generation._caches import RECURRENT_STATE
from bitkiln.integrations.transformers.generation._request import Request


class Engine(abc.ABC):
    """Making one may raise Unserved. After that it serves the request to its end."""

    scores: torch.Tensor  # float32 [batch, vocabulary], for the slot after the last token

    def __init__(self, request: Request, device: torch.device, kept: list[int]) -> None:
        self._request, self.device = request, device
        self._kept = kept  # by each layer of the request's cache
        self.length = request.prompt_slots  # the slots that hold a token
        self._first_given = self.length - request.input_ids.shape[1]
        self._tokens = torch.zeros(request.batch, self.length, dtype=torch.int64, device=device)
        self._tokens[:, self._first_given :] = request.input_ids

    @property
    def text(self) -> torch.Tensor:
        """The caller's input_ids, followed by the new tokens."""
        return self._tokens[:, self._first_given : self.length]

    def _make_room_for_tokens(self, slots: int) -> None:
        self._tokens = torch.nn.functional.pad(self._tokens, (0, slots - self._tokens.shape[1]))

    def may_run_ahead(self) -> bool:
        """Whether advance() is harmless even if the text turns out to have ended."""
        return not (self._request.returns_cache and RECURRENT_STATE in self._kept)

    @abc.abstractmethod
    def start(self) -> None:
        """Runs the prompt, and computes `scores`."""

    @abc.abstractmethod
    def append(self) -> None:
        """Chooses a token from `scores`, and appends it to each row."""

    @abc.abstractmethod
    def advance(self) -> None:
        """Runs the last token, and computes `scores`."""

    @abc.abstractmethod
    def finish(self) -> None:
        """If the caller can see the cache, fills it with every slot but the last."""
