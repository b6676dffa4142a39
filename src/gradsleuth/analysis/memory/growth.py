"""Line up one census with the ones before it, to tell what grows from what is dropped or stays level."""

from __future__ import annotations

from dataclasses import dataclass

from gradsleuth.facts.base import Fact, on
from gradsleuth.facts.retention import HeapScan, Holder, ScanMoment

MAX_HOLDERS = 256


@dataclass(slots=True)
class HolderTrend(Fact):
    """One holder, as of the latest census."""

    scan: HeapScan
    holder: Holder
    """At its largest."""
    step: int
    """When that was."""
    graph_rises: int = 0
    """Censuses at which it held the graphs of more steps than at the one before."""
    dropped: bool = False
    """It has let graphs go."""
    sliding: bool = False
    """It lets one go for each that it takes."""
    rises: int = 0
    """Censuses in a row at which its own tensors took more memory."""
    start: tuple[int, int] = (0, 0)
    """The step and the bytes before those."""
    latest: Holder | None = None
    latest_step: int = 0

    @property
    def bytes_a_step(self) -> float:
        return (self.latest.size - self.start[1]) / max(self.latest_step - self.start[0], 1) if self.latest else 0.0


class HolderTrends:
    def __init__(self) -> None:
        self.censuses = 0
        self.complete = True
        self._trends: dict[str, HolderTrend] = {}

    @on(HeapScan)
    def counted(self, scan: HeapScan) -> list[Fact]:
        if scan.moment is ScanMoment.BETWEEN_PASSES:
            return []
        self.censuses += 1
        self.complete &= scan.complete
        found = {holder.pattern: holder for holder in scan.holders}
        for pattern, holder in found.items():
            if pattern not in self._trends and len(self._trends) < MAX_HOLDERS:
                self._trends[pattern] = HolderTrend(scan, holder, scan.step, start=(scan.step, holder.size))
        news: list[Fact] = []
        for pattern, trend in self._trends.items():
            trend.scan = scan
            if pattern in found:
                _follow(trend, found[pattern], scan.step)
                news.append(trend)
            elif _is_gone(trend, scan):
                trend.dropped, trend.rises, trend.latest = True, 0, None
                news.append(trend)
        return news


def _is_gone(trend: HolderTrend, scan: HeapScan) -> bool:
    """A function's variables are out of sight at the end, and during another function's backward pass."""
    return trend.latest is not None and scan.moment is ScanMoment.AFTER_PASS and scan.complete


def _follow(trend: HolderTrend, holder: Holder, step: int) -> None:
    before, elapsed = trend.latest, step - trend.latest_step
    if before is not None and elapsed <= 1:
        return
    trend.latest, trend.latest_step = holder, step
    if _weight(holder) >= _weight(trend.holder):
        holder.made_at = holder.made_at or trend.holder.made_at
        if holder.graphs and trend.holder.graphs:
            holder.graphs.chained_at = holder.graphs.chained_at or trend.holder.graphs.chained_at
        trend.holder, trend.step = holder, step
    if before is not None and holder.size > before.size:
        trend.rises += 1
    else:
        trend.rises, trend.start = 0, (step, holder.size)
    old, new = before.graphs if before else None, holder.graphs
    if old is not None and new is None:
        trend.dropped = True
    elif old is not None and new is not None:
        moved = old.oldest is not None and new.oldest is not None and new.oldest > old.oldest
        trend.graph_rises += new.steps > old.steps and (
            new.chained or (before is not None and holder.tensors > before.tensors)
        )
        trend.dropped |= moved
        trend.sliding = moved and new.steps == old.steps if moved or new.steps != old.steps else trend.sliding


def _weight(holder: Holder) -> tuple[int, int]:
    return holder.graphs.steps if holder.graphs else 0, holder.size
