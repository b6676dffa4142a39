"""Keep the latest rises of each optimizer's learning rate, with what made them."""

import math
from collections import deque
from dataclasses import dataclass

from gradsleuth._weak import WeakKeyDictionary
from gradsleuth.facts.loop import SchedulerStep, StateLoaded, Update
from gradsleuth.facts.subjects import Optimizer, Site

MAX_RISES = 64
MAX_SETTERS = 8  # This many calls that set learning rates may come between two updates of one optimizer.
PAUSE = 8  # A rise is over once the rate has not grown for this many updates.
JUMP, JUMP_UPDATES = 2.5, 4  # A rate jumps if it grows this many times within this many updates. No warm-up does,
SETTLED = 16  # once the optimizer has made this many updates.


@dataclass(eq=False)
class RateRise:
    """Updates over which the learning rate of one parameter group has grown."""

    optimizer: Optimizer
    site: Site | None
    """The line of `optimizer.step()`."""
    set_by: SchedulerStep | StateLoaded | None
    """This is None if the program has written the rate into `param_groups`."""
    group: int
    low: float
    high: float
    earlier_peak: float
    stair: int
    """How many rises have come directly before this one, with no fall between them."""
    first_step: int
    last_step: int
    first_update: int
    last_update: int
    """These two count the optimizer's own updates."""
    is_jump: bool = False
    fell_on: int | None = None
    """The step on which the rate was at least halfway back down, on a logarithmic scale."""


@dataclass
class _Rates:
    latest: tuple[float, ...]
    peaks: tuple[float, ...]
    rise: RateRise | None = None
    stairs: int = 0


class RateRises:
    def __init__(self) -> None:
        self.recent: deque[RateRise] = deque(maxlen=MAX_RISES)
        self._setters: deque[tuple[Optimizer, SchedulerStep | StateLoaded]] = deque(maxlen=MAX_SETTERS)
        self._rates: WeakKeyDictionary[Optimizer, _Rates] = WeakKeyDictionary()
        self._previous: Update | None = None

    def note_setter(self, optimizer: Optimizer, fact: SchedulerStep | StateLoaded) -> None:
        self._setters.append((optimizer, fact))

    def add(self, fact: Update, step: int) -> None:
        previous, self._previous = self._previous, fact
        if previous is not None and previous.optimizer is fact.optimizer and previous.rates == fact.rates:
            return
        rates = self._rates.get(fact.optimizer)
        if rates is None or len(rates.latest) != len(fact.rates):
            if fact.rates:  # A rate on an accelerator is read only on some steps.
                self._rates[fact.optimizer] = _Rates(fact.rates, fact.rates)
            return
        old, new, rise = rates.latest, fact.rates, rates.rise
        if rise is not None and new[rise.group] < old[rise.group]:
            rates.stairs = 0
            if rise.fell_on is None and new[rise.group] <= math.sqrt(rise.low * rise.high):
                rise.fell_on = step
        if grown := [(new[group] / old[group], -group) for group in range(len(new)) if new[group] > old[group] > 0]:
            factor, group = max(grown)
            self._grow(rates, fact, step, -group, factor)
        rates.latest, rates.peaks = new, tuple(map(max, rates.peaks, new))

    def _setter(self, fact: Update) -> SchedulerStep | StateLoaded | None:
        latest = next((each for optimizer, each in reversed(self._setters) if optimizer is fact.optimizer), None)
        return latest if latest is not None and latest.rates == fact.rates else None

    def _grow(self, rates: _Rates, fact: Update, step: int, group: int, factor: float) -> None:
        rise, update = rates.rise, fact.optimizer.updates
        is_over = rise is None or not rates.stairs or update - rise.last_update > PAUSE
        if rise is None or is_over or (factor >= JUMP and update - rise.first_update >= JUMP_UPDATES):
            levels = rates.latest[group], fact.rates[group], rates.peaks[group]
            times = step, step, update, update
            rise = RateRise(fact.optimizer, fact.site, self._setter(fact), group, *levels, rates.stairs, *times)
            rates.rise, rates.stairs = rise, rates.stairs + 1
            self.recent.append(rise)
        is_young, rise.last_update = update - rise.first_update < JUMP_UPDATES, update
        if is_young or not rise.is_jump:
            rise.high, rise.last_step = max(rise.high, fact.rates[rise.group]), step
        # A climb from near zero, as in a cycle, also begins with large factors. It stays far below its earlier peak.
        is_far = (factor >= JUMP and rise.high >= rise.earlier_peak / JUMP) or rise.high >= JUMP * rise.earlier_peak
        rise.is_jump |= is_young and is_far and update > SETTLED
