"""Tell a leak from the honest cost of a step: a leak is tensors of step after step that are all still alive."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from gradsleuth.analysis.memory import occupancy
from gradsleuth.facts import units
from gradsleuth.facts.blocks import WEIGHT_KINDS, Block
from gradsleuth.facts.memory_profile import LeakVerdict
from gradsleuth.facts.subjects import Site

LEAST_MARKS = 4  # The first step warms up and the last is still in its variables, which leaves two to compare.
LEAST_BYTES = 1024  # A step. Less is a list of losses or metrics.


class LoopVisit(NamedTuple):
    """The loop came by one of its points again."""

    tick: int
    levels: dict[str, int]


def judge(marks: Sequence[LoopVisit], alive: Sequence[Block], device: str, point: str) -> LeakVerdict:
    """`alive` is as of the last mark. `point` names where the marks are, as in "optimizer step"."""
    levels = tuple(mark.levels.get(device, 0) for mark in marks)
    if len(marks) < LEAST_MARKS:
        if len(marks) > 1 and levels[-1] - levels[-2] < LEAST_BYTES:
            return LeakVerdict("honest", _steady(levels, point), levels)
        return LeakVerdict("unknown", f"it takes {LEAST_MARKS} steps to tell, and only {len(marks)} ended", levels)
    ticks, steps = [mark.tick for mark in marks], len(marks) - 2
    lines: dict[Site | None, list[Block]] = defaultdict(list)
    for block in alive:
        if block.device == device and block.kind not in WEIGHT_KINDS and ticks[0] < block.born <= ticks[-2]:
            lines[block.maker.site].append(block)
    kept = [
        block
        for blocks in lines.values()
        if len({bisect.bisect_left(ticks, block.born) for block in blocks}) >= max(2, steps / 2)
        for block in blocks
    ]
    each = sum(block.size for block in kept) // steps
    if each < LEAST_BYTES or levels[-1] - levels[0] < each * steps / 2:  # A queue that is full lets as much go.
        return LeakVerdict("honest", _steady(levels, point), levels)
    reason = f"{units.size(each)} more is alive after each {point}"
    if any(block.attached for block in kept):
        kind, reason = "leak", f"{reason}, because tensors are kept with their graph"
    else:
        kind, reason = "growth", f"{reason}, in tensors that have no graph"
    return LeakVerdict(kind, reason, levels, each, occupancy.lines(kept, steps))


def _steady(levels: Sequence[int], point: str) -> str:
    low, high = (units.size(pick(levels[1:])) for pick in (min, max))
    return f"{low if low == high else f'{low} to {high}'} is alive after each {point}, and nothing piles up"
