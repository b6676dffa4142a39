"""Cut the statements of one training step out of a function or a script, so that they can be run again."""

from __future__ import annotations

import ast
import functools
import inspect
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import CodeType
from typing import Any

from gradsleuth.analysis.code import source

MAX_STARTS = 24  # Statements before the model's call at which a step may begin.


@dataclass(frozen=True, eq=False)
class Statements:
    """The statements from some point before the model's call up to the backward call, or to the function's end."""

    code: CodeType
    """The function or module that they belong to."""
    body: tuple[ast.stmt, ...]
    reads: frozenset[str]
    """The variables that they read before they assign them."""
    given: frozenset[str]
    """The variables that the loop, the caller or earlier statements have just assigned, read or not."""
    declarations: tuple[ast.Global, ...]

    @functools.cached_property
    def first_lines(self) -> range:
        return range(self.body[0].lineno, (self.body[0].end_lineno or self.body[0].lineno) + 1)

    @functools.cached_property
    def carried(self) -> frozenset[str]:
        """The variables that one round of the loop leaves for the next, such as the state of an RNN."""
        return (self.reads & _reads_and_assignments(self.body, None)[1]) - self.given

    def run(self, variables: dict[str, Any], module_variables: dict[str, Any]) -> object:
        """Run the statements, and return what they return. What they assign is let go, with the graph that it holds."""
        if not self.code.co_flags & inspect.CO_OPTIMIZED:
            before = dict(module_variables)
            module_variables.update(variables)
            try:
                exec(self._compiled(None), module_variables)
            finally:
                module_variables.update(before)
            return None
        names = tuple(name for name in variables if name.isidentifier() or name in self.reads)
        defined: dict[str, Any] = {}
        exec(self._compiled(names), module_variables, defined)
        return defined["step"](*(variables[name] for name in names))

    @functools.lru_cache(maxsize=64)  # noqa: B019 - the process ends after the experiments
    def _compiled(self, arguments: tuple[str, ...] | None) -> CodeType:
        """The statements keep their file and lines. A loop of one round around them gives `continue` a meaning."""
        loop = "for _gradsleuth_round in (0,): pass"
        tree: Any = ast.parse(loop if arguments is None else f"def step():\n {loop}")
        if arguments is None:
            tree.body[0].body = list(self.body)
        else:
            tree.body[0].args.args = [ast.arg(name, lineno=1, col_offset=0) for name in arguments]
            tree.body[0].body[0].body = list(self.body)
            tree.body[0].body[:0] = self.declarations
        return compile(tree, self.code.co_filename, "exec", dont_inherit=True)


def starts(code: CodeType, call_line: int, backward_line: int | None) -> list[Statements]:
    """Return each way to cut out a step that calls the model on one line and backward on another, longest first.

    Without a `backward_line`, the step is what the function returns.
    """
    scope = _scope(code)
    if scope is None or code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE):
        return []
    declarations = tuple(each for each in scope.body if isinstance(each, ast.Global))
    given = (
        {each.arg for each in ast.walk(scope.args) if isinstance(each, ast.arg)} if hasattr(scope, "args") else set()
    )
    block: list[ast.stmt] = scope.body
    found: list[Statements] = []
    while True:
        first = _position(block, call_line)
        last = len(block) - 1 if backward_line is None else _position(block, backward_line)
        if first is None or last is None or last < first:
            return []
        while last + 1 < len(block) and block[last + 1].lineno == backward_line:  # Statements can share a line.
            last += 1
        for index in range(first + 1):
            body = tuple(each for each in block[index : last + 1] if not isinstance(each, ast.Global | ast.Nonlocal))
            reads, assigned = _reads_and_assignments(body, backward_line)
            if body and body[0] is block[index]:
                found.append(Statements(code, body, reads, frozenset(given - (assigned - reads)), declarations))
            given |= _reads_and_assignments([block[index]], None)[1] if index < first else set()
        inner = _inner_block(block[first], call_line, backward_line) if first == last else None
        if inner is None:
            return found[-MAX_STARTS:]
        if isinstance(loop := block[first], ast.For | ast.While):  # One step is one round of the innermost loop.
            found, given = [], set(_reads_and_assignments([loop.target], None)[1] if isinstance(loop, ast.For) else ())
        block = inner


def _scope(code: CodeType) -> Any:
    for node in source.all_nodes(code.co_filename):
        if isinstance(node, ast.Module) and code.co_name == "<module>":
            return node
        if isinstance(node, ast.FunctionDef):
            first_line = min([node.lineno, *(each.lineno for each in node.decorator_list)])
            if first_line == code.co_firstlineno:
                return node
    return None


def _position(block: list[ast.stmt], line: int) -> int | None:
    return next((i for i, each in enumerate(block) if each.lineno <= line <= (each.end_lineno or each.lineno)), None)


def _inner_block(statement: ast.stmt, call_line: int, backward_line: int | None) -> list[ast.stmt] | None:
    """Return the block of a compound statement that holds both lines."""
    if backward_line is None or isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return None
    blocks = (getattr(statement, field, []) for field in ("body", "orelse"))
    return next((b for b in blocks if None not in (_position(b, call_line), _position(b, backward_line))), None)


def _reads_and_assignments(nodes: Iterable[ast.AST], last_line: int | None) -> tuple[frozenset[str], frozenset[str]]:
    reads, assigned = set[str](), set[str]()
    for name in (each for node in nodes for each in _names_in_order(node, last_line)):
        if isinstance(name.ctx, ast.Store):
            assigned.add(name.id)
        elif name.id not in assigned:
            reads.add(name.id)
    return frozenset(reads), frozenset(assigned)


def _names_in_order(node: ast.AST, last_line: int | None) -> Iterator[ast.Name]:
    """Yield the names in the order in which Python meets them, as far as the statement on `last_line`."""
    if isinstance(node, ast.stmt) and last_line is not None and node.lineno > last_line:
        return
    if isinstance(node, ast.Name):
        yield node
    if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
        yield ast.Name(node.target.id, ast.Load())
    children = list(ast.iter_child_nodes(node))
    early = [getattr(node, "value", None), getattr(node, "iter", None), *getattr(node, "generators", ())]
    for child in sorted(children, key=lambda each: not any(each is other for other in early)):
        yield from _names_in_order(child, last_line)
