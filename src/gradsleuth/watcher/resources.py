"""Connect the stopwatch, the memory monitor and the profiler to the rules and the record."""

from __future__ import annotations

import collections
import math
import time

from gradsleuth.analysis.loop import step_times
from gradsleuth.capture.control.bus import BusStage
from gradsleuth.capture.control.sampling import STEPS
from gradsleuth.capture.core.boundary import ErrorBoundary
from gradsleuth.capture.tape.storages import Storages
from gradsleuth.facts.memory.profile import OutOfMemory
from gradsleuth.facts.settings import Settings
from gradsleuth.facts.timing import StepPart, StepTimeline, TimedStep
from gradsleuth.record.writer import Writer
from gradsleuth.watcher.collectors import Collectors
from gradsleuth.watcher.memory_monitor import MemoryMonitor
from gradsleuth.watcher.profiler import Profiler

MAX_TIMED_STEPS = 256  # The mean step time covers this many of the latest timed steps, which span about 30,000 steps.
MAX_TIMELINES = 32  # Up to this many timed steps get a timeline, until one of them includes an optimizer's step.
RULE_STEPS = 40  # The program runs for up to this many steps after a profile, which is more than any memory rule needs.


class Resources:
    def __init__(self, settings: Settings, collectors: Collectors, writer: Writer, capture: ErrorBoundary) -> None:
        self._clock, self._bus, self._stopwatch = collectors.clock, collectors.bus, collectors.stopwatch
        self._sampling, self._writer, self._storages = collectors.sampling, writer, Storages()
        self._monitoring, self._profiling = capture.sibling("memory gauge"), capture.sibling("memory profile")
        self._monitor = MemoryMonitor(collectors, self._storages, writer, self._monitoring)
        self._bus.subscribe(BusStage.RECORDING, self._monitor, self._monitoring)
        self._profiler: Profiler | None = None
        self._stop_at = (math.inf, math.inf)
        """The step and the time at which the program is stopped after a profile, whichever comes first."""
        self._timed_steps: collections.deque[TimedStep] = collections.deque(maxlen=MAX_TIMED_STEPS)
        self._stopwatch.on_timed_step, self._stopwatch.wants_timeline = self._on_timed_step, settings.trace
        if settings.profile:
            self._profiler = Profiler(collectors, self._storages, settings, writer, self._profiling)
            self._bus.subscribe(BusStage.RECORDING, self._profiler, self._profiling)
            self._stopwatch.due = math.inf
            self._clock.wake_ups.append(lambda: 0)  # No step takes the fast path.

    def start(self) -> None:
        if self._profiler is not None:
            self._profiling.run(self._profiler.start)

    def forked(self) -> None:
        self._stopwatch.abandon()
        self._timed_steps.clear()
        self._storages.forget()
        self._monitor.reset()
        if self._profiler is not None:
            self._profiler.reset()

    def is_profile_done(self, limit_reached: bool) -> bool:
        """Return whether `gradsleuth memory` has all that it needs. Call this as a step begins."""
        profiler, now = self._profiler, time.monotonic()
        if profiler is not None and not profiler.done and (limit_reached or self._profiling.run(profiler.has_enough)):
            self._profiling.run(profiler.finish)
            self._stop_at = (self._clock.step + RULE_STEPS, now + profiler.seconds_for_rules())
            self._sampling.metering = False
            self._sampling.measure_more(deep=True, steps=STEPS)
        return not self._profiling.enabled or self._clock.step >= self._stop_at[0] or now >= self._stop_at[1]

    def write(self, *, running: bool) -> None:
        if (timing := step_times.mean(self._timed_steps)) is not None:
            self._writer.figures(timing)
        if running:
            self._monitoring.run(self._monitor.refresh)

    def finish(self, crash: BaseException | None) -> OutOfMemory | None:
        """Take the last measurements, and return a description of the crash if it is a failed allocation."""
        self._stopwatch.abandon()
        if crash is None:  # After a crash, the device may no longer respond.
            self._stopwatch.read()
        out_of_memory = self._monitoring.run(self._monitor.out_of_memory, crash)
        if self._profiler is not None:
            if out_of_memory is not None:
                out_of_memory.is_profiled = True
            self._profiling.run(self._profiler.finish, crash, out_of_memory)
            self._profiler.abandon()
        self._monitoring.enabled = False
        self._storages.forget()
        return out_of_memory

    def _on_timed_step(self, timed: TimedStep, timeline: StepTimeline | None) -> None:
        self._timed_steps.append(timed)
        stopwatch = self._stopwatch
        if timeline is not None and stopwatch.wants_timeline:
            stopwatch.wants_timeline = not timed.seconds[StepPart.OPTIMIZER] and len(self._timed_steps) < MAX_TIMELINES
            if timed.seconds[StepPart.OPTIMIZER] or self._writer.process.timeline is None:
                self._writer.figures(timeline)
        self._bus.publish(timed)
