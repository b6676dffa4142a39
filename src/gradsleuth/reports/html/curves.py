"""Plot the loss and the learning rate by step."""

import math
from collections.abc import Iterator, Mapping, Sequence

from gradsleuth.facts.series import PlotSeries
from gradsleuth.facts.units import counted
from gradsleuth.reports.html import plots
from gradsleuth.reports.html.plots import Data, Mark, Plot, Remark

MAX_POINTS = 1500  # A curve has at most this many points, about two for each pixel. Beyond that, steps are pooled.
FEW_POINTS = 400  # This lower limit applies in a finding's plot, and in a plot that compares processes.
MAX_CURVES = 4  # The loss is drawn for at most this many lines that call backward().
MIN_STEPS_FOR_MEAN = 120  # From this many steps on, a mean is drawn on top of the noisy curve.
MEAN_POINTS = 40  # That mean has this many points, as long as every step is drawn.


def loss(series: PlotSeries, marks: Sequence[Mark], *, small: bool = False) -> Plot | None:
    lines = sorted(series.losses, key=lambda line: -len(series.losses[line]))[:MAX_CURVES]
    curves = {f"backward on line {line}" if line else "loss": series.losses[line] for line in sorted(lines)}
    plot = overlaid("Loss", curves, marks, FEW_POINTS if small else MAX_POINTS)
    if plot is not None:
        more = f" Only the {len(lines)} most frequent of the {len(series.losses)} lines that call it are drawn."
        plot.caption = f"The value passed to backward().{more * (len(series.losses) > len(lines))} {plot.caption}"
        plot.height = 220 if small else 300
    return plot


def overlaid(
    title: str, curves: Mapping[str, Mapping[int, float]], marks: Sequence[Mark], points: int = FEW_POINTS
) -> Plot | None:
    """Plot several curves together. Each curve maps steps to values, and must be sorted by step."""
    curves = {name: values for name, values in curves.items() if values}
    if not curves:
        return None
    data = [
        trace | {"legendgroup": str(index)}
        for index, (name, values) in enumerate(curves.items())
        for trace in _curve(name, values, index, points)
    ]
    longest, last = max(map(len, curves.values())), max(map(max, curves.values()))
    non_finite = sorted({step for curve in curves.values() for step in curve if not math.isfinite(curve[step])})
    layout = {
        "xaxis": _steps(max([last, *(mark.step for mark in marks)])),
        "yaxis": plots.value_axis(title.lower(), (value for values in curves.values() for value in values.values())),
        "showlegend": len(curves) > 1,
        "hovermode": "x unified",
        **plots.marked(marks, last),
    }
    caption = "The bold line is a mean, and the faint one has every spike." if longest >= MIN_STEPS_FOR_MEAN else ""
    plot = Plot(title, caption, 300, data, layout)
    if non_finite:
        data.append(_crosses(non_finite, last))
        layout["yaxis2"] = {"overlaying": "y", "range": [0, 1], "visible": False, "fixedrange": True}
        when = f"on {counted(len(non_finite), 'step')}, first on step {non_finite[0]:,}"
        plot.remarks = [Remark("broken", f"NaN or infinite {when}: see the crosses.")]
    return plot


def learning_rate(series: PlotSeries, marks: Sequence[Mark], *, small: bool = False) -> Plot | None:
    data = []
    for index, (name, rates) in enumerate(series.rates.items()):
        steps, highest, lowest = ([getattr(each, part) for each in rates] for part in ("step", "highest", "lowest"))
        shade = plots.colour(index)
        data.append(plots.line(name + ", highest group" * (highest != lowest), steps, highest, shade, shape="hv"))
        if highest != lowest:
            data.append(plots.line(f"{name}, lowest group", steps, lowest, shade, shape="hv", dash="dash"))
    if not data:
        return None
    layout = {
        "xaxis": _steps(series.steps),
        "yaxis": plots.axis("learning rate", exponentformat="e", rangemode="tozero", hoverformat=".3~e"),
        "showlegend": len(data) > 1,
        "hovermode": "x unified",
        **plots.marked(marks, series.steps),
    }
    caption = "At each optimizer step." if len(data) > 1 else f"At each step of the {next(iter(series.rates))}."
    return Plot("Learning rate", caption, (220 if small else 170) + 40 * (len(data) > 1), data, layout)


def _steps(last: int) -> Data:
    """Return the step axis that the loss and the learning rate share, so that their plots line up."""
    return plots.step_axis(last) | {"range": [0, 1.01 * last]}


def _curve(name: str, values: Mapping[int, float], index: int, points: int) -> Iterator[Data]:
    shade, steps, numbers = plots.colour(index), list(values), list(values.values())
    dash = ("solid", "dash", "dot")[index // len(plots.COLOURS) % 3]
    if len(steps) < MIN_STEPS_FOR_MEAN:
        dots = {"mode": "lines+markers", "marker": {"color": shade, "size": 4}}
        yield plots.line(name, steps, numbers, shade, dash=dash) | dots
        return
    # Keep the minimum and the maximum of each pool, each at its own step, so that no spike is averaged away.
    pools = _pools(numbers, points // 2) if len(steps) > points else ([at] for at in range(len(steps)))
    kept = sorted({pick(pool, key=numbers.__getitem__) for pool in pools for pick in (min, max)})
    every = plots.line(name, [steps[at] for at in kept], (numbers[at] for at in kept), shade, width=1)
    yield every | {"opacity": 0.35, "showlegend": False}
    pools = _pools(numbers, MEAN_POINTS if len(steps) <= points else points // 5)
    means = {steps[pool[len(pool) // 2]]: sum(numbers[at] for at in pool) / len(pool) for pool in pools}
    yield plots.line(name, list(means), means.values(), shade, dash=dash) | {"hoverinfo": "skip"}


def _pools(numbers: Sequence[float], limit: int) -> Iterator[list[int]]:
    """Split the numbers into at most `limit` pools of equal width, and yield the indices of the finite ones in each."""
    width = -(-len(numbers) // limit)
    for start in range(0, len(numbers), width):
        if pool := [at for at in range(start, min(start + width, len(numbers))) if math.isfinite(numbers[at])]:
            yield pool


def _crosses(steps: list[int], last: int) -> Data:
    """Return crosses that mark the steps with a non-finite value, thinned out so that they do not overlap."""
    firsts = sorted({step * MEAN_POINTS // max(last, 1): step for step in reversed(steps)}.values())
    return {
        "type": "scatter",
        "mode": "markers",
        "x": firsts,
        "y": [0.95] * len(firsts),
        "yaxis": "y2",
        "marker": {"symbol": "x", "size": 8, "color": "--ink"},
        "hovertemplate": "NaN or infinite<extra></extra>",
        "showlegend": False,
    }
