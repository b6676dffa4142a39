"""Plots of memory and of time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from gradsleuth.facts import units
from gradsleuth.facts.series import MemoryTimeline, PlotSeries
from gradsleuth.facts.timing import StepPart, Timing
from gradsleuth.record.state import Process
from gradsleuth.reports.html import plots
from gradsleuth.reports.html.plots import Data, Mark, Plot

NAMED_PHASE = 0.1  # Of the step's operators. A shorter phase has no room for its name.

_SHADES = {
    "older_than_the_step": "--grey",
    "made_by_the_optimizer": "--pink",
    "made_in_forward": "--blue",
    "made_in_backward": "--orange",
    "parameters": "--sky",
    "gradients": "--orange",
    "optimizer_state": "--pink",
    "saved_activations": "--blue",
    "temporaries": "--yellow",
    "other": "--grey",
    StepPart.DATA.value: "--yellow",
    StepPart.FORWARD.value: "--blue",
    StepPart.BACKWARD.value: "--orange",
    StepPart.OPTIMIZER.value: "--pink",
    StepPart.TRANSFERS.value: "--sky",
}


def shade(kind: str) -> str:
    """A part of the step has one colour, in memory and in time."""
    return _SHADES.get(kind, "--grey")


def kind_name(kind: str) -> str:
    return "data and other" if kind == "other" else kind.replace("_", " ")


def through_a_step(memory_timeline: MemoryTimeline | None, budget: int | None = None) -> Plot | None:
    if memory_timeline is None:
        return None
    totals, last = [*map(sum, zip(*memory_timeline.kinds.values(), strict=True))], memory_timeline.ticks[-1]
    top = max(range(len(totals)), key=totals.__getitem__)
    stacked = {"stackgroup": "all", "hovertemplate": "%{y}"}
    data = [
        plots.line(kind_name(kind), memory_timeline.ticks, sizes, shade(kind), width=0)
        | stacked
        | {"fillcolor": shade(kind)}
        for kind, sizes in sorted(memory_timeline.kinds.items(), key=lambda entry: entry[0] != "other")
        if any(sizes)
    ]
    labels = {
        "text": [*map(plots.literal, memory_timeline.labels)],
        "hovertemplate": "%{y} after %{text}",
        "showlegend": False,
    }
    data.append(plots.line("in all", memory_timeline.ticks, totals, "--ink", width=1) | labels)
    ends = [*(tick for _, tick in memory_timeline.phases[1:]), last]
    spans = [(name, first, end) for (name, first), end in zip(memory_timeline.phases, ends, strict=False)]
    named = [span for span in spans if span[2] - span[1] >= NAMED_PHASE * last]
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
    after = f", after {memory_timeline.labels[top]}" if memory_timeline.labels[top] else ""
    touched = " that its operators touch" if "older_than_the_step" in memory_timeline.kinds else ""
    caption = f"The tensors on {memory_timeline.device}{touched}. They peak at {units.size(totals[top])}{after}."
    return Plot(f"Memory through step {memory_timeline.step:,}", caption, 320, data, layout)


def across_steps(series: PlotSeries, process: Process | None, marks: Sequence[Mark]) -> Plot | None:
    levels = {level.step: level.bytes for level in series.levels}
    device = series.levels[-1].device if series.levels else None
    if not levels and process is not None and process.memory is not None:
        levels = {int(step): level for step, level in process.memory.levels.items()}
        device = process.memory.device if process.memory.allocated else None
    caption = f"Allocated on {device}." if device else "Resident in the process, with Python, PyTorch and gradsleuth."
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
    clock = {"device": ", by the device's events", "host": ", as the host saw them; the device may lag"}
    caption = f"The mean of {timing.steps:,} ordinary steps{clock.get(timing.clock, '')}."
    return Plot(f"A step takes {units.duration(timing.seconds)}", caption, 40 + 28 * len(parts), [bars], layout)
