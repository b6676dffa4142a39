"""Follow the graphs of a few losses, to notice a leak whose holder no census can reach."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

from gradsleuth.capture.memory.cycles import LINGER, Canary
from gradsleuth.facts.retention import HeapScan, UnreachedGraphs
from gradsleuth.facts.subjects import Site

FEWEST = 10  # Losses: those of the first eight steps, and of two censuses. The next census is at step 31.
MOST = 64


class LossGraphs:
    def __init__(self) -> None:
        self._links: dict[int, weakref.ref[Canary]] = {}
        self._site: Site | None = None
        self._nodes = 0
        self._told = self._over = False

    def follow(self, step: int, nodes: Sequence[Any], site: Site | None) -> None:
        """`nodes` starts with the loss's own. Following ends for good as soon as one graph has been freed."""
        if nodes and not self._over and len(self._links) < MOST and type(nodes[0]).__name__ != "AccumulateGrad":
            self._links[step] = weakref.ref(Canary.of(nodes[0]))
            self._site, self._nodes = self._site or site, len(nodes)
            self._over = any(link() is None for link in self._links.values())

    def verdict(self, scan: HeapScan) -> UnreachedGraphs | None:
        alive = {id(link()) for step, link in self._links.items() if step < scan.step - LINGER}
        claimed = any(holder.graphs is not None and holder.graphs.steps > LINGER + 1 for holder in scan.holders)
        self._over |= claimed or id(None) in alive
        if self._over and self._told:
            self._told = False
            return UnreachedGraphs(self._site, 0, self._nodes)
        if self._over or len(alive) < FEWEST:
            return None
        self._told = True
        return UnreachedGraphs(self._site, len(alive), self._nodes)
