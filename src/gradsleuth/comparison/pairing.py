"""Pair each operator and parameter of one run with its counterpart in the other, even if lines have moved."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator

from gradsleuth.comparison import gaps
from gradsleuth.facts.run_trace import TracedOperation, TracedTensor
from gradsleuth.facts.tape import Phase

MAX_VALUE_GAP = 1e-3  # Weights that are this close are the same ones, whatever their names.


def source_line(operation: TracedOperation) -> str:
    return operation.place.source.strip() if operation.place is not None else ""


def pair_operations(first: list[TracedOperation], second: list[TracedOperation]) -> dict[int, int]:
    """Map indices on the first tape to indices on the second.

    Operators pair by position while the tapes agree. The rest pair in order with similar ones, if both have as many.
    """
    pairs: dict[int, int] = {}
    for index, (a, b) in enumerate(zip(first, second, strict=False)):
        if _signature(a) != _signature(b):
            break
        pairs[index] = index
    for parts in (3, 2, 1):
        in_a, in_b = _groups(first, parts, pairs), _groups(second, parts, pairs.values())
        for key, indices in in_a.items():
            if len(indices) == len(in_b.get(key, ())):
                pairs.update(zip(indices, in_b[key], strict=True))
    return pairs


def pair_weights(first: list[TracedTensor], second: list[TracedTensor]) -> list[tuple[TracedTensor, TracedTensor]]:
    """Pair the weights by name, or in order if only their names differ. Values decide if the order differs too."""
    in_a, in_b = _numbered(first), _numbered(second)
    by_name = [(each, in_b[key]) for key, each in in_a.items() if key in in_b]
    if sorted(each.shape for each in first) != sorted(each.shape for each in second):
        return by_name
    in_order = in_a.keys() != in_b.keys() and [each.shape for each in first] == [each.shape for each in second]
    usual = list(zip(first, second, strict=True)) if in_order else by_name
    a, b = (sorted(weights, key=lambda each: (each.shape, gaps.norm(each))) for weights in (first, second))
    by_value = list(zip(a, b, strict=True))
    is_poor = len(usual) < len(first) or gaps.overall_gap(usual) > MAX_VALUE_GAP
    return by_value if is_poor and gaps.overall_gap(by_value) < MAX_VALUE_GAP else usual


def ancestors(tape: list[TracedOperation], ends: Iterable[int], *, through_weights: bool) -> set[int]:
    """Return the indices in `ends`, and those of all the operations that they were computed from."""
    found = set(ends)
    for index in reversed(range(len(tape))):
        if index in found:
            inputs = (each for each in tape[index].inputs if through_weights or not each.name)
            found.update(each.origin for each in inputs if each.origin is not None)
    return found


def leading_update_length(tape: list[TracedOperation]) -> int:
    """Return how many operations belong to the previous step's update. A tape starts when a backward pass returns."""
    start = next((index for index, each in enumerate(tape) if each.differentiated), len(tape))
    return max((index + 1 for index, each in enumerate(tape[:start]) if is_update(each)), default=0)


def is_update(operation: TracedOperation) -> bool:
    return operation.phase is Phase.OPTIMIZER or any(each.name for each in operation.outputs)


def _numbered(weights: list[TracedTensor]) -> dict[tuple[str, int], TracedTensor]:
    """Key the weights by name and occurrence, because tensors outside a module may share a name."""
    counters: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)
    return {(each.name, next(counters[each.name])): each for each in weights}


def _groups(tape: list[TracedOperation], parts: int, taken: Iterable[int]) -> dict[Hashable, list[int]]:
    """Group the indices that are not `taken` by the first `parts` of their operations' signatures."""
    groups: dict[Hashable, list[int]] = {}
    for index in sorted(set(range(len(tape))).difference(taken)):
        groups.setdefault(_signature(tape[index])[:parts], []).append(index)
    return groups


def _signature(operation: TracedOperation) -> tuple[Hashable, str, str]:
    """Return what counterparts have in common, most reliable first: the call with its shapes, the layer, the line."""
    shapes = (tuple(each.shape for each in operands) for operands in (operation.inputs, operation.outputs))
    call = operation.name, operation.phase, operation.differentiated, *shapes
    return call, operation.module, source_line(operation)
