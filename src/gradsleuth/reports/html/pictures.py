"""Draw what a failed experiment measured, as a bar for each sample, position, term or operator, or as curves."""

import math

from gradsleuth.facts.findings import Picture
from gradsleuth.reports.html import page, plots
from gradsleuth.reports.html.plots import Data, Plot

MAX_DRAWN = 1e100  # Plotly overflows when it scales an axis to a value near the largest float.
MAX_NAMED = 24  # Bars with names lie on their side, and at most this many are drawn.
MAX_LABEL = 40  # A longer name is shown by its end, except in a hover.
MAX_TICKS = 16  # Of the bars with numbers, at most this many get a label.


def draw(picture: Picture) -> Plot | None:
    return _curves(picture) if picture.curves else bars(picture)


def _curves(picture: Picture) -> Plot | None:
    length = len(picture.values) // len(picture.curves)
    if not length:
        return None
    values = [value if _size(value) <= MAX_DRAWN else math.nan for value in picture.values]
    lines = [
        plots.line(name, range(1, length + 1), values[index * length : (index + 1) * length], plots.colour(index))
        for index, name in enumerate(picture.curves)
    ]
    layout = {
        "xaxis": plots.step_axis(length, plots.literal(picture.axis)),
        "yaxis": plots.value_axis("", values),
        "showlegend": True,
    }
    return Plot(picture.title, "", 260, lines, layout)


def bars(picture: Picture) -> Plot | None:
    """Return the picture as a plot. A value that cannot be drawn has no bar, and is written out."""
    every = list(enumerate(zip(picture.labels, picture.values, strict=False)))
    if not every:
        return None
    is_named = not all(label.isdecimal() for label in picture.labels)
    by_interest = sorted(every, key=lambda bar: (bar[0] not in picture.marked, -_size(bar[1][1])))
    shown = dict(sorted(by_interest[:MAX_NAMED]) if is_named else every)
    labels, values = zip(*shown.values(), strict=True)
    places, undrawn = list(range(len(shown))), [value for value in values if _size(value) > MAX_DRAWN]
    along, across = ("x", "y") if is_named else ("y", "x")
    colours = [plots.colour(index in picture.marked) for index in shown]
    outlines = [3 * (index in picture.marked) for index in shown]  # This shows a marked bar of height zero.
    trace: Data = {
        "type": "bar",
        "orientation": "h" if is_named else "v",
        across: places,
        along: [0 if _size(value) > MAX_DRAWN else plots.number(value) for value in values],
        "text": [page.figure(float(value)) if is_named or _size(value) > MAX_DRAWN else "" for value in values],
        "textposition": "outside",
        "constraintext": "none",
        "cliponaxis": False,
        "hovertext": [f"{plots.literal(label)}: {page.figure(float(value))}" for label, value in shown.values()],
        "hoverinfo": "text",
        "marker": {"color": colours, "line": {"color": colours, "width": outlines}},
    }
    ticks = places if is_named else places[:: math.ceil(len(places) / MAX_TICKS)]
    names = [plots.literal("…" * (len(labels[each]) > MAX_LABEL) + labels[each][-MAX_LABEL:]) for each in ticks]
    layout: Data = {
        f"{across}axis": plots.axis(
            "" if is_named else plots.literal(picture.axis),
            tickvals=ticks,
            ticktext=names,
            showgrid=False,
            zeroline=False,
            automargin=True,
            autorange="reversed" if is_named else True,
        ),
        f"{along}axis": plots.axis(tickformat=".3~g", rangemode="tozero"),
        "margin": {"t": 14, "r": 64, "b": 36},
        "hovermode": "closest",
    }
    remarks = {
        f"There is a bar for each {picture.axis}.": picture.axis,
        "Orange marks what was changed, or the fault.": picture.marked,
        f"These are the {len(shown)} most telling of {len(every)}.": len(shown) < len(every),
        "A value that is not finite, or is too large to draw, has no bar.": undrawn,
    }
    caption = " ".join(words for words, applies in remarks.items() if applies)
    return Plot(picture.title, caption, 56 + 26 * len(shown) if is_named else 220, [trace], layout)


def _size(value: float) -> float:
    return math.inf if math.isnan(value) else abs(value)
