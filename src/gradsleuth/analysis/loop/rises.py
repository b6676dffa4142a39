"""Find where a loss jumps or turns upward, and follow it until it has recovered."""

import itertools
import math
import statistics
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from gradsleuth.facts.loop import Update
from gradsleuth.facts.subjects import Site

WINDOW = 32  # The usual level and noise of a loss are those of this many steps.
BLOCK = 8  # They are computed again after this many steps. A loss has recovered once this many are mostly usual.
MIN_STEPS = 24  # Fewer steps than this do not show what is usual.
FOLLOWED = 64  # The losses of this many steps of a rise are kept.
MAX_OPEN = 4  # Rises of one loss that are followed at a time.
JUMP_NOISE = 4.0  # A jump is this many times the change from step to step that nine steps in ten stay below,
JUMP_LEVEL = 0.5  # and this share of the level,
JUMP_GAIN = 0.2  # and this share of what the loss has fallen since the start.
DRIFT_NOISE = 2.0  # The level of many steps is surer than one loss, so it needs only this many times that change.
BACK = 0.25  # A loss is back at its level once it is within this share of the smallest jump.


class Reading(NamedTuple):
    step: int
    loss: float
    """This is infinite for a NaN too."""
    updates: int
    """The number of optimizer steps before it."""
    update: Update | None
    """The latest of them."""


class Usual(NamedTuple):
    """What a loss was like over some steps."""

    level: float
    margin: float
    """The smallest rise above the level that counts."""
    first: float
    """The loss at the start of the training."""
    positive: bool

    @property
    def limit(self) -> float:
        return self.level + self.margin

    @property
    def back(self) -> float:
        return self.level + BACK * self.margin


@dataclass(eq=False)
class Rise:
    """A stretch of steps on which one line's loss is above what was usual."""

    site: Site | None
    usual: Usual
    before: list[Reading]
    began: Reading
    gradual: bool
    """Whether the loss has crept up. `began` is then about where it turned, and `readings` start later."""
    takes_turns: bool
    """Whether other lines call backward between this line's steps, as in a GAN."""
    in_aftermath: bool
    """Whether the loss had not recovered from an earlier rise."""
    readings: list[Reading] = field(default_factory=list)
    latest: deque[Reading] = field(default_factory=lambda: deque(maxlen=BLOCK))
    steps: int = 0
    peak: float = -math.inf
    """The highest finite loss."""
    plateau: float = -math.inf
    """The highest level that the loss has held for several steps."""
    recovered_on: int | None = None

    @property
    def level(self) -> float:
        return statistics.median_low(each.loss for each in self.latest)

    def add(self, reading: Reading) -> bool:
        """Return whether the rise is to be judged now: when it ends, and each time that its length has doubled."""
        self.steps += 1
        self.latest.append(reading)
        if self.steps <= FOLLOWED:
            self.readings.append(reading)
        if self.peak < reading.loss < math.inf:
            self.peak = reading.loss
        if self.steps < BLOCK or (self.steps > FOLLOWED and self.steps % BLOCK):
            return False
        level, back = self.level, self.usual.back
        self.plateau = max(self.plateau, level)
        if level <= back and reading.loss <= self.usual.limit:
            self.recovered_on = next(each.step for each in self.latest if each.loss <= back)
            return True
        return self.steps > BLOCK and not self.steps & (self.steps - 1)


class RiseFinder:
    """Follows the loss of one line that calls backward, for one model."""

    def __init__(self, site: Site | None, model: int) -> None:
        self.site, self.model, self.steps = site, model, 0
        self.open: list[Rise] = []
        self._window: deque[Reading] = deque(maxlen=WINDOW)
        self._first = 0.0
        self._usual: Usual | None = None
        self._limit = math.inf
        self._best: Usual | None = None
        self._last_good: Reading | None = None
        """The middle of the latest steps on which the loss was near its best."""

    def add(self, reading: Reading) -> list[Rise]:
        """Return the rises that are to be judged now."""
        due = []
        if reading.loss > self._limit and self._usual is not None and self._may_open(reading):
            best, level = self._best, statistics.median(each.loss for each in list(self._window)[-BLOCK:])
            has_crept = best is not None and not self.open and level > best.level + best.margin / 2
            if best and self._last_good and has_crept and reading.loss < level + 2 * self._usual.margin:
                self._open(best, self._last_good, gradual=True)
            else:
                self._open(self._usual, reading, gradual=False)
        if self.open and (due := [rise for rise in self.open if rise.add(reading)]):
            self.open = [rise for rise in self.open if rise.recovered_on is None]
        if reading.loss < math.inf:
            self._window.append(reading)
            self.steps += 1
            if not self.steps % BLOCK:
                self._end_block()
        return due

    def _may_open(self, reading: Reading) -> bool:
        """The first steps of a jump hide any other, unless the loss has come down and the other is far higher."""
        if not self.open or reading.loss == math.inf:
            return not self.open
        rise = self.open[-1]
        is_higher = self._window[-1].loss <= self._limit and reading.loss > JUMP_NOISE * abs(rise.peak)
        return rise.steps >= WINDOW or is_higher

    def _open(self, usual: Usual, began: Reading, *, gradual: bool) -> None:
        before = list(self._window)
        takes_turns = before[-1].step - before[0].step > len(before) + 1
        in_aftermath = any(each.level > each.usual.limit for each in self.open)
        rise = Rise(self.site, usual, before, began, gradual, takes_turns, in_aftermath)
        self.open = [*self.open[1 - MAX_OPEN :], rise]

    def _end_block(self) -> None:
        losses = [each.loss for each in self._window]
        if self.steps == BLOCK:
            self._first = sum(losses[:3]) / 3
        if self.steps < MIN_STEPS:
            return
        changes = sorted([abs(after - before) for before, after in itertools.pairwise(losses)])
        noise, level = changes[-len(changes) // 10], sorted(losses[-WINDOW // 2 :])[WINDOW // 4]
        least = max(JUMP_LEVEL * abs(level), JUMP_GAIN * (self._first - level))
        self._usual = usual = Usual(level, max(JUMP_NOISE * noise, least), self._first, min(losses) >= 0)
        self._limit = usual.limit if usual.margin else math.inf
        if self._best is None or level + max(DRIFT_NOISE * noise, least) < self._best.limit:
            self._best = usual._replace(margin=max(DRIFT_NOISE * noise, least))
        if level <= self._best.back or self.open or self._last_good is None:
            self._last_good = self._window[-BLOCK]
        elif level > self._best.limit and self._best.margin:
            self._open(self._best, self._last_good, gradual=True)
            self.open[-1].add(self._window[-1])
