"""Plot the memory and the time that training takes."""

from collections.abc import Mapping, Sequence

from gradsleuth.facts import units
from gradsleuth.facts.series import MemoryTimeline, PlotSeries
from gradsleuth.facts.timing import StepPart, Timing
from gradsleuth.record.state import Process
from gradsleuth.reports import memory, resources
from gradsleuth.reports.html import plots
from gradsleuth.reports.html.plots import Data, Mark, Plot

MIN_LABELLED_PHASE = 0.1  # A phase with a smaller fraction of the step's operators has no room for its name.

_SHADES = {
    "made_by_the_optimizer": "--pink",
    "made_in_forward": "--blue",
    "made_in_backward": "--orange",
    "parameters": "--sky",
    "gradients": "--orange",
    "optimizer_state": "--pink",
    "saved_activations": "--blue",
    "temporaries": "--yellow",
    StepPart.DATA.value: "--yellow",
    StepPart.FORWARD.value: "--blue",
    StepPart.BACKWARD.value: "--orange",
    StepPart.OPTIMIZER.value: "--pink",
    StepPart.TRANSFERS.value: "--sky",
}


def shade(kind: str) -> str:
    """Return the colour of a kind of tensor or a part of a step. Memory and time use the same colour for a part."""
    return _SHADES.get(kind, "--grey")


def through_a_step(timeline: MemoryTimeline | None, budget: int | None = None) -> Plot | None:
    """Plot the bytes of each kind of tensor at each operator of one step, stacked."""
    if timeline is None:
        return None
    totals, last = [*map(sum, zip(*timeline.kinds.values(), strict=True))], timeline.ticks[-1]
    top = max(range(len(totals)), key=totals.__getitem__)
    data = [
        plots.line(memory.kind_name(kind), timeline.ticks, sizes, shade(kind), width=0)
        | {"stackgroup": "all", "hovertemplate": "%{y}", "fillcolor": shade(kind)}
        for kind, sizes in sorted(timeline.kinds.items(), key=lambda entry: entry[0] != "other")
        if any(sizes)
    ]
    hover = {"text": [*map(plots.literal, timeline.labels)], "hovertemplate": "%{y} after %{text}", "showlegend": False}
    data.append(plots.line("in all", timeline.ticks, totals, "--ink", width=1) | hover)
    ends = [*(tick for _, tick in timeline.phases[1:]), last]
    spans = [(name, first, end) for (name, first), end in zip(timeline.phases, ends, strict=False)]
    named = [span for span in spans if span[2] - span[1] >= MIN_LABELLED_PHASE * last]
    heading = {"yref": "paper", "y": 1, "yanchor": "bottom", "showarrow": False}
    edges = plots.marked((Mark(tick, "") for _, *ticks in named for tick in ticks if 0 < tick < last), last)
    layout = {
        "xaxis": plots.step_axis(last, "operator"),
        "yaxis": plots.bytes_axis(),
        "hovermode": "x unified",
        "showlegend": True,
        "shapes": edges["shapes"],
        "annotations": [heading | {"x": (a + b) / 2, "text": plots.literal(name)} for name, a, b in named],
    }
    if budget is not None and budget < 2 * totals[top]:
        data.append(plots.line("budget", [0, last], [budget, budget], "--ink", dash="dash") | {"hoverinfo": "skip"})
    after = f", after {timeline.labels[top]}" if timeline.labels[top] else ""
    touched = " that the step's operators use" if "older_than_the_step" in timeline.kinds else ""
    caption = f"The tensors on {timeline.device}{touched}. They peak at {units.size(totals[top])}{after}."
    return Plot(f"Memory through step {timeline.step:,}", caption, 320, data, layout)


def across_steps(series: PlotSeries, process: Process, marks: Sequence[Mark]) -> Plot | None:
    """Plot the memory in use after each step: from the run trace, or else from the last known memory."""
    levels = {level.step: level.bytes for level in series.levels}
    device = series.levels[-1].device if series.levels else None
    if not levels and process.memory is not None:
        levels = {int(step): level for step, level in process.memory.levels.items()}
        device = process.memory.device if process.memory.allocated else None
    caption = f"Allocated on {device}." if device else "Resident memory, including Python, PyTorch and gradsleuth."
    return levels_plot(levels, caption, marks)


def levels_plot(levels: Mapping[int, int], caption: str, marks: Sequence[Mark], unit: str = "step") -> Plot | None:
    if len(levels) < 2:
        return None
    filled = {"fill": "tozeroy", "fillcolor": "--wash", "hovertemplate": "%{y}<extra></extra>"}
    trace = plots.line("memory", list(levels), levels.values(), "--blue") | filled
    last = max(levels)
    layout = {"xaxis": plots.step_axis(last, unit), "yaxis": plots.bytes_axis(), "hovermode": "x unified"}
    first, latest = (units.size(levels[step]) for step in (min(levels), last))
    change = f" It stays at {first}." if first == latest else f" It goes from {first} to {latest}."
    return Plot("Memory across steps", caption + change, 220, [trace], layout | plots.marked(marks, last))


def time_split(timing: Timing | None) -> Plot | None:
    if timing is None or not timing.seconds:
        return None
    parts = {name: seconds for name, seconds in timing.parts.items() if seconds}
    bars: Data = {
        "type": "bar",
        "orientation": "h",
        "y": [plots.literal(name.replace("_", " ")) for name in parts],
        "x": [plots.number(1000 * seconds) for seconds in parts.values()],
        "text": [f"{seconds / timing.seconds:.0%}" for seconds in parts.values()],
        "textposition": "outside",
        "cliponaxis": False,
        "marker": {"color": [*map(shade, parts)]},
        "hovertemplate": "%{y}: %{x:.3~r} ms<extra></extra>",
    }
    layout = {
        "xaxis": plots.axis(ticksuffix=" ms"),
        "yaxis": {"autorange": "reversed", "showgrid": False},
        "margin": {"t": 6, "r": 44, "b": 28},
    }
    caption = f"This is {resources.timing_basis(timing)}."
    return Plot(f"A step takes {units.duration(timing.seconds)}", caption, 40 + 28 * len(parts), [bars], layout)
