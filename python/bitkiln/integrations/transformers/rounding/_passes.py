"""Forward passes that wait before each block of a model, so that all reach it before any runs it.

Each has a thread, as a coroutine would have a frame: only one runs at a time. The model's own code
carries whatever goes from block to block, so nothing here depends on a family's conventions.
"""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn


class Call(NamedTuple):
    module: nn.Module
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]


class _Stopped(BaseException):
    """Unwinds a pass whose result is not needed."""


class Pass(threading.Thread):
    def __init__(self, forward: Callable[[], Any]) -> None:
        super().__init__(name="bitkiln-calibration", daemon=True)
        self.waiting_at: Call | None = None  # None before it starts and after it ends
        self._forward = forward
        self._stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None
        self._goes_on: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._reports: queue.SimpleQueue[Call | BaseException | None] = queue.SimpleQueue()

    def advance(self) -> None:
        """Runs it up to its next pause() or its end, and raises what it raises."""
        self.waiting_at = None
        if self.ident is None:
            self.start()
        else:
            self._goes_on.put(True)
        report = self._reports.get()
        if isinstance(report, BaseException):
            raise report
        self.waiting_at = report

    def stop(self) -> None:
        if self.ident is not None:
            self._goes_on.put(False)
            self.join()

    def pause(self, call: Call) -> None:
        """For the pass's own thread."""
        self._reports.put(call)
        if not self._goes_on.get():
            raise _Stopped

    def run(self) -> None:
        try:
            if self._stream is not None:
                torch.cuda.set_stream(self._stream)
            with torch.no_grad():
                self._forward()
        except BaseException as error:
            self._reports.put(error)
        else:
            self._reports.put(None)
