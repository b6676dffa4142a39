"""Compare the batches, the split and the losses of a resumed start with those of the start that went on."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from gradsleuth.drills.comparison import RestartComparison
from gradsleuth.facts.findings import Severity
from gradsleuth.facts.restarts import StepNotes

MIN_BATCHES = 3  # Fewer equal batches in a row could be chance.
MAX_BATCHES = 16
MAX_LAG = 2  # A resume may repeat or skip this many steps, since scripts count them in different ways.
MAX_SEEN_SHARE = 0.5  # If more of the samples after the save were seen before it, the data had been gone through.
MIN_LEAKED = 5  # Samples.
MIN_LEAKED_RATIO = 5  # Duplicates in the data give some overlap in both starts, so a leak must be this much larger.
MIN_LOSS_GAP = 0.01  # Nondeterministic kernels move a loss by far less.


class DataPosition(NamedTuple):
    status: str
    detail: str
    severity: Severity | None = None
    """This is set if the first batches of the training come again, while others had not come yet."""


def position(comparison: RestartComparison) -> DataPosition:
    split = comparison.saved.steps
    every, actual = ([each.batch for each in notes.steps] for notes in (comparison.first, comparison.later))
    count = min(len(actual), len(every) - split, MAX_BATCHES)
    if count < MIN_BATCHES or 0 in actual[:count]:
        return DataPosition("not compared", "too few batches were seen")

    def is_from(start: int, length: int) -> bool:
        return every[start : start + length] == actual[:length]

    if any(is_from(split + lag, count - max(lag, 0)) for lag in range(-MAX_LAG, MAX_LAG + 1) if split + lag > 0):
        return DataPosition("restored", f"the next {count} batches are the same")
    length = min(count, split)
    if length < MIN_BATCHES or not is_from(0, length):
        return DataPosition("differs", "the batches come in another order")
    ended = comparison.save.ended_pass
    is_sure = not comparison.is_altered and (ended is not None or comparison.first.has_tokens)
    if ended is None:  # Augmentation or noise would make old samples look new.
        seen, coming = _samples(comparison.first.steps[:split]), _samples(comparison.first.steps[split:])
        ended = len(coming & seen) > MAX_SEEN_SHARE * len(coming)
    if ended:
        return DataPosition("differs", "the batches come in the order of the first epoch again")
    detail = f"the first {length} batches after the resume are the first {length} of the training"
    return DataPosition("lost", detail, Severity.WARNING if is_sure else Severity.NOTE)


def leaked(comparison: RestartComparison) -> tuple[int, int] | None:
    """Return how many held-out samples the resumed start trains on, and how many there are. None if there are none."""
    first, later = comparison.first, comparison.later
    held_out, count = set(first.held_out), min(len(first.steps), len(later.steps))
    usual = len(held_out & _samples(first.steps))
    if not held_out or usual > len(held_out) / 2:
        return None
    found = len(held_out & _samples(later.steps[:count]))
    return (found if found >= max(MIN_LEAKED, MIN_LEAKED_RATIO * usual) else 0), len(held_out)


def loss_gap(comparison: RestartComparison) -> tuple[float, float] | None:
    """Return the first losses of both starts, if the same batches and random draws keep giving different ones."""
    pairs = list(zip(comparison.first.steps[comparison.saved.steps :], comparison.later.steps, strict=False))[
        :MAX_BATCHES
    ]
    losses = [(first.loss, later.loss) for first, later in pairs if first.loss is not None and later.loss is not None]
    is_same = all(first.batch and (first.batch, first.random) == (later.batch, later.random) for first, later in pairs)
    if not is_same or len(losses) < MIN_BATCHES or any(math.isclose(*pair, rel_tol=MIN_LOSS_GAP) for pair in losses):
        return None
    return losses[0]


def _samples(steps: Sequence[StepNotes]) -> set[int]:
    return {sample for step in steps for sample in step.samples}
