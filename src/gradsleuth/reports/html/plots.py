"""The building blocks of all plots. A plot is plain data in Plotly's schema, with CSS variables for its colours."""

import html
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gradsleuth.facts.findings import Finding
from gradsleuth.reports.text import harmless

Data = dict[str, Any]

COLOURS = ("--blue", "--orange", "--sky", "--pink", "--yellow", "--grey")
"""The colours follow the colour-blind palette of Okabe and Ito, without its green and red."""
LOG_AXIS_RATIO = 50.0  # An axis is logarithmic if its largest value is more than this many times its smallest.
MIN_MARK_GAP = 0.04  # Marks that are closer than this fraction of the axis share a label.
MAX_NUMBERS = 3  # A shared label names at most this many marks.


class Remark(NamedTuple):
    """A sentence above a plot that says what stands out in it."""

    kind: str
    """The CSS class that gives the remark its colour."""
    words: str
    names: str = ""


@dataclass
class Plot:
    title: str
    caption: str
    height: int
    data: list[Data]
    layout: Data
    keys: list[tuple[str, str]] = field(default_factory=list)
    """The legend, as pairs of a CSS class and its meaning."""
    remarks: list[Remark] = field(default_factory=list)
    narrow: Data = field(default_factory=dict)
    """The changes to `layout` that apply in a narrow window."""
    cells: Data | None = None
    """The labels from which page.js builds a heat map's hover texts. Written out, they would be most of the file."""

    @property
    def figure(self) -> Data:
        return {"data": self.data, "layout": self.layout, "narrow": self.narrow, "cells": self.cells}


class Mark(NamedTuple):
    """A labelled vertical line at one step."""

    step: int
    label: str
    until: int = 0
    """The step up to which the plot is shaded."""


def mark_of(finding: Finding, last: int, number: int | None = None) -> Mark:
    """Mark a spike with its cause, for as long as it lasts. Any other finding is marked where it was found."""
    began, cause, recovered = map(finding.evidence.get, ("began_on_step", "cause", "recovered_on_step"))
    if not isinstance(began, int):
        return Mark(finding.step, str(number or "found"))
    return Mark(
        began, f"{number}: {cause}" if number else str(cause), recovered if isinstance(recovered, int) else last
    )


def literal(words: str) -> str:
    """Escape the user's text for a label or a hover, where Plotly reads HTML. Never put it into a hovertemplate."""
    return html.escape(harmless(words), quote=False)


def number(value: float) -> float | None:
    """Round a value to the digits that a plot can show. A non-finite value becomes None, since JSON has no NaN."""
    return float(f"{value:.5g}") if math.isfinite(value) else None


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def axis(title: str = "", **more: Any) -> Data:
    return {"title": {"text": title}, **more}


def value_axis(title: str, values: Iterable[float]) -> Data:
    finite = [value for value in values if math.isfinite(value)]
    wide = bool(finite) and 0 < LOG_AXIS_RATIO * min(finite) < max(finite)
    return axis(title, type="log" if wide else "linear", tickformat=".6~g", nticks=5 if wide else 7)


def step_axis(last: int, title: str = "step") -> Data:
    """Return an axis whose ticks are whole numbers."""
    return axis(title, tickformat=",d", showgrid=False, zeroline=False, **({"dtick": 1} if last < 8 else {}))


def bytes_axis() -> Data:
    return axis(tickformat=".4~s", ticksuffix="B", hoverformat=".3s", rangemode="tozero")


def line(name: str, x: Sequence[float], y: Iterable[float], shade: str, **style: Any) -> Data:
    return {
        "type": "scatter",
        "mode": "lines" if len(x) > 1 else "markers",
        "name": literal(name),
        "x": list(x),
        "y": [*map(number, y)],
        "line": {"color": shade, "width": 2, **style},
        "marker": {"color": shade},
    }


def marked(marks: Iterable[Mark], last: int) -> Data:
    """Return the layout that draws a dotted line at each mark's step, with its label above the plot."""
    groups: list[list[Mark]] = []
    for mark in sorted(marks):
        if not groups or mark.step - groups[-1][0].step > MIN_MARK_GAP * last:
            groups.append([])
        groups[-1].append(mark)
    steps = sorted({mark.step for group in groups for mark in group})
    dotted = {"type": "line", "yref": "paper", "y0": 0, "y1": 1, "line": {"color": "--ink", "width": 1, "dash": "dot"}}
    shade = {"type": "rect", "yref": "paper", "y0": 0, "y1": 1, "layer": "below", "line": {"width": 0}}
    shade |= {"fillcolor": "--orange", "opacity": 0.15}
    spans = [shade | {"x0": mark.step, "x1": mark.until} for group in groups for mark in group if mark.until]
    tag = {"yref": "paper", "y": 1, "yanchor": "bottom", "showarrow": False, "bgcolor": "--ink", "borderpad": 2}
    labels = (
        ", ".join(mark.label for mark in group[:MAX_NUMBERS]) + ("…" if group[MAX_NUMBERS:] else "") for group in groups
    )
    return {
        "shapes": [dotted | {"x0": step, "x1": step} for step in steps] + spans,
        "annotations": [
            tag | {"x": group[0].step, "text": f" {literal(label)} ", "font": {"color": "--card", "size": 11}}
            for group, label in zip(groups, labels, strict=True)
        ],
    }
