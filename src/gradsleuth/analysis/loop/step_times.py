"""Average the timed steps."""

import statistics
from collections.abc import Collection

from gradsleuth.facts.timing import StepPart, TimedStep, Timing

# A step whose other work takes this many times the median step is left out: it holds a checkpoint or an evaluation.
INTERRUPTION = 10


def mean(steps: Collection[TimedStep]) -> Timing | None:
    if not steps:
        return None
    longest = INTERRUPTION * statistics.median(sum(step.seconds.values()) for step in steps)
    usual = [step for step in steps if step.seconds[StepPart.OTHER] <= longest]
    parts = {part.value: statistics.fmean(step.seconds[part] for step in usual) for part in usual[0].seconds}
    return Timing(len(usual), usual[-1].clock, sum(parts.values()), parts)
