"""Find tensors that keep themselves alive: through their gradient, through a `ctx`, or in a ring of objects."""

from __future__ import annotations

import collections
import gc
import types
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from gradsleuth.capture.control.bus import EventBus
from gradsleuth.capture.core import module_inspection, values
from gradsleuth.capture.core.frames import definition
from gradsleuth.capture.core.step_clock import StepClock
from gradsleuth.capture.memory import heap, heap_scan
from gradsleuth.capture.memory.history import GraphHistory, address_of, node_of
from gradsleuth.capture.model.registry import ParameterRegistry
from gradsleuth.capture.tape import graph
from gradsleuth.facts.retention import NODE_BYTES, CycleKind, Cycles
from gradsleuth.facts.subjects import Site

PASSES = 48  # Examined after a knot is first seen.
MAX_LEAVES = 8  # Examined in one pass.
LINGER = 2  # Steps that the program's own variables may keep a tensor for.
FEWEST = 3  # From different steps, alive at once and older than that.
MAX_SCANS = 3  # Of all the garbage collector's objects, which takes about 0.1 s for each link followed.
LARGE_BYTES = 128 << 10  # A smaller stray is not worth a scan.
LONGEST_RING = 6

_Key = tuple[CycleKind, Site | None, tuple[str, ...]]


class Canary:
    """Kept in a node's metadata, it lives as long as the node."""

    @classmethod
    def of(cls, node: Any) -> Canary:
        canary: Canary = node.metadata.setdefault("gradsleuth", cls())
        return canary


@dataclass
class _Suspects:
    since: int
    size: int = 0
    """What the first step left."""
    made_at: Site | None = None
    links: dict[int, weakref.ref[Any]] = field(default_factory=dict)
    """One witness from each step."""


class CycleFinder:
    def __init__(self, clock: StepClock, bus: EventBus, registry: ParameterRegistry, timeline: GraphHistory) -> None:
        self.passes_wanted = 0
        self._clock, self._bus, self._registry, self._timeline = clock, bus, registry, timeline
        self._suspects: dict[_Key, _Suspects] = {}
        self._scanned: dict[Site | None, int] = {}
        self._scans = 0

    @property
    def found_any(self) -> bool:
        return bool(self._suspects)

    def examine(self, nodes: Sequence[Any], site: Site | None, *, created_graph: bool) -> None:
        """A pass over these nodes has returned. Call it inside `values.unobserved`."""
        self.passes_wanted = max(self.passes_wanted - 1, 0)
        for node in nodes:
            if isinstance(node, torch.autograd.function.BackwardCFunction):
                self._examine_context(node)
        leaves = [node.variable for node in nodes if created_graph and type(node).__name__ == "AccumulateGrad"]
        for leaf in sorted(leaves, key=lambda leaf: isinstance(leaf, nn.Parameter))[:MAX_LEAVES]:
            self._examine_gradient(leaf, site)

    def tell(self) -> None:
        step = self._clock.step
        for (kind, site, names), suspects in self._suspects.items():
            suspects.links = {born: link for born, link in suspects.links.items() if link() is not None}
            if len({id(link()) for born, link in suspects.links.items() if born < step - LINGER}) >= FEWEST:
                self._bus.publish(Cycles(kind, site, suspects.made_at, names, len(suspects.links), suspects.size))

    def _examine_context(self, node: Any) -> None:
        for name, kept in list(vars(node).items()):
            own = [tensor for tensor in module_inspection.tensors_of(kept) if node_of(tensor) is node]
            if own:
                key = (CycleKind.CONTEXT, definition(node._forward_cls.forward), (node._forward_cls.__name__, name))
                self._suspect(key, node, own[0], node)
                return

    def _examine_gradient(self, leaf: Tensor, site: Site | None) -> None:
        gradient = values.gradient_of(leaf)
        node = None if gradient is None else node_of(gradient)
        tracked = self._registry.find(leaf)
        if node is None or (tracked is not None and tracked.parameter.optimizers):
            return
        behind = graph.walk([graph.Edge(node)], heap_scan.MAX_NODES)
        if any(type(each).__name__ == "AccumulateGrad" and each.variable is leaf for each in behind):
            self._suspect((CycleKind.GRADIENT, site, ()), Canary.of(node), leaf, node)

    def _suspect(self, key: _Key, witness: object, tensor: Tensor, node: Any) -> None:
        if key not in self._suspects:
            if len(self._suspects) >= MAX_LEAVES:
                return
            self.passes_wanted, self._suspects[key] = PASSES, _Suspects(self._clock.step)
            nodes, saved = heap_scan.graph_size([node])
            self._suspects[key].size = saved + nodes * NODE_BYTES
        suspects = self._suspects[key]
        if suspects.since == self._clock.step:
            suspects.size += tensor.numel() * tensor.element_size()
        if key[0] is CycleKind.CONTEXT:
            suspects.made_at = suspects.made_at or self._timeline.site_of(node)
        if len(suspects.links) < 2 * PASSES:
            suspects.links.setdefault(self._clock.step, weakref.ref(witness))

    def look_for_rings(self, count: heap_scan.HeapScanner) -> list[Cycles]:
        """Storages of taped steps that are still alive, and that no variable leads to, are the suspicion."""
        strays: dict[Site | None, dict[int, int]] = collections.defaultdict(dict)
        for address, birth in list(self._timeline.births.items()):
            old = birth.step < self._clock.step - LINGER and birth.size >= LARGE_BYTES
            if old and address not in count.memories and address not in count.saved:
                strays[birth.site][birth.step] = address
        for site, addresses in strays.items():
            again = self._clock.step >= 4 * self._scanned.get(site, 0)
            if len(addresses) >= FEWEST and again and self._scans < MAX_SCANS and not self.found_any:
                self._scans, self._scanned[site] = self._scans + 1, self._clock.step
                return _scan(site, set(addresses.values()), count)
        return []


def _scan(site: Site | None, addresses: set[int], count: heap_scan.HeapScanner) -> list[Cycles]:
    """It only lists objects, and collects nothing."""
    lost = [each for each in gc.get_objects() if type(each) is Tensor and address_of(each) not in count.memories]
    first = next((tensor for tensor in lost if address_of(tensor) in addresses), None)
    if first is None:
        return []
    alike = {address_of(each) for each in lost if address_of(each) and each.shape == first.shape}
    size, chain = first.untyped_storage().nbytes(), [first]
    del lost, first
    links = _ring(chain, count.walk)
    return [Cycles(CycleKind.OBJECTS, site, site, links, len(alike), size)] if links else []


def _ring(owners: list[Any], walk: heap.HeapWalk) -> tuple[str, ...]:
    """The kinds of object that hold a tensor, if they hold each other and nothing else holds them."""
    known, closed = {id(owners[0])}, False
    for _ in range(LONGEST_RING):
        referrers = gc.get_referrers(*owners)
        referrers = [each for each in referrers if each is not owners and not _is_arguments(each, owners)]
        if any(id(each) in walk.seen or isinstance(each, types.ModuleType | type) for each in referrers):
            return ()
        new = [each for each in referrers if id(each) not in known]
        if not new:
            closed = len(referrers) > 0 and len(owners) > 1 and _holds_itself(owners)
            break
        known.update(map(id, new))
        owners += new
        del referrers, new
        if len(owners) > LONGEST_RING**2:
            break
    kinds = (each.__name__ if type(each) is types.FunctionType else type(each).__name__ for each in owners[1:])
    return tuple(dict.fromkeys(kind for kind in kinds if kind not in ("dict", "tuple", "cell"))) if closed else ()


def _is_arguments(thing: object, owners: list[Any]) -> bool:
    """The tuple that `get_referrers` was called with."""
    return type(thing) is tuple and len(thing) == len(owners) and thing[0] is owners[0] and thing[-1] is owners[-1]


def _holds_itself(owners: list[Any]) -> bool:
    """Every one of them is held by one of them, but perhaps the tensor."""
    held = {id(referent) for owner in owners for referent in gc.get_referents(owner)}
    return all(id(owner) in held for owner in owners)
