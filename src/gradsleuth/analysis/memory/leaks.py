"""Distinguish a leak, in which tensors from many steps are all still alive, from the ordinary cost of one step."""

import bisect
from collections.abc import Sequence
from typing import NamedTuple

from gradsleuth.analysis.memory import occupancy
from gradsleuth.facts import units
from gradsleuth.facts.blocks import WEIGHT_KINDS, Block
from gradsleuth.facts.memory.profile import LeakVerdict

MIN_VISITS = 4  # The first step warms up and variables still hold the last, which leaves two steps to compare.
MIN_BYTES = 1024  # Bytes per step. Slower growth is a list of losses or metrics.


class LoopVisit(NamedTuple):
    """The tick, and the bytes alive on each device, when the training loop passed one of its fixed points."""

    tick: int
    levels: dict[str, int]


def judge(visits: Sequence[LoopVisit], alive: Sequence[Block], device: str, point: str) -> LeakVerdict:
    """Return the verdict, given the blocks alive at the last visit to a `point` such as "optimizer step"."""
    levels = tuple(visit.levels.get(device, 0) for visit in visits)
    if len(visits) < MIN_VISITS:
        if len(visits) > 1 and levels[-1] - levels[-2] < MIN_BYTES:
            return LeakVerdict("honest", _steady(levels, point), levels)
        reason = f"a verdict needs {MIN_VISITS} steps, and only {len(visits)} ended; meter more with --steps"
        return LeakVerdict("unknown", reason, levels)
    ticks, steps = [visit.tick for visit in visits], len(visits) - 2
    candidates = (block for block in alive if block.device == device and block.kind not in WEIGHT_KINDS)
    between = (block for block in candidates if ticks[0] < block.allocated <= ticks[-2])
    kept = [
        block
        for blocks in occupancy.grouped(between, lambda block: block.allocated_at.site).values()
        if len({bisect.bisect_left(ticks, block.allocated) for block in blocks}) >= max(2, steps / 2)
        for block in blocks
    ]
    per_step = occupancy.total_size(kept) // steps
    # A queue that is full frees as much as it takes in, so the total must have risen too.
    if per_step < MIN_BYTES or levels[-1] - levels[0] < per_step * steps / 2:
        return LeakVerdict("honest", _steady(levels, point), levels)
    reason = f"{units.size(per_step)} more is alive after each {point}"
    if any(block.attached for block in kept):
        kind, reason = "leak", f"{reason}, because tensors are kept with their graph"
    else:
        kind, reason = "growth", f"{reason}, in tensors that have no graph"
    return LeakVerdict(kind, reason, levels, per_step, occupancy.holders_by_line(kept, steps))


def _steady(levels: Sequence[int], point: str) -> str:
    low, high = (units.size(pick(levels[1:])) for pick in (min, max))
    return f"{low if low == high else f'{low} to {high}'} is alive after each {point}, and nothing piles up"
