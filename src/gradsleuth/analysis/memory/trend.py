"""Describe whether a process's memory was rising from step to step."""

from collections.abc import Mapping

from gradsleuth.facts import units

MIN_RISE = 16_000_000  # Bytes, over the later half of the steps. The C allocator's free lists vary by less.
MIN_SHARE = 0.05  # The rise must also be this share of the latest level.


def describe(levels: Mapping[int, int], noun: str) -> tuple[str, int]:
    """Return the trend in words, and its bytes per step or 0. The earlier half of the steps is ignored as warm-up."""
    if not levels:
        return "no step had ended, so nothing had piled up from earlier ones", 0
    last = max(levels)
    first = max((step for step in levels if 2 <= step <= (last + 1) // 2), default=2)
    if first >= last or first not in levels:
        return f"{noun} was {units.size(levels[last])} after step {last:,}, too early to show a trend", 0
    before, after = units.size(levels[first]), units.size(levels[last])
    rise = levels[last] - levels[first]
    if rise < max(MIN_RISE, MIN_SHARE * levels[last]):
        return f"{noun} was not rising: {before} after step {first:,}, and {after} after step {last:,}", 0
    rate = rise // (last - first)
    span = f"from {before} after step {first:,} to {after} after step {last:,}"
    return f"{noun} rose {units.size(rate)} a step, {span}", rate
