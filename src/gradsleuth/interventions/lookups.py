"""Make a batch of the rows that a step takes from its dataset in the model's call, as in `model(inputs[chosen])`."""

from __future__ import annotations

import ast
import contextlib
import copy
import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradsleuth.interventions import nesting
from gradsleuth.interventions.finder import SeenLoop, Variables
from gradsleuth.interventions.statements import Statements
from gradsleuth.interventions.step import CannotRun, as_cannot_run


def take_out(loop: SeenLoop) -> None:
    """Turn each such expression into a variable, in the shortest step of each function. Its text is its name."""
    for start in {each.code: each for each in loop.starts}.values():
        passes = [each for each in loop.passes if start in each.variables]
        kept = [each.variables[start] for each in passes]
        if not _rows_taken(start, start.body[:1], kept):
            continue
        taken = _rows_taken(start, start.body, kept)
        body = tuple(_AsVariables(set(taken)).visit(copy.deepcopy(each)) for each in start.body)
        names = {node.id for node in _nodes(body) if isinstance(node, ast.Name)}
        new = dataclasses.replace(start, body=body, reads=start.reads & names | {*taken}, given=start.given | {*taken})
        loop.starts[loop.starts.index(start)] = new
        for index, (seen, old) in enumerate(zip(passes, kept, strict=True)):
            rows = {name: each[index] for name, each in taken.items()}
            originals = old.originals | {name: [each] for name, each in rows.items()}
            seen.variables[new] = dataclasses.replace(old, values=old.values | rows, originals=originals)


def repeats(tensors: Iterable[Tensor]) -> list[bool]:
    """Return, for each tensor after the first, whether it equals the one before it."""
    return [a is b or (a.shape == b.shape and torch.equal(a, b)) for a, b in itertools.pairwise(tensors)]


def _rows_taken(start: Statements, statements: Sequence[ast.stmt], kept: list[Variables]) -> dict[str, list[Any]]:
    """Return the value in each pass of the expressions that take other rows from the same tensor."""
    assigned = {n.id for n in _nodes(start.body) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    taken = {}
    for node in _nodes(statements):
        if isinstance(node, ast.Subscript) and _only_reads(node, start.reads - assigned):
            with contextlib.suppress(CannotRun), as_cannot_run():
                wholes = _tensors([_evaluated(node.value, each) for each in kept])
                if any(repeats(wholes)) and not wholes[0].requires_grad:
                    rows = [_evaluated(node, each) for each in kept]
                    parts = _tensors(rows)
                    if not all(repeats(parts)) and parts[0].ndim and parts[0].numel() < wholes[0].numel():
                        taken[ast.unparse(node)] = rows
    return taken


def _only_reads(node: ast.Subscript, variables: frozenset[str]) -> bool:
    """Return whether an expression uses only these variables, and calls nothing but a cast such as `long()`."""
    calls = (each.func for each in ast.walk(node) if isinstance(each, ast.Call))
    return (
        isinstance(node.ctx, ast.Load)
        and all(each.id in variables for each in ast.walk(node) if isinstance(each, ast.Name))
        and all(isinstance(each, ast.Attribute) and each.attr in ("long", "float", "double", "to") for each in calls)
    )


def _nodes(statements: Sequence[ast.stmt]) -> list[ast.AST]:
    return [node for each in statements for node in ast.walk(each)]


def _evaluated(node: ast.expr, variables: Variables) -> Any:
    return eval(compile(ast.Expression(node), "<rows>", "eval"), variables.module_values, variables.values)


def _tensors(values: list[Any]) -> list[Tensor]:
    """Return the values that are tensors or arrays themselves."""
    return [tensor for each in values for tensor, _, source in nesting.tensors_in(each)[:1] if source is each]


class _AsVariables(ast.NodeTransformer):
    def __init__(self, texts: set[str]) -> None:
        self._texts = texts

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        if isinstance(node.ctx, ast.Load) and (text := ast.unparse(node)) in self._texts:
            return ast.copy_location(ast.Name(text, ast.Load()), node)
        return self.generic_visit(node)
