"""Read the lines of a traceback together with what their variables held."""

import ast
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from gradsleuth.analysis.code import source
from gradsleuth.facts.crashes import Frame, Variable, VariableKind
from gradsleuth.facts.subjects import Site

MAX_HOPS = 8  # At most this many assignments and calls are followed from a tensor's use back to its origin.


@dataclass(frozen=True)
class Binding:
    """A statement that gives a name its value."""

    site: Site
    value: ast.expr
    in_loop_head: bool = False


@dataclass(frozen=True)
class VariableOrigin:
    name: str
    """The variable's name in the frame of the binding."""
    frame: Frame
    binding: Binding | None


def expressions(site: Site | None) -> list[ast.AST]:
    """Return the expressions of the statements on a line, without the body of a compound statement."""
    first = source.enclosing(site, ast.stmt)
    if site is None or first is None:
        return []
    nodes = (node for node in source.nodes_of(site.file, ast.stmt) if node.lineno == first.lineno)
    return [each for node in nodes for each in ast.iter_child_nodes(node) if not isinstance(each, ast.stmt)]


def names_read(trees: list[ast.AST], *, strict: bool = False) -> list[str]:
    """Return the names and paths that these expressions read, in order.

    If `strict` is set, indices and tensors that are only moved to a device are left out.
    """
    found = []
    for tree in trees:
        if isinstance(tree, ast.Attribute) and tree.attr in ("shape", "size", "device", "dtype", "ndim"):
            continue
        if isinstance(tree, ast.Call) and strict and _moves(tree):
            continue
        if isinstance(tree, ast.Name | ast.Attribute | ast.Subscript) and not isinstance(tree.ctx, ast.Store):
            found.append(ast.unparse(tree))
        skipped = tree.slice if isinstance(tree, ast.Subscript) and strict else None
        found += names_read([each for each in ast.iter_child_nodes(tree) if each is not skipped], strict=strict)
    return found


def tensors(frame: Frame, trees: list[ast.AST] | None = None, *, strict: bool = False) -> dict[str, Variable]:
    """Return the tensors that `trees`, or else the frame's line, read. Items of tuples and dicts are included."""
    names = names_read(expressions(frame.site) if trees is None else trees, strict=strict)
    exact = {name: frame.variables[name] for name in names if name in frame.variables}
    whole = tuple(f"{name}[" for name in names if not any(each.startswith(f"{name}[") for each in exact))
    items = {path: each for path, each in frame.variables.items() if path.startswith(whole) and path.endswith("]")}
    return {name: each for name, each in (exact | items).items() if each.kind is VariableKind.TENSOR}


def scope(site: Site) -> list[ast.AST]:
    """Return every node of the function that contains a line, or else of the module's top-level code."""
    function = source.enclosing(site, ast.FunctionDef)
    found: list[ast.AST] = [*function.body] if function else source.all_nodes(site.file)[:1]
    for node in found:
        found += [each for each in ast.iter_child_nodes(node) if not isinstance(each, ast.FunctionDef | ast.ClassDef)]
    return found


def bindings(name: str, site: Site) -> list[Binding]:
    """Return a name's bindings in line order. Attributes and globals may be set anywhere in the file."""
    name = name.partition("[")[0]
    last, nodes = name.rpartition(".")[2], source.all_nodes(site.file) if "." in name else scope(site)
    found = list(_bindings(last, site.file, nodes, ast.Attribute if "." in name else ast.Name))
    if not found and source.enclosing(site, ast.FunctionDef) is not None and not is_parameter(name, site):
        found = list(_bindings(last, site.file, scope(Site(site.file, 0)), ast.Name))
    return sorted(found, key=lambda binding: binding.site.line)


def latest_binding(name: str, site: Site) -> Binding | None:
    """Return the last binding above a line or, unless the name is a function's parameter, the first binding."""
    found = bindings(name, site)
    above = [binding for binding in found if binding.site.line < site.line]
    return above[-1] if above else None if is_parameter(name, site) or not found else found[0]


def is_parameter(name: str, site: Site) -> bool:
    function = source.enclosing(site, ast.FunctionDef)
    return function is not None and name.partition("[")[0] in (n.arg for n in source.nodes_in(function.args, ast.arg))


def trace(name: str, frames: list[Frame], follows: Callable[[Variable], bool]) -> VariableOrigin:
    """Follow a name in the first frame back to its origin, through the tensors for which `follows` is true."""
    frame, callers, site = frames[0], frames[1:], frames[0].site
    origin = VariableOrigin(name, frame, None)
    for _ in range(MAX_HOPS):
        binding = latest_binding(name, site)
        if binding is not None:
            origin, site = VariableOrigin(name, frame, binding), binding.site
            elsewhere = source.enclosing(site, ast.FunctionDef) is not source.enclosing(frame.site, ast.FunctionDef)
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


def _bindings(last: str, file: str, nodes: list[ast.AST], kind: type[ast.Name | ast.Attribute]) -> Iterator[Binding]:
    for node in nodes:
        if isinstance(node, ast.For):
            targets, value = [node.target], node.iter
        elif isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign) and node.value is not None:
            targets, value = node.targets if isinstance(node, ast.Assign) else [node.target], node.value
        else:
            continue
        stored = (each for target in targets for each in ast.walk(target) if isinstance(each, kind))
        if any(isinstance(each.ctx, ast.Store) and source.last_name(each) == last for each in stored):
            first = targets[0]
            if isinstance(first, ast.Tuple) and isinstance(value, ast.Tuple) and not isinstance(node, ast.For):
                pairs = zip(first.elts, value.elts, strict=False)
                value = next((part for target, part in pairs if source.last_name(target) == last), value)
            yield Binding(Site(file, node.lineno), value, isinstance(node, ast.For))
