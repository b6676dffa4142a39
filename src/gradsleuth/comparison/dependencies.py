"""Follow names backwards through source code, from a line to the statements that feed it.

The order of statements is ignored, and an attribute is known by its last name, as in ".weight". That finds too much
and seldom too little, so the nearest statements are the likeliest.
"""

import ast
import collections
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from gradsleuth.comparison import edits
from gradsleuth.facts.findings import Place

_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
_NOT_VALUES = ("self", "cls", "_")


@dataclass(eq=False)
class _Statement:
    file: str
    lines: range
    reads: set[str]
    calls: set[str]
    loops: tuple["_Statement", ...]


class _Context(NamedTuple):
    """What lies around a statement."""

    file: str
    owners: tuple[str, ...]
    """The functions and classes that hold it. It counts as writing them."""
    variables: dict[str, str]
    """The full name of each local variable."""
    loops: tuple[_Statement, ...]


class Dependencies:
    def __init__(self, code: dict[str, str]) -> None:
        self._statements: list[_Statement] = []
        self._writers: collections.defaultdict[str, list[_Statement]] = collections.defaultdict(list)
        trees = {file: tree for file, text in code.items() if (tree := edits.parse(text))}
        nodes = [node for tree in trees.values() for node in ast.walk(tree)]
        self._parameters = {node.name: _parameters(node) for node in nodes if isinstance(node, _Definition)}
        self._imported = {(node.asname or node.name).split(".")[0] for node in nodes if isinstance(node, ast.alias)}
        for file, tree in trees.items():
            self._add(tree, _Context(file, (), {}, ()))

    def called_objects(self, place: Place) -> set[str]:
        """Return the variables that a line calls, such as the model. The user's functions are not among them."""
        called = {name for each in self._at([place]) for name in each.calls if name in self._writers}
        return {name for name in called if name.lstrip(".") not in self._parameters and name not in self._imported}

    def names(self) -> Iterable[str]:
        return self._writers.keys()

    def written_at(self, places: Iterable[Place]) -> set[str]:
        statements = set(self._at(places))
        return {name for name, writers in self._writers.items() if statements.intersection(writers)}

    def distances(
        self, places: Iterable[Place], names: Iterable[str] = (), without: Iterable[str] = (), *, loops: bool = False
    ) -> dict[tuple[str, int], int]:
        """Return how far each line is from these places and names. With `loops`, start at the loops around them."""
        reached = self._at(places)
        reached = [loop for each in reached for loop in each.loops] if loops else reached
        reached += [each for name in names for each in self._writers[name]]
        found: dict[tuple[str, int], int] = {}
        followed = set(without)
        for distance in itertools.count():
            if not reached:
                break
            found = {(each.file, line): distance for each in reached for line in each.lines} | found
            reads = {name for each in reached for name in each.reads} - followed
            followed |= reads
            reached = [each for name in reads for each in self._writers.get(name, ())]
        return found

    def _at(self, places: Iterable[Place]) -> list[_Statement]:
        return [each for at in places for each in self._statements if each.file == at.file and at.line in each.lines]

    def _add(self, parent: ast.AST, outer: _Context) -> None:
        for node in filter(_is_block, ast.iter_child_nodes(parent)):
            if not isinstance(node, ast.stmt):
                self._add(node, outer)
                continue
            context = _within(node, outer) if isinstance(node, _Definition) else outer
            head = [inner for each in ast.iter_child_nodes(node) if not _is_block(each) for inner in ast.walk(each)]
            statement = self._statement(node, head, context)
            self._statements.append(statement)
            written = {*context.owners, *self._written(node, head, context)}
            for name in written | {f".{name}" for name in written if isinstance(parent, ast.ClassDef)}:
                self._writers[name].append(statement)
            for name, argument in self._arguments(head):
                self._writers[name].append(self._statement(argument, [*ast.walk(argument)], context))
            is_loop = isinstance(node, ast.For | ast.While)
            self._add(node, context._replace(loops=(*context.loops, statement)) if is_loop else context)

    def _statement(self, node: ast.stmt | ast.expr, head: list[ast.AST], context: _Context) -> _Statement:
        end = max(
            [node.lineno, *(getattr(each, "end_lineno", 0) for each in (head if hasattr(node, "body") else [node]))]
        )
        loaded = (
            each for each in head if isinstance(each, ast.Name | ast.Attribute) and isinstance(each.ctx, ast.Load)
        )
        reads = {name for each in loaded for name in self._names(each, context)}
        calls = {name for each in head if isinstance(each, ast.Call) for name in self._names(each.func, context)[:1]}
        return _Statement(context.file, range(node.lineno, end + 1), reads, calls, context.loops)

    def _written(self, node: ast.stmt, head: list[ast.AST], context: _Context) -> Iterator[str]:
        if isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call):  # It is made for its side effect.
            first = ast.unparse(call.func).partition(".")[0]
            if isinstance(call.func, ast.Attribute) and first not in self._imported:
                yield from self._names(call.func.value, context)
            elif first != "print":
                changed = (each for argument in call.args[:1] for each in ast.walk(argument))
                yield from (name for each in changed for name in self._names(each, context))
        for each in head:
            if isinstance(each, ast.Name | ast.Attribute | ast.Subscript) and isinstance(each.ctx, ast.Store):
                yield from self._names(each, context)
                yield from self._names(each.value, context) if isinstance(each, ast.Attribute) else ()
            elif isinstance(each, ast.arg):
                yield context.variables.get(each.arg, each.arg)
            elif isinstance(each, ast.alias):
                yield each.asname or each.name

    def _arguments(self, head: list[ast.AST]) -> Iterator[tuple[str, ast.expr]]:
        """Yield what is passed for each parameter of the user's own functions and classes."""
        for call in (each for each in head if isinstance(each, ast.Call)):
            function = getattr(call.func, "id", None) or getattr(call.func, "attr", "")
            if function in self._parameters:
                named = ((each.arg, each.value) for each in call.keywords)
                given = [*zip(self._parameters[function], call.args, strict=False), *named]
                yield from ((f"{function}:{name}", value) for name, value in given)

    def _names(self, node: ast.AST, context: _Context) -> list[str]:
        """Return the names that an expression may stand for. An attribute of a module is a variable of that."""
        if isinstance(node, ast.Subscript):
            return self._names(node.value, context)
        if isinstance(node, ast.Attribute):
            is_global = getattr(node.value, "id", "") in self._imported or node.attr in self._parameters
            return [f".{node.attr}", *[node.attr] * is_global]
        is_value = isinstance(node, ast.Name) and node.id not in _NOT_VALUES
        return [context.variables.get(name := ast.unparse(node), name)] if is_value else []


def _within(node: _Definition, outer: _Context) -> _Context:
    """The variables of a constructor are named after its class, since that is what is called."""
    context = outer._replace(owners=(*outer.owners, node.name))
    if isinstance(node, ast.ClassDef):
        return context
    inside, owner = [*ast.walk(node)], outer.owners[-1] if node.name == "__init__" and outer.owners else node.name
    own = {each.id for each in inside if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)}
    own |= {each.arg for each in inside if isinstance(each, ast.arg)}
    own -= {name for each in inside if isinstance(each, ast.Global | ast.Nonlocal) for name in each.names}
    return context._replace(variables=outer.variables | {name: f"{owner}:{name}" for name in own})


def _is_block(node: ast.AST) -> bool:
    return isinstance(node, ast.stmt | ast.ExceptHandler | ast.match_case)


def _parameters(node: _Definition) -> list[str]:
    if isinstance(node, ast.ClassDef):
        methods = (each for each in node.body if isinstance(each, ast.FunctionDef) and each.name == "__init__")
        return next(map(_parameters, methods), [])
    return [each.arg for each in (*node.args.posonlyargs, *node.args.args) if each.arg not in _NOT_VALUES[:2]]
