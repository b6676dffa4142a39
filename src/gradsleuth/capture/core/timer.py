"""The clocks by which our own work is charged to a budget, and by which budgets grow."""

from __future__ import annotations

import time

import torch

HOST_ONLY = torch.accelerator.current_accelerator() is None

now = time.thread_time if HOST_ONLY else time.perf_counter
"""Processor time gives a busy machine the same checks as an idle one. With an accelerator, waiting is a cost too."""


class Age:
    """A callable that returns its own age in seconds, without the time that the machine gave to other programs."""

    def __init__(self) -> None:
        self._wall, self._processor = time.monotonic(), time.process_time()

    def __call__(self) -> float:
        wall = time.monotonic() - self._wall
        return min(wall, abs(time.process_time() - self._processor)) if HOST_ONLY else wall
