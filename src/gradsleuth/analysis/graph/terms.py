"""Split a loss into the terms that were added up to make it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from gradsleuth.analysis.graph import paths
from gradsleuth.analysis.graph.flow import Flow
from gradsleuth.facts.subjects import Site
from gradsleuth.facts.tape import Operator, Value

SUMS = frozenset({"add", "add_", "sub", "sub_", "rsub"})
_SCALINGS = frozenset({"mul", "mul_", "div", "div_"})
_PASS_THROUGH = frozenset({"neg", "sum", "mean", "view", "squeeze", "unsqueeze", "clone", "_to_copy", "alias"})
_CONCATENATIONS = frozenset({"stack", "cat"})
_OF_AN_ERROR = _PASS_THROUGH | {"sub", "abs", "pow", "expand", "mse_loss"}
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


@dataclass(frozen=True)
class Error:
    """A regression loss, whether it is built in or written by hand."""

    site: Site | None
    prediction: Value
    target: Value
    power: int | None
    """This is 1 for the absolute error and 2 for the squared error."""
    mean: float | None
    """The mean error over all elements, if the loss is that or its multiple."""

    def is_whole(self, flow: Flow) -> bool:
        """Return whether the loss is this error alone, apart from a constant factor."""
        parts = split(flow, flow.tape.roots[0])
        maker = flow.maker(parts[0].value) if len(parts) == 1 and parts[0].value is not None else None
        start = flow.producer(self.prediction) or 0
        later = [each for each in flow.path if each.index > start and flow.live[each.index]]
        return maker is not None and all(each.name in _OF_AN_ERROR for each in later if each.index <= maker.index)


def errors(flow: Flow) -> Iterator[Error]:
    """Yield the regression losses of a tape. Unreduced ones are left out, since a mask may hide some of the targets."""
    for loss in paths.losses(flow):
        reduction = loss.options.get("reduction")
        if loss.name in paths.REGRESSIONS and loss.target and reduction != "none":
            plain = loss.input.shape == loss.target.shape and not loss.options.get("weighted")
            mean = _mean(flow.operators[loss.last], loss.input, summed=reduction == "sum") if plain else None
            yield Error(loss.site, loss.input, loss.target, {"l1_loss": 1, "mse_loss": 2}.get(loss.name), mean)
    for operator in flow.path:
        if operator.name != "sub" or operator.function or len(operator.inputs) != 2 or operator.index not in flow.head:
            continue
        target, prediction = sorted(operator.inputs, key=lambda value: bool(flow.live_of(value)))
        if not flow.live_of(prediction) or flow.live_of(target) or target.shape != prediction.shape:
            continue
        sizes = (reader for reader in flow.readers[operator.index] if reader.name in ("pow", "abs"))
        for size in (each for each in sizes if each.index in flow.feeding):
            if (total := _reduction(flow, size)) is not None:
                power = 1 if size.name == "abs" else 2 if size.numbers == (2.0,) else None
                yield Error(operator.site, prediction, target, power, _mean_by_hand(flow, total))


def _reduction(flow: Flow, operator: Operator) -> Operator | None:
    readers = (reader for reader in flow.readers[operator.index] if reader.index in flow.feeding)
    return next((reader for reader in readers if reader.name in ("mean", "sum")), None)


def _mean_by_hand(flow: Flow, reduction: Operator | None) -> float | None:
    """Follow sums and means down to one number, and undo the sums."""
    summed = 1.0
    while reduction is not None:
        if reduction.name == "sum":
            summed *= paths.size(reduction.inputs[0]) / max(paths.size(reduction.outputs[0]), 1)
        if reduction.values:
            return reduction.values[0] / summed if summed else None
        reduction = _reduction(flow, reduction)
    return None


def _mean(last: Operator, prediction: Value, *, summed: bool) -> float | None:
    return last.values[0] / (max(paths.size(prediction), 1) if summed else 1) if last.values else None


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
