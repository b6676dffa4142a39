"""Split a loss into the terms that were added up to make it."""

from __future__ import annotations

import math
from dataclasses import dataclass

from gradsleuth.analysis.graph.flow import Flow
from gradsleuth.facts.tape import Operator, Value

SUMS = frozenset({"add", "add_", "sub", "sub_", "rsub"})
_SCALINGS = frozenset({"mul", "mul_", "div", "div_"})
_CARRIERS = frozenset({"neg", "sum", "mean", "view", "squeeze", "unsqueeze", "clone", "_to_copy", "alias"})
_LISTS = frozenset({"stack", "cat"})
MAX_TERMS = 512  # More than a sum over every time step or layer has.


@dataclass(frozen=True)
class Term:
    value: Value | None
    """None for a Python number."""
    number: float | None
    added_by: Operator | None
    """The sum that it entered. None if it is the whole loss."""
    muted: bool = False
    """It is multiplied by zero."""


def is_scalar(value: Value) -> bool:
    return math.prod(value.shape) == 1


def split(flow: Flow, loss: Value) -> list[Term]:
    """Through sums, constant factors and the reductions of a stack of numbers."""
    terms: list[Term] = []
    seen: set[int] = set()
    stack = [Term(loss, None, None)]
    while stack and len(terms) + len(stack) < MAX_TERMS:
        term = stack.pop()
        index = flow.producer(term.value) if term.value is not None else None
        if index in seen:
            continue
        parts = None
        if index is not None and term.value is not None and flow.live_of(term.value):
            seen.add(index)
            parts = _parts(flow, flow.operators[index], term)
        if parts is None:
            terms.append(term)
        else:
            stack += parts
    return terms


def _parts(flow: Flow, operator: Operator, whole: Term) -> list[Term] | None:
    name, inputs = operator.name, operator.inputs
    if operator.call is not None or not inputs:
        return None
    if name in SUMS | _LISTS and all(map(is_scalar, inputs)):
        numbers = operator.numbers[:1] if name in SUMS and len(inputs) == 1 else ()
        return [
            *(Term(value, None, operator, whole.muted) for value in inputs),
            *(Term(None, number, operator, whole.muted) for number in numbers),
        ]
    if name in _SCALINGS:
        live = [value for value in inputs if flow.live_of(value)]
        factors = [value for value in inputs if not flow.live_of(value)]
        if len(live) == 1 and all(map(is_scalar, factors)) and (name[0] == "m" or live[0] is inputs[0]):
            return [Term(live[0], None, whole.added_by, whole.muted or 0 in operator.numbers)]
    if name in _CARRIERS:
        source = flow.producer(inputs[0])
        if is_scalar(inputs[0]) or (source is not None and flow.operators[source].name in _LISTS):
            return [Term(inputs[0], None, whole.added_by, whole.muted)]
    return None


def is_muted(flow: Flow, term: Term) -> bool:
    """Whether a zero factor keeps this term out of the loss."""
    index = flow.producer(term.value) if term.value is not None else None
    if term.muted or index is None:
        return term.muted
    operator = flow.operators[index]
    return operator.name in _SCALINGS and (0 in operator.numbers or operator.values == (0.0,))
