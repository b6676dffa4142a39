"""Fill a template, and embed the style sheet, Plotly and the script that draws the plots in the same file."""

import base64
import functools
import hashlib
import importlib
import os
import shlex
from importlib import resources as package
from typing import Any, NamedTuple

import jinja2
from markupsafe import Markup

from gradsleuth._version import __version__
from gradsleuth.facts import ranks, units
from gradsleuth.facts.units import counted
from gradsleuth.record.state import Record
from gradsleuth.reports import resources, text

_PLOT_MARKER = 'class="canvas"'
"""A page that contains this text has a plot. The user's text cannot contain it, because its quotes get escaped."""


class Tile(NamedTuple):
    """A headline figure."""

    name: str
    value: str
    note: str


def environment(record: Record | None = None) -> jinja2.Environment:
    """Return the templates, in which every value is escaped."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_harmless,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    templates.filters |= {
        "size": units.size,
        "count": counted,
        "command": _command,
        "sentence": sentence,
        "figure": figure,
        "ranks": ranks.format_ranks,
        "where": functools.partial(resources.where, directory=record.directory if record else None),
    }
    return templates


def render(
    template: str,
    verdict: str,
    role: str,
    record: Record | None = None,
    holds: str = "lines of your code",
    **content: Any,
) -> str:
    """Return a complete page, headed by the verdict in the style `role`. Only a page with plots embeds Plotly."""
    templates = environment(record)
    body = Markup(templates.get_template(template).render(content, verdict=verdict, role=role, record=record))
    scripts = [_plotly(), _asset("page.js")] if _PLOT_MARKER in body else []
    return templates.get_template("frame.html").render(
        title=verdict,
        body=body,
        holds=holds,
        version=__version__,
        style=Markup(_asset("page.css")),
        scripts=[*map(Markup, scripts)],
        allowed=" ".join(map(_digest, scripts)) or "'none'",
    )


def _command(words: list[str]) -> str:
    """Return the command as one line, without the interpreter's folder."""
    return shlex.join([*map(os.path.basename, words[:1]), *words[1:]])


def sentence(words: str) -> str:
    """Capitalise the first word if it is an ordinary word. A name from the user's code must stay as it is."""
    first = words.partition(" ")[0].rstrip(":,")
    return words[:1].upper() + words[1:] if first.isalpha() and first not in ("torch", "gradsleuth") else words


def figure(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.4g}".replace("nan", "NaN")
    return f"{value:,}" if type(value) is int else str(value)


def _harmless(value: object) -> object:
    """Escape what HTML escaping leaves: control characters, marks that reorder text, and the surrogates in a path."""
    return "\n".join(map(text.harmless, value.split("\n"))) if type(value) is str else value


def _asset(name: str) -> str:
    return (package.files(__package__) / "templates" / name).read_text(encoding="utf-8")


def _plotly() -> str:
    script: str = importlib.import_module("plotly.offline").get_plotlyjs()
    return script.replace("\r\n", "\n")  # The browser normalises line ends before it checks the script's digest.


def _digest(script: str) -> str:
    """Return a script's hash for the Content Security Policy, which allows no other script and no network request."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"
