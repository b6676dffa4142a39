"""Hold back the facts of steady steps, and have them heard together.

Between two of PyTorch's operators our code leaves the processor's caches, and runs several times slower than in a row.
"""

from __future__ import annotations

import collections
import time
from collections.abc import Callable, Iterator

from gradsleuth.facts.base import Fact
from gradsleuth.facts.loop import Backward, Clip, ScalerStep, SchedulerStep, Update, ZeroGrad

ROUTINE = frozenset({Backward, ZeroGrad, Clip, ScalerStep, SchedulerStep, Update})
MAX_STEPS, MAX_FACTS = 256, 2048
MAX_SECONDS = 2.0  # Judged by the pace of the steps before.
SHARE = 1 / 8  # Of the steps so far, so that a short run is heard promptly.


class EventBuffer:
    def __init__(self, hear: Callable[[Fact], None], hear_late: Callable[[Iterator[Fact]], None]) -> None:
        self.facts: collections.deque[Fact] = collections.deque()
        self._hear, self._hear_late = hear, hear_late
        self._step, self._time = 0, time.monotonic()

    def deadline(self, step: int) -> float:
        """The step by which what is held back from now on must be heard."""
        now = time.monotonic()
        pace = (step - self._step) / max(now - self._time, 1e-9)
        self._step, self._time = step, now
        return step + int(min(MAX_STEPS, MAX_SECONDS * pace, SHARE * step))

    def drain(self) -> None:
        """Each fact is heard with the optimizers' counts as they were at the time."""
        if len(self.facts) == 1:
            self._hear(self.facts.pop())
            return
        facts, self.facts = self.facts, collections.deque()
        for fact in facts:
            if type(fact) is Update:
                fact.optimizer.updates -= 1
        try:
            self._hear_late(_counted(facts, leave=1))
            for fact in _counted(facts, leave=0):
                self._hear(fact)
        finally:  # A signal's handler may have raised.
            self.facts.extendleft(reversed([*_counted(facts, leave=0)]))


def _counted(facts: collections.deque[Fact], leave: int) -> Iterator[Fact]:
    while len(facts) > leave:
        fact = facts.popleft()
        if type(fact) is Update:
            fact.optimizer.updates += 1
        yield fact
