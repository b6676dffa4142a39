"""Find in the program's text what cut a loss off from its graph, on a step that no tape saw."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from gradsleuth.analysis.code import operands, source
from gradsleuth.analysis.graph.flow import CutKind
from gradsleuth.facts.crashes import Frame, NoGraph
from gradsleuth.facts.subjects import Site

MAX_STATEMENTS = 200

_GRADIENTS_OFF = re.compile(r"no_grad|inference_mode|set_grad_enabled\((?!True)")
_SPELLINGS = (
    (CutKind.DETACH, re.compile(r"\.detach_?\(\)|\.data\b")),
    (CutKind.ESCAPE, re.compile(r"\.(item|numpy|tolist)\(\)")),
    (CutKind.DISCRETE, re.compile(r"\barg(max|min|sort)\(|\.(long|int|bool|eq)\(")),
    (CutKind.SAMPLE, re.compile(r"\.sample\(|\bmultinomial\(")),
    (CutKind.REWRAP, re.compile(r"\b(\w*[tT]ensor|from_numpy|zeros|new_zeros|Variable)\(")),
)


def switched_off(fact: NoGraph) -> Site | None:
    """The line that has switched gradients off around the call of backward, or for good."""
    around = next(filter(None, (_disabled_at(frame.site) for frame in fact.crash.user_frames)), None)
    if around is not None or fact.grad_enabled:
        return around
    files = dict.fromkeys(frame.site.file for frame in fact.crash.user_frames)
    statements = ((file, node) for file in files for node in source.everything(file) if isinstance(node, ast.Expr))
    return next((Site(file, n.lineno) for file, n in statements if _GRADIENTS_OFF.search(ast.unparse(n))), None)


def cut(fact: NoGraph, loss_at: Site | None) -> tuple[CutKind, str, Site] | None:
    """The nearest to the loss. A line that ran while the loss still had a graph is not it, unless it has a branch."""
    frames = fact.crash.user_frames
    if not frames:
        return None
    found: list[tuple[bool, bool, int, tuple[CutKind, str, Site]]] = []
    for site, value, frame in _behind(frames, loss_at):
        text, disabled_at = ast.unparse(value), _disabled_at(site)
        if site in fact.taped_sites and " if " not in text and "set_grad_enabled" not in source.line(disabled_at):
            continue
        reads_a_graph = frame is not None and any(
            frame.variables[name].requires_grad for name in operands.mentioned([value]) if name in frame.variables
        )
        spelled = [(kind, _name(match[0]), site) for kind, pattern in _SPELLINGS if (match := pattern.search(text))]
        for each in [(CutKind.NO_GRAD, "", disabled_at)] if disabled_at is not None else spelled[:1]:
            if each[0] is CutKind.DISCRETE and frame is not None and not reads_a_graph and "arg" not in each[1]:
                continue  # A cast of the labels.
            found.append((not reads_a_graph, each[0] is CutKind.REWRAP and not fact.taped_sites, len(found), each))
    return min(found)[-1] if found else None


def _behind(frames: list[Frame], loss_at: Site | None) -> Iterator[tuple[Site, ast.AST, Frame | None]]:
    """The expressions that the loss may be computed from, nearest first, short of tensors that have a graph."""
    queue = [(frames[0].site, part) for part in operands.parts(frames[0].site)]
    if loss_at is not None and "backward" not in source.line(frames[0].site):  # A framework calls it.
        queue += _results(source.around(loss_at, ast.FunctionDef), loss_at.file)
    seen = {value for _, value in queue}
    for site, value in queue:
        function = source.around(site, ast.FunctionDef)
        depth = next((i for i, f in enumerate(frames) if source.around(f.site, ast.FunctionDef) is function), None)
        frame = None if depth is None else frames[depth]
        yield site, value, frame
        earlier: list[tuple[Site, ast.AST]] = []
        for name in operands.mentioned([value]):
            held = frame.variables.get(name) if frame is not None else None
            if held is None or not held.requires_grad:
                earlier += [
                    (each.site, each.value) for each in operands.bindings(name, site)[::-1] if not each.in_loop_head
                ]
            if depth is not None and operands.is_parameter(name, site):
                earlier += [(f.site, part) for f in frames[depth + 1 : depth + 2] for part in operands.parts(f.site)]
        called = {source.last_name(node.func) for node in ast.walk(value) if isinstance(node, ast.Call)}
        for node in source.everything(site.file) if called else ():
            if isinstance(node, ast.FunctionDef) and node.name in (*called, "forward"):
                earlier += _results(node, site.file)
        queue += [pair for pair in earlier if pair[1] not in seen][: MAX_STATEMENTS - len(queue)]
        seen.update(value for _, value in earlier)


def _results(function: ast.FunctionDef | None, file: str) -> list[tuple[Site, ast.AST]]:
    returns = (node for node in ast.walk(function) if isinstance(node, ast.Return)) if function else ()
    return [(Site(file, node.lineno), node.value) for node in returns if node.value is not None]


def _disabled_at(site: Site) -> Site | None:
    """The `with` or the decorator that switches gradients off for a line."""
    for node in source.everything(site.file):
        if isinstance(node, ast.With | ast.FunctionDef) and node.lineno <= site.line <= (node.end_lineno or 0):
            heads = [item.context_expr for item in node.items] if isinstance(node, ast.With) else node.decorator_list
            for head in heads:
                if _GRADIENTS_OFF.search(ast.unparse(head)):
                    return Site(site.file, head.lineno)
    return None


def _name(spelling: str) -> str:
    """As a tape would call the operator."""
    name = spelling.strip(".()")
    return {"item": "_local_scalar_dense", "long": "_to_copy", "int": "_to_copy", "bool": "_to_copy"}.get(name, name)
