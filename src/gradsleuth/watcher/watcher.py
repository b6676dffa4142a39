"""Connect capture, analysis, rules and the record for one process."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager

from gradsleuth.analysis.run import Run
from gradsleuth.capture.control.bus import BusStage, RecordedPass
from gradsleuth.capture.core.boundary import ErrorBoundary
from gradsleuth.capture.core.internals import MissingInternal
from gradsleuth.facts.base import Fact
from gradsleuth.facts.components import Component
from gradsleuth.facts.findings import InternalError, Summary
from gradsleuth.facts.loop import Backward, End, Ending
from gradsleuth.facts.settings import Settings
from gradsleuth.record.writer import Writer
from gradsleuth.watcher import versions
from gradsleuth.watcher.auditing import NO_DEEP, Auditing
from gradsleuth.watcher.collectors import Collectors
from gradsleuth.watcher.engine import RuleEngine
from gradsleuth.watcher.ranks import Ranks
from gradsleuth.watcher.requests import answerers
from gradsleuth.watcher.resources import Resources
from gradsleuth.watcher.run_trace import TraceRecorder
from gradsleuth.watcher.series import SeriesRecorder
from gradsleuth.watcher.stopping import Stopping
from gradsleuth.watcher.traced_calls import CallRecorder

STATUS_SECONDS = 1.0  # The summary is written this often at first, so that a killed run has a recent one.
STATUS_SHARE = 0.05  # Later the interval is this share of the run's time, so that a long run's record stays small.
MAX_ERRORS = 20  # Internal errors that are written to the record.


class Watcher:
    def __init__(self, settings: Settings, writer: Writer) -> None:
        self.writer = writer
        self.nested_blocks: list[Callable[[int], None]] = []
        """Nested `watch()` blocks add a function here, which gets each step's number and may raise `SystemExit`."""
        self.stop: SystemExit | None = None
        """The exception with which we ended the training early, at the user's request."""
        self._settings, self._run, self._stopping = settings, Run(), Stopping(settings)
        self._errors, self._finished = 0, False
        self._dormant = False
        """This is a forked child that has not trained, so it writes nothing."""
        self._started, self._status_due = time.monotonic(), 0.0
        self._progress_due = 0.0

        self._capture = ErrorBoundary("capture", self.note_error)
        self._recording = self._capture.sibling("record")
        self._collectors = collectors = Collectors(settings, self._capture, self._after_delivery)
        self._bus = bus = collectors.bus
        collectors.hooks.before_step.append(self._step_begins)
        collectors.clock.wake_ups.append(self._wake_up_step)

        self._auditing = Auditing(settings, collectors, self._run.audit, writer, self._capture)
        bus.subscribe(BusStage.ANALYSIS, self._auditing, self._capture)
        analysis = self._capture.sibling("analysis")
        for view in self._run.views:
            bus.subscribe(BusStage.ANALYSIS, view, analysis)
        self._engine = RuleEngine(self._run, bus.stages[BusStage.RULES], self._capture)
        self._engine.load(settings.rules)
        self._answerers = answerers(collectors, self._auditing, self._capture.sibling("experiments"))
        self._trace = TraceRecorder(settings, collectors, writer, self._capture.sibling("trail"))
        self._resources = Resources(settings, collectors, writer, self._capture)
        self._ranks = Ranks(settings, collectors, self._run, writer, self._capture)

    def start(self) -> None:
        if self.writer.folder is not None:  # A `watch()` block learns its folder only after its watcher is built.
            series = SeriesRecorder(self._collectors.registry, self._run, self._trace.file)
            self._bus.subscribe(BusStage.RECORDING, series, self._capture.sibling("plots"))
            CallRecorder(self._collectors, self._trace.file, self._capture.sibling("trail"))
            self._trace.start(self._bus, self.writer.folder)  # This comes last, since it ends the file.
        self._auditing.start()
        self._capture.run(self._collectors.attach)
        self._resources.start()
        self._ranks.start()

    def forked(self) -> None:
        """Call this in a forked child, such as a dataloader's worker. The child reports only if it goes on to train."""
        self._dormant = True
        self._bus.discard()
        self.writer.forked()
        self._collectors.switch_off()
        self._resources.forked()
        self._ranks.forked()

    def paused(self) -> AbstractContextManager[None]:
        return self._collectors.paused()

    def catch_up(self) -> None:
        """End the fast path, and bring the findings up to date."""
        self._capture.run(self._bus.flush)

    def refresh(self) -> None:
        """Bring the findings and the summary up to date."""
        if not self._finished:
            self.catch_up()
            self._recording.run(self._write_status, "running")

    def cut_short(self) -> None:
        """Note that epochs end early from now on. The run then counts as stopped, however it ends."""
        self.catch_up()
        self._engine.stop_counting_epochs()
        self.stop = SystemExit(0)

    def take_health(self) -> dict[str, float]:
        """Return the figures that were measured since the last call, and ask for the next ones."""
        self.catch_up()
        self._collectors.sampling.measure_next_update()
        return self._run.health.take()

    def finish(self, ending: Ending, error: BaseException | None = None) -> None:
        self._auditing.stop()
        self._dormant &= not self._ranks.is_member
        if self._dormant:
            self._ranks.stop()
            self._collectors.detach()
        if self._finished or self._dormant:
            return
        self._finished = True
        ending = Ending.STOPPED if self.stop is not None else ending
        crash = error if ending is Ending.CRASHED else None
        # A rule that judges a completed run would take the calls that were not seen for missing ones.
        is_whole = ending is not Ending.COMPLETED or not self._collectors.other_threads.missed_calls
        try:
            self._collectors.clock.threads.finish()
            self.catch_up()
            if (out_of_memory := self._resources.finish(crash)) is not None:
                self._engine.deliver(out_of_memory)  # Running out of memory may have closed the bus.
                self._recording.run(self._write_findings)
            self._ranks.finish(ending, crash)
            self._capture.run(self._collectors.finish, crash)
            self._capture.sibling("ending").run(self._bus.publish, End(ending if is_whole else Ending.STOPPED))
        finally:  # A signal handler may raise in the middle of this.
            self._ranks.stop()
            self._collectors.detach()
        self._recording.run(self._write_status, ending.value)

    def note_error(self, part: str, error: Exception) -> None:
        """Record that an error boundary has disabled `part`, and switch off what depends on it."""
        is_missing = isinstance(error, MissingInternal)
        reason = str(error) if is_missing else f"{part} was switched off by an internal error"
        if part not in self._settings.rules:
            self._engine.note_lost(part, reason)
        if is_missing and any(part == component.value for component in Component):
            return  # This release of PyTorch lacks something. The rules that need it are listed as not checked.
        self._errors += 1
        if part in ("capture", "analysis"):
            self._bus.close(reason)
        if part == "kernel audit":
            self._run.audit.skip_reason = "the kernel audit was switched off by an internal error"
        if part == "capture":
            self._collectors.switch_off()
        if self._errors <= MAX_ERRORS:
            self.writer.internal_error(InternalError.of(part, error))

    def _wake_up_step(self) -> float:
        if self._stopping.is_counting or self.nested_blocks:
            return 0
        return math.inf if self._settings.steps is None else self._settings.steps

    def _step_begins(self) -> None:
        self.catch_up()
        reached = self._stopping.is_at_limit(self._run.step)
        if (self._settings.profile and self._resources.is_profile_done(reached)) or reached:
            self.stop = SystemExit(0)  # A thread ends quietly only on this exact type, so it is not subclassed.
            raise self.stop
        if (stop := self._stopping.begin_step()) is not None:
            self.stop = stop
            raise stop
        self._dormant = False
        for nested in self.nested_blocks:
            nested(self._run.step)

    def _after_delivery(self, fact: Fact, recorded: RecordedPass | None) -> None:
        engine = self._engine
        while engine.requests:
            request = engine.requests.pop(0)
            if (answer := self._answerers[type(request)](request, recorded)) is not None:
                engine.deliver(answer)
        if engine.take_kernel_suspicion():
            self._auditing.suspect()
        if engine.changed:
            self._recording.run(self._write_findings)
        if type(fact) is Backward:
            now = time.monotonic()
            if now >= self._status_due:
                self._recording.run(self._write_status, "running")
            if now >= self._progress_due:
                self._progress_due = now + STATUS_SECONDS
                self._recording.run(self._write_progress)

    def _write_progress(self) -> None:
        _, loss = self._run.loss_span() or (None, None)
        self.writer.progress(self._run.step, loss)

    def _write_findings(self) -> None:
        findings = self._engine.findings()
        self._stopping.note(findings)
        self.writer.findings(findings)

    def _write_status(self, ending: str) -> None:
        run, now = self._run, time.monotonic()
        self._status_due = now + max(STATUS_SECONDS, STATUS_SHARE * (now - self._started))
        for_all = self._bus.close_reason or ("" if run.step or run.updates else "no training ran")
        for_tapes = self._collectors.sampling.skip_reason if self._settings.deep else NO_DEEP
        coverage = self._engine.coverage(for_all, for_tapes)
        first_loss, last_loss = run.loss_span() or (None, None)
        loss_file, loss_line = run.loss_site or (None, None)
        summary = Summary(
            run.step,
            run.updates,
            run.measured_steps,
            run.deep_steps,
            run.histories.parameters,
            run.histories.with_gradient,
            run.histories.moved,
            first_loss,
            last_loss,
            loss_line,
            len(self._settings.rules),
            ending,
            kinds_of_call=run.audit.seen,
            audited_kinds=run.audit.checked,
            ignored=self._engine.ignored,
            stopped_by=self._stopping.cause,
            sampled="; ".join([*self._collectors.instrumentation.caps_reached, *self._collectors.sampling.remarks()]),
            loss_file=loss_file,
            omitted=self._engine.omitted,
            checkpoints=run.checkpoints.summary(),
            untested=versions.untested(),
        )
        self.writer.status(summary, coverage)
        self._resources.write(running=ending == "running")
