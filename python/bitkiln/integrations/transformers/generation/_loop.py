"""The loop of generate(). It gives what Transformers' own loop gives.

On a GPU the host never holds the device up: it queues the model's next step before it waits to
learn whether the text has ended. Only the model runs ahead like that. Processors, stopping
criteria and random numbers are used exactly as often as Transformers would use them.
"""

from __future__ import annotations

from typing import Any

import torch
from transformers import generation

from bitkiln._errors import Error
from bitkiln.integrations.transformers.generation._choice import Choice
from bitkiln.integrations.transformers.generation._engine import Engine
from bitkiln.integrations.transformers.generation._request import Request

# Where a step is only queued, and the host is free while it runs.
QUEUEING_DEVICES = ("cuda",)
# The host decides these from the tokens alone.
_HOST_CRITERIA = (generation.MaxLengthCriteria, generation.EosTokenCriteria)


def max_length(criteria: Any) -> int:
    return min(int(c.max_length) for c in criteria if type(c) is generation.MaxLengthCriteria)


class _Readback:
    """Copies a vector to the host, without waiting for work that is queued later."""

    def __init__(self, size: int, dtype: torch.dtype, device: torch.device) -> None:
        on_gpu = device.type == "cuda"
        self._host = torch.empty(size, dtype=dtype, device="cpu", pin_memory=on_gpu)
        self._stream = torch.cuda.current_stream(device) if on_gpu else None
        self._copied = torch.cuda.Event() if on_gpu else None

    def send(self, vector: torch.Tensor) -> None:
        self._host.copy_(vector, non_blocking=True)
        if self._copied is not None:
            self._copied.record(self._stream)

    def receive(self) -> list[int]:
        if self._copied is not None:
            self._copied.synchronize()
        return self._host.tolist()


def run(engine: Engine, request: Request, choice: Choice, criteria: Any, streamer: Any) -> Any:
    callers_device, is_queued = request.input_ids.device, engine.device.type in QUEUEING_DEVICES
    others = generation.StoppingCriteriaList(c for c in criteria if type(c) not in _HOST_CRITERIA)
    new_tokens = _Readback(request.batch, torch.int64, engine.device)
    stopped = _Readback(request.batch, torch.int32, engine.device) if others else None
    ends, unfinished = set(choice.end_tokens), list(range(request.batch))

    if streamer is not None:
        streamer.put(request.input_ids.cpu())
    engine.start()
    while True:
        choice.process(engine.text, engine.scores, callers_device)
        engine.append()
        new_tokens.send(engine.text[:, -1])
        if stopped is not None:
            verdicts = others(engine.text.to(callers_device, copy=True), choice.scores)
            choice.finished |= verdicts.to(engine.device)
            stopped.send(choice.finished)

        is_full = engine.length >= request.max_slots
        runs_ahead = is_queued and not is_full and engine.may_run_ahead()
        if runs_ahead:
            engine.advance()

        tokens = new_tokens.receive()
        if any(tokens[row] < 0 for row in unfinished):
            raise Error("no token can be drawn: a row's scores hold a NaN, or none is finite")
        unfinished = [row for row in unfinished if tokens[row] not in ends]
        if stopped is not None:
            flags = stopped.receive()
            unfinished = [row for row in unfinished if not flags[row]]
        if streamer is not None:
            streamer.put(torch.tensor(tokens, device="cpu"))
        if is_full or not unfinished:
            break
        if not runs_ahead:
            engine.advance()

    sequences = engine.text.to(callers_device, copy=True, memory_format=torch.contiguous_format)
    engine.finish()
    if streamer is not None:
        streamer.end()
    if not request.config.return_dict_in_generate:
        return sequences
    cache = {request.cache_keyword: request.cache}
    return generation.GenerateDecoderOnlyOutput(
        sequences=sequences, scores=choice.scores, logits=choice.logits, **cache
    )
