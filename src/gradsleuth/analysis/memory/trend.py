"""Whether a process's memory was rising from step to step."""

from __future__ import annotations

from collections.abc import Mapping

from gradsleuth.facts import units

LEAST_RISE = 16_000_000  # Bytes, over the later half of the steps. The C allocator's free lists move by less.
LEAST_SHARE = 0.05  # Of the latest level.


def describe(levels: Mapping[int, int], noun: str) -> tuple[str, int]:
    """In words, and in bytes a step if it rose. The earlier half of the steps is left out, as warm-up."""
    if not levels:
        return "no step had ended, so nothing had piled up from earlier ones", 0
    last = max(levels)
    first = max((step for step in levels if 2 <= step <= (last + 1) // 2), default=2)
    if first >= last or first not in levels:
        return f"{noun} was {units.size(levels[last])} after step {last:,}, too early to show a trend", 0
    before, after = units.size(levels[first]), units.size(levels[last])
    rise = levels[last] - levels[first]
    if rise < max(LEAST_RISE, LEAST_SHARE * levels[last]):
        return f"{noun} was not rising: {before} after step {first:,}, and {after} after step {last:,}", 0
    each = rise // (last - first)
    return (
        f"{noun} rose {units.size(each)} a step, from {before} after step {first:,} to {after} after step {last:,}",
        each,
    )
