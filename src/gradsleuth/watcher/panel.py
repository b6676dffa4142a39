"""The chosen rules, each behind its own fuse, and the findings that they stand by."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

from gradsleuth.analysis import source
from gradsleuth.analysis.run import Run
from gradsleuth.capture.patches import Fuse
from gradsleuth.facts.experiments import Request
from gradsleuth.facts.findings import Finding, NotChecked, Place, Severity
from gradsleuth.facts.loop import Fact
from gradsleuth.rules import catalogue, waivers
from gradsleuth.rules.contract import Outcome, Rule, Withdrawal
from gradsleuth.rules.folding import fold
from gradsleuth.watcher import blind_spots


class Panel:
    def __init__(self, names: Iterable[str], run: Run, fault: Callable[[str, Exception], None]) -> None:
        self.requests: list[Request] = []
        self.changed = self._alarmed = False
        self.ignored = 0
        self._findings: dict[str, Finding] = {}
        self._lost: dict[str, str] = {}
        self._rules: list[tuple[Rule, Fuse]] = []
        self._handlers: dict[type[Fact], list[tuple[Fuse, Callable[[Any], None]]]] = {}
        for name in names:
            rule, fuse = catalogue.rules()[name](run, self._receive), Fuse(name, fault)
            fuse.run(rule.start)
            self._rules.append((rule, fuse))
            for kind, handler in rule.handlers():
                self._handlers.setdefault(kind, []).append((fuse, handler))

    def hear(self, fact: Fact) -> None:
        for fuse, handler in self._handlers.get(type(fact), ()):
            try:  # As `fuse.run`, which would double the cost of a routine fact.
                if fuse.intact:
                    handler(fact)
            except Exception as error:  # noqa: BLE001 - the fuse records it
                fuse.absorb(error)

    def lose(self, part: str, reason: str) -> None:
        """A part of capture is off."""
        self._lost = {part: reason} | self._lost  # A new one: the exchange between ranks calls from its thread.
        for rule, fuse in self._rules:
            fuse.intact &= not blind_spots.is_misled(rule, part)

    def take_alarm(self) -> bool:
        """Whether a new error or warning, which a faulty kernel could cause, has come since the last call."""
        alarmed, self._alarmed = self._alarmed, False
        return alarmed

    def findings(self) -> list[Finding]:
        self.changed = False
        reserve = {rule.name for rule, _ in self._rules if rule.last_resort}
        alarmed = any(finding.severity is not Severity.NOTE for finding in self._findings.values())
        findings = [finding for finding in self._findings.values() if not (alarmed and finding.rule in reserve)]
        folded = fold(findings, catalogue.symptoms())
        kept = [_by_cell(each) for each in map(waivers.apply, folded) if each is not None]
        self.ignored = len(folded) - len(kept)
        return kept

    def not_checked(self, all_because: str, tapes_because: str) -> list[NotChecked]:
        """A reason given here stands for every rule, or for every rule that needs tapes."""
        found = {finding.rule for finding in self._findings.values()}
        entries = []
        for rule, fuse in self._rules:
            lost = blind_spots.reason(rule, self._lost)
            reason = lost or fuse.run(rule.unable)
            if not fuse.intact:
                reason = lost or "switched off by an internal error"
            elif rule.name in found:
                continue
            elif all_because:
                reason = all_because
            elif tapes_because and (
                rule.run.deep_steps < rule.needs_tapes or (rule.needs_audit and not rule.run.audit.seen)
            ):
                reason = tapes_because
            if reason:
                entries.append(NotChecked(rule.name, reason))
        return entries

    def _receive(self, outcome: Outcome) -> None:
        if isinstance(outcome, Finding):
            is_new = outcome.key not in self._findings and outcome.severity is not Severity.NOTE
            self._alarmed |= is_new and outcome.rule in catalogue.symptoms()["kernel/wrong-result"]
            self._findings[outcome.key] = outcome
        elif isinstance(outcome, Withdrawal):
            del self._findings[outcome.key]
        else:
            self.requests.append(outcome)
            return
        self.changed = True


def _by_cell(finding: Finding) -> Finding:
    """A notebook's cell has a made-up file name, which tells its user nothing."""

    def renamed(place: Place) -> Place:
        return dataclasses.replace(place, file=source.cell(place.file) or place.file)

    location = finding.location and renamed(finding.location)
    return dataclasses.replace(finding, location=location, related=tuple(map(renamed, finding.related)))
