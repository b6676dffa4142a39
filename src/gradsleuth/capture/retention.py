"""All that watches what outlives a step, and the schedule on which it looks."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from gradsleuth.capture import clock, graph, values
from gradsleuth.capture.calls import ModelCalls
from gradsleuth.capture.census import MOST_NODES, Count
from gradsleuth.capture.cycles import Knots
from gradsleuth.capture.frames import user_site
from gradsleuth.capture.hooks import Hooks
from gradsleuth.capture.idle_graphs import Idle
from gradsleuth.capture.losses import Losses
from gradsleuth.capture.patches import Patches
from gradsleuth.capture.scene import Scene
from gradsleuth.capture.timeline import Pass, Timeline
from gradsleuth.facts.batches import Batch
from gradsleuth.facts.holders import Census, Moment
from gradsleuth.facts.loop import Backward
from gradsleuth.facts.subjects import Site

FIRST_CENSUS = 5  # The step, by which optimizers and caches have filled.
SPACING = 1.5  # Of one census's step to the one before. No round number of steps lies between two.
CLOSE_SPACING = 1.12  # While something grows, so that the end of an epoch is not missed.
OWED_STEPS = 20  # In which censuses are taken whatever they cost: four, or six while something grows.
VISIT_SECONDS = 15e-6  # For one object or node, as measured. Counting, unlike timing, gives every run the same verdict.
FIXED_SECONDS = 0.8
SHARE = 0.001  # Of the run's time, on top of that.
WALKED_PASSES = 8  # The first, in which a graph that is used twice mostly shows.
FEWEST_CALLS = 8  # From one line with no pass between them, which makes it a loop of inference.
MOST_LINES = 16


class Retention:
    def __init__(self, scene: Scene, calls: ModelCalls) -> None:
        self.timeline = Timeline()
        self._scene, self._calls, self._fuse = scene, calls, scene.fuse.spare("memory")
        self._idle = Idle(scene, self._between_passes)
        self._knots = Knots(scene, self.timeline)
        self._losses = Losses()
        self._hooks = Hooks(scene, lambda: self._model_calls)
        self._age, self._spent = clock.Age(), 0.0
        self._due = FIRST_CENSUS
        self._site: Site | None = None
        self._passes = self._creating_passes = self._model_calls = 0
        self._streaks = collections.Counter[tuple[Site, ...]]()
        self._streak_wanted: dict[tuple[Site, ...], int] = {}

    def install(self, patches: Patches) -> None:
        scene = self._scene
        scene.appointments.append(self._next_step)
        scene.habits.on_pass = self._note_habit
        scene.attention.inspectors.append(functools.partial(self._fuse.run, self.timeline.inspect))
        self._calls.on_result = functools.partial(self._fuse.run, self._called)
        self._hooks.install(patches)
        patches.on_undo(self.timeline.births.clear)

    def look_last(self) -> None:
        self._fuse.run(self._look_last)

    def _look_last(self) -> None:
        if self._scene.step or self._model_calls:
            self._idle.tell(ending=True)
            self._knots.tell()
            self._scene.emit(self._census(Moment.END, (), retained=False))

    def note_step(self, site: Site | None, args: list[Any]) -> None:
        """All that a coasting step needs. `args` are those of the engine's call."""
        node = _root_node(args[0])
        self.timeline.passes.append(Pass(site, node._sequence_nr() if node else -1, args[2]))
        self.timeline.mark(values.nodes_made(), self._scene.updates)
        self._site = site
        self._passes += 1

    def step_ended(self, site: Site | None, args: list[Any]) -> None:
        self._fuse.run(self._step_ended, site, args)

    def other_pass_ended(self, args: list[Any]) -> None:
        """One that is no step, as those of `torch.autograd.grad` are not."""
        if self._scene.on_our_thread():
            self._fuse.run(self._other_pass_ended, args)

    def _note_habit(self, fact: Backward, retained: bool, nodes: int, updates: int) -> None:
        """The latest node stands for the loss's."""
        self.timeline.passes.append(Pass(fact.site, nodes - 1, retained))
        self.timeline.mark(nodes, updates)
        self._passes += 1

    def _next_step(self) -> float:
        if not self._fuse.intact:
            return math.inf
        wanted = self._passes < WALKED_PASSES or 0 < self._creating_passes < WALKED_PASSES or self._idle.pending
        if wanted or (self._knots.passes_wanted and self._can_afford()):
            return 0
        return self._due if self._due > self._scene.step else math.inf  # What is overdue waits for any full step.

    def _other_pass_ended(self, args: list[Any]) -> None:
        record = Pass(user_site(), node._sequence_nr() if (node := _root_node(args[0])) else -1, args[2])
        self.timeline.passes.append(record)
        self._passes += 1
        if self._passes <= WALKED_PASSES:
            self._walk(record, args[0], created_graph=False)

    def _step_ended(self, site: Site | None, args: list[Any]) -> None:
        scene, (roots, _, retained, created_graph) = self._scene, args[:4]
        self.note_step(site, args)
        record, node = self.timeline.passes[-1], _root_node(roots)
        self._streaks.clear()
        self._creating_passes += created_graph
        due = scene.step >= self._due and self._can_afford()
        first = min(self._passes, self._creating_passes if created_graph else self._passes) <= WALKED_PASSES
        if due or first or (self._knots.passes_wanted and self._can_afford()):
            nodes = self._walk(record, roots, created_graph=created_graph)
            self._losses.follow(scene.step, nodes, self.timeline.site_of(node) if node else record.site)
        if self._idle.pending:
            self._idle.tell(ending=False)
        if due:
            self._knots.tell()
            self._count_after_pass(roots, retained=retained)

    def _walk(self, record: Pass, roots: Sequence[Any], *, created_graph: bool) -> list[Any]:
        with values.unobserved():
            nodes = graph.walk(roots, MOST_NODES)
            if self._passes <= WALKED_PASSES and len(nodes) < MOST_NODES:
                record.nodes = {node._sequence_nr() for node in nodes}
            self._knots.examine(nodes, record.site, created_graph=created_graph)
        self._spent += len(nodes) * VISIT_SECONDS / 4
        return nodes

    def _count_after_pass(self, roots: Sequence[Any], *, retained: bool) -> None:
        census = self._census(Moment.AFTER_PASS, roots, retained=retained)
        close = any(holder.graphs and holder.graphs.steps > 3 for holder in census.holders) and census.step < 100
        self._due = int(census.step * (CLOSE_SPACING if close and census.step > 12 else SPACING)) + 1
        self._scene.emit(census)
        if not self._knots.found_any and (unclaimed := self._losses.verdict(census)) is not None:
            self._scene.emit(unclaimed)

    def _called(self, batch: Batch, result: object) -> None:
        self._model_calls += 1
        if batch.grad_enabled:
            self._idle.called(batch, result)
        if batch.stack in self._streak_wanted or len(self._streak_wanted) < MOST_LINES:
            self._streaks[batch.stack] += 1
            if self._streaks[batch.stack] == self._streak_wanted.setdefault(batch.stack, FEWEST_CALLS):
                census = self._between_passes()
                pins = census is not None and any(holder.pinned > 1 for holder in census.holders)
                self._streak_wanted[batch.stack] *= 2 * pins

    def _between_passes(self) -> Census | None:
        if not self._can_afford(share=0.5):
            return None
        census = self._census(Moment.BETWEEN_PASSES, (), retained=False)
        self._scene.emit(census)
        return census

    def _census(self, moment: Moment, roots: Sequence[Any], *, retained: bool) -> Census:
        with values.unobserved():
            count = Count(self.timeline, roots, self._idle.sequences())
            holders, walk = count.holders(), count.walk
            rings = self._knots.look_for_rings(count) if moment is Moment.AFTER_PASS and walk.left else []
        for ring in rings:
            self._scene.emit(ring)
        self._spent += count.visits * VISIT_SECONDS
        return Census(self._scene.step, moment, self._site, retained, holders, tuple(walk.files), walk.left > 0)

    def _can_afford(self, share: float = 1.0) -> bool:
        allowance = share * FIXED_SECONDS + SHARE * self._age()
        return self._spent < allowance or (share == 1 and self._scene.step <= OWED_STEPS)


def _root_node(roots: Sequence[Any]) -> Any:
    return roots[0].grad_fn if roots and type(roots[0]) is Tensor else None
