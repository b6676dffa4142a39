"""Track the graphs that model calls build, until a backward pass shows that the calling line is used for training."""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from gradsleuth._weak import removed_with
from gradsleuth.capture.control.bus import EventBus
from gradsleuth.capture.core import module_inspection, values
from gradsleuth.capture.core.step_clock import StepClock
from gradsleuth.capture.memory import heap_scan
from gradsleuth.capture.memory.history import address_of, node_of
from gradsleuth.capture.tape import graph, saved_tensors
from gradsleuth.facts.data.batches import Batch
from gradsleuth.facts.memory.retention import NODE_BYTES, HeapScan, Holder, UnusedGraphs
from gradsleuth.facts.subjects import Site

MAX_LINES = 32
MAX_ALIVE = 512  # At most this many graphs from one line are tracked at once.
MIN_PILED_UP = 4  # The holder is searched for once this many graphs are alive at once. Rebinding a variable keeps two.
WAIT_STEPS = 3  # A graph may wait this many steps for its backward pass, as an actor's and a critic's are used in turn.


@dataclass
class _Line:
    """The calls of a model from one line, in either training or evaluation mode."""

    batch: Batch
    first_step: int
    calls: int = 0
    most_alive: int = 0
    size: int = 0
    """The bytes of one graph, without the model's input, which is alive in any case."""
    input_size: int = 0
    inputs_vary: bool = False
    used: bool = False
    published: tuple[int, int, bool] | None = None
    sentinels: dict[int, weakref.ref[_SentinelHook]] = field(default_factory=dict)
    """The sentinel of each live graph, by the sequence number of its output's node."""
    holder: Holder | None = None
    files: tuple[str, ...] = ()

    @property
    def cost(self) -> int:
        """The bytes that one graph keeps alive. Graphs that pile up also keep their inputs, if those vary."""
        return self.size + self.input_size * (self.inputs_vary and self.most_alive >= MIN_PILED_UP)


class _SentinelHook:
    """A hook on a graph node. It lives as long as the node, and is called if a gradient reaches the node."""

    def __init__(self, line: _Line) -> None:
        self._line = line

    def __call__(self, gradients: object) -> None:
        self._line.used = True


class UnusedGraphFinder:
    def __init__(self, clock: StepClock, bus: EventBus, scan_heap: Callable[[], HeapScan | None]) -> None:
        self.pending = False
        """The latest figures of some line have not been published yet."""
        self._clock, self._bus, self._scan_heap = clock, bus, scan_heap
        self._lines: dict[tuple[tuple[Site, ...], bool], _Line] = {}

    def sequences(self) -> set[int]:
        """Return the sequence numbers of the live graphs that no backward pass has used."""
        return {sequence for line in self._lines.values() if not line.used for sequence in list(line.sentinels)}

    def on_model_result(self, batch: Batch, result: object) -> None:
        key = (batch.stack, batch.mode.training)
        line = self._lines.get(key)
        # A new line whose input has a graph is used exactly when that graph is, so it is not tracked. A known line
        # stays tracked, since its input may be its own earlier result.
        input_has_graph = batch.digest is None and bool(batch.tensors)
        skipped = (input_has_graph or len(self._lines) >= MAX_LINES) if line is None else line.used
        if skipped or not graph.may_hook():
            return
        with values.unobserved():
            nodes = [node for node in map(node_of, module_inspection.tensors_of(result)) if node is not None]
            if not nodes:
                return
            line = self._lines.setdefault(key, _Line(batch, batch.step))
            if not line.calls or (not input_has_graph and batch.shape[:1] > line.batch.shape[:1]):
                count, saved = heap_scan.graph_size(nodes)
                line.input_size = min(_saved_input(nodes, batch), saved)
                line.batch, line.size = batch, saved - line.input_size + count * NODE_BYTES
        line.inputs_vary |= batch.digest is None or batch.digest != line.batch.digest
        line.calls, self.pending = line.calls + 1, True
        if len(line.sentinels) == MIN_PILED_UP > line.most_alive - 1:
            self._find_holder(line)
        if len(line.sentinels) < MAX_ALIVE:
            _track(line, nodes)
        line.most_alive = max(line.most_alive, len(line.sentinels))

    def publish(self, *, ending: bool) -> None:
        """Publish the figures of each line for which they have changed."""
        step, lines = self._clock.step, list(self._lines.values())
        training_size = max((line.size for line in lines if line.used), default=0)
        self.pending = False
        for line in lines:
            if line.published is None and line.used:
                continue
            if step < line.first_step + WAIT_STEPS and not ending:
                self.pending = True
            elif line.published != (state := (line.most_alive, line.cost, line.used)):
                line.published, batch = state, line.batch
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
            self.pending |= not line.used and bool(line.sentinels)

    def _find_holder(self, line: _Line) -> None:
        scan = self._scan_heap()
        if scan is not None:
            counts = [(holder.graphs.evaluations, holder) for holder in scan.holders if holder.graphs]
            count, holder = max(counts, key=lambda pair: pair[0], default=(0, None))
            line.holder, line.files = holder if count > 1 else None, scan.files


def _saved_input(nodes: list[Any], batch: Batch) -> int:
    """Return the bytes of the call's first input if the graph holds it. Its size identifies it even if reshaped."""
    elements = math.prod(batch.shape)
    behind = itertools.islice(heap_scan.oldest_first(nodes, set()), heap_scan.MAX_NODES)
    saved = (tensor for node, _, _ in behind for tensor in saved_tensors.everything_saved(node))
    dense = (tensor for tensor in saved if address_of(tensor) is not None and not tensor.requires_grad)
    return next((elements * tensor.element_size() for tensor in dense if tensor.numel() == elements), 0)


def _track(line: _Line, nodes: list[Any]) -> None:
    sentinel, sequence, sentinels = _SentinelHook(line), nodes[0]._sequence_nr(), line.sentinels
    if sequence not in sentinels:  # A model may return a tensor that it has cached.
        sentinels[sequence] = removed_with(sentinel, sentinels, sequence)
        for node in nodes:
            node.register_prehook(sentinel)
