"""Compare each heap scan with the earlier ones, to find out which holders of tensors grow, shrink or stay level."""

from dataclasses import dataclass

from gradsleuth.facts.base import Fact, on
from gradsleuth.facts.memory.retention import GraphsAwaited, HeapScan, Holder, ScanMoment

MAX_HOLDERS = 256


@dataclass(slots=True)
class HolderTrend(Fact):
    """How one holder, a place in the program's variables that holds tensors, has changed up to the latest scan."""

    scan: HeapScan
    holder: Holder
    """The holder as it was when it was largest."""
    step: int
    """The step on which the holder was largest."""
    graph_rises: int = 0
    """The number of scans at which the holder had the graphs of more steps than at the scan before."""
    dropped: bool = False
    """True once the holder has released any graph."""
    sliding: bool = False
    """True if the holder releases one old graph for each new one, like a sliding window."""
    rises: int = 0
    """The number of consecutive scans at which the holder's own tensors took more memory."""
    start: tuple[int, int] = (0, 0)
    """The step and the holder's bytes just before those consecutive rises."""
    latest: Holder | None = None
    latest_step: int = 0


class HolderTrends:
    """Keeps a trend for each holder, and publishes the trends that a heap scan updates."""

    def __init__(self) -> None:
        self.scans = 0
        self.complete = True
        self.awaited: set[str] = set()
        """The patterns of the holders whose old graphs turned out to be kept for a backward pass."""
        self._trends: dict[str, HolderTrend] = {}

    @on(GraphsAwaited)
    def on_graphs_awaited(self, fact: GraphsAwaited) -> list[Fact]:
        self.awaited |= fact.patterns
        return [trend for pattern, trend in self._trends.items() if pattern in fact.patterns]

    @on(HeapScan)
    def on_heap_scan(self, scan: HeapScan) -> list[Fact]:
        if scan.moment is ScanMoment.BETWEEN_PASSES:
            return []
        self.scans += 1
        self.complete &= scan.complete
        found = {holder.pattern: holder for holder in scan.holders}
        for pattern, holder in found.items():
            if pattern not in self._trends and len(self._trends) < MAX_HOLDERS:
                self._trends[pattern] = HolderTrend(scan, holder, scan.step, start=(scan.step, holder.size))
        self.complete &= self._trends.keys() >= found.keys()
        changed: list[Fact] = []
        for pattern, trend in self._trends.items():
            trend.scan = scan
            if pattern in found:
                _update(trend, found[pattern], scan.step)
                changed.append(trend)
            # At any other moment, a missing holder may only be a local variable that the scan could not see.
            elif trend.latest is not None and scan.moment is ScanMoment.AFTER_PASS and scan.complete:
                trend.dropped, trend.rises, trend.latest = True, 0, None
                changed.append(trend)
        return changed


def _update(trend: HolderTrend, holder: Holder, step: int) -> None:
    before, elapsed = trend.latest, step - trend.latest_step
    if before is not None and elapsed <= 1:
        return
    trend.latest, trend.latest_step = holder, step
    if _magnitude(holder) >= _magnitude(trend.holder):
        holder.made_at = holder.made_at or trend.holder.made_at
        if holder.graphs and trend.holder.graphs:
            holder.graphs.chained_at = holder.graphs.chained_at or trend.holder.graphs.chained_at
        trend.holder, trend.step = holder, step
    if before is not None and holder.size > before.size:
        trend.rises += 1
    else:
        trend.rises, trend.start = 0, (step, holder.size)
    if before is None or before.graphs is None:
        return
    old, new = before.graphs, holder.graphs
    if new is None:
        trend.dropped = True
        return
    moved = old.oldest is not None and new.oldest is not None and new.oldest > old.oldest
    trend.graph_rises += new.steps > old.steps and (new.chained or holder.tensors > before.tensors)
    trend.dropped |= moved
    if moved or new.steps != old.steps:
        trend.sliding = moved and new.steps == old.steps


def _magnitude(holder: Holder) -> tuple[int, int]:
    """Return a key that orders holders by the number of steps whose graphs they hold, and then by bytes."""
    return holder.graphs.steps if holder.graphs else 0, holder.size
