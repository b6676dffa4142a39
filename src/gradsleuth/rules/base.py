"""What a rule is: it hears the facts that it names, keeps bounded state, and reports or withdraws."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Generic, TypeVar

from gradsleuth.analysis.run import Run
from gradsleuth.facts.components import Component
from gradsleuth.facts.findings import Evidence, Finding, PlotKind, Severity
from gradsleuth.facts.requests import Request
from gradsleuth.facts.subjects import Parameter, Site
from gradsleuth.rules import framework_locations, reporting, wording
from gradsleuth.rules.framework_locations import FrameworkSetting, Related

K = TypeVar("K")
V = TypeVar("V")

MAX_ENTRIES = 256  # Lines or objects that one rule follows at a time.
MAX_MODELS = 8  # Of which a rule keeps much.
MAX_FINDINGS = 20  # From one rule. More would be the same fault over again.


@dataclass(frozen=True)
class Withdrawal:
    """Later steps have shown that a finding was premature."""

    key: str


Outcome = Finding | Withdrawal | Request


class BoundedDict(dict[K, V], Generic[K, V]):
    """A `defaultdict` that forgets its oldest entry when it is full."""

    def __init__(self, factory: Callable[[], V], most: int = MAX_ENTRIES) -> None:
        super().__init__()
        self._factory, self._most = factory, most

    def __missing__(self, key: K) -> V:
        value = self[key] = self._factory()
        return value

    def __setitem__(self, key: K, value: V) -> None:
        if len(self) >= self._most and key not in self:
            del self[next(iter(self))]
        super().__setitem__(key, value)


class Rule:
    """The docstring of a rule's module is its manual page."""

    name: ClassVar[str]
    explains: ClassVar[tuple[str, ...]] = ()
    """The rules whose findings, on the same parameters, are symptoms of this one's."""
    symptom_of: ClassVar[tuple[str, ...]] = ()
    """The families of which any rule explains this one."""
    last_resort: ClassVar[bool] = False
    """Its findings are shown only while no rule has an error or a warning."""
    plots: ClassVar[tuple[PlotKind, ...]] = ()
    """The HTML report draws the first of these plots that has data beside each finding."""
    framework_settings: ClassVar[tuple[FrameworkSetting, ...]] = ()
    """When a framework owns the loop, a finding moves to the line that gives it the first of these settings."""
    uses: ClassVar[tuple[Component, ...]] = ()
    """If one of these is lost, the rule keeps running and its findings hold, but it is listed as not checked."""
    requires: ClassVar[tuple[Component, ...]] = ()
    """If one of these is lost, the rule is switched off, since it would take an unseen call for a missing one."""
    needs_labels: ClassVar[bool] = False
    needs_audit: ClassVar[bool] = False
    needs_steps: ClassVar[int] = 0
    needs_updates: ClassVar[int] = 0
    needs_tapes: ClassVar[int] = 0
    needs_batches: ClassVar[int] = 0
    """The fewest measured steps, measured updates, deep steps and steps with a model's call from which it can tell."""

    def __init__(self, run: Run, send: Callable[[Outcome], None]) -> None:
        self.run, self.send = run, send
        self._reported: set[str] = set()

    def start(self) -> None:
        """Set up the rule's own state, before it hears anything."""

    @classmethod
    def manual(cls) -> str:
        return (sys.modules[cls.__module__].__doc__ or cls.name).strip()

    def why_not_checked(self) -> str | None:
        """Why its silence does not mean that all is well."""
        for needed, seen, what in (
            (self.needs_tapes, self.run.deep_steps, "deep step"),
            (self.needs_steps, self.run.measured_steps, "measured step"),
            (self.needs_updates, self.run.measured_updates, "measured optimizer step"),
            (self.needs_batches, self.run.training_batches, "watched model call"),
        ):
            if seen < needed:
                return f"needs more {what}s than the {seen} in this run" if seen else f"no {what} ran"
        if self.needs_audit and (self.run.audit.skip_reason or not self.run.audit.checked):
            return self.run.audit.skip_reason or "no operator call could be audited"
        if self.needs_labels and not self.run.labelled_batches:
            return "the labels are read from one of PyTorch's own losses, and no step has exactly one"
        return None

    def has_reported(self, site: Site | None) -> bool:
        return self._key(site) in self._reported

    def report(
        self,
        severity: Severity,
        message: str,
        *,
        at: Site | None,
        fix: str,
        related: Related = (),
        parameters: Iterable[Parameter] = (),
        subjects: Iterable[str] = (),
        details: Sequence[str] = (),
        evidence: Evidence | None = None,
    ) -> None:
        """A rule has one finding for each line. A later report on that line replaces it."""
        key = self._key(at)
        if key not in self._reported and len(self._reported) >= MAX_FINDINGS:
            return
        self._reported.add(key)
        at, related = framework_locations.relocate(self.framework_settings, at, related, self.run.backward_at)
        parameters = list(parameters)
        if any("norm" in detail for detail in details) and any(parameter.share < 1 for parameter in parameters):
            details = [*details, "the parameters are sharded, and norms are those of one rank's part"]
        finding = reporting.finding(
            self.name,
            severity,
            message,
            at=at,
            fix=fix,
            step=self.run.step,
            related=related,
            subjects=[*(p.name for p in wording.as_written(parameters)), *subjects],
            details=details,
            evidence=evidence,
        )
        self.send(replace(finding, key=key))

    def withdraw(self, site: Site | None) -> None:
        if self._reported and self.has_reported(site):
            self._reported.remove(self._key(site))
            self.send(Withdrawal(self._key(site)))

    def _key(self, site: Site | None) -> str:
        return reporting.key(self.name, site)
