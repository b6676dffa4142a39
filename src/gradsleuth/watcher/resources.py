"""Wire the stopwatch, the memory gauge and the profiler to the rules and the record."""

from __future__ import annotations

import collections
import math
import time

from gradsleuth.analysis.loop import step_times
from gradsleuth.capture.control.bus import BusStage
from gradsleuth.capture.control.sampling import STEPS
from gradsleuth.capture.core.boundary import ErrorBoundary
from gradsleuth.capture.tape.storages import Storages
from gradsleuth.facts.memory_profile import OutOfMemory
from gradsleuth.facts.settings import Settings
from gradsleuth.facts.timing import StepPart, StepTimeline, TimedStep
from gradsleuth.record.writer import Writer
from gradsleuth.watcher.collectors import Collectors
from gradsleuth.watcher.memory_monitor import MemoryMonitor
from gradsleuth.watcher.profiler import Profiler

MAX_LAPS = 256  # The latest, of which the mean is taken: some 30,000 steps.
TRACED_LAPS = 32  # While waiting for one that holds an optimizer's step.
RULE_STEPS = 40  # After a profile, for the memory rules: more than any of them needs.


class Resources:
    def __init__(self, settings: Settings, collectors: Collectors, writer: Writer, capture: ErrorBoundary) -> None:
        self._clock, self._bus, self._stopwatch = collectors.clock, collectors.bus, collectors.stopwatch
        self._sampling, self._writer, self._storages = collectors.sampling, writer, Storages()
        self._gauging, self._profiling = capture.sibling("memory gauge"), capture.sibling("memory profile")
        self._gauge = MemoryMonitor(collectors, self._storages, writer, self._gauging)
        self._bus.subscribe(BusStage.RECORDING, self._gauge, self._gauging)
        self._profiler: Profiler | None = None
        self._stop_at = (math.inf, math.inf)
        """A step and a time."""
        self._laps: collections.deque[TimedStep] = collections.deque(maxlen=MAX_LAPS)
        self._stopwatch.on_timed_step, self._stopwatch.wants_timeline = self._timed, settings.trace
        if settings.profile:
            self._profiler = Profiler(collectors, self._storages, settings, writer, self._profiling)
            self._bus.subscribe(BusStage.RECORDING, self._profiler, self._profiling)
            self._stopwatch.due = math.inf
            self._clock.wake_ups.append(lambda: 0)

    def start(self) -> None:
        if self._profiler is not None:
            self._profiling.run(self._profiler.start)

    def forked(self) -> None:
        self._stopwatch.abandon()
        self._laps.clear()
        self._storages.forget()
        self._gauge.reset()
        if self._profiler is not None:
            self._profiler.reset()

    def is_profiled(self, limit_reached: bool) -> bool:
        """As a step begins: whether `gradsleuth memory` has all that it needs."""
        profiler, now = self._profiler, time.monotonic()
        if profiler is not None and not profiler.done and (limit_reached or self._profiling.run(profiler.has_enough)):
            self._profiling.run(profiler.finish, False)
            self._stop_at = (self._clock.step + RULE_STEPS, now + profiler.seconds_for_rules())
            self._sampling.metering = False
            self._sampling.measure_more(deep=True, steps=STEPS)
        return not self._profiling.enabled or self._clock.step >= self._stop_at[0] or now >= self._stop_at[1]

    def write(self, *, running: bool) -> None:
        timing = step_times.mean(self._laps)
        if timing is not None:
            self._writer.figures(timing)
        if running:
            self._gauging.run(self._gauge.refresh)

    def finish(self, crash: BaseException | None) -> OutOfMemory | None:
        self._stopwatch.abandon()
        if crash is None:  # A device may be past answering.
            self._stopwatch.read()
        shortage = self._gauging.run(self._gauge.shortage, crash)
        if self._profiler is not None:
            self._profiling.run(self._profiler.finish, crash is not None, shortage)
            self._profiler.abandon()
        self._gauging.enabled = False
        self._storages.forget()
        return shortage

    def _timed(self, lap: TimedStep, timeline: StepTimeline | None) -> None:
        self._laps.append(lap)
        stopwatch = self._stopwatch
        if timeline is not None and stopwatch.wants_timeline:
            stopwatch.wants_timeline = not lap.seconds[StepPart.OPTIMIZER] and len(self._laps) < TRACED_LAPS
            if lap.seconds[StepPart.OPTIMIZER] or self._writer.process.timeline is None:
                self._writer.figures(timeline)
        self._bus.publish(lap)
