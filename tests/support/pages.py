"""Record small programs with every rule on, and read their HTML pages without a browser."""

import json
from html.parser import HTMLParser

import recording
from plotly import graph_objects

from gradsleuth.record.reader import Reader
from gradsleuth.reports import html
from gradsleuth.rules import catalogue


def record(parent, code, **options):
    return recording.record(parent, code, rules=tuple(catalogue.rules()), **options)


def of_run(*folders):
    return html.of_run(Reader(folders[0]).read(), catalogue.plots(), *folders)


class Page(HTMLParser):
    """A parsed page, with its visible `text` and its `plots`. Each plot has its `title`, and its `finding` if any."""

    def __init__(self, source):
        super().__init__()
        self.plots, self.tags, self._words = [], set(), []
        self._inside = self._finding = self._title = None
        self.feed(source)
        self.text = " ".join(" ".join(self._words).split())

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self.tags.add(tag)
        self._inside = attributes.get("type", tag) if tag in ("script", "style") else None
        self._title = attributes.get("aria-label", self._title)
        if tag in ("article", "section"):
            self._finding = attributes.get("id") if tag == "article" else None

    def handle_endtag(self, tag):
        self._inside = None

    def handle_data(self, data):
        if self._inside == "application/json":
            self.plots.append(
                json.loads(data, parse_constant=_refuse) | {"title": self._title, "finding": self._finding}
            )
        elif self._inside is None:
            self._words.append(data)

    def plot(self, title, finding=None):
        (found,) = (each for each in self.plots if each["title"].startswith(title) and each["finding"] == finding)
        return found

    def rows(self, title):
        """Return a heat map's cells for each parameter. A cell is a magnitude, or a state in words."""
        plot = self.plot(title)
        states, rows = plot["cells"]["states"], zip(plot["cells"]["rows"], plot["data"][0]["z"], strict=True)
        return {name: [states.get(str(z)) or 10**z for z in row if z is not None] for name, row in rows}

    def check_against_plotly(self):
        """Validate every plot with Plotly's own schema, which rejects any property that it does not know."""
        for each in self.plots:
            graph_objects.Figure(_coloured({"data": each["data"], "layout": each["layout"]}))


def _coloured(value):
    if isinstance(value, dict):
        return {key: each if key == "z" else _coloured(each) for key, each in value.items()}
    if isinstance(value, list):
        return [*map(_coloured, value)]
    return "black" if isinstance(value, str) and value.startswith("--") else value


def _refuse(constant):
    raise ValueError(f"a browser cannot parse {constant}")
