"""The base class of the rules that report a NaN or an infinity. Each rule handles one kind of origin."""

from dataclasses import dataclass, field
from typing import ClassVar

from gradsleuth.analysis.numerics.non_finite import Harm, NonFiniteEvent
from gradsleuth.analysis.numerics.tape_origin import NonFiniteOrigin, OperandSummary, OriginKind
from gradsleuth.facts.units import counted
from gradsleuth.rules import wording
from gradsleuth.rules.base import Component, PlotKind, Rule, Severity, Site, on

SYMPTOMS = ("gradient/always-zero", "gradient/vanishing", "update/not-applied")

_SEVERITIES = {Harm.CONTAINED: Severity.NOTE, Harm.LOSS_ONLY: Severity.WARNING, Harm.PERSISTENT: Severity.WARNING}


@dataclass
class Explanation:
    """The parts of a finding that depend on the kind of origin."""

    message: str
    fix: str
    site: Site | None
    details: list[str] = field(default_factory=list)
    related: list[tuple[Site | None, str]] = field(default_factory=list)
    intended: bool = False
    """Whether the program seems to provoke the overflow on purpose, which makes the finding a note."""


class OriginRule(Rule):
    origin_kinds: ClassVar[tuple[OriginKind, ...]]
    explains: ClassVar[tuple[str, ...]] = SYMPTOMS
    uses: ClassVar[tuple[Component, ...]] = (Component.SAVED_TENSORS,)
    plots = (PlotKind.LOSS,)

    def start(self) -> None:
        self._reports: dict[NonFiniteEvent, tuple[Site | None, Explanation]] = {}
        """The current events that this rule has reported, each with the line of its finding."""

    def why_not_checked(self) -> str | None:
        readable = self.run.first_losses or self.run.non_finite.events
        return None if readable else "the loss is not a single number that gradsleuth can read"

    def why_passed(self) -> str | None:
        return f"tested {counted(self.run.step, 'step')} for a NaN or an infinity"

    def explain(self, event: NonFiniteEvent, origin: NonFiniteOrigin) -> Explanation:
        raise NotImplementedError

    @on(NonFiniteEvent)
    def on_non_finite_event(self, event: NonFiniteEvent) -> None:
        """Models that fail on the same line share a finding."""
        sites = [self._reports.pop(event)[0]] if event in self._reports else []
        self._reports = {each: told for each, told in self._reports.items() if each in self.run.non_finite.events}
        if event.origin.kind in self.origin_kinds and not (event.scaled and event.harm is Harm.CONTAINED):
            explanation = self.explain(event, event.origin)
            self._reports[event] = (explanation.site or event.site, explanation)
            sites.append(explanation.site or event.site)
        for site in dict.fromkeys(sites):
            if events := [each for each, (at, _) in self._reports.items() if at == site]:
                self._report(site, events)
            else:
                self.withdraw(site)

    def _report(self, site: Site | None, events: list[NonFiniteEvent]) -> None:
        event = min(events, key=lambda each: (-each.harm, each.origin.step))
        origin, explanation = event.origin, self._reports[event][1]
        repeated = [f"this line has failed in the same way for {len(events)} models"] if len(events) > 1 else []
        self.report(
            Severity.NOTE if explanation.intended else _SEVERITIES.get(event.harm, Severity.ERROR),
            explanation.message,
            at=site,
            fix=explanation.fix,
            related=[*explanation.related, *origin.related][:3] or [(event.site, "backward() is called here")],
            parameters=[parameter for each in events for parameter in each.parameters],
            details=[*explanation.details, _consequence(event), *repeated],
            evidence={
                "operator": wording.operator(origin.operator) or None,
                "phase": origin.kind.name.lower(),
                "born_on_step": origin.step,
                "inferred": origin.inferred,
                "poisoned_parameters": len(event.weights),
            },
        )


def describe(found: OperandSummary) -> str:
    """Return a description such as "float32 [16, 3] from 0 to 1"."""
    if 0 in found.shape:
        return "an empty tensor"
    return f"{found.dtype} {wording.shape(found.shape)} {wording.extent(found.extent)}"


def describe_inputs(origin: NonFiniteOrigin) -> list[str]:
    return [f"the operator was given {' and '.join(map(describe, origin.operands))}"] if origin.operands else []


def in_module(origin: NonFiniteOrigin) -> str:
    return f" in {origin.module}" if origin.module else ""


def _consequence(event: NonFiniteEvent) -> str:
    what = "loss" if event.in_loss else "gradients"
    return {
        Harm.CONTAINED: f"the non-finite value reached the {what}, but not the weights",
        Harm.LOSS_ONLY: "the non-finite value reached the loss, and the step went ahead with finite gradients",
        Harm.PERSISTENT: f"non-finite values have reached the {what} on {event.steps} steps since then",
        Harm.FATAL: "the program then raised an error",
        Harm.WEIGHTS: f"non-finite values have reached {wording.names(event.weights)}",
    }[event.harm]
