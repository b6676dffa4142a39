"""Run `gradsleuth memory` in the watched process: split the meter's log into steps, and report the largest step."""

from __future__ import annotations

import dataclasses
import functools
import re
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
from gradsleuth.facts.memory.profile import LeakVerdict, MemoryBreakdown, MemoryProfile, OutOfMemory
from gradsleuth.facts.settings import Settings
from gradsleuth.facts.subjects import Site
from gradsleuth.facts.tape import Phase
from gradsleuth.record.writer import Writer
from gradsleuth.watcher.collectors import Collectors

ITERATIONS = 6  # The profile covers this many iterations of the loop: one to warm up, four to compare, and the last.
MAX_WAIT_PASSES = 64  # The profile waits for up to this many backward passes until every optimizer has stepped twice.
MAX_PASSES = 512  # This covers a few iterations of the longest gradient accumulation in common use.
MAX_SECONDS = 60.0  # After this long, the profile ends as soon as it has enough iterations for a verdict.
RULE_SECONDS = 2.0  # The program runs for this long after the profile, so that the memory rules can check it.
LEAK_SECONDS = 30.0  # The program runs on for this long if memory grows, since those rules can name the holder.
SLOW_SECONDS = 0.5  # If a metered step is slower than this, too few steps would fit into `RULE_SECONDS`.
NEAR_PEAK = 0.99  # A later step that reaches this share of the highest peak is shown instead, as it is more typical.
# In case the process is killed, the profile is written again when memory grows by this factor and this many bytes.
RISE_FACTOR, MIN_RISE = 1.25, 32_000_000
MAX_LOGGED = 1_000_000  # This many blocks take about 400 MB. Beyond them, a step's freed blocks are dropped.
MIN_DEVICE_SHARE = 0.001  # A device is shown only if its peak is over this share of the largest device's.

UPDATE = "optimizer step"
_NO_CUDA = re.compile(
    "not compiled with CUDA|no NVIDIA driver|No CUDA GPUs|not linked with support for cuda|"
    r"no attribute '_cuda_|torch\.cuda\.is_available\(\) is False"
)

Point = tuple[str, Site | None]
"""A point in the training loop: the kind of call, and its line."""


class Profiler:
    def __init__(
        self, collectors: Collectors, storages: Storages, settings: Settings, writer: Writer, boundary: ErrorBoundary
    ) -> None:
        self.done = False
        self._storages, self._settings, self._writer, self._boundary = storages, settings, writer, boundary
        self._clock, self._bus, hooks = collectors.clock, collectors.bus, collectors.hooks
        self._instrumentation, self._registry = collectors.instrumentation, collectors.registry
        self._meter = Meter(
            hooks, self._instrumentation, self._registry, collectors.models, storages, boundary, self._on_allocation
        )
        self.reset()
        hooks.before_pass.append(functools.partial(boundary.run, self._before_pass))
        hooks.after_pass.append(functools.partial(boundary.run, self._after_pass))
        hooks.around_update.append(functools.partial(boundary.run, self._around_update))

    def reset(self) -> None:
        self._meter.running = self._dropped_blocks = self._stepping = False
        self._step = MeteredStep(self._clock.step + 1, self._storages.tick + 1)
        self._largest: dict[str, tuple[int, MeteredStep]] = {}
        self._visits: dict[Point, list[LoopVisit]] = defaultdict(list)
        self._verdicts: dict[str, LeakVerdict] = {}
        self._saved: list[Block] = []
        self._after_update: dict[str, MemoryBreakdown] = {}
        self._started = time.monotonic()
        self._written = self._passes = self._updates = 0

    def start(self) -> None:
        self._meter.arm()

    @on(OptimizerBuilt)
    def on_optimizer_built(self, _: OptimizerBuilt) -> None:
        """Start the meter, since this is the first sign of a model that is not an `nn.Module`."""
        if not self.done and not self._instrumentation.switched_off:
            self._meter.start()

    def has_enough(self) -> bool:
        if self._settings.steps is not None or self._passes < leaks.MIN_VISITS:
            return False
        late = time.monotonic() - self._started > MAX_SECONDS and not has_peers()
        if self._passes >= MAX_PASSES or (late and (self._updates > 1 or self._passes >= MAX_WAIT_PASSES)):
            return True
        # Optimizers are grouped by a parameter, since a framework's wrapper is an optimizer that never steps itself.
        held = [optimizer.parameters[0] for _, optimizer in self._registry.optimizers.items() if optimizer.parameters]
        if self._passes < MAX_WAIT_PASSES and any(all(each.updates < 2 for each in p.optimizers) for p in held):
            return False
        point = self._point()
        return len(self._visits[point]) >= ITERATIONS and (point[0] == UPDATE or not held)

    def seconds_for_rules(self) -> float:
        """Return how long the program should run on after the profile, so that the memory rules get their tapes."""
        quick = time.monotonic() - self._started < SLOW_SECONDS * self._passes
        grows = any(verdict.bytes_per_step for verdict in self._verdicts.values())
        is_wanted = self._settings.rules or self._settings.deep  # An estimate has neither rules nor tapes.
        return 0.0 if has_peers() or not is_wanted else LEAK_SECONDS if grows else RULE_SECONDS * quick

    def finish(self, crash: BaseException | None = None, oom: OutOfMemory | None = None) -> None:
        if not self._passes and _lacks_cuda(crash):
            self._writer.figures(MemoryProfile(0, 0, (), lacks_cuda=True))
        elif self._meter.running:
            if oom is not None and oom.requested:
                self._meter.note_failed_allocation(oom.requested, oom.state.device)
            unfinished = crash is not None or not self._passes
            if unfinished:
                self._meter.classify_blocks()
            for device, step in self._write(unfinished=unfinished)[:1]:
                self._bus.publish(memory_timeline.of_metered_step(step, device))
        self.abandon()

    def abandon(self) -> None:
        self.done = True
        self._meter.stop()

    def _before_pass(self, site: Site | None, roots: Sequence[Any]) -> None:
        if self.done:
            return
        self._meter.start()
        self._meter.stepping = False
        self._started = self._started if self._passes else time.monotonic()
        if self._step.backward_end < NEVER:
            self._close_step()
        self._step.site, self._step.forward_end = site, self._storages.advance()
        self._saved = self._meter.classify_blocks(roots)
        if not self._passes or self._has_risen():
            self._write(unfinished=True)

    def _after_pass(self) -> None:
        if not self._meter.running:
            return
        step, tick = self._step, self._storages.advance()
        step.backward_end = step.end = tick
        # Checkpoints and hooks hide what they save, so a block that the backward pass freed counts as an activation.
        for block in self._storages.log or ():
            if block.kind is TensorRole.TEMPORARIES and block.allocated < step.forward_end < block.freed - 1 < tick:
                block.kind = TensorRole.ACTIVATIONS
        for block in () if self._meter.retains_graph else self._saved:
            block.released = tick
        self._saved = self._meter.classify_blocks(())
        self._meter.forget_graph()
        self._meter.stepping = self._stepping
        self._passes += 1
        self._note_visit(("backward pass", step.site))

    def _around_update(self, site: Site | None, ended: bool) -> None:
        self._meter.stepping = self._stepping = not ended
        if not ended or not self._meter.running or in_backward():
            return
        tick = self._storages.advance()
        if self._step.backward_end < NEVER:
            self._step.end = tick
        self._meter.classify_blocks(())
        self._updates += 1
        alive = self._storages.alive()
        for device in self._note_visit((UPDATE, site)).levels:
            blocks = (block for block in alive if block.device == device)
            self._after_update[device] = occupancy.breakdown_at("after_optimizer", blocks, tick, tick)

    def _note_visit(self, point: Point) -> LoopVisit:
        """Note the memory in use at this point of the loop, and update the verdicts on leaks."""
        alive, levels = self._storages.alive(), Counter[str]()
        for block in alive:
            levels[block.device] += block.size
        visits = self._visits[point]
        visits.append(LoopVisit(self._storages.tick, levels))
        if point == self._point():
            if any(leaks.judge(visits, alive, device, point[0]).bytes_per_step for device in levels):
                self._meter.classify_blocks()  # This finds out whether the tensors that pile up have a graph.
            self._verdicts = {device: leaks.judge(visits, alive, device, point[0]) for device in levels}
        return visits[-1]

    def _point(self) -> Point:
        """Return the point of the loop at which steps are compared."""

        def rank(point: Point) -> tuple[bool, int]:
            count = len(self._visits[point])
            return point[0] == UPDATE and count >= min(leaks.MIN_VISITS - 1, self._passes), count

        return max(self._visits, key=rank, default=("", None))

    def _on_allocation(self, phase: Phase) -> None:
        log = self._storages.log
        if log is not None and len(log) > MAX_LOGGED:
            self._keep_largest(self._slice(self._storages.tick), self._largest)
            log[:] = self._storages.alive()
            self._meter.calls, self._meter.uses, self._dropped_blocks = [], [], True
        if self._has_risen():
            if phase is not Phase.BACKWARD:  # Other threads may be freeing the graph.
                self._meter.classify_blocks()
            self._write(unfinished=True)

    def _has_risen(self) -> bool:
        return self._storages.total > max(RISE_FACTOR * self._written, self._written + MIN_RISE)

    def _slice(self, end: int, step: MeteredStep | None = None) -> MeteredStep:
        """Return a copy of the step that ends at the tick `end`, with its blocks, module calls and uses of weights."""
        step, meter = step or self._step, self._meter
        start = max(step.start, min(meter.first_graph, end))
        return dataclasses.replace(
            step,
            start=start,
            end=max(end, start),
            blocks=[block for block in self._storages.log or () if block.allocated <= end and block.freed > start],
            calls=[call for call in meter.calls if start <= call.end and call.start <= end],
            uses=[use for use in meter.uses if start <= use.tick <= end],
        )

    def _close_step(self) -> None:
        end, meter = self._step.end, self._meter
        self._keep_largest(self._slice(end), self._largest)
        self._step = MeteredStep(self._clock.step + 1, end + 1)
        self._storages.log = [block for block in self._storages.log or () if block.freed > end + 1]
        meter.calls, meter.uses = [c for c in meter.calls if c.start > end], [u for u in meter.uses if u.tick > end]

    @staticmethod
    def _keep_largest(step: MeteredStep, largest: dict[str, tuple[int, MeteredStep]], share: float = NEAR_PEAK) -> None:
        """Put the step into `largest` for each device on which its peak is the highest so far, or close to it."""
        for device in {block.device for block in step.blocks}:
            part = device_profile.on_device(step, device)
            peak = occupancy.peak_bytes(part, map(occupancy.lifetime, part.blocks))
            highest = largest[device][0] if device in largest else 0
            if peak >= share * highest:
                largest[device] = (max(peak, highest), part)

    def _write(self, *, unfinished: bool) -> list[tuple[str, MeteredStep]]:
        """Write the profile, and return each device that it shows, with that device's largest step."""
        self._written = max(self._written, self._storages.total)
        largest, step, now = dict(self._largest), self._step, self._storages.tick
        if step.backward_end < NEVER:
            stepping = unfinished and self._meter.stepping
            self._keep_largest(self._slice(now if stepping else step.end), largest)
            step = MeteredStep(step.step + 1, now + 1 if stepping else step.end + 1)
        if unfinished and step.start <= now:
            self._keep_largest(self._slice(now, step), largest, share=1.0)
        top = max((peak for peak, _ in largest.values()), default=0)
        shown = [device for device, (peak, _) in largest.items() if peak > MIN_DEVICE_SHARE * top]
        devices, budget = [], self._settings.budget
        for device in sorted(shown, key=lambda device: (device == "cpu", -largest[device][0])):
            step, verdict = largest[device][1], self._verdicts.get(device)
            if verdict is None or (verdict.kind == "unknown" and step.step == 1):
                verdict = LeakVerdict("honest", "the peak is in the first step, so no earlier step can have leaked")
            found = device_profile.build_profile(step, device, self._after_update.get(device), verdict, budget)
            devices.append(dataclasses.replace(found, allocator_peak=memory_usage.allocated(device, peak=True)))
        caveats = tuple(self._caveats())
        self._writer.figures(MemoryProfile(self._passes, self._updates, tuple(devices), budget, unfinished, caveats))
        return [(each.device, largest[each.device][1]) for each in devices]

    def _caveats(self) -> Iterator[str]:
        if self._meter.saw_compiled:
            yield "compiled code shows only what it returns and saves, so its temporaries are missing from the peak"
        if self._registry.optimizers and not self._updates:
            yield "no optimizer step had ended, so the peak leaves out any state that the optimizer keeps"
        if self._storages.overflowed:
            yield f"more than {MAX_ALIVE:,} tensors were alive at once, and the rest are missing from the figures"
        if self._dropped_blocks:
            yield f"a step made more than {MAX_LOGGED:,} tensors, so the savings are estimated from part of that step"


def _lacks_cuda(crash: BaseException | None) -> bool:
    """Return whether the program ended because it asked for CUDA on a machine without it."""
    # Only built-in types are converted to text, so that no `__str__` of the user's runs.
    return type(crash).__module__ == "builtins" and _NO_CUDA.search(str(crash)) is not None
