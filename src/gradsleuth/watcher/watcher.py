"""Wire capture, analysis, rules and the record together for one process."""

from __future__ import annotations

import math
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

from gradsleuth.analysis.run import Run
from gradsleuth.capture.core.boundary import ErrorBoundary
from gradsleuth.capture.core.internals import MissingInternal
from gradsleuth.facts.base import Fact
from gradsleuth.facts.components import Component
from gradsleuth.facts.findings import InternalError, Summary
from gradsleuth.facts.loop import Backward, End, Ending, ZeroGrad
from gradsleuth.facts.requests import AuditBackward, AuditKernels, MeasureMore, ProbeLabels, Replay, TapeEvaluation
from gradsleuth.facts.settings import Settings
from gradsleuth.facts.tape import Tape
from gradsleuth.probes import labels, replay
from gradsleuth.probes.gradcheck import custom_backward
from gradsleuth.record.writer import Writer
from gradsleuth.watcher.auditing import Auditing
from gradsleuth.watcher.collectors import Collectors
from gradsleuth.watcher.engine import RuleEngine
from gradsleuth.watcher.event_buffer import MAX_FACTS, ROUTINE, EventBuffer
from gradsleuth.watcher.ranks import Ranks
from gradsleuth.watcher.resources import Resources
from gradsleuth.watcher.run_trace import TraceRecorder
from gradsleuth.watcher.sampling import SamplingPolicy
from gradsleuth.watcher.stopping import Stopping

STATUS_SECONDS = 1.0  # Between entries at first, so that a killed run has a recent summary.
STATUS_SHARE = 0.05  # Of the run's time so far, later, so that a long run's record stays small.
MAX_ERRORS = 20


class Watcher:
    def __init__(self, settings: Settings, writer: Writer) -> None:
        self.writer = writer
        self._settings = settings
        self._errors, self._stood_down = 0, ""
        self._run = Run()
        self._sampling = SamplingPolicy(settings)
        self._engine = RuleEngine(settings.rules, self._run, self.fault)
        self._attachment = Collectors(self, self._sampling)
        self._auditing = Auditing(settings, self._attachment, self._sampling, writer)
        self._run.audit = self._auditing.coverage
        self._analysis = ErrorBoundary("analysis", self.fault)
        self._experiments = ErrorBoundary("experiments", self.fault)
        self._recording = ErrorBoundary("record", self.fault)
        self._trail = TraceRecorder(self._attachment.scene, self._run, writer, settings.deep_at)
        self._resources = Resources(self._attachment.scene, self._sampling, settings, writer)
        self._stopping = Stopping(settings)
        self._ranks = Ranks(settings, self._attachment.scene, self._run, writer, self.fault)
        self.guests: list[Callable[[int], None]] = []
        """Of blocks that are nested in ours. Each is told the step as one begins, and may raise `SystemExit`."""
        self.stop: SystemExit | None = None
        """What was raised to end the training early, as was asked for."""
        self._finished = self._dormant = False
        self._started = time.monotonic()
        self._status_due = 0.0
        self._scene, self._instrumentation = self._attachment.scene, self._attachment.scene.attention
        self._backlog = EventBuffer(self._hear, self._hear_late)
        self._scene.appointments.append(self._next_step)

    def start(self) -> None:
        self._auditing.start()
        self._attachment.attach()
        self._resources.start()
        self._ranks.start()

    def forked(self) -> None:
        """In a child, such as a data loader's worker, which speaks only if it goes on to train."""
        self._dormant = True
        self._backlog.facts.clear()
        self._scene.habits.log.clear()
        self.writer.forked()
        self._attachment.relax()
        self._resources.forked()
        self._ranks.forked()

    def paused(self) -> AbstractContextManager[None]:
        return self._attachment.paused()

    def refresh(self) -> None:
        """Bring the findings and the summary up to date."""
        if not self._finished:
            self.catch_up()
            self._recording.run(self._write_status, "running")

    def take_health(self) -> dict[str, float]:
        """The figures measured since the last call. Asks for the next."""
        self.catch_up()
        self._sampling.glance()
        return self._run.health.take()

    def finish(self, ending: Ending, error: BaseException | None = None) -> None:
        self._auditing.stop()
        self._dormant &= not self._ranks.is_member
        if self._dormant:
            self._ranks.stop()
            self._attachment.detach()
        if self._finished or self._dormant:
            return
        self._finished = True
        ending = Ending.STOPPED if self.stop is not None else ending
        try:
            self.catch_up()
            if (shortage := self._resources.finish(error if ending is Ending.CRASHED else None)) is not None:
                self._engine.hear(shortage)  # Even if the shortage has switched capture off.
                self._recording.run(self._write_findings)
            self._ranks.finish(ending, error if ending is Ending.CRASHED else None)
            self._attachment.look_last(error if ending is Ending.CRASHED else None)
            self._analysis.sibling("ending").run(self.hear, End(ending))
        finally:  # A signal's handler may raise in the middle of this.
            self._ranks.stop()
            self._attachment.detach()
        self._recording.run(self._write_status, ending.value)

    def hear(self, fact: Fact) -> None:
        if self._stood_down:
            return
        if self._scene.habits.log:
            self._take_log()
        is_steady = self._sampling.hear(fact)
        facts = self._backlog.facts
        facts.append(fact)
        can_wait = is_steady and type(fact) in ROUTINE and len(facts) < MAX_FACTS
        if not (can_wait and self._scene.step < self._instrumentation.coasts_until):
            self._instrumentation.coasts_until = 0
            self._backlog.drain()

    def catch_up(self) -> None:
        """Stop coasting, and bring the findings up to date."""
        self._instrumentation.coasts_until = 0
        if (self._backlog.facts or self._scene.habits.log) and not self._stood_down and self._scene.on_our_thread():
            self._scene.boundary.run(self._take_log)
            self._scene.boundary.run(self._backlog.drain)

    def _take_log(self) -> None:
        """A habitual `zero_grad` tells the rules nothing new."""
        hear, keep = self._sampling.hear, self._backlog.facts.append
        for fact in self._scene.habits.take():
            hear(fact)
            if type(fact) is not ZeroGrad:
                keep(fact)

    def _next_step(self) -> float:
        """The step before the first that must be seen from its beginning."""
        step = self._scene.step
        if self._stood_down or self._stopping.is_counting or self.guests:
            return 0
        limit = math.inf if self._settings.steps is None else self._settings.steps
        return min(self._backlog.deadline(step), self._sampling.next_step(), limit)

    def _hear_late(self, facts: Iterator[Fact]) -> None:
        """Routine facts, which only these parts hear. The fact that follows them has the rest seen to."""
        analyse, analysis, judge, keep = self._run.hear, self._analysis, self._engine.hear, self._trail.hear
        for fact in facts:
            for each in analysis.run(analyse, fact) or ():
                judge(each)
            keep(fact)

    def _hear(self, fact: Fact) -> None:
        self._auditing.hear(fact)
        for each in self._analysis.run(self._run.hear, fact) or ():
            self._engine.hear(each)
        self._trail.hear(fact)
        if type(fact) in self._resources.on:
            self._resources.hear(fact)
        if type(fact) in self._ranks.on:
            self._ranks.hear(fact)
        if type(fact) is Tape:
            self._sampling.note_tape(fact.site)
        if self._engine.requests:
            self._answer_requests()
        if self._engine.take_alarm():
            self._auditing.suspect()
        if self._engine.changed:
            self._recording.run(self._write_findings)
        if type(fact) is Backward and time.monotonic() >= self._status_due:
            self._recording.run(self._write_status, "running")

    def step_begins(self) -> None:
        self.catch_up()
        reached = self._stopping.is_at_limit(self._run.step)
        if (self._settings.profile and self._resources.is_profiled(reached)) or reached:
            self.stop = SystemExit(0)  # No subclass: a thread ends quietly only on this very type.
            raise self.stop
        if (doom := self._stopping.doom()) is not None:
            self.stop = doom
            raise doom
        self._dormant = False
        for guest in self.guests:
            guest(self._run.step)

    def fault(self, part: str, error: Exception) -> None:
        reason = str(error) if isinstance(error, MissingInternal) else f"{part} was switched off by an internal error"
        if part not in self._settings.rules:
            self._engine.lose(part, reason)
        if isinstance(error, MissingInternal) and any(part == component.value for component in Component):
            return  # No error of ours, and the rules that are not checked say so.
        self._errors += 1
        if part in ("capture", "analysis"):
            self._stood_down = self._stood_down or reason
        if part == "kernel audit":
            self._run.audit.skip_reason = "the kernel audit was switched off by an internal error"
        if part == "capture":
            self._attachment.relax()
        if self._errors <= MAX_ERRORS:
            trace = "".join(traceback.format_exception(error))
            self.writer.internal_error(InternalError(part, f"{type(error).__name__}: {error}", trace))

    def stand_down(self, reason: str) -> None:
        self._stood_down = self._stood_down or reason

    def _answer_requests(self) -> None:
        while self._engine.requests:
            request = self._engine.requests.pop(0)
            if isinstance(request, MeasureMore):
                self._sampling.keep_looking(deep=request.deep)
            elif isinstance(request, AuditKernels):
                self._auditing.suspect()
            elif isinstance(request, TapeEvaluation):
                self._attachment.feed.calls.tape_evaluation()
            elif (answer := self._experiments.run(self._experiment, request)) is not None:
                self._engine.hear(answer)

    def _experiment(self, request: AuditBackward | Replay | ProbeLabels) -> Fact | None:
        scene = self._attachment.scene
        if isinstance(request, AuditBackward):
            recording = scene.recordings.get(request.call)
            return None if recording is None else custom_backward.audit(recording)
        if isinstance(request, Replay):
            return None if scene.program is None else replay.run(scene.program, request)
        specimens = self._attachment.feed.training_batches.specimens.get(request.model)
        return None if specimens is None else labels.probe(request.model, specimens)

    def _write_findings(self) -> None:
        findings = self._engine.findings()
        self._stopping.note(findings)
        self.writer.findings(findings)

    def _write_status(self, ending: str) -> None:
        run, now = self._run, time.monotonic()
        self._status_due = now + max(STATUS_SECONDS, STATUS_SHARE * (now - self._started))
        trained = run.step or run.updates
        tapes_because = self._sampling.skip_reason if self._settings.deep else "deep steps are switched off"
        not_checked = self._engine.not_checked(
            self._stood_down or ("" if trained else "no training ran"), tapes_because
        )
        first_loss, last_loss = run.loss_span() or (None, None)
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
            run.loss_site.line if run.loss_site is not None else None,
            len(self._settings.rules),
            ending,
            kinds_of_call=run.audit.seen,
            audited_kinds=run.audit.checked,
            ignored=self._engine.ignored,
            stopped_by=self._stopping.cause,
            sampled="; ".join(self._instrumentation.sampled),
            loss_file=run.loss_site.file if run.loss_site is not None else None,
        )
        self.writer.status(summary, not_checked)
        self._resources.write(running=ending == "running")
