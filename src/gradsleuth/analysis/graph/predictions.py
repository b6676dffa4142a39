"""Find where a loss scores predictions against class targets, and which place in the batch each prediction is from.

The loss may be PyTorch's own, a `gather` written by hand, or a custom Function that fuses it with the last layer. The
program may first slice, flatten, split or select the predictions. Each is followed back by its address in memory.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from gradsleuth.analysis.graph import paths
from gradsleuth.analysis.graph.flow import Flow
from gradsleuth.facts.subjects import Site
from gradsleuth.facts.tape import CustomCall, Operator, Value

Index = tuple[int, ...]

_KEEPS_PLACES = paths.COPIES | {
    *("_log_softmax", "_softmax", "log", "exp", "neg", "add", "sub", "mul", "div", "tanh", "relu", "gelu", "silu"),
    *("clamp", "clamp_min", "masked_fill", "native_layer_norm", "rms_norm", "native_dropout"),
}  # fmt: skip


@dataclass(frozen=True, eq=False)
class Scoring:
    """One call that scores predictions against class targets."""

    operator: Operator
    """The first operator of the call."""
    site: Site | None
    predictions: Value
    feature_axis: int
    target: Value
    ignored: object = None
    """The loss's `ignore_index`."""
    rows: Sequence[Value] = ()
    """If the predictions are indexed on every axis, the indices on the axes before the last."""

    def index(self, place: int) -> Index:
        """Return the index of the first feature of the prediction for the target at this flat place."""
        if self.rows:
            at = unravel(place, self.target.shape)
            return (*(_element(row, at) % n for row, n in zip(self.rows, self.predictions.shape, strict=False)), 0)
        return unravel(place, _with(self.predictions.shape, self.feature_axis, 1))


@dataclass(frozen=True, eq=False)
class Located:
    """Some predictions, as places in a tensor that still has an entry for every position of every sequence."""

    whole: Value
    feature_axis: int
    before: int
    """The index of the operator that reads `whole`."""
    places: list[Index]
    """Each prediction's index on the two axes of `whole` that do not hold its features."""


def scorings(flow: Flow) -> list[Scoring]:
    """Return the calls that score trained predictions against class targets, in the order in which they ran."""
    found = [
        Scoring(
            flow.operators[loss.first],
            loss.site,
            loss.input,
            min(len(loss.input.shape) - 1, 1),
            loss.target,
            loss.options.get("ignore_index"),
        )
        for loss in paths.losses(flow)
        if loss.name in ("cross_entropy", "nll_loss") and loss.target is not None and not paths.is_float(loss.target)
    ]
    calls: dict[CustomCall, list[Operator]] = {}
    for operator in flow.forward:
        if operator.call is not None and not operator.call.checkpoint:
            calls.setdefault(operator.call, []).append(operator)
        elif operator.index in flow.head and operator.function is None and flow.live[operator.index]:
            found += _by_hand(operator)
    for call, operators in calls.items():
        if any(operator.index in flow.head for operator in operators):
            fused = list(_fused(flow, call, operators))
            found = [each for each in found if not fused or each.operator.call is not call] + fused
    return sorted(found, key=lambda each: each.operator.index)


def _by_hand(operator: Operator) -> Iterator[Scoring]:
    if operator.name not in ("gather", "index"):
        return
    scores, *rows, target = operator.inputs
    if operator.name == "gather" and scores.shape:
        axis = int(operator.numbers[0]) % len(scores.shape)
        if target.shape == _with(scores.shape, axis, 1):
            yield Scoring(operator, operator.site, scores, axis, target)
        return
    on_every_axis = rows and len(rows) + 1 == len(scores.shape) and target.shape == operator.outputs[0].shape
    if on_every_axis and all(row.contents and row.dtype != "bool" for row in rows):
        yield Scoring(operator, operator.site, scores, len(rows), target, rows=rows)


def _fused(flow: Flow, call: CustomCall, operators: list[Operator]) -> Iterator[Scoring]:
    """Yield the scoring of a custom Function that takes one integer for each row of a trained tensor."""
    given = [v for o in operators for v in o.inputs if (maker := flow.maker(v)) is None or maker.call is not call]
    hidden = [value for value in given if value.requires_grad and not value.leaf and len(value.shape) > 1]
    pairs = ((h, t) for t in given if t.dtype == "int64" for h in hidden if h.shape[:-1] == t.shape)
    for predictions, target in pairs:
        yield Scoring(operators[0], call.site, predictions, len(target.shape), target)
        return


def recorded_targets(flow: Flow, scoring: Scoring) -> Sequence[float]:
    """Return the targets whose predictions are on the tape. After `nn.DataParallel`, those are the first replica's."""
    contents = scoring.target.contents
    gathers = (each for each in flow.path if each.gathers and each.index < scoring.operator.index)
    whole = next((each for each in gathers if paths.size(each.outputs[0]) > len(each.inputs)), None)
    return (
        contents[: len(contents) * paths.size(whole.inputs[0]) // paths.size(whole.outputs[0])] if whole else contents
    )


def locate(flow: Flow, scoring: Scoring, places: list[int], batch: tuple[int, ...]) -> Located | None:
    """Follow the predictions for the targets at these flat places back to a tensor whose other axes are `batch`.

    Those two axes may come in either order. Return None if an operator on the way cannot be followed.
    """
    value, before = scoring.predictions, scoring.operator.index
    if value.storage is None:
        return None
    addresses, stride = [_address(value, scoring.index(place)) for place in places], value.strides[scoring.feature_axis]
    while True:
        axis = _feature_axis(value, stride)
        if axis is not None and sorted(_without(value.shape, axis)) == sorted(batch):
            indices = _indices(value, addresses)
            return None if indices is None else Located(value, axis, before, [_without(at, axis) for at in indices])
        operator = flow.maker(value)
        if operator is None or not operator.inputs or not operator.outputs:
            return None
        before = operator.index
        if operator.is_view:
            value = operator.inputs[0]
            continue
        output = operator.outputs[0]
        axis, indices = _feature_axis(output, stride), _indices(output, addresses)
        step = None if axis is None else _step_back(flow, operator, axis)
        if step is None or indices is None or step[0].storage is None:
            return None
        value, axis, move = step
        addresses, stride = [_address(value, move(at)) for at in indices], value.strides[axis]


def _step_back(flow: Flow, operator: Operator, axis: int) -> tuple[Value, int, Callable[[Index], Index]] | None:
    """Return the input that holds the predictions, its feature axis, and a map from the result's indices to its own."""
    name, shape, first = operator.name.rstrip("_"), operator.outputs[0].shape, operator.inputs[0]
    if name in ("mm", "addmm", "bmm", "linear") and axis == len(shape) - 1:  # MPS has `linear` as one operator.
        return first if name == "linear" else operator.inputs[-2], axis, lambda at: (*at[:-1], 0)
    if operator.gathers:
        return first, axis, lambda at: at
    if name in _KEEPS_PLACES:
        alike = [value for value in operator.inputs if value.shape == shape]
        source = next((value for value in alike if flow.depends_of(value)), alike[0] if alike else None)
        return None if source is None else (source, axis, lambda at: at)
    if name not in ("index", "index_select") or not all(value.contents for value in operator.inputs[1:]):
        return None
    columns = [column for value in operator.inputs[1:] for column in _columns(value)]
    count = len(first.shape) - len(columns)
    picked = len(shape) - count
    starts = [int(operator.numbers[0]) % len(first.shape)] if name == "index_select" else range(count + 1)
    for start in starts:  # The tape does not say which axes an `index` skips, but the shapes do.
        end = start + len(columns)
        fits = (first.shape[:start], first.shape[end:]) == (shape[:start], shape[start + picked :])
        if fits and axis >= start + picked and all(len(column.shape) <= picked for column in columns):
            break
    else:
        return None

    def move(at: Index) -> Index:
        chosen = (_element(column, at[start : start + picked]) for column in columns)
        inner = (index % size for index, size in zip(chosen, first.shape[start:end], strict=True))
        return (*at[:start], *inner, *at[start + picked :])

    return first, axis - picked + len(columns), move


def _columns(index: Value) -> list[Value]:
    """Return an integer index as it is, and a mask as one index for each of its axes, as `nonzero` does."""
    if index.dtype not in ("bool", "uint8"):
        return [index]
    chosen = [unravel(place, index.shape) for place, selected in enumerate(index.contents) if selected]
    columns = (tuple(at[axis] for at in chosen) for axis in range(len(index.shape)))
    return [dataclasses.replace(index, shape=(len(chosen),), contents=column) for column in columns]


def _element(value: Value, at: Index) -> int:
    """Return the element of an integer tensor at this index, with broadcasting."""
    place = 0
    for size, index in zip(value.shape, at[len(at) - len(value.shape) :], strict=True):
        place = place * size + index % size
    return int(value.contents[place])


def unravel(place: int, shape: Sequence[int]) -> Index:
    return tuple(place // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape))


def _address(value: Value, at: Index) -> int:
    return value.offset + sum(index * stride for index, stride in zip(at, value.strides, strict=True))


def _indices(value: Value, addresses: list[int]) -> list[Index] | None:
    """Return the index of the element at each address, or None if the value does not hold them all."""
    axes = [axis for axis, size in enumerate(value.shape) if size > 1 and value.strides[axis]]
    axes.sort(key=lambda axis: -value.strides[axis])
    found = []
    for address in addresses:
        at, rest = [0] * len(value.shape), address - value.offset
        for axis in axes:
            at[axis], rest = divmod(rest, value.strides[axis])
        if rest or any(not 0 <= at[axis] < value.shape[axis] for axis in axes):
            return None
        found.append(tuple(at))
    return found


def _feature_axis(value: Value, stride: int) -> int | None:
    axes = (axis for axis, each in enumerate(value.strides) if each == stride and value.shape[axis] > 1)
    return next(axes, None)


def _with(sizes: Index, axis: int, size: int) -> Index:
    return (*sizes[:axis], size, *sizes[axis + 1 :])


def _without(sizes: Index, axis: int) -> Index:
    return (*sizes[:axis], *sizes[axis + 1 :])
