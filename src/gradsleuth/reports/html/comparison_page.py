"""The page of `gradsleuth compare`."""

from __future__ import annotations

import math
from pathlib import Path

from gradsleuth.facts.comparison import Comparisons, share
from gradsleuth.facts.series import PlotSeries
from gradsleuth.reports import comparison, resources
from gradsleuth.reports.html import curves, page, plots
from gradsleuth.reports.html.plots import Mark, Plot
from gradsleuth.reports.html.traces import RunTraces

MAX_PARAMETERS = 25  # In the table. The JSON has all.
MAX_LINES = 12  # Of each run's own source.
MAX_PROCESSES = 16  # Besides the one that is spelled out.


def render(result: Comparisons) -> str:
    lead, *others = result.processes
    first, second = (RunTraces(Path(run)).of(lead.rank) for run in result.runs)
    marks = [Mark(lead.parting.step, "they part")] if lead.parting else []
    verdict = f"rank {lead.rank}: " * bool(others and lead.rank is not None) + comparison.verdict(lead)
    drawn = (_losses(first, second, marks), _gaps(first, second, marks))
    return page.render(
        "comparison.html",
        verdict,
        None,
        verdict=verdict,
        role="error" if lead.parting else "good",
        result=result,
        lead=lead,
        short=resources.short,
        share=share,
        plots=[plot for plot in drawn if plot is not None],
        drift=lead.drift[:MAX_PARAMETERS] if any(each.gap for each in lead.drift) else [],
        lines=[places[:MAX_LINES] for places in lead.changed_lines],
        others=[(each.rank, comparison.verdict(each)) for each in others[:MAX_PROCESSES]],
        compared=[*comparison.compared(lead)],
    )


def _losses(first: PlotSeries, second: PlotSeries, marks: list[Mark]) -> Plot | None:
    """Of the call of backward that is most frequent, and then first in the script."""
    runs = {"A": first, "B": second}
    most = {name: max(dict(sorted(run.losses.items())).values(), key=len, default={}) for name, run in runs.items()}
    plot = curves.overlaid("Loss", most, marks, curves.MAX_POINTS)
    for trace in plot.data if plot else ():
        if trace.get("name") == "B" and "opacity" not in trace:
            trace["line"]["dash"] = "dash"  # Or it would hide A wherever they agree.
    return plot


def _gaps(first: PlotSeries, second: PlotSeries, marks: list[Mark]) -> Plot | None:
    ours, theirs = ({s: loss for each in run.losses.values() for s, loss in each.items()} for run in (first, second))
    gaps = {step: abs(ours[step] - theirs[step]) for step in sorted(ours.keys() & theirs.keys())}
    plot = curves.overlaid("Gap", {"gap": {step: gap for step, gap in gaps.items() if 0 < gap < math.inf}}, ())
    if plot is not None:
        plot.title, plot.height = "Gap between the losses", 240
        plot.caption = f"Steps on which they are equal are left out. {plot.caption}"
        plot.layout |= plots.marked(marks, max(gaps))
        plot.layout["xaxis"] = plots.step_axis(max(gaps)) | {"range": [0, max(gaps)]}
    return plot
