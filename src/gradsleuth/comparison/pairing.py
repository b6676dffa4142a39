"""Find each operator and parameter of one run in the other, though lines have moved and some have no twin."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable

from gradsleuth.facts.run_trace import TracedOperation, TracedTensor
from gradsleuth.facts.tape import Phase


def text(operation: TracedOperation) -> str:
    return operation.place.source.strip() if operation.place is not None else ""


def pair_operations(first: list[TracedOperation], second: list[TracedOperation]) -> dict[int, int]:
    """By position while the tapes agree. After that, the n-th of a kind goes with the n-th, if there are as many."""
    pairs: dict[int, int] = {}
    for index, (a, b) in enumerate(zip(first, second, strict=False)):
        if _line(a) != _line(b):
            break
        pairs[index] = index
    for kind in (_line, _layer, _shapes):
        ours, theirs = _groups(first, kind, pairs), _groups(second, kind, pairs.values())
        for key, indices in ours.items():
            if len(indices) == len(theirs.get(key, ())):
                pairs.update(zip(indices, theirs[key], strict=True))
    return pairs


def pair_weights(first: list[TracedTensor], second: list[TracedTensor]) -> list[tuple[TracedTensor, TracedTensor]]:
    """By name or, where the model has only been renamed, in order."""
    ours, theirs = _numbered(first), _numbered(second)
    if ours.keys() != theirs.keys() and [each.shape for each in first] == [each.shape for each in second]:
        return list(zip(first, second, strict=True))
    return [(each, theirs[key]) for key, each in ours.items() if key in theirs]


def ancestors(tape: list[TracedOperation], ends: Iterable[int], *, through_weights: bool) -> set[int]:
    """These operations, and all that they were computed from."""
    found = set(ends)
    for index in reversed(range(len(tape))):
        if index in found:
            inputs = (each for each in tape[index].inputs if through_weights or not each.name)
            found.update(each.origin for each in inputs if each.origin is not None)
    return found


def opening_update(tape: list[TracedOperation]) -> int:
    """A tape starts where backward returned, so this many operations finish the step before."""
    start = next((index for index, each in enumerate(tape) if each.differentiated), len(tape))
    return max((index + 1 for index, each in enumerate(tape[:start]) if is_update(each)), default=0)


def is_update(operation: TracedOperation) -> bool:
    return operation.phase is Phase.OPTIMIZER or any(each.name for each in operation.outputs)


def _numbered(weights: list[TracedTensor]) -> dict[tuple[str, int], TracedTensor]:
    """Plain tensors may share a name."""
    found: dict[tuple[str, int], TracedTensor] = {}
    counts: dict[str, int] = {}
    for each in weights:
        counts[each.name] = counts.get(each.name, 0) + 1
        found[each.name, counts[each.name]] = each
    return found


def _groups(
    tape: list[TracedOperation], kind: Callable[[TracedOperation], Hashable], taken: Iterable[int]
) -> dict[Hashable, list[int]]:
    groups: dict[Hashable, list[int]] = {}
    for index in sorted(set(range(len(tape))).difference(taken)):
        groups.setdefault(kind(tape[index]), []).append(index)
    return groups


def _shapes(operation: TracedOperation) -> Hashable:
    shapes = (tuple(each.shape for each in operands) for operands in (operation.inputs, operation.outputs))
    return operation.name, operation.phase, operation.differentiated, *shapes


def _layer(operation: TracedOperation) -> Hashable:
    return _shapes(operation), operation.module


def _line(operation: TracedOperation) -> Hashable:
    return _layer(operation), text(operation)
