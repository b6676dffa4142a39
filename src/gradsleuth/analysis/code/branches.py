"""Find in the source code why a line runs on one rank or step and not on another."""

import ast
import re
from collections.abc import Collection, Iterator

from gradsleuth.analysis.code import source
from gradsleuth.facts.ranks import Usage
from gradsleuth.facts.subjects import Site

BY_RANK = re.compile(r"rank|main_process|is_main|master|global_zero|process_index", re.IGNORECASE)

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_COMBINES = ("all_reduce", "reduce", "all_gather", "all_gather_object", "gather", "gather_object")
_AVERAGERS = ("average_parameters", "LocalSGD", "PeriodicModelAverager")
_READS_WEIGHTS = re.compile(r"parameters|state_dict")
_WRITES_A_MEAN = re.compile(r" /= |\.(div|mul|copy|lerp)_\(|\.AVG\b|load_state_dict\(|vector_to_parameters\(")


def guarding_if(site: Site | None) -> Site | None:
    """Return the nearest `if` in the same function that encloses a line or can jump over it."""
    if site is None:
        return None
    function = source.enclosing(site, _FUNCTIONS)
    tests = [node for node in source.all_nodes(site.file) if isinstance(node, ast.If | ast.IfExp)]
    tests = [node for node in tests if source.enclosing(Site(site.file, node.lineno), _FUNCTIONS) is function]
    found = [node.lineno for node in tests if _decides(node, site)]
    return Site(site.file, max(found)) if found else None


def _decides(test: ast.If | ast.IfExp, site: Site) -> bool:
    if test.lineno <= site.line <= (test.end_lineno or 0):
        in_condition = isinstance(test, ast.If) and site.line < test.body[0].lineno
        return not in_condition and "__name__" not in ast.unparse(test.test)
    if test.lineno > site.line or isinstance(test, ast.IfExp):
        return False
    loop = source.enclosing(Site(site.file, test.lineno), (ast.For, ast.While))
    same_loop = loop is not None and site.line <= (loop.end_lineno or 0)
    return isinstance(test.body[-1], ast.Return) or (same_loop and isinstance(test.body[-1], ast.Continue | ast.Break))


def attribute_uses(usage: Usage) -> list[Site]:
    """Return the lines of a module's class, outside its constructor, that read one of its attributes."""
    owner = source.enclosing(usage.forward_at, ast.ClassDef)
    methods = [node for node in owner.body if isinstance(node, _FUNCTIONS)] if owner is not None else []
    return [
        Site(usage.forward_at.file, node.lineno)
        for method in sorted(methods, key=lambda method: method.name != "forward")
        if "init" not in method.name and "reset" not in method.name
        for node in source.nodes_in(method, ast.Attribute)
        if node.attr == usage.attribute and ast.unparse(node.value) == "self"
    ]


def names_ddp(*sites: Site | None) -> bool:
    """Return whether the file of any of these lines imports or uses `DistributedDataParallel`."""
    files = {site.file for site in sites if site is not None}
    imported = (node.name for file in files for node in source.nodes_of(file, ast.alias))
    used = (node.attr for file in files for node in source.nodes_of(file, ast.Attribute))
    return "DistributedDataParallel" in (*imported, *used)


def pending_average(near: Site | None, executed: Collection[Site]) -> Site | None:
    """Return a line in this file that appears to average the ranks' weights, and is not among the `executed` ones."""
    if near is None:
        return None
    for call in source.nodes_of(near.file, ast.Call):
        name, site = source.last_name(call.func), Site(near.file, call.lineno)
        lines = range(call.lineno, (call.end_lineno or call.lineno) + 1)
        if name not in (*_COMBINES, *_AVERAGERS) or any(Site(near.file, line) in executed for line in lines):
            continue
        blocks = filter(None, (source.enclosing(site, kind) for kind in (ast.For, ast.If, ast.FunctionDef)))
        texts = (text for text in map(ast.unparse, blocks) if not re.search(r"\.grad\b|backward\(", text))
        if name in _AVERAGERS or any(_READS_WEIGHTS.search(text) and _WRITES_A_MEAN.search(text) for text in texts):
            return site
    return None


def matching(near: Site | None, pattern: str) -> Iterator[Site]:
    """Yield the simple statements that match a pattern: first those from `near` on, then the rest of its file."""
    if near is not None:
        nodes = (n for n in source.all_nodes(near.file) if isinstance(n, ast.Expr | ast.Assign | ast.AugAssign))
        code = (node for node in nodes if not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)))
        lines = {node.lineno for node in code if re.search(pattern, ast.unparse(node))}
        yield from (Site(near.file, line) for line in sorted(lines, key=lambda line: (line < near.line, line)))
