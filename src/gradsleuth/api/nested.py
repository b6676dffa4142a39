"""A `watch()` block inside another, as when a library watches its own training. It shares the outer block's watcher."""

from __future__ import annotations

import threading

from gradsleuth.facts.findings import RuleCoverage, Status, Summary
from gradsleuth.facts.loop import Ending
from gradsleuth.facts.settings import Settings
from gradsleuth.record.writer import Writer
from gradsleuth.watcher.stopping import Stopping
from gradsleuth.watcher.watcher import Watcher

_COUNTS = ("steps", "updates", "measured_steps", "deep_steps")


class NestedWatch:
    """Copies the outer watcher's new findings to `writer`. That watcher sees just what it would without this block."""

    def __init__(self, outer: Watcher, outer_rules: tuple[str, ...], settings: Settings, writer: Writer) -> None:
        self.stop: SystemExit | None = None
        """The exception that was raised to leave this block early, because of `steps` or `stop_on`."""
        self._outer, self._settings, self._writer = outer, settings, writer
        self._stopping, self._thread = Stopping(settings), threading.get_ident()
        self._finished = False
        outer.refresh()
        self._earlier, self._before = dict(outer.writer.process.findings), outer.writer.process.summary
        self._unchecked = {each.rule: "the outer block has reported it already" for each in self._earlier.values()}
        self._unchecked |= dict.fromkeys({*settings.rules} - {*outer_rules}, "not selected by the outer block")
        if settings.steps or settings.stop_on:
            outer.nested_blocks.append(self._on_step_begin)

    def refresh(self, ending: str = "running") -> None:
        if self._finished:
            return
        self._outer.refresh()
        self._copy_findings()
        process = self._outer.writer.process
        counts = {name: getattr(process.summary, name) - getattr(self._before, name) for name in _COUNTS}
        summary = Summary(ending=ending, stopped_by=self._stopping.cause, **counts)
        coverage = {each.rule: each for each in process.coverage}
        coverage |= {rule: RuleCoverage(rule, Status.NOT_CHECKED, reason) for rule, reason in self._unchecked.items()}
        self._writer.status(summary, [coverage[rule] for rule in self._settings.rules if rule in coverage])
        self._writer.process.internal_errors, self._writer.process.timing = [*process.internal_errors], process.timing

    def finish(self, ending: Ending) -> None:
        if self._on_step_begin in self._outer.nested_blocks:
            self._outer.nested_blocks.remove(self._on_step_begin)
        self.refresh(ending.value)
        self._finished = True

    def _copy_findings(self) -> None:
        current = list(self._outer.writer.process.findings.values())
        findings = [each for each in current if each.rule in self._settings.rules and each.key not in self._earlier]
        self._stopping.note(findings)
        self._writer.findings(findings)

    def _on_step_begin(self, step: int) -> None:
        if threading.get_ident() != self._thread:
            return  # Another thread's training is not in this block.
        self._copy_findings()
        at_limit = self._stopping.is_at_limit(step - self._before.steps)
        self.stop = SystemExit(0) if at_limit else self._stopping.begin_step()
        if self.stop is not None:
            raise self.stop
