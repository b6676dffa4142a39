"""Split a loss into the terms that were added up to make it."""

import math
from dataclasses import dataclass

from gradsleuth.analysis.graph.flow import Flow
from gradsleuth.facts.tape import Operator, Value

SUMS = frozenset({"add", "add_", "sub", "sub_", "rsub"})
_SCALINGS = frozenset({"mul", "mul_", "div", "div_"})
_PASS_THROUGH = frozenset({"neg", "sum", "mean", "view", "squeeze", "unsqueeze", "clone", "_to_copy", "alias"})
_CONCATENATIONS = frozenset({"stack", "cat"})
MAX_TERMS = 512  # A sum over every time step or layer has fewer terms than this. The rest stay unsplit.


@dataclass(frozen=True)
class Term:
    """One term of a loss, which is either a tensor (`value`) or a Python number (`number`)."""

    value: Value | None
    number: float | None
    added_by: Operator | None
    """The operator that added the term to the loss, or None if the term is the whole loss."""
    muted: bool = False
    """Whether a sum that contains the term, or the term itself, is multiplied by zero."""

    def producer(self, flow: Flow) -> int | None:
        return None if self.value is None else flow.producer(self.value)


def is_scalar(value: Value) -> bool:
    return math.prod(value.shape) == 1


def split(flow: Flow, loss: Value) -> list[Term]:
    """Return the terms of a loss, looking through sums, constant factors and reductions of stacked scalars."""
    terms: list[Term] = []
    seen: set[int] = set()
    stack = [Term(loss, None, None)]
    while stack and len(terms) + len(stack) < MAX_TERMS:
        term = stack.pop()
        index = term.producer(flow)
        if index in seen:
            continue
        parts = []
        if index is not None and term.value is not None and flow.live_of(term.value):
            seen.add(index)
            parts = _parts(flow, flow.operators[index], term)
        stack += parts
        if not parts:
            terms.append(term)
    return terms + stack


def _parts(flow: Flow, operator: Operator, whole: Term) -> list[Term]:
    """Return the terms from which an operator computed `whole`, or nothing if `whole` cannot be split further."""
    name, inputs = operator.name, operator.inputs
    if operator.call is not None or not inputs:
        return []
    if name in SUMS | _CONCATENATIONS and all(map(is_scalar, inputs)):
        numbers = operator.numbers[:1] if name in SUMS and len(inputs) == 1 else ()
        tensors = [Term(value, None, operator, whole.muted) for value in inputs]
        return tensors + [Term(None, number, operator, whole.muted) for number in numbers]
    if name in _SCALINGS:
        live = [value for value in inputs if flow.live_of(value)]
        factors = [value for value in inputs if not flow.live_of(value)]
        if len(live) == 1 and all(map(is_scalar, factors)) and (name[0] == "m" or live[0] is inputs[0]):
            return [Term(live[0], None, whole.added_by, whole.muted or 0 in operator.numbers)]
    if name in _PASS_THROUGH:
        source = flow.producer(inputs[0])
        if is_scalar(inputs[0]) or (source is not None and flow.operators[source].name in _CONCATENATIONS):
            return [Term(inputs[0], None, whole.added_by, whole.muted)]
    return []


def is_muted(flow: Flow, term: Term) -> bool:
    """Return whether a factor of zero keeps this term out of the loss."""
    maker = flow.maker(term.value) if term.value is not None else None
    zeroed = maker is not None and maker.name in _SCALINGS and (0 in maker.numbers or maker.values == (0.0,))
    return term.muted or zeroed
