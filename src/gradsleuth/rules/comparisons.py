"""What the rules that compare evaluations with training have in common."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from gradsleuth.facts.data.batches import Task
from gradsleuth.facts.data.evaluations import EvaluationComparison, EvaluationsCompared, Score
from gradsleuth.facts.loop import End
from gradsleuth.rules import wording
from gradsleuth.rules.base import Component, Evidence, Rule, Severity, Site, on


@dataclass
class EvaluationFault:
    severity: Severity
    message: str
    fix: str
    places: Sequence[tuple[Site | None, str]]
    """The finding's location, and then its related places. The evaluation's own call is added."""
    details: list[str] = field(default_factory=list)
    evidence: Evidence = field(default_factory=dict)


class ComparisonRule(Rule):
    """Judges the latest comparison of each evaluation, and takes a finding back when a later one disproves it."""

    examines = "evaluation"
    uses = (Component.EVALUATIONS,)
    needs_batches = 1

    def start(self) -> None:
        self._sites: set[Site | None] = set()

    def applies_to(self, comparison: EvaluationComparison) -> bool:
        raise NotImplementedError

    def judge(self, comparison: EvaluationComparison) -> EvaluationFault | None:
        raise NotImplementedError

    @on(EvaluationsCompared, End)
    def on_compared(self, fact: EvaluationsCompared | End) -> None:
        if isinstance(fact, EvaluationsCompared):
            self.examined(count=sum(map(self.applies_to, fact.comparisons)))
        earlier, self._sites = self._sites, set()
        faults = [
            (fault, each)
            for each in filter(self.applies_to, self.run.comparisons.latest)
            if (fault := self.judge(each))
        ]
        for fault, comparison in sorted(faults, key=lambda pair: pair[0].severity.rank):
            self._report(fault, comparison)
        for site in earlier - self._sites:
            self.withdraw(site)

    def _report(self, fault: EvaluationFault, comparison: EvaluationComparison) -> None:
        batch, called = comparison.batch, "the model is evaluated here"
        places = _distinct([*fault.places[:2], (batch.site, called), *fault.places[2:]])
        places = [(site, called if site == batch.site else label) for site, label in places]
        site = places[0][0] if places else None
        if site in self._sites:
            return
        self._sites.add(site)
        named = {"training_score": comparison.training_score, "evaluation_score": comparison.score}
        named["score_with_change"] = comparison.recovery and comparison.recovery.after
        self.report(
            fault.severity,
            fault.message,
            at=site,
            related=places[1:],
            fix=fault.fix,
            parameters=comparison.training_batch.model.parameters,
            details=[*fault.details, _scores(comparison)],
            evidence={name: each.value for name, each in named.items() if each} | fault.evidence,
        )


def _distinct(places: Iterable[tuple[Site | None, str]]) -> list[tuple[Site | None, str]]:
    found: dict[Site | None, str] = {}
    for site, label in places:
        found.setdefault(site, label)
    return [(site, label) for site, label in found.items() if site is not None]


def metric(score: Score) -> str:
    return "balanced accuracy" if score.task is Task.CLASSES else "R²"


def figure(score: Score) -> str:
    return f"{score.value:.0%}" if score.task is Task.CLASSES else wording.figure(score.value)


def comeback(comparison: EvaluationComparison) -> str:
    """Return what the experiment showed, as in "balanced accuracy goes from 25% to 98%"."""
    if comparison.recovery is None:
        return ""
    _, before, after = comparison.recovery
    return f"{metric(after)} goes from {figure(before)} to {figure(after)}"


def _scores(comparison: EvaluationComparison) -> str:
    score, training = comparison.score, comparison.training_score
    when = f"{comparison.samples:,} samples of the evaluation after step {comparison.batch.step:,}"
    if score is None:
        return f"measured on {when}, which could not be scored"
    in_training = "" if training is None else f", and {figure(training)} on the latest training batches"
    chance = figure(score._replace(value=score.chance))
    return f"{metric(score)} is {figure(score)} on {when}{in_training}; a constant prediction scores {chance}"
