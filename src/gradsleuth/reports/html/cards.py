"""Pair each finding with the one plot that shows it best."""

from collections.abc import Callable
from typing import NamedTuple

from gradsleuth.facts.findings import Finding, PlotKind, RulePlots
from gradsleuth.facts.series import PlotSeries
from gradsleuth.record.series_reader import RunTraces
from gradsleuth.record.state import Process, Record
from gradsleuth.reports.html import costs, curves, heat_maps, pictures, ranks
from gradsleuth.reports.html.plots import Mark, Plot, mark_of

MAX_CARDS = 200  # A page shows at most this many findings. Each rank of a large job may have findings of its own.
MAX_PLOTTED = 24  # Only this many findings get a plot of their own.


class Card(NamedTuple):
    number: int
    finding: Finding
    plot: Plot | None


class _PlotData(NamedTuple):
    finding: Finding
    series: PlotSeries
    process: Process
    record: Record
    marks: list[Mark]


def _memory_by_step(data: _PlotData) -> Plot | None:
    plot = costs.across_steps(data.series, data.process, data.marks)
    if plot is not None:  # On an axis that starts at zero, a slow leak would look flat.
        plot.layout["yaxis"]["rangemode"], plot.data[0]["fill"] = "normal", "none"
    return plot


_DRAW: dict[PlotKind, Callable[[_PlotData], Plot | None]] = {
    PlotKind.LOSS: lambda data: curves.loss(data.series, data.marks, small=True),
    PlotKind.LEARNING_RATE: lambda data: curves.learning_rate(data.series, data.marks, small=True),
    PlotKind.GRADIENTS: lambda data: heat_maps.of_finding(data.series, heat_maps.GRADIENTS, data.finding.subjects),
    PlotKind.UPDATES: lambda data: heat_maps.of_finding(data.series, heat_maps.UPDATES, data.finding.subjects),
    PlotKind.MEMORY_BY_STEP: _memory_by_step,
    PlotKind.MEMORY_WITHIN_STEP: lambda data: costs.through_a_step(data.series.memory_timeline),
    PlotKind.TIME_SPLIT: lambda data: costs.time_split(data.process.timing),
    PlotKind.TIME_BY_RANK: lambda data: ranks.step_times(data.record.trainers),
}


def cards(record: Record, traces: RunTraces, plots: RulePlots) -> list[Card]:
    """Return a card for each finding, with its picture, or else the first of its rule's plots that has data."""
    made = []
    for number, finding in enumerate(record.findings[:MAX_CARDS], 1):
        process = next((each for each in record.trainers if finding.key in each.findings), None)
        kinds = plots.get(finding.rule, ()) if number <= MAX_PLOTTED else ()
        plot = pictures.draw(finding.picture) if finding.picture and number <= MAX_PLOTTED else None
        if plot is None and kinds and process:
            series = traces.of(process.rank)
            data = _PlotData(finding, series, process, record, [mark_of(finding, series.steps)])
            plot = next(filter(None, (_DRAW[kind](data) for kind in kinds)), None)
        made.append(Card(number, finding, plot))
    return made
