"""Compare the learning rates of a resumed start with those of the start that went on."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from gradsleuth.drills.comparison import RestartComparison
from gradsleuth.facts.findings import Picture
from gradsleuth.facts.restarts import StateItem, StateKind
from gradsleuth.facts.units import counted

TOLERANCE = 0.01  # A rate that is off by less than this share changes no result.
MAX_LAG = 2  # A resume may repeat or skip this many updates, since scripts count their steps in different ways.
MAX_BARS = 64


class RateChange(NamedTuple):
    words: str
    expected: float
    actual: float
    picture: Picture
    scheduler: StateItem | None = None
    starts_over: bool = False


def compared_updates(comparison: RestartComparison) -> int:
    return min(len(comparison.later.updates), len(comparison.first.updates) - comparison.saved.updates)


def is_constant(comparison: RestartComparison) -> bool:
    seen = {(each.optimizer, each.rates) for each in comparison.first.updates}
    return len(seen) == len(dict(seen)) and not comparison.saved.of_kind(StateKind.SCHEDULER)


def change(comparison: RestartComparison) -> RateChange | None:
    """Return how the resume changes a rate: as it was measured, or else as a lost scheduler is going to."""
    lost = [each for each in comparison.lost(comparison.changed(StateKind.SCHEDULER)) if each.values]
    if comparison.is_altered:  # Short epochs change where a schedule that is rebuilt from the epoch would stand.
        lost = [each for each in lost if comparison.is_afresh(each)]
    coming = next(filter(None, (_coming(comparison, each) for each in lost)), None)
    for optimizer in dict.fromkeys(each.optimizer for each in comparison.later.updates):
        if (measured := _measured(comparison, optimizer, has_lost_scheduler=coming is not None)) is not None:
            return measured._replace(scheduler=coming.scheduler, starts_over=coming.starts_over) if coming else measured
    return coming


def _measured(comparison: RestartComparison, optimizer: str, *, has_lost_scheduler: bool) -> RateChange | None:
    updates, split = comparison.first.updates, comparison.saved.updates
    before, after, actual = (
        [each.rates for each in part if each.optimizer == optimizer]
        for part in (updates[:split], updates[split:], comparison.later.updates)
    )
    every = before + after
    lags = [len(before) + lag for lag in range(-MAX_LAG, MAX_LAG + 1) if len(before) + lag > 0]
    index = _first_difference(after, actual)
    if index is None or any(every[lag + index :] and _first_difference(every[lag:], actual) is None for lag in lags):
        return None
    starts_over = _first_difference(every, actual) is None
    # A rate that follows the scores may part later on, only because the samples were shuffled differently.
    if not (starts_over or has_lost_scheduler or (index == 0 and not comparison.is_altered)):
        return None
    group = max(range(len(after[index])), key=lambda each: abs(after[index][each] - actual[index][each]))
    expected, found = ([rates[group] for rates in part if group < len(rates)] for part in (after, actual))
    words = f"on optimizer step {index + 1} after the resume the rate is {found[index]:.3g}"
    return _described(words, expected, found, index)._replace(starts_over=starts_over)


def _coming(comparison: RestartComparison, saved: StateItem) -> RateChange | None:
    expected, actual = saved.values, comparison.items[saved.key].values
    pairs = list(zip(expected, actual, strict=False))
    starts_over = comparison.is_afresh(saved)
    if all(math.isclose(*pair, rel_tol=1e-7) for pair in pairs):
        return None
    if not starts_over and abs(saved.digest - comparison.items[saved.key].digest) <= MAX_LAG:
        return None
    gaps = [abs(first - second) / (max(abs(first), abs(second)) or 1.0) for first, second in pairs]
    index = next((i for i, gap in enumerate(gaps) if gap > TOLERANCE), gaps.index(max(gaps)))
    when = f"after {counted(index, 'more step')} of the scheduler" if index else "as the training resumes"
    change = _described(f"{when} the rate is {actual[index]:.3g}", expected, actual, index)
    return change._replace(scheduler=saved, starts_over=starts_over)


def _described(words: str, expected: Sequence[float], actual: Sequence[float], index: int) -> RateChange:
    ratios = [second / first if first else 0.0 for first, second in zip(expected, actual, strict=False)]
    picture = Picture.of(
        "Resumed rate over the uninterrupted one", "step", ratios[:MAX_BARS], [index][: index < MAX_BARS]
    )
    words += f", where the run that went on has {expected[index]:.3g}"
    return RateChange(words, expected[index], actual[index], picture)


def _first_difference(first: Sequence[Sequence[float]], second: Sequence[Sequence[float]]) -> int | None:
    for index, (expected, actual) in enumerate(zip(first, second, strict=False)):
        if len(expected) == len(actual) and not all(
            math.isclose(*pair, rel_tol=TOLERANCE) for pair in zip(expected, actual, strict=True)
        ):
            return index
    return None
