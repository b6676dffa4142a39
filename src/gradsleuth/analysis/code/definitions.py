"""Follow a setting, such as a learning rate, from the call that uses it back to the line that gives its value."""

import ast
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from gradsleuth.analysis.code import frameworks, source
from gradsleuth.facts.subjects import Site


class _Definition(NamedTuple):
    name: str
    value: ast.expr
    site: Site


def of_setting(used_at: Site | None, names: str, values: Sequence[float], files: Iterable[str]) -> Site | None:
    """Return the line that writes one of the values, and leads by name to the statement at `used_at`.

    `names` is a pattern of the keywords that take the setting. If no line has the value, as when it comes from the
    command line, this is the line of that keyword.
    """
    if used_at is None:
        return None
    known = [each for file in files for each in _definitions(file)]
    statement = source.enclosing(used_at, ast.stmt)
    lines = range(statement.lineno, (statement.end_lineno or 0) + 1) if statement else range(0)
    named = [each for each in known if re.fullmatch(names, each.name, re.IGNORECASE)]
    named.sort(key=lambda each: (each.site.file != used_at.file, abs(each.site.line - used_at.line)))
    own = [each for each in named if each.site.file == used_at.file and each.site.line in lines]
    given = (each for call in source.calls(used_at) for each in call.args)
    positional = [_Definition("", each, Site(used_at.file, each.lineno)) for each in given]
    for value in filter(None, values):
        for starts in (own or positional, named):
            if found := next((each for each in _leading_to(starts, known) if _is(each.value, value)), None):
                return found.site
    if frameworks.starts_framework(used_at):
        return named[0].site if named else frameworks.trainer(used_at) or used_at
    return own[0].site if own else used_at


def assigns_rate(files: Iterable[str]) -> bool:
    """Return whether the code sets a learning rate by hand, as in `group["lr"] = rate`."""
    items = (each for file in files for each in source.nodes_of(file, ast.Subscript) if isinstance(each.ctx, ast.Store))
    return any("lr" in _names_read(each) for each in items)


def _leading_to(starts: list[_Definition], known: list[_Definition]) -> Iterator[_Definition]:
    """Yield these definitions, then those of the names that they read, and so on."""
    waiting, followed = list(starts), set[str]()
    for each in waiting:
        yield each
        read = set(_names_read(each.value)) - followed
        followed |= read
        waiting += [other for other in known if other.name in read]


def _names_read(value: ast.expr) -> Iterator[str]:
    """Yield "lr" for each of `lr`, `args.lr`, `config["lr"]`, `config.get("lr")` and `float(lr)`."""
    if isinstance(value, ast.Subscript):
        yield from _names_read(value.slice)
    elif isinstance(value, ast.Call) and source.last_name(value.func) in ("get", "float"):
        yield from (name for each in value.args[:1] for name in _names_read(each))
    elif isinstance(value, ast.Constant) and isinstance(value.value, str):
        yield value.value
    elif name := source.last_name(value):
        yield name


def _is(node: ast.expr, value: float) -> bool:
    if isinstance(node, ast.Call) and source.last_name(node.func) in ("get", "getenv", "float") and node.args:
        return _is(node.args[-1], value)
    number = node.value if isinstance(node, ast.Constant) else None
    return isinstance(number, int | float) and not isinstance(number, bool) and math.isclose(number, value)


def _definitions(file: str) -> Iterator[_Definition]:
    """Yield keywords, keys and assignments, positional arguments, and all kinds of default."""
    found = [(name, value) for name, value, _ in frameworks.settings(file)]
    found += [
        (source.last_name(each.target) or "", each.value) for each in source.nodes_of(file, ast.AnnAssign) if each.value
    ]
    signatures = {each.name: each.args for each in source.nodes_of(file, ast.FunctionDef)}
    for kind in source.nodes_of(file, ast.ClassDef):
        methods = source.nodes_in(kind, ast.FunctionDef)
        signatures.update((kind.name, each.args) for each in methods if each.name == "__init__")
    for call in source.nodes_of(file, ast.Call):
        if signature := signatures.get(source.last_name(call.func) or ""):
            found += zip((each.arg for each in signature.args if each.arg != "self"), call.args, strict=False)
        flags = [each.value for each in call.args if isinstance(each, ast.Constant) and str(each.value)[:2] == "--"]
        defaults = (each.value for each in call.keywords if each.arg == "default")
        found += [(str(flag)[2:].replace("-", "_"), default) for default in defaults for flag in flags]
    for each in source.nodes_of(file, ast.arguments):
        found += zip((arg.arg for arg in reversed(each.args)), reversed(each.defaults), strict=False)
        found += [(arg.arg, value) for arg, value in zip(each.kwonlyargs, each.kw_defaults, strict=True) if value]
    return (_Definition(name, value, Site(file, value.lineno)) for name, value in found)
