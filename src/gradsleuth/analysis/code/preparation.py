"""Find the lines that prepare the data or the model of an evaluation, by following its names back through the file."""

import ast
import functools
import re
from collections.abc import Iterable, Sequence

from gradsleuth.analysis.code import source
from gradsleuth.facts.data.batches import Batch
from gradsleuth.facts.subjects import Site

MAX_HOPS = 6  # This reaches from a model call through its loop, dataloader, dataset and transform.

_HELD_OUT, _TRAINING = re.compile(r"(?i)val|test"), re.compile(r"(?i)train")
_Definition = tuple[frozenset[str], ast.AST, int]


def only_for_evaluation(evaluation: Batch, training: Batch, pattern: re.Pattern[str]) -> list[Site]:
    """Return the lines that prepare the evaluation's data and not the training's, the likeliest to be at fault first.

    Those that match `pattern` come first. If only the training's do, its counterpart lacks something.
    """
    ours, theirs = _sources(evaluation, training, trains=False), _sources(training, evaluation, trains=True)
    own = [site for site in reversed(ours) if site not in theirs]
    matching = [site for site in own if pattern.search(ours[site])]
    if not matching:  # One statement may prepare both.
        matching = [site for site in ours if site in theirs and _names_both(site) and pattern.search(ours[site])]
    lacking = [site for site in reversed(theirs) if site not in ours and pattern.search(theirs[site])]
    # Datasets and transforms are usually written in pairs, so the counterpart is the nearest line that follows.
    counterparts = [min(after) for site in lacking if (after := [o for o in own if o.file == site.file and o > site])]
    return list(dict.fromkeys([*matching[:1], *counterparts[:1], *matching[1:], *own]))


def only_for_training(evaluation: Batch, training: Batch, pattern: re.Pattern[str]) -> Site | None:
    """Return the line that prepares only the training data and matches `pattern`."""
    ours, theirs = _sources(evaluation, training, trains=False), _sources(training, evaluation, trains=True)
    return next((site for site in reversed(theirs) if site not in ours and pattern.search(theirs[site])), None)


def for_both(evaluation: Batch, training: Batch, pattern: re.Pattern[str]) -> Site | None:
    """Return a line that matches `pattern`, in a function or a class that prepares the data of both sides."""
    ours, theirs = _sources(evaluation, training, trains=False), _sources(training, evaluation, trains=True)
    for site in (each for each in ours if each in theirs):
        node = source.enclosing(site, (ast.FunctionDef, ast.ClassDef))
        last = (node.end_lineno or 0) if node is not None and node.lineno == site.line else 0
        for line in (Site(site.file, number) for number in range(site.line, last + 1)):
            if pattern.search(source.line(line)):
                return line
    return None


def makes_copy(stack: Sequence[Site]) -> Site | None:
    """Return the line that builds the module which the innermost of these lines calls."""
    lines = list(dict.fromkeys(stack))
    if not lines:
        return None
    site, called = lines[0], [call.func for call in source.calls(lines[0])]
    function = source.enclosing(site, ast.FunctionDef)
    if function is not None and len(lines) > 1:  # The module may be an argument of that function.
        takes = [each.arg for each in function.args.args if each.arg != "self"]
        calls = (call for call in source.calls(lines[1]) if source.last_name(call.func) == function.name)
        given = [
            value for call in calls for name, value in zip(takes, call.args, strict=False) if name in _names(called)
        ]
        site, called = (lines[1], given) if given else (site, called)
    names = set(map(source.last_name, called))
    made = (line for bound, value, line in _definitions(site.file) if bound & names and isinstance(value, ast.Call))
    return next((Site(site.file, line) for line in sorted(made, reverse=True)), None)


def copies_parameters(files: Iterable[str]) -> Site | None:
    """Return the loop that goes through the parameters of two models together, as the update of an average does."""
    for file in files:
        for loop in source.nodes_of(file, ast.For):
            if re.search(r"zip\(.*parameters\(.*parameters\(", ast.unparse(loop.iter)):
                return Site(file, loop.lineno)
    return None


def _names_both(site: Site) -> bool:
    return any(line == site.line and len(names) > 1 for names, _, line in _definitions(site.file))


def _sources(batch: Batch, other: Batch, *, trains: bool) -> dict[Site, str]:
    """Return the text of each line that a call's data comes through, nearest first."""
    found: dict[Site, str] = {}
    built_at = batch.loader.built_at if batch.loader is not None else None
    outside = (at + 1 for at, site in enumerate(batch.stack) if not source.enclosing(site, ast.FunctionDef))
    stack = batch.stack[: next(outside, None)]  # No caller can pass data to a line outside any function.
    for site in filter(None, (*stack, built_at)):
        given: list[ast.AST] = [part for call in source.calls(site) for part in (*call.args, *call.keywords)]
        if site in other.stack:  # A line such as `trainer.fit(...)` names the data of both sides.
            given = [part for part in given if not (_HELD_OUT if trains else _TRAINING).search(ast.unparse(part))]
        if given:
            found.setdefault(site, " ".join(map(ast.unparse, given)))
            function = source.enclosing(site, ast.FunctionDef)
            arguments = {each.arg for each in source.nodes_in(function and function.args, ast.arg)}
            _follow(site, _names(given) - arguments, found, trains)
    return found


def _follow(start: Site, wanted: set[str], found: dict[Site, str], trains: bool) -> None:
    """Add the definition of each name that is nearest above the line that uses it, and so on back."""
    uses = [(name, start.line) for name in sorted(wanted)]
    for _ in range(MAX_HOPS):
        further = []
        for name, used_at in uses:
            options = [each for each in _definitions(start.file) if name in each[0]]
            options = [each for each in options if _is_visible(name, Site(start.file, each[2]), used_at)]
            above = [each for each in options if each[2] < used_at]
            for _, whole, first_line in [max(above, key=lambda each: each[2])] if above else options[-1:]:
                value, line = _entry(whole, trains) or (whole, first_line)
                if Site(start.file, line) not in found:
                    found[Site(start.file, line)] = ast.unparse(value)
                    further += [(each, line) for each in sorted(_names([value]) - _own_names(value))]
        uses = further


def _is_visible(name: str, definition: Site, used_at: int) -> bool:
    """Return whether a definition is global, an attribute, or in the function that uses it."""
    function = source.enclosing(definition, ast.FunctionDef)
    if function is None or function.lineno == definition.line or f"self.{name}" in source.line(definition):
        return True
    return function.lineno <= used_at <= (function.end_lineno or 0)


def _entry(node: ast.AST, trains: bool) -> tuple[ast.AST, int] | None:
    """Return one side's value and line in a dict such as `{"train": ..., "val": ...}`."""
    pairs = zip(node.keys, node.values, strict=True) if isinstance(node, ast.Dict) else ()
    sides = {getattr(key, "value", None) == "train": value for key, value in pairs}
    return (sides[trains], sides[trains].lineno) if len(sides) == 2 else None


def _names(nodes: Iterable[ast.AST]) -> set[str]:
    parts = (part for node in nodes for part in ast.walk(node) if isinstance(part, ast.Name | ast.Attribute))
    used = (part for part in parts if isinstance(part, ast.Name) or source.last_name(part.value) == "self")
    return {name for part in used if (name := source.last_name(part)) is not None}


def _own_names(node: ast.AST) -> set[str]:
    """Return the arguments, variables and attributes of a function, a class or a comprehension."""
    parts = (part for part in ast.walk(node) if isinstance(part, ast.Name | ast.Attribute))
    stored = _names(part for part in parts if isinstance(part.ctx, ast.Store))
    return stored | {part.arg for part in source.nodes_in(node, ast.arg)}


@functools.lru_cache(maxsize=8)
def _definitions(file: str) -> list[_Definition]:
    """Return the names, the value and the line of each statement that binds a name."""
    found: list[_Definition] = []
    for node in source.all_nodes(file):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            found.append((frozenset({node.name}), node, node.lineno))
        elif isinstance(node, ast.Assign):
            found.append((frozenset(_names(node.targets) - {"self"}), node.value, node.lineno))
        elif isinstance(node, ast.AugAssign):
            found.append((frozenset(_names([node.target])), node, node.lineno))
        elif isinstance(node, ast.For):
            found.append((frozenset(_names([node.target])), node.iter, node.lineno))
    return found
