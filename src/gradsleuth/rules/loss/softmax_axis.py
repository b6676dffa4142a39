"""Softmax runs across the samples of a batch, while the classes lie along another axis.

Each class's column then sums to one, and a sample's probabilities depend on the other samples in the batch. A
softmax across items whose result is also used across items, as in attention, ranking and contrastive losses, is not
reported.

Bad:

    for x, y in batches:
        optimizer.zero_grad()
        nn.functional.nll_loss(model(x).log_softmax(0), y).backward()
        optimizer.step()

Good:

    for x, y in batches:
        optimizer.zero_grad()
        nn.functional.nll_loss(model(x).log_softmax(1), y).backward()
        optimizer.step()
"""

from gradsleuth.analysis.graph import paths
from gradsleuth.analysis.graph.flow import Flow
from gradsleuth.facts.tape import Operator, Value
from gradsleuth.rules import wording
from gradsleuth.rules.base import Rule, Severity, on

MAX_OPERATORS = 48  # At most this many operators are followed from a softmax to the one that uses its classes.

_ELEMENTWISE = paths.COPIES | {"log", "clamp", "clamp_min", "add", "mul", "div", "neg", "exp", "relu", "tanh"}
_ROW_MOVERS = ("index_select", "index_add", "scatter_add", "scatter_reduce")
_SOFT_TARGET_LOSSES = ("kl_div", "binary_cross_entropy", "mse_loss")


class SoftmaxAxis(Rule):
    name = "loss/softmax-axis"
    examines = "call of softmax"
    if_absent = "no softmax with a gradient lies between the inputs and the loss"
    explains = ("model/samples-mix", "loss/squashed-twice")
    needs_tapes = 1

    @on(Flow)
    def on_flow(self, flow: Flow) -> None:
        for softmax in flow.path:
            if softmax.name not in ("_softmax", "_log_softmax"):
                continue
            scores = softmax.inputs[0]
            axis = int(softmax.numbers[0]) % max(len(scores.shape), 1)
            if not flow.live_of(scores):
                continue
            if scores.storage is None:
                self.decline("a softmax runs on a sharded or other special tensor, whose axes cannot be followed")
                continue
            self.examined()
            if len(scores.shape) < 2 or scores.shape[axis] < 2:
                continue
            classes = _classes_elsewhere(flow, scores, scores.strides[axis]) if softmax.index in flow.head else 0
            classes = classes or (_classes_of_nodes(flow, scores) if axis == 0 and softmax.index in flow.head else 0)
            reader = _use_by_class(flow, softmax, axis) if classes > 1 and not _runs_both_ways(flow, softmax) else None
            reader = reader or (_sum_along_another_axis(flow, softmax) if axis == 0 else None)
            site = wording.written_at(softmax)
            if reader is not None and not self.has_reported(site):
                self.report(
                    Severity.WARNING,
                    f"softmax runs along axis {axis} of {wording.shape(scores.shape)}, across the samples",
                    at=site,
                    fix="take the softmax along the axis that holds one sample's classes or items, usually dim=-1",
                    related=[(softmax.site, "softmax runs here"), (reader.site, "this uses it along another axis")],
                    parameters=flow.parameters(flow.live_of(scores)),
                    details=[f"the probabilities sum to one over {scores.shape[axis]} samples or positions"],
                    evidence={"axis": axis, "shape": wording.shape(scores.shape)},
                )


def _runs_both_ways(flow: Flow, softmax: Operator) -> bool:
    """Return whether the same scores are also normalised along another axis, as in a symmetric contrastive loss."""
    layer = paths.sources(flow, softmax.inputs[0])[0].operator
    others = (o for o in flow.path if o.name in ("_softmax", "_log_softmax") and o.numbers != softmax.numbers)
    return any(paths.sources(flow, other.inputs[0])[0].operator is layer for other in others)


def _carry_stride(stride: int | None, source: Value, result: Value) -> int | None:
    """Return an axis's stride on the other side of an elementwise operator, or None if the axis has been merged."""
    axes = [axis for axis, size in enumerate(source.shape) if size > 1 and source.strides[axis] == stride]
    return result.strides[axes[0]] if axes and source.shape == result.shape else None


def _classes_elsewhere(flow: Flow, value: Value, stride: int | None) -> int:
    """Return the output width of the layer behind a value, or 0 if `stride` is that of the layer's output axis."""
    while stride is not None and (operator := flow.maker(value)) is not None and operator.inputs:
        output = operator.outputs[0]
        if operator.name in ("addmm", "mm"):
            has_weight = paths.base(flow, operator.inputs[-1]).parameter is not None
            return output.shape[1] if has_weight and stride >= output.shape[1] else 0
        if operator.name == "convolution":
            return output.shape[1] if stride == output.strides[0] else 0
        if not operator.is_view:
            live = [each for each in operator.inputs if flow.live_of(each) and each.parameter is None]
            if operator.name.rstrip("_") not in _ELEMENTWISE or len(live) > 1:
                return 0
            stride = _carry_stride(stride, output, operator.inputs[0])
        value = operator.inputs[0]
    return 0


def _classes_of_nodes(flow: Flow, value: Value) -> int:
    """Return the number of outputs of the layer behind a value if message passing has moved its rows, or else 0."""
    classes, rows_moved = value.shape[-1], False
    while len(value.shape) == 2 and value.shape[1] == classes and (operator := flow.maker(value)) is not None:
        name = operator.name.rstrip("_")
        if name in ("addmm", "mm"):
            return classes if rows_moved and paths.base(flow, operator.inputs[-1]).parameter is not None else 0
        moves = name in _ROW_MOVERS and operator.numbers[:1] in ((0,), (-2,))
        live = [each for each in operator.inputs if flow.live_of(each) and each.parameter is None]
        if not live or not (moves or name in _ELEMENTWISE):
            return 0
        value, rows_moved = live[0], rows_moved or moves
    return 0


def _use_by_class(flow: Flow, softmax: Operator, axis: int) -> Operator | None:
    """Return an operator that treats an axis other than the softmax's as the classes, or None."""
    output = softmax.outputs[0]
    queue: list[tuple[Operator, int | None]] = [(softmax, output.strides[axis])]
    found = None
    for operator, stride in queue:
        for reader in flow.readers[operator.index] if len(queue) < MAX_OPERATORS else ():
            value = next((v for v in reader.inputs if flow.producer(v) == operator.index), None)
            if reader.index not in flow.feeding or value is None or value.storage is None:
                continue
            picked = _picked_axis(reader)
            if picked is not None and value.strides[picked] == stride:
                return None
            indexed = reader.name == "index" and len(reader.inputs) == 3 and reader.inputs[1].shape == value.shape[:1]
            by_row = axis == 0 and len(value.shape) == 2 and (indexed or _is_compared_with_labels(flow, reader, value))
            if picked is not None or by_row:
                found = found or reader
            elif reader.name == "index" and axis == 0 and len(reader.inputs) == len(value.shape) == 2:
                rows = reader.outputs[0]  # Whole rows are selected, as by a graph's training mask.
                if stride == value.strides[0] and rows.shape[1:] == value.shape[1:]:
                    queue.append((reader, rows.strides[0]))
            elif reader.is_view:
                queue.append((reader, stride))
            elif reader.name in _ELEMENTWISE and not _weights_others(flow, reader, softmax):
                queue.append((reader, _carry_stride(stride, value, reader.outputs[0])))
    return found


def _sum_along_another_axis(flow: Flow, softmax: Operator) -> Operator | None:
    """Return the weighted sum that keeps the batch axis, although its weights sum to one over that axis, or None."""
    shape, calls = softmax.outputs[0].shape, paths.training_calls(flow)
    batch = calls[0].inputs[0].shape if calls and calls[0].inputs else ()
    if len(batch) < 2 or batch[0] != shape[0] or shape[0] in shape[1:] or max(shape[1:]) < 2:
        return None
    queue, found = [softmax], None
    for operator in queue:
        for reader in (each for each in flow.readers[operator.index] if each.index in flow.feeding and each.outputs):
            kept = reader.outputs[0].shape[:1] == shape[:1]
            if reader.name in ("sum", "bmm"):
                if not kept:
                    return None
                items = paths.size(reader.inputs[0]) // max(paths.size(reader.outputs[0]), 1)
                found = reader if reader.name == "bmm" or (items > 1 and items in shape[1:]) else found
            elif kept and (reader.is_view or reader.name in _ELEMENTWISE) and len(queue) < MAX_OPERATORS:
                queue.append(reader)
    return None if _runs_both_ways(flow, softmax) else found


def _picked_axis(reader: Operator) -> int | None:
    if reader.name in ("nll_loss_forward", "nll_loss2d_forward"):
        return min(len(reader.inputs[0].shape) - 1, 1)
    return int(reader.numbers[0]) if reader.name == "gather" else None


def _is_compared_with_labels(flow: Flow, reader: Operator, value: Value) -> bool:
    """Return whether the reader multiplies or compares the value with one-hot rows or soft targets."""
    loss = reader.function
    if loss is not None and loss.target is not None and loss.name in _SOFT_TARGET_LOSSES:
        source = paths.made_by(flow, loss.target, {"_softmax", "_log_softmax"})
        return source is None or source.operator is None or source.operator.numbers[:1] != (0,)
    others = [each for each in reader.inputs if each is not value and not flow.depends_of(each)]
    return reader.name == "mul" and any(each.shape == value.shape and each.extent == (0, 1) for each in others)


def _weights_others(flow: Flow, reader: Operator, softmax: Operator) -> bool:
    live = [value for value in reader.inputs if flow.live_of(value)]
    return len(live) > 1 and any(softmax.index not in flow.behind(flow.producers(value)) for value in live)
