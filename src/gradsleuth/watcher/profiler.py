"""Drive `gradsleuth memory` in the watched process: cut the meter's log into steps, keep the largest, and stop."""

from __future__ import annotations

import dataclasses
import functools
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from gradsleuth.analysis.memory import device_profile, leaks, memory_timeline, occupancy
from gradsleuth.analysis.memory.leaks import LoopVisit
from gradsleuth.capture.core import memory_usage
from gradsleuth.capture.core.boundary import ErrorBoundary
from gradsleuth.capture.core.values import in_backward
from gradsleuth.capture.memory.meter import Meter, has_peers
from gradsleuth.capture.tape.storages import MAX_ALIVE, Storages
from gradsleuth.facts.base import on
from gradsleuth.facts.blocks import NEVER, Block, MeteredStep, TensorRole
from gradsleuth.facts.loop import OptimizerBuilt
from gradsleuth.facts.memory_profile import LeakVerdict, MemoryBreakdown, MemoryProfile, OutOfMemory
from gradsleuth.facts.settings import Settings
from gradsleuth.facts.subjects import Site
from gradsleuth.facts.tape import Phase
from gradsleuth.record.writer import Writer
from gradsleuth.watcher.collectors import Collectors

ROUNDS = 6  # Of the loop: one to warm up, four to compare, and the last.
PATIENCE = 64  # Passes, while an optimizer has not yet stepped twice.
MAX_PASSES = 512  # Some rounds of the longest accumulation in common use.
MAX_SECONDS = 60.0  # After which the fewest rounds that give a verdict will do.
RULE_SECONDS = 2.0  # For the memory rules, after the profile.
LEAK_SECONDS = 30.0  # Likewise, if memory grows, since those rules can name its holder.
SLOW_SECONDS = 0.5  # For a metered pass. Of slower ones, too few would fit into that time.
TIE = 0.99  # Of the highest peak. A later step this close to it is the more typical.
RISE, LEAST_RISE = 1.25, 32_000_000  # Since the latest entry, for another to be written in case of a kill.
MAX_LOGGED = 1_000_000  # Blocks of one step, about 400 MB of ours. Beyond it, those that are gone are dropped.
LEAST_SHARE = 0.001  # Of the largest device's peak, for another device to be shown.

UPDATE = "optimizer step"

Point = tuple[str, Site | None]


class Profiler:
    def __init__(
        self, collectors: Collectors, storages: Storages, settings: Settings, writer: Writer, boundary: ErrorBoundary
    ) -> None:
        self.done = False
        self._storages, self._settings, self._writer, self._boundary = storages, settings, writer, boundary
        self._clock, self._bus, self._hooks = collectors.clock, collectors.bus, collectors.hooks
        self._instrumentation, self._registry = collectors.instrumentation, collectors.registry
        self._meter = Meter(
            self._hooks, self._instrumentation, self._registry, collectors.models, storages, boundary, self._allocated
        )
        self.reset()
        self._hooks.before_pass.append(functools.partial(boundary.run, self._pass_begins))
        self._hooks.after_pass.append(functools.partial(boundary.run, self._pass_ended))
        self._hooks.around_update.append(functools.partial(boundary.run, self._update))

    def reset(self) -> None:
        self._meter.running = self._thinned = self._stepping = False
        self._stretch = MeteredStep(self._clock.step + 1, self._storages.tick + 1)
        self._largest: dict[str, tuple[int, MeteredStep]] = {}
        self._marks: dict[Point, list[LoopVisit]] = defaultdict(list)
        self._verdicts: dict[str, LeakVerdict] = {}
        self._saved: list[Block] = []
        self._updated: dict[str, MemoryBreakdown] = {}
        self._started = time.monotonic()
        self._written = self._passes = self._updates = 0

    def start(self) -> None:
        self._meter.arm()

    @on(OptimizerBuilt)
    def on_optimizer_built(self, _: OptimizerBuilt) -> None:
        """A model that is no module is first seen here."""
        if not self.done and not self._instrumentation.switched_off:
            self._meter.start()

    def has_enough(self) -> bool:
        if self._settings.steps is not None or self._passes < leaks.LEAST_MARKS:
            return False
        late = time.monotonic() - self._started > MAX_SECONDS and not has_peers()
        if self._passes >= MAX_PASSES or (late and (self._updates > 1 or self._passes >= PATIENCE)):
            return True
        # By their parameters, since a framework's wrapper is an optimizer that never steps itself.
        held = [optimizer.parameters[0] for _, optimizer in self._registry.optimizers.items() if optimizer.parameters]
        if self._passes < PATIENCE and any(all(each.updates < 2 for each in p.optimizers) for p in held):
            return False
        point = self._point()
        return len(self._marks[point]) >= ROUNDS and (point[0] == UPDATE or not held)

    def seconds_for_rules(self) -> float:
        """How long the program should go on after the profile. The memory rules have had no tapes until then."""
        quick = time.monotonic() - self._started < SLOW_SECONDS * self._passes
        grows = any(verdict.bytes_per_step for verdict in self._verdicts.values())
        return 0.0 if has_peers() else LEAK_SECONDS if grows else RULE_SECONDS * quick

    def finish(self, failed: bool, shortage: OutOfMemory | None = None) -> None:
        if self._meter.running:
            if shortage is not None and shortage.requested:
                self._meter.note_refusal(shortage.requested, shortage.state.device)
            unfinished = failed or not self._passes
            if unfinished:
                self._meter.take_stock()
            for device, stretch in self._publish(unfinished=unfinished)[:1]:
                self._bus.publish(memory_timeline.of_stretch(stretch, device))
        self.abandon()

    def abandon(self) -> None:
        self.done = True
        self._meter.stop()

    def _pass_begins(self, site: Site | None, roots: Sequence[Any]) -> None:
        if self.done:
            return
        self._meter.start()
        self._meter.stepping = False
        self._started = self._started if self._passes else time.monotonic()
        if self._stretch.backward_end < NEVER:
            self._close()
        self._stretch.site, self._stretch.forward_end = site, self._storages.advance()
        self._saved = self._meter.take_stock(roots)
        if not self._passes or self._has_risen():
            self._publish(unfinished=True)

    def _pass_ended(self) -> None:
        if not self._meter.running:
            return
        stretch, tick = self._stretch, self._storages.advance()
        stretch.backward_end = stretch.end = tick
        for block in self._storages.log or ():  # Checkpoints and hooks hide what they save, until backward frees it.
            if block.kind is TensorRole.TEMPORARIES and block.born < stretch.forward_end < block.died - 1 < tick:
                block.kind = TensorRole.ACTIVATIONS
        for block in () if self._meter.retains_graph else self._saved:
            block.released = tick
        self._saved = self._meter.take_stock(())
        self._meter.forget_graph()
        self._meter.stepping = self._stepping
        self._passes += 1
        self._mark(("backward pass", stretch.site))

    def _update(self, site: Site | None, ended: bool) -> None:
        self._meter.stepping = self._stepping = not ended
        if not ended or not self._meter.running or in_backward():
            return
        tick = self._storages.advance()
        if self._stretch.backward_end < NEVER:
            self._stretch.end = tick
        self._meter.take_stock(())
        self._updates += 1
        alive = self._storages.alive()
        for device in self._mark((UPDATE, site)).levels:
            blocks = (block for block in alive if block.device == device)
            self._updated[device] = occupancy.moment("after_optimizer", blocks, tick, tick)

    def _mark(self, point: Point) -> LoopVisit:
        alive, levels = self._storages.alive(), Counter[str]()
        for block in alive:
            levels[block.device] += block.size
        marks = self._marks[point]
        marks.append(LoopVisit(self._storages.tick, levels))
        if point == self._point():
            if any(leaks.judge(marks, alive, device, point[0]).bytes_per_step for device in levels):
                self._meter.take_stock()  # To learn whether what is kept has a graph.
            self._verdicts = {device: leaks.judge(marks, alive, device, point[0]) for device in levels}
        return marks[-1]

    def _point(self) -> Point:
        """The point of the loop at which steps are compared."""

        def rank(point: Point) -> tuple[bool, int]:
            count = len(self._marks[point])
            return point[0] == UPDATE and count >= min(leaks.LEAST_MARKS - 1, self._passes), count

        return max(self._marks, key=rank, default=("", None))

    def _allocated(self, phase: Phase) -> None:
        log = self._storages.log
        if log is not None and len(log) > MAX_LOGGED:
            self._keep(self._cut(self._storages.tick), self._largest)
            log[:] = self._storages.alive()
            self._meter.calls, self._meter.uses, self._thinned = [], [], True
        if self._has_risen():
            if phase is not Phase.BACKWARD:  # Other threads may be freeing the graph.
                self._meter.take_stock()
            self._publish(unfinished=True)

    def _has_risen(self) -> bool:
        return self._storages.total > max(RISE * self._written, self._written + LEAST_RISE)

    def _cut(self, end: int, stretch: MeteredStep | None = None) -> MeteredStep:
        stretch, meter = stretch or self._stretch, self._meter
        start = max(stretch.start, min(meter.first_graph, end))
        return dataclasses.replace(
            stretch,
            start=start,
            end=max(end, start),
            blocks=[block for block in self._storages.log or () if block.born <= end and block.died > start],
            calls=[call for call in meter.calls if start <= call.end and call.start <= end],
            uses=[use for use in meter.uses if start <= use.tick <= end],
        )

    def _close(self) -> None:
        end, meter = self._stretch.end, self._meter
        self._keep(self._cut(end), self._largest)
        self._stretch = MeteredStep(self._clock.step + 1, end + 1)
        self._storages.log = [block for block in self._storages.log or () if block.died > end + 1]
        meter.calls, meter.uses = [c for c in meter.calls if c.start > end], [u for u in meter.uses if u.tick > end]

    @staticmethod
    def _keep(stretch: MeteredStep, largest: dict[str, tuple[int, MeteredStep]], tie: float = TIE) -> None:
        for device in {block.device for block in stretch.blocks}:
            part = device_profile.on_device(stretch, device)
            peak, highest = occupancy.highest(part, map(occupancy.life, part.blocks)), largest.get(device, (0,))[0]
            if peak >= tie * highest:
                largest[device] = (max(peak, highest), part)

    def _publish(self, *, unfinished: bool) -> list[tuple[str, MeteredStep]]:
        """Returns each device that it shows, with its step."""
        self._written = max(self._written, self._storages.total)
        largest, stretch, now = dict(self._largest), self._stretch, self._storages.tick
        if stretch.backward_end < NEVER:
            stepping = unfinished and self._meter.stepping
            self._keep(self._cut(now if stepping else stretch.end), largest)
            stretch = MeteredStep(stretch.step + 1, now + 1 if stepping else stretch.end + 1)
        if unfinished and stretch.start <= now:
            self._keep(self._cut(now, stretch), largest, tie=1.0)
        top = max((peak for peak, _ in largest.values()), default=0)
        shown = [device for device, (peak, _) in largest.items() if peak > LEAST_SHARE * top]
        devices = []
        for device in sorted(shown, key=lambda device: (device == "cpu", -largest[device][0])):
            verdict = self._verdicts.get(device)
            if verdict is None or (verdict.kind == "unknown" and largest[device][1].step == 1):
                verdict = LeakVerdict("honest", "all of it belongs to the first step, with no earlier one to leak from")
            found = device_profile.footprint(
                largest[device][1], device, self._updated.get(device), verdict, self._settings.budget
            )
            devices.append(dataclasses.replace(found, allocator_peak=memory_usage.allocated(device, peak=True)))
        caveats = tuple(self._caveats())
        self._writer.figures(
            MemoryProfile(self._passes, self._updates, tuple(devices), self._settings.budget, unfinished, caveats)
        )
        return [(each.device, largest[each.device][1]) for each in devices]

    def _caveats(self) -> Iterator[str]:
        if self._meter.saw_compiled:
            yield "compiled code shows only what it returns and saves, so its temporaries are missing from the peak"
        if self._registry.optimizers and not self._updates:
            yield "no optimizer step had ended, so any state that the optimizer keeps comes on top"
        if self._storages.overflowed:
            yield f"more than {MAX_ALIVE:,} tensors were alive at once, and the rest are missing"
        if self._thinned:
            yield f"a step made more than {MAX_LOGGED:,} tensors, so the savings are judged from a part of it"
