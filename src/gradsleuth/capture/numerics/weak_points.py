"""Read a few nodes of each graph on an accelerator, so that a NaN can be traced after its graph has been freed.

These are the nodes that can fail, and those through which data enters. Their readings stay on the device, and reach
the host together with the loss.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradsleuth.capture.core import statistics, values
from gradsleuth.capture.core.boundary import ErrorBoundary
from gradsleuth.capture.tape import graph, saved_tensors
from gradsleuth.facts.numerics import NodeRecord, SavedTensor
from gradsleuth.facts.tape import Extent

MAX_SINGULAR = 6  # Each node that can fail costs about five small kernels on every step.
MAX_ENTRIES = 2  # This many of the first nodes that read data, for the inputs, and of the last, for the targets.
MAX_ELEMENTS = 1 << 26  # Reading this many elements on each step takes an accelerator well under a millisecond.

_INPUTS = ("self", "input", "mat1", "other", "target")


class _Point(NamedTuple):
    position: int
    """The node's index in the walk of the graph."""
    path: tuple[int, ...]
    """The entries of `next_functions` that lead from the loss to the node."""
    names: tuple[str, ...]
    """The saved tensors to read."""
    singular: bool


@dataclass(slots=True)
class PassReadings:
    """What was read during one backward pass: on the device at first, and as `numbers` once it has arrived."""

    device: torch.device
    outline: list[NodeRecord] = field(default_factory=list)
    numbers: list[float] = field(default_factory=list)
    _queued: list[Tensor] = field(default_factory=list)
    _saved: list[tuple[int, SavedTensor, slice]] = field(default_factory=list)
    _gradients: list[tuple[int, slice, slice]] = field(default_factory=list)
    _elements: int = 0

    def take_queued(self) -> list[Tensor]:
        queued, self._queued = self._queued, []
        return queued

    def read_saved(self, position: int, name: str, tensor: Tensor) -> None:
        if (numbers := self._read([tensor])).stop == numbers.start:
            return
        # A NaN hides the extremes, and they do not show a zero between them.
        self._queued += [tensor.nansum()] if name == "result" else [tensor.all()] if name == "other" else []
        edges = [edge for edge in self.outline[position].edges if edge is not None and tensor.requires_grad]
        source = edges[-1 if name == "other" else 0] if edges else None
        saved = SavedTensor(name, None, tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."), source)
        self._saved.append((position, saved, slice(numbers.start, len(self._queued))))

    def read_gradients(self, position: int, outgoing: graph.Gradients, incoming: graph.Gradients) -> None:
        with values.unobserved():
            self._gradients.append((position, self._read(incoming), self._read(outgoing)))

    def failed_node(self) -> int | None:
        """Return the first node that was given finite gradients, and passed on some that were not."""
        for position, incoming, outgoing in self._gradients:
            if not all(map(math.isfinite, self.numbers[outgoing])):
                given = self.numbers[incoming]
                return position if given and all(map(math.isfinite, given)) else None
        return None

    def records(self) -> list[NodeRecord]:
        """Return the records of the graph, in which the nodes that were read have their ranges."""
        records = [dataclasses.replace(record, saved=[]) for record in self.outline]
        for position, saved, numbers in self._saved:
            record, (low, high, *more) = records[position], self.numbers[numbers]
            extent = Extent(math.nan, math.nan) if math.isnan(low) or math.isnan(high) else Extent(low, high)
            if saved.name == "result":  # A result that is all NaN was most likely given nothing else.
                record.result = None if extent.has_nan and not more[0] else extent
            elif saved.name == "total_weight":
                record.result = None if high else Extent(math.nan, math.nan)
            else:
                record.saved.append(dataclasses.replace(saved, extent=extent))
                if record.name.startswith("Div") and saved.name == "other" and not more[0]:
                    record.result = Extent(math.nan, math.nan)
                elif (formula := saved_tensors.FORMULAS.get(record.name)) is not None:
                    with values.unobserved():
                        record.result = statistics.extent(formula(torch.tensor([low, high], device="cpu")))
        return records

    def _read(self, tensors: Sequence[Tensor | None]) -> slice:
        start = len(self._queued)
        for tensor in tensors:
            is_here = tensor is not None and _is_readable(tensor) and tensor.device == self.device
            if tensor is not None and is_here and self._elements + tensor.numel() <= MAX_ELEMENTS:
                self._elements += tensor.numel()
                self._queued += (tensor.amin(), tensor.amax()) if tensor.dim() else [tensor.clone()] * 2
        return slice(start, len(self._queued))


class WeakPoints:
    """The nodes to read in the graphs of one line that calls backward. They are chosen on a measured step."""

    def __init__(self, nodes: list[Any], singular: list[Any], outline: list[NodeRecord]) -> None:
        self._outline, self._points = outline, []
        positions = {node: position for position, node in enumerate(nodes)}
        data = {at: names for at, node in enumerate(nodes) if (names := tuple(_data_in(node)))}
        entries = sorted(data, key=lambda at: outline[at].sequence)
        chosen = {at: data[at] for at in entries[:MAX_ENTRIES] + entries[-MAX_ENTRIES:]}
        for at, record in enumerate(outline):
            if record.name.startswith("NllLoss") and nodes[at]._saved_reduction == 1 and len(chosen) < MAX_SINGULAR:
                chosen[at] = ("total_weight",)
        failing = [positions[node] for node in singular if node in positions][:MAX_SINGULAR]
        chosen |= dict.fromkeys(failing, ("self", "other", "result"))
        ways_in: dict[int | None, tuple[int, int]] = {}
        for at, record in enumerate(outline):
            for number, edge in enumerate(record.edges):
                ways_in.setdefault(edge, (at, number))
        for position, names in chosen.items():
            at, path = position, list[int]()
            while at:
                at, number = ways_in[at]
                path.append(number)
            self._points.append(_Point(position, tuple(reversed(path)), names, position in failing))

    def fits(self, nodes: list[Any]) -> bool:
        return [type(node).__name__ for node in nodes] == [record.name for record in self._outline]

    def read(self, loss: Tensor, boundary: ErrorBoundary) -> tuple[PassReadings, list[Any]]:
        """Read the saved tensors, and hook the nodes that can fail. Return the readings and the hooks' handles."""
        readings, handles = PassReadings(loss.device, self._outline), []
        with values.unobserved():
            for point in self._points:
                if (node := self._find(loss, point)) is None:
                    continue
                for name in point.names:
                    if (tensor := saved_tensors.saved(node, name)) is not None:
                        readings.read_saved(point.position, name, tensor)
                if point.singular and graph.may_hook():
                    hook: Callable[..., None] = functools.partial(boundary.run, readings.read_gradients, point.position)
                    handles.append(node.register_hook(hook))
        return readings, handles

    def _find(self, loss: Tensor, point: _Point) -> Any:
        """Return the point's node, or None if this graph differs from the measured one on the way there."""
        node: Any = loss.grad_fn
        at: Any = 0
        for number in (*point.path, None):
            # Some operators take another overload on a tape, which shows in the digit that ends a node's name.
            record = self._outline[at]
            if type(node).__name__[:-1] != record.name[:-1] or len(edges := node.next_functions) != len(record.edges):
                return None
            if number is not None:
                node, at = edges[number][0], record.edges[number]
        return node


def _data_in(node: Any) -> Iterator[str]:
    """Yield the names under which a node has saved data, as opposed to weights and what is computed from them."""
    for name in _INPUTS:
        tensor = saved_tensors.saved(node, name)
        is_data = tensor is not None and not tensor.requires_grad and _is_readable(tensor) and tensor.dim()
        if is_data and tensor is not None and not isinstance(tensor, nn.Parameter):
            yield name


def _is_readable(tensor: Tensor) -> bool:
    return statistics.is_plain(tensor) and tensor.is_floating_point()
