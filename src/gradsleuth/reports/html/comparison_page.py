"""Render the HTML page of `gradsleuth compare`."""

import math
from pathlib import Path

from gradsleuth.facts.comparison import Comparisons, format_gap
from gradsleuth.facts.series import PlotSeries
from gradsleuth.record.series_reader import RunTraces
from gradsleuth.reports import comparison, resources
from gradsleuth.reports.html import curves, page, plots
from gradsleuth.reports.html.plots import Mark, Plot

MAX_PARAMETERS = 25  # The drift table shows this many parameters. The JSON has all of them.
MAX_LINES = 12  # This many changed source lines are shown for each run.
MAX_PROCESSES = 16  # This many processes are listed besides the one that is described in full.


def render(result: Comparisons) -> str:
    lead, *others = result.processes
    first, second = (RunTraces(Path(run)).of(lead.rank) for run in result.runs)
    marks = [Mark(lead.parting.step, "runs diverge")] if lead.parting else []
    drawn = (_losses(first, second, marks), _gaps(first, second, marks))
    return page.render(
        "comparison.html",
        comparison.verdict(lead, with_rank=bool(others)),
        "error" if lead.parting else "good",
        result=result,
        lead=lead,
        short=resources.short,
        share=format_gap,
        plots=[plot for plot in drawn if plot is not None],
        drift=lead.drift[:MAX_PARAMETERS] if any(each.gap for each in lead.drift) else [],
        lines=[places[:MAX_LINES] for places in lead.changed_lines],
        others=[(each.rank, comparison.verdict(each)) for each in others[:MAX_PROCESSES]],
        compared=comparison.compared(result),
        conclusion=comparison.conclusion(result),
        divergences=[(e, comparison.labelled_places(e, result.directories)) for e in comparison.divergences(lead)],
        figures=comparison.figures(lead),
    )


def _losses(first: PlotSeries, second: PlotSeries, marks: list[Mark]) -> Plot | None:
    """Plot each run's losses from its most frequent backward() call. A tie goes to the first in the script."""
    runs = {"A": first, "B": second}
    losses = {name: max(dict(sorted(run.losses.items())).values(), key=len, default={}) for name, run in runs.items()}
    plot = curves.overlaid("Loss", losses, marks, curves.MAX_POINTS)
    for trace in plot.data if plot else ():
        if trace.get("name") == "B" and "opacity" not in trace:
            trace["line"]["dash"] = "dash"  # A solid line would hide A wherever the runs agree.
    return plot


def _gaps(first: PlotSeries, second: PlotSeries, marks: list[Mark]) -> Plot | None:
    in_a, in_b = ({s: loss for each in run.losses.values() for s, loss in each.items()} for run in (first, second))
    gaps = {step: abs(in_a[step] - in_b[step]) for step in sorted(in_a.keys() & in_b.keys())}
    plot = curves.overlaid("Gap", {"gap": {step: gap for step, gap in gaps.items() if 0 < gap < math.inf}}, ())
    if plot is not None:
        plot.title, plot.height = "Difference between the losses", 240
        plot.caption = f"Steps with equal losses are left out. {plot.caption}"
        plot.layout |= plots.marked(marks, max(gaps))
        plot.layout["xaxis"] = plots.step_axis(max(gaps)) | {"range": [0, max(gaps)]}
    return plot
