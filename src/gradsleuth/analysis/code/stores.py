"""Find in the source code the line that stores tensors where a heap scan found them."""

import ast
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from gradsleuth.analysis.code import hints, source
from gradsleuth.facts.memory.retention import Holder
from gradsleuth.facts.subjects import Site

MAX_FILES = 6  # At most this many files are parsed for one holder, starting with those that the holder names.

_ADDERS = frozenset({"append", "appendleft", "extend", "add", "insert", "setdefault", "update", "put", "push"})
_DROPS_THE_GRAPH = re.compile(r"\.(item|detach|tolist|numpy)\(|\.data\b|\b(float|int|len)\(")
_THE_TAIL = re.compile(r"-\d:?|-len\([\w.]+\):")
_STARTS_AFRESH = re.compile(r"^(None|[\d.]+|\[\]|\{\}|\(\))$|^[(\[]?[\w.]*(zeros|ones|empty|init|deque|list|dict)\w*\(")


@dataclass(frozen=True)
class Store:
    site: Site
    value: ast.AST
    adds: bool
    """Whether the statement adds an item, as opposed to assigning the name a new value."""


def _path_names(holder: Holder) -> list[str]:
    """Return the names on the holder's path, innermost first, without the fields of items that accumulate."""
    accumulates = holder.pinned > 2 or (holder.graphs is not None and not holder.graphs.chained and holder.tensors > 2)
    path = (holder.pattern.rpartition("[*]")[0] if accumulates else "") or holder.pattern
    words = re.findall(r"[A-Za-z_]\w*", path.replace(".keys()", ""))
    return [word for word in reversed(words) if not word.startswith("__")] if holder.scope is not None else []


def find_store(holder: Holder, files: Iterable[str]) -> Store | None:
    """Return the statement that most likely stores the holder's tensors."""
    paths = _files(holder, files)
    for depth, name in enumerate(_path_names(holder)):
        wanted = {name, *holder.aliases} if not depth else {name}
        found = [store for file in paths for store in _stores(file, wanted, by_any_method=depth > 0)]
        found = [s for s in found if (s.adds or not depth) and not _STARTS_AFRESH.search(ast.unparse(s.value))]
        if found:
            return max(found, key=lambda store: _likelihood(store, holder))
    return None


def find_caller(store: Store, holder: Holder, files: Iterable[str]) -> Site | None:
    """Return the line that passes the stored value, if the store is in a function that stores its own argument."""
    function = source.enclosing(store.site, ast.FunctionDef)
    if function is None:
        return None
    given = {node.arg for node in source.nodes_in(function.args, ast.arg)} - {"self"}
    loops = source.nodes_in(function, ast.For)
    given |= {name for loop in loops if _loaded(loop.iter) & given for name in _loaded(loop.target)}
    if not _loaded(store.value) & given:
        return None
    owners = set(_path_names(holder))
    called = owners if function.name in ("__call__", "forward") else {function.name}
    ranked = []
    for file in _files(holder, files):
        for call in source.nodes_of(file, ast.Call):
            if called & {source.last_name(each) for each in (call.func, *call.args)}:
                site = Site(file, call.lineno)
                keeps = not (holder.graphs and call.args and _DROPS_THE_GRAPH.search(ast.unparse(call.args[0])))
                ranked.append((keeps, bool(owners & _loaded(call.func)), _closeness(site, holder), site))
    return max(ranked)[-1] if ranked else None


def reads_only_the_tail(holder: Holder, files: Iterable[str]) -> bool:
    """Return whether the program reads this container's last few items, and cannot read any others.

    A container that the source never reads may be kept for a debugger, or for code that is not searched.
    """
    wanted, paths, has_tail = {*_path_names(holder)[:1], *holder.aliases}, list(files), False
    if len(paths) > MAX_FILES or not holder.pattern.rpartition(".")[2].count("["):
        return False
    if any(map(source.cell, paths)):
        return False  # A cell that has yet to run may read it.
    if not any(hints.definitions(file, wanted) for file in paths):
        return False  # A library made the container, and the library's source code is not searched.
    for nodes in map(source.all_nodes, paths):
        subscripts = [node for node in nodes if isinstance(node, ast.Subscript)]
        calls = [(source.last_name(node.func), node) for node in nodes if isinstance(node, ast.Call)]
        tails = {_container(node.value) for node in subscripts if _THE_TAIL.fullmatch(ast.unparse(node.slice))}
        harmless = tails | {_container(node.value) for node in subscripts if isinstance(node.ctx, ast.Store)}
        harmless |= {_container(call) for name, call in calls if name == "append"}
        harmless |= {given for name, call in calls if name == "len" for given in call.args}
        has_tail |= not wanted.isdisjoint(map(source.last_name, tails))
        loads = (n for n in nodes if isinstance(n, ast.Name | ast.Attribute) and isinstance(n.ctx, ast.Load))
        if not nodes or any(source.last_name(node) in wanted and node not in harmless for node in loads):
            return False
        if any(isinstance(node, ast.Constant) and node.value in wanted for node in nodes):
            return False  # It may be read by its name, through `getattr`.
    return has_tail


def _files(holder: Holder, files: Iterable[str]) -> list[str]:
    named = [site.file for site in (holder.made_at, holder.scope) if site is not None]
    return list(dict.fromkeys([*named, *files]))[:MAX_FILES]


def _stores(file: str, wanted: set[str], *, by_any_method: bool) -> Iterator[Store]:
    for node in source.all_nodes(file):
        if isinstance(node, ast.Call) and (node.args or node.keywords):
            method = source.last_name(node.func) or ""
            in_place = method.endswith("_") and method not in ("requires_grad_", "fill_", "__init__")
            given = ast.Tuple([*node.args, *(keyword.value for keyword in node.keywords)])
            owner = _container(node.func.value) if isinstance(node.func, ast.Attribute) else node.func
            adds = by_any_method or ((method in _ADDERS or in_place) and owner is not node.func)
            pushes = method in ("heappush", "insort") and node.args and source.last_name(node.args[0]) in wanted
            if pushes or (adds and source.last_name(owner) in wanted):
                yield Store(Site(file, node.lineno), given.elts[0] if len(given.elts) == 1 else given, True)
        elif isinstance(node, ast.FunctionDef) and node.name in wanted and not by_any_method:
            caches = (each for each in node.decorator_list if "cache" in ast.unparse(each))
            yield from (Store(Site(file, each.lineno), node.args, True) for each in caches)
        elif isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign) and node.value is not None:
            for target in _targets(node.targets if isinstance(node, ast.Assign) else [node.target]):
                if source.last_name(_container(target)) in wanted:
                    grows = isinstance(node, ast.AugAssign) or bool(wanted & _loaded(node.value))
                    yield Store(Site(file, node.lineno), node.value, grows or isinstance(target, ast.Subscript))


def _targets(targets: Iterable[ast.expr]) -> Iterator[ast.expr]:
    for target in targets:
        yield from _targets(target.elts) if isinstance(target, ast.Tuple | ast.List) else [target]


def _container(node: ast.expr) -> ast.expr:
    """Return the container behind an expression: `log` for `log["loss"]`, `log.setdefault(...)` or `log.data`."""
    while True:
        if isinstance(node, ast.Subscript) or (isinstance(node, ast.Attribute) and node.attr == "data"):
            node = node.value
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            node = node.func.value
        else:
            return node


def _loaded(tree: ast.AST) -> set[str]:
    return {name for name in map(source.last_name, source.nodes_in(tree, ast.expr)) if name}


def _likelihood(store: Store, holder: Holder) -> tuple[object, ...]:
    """Return a sort key that is higher for a statement that is more likely to have filled the holder."""
    graphs, text = holder.graphs, source.line(store.site)
    keys = re.findall(r"\['([^']+)'\]", holder.example)
    function = source.enclosing(store.site, ast.FunctionDef)
    return (
        graphs is not None and graphs.chained and store.site == graphs.chained_at,
        store.adds,
        any(f"'{key}'" in text or f'"{key}"' in text for key in keys),
        store.site == holder.made_at,
        graphs is None or not _DROPS_THE_GRAPH.search(ast.unparse(store.value)),
        "." in holder.pattern or function is source.enclosing(holder.scope, ast.FunctionDef),
        bool(source.assigned(holder.made_at) & _loaded(store.value)),
        _closeness(store.site, holder),
    )


def _closeness(site: Site, holder: Holder) -> float:
    """Return a score that is higher the sooner `site` follows the line that makes the tensor."""
    start = holder.made_at or holder.scope
    if start is None or start.file != site.file:
        return 0.0
    return 1 / (1 + site.line - start.line if site.line >= start.line else 4 * (start.line - site.line))
