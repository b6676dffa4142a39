"""Count the tensors and graphs that the program's variables hold, place by place."""

from __future__ import annotations

import collections
import functools
import heapq
import itertools
import sys
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from gradsleuth.capture.core import internals
from gradsleuth.capture.memory import heap
from gradsleuth.capture.memory.history import GraphHistory, address_of, node_of
from gradsleuth.capture.tape import saved_tensors
from gradsleuth.facts.retention import Graphs, Holder
from gradsleuth.facts.subjects import Site

LONG_RUN = 3_000  # Steps.
MAX_NODES = 4_000  # Walked behind one holder, in about 40 ms.
ALL_NODES = 12_000
MAX_HOLDERS = 48  # Reported: those with graphs, then the largest.
SMALL_VIEW = 0.25  # Of its storage. Slicing off a margin or one of a few heads wastes too little to matter.
FEW_BYTES = 16 << 10  # A holder with less, and no graph, is not reported.
THE_LOSS = "the loss"

_internals: Any = torch._C


@dataclass(slots=True)
class _Memory:
    """One storage."""

    size: int
    users: int
    """The tensors on it, less the base that a view keeps."""
    views: dict[int, int] = field(default_factory=dict)
    """The bytes that each tensor found on it covers."""

    @property
    def is_pinned(self) -> bool:
        return self.users <= len(self.views) and sum(self.views.values()) <= SMALL_VIEW * self.size


@dataclass(slots=True)
class _Place:
    first: heap.HeapObject
    tensors: float = 0.0
    storages: dict[int, float] = field(default_factory=dict)
    """With the weight of each."""
    heads: dict[Any, float] = field(default_factory=dict)


class HeapScanner:
    """One census. It holds the program's objects, so drop it at once. Use it inside `values.unobserved`."""

    def __init__(self, timeline: GraphHistory, roots: Sequence[Any], idle: Collection[int]) -> None:
        internals.require("memory")
        self.walk = heap.HeapWalk()
        self.memories: dict[int, _Memory] = {}
        self.saved: set[int] = set()
        """The storages that reachable graphs have saved."""
        self._timeline, self._idle = timeline, idle
        self._places: dict[str, _Place] = {}
        self._nodes: set[Any] = set()
        self._roots = [root for root in roots if isinstance(root, Tensor)]
        loss = [heap.HeapObject(root, THE_LOSS, THE_LOSS, None) for root in self._roots]
        for found in self.walk.objects(heap.variables(sys._getframe(1)) + loss):
            if issubclass(type(found.thing), Tensor):
                self._add(found, found.thing)
            elif (tensor := _tensor_under(found.thing)) is not None:
                self._add(found, tensor)

    def holders(self) -> list[Holder]:
        """A node counts for the first to reach it: a list before a single tensor, and a state before its loss."""

        def precedence(place: _Place) -> tuple[int, int]:
            steps = {self._timeline.step_of(node._sequence_nr()) for node in place.heads}
            return -len(steps), max((node._sequence_nr() for node in place.heads), default=0)

        found = [self._holder(place) for place in sorted(self._places.values(), key=precedence)]
        found = [holder for holder in found if holder.graphs or holder.size >= FEW_BYTES]
        found.sort(key=lambda holder: (-(holder.graphs.steps if holder.graphs else 0), -holder.size))
        return found[:MAX_HOLDERS]

    @property
    def visits(self) -> int:
        return heap.MAX_OBJECTS - self.walk.left + len(self._nodes)

    def _add(self, found: heap.HeapObject, tensor: Tensor) -> None:
        address = address_of(tensor)
        if address is not None:
            if address not in self.memories:
                # One use is the storage's Python object.
                users = _internals._storage_Use_Count(address) - 1 - (tensor._base is not None)
                storage = tensor.untyped_storage()
                # One that is borrowed from NumPy or a file spans memory which is not its own.
                owned = storage.resizable() or found.thing is not tensor
                self.memories[address] = _Memory(storage.nbytes() if owned else _covered(tensor), users)
            self.memories[address].views[id(tensor)] = _covered(tensor) if found.thing is tensor else found.thing.nbytes
        if isinstance(tensor, nn.Parameter) and node_of(tensor) is None:
            return
        place = self._places.get(found.pattern) or self._places.setdefault(found.pattern, _Place(found))
        place.tensors += found.weight
        if address is not None:
            place.storages[address] = 1.0 if address in place.storages else found.weight
        node = node_of(tensor)
        if node is not None:
            if not place.heads:
                place.first = found
            place.heads[node] = found.weight

    def _holder(self, place: _Place) -> Holder:
        first, memories, births = place.first, self.memories, self._timeline.births
        sites = [self._timeline.site_of(node) for node in place.heads]
        sites = sites if any(sites) else [births[address].site for address in place.storages if address in births]
        containers = (first.pattern, first.pattern.partition("[")[0], first.pattern.rpartition("[")[0])
        holder = Holder(
            first.pattern,
            first.path,
            tuple(sorted({name for each in containers[1:] for name in self.walk.aliases.get(each, ())})),
            first.scope,
            first.capacity,
            first.keyed,
            round(place.tensors),
            round(sum(memories[address].size * weight for address, weight in place.storages.items())),
            _commonest(sites),
            self._graphs(place) if place.heads else None,
        )
        pinned = [(memories[address], weight) for address, weight in place.storages.items()]
        pinned = [(memory, weight) for memory, weight in pinned if memory.is_pinned]
        holder.pinned = round(sum(weight for _, weight in pinned))
        holder.pinned_size = round(sum(memory.size * weight for memory, weight in pinned))
        holder.viewed_size = round(sum(sum(memory.views.values()) * weight for memory, weight in pinned))
        return holder

    def _graphs(self, place: _Place) -> Graphs | None:
        timeline = self._timeline
        nodes, saved = collections.Counter[int](), collections.Counter[int]()
        joints: list[Site | None] = []
        # Censuses add up along a growing chain, and it must not be seen deeper than `graph.MOST_DEPTH` explains.
        most = MAX_NODES if self._timeline.step < LONG_RUN else MAX_NODES // 10
        evaluations, limit = 0, min(most, max(ALL_NODES - len(self._nodes), MAX_NODES // 20))
        walked = list(itertools.islice(oldest_first(place.heads, self._nodes), limit))
        several = len({timeline.step_of(sequence) for _, sequence, _ in walked}) > 1
        for node, sequence, parents in walked:
            step = timeline.step_of(sequence)
            nodes[step] += 1
            saved[step] += self._newly_saved(node) if several else 0
            evaluations += sequence in self._idle
            if parents and timeline.step_of(min(parents)) < step:
                joints.append(timeline.site_of(node))
        if not nodes:
            return None
        whole, oldest = nodes.total() < limit, min(nodes)
        heads = {timeline.step_of(node._sequence_nr()) for node in place.heads}
        weight = sum(place.heads.values()) / len(place.heads)
        chained = len(nodes) > 2 * len(heads) + 1
        steps = len(nodes) if whole or chained else len(heads)
        steps = steps if chained else min(round(steps * weight), timeline.step - oldest + 1)
        totals = [
            round(tally.total() * (1 if chained else weight)) if whole else max(tally.values()) * steps
            for tally in (nodes, saved)
        ]
        return Graphs(
            steps,
            oldest if (whole or not chained) and (oldest > timeline.first or not timeline.first) else None,
            timeline.updates_by(timeline.step) - timeline.updates_by(oldest),
            totals[0],
            totals[1],
            chained,
            _commonest(joints),
            chained and 2 * len(self._trained & nodes.keys()) > len(nodes),
            evaluations,
        )

    @functools.cached_property
    def _trained(self) -> set[int]:
        """The steps that the latest pass went through."""
        behind = itertools.islice(oldest_first(filter(None, map(node_of, self._roots)), set()), MAX_NODES)
        return {self._timeline.step_of(sequence) for _, sequence, _ in behind}

    def _newly_saved(self, node: Any) -> int:
        size = 0
        for tensor in saved_tensors.everything_saved(node):
            address = address_of(tensor)
            if address is not None and address not in self.memories and address not in self.saved:
                self.saved.add(address)
                size += tensor.untyped_storage().nbytes()
        return size


def oldest_first(heads: Iterable[Any], seen: set[Any]) -> Iterable[tuple[Any, int, list[int]]]:
    """The nodes behind these, each with its number and its parents'. This order soon gets to a chain's far end."""
    order = itertools.count()
    queue = sorted((node._sequence_nr(), next(order), node) for node in heads)
    while queue:
        sequence, _, node = heapq.heappop(queue)
        if node in seen:
            continue
        seen.add(node)
        parents = [each for each, _ in node.next_functions if each is not None and not hasattr(each, "variable")]
        numbers = [parent._sequence_nr() for parent in parents]
        for number, parent in zip(numbers, parents, strict=True):
            heapq.heappush(queue, (number, next(order), parent))
        yield node, sequence, numbers


def graph_size(heads: Iterable[Any]) -> tuple[int, int]:
    """The nodes behind these, and the bytes that they have saved besides parameters."""
    sizes: dict[int | None, int] = {}
    nodes = 0
    for node, _, _ in itertools.islice(oldest_first(heads, set()), MAX_NODES):
        nodes += 1
        for tensor in saved_tensors.everything_saved(node):
            address = address_of(tensor)
            if address is not None and not isinstance(tensor if tensor._base is None else tensor._base, nn.Parameter):
                # A batch may be a slice of the whole dataset.
                sizes[address] = max(_covered(tensor), sizes.get(address, 0))
    return nodes, sum(sizes.values())


def _tensor_under(array: Any) -> Tensor | None:
    """The tensor whose memory a NumPy array, or a slice of one, shares."""
    while type(array).__name__ == "ndarray":
        array = array.base
    return array if issubclass(type(array), Tensor) else None


def _covered(tensor: Tensor) -> int:
    return min(tensor.numel() * tensor.element_size(), tensor.untyped_storage().nbytes())


def _commonest(sites: Iterable[Site | None]) -> Site | None:
    counts = collections.Counter(site for site in sites if site is not None)
    return counts.most_common(1)[0][0] if counts else None
