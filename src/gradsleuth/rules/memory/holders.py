"""Decide when the graphs that a variable holds are a leak, and find the lines to show for that variable."""

from collections.abc import Iterable
from typing import ClassVar

from gradsleuth.analysis.code import stores
from gradsleuth.analysis.memory.growth import HolderTrend
from gradsleuth.facts.memory.retention import Holder
from gradsleuth.facts.units import counted
from gradsleuth.rules.base import BoundedDict, Component, PlotKind, Rule, Site

MEGABYTE = 1_000_000
LEAK_STEPS = 12  # The graphs of this many steps are a leak. A critic's turn or an accumulation window is shorter.
FEW_STEPS = 4  # This many steps are enough if they hold a megabyte, as when one graph is kept from each epoch.
LONG_STEPS = 32  # Graphs that are freed only after this many steps are kept for an epoch, not for a window.
HEAVY_BYTES = 8 * MEGABYTE  # This much, held at once, is too much even for a short time.
HUGE_BYTES = 32 * MEGABYTE  # This much is too much even for the few steps of a short epoch.
WINDOW_BYTES = 64 * MEGABYTE  # A bounded window that would reach this size is a replay buffer, not a moving average.


class HolderRule(Rule):
    """A rule whose findings are about variables that hold tensors. A finding may move to a better line later."""

    uses = (Component.HEAP_SCAN,)
    plots = (PlotKind.MEMORY_BY_STEP,)
    needs_scans: ClassVar[int] = 3
    """With fewer heap scans, the rule cannot tell a holder that grows from one that has just filled."""

    def start(self) -> None:
        self._sites: BoundedDict[str, Site | None] = BoundedDict(lambda: None)

    def why_not_checked(self) -> str | None:
        if self.run.holder_trends.scans < self.needs_scans:
            return f"memory growth takes more steps to see than the {self.run.step} in this run; run for longer"
        return None if self.run.holder_trends.complete else "the program holds more objects than gradsleuth can scan"

    def why_passed(self) -> str | None:
        return f"examined {counted(self.run.holder_trends.scans, 'scan')} of the tensors that the program holds"

    def move_finding(self, holder: Holder, site: Site | None) -> None:
        """Note that the holder is about to be reported at `site`, and withdraw its finding on any other line."""
        if self._sites.get(holder.pattern, site) != site:
            self.withdraw_finding(holder)
        self._sites[holder.pattern] = site

    def withdraw_finding(self, holder: Holder) -> None:
        if holder.pattern in self._sites:
            site = self._sites.pop(holder.pattern)
            if site not in self._sites.values():  # Another holder may be reported on the same line.
                self.withdraw(site)

    def leaks_graphs(self, trend: HolderTrend) -> bool:
        holder, graphs = trend.holder, trend.holder.graphs
        if graphs is None or not trend.graph_rises or holder.pattern in self.run.holder_trends.awaited:
            return False
        size = graphs.size + holder.size
        if trend.sliding or holder.capacity is not None:
            full = size if holder.capacity is None else size * holder.capacity / holder.tensors
            window = holder.capacity or graphs.steps
            return graphs.steps >= LEAK_STEPS and full >= WINDOW_BYTES and window >= LONG_STEPS
        if size >= HUGE_BYTES and min(graphs.steps, graphs.updates) >= FEW_STEPS:
            return True
        # Graphs with saved activations may be waiting for a backward pass, unless the weights have changed since.
        waiting = graphs.saved > 0 and graphs.updates < LEAK_STEPS and self.run.optimizers_seen
        if waiting and (trend.dropped or graphs.updates < 2):
            return False
        if trend.dropped:
            return graphs.steps >= LONG_STEPS or (graphs.steps >= LEAK_STEPS and size >= HEAVY_BYTES)
        age = LEAK_STEPS if graphs.oldest is None else trend.step - graphs.oldest
        return graphs.steps >= LEAK_STEPS or (graphs.steps >= FEW_STEPS and age >= LEAK_STEPS and size >= MEGABYTE)


def lines(holder: Holder, files: Iterable[str]) -> tuple[Site | None, list[tuple[Site | None, str]]]:
    """Return the line that stores the holder's tensors, and the related lines that make them and pass them on."""
    store = stores.find_store(holder, files)
    chained_at = holder.graphs.chained_at if holder.graphs and holder.graphs.chained else None
    related = [
        (stores.find_caller(store, holder, files) if store else None, "the tensor is passed in here"),
        (chained_at, "this line joins each step's graph to the one before"),
        (holder.made_at, "the tensor is made here"),
    ]
    return store.site if store else chained_at or holder.made_at or holder.scope, related


def name(holder: Holder) -> str:
    """Return the name of the container for a list of tensors, and the whole path for a single tensor."""
    if holder.tensors > 2 and "[*]" in holder.pattern:
        return holder.pattern.partition("[*]")[0].removesuffix(".keys()")
    return holder.example
