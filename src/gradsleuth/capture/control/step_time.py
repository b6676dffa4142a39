"""Measure how long a step takes, and how much longer it takes with a tape."""

from __future__ import annotations

import math

from gradsleuth.capture.core import timer

QUICK_SECONDS = 0.015  # A model whose step takes longer than this is slow, and any other is quick.


class StepTime:
    """Each figure is the shortest seen, because evaluations and checkpoints also lie between two steps."""

    def __init__(self) -> None:
        self.taped = False
        """The current step has produced a tape."""
        self._plain = self._deep = math.inf
        self._step, self._time = 0, timer.step_time()

    @property
    def is_slow(self) -> bool:
        return QUICK_SECONDS < self._plain < math.inf

    @property
    def tape_seconds(self) -> float:
        return max(self._deep - self._plain, 0.0) if self._deep < math.inf else 0.0

    def step_ended(self, step: int) -> None:
        now = timer.step_time()
        seconds = (now - self._time) / max(step - self._step, 1)
        if seconds > 0 and self._step:  # The time can go back if training has moved to a thread with its own clock.
            if self.taped:
                self._deep = min(self._deep, seconds)
            else:
                self._plain = min(self._plain, seconds)
        self._step, self._time, self.taped = step, now, False
