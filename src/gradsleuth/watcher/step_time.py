"""How long a step takes, and how much longer with a tape."""

from __future__ import annotations

import math

from gradsleuth.capture.core import clock

QUICK_SECONDS = 0.015  # A step. A slower model earns the looks of its schedule, and a quicker one is given some.


class StepTime:
    """Each figure is the least seen, since evaluations and checkpoints lie between steps too."""

    def __init__(self) -> None:
        self.taped = False
        """The step under way has given a tape."""
        self._plain = self._deep = math.inf
        self._step, self._time = 0, clock.now()

    @property
    def is_slow(self) -> bool:
        return QUICK_SECONDS < self._plain < math.inf

    @property
    def tape_seconds(self) -> float:
        return max(self._deep - self._plain, 0.0) if self._deep < math.inf else 0.0

    def step_ended(self, step: int) -> None:
        now = clock.now()
        seconds = (now - self._time) / max(step - self._step, 1)
        if seconds > 0 and self._step:  # Another thread has another clock.
            if self.taped:
                self._deep = min(self._deep, seconds)
            else:
                self._plain = min(self._plain, seconds)
        self._step, self._time, self.taped = step, now, False
