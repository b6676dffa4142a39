"""All that watches what outlives a step, and the schedule on which it looks."""

from __future__ import annotations

import collections
import functools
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
from gradsleuth.capture.memory.heap_scan import MAX_NODES, HeapScanner
from gradsleuth.capture.memory.history import GraphHistory, PassRecord
from gradsleuth.capture.memory.loss_graphs import LossGraphs
from gradsleuth.capture.memory.unused_graphs import UnusedGraphFinder
from gradsleuth.capture.model.registry import ParameterRegistry
from gradsleuth.capture.tape import graph
from gradsleuth.facts.batches import Batch
from gradsleuth.facts.loop import Backward
from gradsleuth.facts.retention import HeapScan, ScanMoment
from gradsleuth.facts.subjects import Site

FIRST_CENSUS = 5  # The step, by which optimizers and caches have filled.
SPACING = 1.5  # Of one census's step to the one before. No round number of steps lies between two.
CLOSE_SPACING = 1.12  # While something grows, so that the end of an epoch is not missed.
GUARANTEED_STEPS = 20  # In which censuses are taken whatever they cost: four, or six while something grows.
VISIT_SECONDS = 15e-6  # For one object or node, as measured. Counting, unlike timing, gives every run the same verdict.
WALKED_PASSES = 8  # The first, in which a graph that is used twice mostly shows.
MIN_CALLS = 8  # From one line with no pass between them, which makes it a loop of inference.
MAX_LINES = 16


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
        self.timeline = GraphHistory()
        self._clock, self._bus, self._hooks, self._cache, self._boundary = clock, bus, hooks, cache, boundary
        self._idle = UnusedGraphFinder(clock, bus, self._between_passes)
        self._knots = CycleFinder(clock, bus, registry, self.timeline)
        self._losses = LossGraphs()
        self._budget = Budget(Work.HEAP_SCANS)
        self._due = FIRST_CENSUS
        self._site: Site | None = None
        self._passes = self._creating_passes = self.model_calls = 0
        self._streaks = collections.Counter[tuple[Site, ...]]()
        self._streak_wanted: dict[tuple[Site, ...], int] = {}

    def install(self, patches: Patches) -> None:
        self._clock.wake_ups.append(self._next_step)
        self._cache.on_pass = self._note_habit
        self._hooks.inspectors.append(functools.partial(self._boundary.run, self.timeline.inspect))
        self._hooks.on_model_result = functools.partial(self._boundary.run, self._called)
        patches.on_undo(self.timeline.births.clear)

    def finish(self) -> None:
        self._boundary.run(self._finish)

    def _finish(self) -> None:
        if self._clock.step or self.model_calls:
            self._idle.tell(ending=True)
            self._knots.tell()
            self._bus.publish(self._census(ScanMoment.END, (), retained=False))

    def note_step(self, site: Site | None, args: list[Any]) -> None:
        """All that a coasting step needs. `args` are those of the engine's call."""
        node = _root_node(args[0])
        self.timeline.passes.append(PassRecord(site, node._sequence_nr() if node else -1, args[2]))
        self.timeline.mark(values.nodes_made(), self._clock.updates)
        self._site = site
        self._passes += 1

    def step_ended(self, site: Site | None, args: list[Any]) -> None:
        self._boundary.run(self._step_ended, site, args)

    def other_pass_ended(self, args: list[Any]) -> None:
        """One that is no step, as those of `torch.autograd.grad` are not."""
        if self._clock.on_training_thread():
            self._boundary.run(self._other_pass_ended, args)

    def _note_habit(self, fact: Backward, retained: bool, nodes: int, updates: int) -> None:
        """The latest node stands for the loss's."""
        self.timeline.passes.append(PassRecord(fact.site, nodes - 1, retained))
        self.timeline.mark(nodes, updates)
        self._passes += 1

    def _next_step(self) -> float:
        if not self._boundary.enabled:
            return math.inf
        wanted = self._passes < WALKED_PASSES or 0 < self._creating_passes < WALKED_PASSES or self._idle.pending
        if wanted or (self._knots.passes_wanted and self._can_afford()):
            return 0
        return self._due if self._due > self._clock.step else math.inf  # What is overdue waits for any full step.

    def _other_pass_ended(self, args: list[Any]) -> None:
        record = PassRecord(user_site(), node._sequence_nr() if (node := _root_node(args[0])) else -1, args[2])
        self.timeline.passes.append(record)
        self._passes += 1
        if self._passes <= WALKED_PASSES:
            self._walk(record, args[0], created_graph=False)

    def _step_ended(self, site: Site | None, args: list[Any]) -> None:
        (roots, _, retained, created_graph) = args[:4]
        self.note_step(site, args)
        record, node = self.timeline.passes[-1], _root_node(roots)
        self._streaks.clear()
        self._creating_passes += created_graph
        due = self._clock.step >= self._due and self._can_afford()
        first = min(self._passes, self._creating_passes if created_graph else self._passes) <= WALKED_PASSES
        if due or first or (self._knots.passes_wanted and self._can_afford()):
            nodes = self._walk(record, roots, created_graph=created_graph)
            self._losses.follow(self._clock.step, nodes, self.timeline.site_of(node) if node else record.site)
        if self._idle.pending:
            self._idle.tell(ending=False)
        if due:
            self._knots.tell()
            self._count_after_pass(roots, retained=retained)

    def _walk(self, record: PassRecord, roots: Sequence[Any], *, created_graph: bool) -> list[Any]:
        with values.unobserved():
            nodes = graph.walk(roots, MAX_NODES)
            if self._passes <= WALKED_PASSES and len(nodes) < MAX_NODES:
                record.nodes = {node._sequence_nr() for node in nodes}
            self._knots.examine(nodes, record.site, created_graph=created_graph)
        self._budget.charge(len(nodes) * VISIT_SECONDS / 4)
        return nodes

    def _count_after_pass(self, roots: Sequence[Any], *, retained: bool) -> None:
        scan = self._census(ScanMoment.AFTER_PASS, roots, retained=retained)
        close = any(holder.graphs and holder.graphs.steps > 3 for holder in scan.holders) and scan.step < 100
        self._due = int(scan.step * (CLOSE_SPACING if close and scan.step > 12 else SPACING)) + 1
        self._bus.publish(scan)
        if not self._knots.found_any and (unclaimed := self._losses.verdict(scan)) is not None:
            self._bus.publish(unclaimed)

    def _called(self, batch: Batch, result: object) -> None:
        self.model_calls += 1
        if batch.grad_enabled:
            self._idle.called(batch, result)
        if batch.stack in self._streak_wanted or len(self._streak_wanted) < MAX_LINES:
            self._streaks[batch.stack] += 1
            if self._streaks[batch.stack] == self._streak_wanted.setdefault(batch.stack, MIN_CALLS):
                scan = self._between_passes()
                pins = scan is not None and any(holder.pinned > 1 for holder in scan.holders)
                self._streak_wanted[batch.stack] *= 2 * pins

    def _between_passes(self) -> HeapScan | None:
        if not self._budget.has_room(fixed_factor=0.5):
            return None
        scan = self._census(ScanMoment.BETWEEN_PASSES, (), retained=False)
        self._bus.publish(scan)
        return scan

    def _census(self, moment: ScanMoment, roots: Sequence[Any], *, retained: bool) -> HeapScan:
        with values.unobserved():
            count = HeapScanner(self.timeline, roots, self._idle.sequences())
            holders, walk = count.holders(), count.walk
            rings = self._knots.look_for_rings(count) if moment is ScanMoment.AFTER_PASS and walk.left else []
        for ring in rings:
            self._bus.publish(ring)
        self._budget.charge(count.visits * VISIT_SECONDS)
        return HeapScan(self._clock.step, moment, self._site, retained, holders, tuple(walk.files), walk.left > 0)

    def _can_afford(self) -> bool:
        return self._budget.has_room() or self._clock.step <= GUARANTEED_STEPS


def _root_node(roots: Sequence[Any]) -> Any:
    return roots[0].grad_fn if roots and type(roots[0]) is Tensor else None
