"""Follow the graphs of model calls, until a backward pass shows that their line is trained on."""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from gradsleuth.capture.control.bus import EventBus
from gradsleuth.capture.core import module_inspection, values
from gradsleuth.capture.core.step_clock import StepClock
from gradsleuth.capture.memory import heap_scan
from gradsleuth.capture.memory.history import address_of, node_of
from gradsleuth.capture.tape import graph, saved_tensors
from gradsleuth.facts.batches import Batch
from gradsleuth.facts.retention import NODE_BYTES, HeapScan, Holder, UnusedGraphs
from gradsleuth.facts.subjects import Site

MAX_LINES = 32
MAX_ALIVE = 512  # Graphs of one line that are followed at once.
SEVERAL = 4  # Alive at once, from which their holder is looked for. Rebinding a variable keeps two.
PATIENCE = 3  # Passes. An actor's and a critic's graphs are used one after the other.


@dataclass
class _Line:
    batch: Batch
    since: int
    calls: int = 0
    most_alive: int = 0
    size: int = 0
    """Of a graph, without the model's input, which is there with or without it."""
    input_size: int = 0
    inputs_vary: bool = False
    used: bool = False
    told: tuple[int, int, bool] | None = None
    canaries: dict[int, weakref.ref[_Canary]] = field(default_factory=dict)
    """By the sequence number of the node."""
    holder: Holder | None = None
    files: tuple[str, ...] = ()

    @property
    def cost(self) -> int:
        """Graphs that pile up do keep their inputs alive, unless those are the same every time."""
        return self.size + self.input_size * (self.inputs_vary and self.most_alive >= SEVERAL)


class _Canary:
    """A hook on a node. It lives as long as the node, and is called if a gradient gets there."""

    def __init__(self, line: _Line) -> None:
        self._line = line

    def __call__(self, gradients: object) -> None:
        self._line.used = True


class UnusedGraphFinder:
    def __init__(self, clock: StepClock, bus: EventBus, take_census: Callable[[], HeapScan | None]) -> None:
        self.pending = False
        """The rules have yet to hear of some line's latest figures."""
        self._clock, self._bus = clock, bus
        self._take_census = take_census
        self._lines: dict[tuple[tuple[Site, ...], bool], _Line] = {}

    def sequences(self) -> set[int]:
        """Of the living graphs that nothing has used."""
        return {sequence for line in self._lines.values() if not line.used for sequence in list(line.canaries)}

    def called(self, batch: Batch, result: object) -> None:
        key = (batch.stack, batch.mode.training)
        line = self._lines.get(key)
        # A line that is fed by another graph shares that graph's fate. Its own earlier results may feed it.
        fed = batch.digest is None and bool(batch.tensors)
        if (fed or len(self._lines) >= MAX_LINES if line is None else line.used) or not graph.may_hook():
            return
        with values.unobserved():
            nodes = [node for node in map(node_of, module_inspection.tensors_of(result)) if node is not None]
            if not nodes:
                return
            line = self._lines.setdefault(key, _Line(batch, batch.step))
            if not line.calls or (not fed and batch.shape[:1] > line.batch.shape[:1]):
                count, saved = heap_scan.graph_size(nodes)
                line.input_size = min(_saved_input(nodes, batch), saved)
                line.batch, line.size = batch, saved - line.input_size + count * NODE_BYTES
        line.inputs_vary |= batch.digest is None or batch.digest != line.batch.digest
        line.calls, self.pending = line.calls + 1, True
        if len(line.canaries) == SEVERAL > line.most_alive - 1:
            self._find_holder(line)
        if len(line.canaries) < MAX_ALIVE:
            _follow(line, nodes)
        line.most_alive = max(line.most_alive, len(line.canaries))

    def tell(self, *, ending: bool) -> None:
        step, lines = self._clock.step, list(self._lines.values())
        training_size = max((line.size for line in lines if line.used), default=0)
        self.pending = False
        for line in lines:
            if line.told is None and line.used:
                continue
            if step < line.since + PATIENCE and not ending:
                self.pending = True
            elif line.told != (state := (line.most_alive, line.cost, line.used)):
                line.told, batch = state, line.batch
                self._bus.publish(
                    UnusedGraphs(
                        batch.model.name,
                        batch.stack,
                        batch.mode.training,
                        line.calls,
                        line.most_alive,
                        line.cost,
                        training_size,
                        line.used,
                        line.holder,
                        line.files,
                    )
                )
            self.pending |= not line.used and bool(line.canaries)

    def _find_holder(self, line: _Line) -> None:
        taken = self._take_census()
        if taken is not None:
            counts = [(holder.graphs.evaluations, holder) for holder in taken.holders if holder.graphs]
            count, holder = max(counts, key=lambda pair: pair[0], default=(0, None))
            line.holder, line.files = holder if count > 1 else None, taken.files


def _saved_input(nodes: list[Any], batch: Batch) -> int:
    """The bytes of the call's first input, if the graph holds it. It is known by its size, as it may be reshaped."""
    elements = math.prod(batch.shape)
    behind = itertools.islice(heap_scan.oldest_first(nodes, set()), heap_scan.MAX_NODES)
    saved = (tensor for node, _, _ in behind for tensor in saved_tensors.everything_saved(node))
    dense = (tensor for tensor in saved if address_of(tensor) is not None and not tensor.requires_grad)
    return next((elements * tensor.element_size() for tensor in dense if tensor.numel() == elements), 0)


def _follow(line: _Line, nodes: list[Any]) -> None:
    canary, sequence, canaries = _Canary(line), nodes[0]._sequence_nr(), line.canaries
    if sequence not in canaries:  # A model may return a tensor that it has cached.
        canaries[sequence] = weakref.ref(canary, lambda _: canaries.pop(sequence, None))
        for node in nodes:
            node.register_prehook(canary)
