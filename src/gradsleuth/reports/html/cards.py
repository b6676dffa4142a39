"""Each finding, with the one plot that shows it."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from gradsleuth.facts.findings import Finding, PlotKind, RulePlots
from gradsleuth.facts.series import PlotSeries
from gradsleuth.record.state import Process, Record
from gradsleuth.reports.html import costs, curves, heat_maps, ranks
from gradsleuth.reports.html.plots import Mark, Plot
from gradsleuth.reports.html.traces import RunTraces

MAX_CARDS = 200  # Nobody reads further, and each rank of a large job may have findings of its own.
MAX_PLOTTED = 24  # Findings. Those after them have the page's own plots.


class Card(NamedTuple):
    number: int
    finding: Finding
    plot: Plot | None


class _Subject(NamedTuple):
    finding: Finding
    series: PlotSeries
    process: Process
    record: Record

    @property
    def marks(self) -> list[Mark]:
        return [Mark(self.finding.step, "found")]


def _memory_by_step(it: _Subject) -> Plot | None:
    plot = costs.across_steps(it.series, it.process, it.marks)
    if plot is not None:  # On an axis that starts at zero, a slow leak would look flat.
        plot.layout["yaxis"]["rangemode"], plot.data[0]["fill"] = "normal", "none"
    return plot


_DRAW: dict[PlotKind, Callable[[_Subject], Plot | None]] = {
    PlotKind.LOSS: lambda it: curves.loss(it.series, it.marks, small=True),
    PlotKind.LEARNING_RATE: lambda it: curves.rate(it.series, it.marks, small=True),
    PlotKind.GRADIENTS: lambda it: heat_maps.around(it.series, heat_maps.GRADIENTS, it.finding.subjects),
    PlotKind.UPDATES: lambda it: heat_maps.around(it.series, heat_maps.UPDATES, it.finding.subjects),
    PlotKind.MEMORY_BY_STEP: _memory_by_step,
    PlotKind.MEMORY_WITHIN_STEP: lambda it: costs.through_a_step(it.series.memory_timeline),
    PlotKind.TIME_SPLIT: lambda it: costs.time_split(it.process.timing),
    PlotKind.TIME_BY_RANK: lambda it: ranks.step_times(it.record.trainers),
}


def cards(record: Record, traces: RunTraces, plots: RulePlots) -> list[Card]:
    made = []
    for number, finding in enumerate(record.findings[:MAX_CARDS], 1):
        process = next((each for each in record.trainers if finding.key in each.findings), None)
        kinds = plots.get(finding.rule, ()) if number <= MAX_PLOTTED else ()
        subject = _Subject(finding, traces.of(process.rank), process, record) if kinds and process else None
        drawn = (_DRAW[kind](subject) for kind in kinds if subject)
        made.append(Card(number, finding, next(filter(None, drawn), None)))
    return made
