"""What all plots share. A plot is plain data in Plotly's schema, whose colours name variables of the style sheet."""

from __future__ import annotations

import html
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gradsleuth.reports.text import harmless

Data = dict[str, Any]

COLOURS = ("--blue", "--orange", "--sky", "--pink", "--yellow", "--grey")
"""After Okabe and Ito, without their green and red."""
WIDE_RANGE = 50.0  # The ratio of the largest value to the smallest from which an axis is logarithmic.
CROWDED = 0.04  # Of an axis. Marks that are closer share a label.
MAX_NUMBERS = 3  # In one such label.


class Remark(NamedTuple):
    kind: str
    """A class of the style sheet."""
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
    """A class of the style sheet, and what it stands for."""
    remarks: list[Remark] = field(default_factory=list)
    """What the picture shows, in words."""
    narrow: Data = field(default_factory=dict)
    """What changes in the layout in a narrow window."""
    cells: Data | None = None
    """For a heat map: what page.js spells each cell's hover from, which would be most of the file if written out."""

    @property
    def figure(self) -> Data:
        return {"data": self.data, "layout": self.layout, "narrow": self.narrow, "cells": self.cells}


class Mark(NamedTuple):
    step: int
    label: str


def literal(words: str) -> str:
    """Plotly reads HTML in labels and hovers. Text of the user's goes through here, and never into a hovertemplate."""
    return html.escape(harmless(words), quote=False)


def number(value: float) -> float | None:
    """With the digits that a plot can show. JSON has no NaN."""
    return float(f"{value:.5g}") if math.isfinite(value) else None


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def axis(title: str = "", **more: Any) -> Data:
    return {"title": {"text": title}, **more}


def value_axis(title: str, values: Iterable[float], **more: Any) -> Data:
    finite = [value for value in values if math.isfinite(value)]
    wide = bool(finite) and 0 < WIDE_RANGE * min(finite) < max(finite)
    return axis(title, type="log" if wide else "linear", tickformat=".6~g", nticks=5 if wide else 7, **more)


def step_axis(last: int, title: str = "step") -> Data:
    """Steps are whole numbers."""
    return axis(title, tickformat=",d", showgrid=False, zeroline=False, **({"dtick": 1} if last < 8 else {}))


def bytes_axis(**more: Any) -> Data:
    return axis(tickformat=".4~s", ticksuffix="B", hoverformat=".3s", rangemode="tozero", **more)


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
    """A dotted line at each step, with its label above the plot."""
    groups: list[list[Mark]] = []
    for mark in sorted(marks):
        if not groups or mark.step - groups[-1][0].step > CROWDED * last:
            groups.append([])
        groups[-1].append(mark)
    steps = sorted({mark.step for group in groups for mark in group})
    rule = {"type": "line", "yref": "paper", "y0": 0, "y1": 1, "line": {"color": "--ink", "width": 1, "dash": "dot"}}
    tag = {"yref": "paper", "y": 1, "yanchor": "bottom", "showarrow": False, "bgcolor": "--ink", "borderpad": 2}
    labels = (
        ", ".join(mark.label for mark in group[:MAX_NUMBERS]) + ("…" if group[MAX_NUMBERS:] else "") for group in groups
    )
    return {
        "shapes": [rule | {"x0": step, "x1": step} for step in steps],
        "annotations": [
            tag | {"x": group[0].step, "text": f" {literal(label)} ", "font": {"color": "--card", "size": 11}}
            for group, label in zip(groups, labels, strict=True)
        ],
    }
