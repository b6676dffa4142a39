"""The chosen rules, each behind its own fuse, and the findings that they stand by."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping

from gradsleuth.analysis.code import source
from gradsleuth.analysis.run import Run
from gradsleuth.capture.core.boundary import ErrorBoundary
from gradsleuth.facts.base import Fact, Handler, handlers
from gradsleuth.facts.components import Component
from gradsleuth.facts.findings import Finding, NotChecked, Place, Severity
from gradsleuth.facts.requests import Request
from gradsleuth.rules import catalogue, suppressions
from gradsleuth.rules.base import Outcome, Rule, Withdrawal
from gradsleuth.rules.folding import fold


class RuleEngine:
    def __init__(self, names: Iterable[str], run: Run, fault: Callable[[str, Exception], None]) -> None:
        self.requests: list[Request] = []
        self.changed = self._alarmed = False
        self.ignored = 0
        self._findings: dict[str, Finding] = {}
        self._lost: dict[str, str] = {}
        self._rules: list[tuple[Rule, ErrorBoundary]] = []
        self._handlers: dict[type[Fact], list[tuple[ErrorBoundary, Handler]]] = {}
        for name in names:
            rule, boundary = catalogue.rules()[name](run, self._receive), ErrorBoundary(name, fault)
            boundary.run(rule.start)
            self._rules.append((rule, boundary))
            for kind, handler in handlers(rule):
                self._handlers.setdefault(kind, []).append((boundary, handler))

    def hear(self, fact: Fact) -> None:
        for boundary, handler in self._handlers.get(type(fact), ()):
            try:  # As `fuse.run`, which would double the cost of a routine fact.
                if boundary.enabled:
                    handler(fact)
            except Exception as error:  # noqa: BLE001 - the fuse records it
                boundary.absorb(error)

    def lose(self, part: str, reason: str) -> None:
        """A part of capture is off."""
        self._lost = {part: reason} | self._lost  # A new one: the exchange between ranks calls from its thread.
        for rule, boundary in self._rules:
            boundary.enabled &= all(each.value != part for each in rule.requires)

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
        kept = [_by_cell(each) for each in map(suppressions.apply, folded) if each is not None]
        self.ignored = len(folded) - len(kept)
        return kept

    def not_checked(self, all_because: str, tapes_because: str) -> list[NotChecked]:
        """A reason given here stands for every rule, or for every rule that needs tapes."""
        found = {finding.rule for finding in self._findings.values()}
        entries = []
        for rule, boundary in self._rules:
            lost = _lost_because(rule, self._lost)
            reason = lost or boundary.run(rule.why_not_checked)
            if not boundary.enabled:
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


def _lost_because(rule: Rule, lost: Mapping[str, str]) -> str | None:
    """Return why a component that the rule needs is lost, if one is. `lost` gives the reason for each lost part."""
    implied = [Component.TAPE] if rule.needs_tapes or rule.needs_audit else []
    needed = {component.value for component in (*rule.uses, *rule.requires, *implied)}
    return next((reason for part, reason in lost.items() if part in needed), None)


def _by_cell(finding: Finding) -> Finding:
    """A notebook's cell has a made-up file name, which tells its user nothing."""

    def renamed(place: Place) -> Place:
        return dataclasses.replace(place, file=source.cell(place.file) or place.file)

    location = finding.location and renamed(finding.location)
    return dataclasses.replace(finding, location=location, related=tuple(map(renamed, finding.related)))
