"""Find the lines that set a learning rate, and those that make the training data. No step shows either."""

import ast
import re
from collections.abc import Iterable

from gradsleuth.analysis.code import source
from gradsleuth.facts.subjects import Scheduler, Site

MAX_HOPS = 5  # At most this many assignments are followed from a loss or a dataloader back to its data.

_LABELS = re.compile(r"(^|_)ys?($|_)|label|target", re.IGNORECASE)
_DATA = re.compile(r"(^|_)(xs?|ds)($|_)|data|set$|shard|batches|input|image|token|feature", re.IGNORECASE)


def rate_writes(sites: Iterable[Site | None]) -> list[Site]:
    """Return the lines that write a group's "lr", in the files of these sites, latest first."""
    found = []
    for file in dict.fromkeys(site.file for site in sites if site is not None):
        items = (node for node in source.nodes_of(file, ast.Subscript) if isinstance(node.ctx, ast.Store))
        lines = {node.lineno for node in items if isinstance(node.slice, ast.Constant) and node.slice.value == "lr"}
        updates = (call for call in source.nodes_of(file, ast.Call) if source.last_name(call.func) == "update")
        lines |= {call.lineno for call in updates if any(each.arg == "lr" for each in call.keywords)}
        found += [Site(file, line) for line in sorted(lines, reverse=True)]
    return found


def schedule(scheduler: Scheduler) -> Site | None:
    """Return the function or the class of the user's that computes a scheduler's rates."""
    site = scheduler.built_at
    if site is None:
        return None
    names = {node.id for call in source.calls(site) for node in source.nodes_in(call, ast.Name)} | {scheduler.kind}
    definitions = (node for node in source.all_nodes(site.file) if isinstance(node, ast.FunctionDef | ast.ClassDef))
    return next((Site(site.file, node.lineno) for node in definitions if node.name in names), None)


def data(site: Site | None) -> list[tuple[Site | None, str]]:
    """Follow a line's variables back to the assignments of the labels and the data, outside the training loop."""
    statement = source.enclosing(site, ast.stmt)
    if site is None or statement is None:
        return []
    loop = source.enclosing(site, (ast.For, ast.While))
    in_loop = range(loop.lineno, (loop.end_lineno or 0) + 1) if loop is not None else range(0)
    bindings = [node for node in source.all_nodes(site.file) if isinstance(node, ast.Assign | ast.For)]
    wanted = _names(statement.iter if isinstance(statement, ast.For) else statement)
    found: dict[str, int] = {}
    for _ in range(MAX_HOPS):
        for node in [each for each in bindings if _stored(each) & wanted]:
            bindings.remove(node)
            wanted = wanted | _names(node.iter if isinstance(node, ast.For) else node.value)
            if isinstance(node, ast.Assign) and node.lineno not in in_loop and _names(node.value):
                for name in _stored(node) & wanted:
                    found[name] = max(found.get(name, 0), node.lineno)
    kinds = ((_LABELS, "the labels are made here"), (_DATA, "the data is made here"))
    lines = ((next((line for name, line in found.items() if kind.search(name)), 0), label) for kind, label in kinds)
    return [(Site(site.file, line), label) for line, label in lines if line]


def _names(tree: ast.AST) -> set[str]:
    return {node.id for node in source.nodes_in(tree, ast.Name) if isinstance(node.ctx, ast.Load)}


def _stored(node: ast.Assign | ast.For) -> set[str]:
    """Return the variables that a statement assigns, or whose elements it assigns."""
    targets = node.targets if isinstance(node, ast.Assign) else [node.target]
    wholes = (target.value if isinstance(target, ast.Subscript) else target for target in targets)
    return {
        name.id for whole in wholes if not isinstance(whole, ast.Attribute) for name in source.nodes_in(whole, ast.Name)
    }
