"""A `watch()` block inside another, as when a library watches its own training. It shares the outer block's watcher."""

from __future__ import annotations

import threading
from typing import Any

from gradsleuth.facts.findings import RuleCoverage, Status, Summary
from gradsleuth.facts.loop import Ending
from gradsleuth.facts.settings import Settings
from gradsleuth.record.state import NO_STATUS
from gradsleuth.record.writer import Writer
from gradsleuth.watcher.stopping import Stopping
from gradsleuth.watcher.watcher import Watcher

_COUNTS = ("steps", "updates", "measured_steps", "deep_steps", "ignored", "omitted")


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
        self._statuses = {each.rule: each for each in outer.writer.process.coverage}
        self._outer_rules = outer_rules
        if settings.steps or settings.stop_on:
            outer.nested_blocks.append(self._on_step_begin)

    def refresh(self, ending: str = "running") -> None:
        if self._finished:
            return
        self._outer.refresh()
        self._copy_findings()
        process = self._outer.writer.process
        counts: dict[str, Any] = {
            name: max(getattr(process.summary, name) - getattr(self._before, name), 0) for name in _COUNTS
        }
        summary = Summary(ending=ending, stopped_by=self._stopping.cause, sampled=process.summary.sampled, **counts)
        statuses = {each.rule: each for each in process.coverage}
        self._writer.status(summary, [self._coverage(rule, statuses.get(rule)) for rule in self._settings.rules])
        self._writer.process.internal_errors, self._writer.process.timing = [*process.internal_errors], process.timing

    def finish(self, ending: Ending) -> None:
        if self._on_step_begin in self._outer.nested_blocks:
            self._outer.nested_blocks.remove(self._on_step_begin)
        self.refresh(ending.value)
        self._finished = True

    def _coverage(self, rule: str, now: RuleCoverage | None) -> RuleCoverage:
        """Return a rule's status in this block. What it saw before the block is no evidence about the block."""
        before = self._statuses.get(rule)
        if now is None:
            reason = NO_STATUS if rule in self._outer_rules else "not selected by the outer block"
        elif now.status is Status.FOUND and now == before:
            reason = "the outer block has reported it already"
        elif now.status is Status.PASSED and now == before:
            reason = "all of its evidence is from before this block"
        else:
            return now
        return RuleCoverage(rule, Status.NOT_CHECKED, reason)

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
