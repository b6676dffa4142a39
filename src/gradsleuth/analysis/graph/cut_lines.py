"""Search the source code for the line that cut a loss off from its graph, where no tape shows it."""

import ast
import re
from collections.abc import Iterator

from gradsleuth.analysis.code import operands, source
from gradsleuth.analysis.graph.flow import CutKind
from gradsleuth.facts.crashes import Frame, NoGraph
from gradsleuth.facts.subjects import Site

MAX_STATEMENTS = 200  # The search for a cut examines at most this many expressions.

_GRADIENTS_OFF = re.compile(r"no_grad|inference_mode|set_grad_enabled\((?!True)")
_SPELLINGS = (
    (CutKind.DETACH, re.compile(r"\.detach_?\(\)|\.data\b")),
    (CutKind.ESCAPE, re.compile(r"\.(item|numpy|tolist)\(\)")),
    (CutKind.DISCRETE, re.compile(r"\barg(max|min|sort)\(|\.(long|int|bool|eq)\(")),
    (CutKind.SAMPLE, re.compile(r"\.sample\(|\bmultinomial\(")),
    (CutKind.REWRAP, re.compile(r"\b(\w*[tT]ensor|from_numpy|zeros|new_zeros|Variable)\(")),
)


def switched_off(fact: NoGraph) -> Site | None:
    """Return the line that switched gradients off, either around the call of `backward()` or globally."""
    around = next(filter(None, (_disabled_at(frame.site) for frame in fact.crash.user_frames)), None)
    if around is not None or fact.grad_enabled:
        return around
    files = dict.fromkeys(frame.site.file for frame in fact.crash.user_frames)
    statements = ((file, node) for file in files for node in source.all_nodes(file) if isinstance(node, ast.Expr))
    return next((Site(file, n.lineno) for file, n in statements if _GRADIENTS_OFF.search(ast.unparse(n))), None)


def likeliest_cut(fact: NoGraph, loss_at: Site | None) -> tuple[CutKind, str, Site] | None:
    """Return the kind, operator name and line of the likeliest cut, preferring the one nearest to the loss.

    A line that already ran while the loss still had a graph is ruled out, unless its effect depends on a condition.
    """
    frames = fact.crash.user_frames
    if not frames:
        return None
    found: list[tuple[bool, bool, int, tuple[CutKind, str, Site]]] = []
    for site, value, frame in _expressions_behind(frames, loss_at):
        text, disabled_at = ast.unparse(value), _disabled_at(site)
        if site in fact.taped_sites and " if " not in text and "set_grad_enabled" not in source.line(disabled_at):
            continue
        variables = frame.variables if frame is not None else {}
        reads_a_graph = any(variables[name].requires_grad for name in operands.names_read([value]) if name in variables)
        cuts = [(kind, _tape_name(match[0]), site) for kind, pattern in _SPELLINGS if (match := pattern.search(text))]
        for kind, name, at in [(CutKind.NO_GRAD, "", disabled_at)] if disabled_at is not None else cuts[:1]:
            if kind is CutKind.DISCRETE and frame is not None and not reads_a_graph and "arg" not in name:
                continue  # This is a cast of the labels, which need no gradient.
            unlikely = kind is CutKind.REWRAP and not fact.taped_sites
            found.append((not reads_a_graph, unlikely, len(found), (kind, name, at)))
    return min(found)[-1] if found else None


def only_cut_near(made_at: Site | None) -> Site | None:
    """Return the line that detaches or switches gradients off in the class that makes a layer, if there is just one."""
    owner = source.enclosing(made_at, ast.ClassDef)
    if owner is None or made_at is None:
        return None
    lines = (Site(made_at.file, line) for line in range(owner.lineno, (owner.end_lineno or 0) + 1))
    patterns = (_GRADIENTS_OFF, dict(_SPELLINGS)[CutKind.DETACH])
    code = ((site, source.line(site).partition("#")[0]) for site in lines)
    outside_constructor = (
        each for each in code if getattr(source.enclosing(each[0], ast.FunctionDef), "name", "") != "__init__"
    )
    found = [site for site, text in outside_constructor if any(pattern.search(text) for pattern in patterns)]
    return found[0] if len(found) == 1 else None


def _expressions_behind(frames: list[Frame], loss_at: Site | None) -> Iterator[tuple[Site, ast.AST, Frame | None]]:
    """Yield the expressions that the loss may be computed from, nearest first. Stop at tensors that have a graph."""
    queue = [(frames[0].site, part) for part in operands.expressions(frames[0].site)]
    if loss_at is not None and "backward" not in source.line(frames[0].site):  # A framework calls backward().
        queue += _return_values(source.enclosing(loss_at, ast.FunctionDef), loss_at.file)
    seen = {value for _, value in queue}
    for site, value in queue:
        function = source.enclosing(site, ast.FunctionDef)
        depth = next((i for i, f in enumerate(frames) if source.enclosing(f.site, ast.FunctionDef) is function), None)
        frame = None if depth is None else frames[depth]
        yield site, value, frame
        earlier: list[tuple[Site, ast.AST]] = []
        for name in operands.names_read([value]):
            variable = frame.variables.get(name) if frame is not None else None
            if variable is None or not variable.requires_grad:
                earlier += [(b.site, b.value) for b in reversed(operands.bindings(name, site)) if not b.in_loop_head]
            if depth is not None and depth + 1 < len(frames) and operands.is_parameter(name, site):
                caller = frames[depth + 1].site
                earlier += [(caller, part) for part in operands.expressions(caller)]
        called = {source.last_name(node.func) for node in ast.walk(value) if isinstance(node, ast.Call)}
        for node in source.all_nodes(site.file) if called else ():
            if isinstance(node, ast.FunctionDef) and node.name in (*called, "forward"):
                earlier += _return_values(node, site.file)
        queue += [pair for pair in earlier if pair[1] not in seen][: MAX_STATEMENTS - len(queue)]
        seen.update(value for _, value in earlier)


def _return_values(function: ast.FunctionDef | None, file: str) -> list[tuple[Site, ast.AST]]:
    returns = (node for node in ast.walk(function) if isinstance(node, ast.Return)) if function else ()
    return [(Site(file, node.lineno), node.value) for node in returns if node.value is not None]


def _disabled_at(site: Site) -> Site | None:
    """Return the `with` statement or the decorator that switches gradients off for a line."""
    for node in source.all_nodes(site.file):
        if isinstance(node, ast.With | ast.FunctionDef) and node.lineno <= site.line <= (node.end_lineno or 0):
            heads = [item.context_expr for item in node.items] if isinstance(node, ast.With) else node.decorator_list
            for head in heads:
                if _GRADIENTS_OFF.search(ast.unparse(head)):
                    return Site(site.file, head.lineno)
    return None


def _tape_name(spelling: str) -> str:
    """Return the name that a tape gives to the operator with this spelling in the source code."""
    name = spelling.strip(".()")
    return {"item": "_local_scalar_dense", "long": "_to_copy", "int": "_to_copy", "bool": "_to_copy"}.get(name, name)
