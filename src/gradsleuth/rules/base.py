"""The base class of every rule, and the names that most rules need. CONTRIBUTING.md shows how to add a rule."""

import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Generic, TypeVar

from gradsleuth.analysis.run import Run
from gradsleuth.facts.base import on
from gradsleuth.facts.components import Component
from gradsleuth.facts.findings import Evidence, Finding, PlotKind, Severity
from gradsleuth.facts.requests import Request
from gradsleuth.facts.subjects import Optimizer, Parameter, Site
from gradsleuth.rules import framework_locations, reporting, wording
from gradsleuth.rules.framework_locations import FrameworkSetting, Related

__all__ = [
    "MAX_MODELS",
    "BoundedDict",
    "Component",
    "Evidence",
    "FrameworkSetting",
    "Optimizer",
    "Parameter",
    "PlotKind",
    "Related",
    "Rule",
    "Severity",
    "Site",
    "on",
]

K = TypeVar("K")
V = TypeVar("V")

MAX_ENTRIES = 256  # Lines or objects about which one rule keeps state at a time.
MAX_MODELS = 8  # The same limit for a rule that keeps a lot about each model.
MAX_FINDINGS = 20  # Findings from one rule. More would be the same fault over again.


@dataclass(frozen=True)
class Withdrawal:
    """Later steps have shown that a finding was premature."""

    key: str


Outcome = Finding | Withdrawal | Request


class BoundedDict(dict[K, V], Generic[K, V]):
    """A `defaultdict` that forgets its oldest entry when it is full."""

    def __init__(self, factory: Callable[[], V], limit: int = MAX_ENTRIES) -> None:
        super().__init__()
        self._factory, self._limit = factory, limit

    def __missing__(self, key: K) -> V:
        value = self[key] = self._factory()
        return value

    def __setitem__(self, key: K, value: V) -> None:
        if len(self) >= self._limit and key not in self:
            del self[next(iter(self))]
        super().__setitem__(key, value)


class Rule:
    """A rule handles facts in methods that are marked with `@on`. The docstring of its module is its manual page."""

    name: ClassVar[str]
    explains: ClassVar[tuple[str, ...]] = ()
    """The findings of these rules, on the same parameters, are symptoms, and are shown under this rule's finding."""
    symptom_of: ClassVar[tuple[str, ...]] = ()
    """This rule's findings are symptoms of these rules, or of any rule of these families."""
    last_resort: ClassVar[bool] = False
    """This rule's findings are shown only while no rule has an error or a warning."""
    plots: ClassVar[tuple[PlotKind, ...]] = ()
    """Beside each finding, the HTML report draws the first of these plots that has data."""
    framework_settings: ClassVar[tuple[FrameworkSetting, ...]] = ()
    """When a framework owns the loop, a finding moves to the line that gives it the first of these settings."""
    uses: ClassVar[tuple[Component, ...]] = ()
    """If one of these is lost, the rule keeps running and its findings hold, but it is listed as not checked."""
    requires: ClassVar[tuple[Component, ...]] = ()
    """If one of these is lost, the rule is switched off, since it would take an unseen call for a missing one."""
    needs_steps: ClassVar[int] = 0
    """With fewer measured steps, the rule is listed as not checked. The other `needs_` limits work alike."""
    needs_updates: ClassVar[int] = 0
    """This counts measured optimizer steps."""
    needs_tapes: ClassVar[int] = 0
    needs_batches: ClassVar[int] = 0
    """This counts steps whose model call was traced."""
    needs_labels: ClassVar[bool] = False
    needs_audit: ClassVar[bool] = False

    def __init__(self, run: Run, send: Callable[[Outcome], None]) -> None:
        self.run = run
        self.send = send
        """Call this with one of the requests in `facts/requests.py`, to ask for more evidence."""
        self._reported: set[str] = set()

    def start(self) -> None:
        """Set up the rule's own state, before it receives any fact."""

    @classmethod
    def manual(cls) -> str:
        return (sys.modules[cls.__module__].__doc__ or cls.name).strip()

    def why_not_checked(self) -> str | None:
        """Return why this run lacked the evidence on which the rule could have reported, or None if it had it."""
        run = self.run
        for needed, seen, noun, verb, remedy in (
            (self.needs_tapes, run.deep_steps, "step", "recorded operator by operator", ", or use --deep-at"),
            (self.needs_steps, run.measured_steps, "backward pass", "measured", ""),
            (self.needs_updates, run.measured_updates, "optimizer step", "measured", ""),
            (self.needs_batches, run.training_batches, "step", "seen to call a model", ""),
        ):
            if not seen and needed:
                return f"no {noun} was {verb}"
            if seen < needed:
                counted = f"1 {noun} was" if seen == 1 else f"{seen} {noun}{'es' if noun.endswith('s') else 's'} were"
                return f"only {counted} {verb}; train for more steps{remedy}"
        if self.needs_audit and (run.audit.skip_reason or not run.audit.checked):
            return run.audit.skip_reason or "no operator call could be compared with a reference"
        if self.needs_labels and not run.labelled_batches:
            return "labels can be read only from a step with exactly one of PyTorch's own losses, and no step had that"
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
        """Report a finding at the line `at`. A rule has one finding for each line, and a later report replaces it.

        `message` says what happened, `details` give the measured figures in words, and `evidence` gives them as data
        for the JSON report. `parameters` are those affected, and `subjects` name anything else that is. Symptoms are
        folded under their cause where these names overlap.
        """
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
        """Take back the finding at this line, if there is one, because later steps have disproved it."""
        if self._reported and self.has_reported(site):
            self._reported.remove(self._key(site))
            self.send(Withdrawal(self._key(site)))

    def _key(self, site: Site | None) -> str:
        return reporting.key(self.name, site)
