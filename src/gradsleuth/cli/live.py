"""Show findings while the job runs."""

import time
from collections.abc import Callable

from gradsleuth.cli.outputs import Board
from gradsleuth.facts.findings import Finding, Severity
from gradsleuth.record import RecordError
from gradsleuth.record.reader import Reader
from gradsleuth.record.state import Record
from gradsleuth.reports import terminal, text

SETTLE_SECONDS = 1.0  # A finding waits this long, so that its cause can replace it, or a short job can end first.
EXIT_SECONDS = 10.0  # After training has ended, a finding waits this long, since the final report is probably near.


class LiveFindings:
    """Shows each error and warning once it has settled, and says when one that was shown is withdrawn."""

    def __init__(self, show: Callable[[list[text.Line]], object]) -> None:
        self.shown: dict[str, Finding] = {}
        self._show = show
        self._first_seen: dict[str, float] = {}

    def update(self, record: Record) -> None:
        now = time.monotonic()
        training = any(process.summary.ending == "running" for process in record.trainers)
        settle = SETTLE_SECONDS if training else EXIT_SECONDS
        alarms = {finding.key: finding for finding in record.findings if finding.severity is not Severity.NOTE}
        self._first_seen = {key: self._first_seen.get(key, now) for key in alarms}
        for key in self.shown.keys() - alarms.keys():
            gone = self.shown.pop(key)
            if not any(gone.message in finding.explains for finding in alarms.values()):
                self._show([text.headline(f"later steps have disproved {gone.severity}[{gone.rule}]: {gone.message}")])
        for key, finding in alarms.items():
            if key not in self.shown and now - self._first_seen[key] >= settle:
                self.shown[key] = finding
                self._show([[], *text.diagnostic(finding, record.directory), []])


class Live:
    """Follows the record of the job that `gradsleuth run` has started."""

    def __init__(self, reader: Reader, board: Board | None = None, *, stops_early: bool) -> None:
        self._findings = LiveFindings(lambda lines: terminal.show(lines, stderr=True))
        self.shown = self._findings.shown
        self._reader, self._board, self._stops_early = reader, board, stops_early
        self._busy_at = time.monotonic()
        self._broken = False

    def poll(self) -> bool:
        """Show new findings, and return whether the job should be terminated. A broken record never terminates it."""
        if self._broken:
            return False
        try:
            record, now = self._reader.read(), time.monotonic()
        except RecordError:  # The final report meets the same error, and shows it.
            self._broken = True
            return False
        self._findings.update(record)
        if self._board is not None:
            self._board.update(record)
        # A process pool waits forever for a worker that `--steps` has stopped, so such a job must be terminated.
        if not self._stops_early or {process.summary.ending for process in record.trainers} != {"stopped"}:
            self._busy_at = now
        return now - self._busy_at > EXIT_SECONDS
