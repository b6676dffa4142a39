"""A `watch()` block inside another, as when a library watches its own training. It shares the outer one's watcher."""

from __future__ import annotations

import dataclasses
import threading

from gradsleuth.facts.findings import NotChecked, Summary
from gradsleuth.facts.loop import Ending
from gradsleuth.facts.settings import Settings
from gradsleuth.record.writer import Writer
from gradsleuth.watcher.stopping import Stopping
from gradsleuth.watcher.watcher import Watcher

_COUNTS = ("steps", "updates", "measured_steps", "deep_steps")


class NestedWatch:
    """Copies to `writer` what the host finds from now on. The host sees just what it would without this block."""

    def __init__(self, host: Watcher, host_rules: tuple[str, ...], settings: Settings, writer: Writer) -> None:
        self.stop: SystemExit | None = None
        """What was raised to leave this block early, as was asked for."""
        self._host, self._settings, self._writer = host, settings, writer
        self._stopping, self._thread = Stopping(settings), threading.get_ident()
        self._finished = False
        host.refresh()
        self._earlier, self._before = dict(host.writer.process.findings), host.writer.process.summary
        self._unchecked = {each.rule: "the outer block has reported it already" for each in self._earlier.values()}
        self._unchecked |= dict.fromkeys({*settings.rules} - {*host_rules}, "not selected by the outer block")

    def start(self) -> None:
        if self._settings.steps or self._settings.stop_on:
            self._host.guests.append(self._step_begins)

    def refresh(self, ending: str = "running") -> None:
        if self._finished:
            return
        self._host.refresh()
        self._copy_findings()
        theirs = self._host.writer.process
        counts = {name: getattr(theirs.summary, name) - getattr(self._before, name) for name in _COUNTS}
        summary = dataclasses.replace(Summary(), ending=ending, stopped_by=self._stopping.cause, **counts)
        reasons = {each.rule: each.reason for each in theirs.not_checked} | self._unchecked
        self._writer.status(summary, [NotChecked(r, reasons[r]) for r in self._settings.rules if r in reasons])
        self._writer.process.internal_errors, self._writer.process.timing = [*theirs.internal_errors], theirs.timing

    def finish(self, ending: Ending, error: BaseException | None) -> None:
        if self._step_begins in self._host.guests:
            self._host.guests.remove(self._step_begins)
        self.refresh(ending.value)
        self._finished = True

    def _copy_findings(self) -> None:
        theirs = list(self._host.writer.process.findings.values())
        findings = [each for each in theirs if each.rule in self._settings.rules and each.key not in self._earlier]
        self._stopping.note(findings)
        self._writer.findings(findings)

    def _step_begins(self, step: int) -> None:
        if threading.get_ident() != self._thread:
            return  # Another thread's training is not in this block.
        self._copy_findings()
        self.stop = SystemExit(0) if self._stopping.is_at_limit(step - self._before.steps) else self._stopping.doom()
        if self.stop is not None:
            raise self.stop
