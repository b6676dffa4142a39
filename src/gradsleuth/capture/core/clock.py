"""The clocks by which our own work is charged to a budget, and by which budgets grow."""

from __future__ import annotations

import time

import torch

HOST_ONLY = torch.accelerator.current_accelerator() is None

now = time.thread_time if HOST_ONLY else time.perf_counter
"""Processor time, so that a busy machine gets the same checks as an idle one. Waiting for a device is a cost too."""


class Age:
    """How long the run has taken. Time that the machine gave to other programs earns nothing."""

    def __init__(self) -> None:
        self._wall, self._processor = time.monotonic(), time.process_time()

    def __call__(self) -> float:
        wall = time.monotonic() - self._wall
        return min(wall, abs(time.process_time() - self._processor)) if HOST_ONLY else wall
