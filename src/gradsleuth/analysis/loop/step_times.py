"""The mean of the timed steps."""

from __future__ import annotations

import statistics
from collections.abc import Collection

from gradsleuth.facts.timing import StepPart, TimedStep, Timing

INTERRUPTION = 10  # Times the median step. So much other work is a checkpoint or an evaluation, and no part of a step.


def mean(laps: Collection[TimedStep]) -> Timing | None:
    if not laps:
        return None
    longest = INTERRUPTION * statistics.median(sum(lap.seconds.values()) for lap in laps)
    usual = [lap for lap in laps if lap.seconds[StepPart.OTHER] <= longest]
    parts = {part.value: statistics.fmean(lap.seconds[part] for lap in usual) for part in usual[0].seconds}
    return Timing(len(usual), usual[-1].clock, sum(parts.values()), parts)
