"""Find tensors that are kept alive by a reference cycle: through their gradient, a `ctx`, or Python objects."""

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
from gradsleuth.facts.memory.retention import NODE_BYTES, CycleKind, Cycles
from gradsleuth.facts.subjects import Site

FOLLOW_UP_PASSES = 48  # This many backward passes are examined after a possible cycle is first seen.
MAX_LEAVES = 8  # This caps both the leaves that are examined in one backward pass and the possible cycles.
GRACE_STEPS = 2  # The program's own variables may rightly keep a tensor for this many steps.
MIN_LEAKED_STEPS = 3  # A cycle is reported once objects from this many steps have outlived the grace period.
MAX_SCANS = 3  # A scan of all the garbage collector's objects takes about 0.1 s for each link that it follows.
LARGE_BYTES = 128 << 10  # An unreachable tensor that is smaller than this is not worth a scan.
MAX_CYCLE_LENGTH = 6  # The search for a cycle follows at most this many references back from a tensor.

_Key = tuple[CycleKind, Site | None, tuple[str, ...]]


class NodeSentinel:
    """A sentinel is stored in a graph node's metadata, so that a weak reference to it shows when the node is freed."""

    @classmethod
    def of(cls, node: Any) -> NodeSentinel:
        sentinel: NodeSentinel = node.metadata.setdefault("gradsleuth", cls())
        return sentinel


@dataclass
class _Suspects:
    """The objects that one possible cycle has left behind."""

    first_step: int
    size: int = 0
    """The bytes that the first step left behind."""
    made_at: Site | None = None
    witnesses: dict[int, weakref.ref[Any]] = field(default_factory=dict)
    """A weak reference to one object from each step, by step."""


class CycleFinder:
    def __init__(self, clock: StepClock, bus: EventBus, registry: ParameterRegistry, history: GraphHistory) -> None:
        self.passes_wanted = 0
        self._clock, self._bus, self._registry, self._history = clock, bus, registry, history
        self._suspects: dict[_Key, _Suspects] = {}
        self._scanned_at: dict[Site | None, int] = {}
        self._scans = 0

    @property
    def found_any(self) -> bool:
        return bool(self._suspects)

    def examine(self, nodes: Sequence[Any], site: Site | None, *, created_graph: bool) -> None:
        """Look for cycles in the nodes of a backward pass that has returned. Call this inside `values.unobserved`."""
        self.passes_wanted = max(self.passes_wanted - 1, 0)
        for node in nodes:
            if isinstance(node, torch.autograd.function.BackwardCFunction):
                self._examine_context(node)
        leaves = [node.variable for node in nodes if created_graph and type(node).__name__ == "AccumulateGrad"]
        for leaf in sorted(leaves, key=lambda leaf: isinstance(leaf, nn.Parameter))[:MAX_LEAVES]:
            self._examine_gradient(leaf, site)

    def publish(self) -> None:
        """Publish each possible cycle whose objects have piled up."""
        step = self._clock.step
        for (kind, site, names), suspects in self._suspects.items():
            suspects.witnesses = {at: ref for at, ref in suspects.witnesses.items() if ref() is not None}
            leaked = {id(ref()) for at, ref in suspects.witnesses.items() if at < step - GRACE_STEPS}
            if len(leaked) >= MIN_LEAKED_STEPS:
                self._bus.publish(Cycles(kind, site, suspects.made_at, names, len(suspects.witnesses), suspects.size))

    def _examine_context(self, node: Any) -> None:
        """Check whether a custom Function has stored its own output on `ctx`."""
        for name, kept in list(vars(node).items()):
            own = [tensor for tensor in module_inspection.tensors_of(kept) if node_of(tensor) is node]
            if own:
                key = (CycleKind.CONTEXT, definition(node._forward_cls.forward), (node._forward_cls.__name__, name))
                self._suspect(key, node, own[0], node)
                return

    def _examine_gradient(self, leaf: Tensor, site: Site | None) -> None:
        """Check whether the graph of a leaf's `.grad` leads back to the leaf."""
        gradient = values.gradient_of(leaf)
        node = None if gradient is None else node_of(gradient)
        tracked = self._registry.find(leaf)
        if node is None or (tracked is not None and tracked.parameter.optimizers):
            return
        behind = graph.walk([graph.Edge(node)], heap_scan.MAX_NODES)
        if any(type(each).__name__ == "AccumulateGrad" and each.variable is leaf for each in behind):
            self._suspect((CycleKind.GRADIENT, site, ()), NodeSentinel.of(node), leaf, node)

    def _suspect(self, key: _Key, witness: object, tensor: Tensor, node: Any) -> None:
        if key not in self._suspects:
            if len(self._suspects) >= MAX_LEAVES:
                return
            self.passes_wanted, self._suspects[key] = FOLLOW_UP_PASSES, _Suspects(self._clock.step)
            nodes, saved = heap_scan.graph_size([node])
            self._suspects[key].size = saved + nodes * NODE_BYTES
        suspects = self._suspects[key]
        if suspects.first_step == self._clock.step:
            suspects.size += tensor.numel() * tensor.element_size()
        if key[0] is CycleKind.CONTEXT:
            suspects.made_at = suspects.made_at or self._history.site_of(node)
        if len(suspects.witnesses) < 2 * FOLLOW_UP_PASSES:
            suspects.witnesses.setdefault(self._clock.step, weakref.ref(witness))

    def find_object_cycles(self, scanner: heap_scan.HeapScanner) -> list[Cycles]:
        """Return a cycle of Python objects, if storages from deep steps are alive but no variable leads to them."""
        unreachable: dict[Site | None, dict[int, int]] = collections.defaultdict(dict)
        for address, record in list(self._history.storages.items()):
            old = record.step < self._clock.step - GRACE_STEPS and record.size >= LARGE_BYTES
            if old and address not in scanner.storages and address not in scanner.saved:
                unreachable[record.site][record.step] = address
        for site, addresses in unreachable.items():
            is_due = self._clock.step >= 4 * self._scanned_at.get(site, 0)
            if len(addresses) >= MIN_LEAKED_STEPS and is_due and self._scans < MAX_SCANS and not self.found_any:
                self._scans, self._scanned_at[site] = self._scans + 1, self._clock.step
                return _scan(site, set(addresses.values()), scanner)
        return []


def _scan(site: Site | None, addresses: set[int], scanner: heap_scan.HeapScanner) -> list[Cycles]:
    """Return the cycle that holds a tensor at one of `addresses`. This lists objects, and collects no garbage."""
    unreachable = [t for t in gc.get_objects() if type(t) is Tensor and address_of(t) not in scanner.storages]
    first = next((tensor for tensor in unreachable if address_of(tensor) in addresses), None)
    if first is None:
        return []
    alike = {address_of(each) for each in unreachable if address_of(each) and each.shape == first.shape}
    size, chain = first.untyped_storage().nbytes(), [first]
    del unreachable, first
    names = _cycle_types(chain, scanner.walk)
    return [Cycles(CycleKind.OBJECTS, site, site, names, len(alike), size)] if names else []


def _cycle_types(owners: list[Any], walk: heap.HeapWalk) -> tuple[str, ...]:
    """Return the type names of the objects that hold `owners[0]`, if they hold each other and nothing else does."""
    known, closed = {id(owners[0])}, False
    for _ in range(MAX_CYCLE_LENGTH):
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
        if len(owners) > MAX_CYCLE_LENGTH**2:
            break
    kinds = (each.__name__ if type(each) is types.FunctionType else type(each).__name__ for each in owners[1:])
    return tuple(dict.fromkeys(kind for kind in kinds if kind not in ("dict", "tuple", "cell"))) if closed else ()


def _is_arguments(thing: object, owners: list[Any]) -> bool:
    """Return whether `thing` is the tuple of arguments that `gc.get_referrers` was called with."""
    return type(thing) is tuple and len(thing) == len(owners) and thing[0] is owners[0] and thing[-1] is owners[-1]


def _holds_itself(owners: list[Any]) -> bool:
    """Return whether each of `owners` is referred to by one of them."""
    held = {id(referent) for owner in owners for referent in gc.get_referents(owner)}
    return all(id(owner) in held for owner in owners)
