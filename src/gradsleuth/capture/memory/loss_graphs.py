"""Track the graphs of a few losses, to notice a leak whose holder no heap scan can reach."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

from gradsleuth.capture.memory.cycles import GRACE_STEPS, NodeSentinel
from gradsleuth.facts.memory.retention import HeapScan, UnreachedGraphs
from gradsleuth.facts.subjects import Site

MIN_LOSSES = 10  # These are the losses of the first eight steps and two heap scans. The next scan is at step 31.
MAX_LOSSES = 64


class LossGraphs:
    def __init__(self) -> None:
        self._sentinels: dict[int, weakref.ref[NodeSentinel]] = {}
        self._site: Site | None = None
        self._nodes = 0
        self._reported = self._ended = False

    def track(self, step: int, nodes: Sequence[Any], site: Site | None) -> None:
        """Track a loss, whose own node is the first of `nodes`. Tracking ends for good once a graph is freed."""
        has_room = not self._ended and len(self._sentinels) < MAX_LOSSES
        if has_room and nodes and type(nodes[0]).__name__ != "AccumulateGrad":
            self._sentinels[step] = weakref.ref(NodeSentinel.of(nodes[0]))
            self._site, self._nodes = self._site or site, len(nodes)
            self._ended = any(ref() is None for ref in self._sentinels.values())

    def check(self, scan: HeapScan) -> UnreachedGraphs | None:
        """Return a fact if the tracked graphs are alive with no known holder, or to withdraw an earlier one."""
        alive = {id(ref()) for step, ref in self._sentinels.items() if step < scan.step - GRACE_STEPS}
        has_holder = any(holder.graphs is not None and holder.graphs.steps > GRACE_STEPS + 1 for holder in scan.holders)
        self._ended |= has_holder or id(None) in alive
        if self._ended and self._reported:
            self._reported = False
            return UnreachedGraphs(self._site, 0, self._nodes)
        if self._ended or len(alive) < MIN_LOSSES:
            return None
        self._reported = True
        return UnreachedGraphs(self._site, len(alive), self._nodes)
