"""Schedule the heap scans and the other searches for tensors and graphs that outlive their step."""

from __future__ import annotations

import collections
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from gradsleuth.capture.control.bus import EventBus
from gradsleuth.capture.control.call_cache import CallCache
from gradsleuth.capture.control.hooks import LoopHooks
from gradsleuth.capture.core import values
from gradsleuth.capture.core.boundary import ErrorBoundary
from gradsleuth.capture.core.budget import Budget, Work
from gradsleuth.capture.core.frames import user_site
from gradsleuth.capture.core.patches import Patches
from gradsleuth.capture.core.step_clock import StepClock
from gradsleuth.capture.memory.cycles import CycleFinder
from gradsleuth.capture.memory.heap_scan import MAX_NODES, OLD_STEPS, HeapScanner
from gradsleuth.capture.memory.history import GraphHistory, PassRecord
from gradsleuth.capture.memory.loss_graphs import LossGraphs
from gradsleuth.capture.memory.unused_graphs import UnusedGraphFinder
from gradsleuth.capture.model.registry import ParameterRegistry
from gradsleuth.capture.tape import graph
from gradsleuth.facts.data.batches import Batch
from gradsleuth.facts.loop import Backward
from gradsleuth.facts.memory.retention import GraphsAwaited, HeapScan, ScanMoment
from gradsleuth.facts.subjects import Site

FIRST_SCAN_STEP = 5  # By this step, optimizers and caches have filled.
SPACING = 1.5  # This is the ratio of one scan's step to the one before, so no round number of steps lies between two.
CLOSE_SPACING = 1.12  # This ratio applies while something grows, so that the end of an epoch is not missed.
GUARANTEED_STEPS = 20  # Up to this step, scans run whatever they cost. That is four, or six while something grows.
# This is the measured time to visit one object or node. Counting visits, unlike timing them, gives every run the
# same findings.
VISIT_SECONDS = 15e-6
# The graphs of this many first passes are walked, since a graph that is used twice mostly shows there.
WALKED_PASSES = 8
MIN_CALLS = 8  # This many model calls from one line with no backward pass between them count as an inference loop.
MAX_LINES = 16
SELDOM_PASSES = 8  # A line seldom runs backward if it is behind none of this many passes before.
MAX_SELDOM_SCANS = 8  # This many such passes get a scan, to see whether the graphs that are kept were kept for them.


class Retention:
    def __init__(
        self,
        clock: StepClock,
        bus: EventBus,
        hooks: LoopHooks,
        cache: CallCache,
        registry: ParameterRegistry,
        boundary: ErrorBoundary,
    ) -> None:
        self.history = GraphHistory()
        self._clock, self._bus, self._hooks, self._cache, self._boundary = clock, bus, hooks, cache, boundary
        self._unused = UnusedGraphFinder(clock, bus, self._scan_between_passes)
        self._cycles = CycleFinder(clock, bus, registry, self.history)
        self._losses = LossGraphs()
        self._budget = Budget(Work.HEAP_SCANS)
        self._next_scan = FIRST_SCAN_STEP
        self._site: Site | None = None
        self._growing = False
        """Whether the latest scheduled scan found the graphs of several steps in one place."""
        self._seldom_scans = 0
        self._passes = self._create_graph_passes = self.model_calls = 0
        self._streaks = collections.Counter[tuple[Site, ...]]()
        """The number of model calls from each line since the latest backward pass."""
        self._scan_at_streak: dict[tuple[Site, ...], int] = {}
        """The count of such calls at which each line next causes a scan. It is 0 once the line needs no more scans."""

    def install(self, patches: Patches) -> None:
        self._clock.wake_ups.append(self._wake_up_step)
        self._cache.on_pass = self._note_repeated_call
        self._hooks.inspectors.append(functools.partial(self._boundary.run, self.history.inspect))
        self._hooks.after_model_call.append(functools.partial(self._boundary.run, self._on_model_result))
        patches.on_undo(self.history.storages.clear)

    def finish(self) -> None:
        self._boundary.run(self._finish)

    def _finish(self) -> None:
        if self._clock.step or self.model_calls:
            self._unused.publish(ending=True)
            self._cycles.publish()
            self._bus.publish(self._scan(ScanMoment.END, (), retained=False))

    def note_step(self, site: Site | None, args: list[Any]) -> None:
        """Do the little that a step on the fast path needs. `args` are those of the autograd engine's call."""
        node = _root_node(args[0])
        self.history.passes.append(PassRecord(site, node._sequence_nr() if node else -1, args[2]))
        self.history.end_step(values.next_sequence_number(), self._clock.updates)
        self._site = site
        self._passes += 1

    def step_ended(self, site: Site | None, args: list[Any]) -> None:
        self._boundary.run(self._step_ended, site, args)

    def other_pass_ended(self, args: list[Any]) -> None:
        """Note a backward pass that is not a step, such as that of `torch.autograd.grad`."""
        if self._clock.on_training_thread():
            self._boundary.run(self._other_pass_ended, args)

    def _note_repeated_call(self, fact: Backward, retained: bool, nodes: int, updates: int) -> None:
        """Note a repeated call of backward, for which the latest graph node is taken to be the loss's."""
        self.history.passes.append(PassRecord(fact.site, nodes - 1, retained))
        self.history.end_step(nodes, updates)
        self._passes += 1

    def _wake_up_step(self) -> float:
        if not self._boundary.enabled:
            return math.inf
        wanted = self._passes < WALKED_PASSES or 0 < self._create_graph_passes < WALKED_PASSES or self._unused.pending
        if wanted or (self._cycles.passes_wanted and self._can_afford()):
            return 0
        # An overdue scan waits for a step that leaves the fast path for another reason.
        return self._next_scan if self._next_scan > self._clock.step else math.inf

    def _other_pass_ended(self, args: list[Any]) -> None:
        record = PassRecord(user_site(), node._sequence_nr() if (node := _root_node(args[0])) else -1, args[2])
        self.history.passes.append(record)
        self._passes += 1
        if self._passes <= WALKED_PASSES:
            self._walk(record, args[0], created_graph=False)
        self._scan_if_seldom(record, args[0])

    def _scan_if_seldom(self, record: PassRecord, roots: Sequence[Any]) -> None:
        if not self._growing or self._seldom_scans >= MAX_SELDOM_SCANS:
            return
        earlier = itertools.islice(reversed(self.history.passes), 1, SELDOM_PASSES + 1)
        if all(each.site != record.site for each in earlier):
            self._seldom_scans += 1
            with values.unobserved():
                patterns = HeapScanner(self.history, roots, ()).awaited()
            self._bus.publish(GraphsAwaited(patterns))

    def _step_ended(self, site: Site | None, args: list[Any]) -> None:
        roots, _, retained, created_graph = args[:4]
        self.note_step(site, args)
        record, node = self.history.passes[-1], _root_node(roots)
        self._streaks.clear()
        self._create_graph_passes += created_graph
        due = self._clock.step >= self._next_scan and self._can_afford()
        first = min(self._passes, self._create_graph_passes if created_graph else self._passes) <= WALKED_PASSES
        if due or first or (self._cycles.passes_wanted and self._can_afford()):
            nodes = self._walk(record, roots, created_graph=created_graph)
            self._losses.track(self._clock.step, nodes, self.history.site_of(node) if node else record.site)
        if self._unused.pending:
            self._unused.publish(ending=False)
        self._scan_if_seldom(record, roots)
        if due:
            self._cycles.publish()
            self._scan_after_pass(roots, retained=retained)

    def _walk(self, record: PassRecord, roots: Sequence[Any], *, created_graph: bool) -> list[Any]:
        with values.unobserved():
            nodes = graph.walk(roots, MAX_NODES)
            if self._passes <= WALKED_PASSES and len(nodes) < MAX_NODES:
                record.nodes = {node._sequence_nr() for node in nodes}
            self._cycles.examine(nodes, record.site, created_graph=created_graph)
        self._budget.charge(len(nodes) * VISIT_SECONDS / 4)
        return nodes

    def _scan_after_pass(self, roots: Sequence[Any], *, retained: bool) -> None:
        scan = self._scan(ScanMoment.AFTER_PASS, roots, retained=retained)
        self._growing = any(holder.graphs and holder.graphs.steps > OLD_STEPS for holder in scan.holders)
        self._next_scan = int(scan.step * (CLOSE_SPACING if self._growing and 12 < scan.step < 100 else SPACING)) + 1
        self._bus.publish(scan)
        if not self._cycles.found_any and (unreached := self._losses.check(scan)) is not None:
            self._bus.publish(unreached)

    def _on_model_result(self, batch: Batch, result: object) -> None:
        self.model_calls += 1
        if batch.grad_enabled:
            self._unused.on_model_result(batch, result)
        if batch.stack in self._scan_at_streak or len(self._scan_at_streak) < MAX_LINES:
            self._streaks[batch.stack] += 1
            if self._streaks[batch.stack] == self._scan_at_streak.setdefault(batch.stack, MIN_CALLS):
                scan = self._scan_between_passes()
                has_small_views = scan is not None and any(holder.pinned > 1 for holder in scan.holders)
                self._scan_at_streak[batch.stack] *= 2 * has_small_views

    def _scan_between_passes(self) -> HeapScan | None:
        if not self._budget.has_room(fixed_factor=0.5):
            return None
        scan = self._scan(ScanMoment.BETWEEN_PASSES, (), retained=False)
        self._bus.publish(scan)
        return scan

    def _scan(self, moment: ScanMoment, roots: Sequence[Any], *, retained: bool) -> HeapScan:
        with values.unobserved():
            scanner = HeapScanner(self.history, roots, self._unused.sequences())
            holders, walk = scanner.holders(), scanner.walk
            complete = walk.remaining > 0
            cycles = self._cycles.find_object_cycles(scanner) if moment is ScanMoment.AFTER_PASS and complete else []
        for cycle in cycles:
            self._bus.publish(cycle)
        self._budget.charge(scanner.visits * VISIT_SECONDS)
        return HeapScan(self._clock.step, moment, self._site, retained, holders, tuple(walk.files), complete)

    def _can_afford(self) -> bool:
        return self._budget.has_room() or self._clock.step <= GUARANTEED_STEPS


def _root_node(roots: Sequence[Any]) -> Any:
    return roots[0].grad_fn if roots and type(roots[0]) is Tensor else None
