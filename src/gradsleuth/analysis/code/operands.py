"""Read the lines of a traceback together with what their variables held."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from gradsleuth.analysis.code import source
from gradsleuth.facts.crashes import Frame, Variable, VariableKind
from gradsleuth.facts.subjects import Site

MAX_HOPS = 8  # Assignments and calls between a tensor's use and its origin.


@dataclass(frozen=True)
class Binding:
    """A statement that gives a name its value."""

    site: Site
    value: ast.expr
    in_loop_head: bool = False


@dataclass(frozen=True)
class VariableOrigin:
    name: str
    """As the frame of the binding knows it."""
    frame: Frame
    binding: Binding | None


def parts(site: Site | None) -> list[ast.AST]:
    """The statements on a line, without the body of a compound one."""
    first = source.around(site, ast.stmt)
    if site is None or first is None:
        return []
    nodes = (
        node for node in source.everything(site.file) if isinstance(node, ast.stmt) and node.lineno == first.lineno
    )
    return [each for node in nodes for each in ast.iter_child_nodes(node) if not isinstance(each, ast.stmt)]


def mentioned(trees: list[ast.AST], *, strict: bool = False) -> list[str]:
    """The names and paths that these expressions read, in order. If `strict`, not as an index or to be moved."""
    found = []
    for tree in trees:
        if isinstance(tree, ast.Attribute) and tree.attr in ("shape", "size", "device", "dtype", "ndim"):
            continue
        if isinstance(tree, ast.Call) and strict and _moves(tree):
            continue
        if isinstance(tree, ast.Name | ast.Attribute | ast.Subscript) and not isinstance(tree.ctx, ast.Store):
            found.append(ast.unparse(tree))
        skipped = tree.slice if isinstance(tree, ast.Subscript) and strict else None
        found += mentioned([each for each in ast.iter_child_nodes(tree) if each is not skipped], strict=strict)
    return found


def tensors(frame: Frame, trees: list[ast.AST] | None = None, *, strict: bool = False) -> dict[str, Variable]:
    """Those that a frame's running line reads, or these expressions do, with the items of tuples and dicts."""
    names = mentioned(parts(frame.site) if trees is None else trees, strict=strict)
    exact = {name: frame.variables[name] for name in names if name in frame.variables}
    whole = tuple(f"{name}[" for name in names if not any(each.startswith(f"{name}[") for each in exact))
    items = {path: each for path, each in frame.variables.items() if path.startswith(whole) and path.endswith("]")}
    return {name: each for name, each in (exact | items).items() if each.kind is VariableKind.TENSOR}


def scope(site: Site) -> list[ast.AST]:
    """Every node of the function that a line lies in, or of the module's own code."""
    function = source.around(site, ast.FunctionDef)
    found: list[ast.AST] = [*function.body] if function else source.everything(site.file)[:1]
    for node in found:
        found += [each for each in ast.iter_child_nodes(node) if not isinstance(each, ast.FunctionDef | ast.ClassDef)]
    return found


def bindings(name: str, site: Site) -> list[Binding]:
    """In order. An attribute may be set anywhere in the file, and a name that is not local is a global."""
    name = name.partition("[")[0]
    last, everywhere = name.rpartition(".")[2], source.everything(site.file)
    found = list(_bindings(last, site.file, everywhere if "." in name else scope(site), attribute="." in name))
    function = source.around(site, ast.FunctionDef)
    if not found and function is not None and not is_parameter(name, site):
        found = list(_bindings(last, site.file, scope(Site(site.file, 0)), attribute=False))
    return sorted(found, key=lambda binding: binding.site.line)


def latest_binding(name: str, site: Site) -> Binding | None:
    """The last one above a line, or else the first."""
    found = bindings(name, site)
    above = [binding for binding in found if binding.site.line < site.line]
    return above[-1] if above else None if is_parameter(name, site) or not found else found[0]


def is_parameter(name: str, site: Site) -> bool:
    function = source.around(site, ast.FunctionDef)
    given = ast.walk(function.args) if function is not None else ()
    return any(isinstance(node, ast.arg) and node.arg == name.partition("[")[0] for node in given)


def trace(name: str, frames: list[Frame], follows: Callable[[Variable], bool]) -> VariableOrigin:
    """Go back from a name in the first of these frames, through the tensors for which `follows` is true."""
    frame, callers, site = frames[0], frames[1:], frames[0].site
    origin = VariableOrigin(name, frame, None)
    for _ in range(MAX_HOPS):
        binding = latest_binding(name, site)
        if binding is not None:
            origin, site = VariableOrigin(name, frame, binding), binding.site
            elsewhere = source.around(site, ast.FunctionDef) is not source.around(frame.site, ast.FunctionDef)
            if binding.in_loop_head or elsewhere:
                break
            earlier = [each for each, held in tensors(frame, [binding.value], strict=True).items() if follows(held)]
        elif callers and is_parameter(name, site):
            given = frame.variables.get(name)
            frame, callers, site = callers[0], callers[1:], callers[0].site
            passed = {each: held for each, held in tensors(frame, strict=True).items() if follows(held)}
            earlier = sorted(passed, key=lambda each: given is None or passed[each].storage != given.storage)
        else:
            break
        if not earlier:
            break
        name = earlier[0]
    return origin


def _moves(call: ast.Call) -> bool:
    method = source.last_name(call.func)
    return method == "cuda" or (method == "to" and re.search("dev|cuda|mps|rank", ast.unparse(call), re.I) is not None)


def _bindings(last: str, file: str, nodes: list[ast.AST], *, attribute: bool) -> Iterator[Binding]:
    for node in nodes:
        if isinstance(node, ast.For):
            targets, value = [node.target], node.iter
        elif isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign) and node.value is not None:
            targets, value = node.targets if isinstance(node, ast.Assign) else [node.target], node.value
        else:
            continue
        kind = ast.Attribute if attribute else ast.Name
        stored = (each for target in targets for each in ast.walk(target) if isinstance(each, kind))
        if any(isinstance(each.ctx, ast.Store) and source.last_name(each) == last for each in stored):
            first = targets[0]
            if isinstance(first, ast.Tuple) and isinstance(value, ast.Tuple) and not isinstance(node, ast.For):
                pairs = zip(first.elts, value.elts, strict=False)
                value = next((part for target, part in pairs if source.last_name(target) == last), value)
            yield Binding(Site(file, node.lineno), value, isinstance(node, ast.For))
