"""What the rules of the memory family share: when held graphs are a leak, and the lines to show for a holder."""

from __future__ import annotations

from collections.abc import Iterable

from gradsleuth.analysis.code import stores
from gradsleuth.analysis.memory.growth import HolderTrend
from gradsleuth.facts.retention import Holder
from gradsleuth.facts.subjects import Parameter, Site
from gradsleuth.rules.base import BoundedDict, Rule

MEGABYTE = 1 << 20
LEAK_STEPS = 12  # Graphs of this many steps. A critic's turn or a window of accumulation is shorter.
FEW_STEPS = 4  # Enough if they hold a megabyte, as when one graph is kept from each epoch.
LONG_STEPS = 32  # Graphs that are dropped only after this many steps last for an epoch, not for a window.
HEAVY_BYTES = 8 * MEGABYTE  # Held at once, which is too much even for a short time.
HUGE_BYTES = 32 * MEGABYTE  # Too much even for the few steps of a short epoch.
WINDOW_BYTES = 64 * MEGABYTE  # A deque or a ring that would reach this is a replay buffer, not a moving average.
MIN_CENSUSES = 3


class HolderRule(Rule):
    """Its findings are about holders. The line of one may change as more is learnt."""

    def start(self) -> None:
        self._sites: BoundedDict[str, Site | None] = BoundedDict(lambda: None)

    def why_not_checked(self) -> str | None:
        if self.run.growth.censuses < MIN_CENSUSES:
            return f"needs more steps than the {self.run.step} in this run"
        return None if self.run.growth.complete else "the program holds more objects than one census visits"

    def move(self, holder: Holder, site: Site | None) -> None:
        """The finding for this holder is about to be made at `site`."""
        if self._sites.get(holder.pattern, site) != site:
            self.drop(holder)
        self._sites[holder.pattern] = site

    def drop(self, holder: Holder) -> None:
        if holder.pattern in self._sites:
            site = self._sites.pop(holder.pattern)
            if site not in self._sites.values():
                self.withdraw(site)

    def leaks_graphs(self, trend: HolderTrend) -> bool:
        holder, graphs = trend.holder, trend.holder.graphs
        if graphs is None or not trend.graph_rises:
            return False
        size = graphs.size + holder.size
        if trend.sliding or holder.capacity is not None:
            full = size if holder.capacity is None else size * holder.capacity / holder.tensors
            return (
                graphs.steps >= LEAK_STEPS and full >= WINDOW_BYTES and (holder.capacity or graphs.steps) >= LONG_STEPS
            )
        if size >= HUGE_BYTES and min(graphs.steps, graphs.updates) >= FEW_STEPS:
            return True
        # Graphs that can still be differentiated may be waiting for that, unless the weights have moved on.
        waiting = graphs.saved > 0 and graphs.updates < LEAK_STEPS and self.run.optimizers_seen
        if waiting and (trend.dropped or graphs.updates < 2):
            return False
        if trend.dropped:
            return graphs.steps >= LONG_STEPS or (graphs.steps >= LEAK_STEPS and size >= HEAVY_BYTES)
        age = LEAK_STEPS if graphs.oldest is None else trend.step - graphs.oldest
        return graphs.steps >= LEAK_STEPS or (graphs.steps >= FEW_STEPS and age >= LEAK_STEPS and size >= MEGABYTE)


def lines(holder: Holder, files: Iterable[str]) -> tuple[Site | None, list[tuple[Site | None, str]]]:
    """The line that stores the tensors, and the lines that they come by."""
    store = stores.storing(holder, files)
    chained_at = holder.graphs.chained_at if holder.graphs and holder.graphs.chained else None
    related = [
        (stores.passing(store, holder, files) if store else None, "it is passed in here"),
        (chained_at, "this joins each step's graph to the one before"),
        (holder.made_at, "it is made here"),
    ]
    return store.site if store else chained_at or holder.made_at or holder.scope, related


def name(holder: Holder) -> str:
    """A list by its own name, and a single tensor by its whole path."""
    if holder.tensors > 2 and "[*]" in holder.pattern:
        return holder.pattern.partition("[*]")[0].removesuffix(".keys()")
    return holder.example


def subject(holder: Holder) -> list[Parameter]:
    """Findings fold only if they have the same subject."""
    return [Parameter(0, declared=False, name=name(holder))]
