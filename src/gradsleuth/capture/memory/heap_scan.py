"""Count the tensors and graphs that the program's variables hold, grouped by the path that leads to them."""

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
from gradsleuth.facts.memory.retention import Graphs, Holder
from gradsleuth.facts.subjects import Site

LONG_RUN_STEPS = 3_000  # From this step on, a scan walks a tenth as many nodes for each holder.
MAX_NODES = 4_000  # At most this many nodes are walked for one holder, which takes about 40 ms.
MAX_TOTAL_NODES = 12_000  # Once a scan has walked this many nodes, each further holder gets only a short walk.
MAX_HOLDERS = 48  # Holders with graphs are reported first, and then the largest ones.
# A view is small if it covers at most this share of its storage. Slicing off a margin, or one of a few heads,
# wastes too little to matter.
SMALL_VIEW = 0.25
OLD_STEPS = 3  # A graph that is older than this many steps is not just waiting for its turn.
MIN_HOLDER_BYTES = 16 << 10  # A holder with fewer bytes than this and no graph is not reported.
THE_LOSS = "the loss"

_internals: Any = torch._C


@dataclass(slots=True)
class _Storage:
    size: int
    users: int
    """The number of tensors that use the storage, not counting the base that a view keeps alive."""
    views: dict[int, int] = field(default_factory=dict)
    """The bytes that each tensor found on the storage covers, by the tensor's identity."""

    @property
    def is_pinned(self) -> bool:
        """Whether only small views keep the storage alive."""
        return self.users <= len(self.views) and sum(self.views.values()) <= SMALL_VIEW * self.size


@dataclass(slots=True)
class _Place:
    """The tensors whose paths have the same pattern."""

    first: heap.HeapObject
    tensors: float = 0.0
    storages: dict[int, float] = field(default_factory=dict)
    """The `HeapObject.weight` of each storage, by address."""
    heads: dict[Any, float] = field(default_factory=dict)
    """The `HeapObject.weight` of each of the tensors' graph nodes."""


class HeapScanner:
    """One heap scan. It holds the program's objects, so drop it promptly. Use it inside `values.unobserved`."""

    def __init__(self, history: GraphHistory, roots: Sequence[Any], unused: Collection[int]) -> None:
        internals.require("memory")
        self.walk = heap.HeapWalk()
        self.storages: dict[int, _Storage] = {}
        self.saved: set[int] = set()
        """The addresses of the storages that reachable graphs have saved."""
        self._history, self._unused = history, unused
        self._places: dict[str, _Place] = {}
        self._nodes: set[Any] = set()
        self._roots = [root for root in roots if isinstance(root, Tensor)]
        loss = [heap.HeapObject(root, THE_LOSS, THE_LOSS, None) for root in self._roots]
        for found in self.walk.objects(heap.variable_roots(sys._getframe(1)) + loss):
            if (tensor := _tensor_under(found.thing)) is not None:
                self._add(found, tensor)

    def holders(self) -> list[Holder]:
        """Return the holders that are worth reporting.

        A node counts for the first holder to reach it, so a list precedes a single tensor, and a state its loss.
        """

        def precedence(place: _Place) -> tuple[int, int]:
            steps = {self._history.step_of(node._sequence_nr()) for node in place.heads}
            return -len(steps), max((node._sequence_nr() for node in place.heads), default=0)

        found = [self._holder(place) for place in sorted(self._places.values(), key=precedence)]
        found = [holder for holder in found if holder.graphs or holder.size >= MIN_HOLDER_BYTES]
        found.sort(key=lambda holder: (-(holder.graphs.steps if holder.graphs else 0), -holder.size))
        return found[:MAX_HOLDERS]

    def awaited(self) -> frozenset[str]:
        """Return the patterns of the places whose old graphs the latest backward pass went through."""
        history = self._history
        old = {sequence for sequence in self._backpropagated if history.step_of(sequence) < history.step - OLD_STEPS}
        places = [(pattern, place) for pattern, place in self._places.items() if old and place.heads][:MAX_HOLDERS]
        behind = ((pattern, itertools.islice(oldest_first(place.heads, set()), MAX_NODES)) for pattern, place in places)
        return frozenset(pattern for pattern, nodes in behind if any(sequence in old for _, sequence, _ in nodes))

    @property
    def visits(self) -> int:
        return heap.MAX_OBJECTS - self.walk.remaining + len(self._nodes)

    def _add(self, found: heap.HeapObject, tensor: Tensor) -> None:
        address = address_of(tensor)
        if address is not None:
            if address not in self.storages:
                # The storage's own Python object accounts for one use.
                users = _internals._storage_Use_Count(address) - 1 - (tensor._base is not None)
                storage = tensor.untyped_storage()
                # A storage that is borrowed from NumPy or a file spans memory that it does not own.
                owned = storage.resizable() or found.thing is not tensor
                self.storages[address] = _Storage(storage.nbytes() if owned else _covered_bytes(tensor), users)
            covered = _covered_bytes(tensor) if found.thing is tensor else found.thing.nbytes
            self.storages[address].views[id(tensor)] = covered
        if isinstance(tensor, nn.Parameter) and node_of(tensor) is None:
            return
        place = self._places.get(found.pattern) or self._places.setdefault(found.pattern, _Place(found))
        place.tensors += found.weight
        if address is not None:
            place.storages[address] = 1.0 if address in place.storages else found.weight
        if (node := node_of(tensor)) is not None:
            if not place.heads:
                place.first = found
            place.heads[node] = found.weight

    def _holder(self, place: _Place) -> Holder:
        first, storages, records = place.first, self.storages, self._history.storages
        sites = [self._history.site_of(node) for node in place.heads]
        sites = sites if any(sites) else [records[address].site for address in place.storages if address in records]
        containers = (first.pattern.partition("[")[0], first.pattern.rpartition("[")[0])
        holder = Holder(
            first.pattern,
            first.path,
            tuple(sorted({name for each in containers for name in self.walk.aliases.get(each, ())})),
            first.scope,
            first.capacity,
            first.keyed,
            round(place.tensors),
            round(sum(storages[address].size * weight for address, weight in place.storages.items())),
            _most_common(sites),
            self._graphs(place) if place.heads else None,
        )
        pinned = [(storages[address], weight) for address, weight in place.storages.items()]
        pinned = [(storage, weight) for storage, weight in pinned if storage.is_pinned]
        holder.pinned = round(sum(weight for _, weight in pinned))
        holder.pinned_size = round(sum(storage.size * weight for storage, weight in pinned))
        holder.viewed_size = round(sum(sum(storage.views.values()) * weight for storage, weight in pinned))
        return holder

    def _graphs(self, place: _Place) -> Graphs | None:
        history = self._history
        nodes, saved = collections.Counter[int](), collections.Counter[int]()
        chain_sites: list[Site | None] = []
        # Each scan exposes more nodes of a growing chain to Python, and too many overflow the stack when the chain is
        # freed (see `graph.MAX_DEPTH`).
        max_nodes = MAX_NODES if history.step < LONG_RUN_STEPS else MAX_NODES // 10
        evaluations, limit = 0, min(max_nodes, max(MAX_TOTAL_NODES - len(self._nodes), MAX_NODES // 20))
        walked = list(itertools.islice(oldest_first(place.heads, self._nodes), limit))
        several = len({history.step_of(sequence) for _, sequence, _ in walked}) > 1
        for node, sequence, parents in walked:
            step = history.step_of(sequence)
            nodes[step] += 1
            saved[step] += self._newly_saved(node) if several else 0
            evaluations += sequence in self._unused
            if parents and history.step_of(min(parents)) < step:
                chain_sites.append(history.site_of(node))
        if not nodes:
            return None
        whole, oldest = nodes.total() < limit, min(nodes)
        heads = {history.step_of(node._sequence_nr()) for node in place.heads}
        weight = sum(place.heads.values()) / len(place.heads)
        chained = len(nodes) > 2 * len(heads) + 1
        steps = len(nodes) if whole or chained else len(heads)
        steps = steps if chained else min(round(steps * weight), history.step - oldest + 1)
        node_count, saved_size = (
            round(counter.total() * (1 if chained else weight)) if whole else max(counter.values()) * steps
            for counter in (nodes, saved)
        )
        since = oldest if (whole or not chained) and (oldest > history.first or not history.first) else None
        updates, chain_site = history.updates_by(history.step) - history.updates_by(oldest), _most_common(chain_sites)
        backpropagated = chained and 2 * len(self._backpropagated_steps & nodes.keys()) > len(nodes)
        return Graphs(steps, since, updates, node_count, saved_size, chained, chain_site, backpropagated, evaluations)

    @functools.cached_property
    def _backpropagated(self) -> set[int]:
        """The sequence numbers of the nodes that the latest backward pass went through."""
        behind = itertools.islice(oldest_first(filter(None, map(node_of, self._roots)), set()), MAX_NODES)
        return {sequence for _, sequence, _ in behind}

    @functools.cached_property
    def _backpropagated_steps(self) -> set[int]:
        return set(map(self._history.step_of, self._backpropagated))

    def _newly_saved(self, node: Any) -> int:
        size = 0
        for tensor in saved_tensors.everything_saved(node):
            address = address_of(tensor)
            if address is not None and address not in self.storages and address not in self.saved:
                self.saved.add(address)
                size += tensor.untyped_storage().nbytes()
        return size


def oldest_first(heads: Iterable[Any], seen: set[Any]) -> Iterable[tuple[Any, int, list[int]]]:
    """Yield each node behind `heads`, with its sequence number and those of its parents.

    Taking the oldest node first soon reaches the far end of a chain.
    """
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
    """Return the number of nodes behind `heads`, and the bytes that they have saved apart from parameters."""
    sizes: dict[int | None, int] = {}
    nodes = 0
    for node, _, _ in itertools.islice(oldest_first(heads, set()), MAX_NODES):
        nodes += 1
        for tensor in saved_tensors.everything_saved(node):
            address = address_of(tensor)
            if address is not None and not isinstance(tensor if tensor._base is None else tensor._base, nn.Parameter):
                # A batch may be a slice of the whole dataset.
                sizes[address] = max(_covered_bytes(tensor), sizes.get(address, 0))
    return nodes, sum(sizes.values())


def _tensor_under(thing: Any) -> Tensor | None:
    """Return `thing` if it is a tensor, or the tensor whose memory it shares if it is a NumPy array."""
    while type(thing).__name__ == "ndarray":
        thing = thing.base
    return thing if issubclass(type(thing), Tensor) else None


def _covered_bytes(tensor: Tensor) -> int:
    return min(tensor.numel() * tensor.element_size(), tensor.untyped_storage().nbytes())


def _most_common(sites: Iterable[Site | None]) -> Site | None:
    counts = collections.Counter(site for site in sites if site is not None)
    return counts.most_common(1)[0][0] if counts else None
