"""What the rules of the numerics family share: each tells of the births in one kind of place."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import ClassVar

from gradsleuth.analysis.numerics.non_finite import Harm, NonFiniteEvent
from gradsleuth.analysis.numerics.tape_origin import NonFiniteOrigin, OperandSummary, OriginKind
from gradsleuth.facts.base import on
from gradsleuth.facts.findings import Severity
from gradsleuth.facts.subjects import Site
from gradsleuth.rules import wording
from gradsleuth.rules.base import Rule

SYMPTOMS = ("gradient/always-zero", "gradient/vanishing", "update/not-applied")

_SEVERITIES = {Harm.CONTAINED: Severity.NOTE, Harm.REPORTED: Severity.WARNING, Harm.PERSISTENT: Severity.WARNING}


@dataclass
class Explanation:
    message: str
    fix: str
    site: Site | None
    details: list[str] = field(default_factory=list)
    related: list[tuple[Site | None, str]] = field(default_factory=list)
    meant: bool = False


class OriginRule(Rule):
    origin_kinds: ClassVar[tuple[OriginKind, ...]]
    explains: ClassVar[tuple[str, ...]] = SYMPTOMS

    def start(self) -> None:
        self._told: tuple[NonFiniteEvent, Site | None] | None = None

    def why_not_checked(self) -> str | None:
        return None if self.run.first_losses or self.run.non_finite.event else "the loss is not one readable number"

    def account(self, event: NonFiniteEvent, birth: NonFiniteOrigin) -> Explanation:
        raise NotImplementedError

    @on(NonFiniteEvent)
    def broke_out(self, event: NonFiniteEvent) -> None:
        birth = event.birth
        if self._told is not None and self._told[0] is event:
            self.withdraw(self._told[1])
        self._told = None
        if birth.kind not in self.origin_kinds or (event.scaled and event.harm is Harm.CONTAINED):
            return
        account = self.account(event, birth)
        site = account.site or event.site
        self._told = (event, site)
        self.report(
            Severity.NOTE if account.meant else _SEVERITIES.get(event.harm, Severity.ERROR),
            account.message,
            at=site,
            fix=account.fix,
            related=[*account.related, *birth.related][:3] or [(event.site, "it is backpropagated here")],
            details=[*account.details, _consequence(event)],
            evidence={
                "operator": wording.operator(birth.operator) or None,
                "phase": birth.kind.name.lower(),
                "born_on_step": birth.step,
                "inferred": birth.inferred,
                "poisoned_parameters": len(event.victims),
            },
        )


def operand(found: OperandSummary) -> str:
    """Such as "float32 [16, 3] from 0 to 1"."""
    if 0 in found.shape:
        return "an empty tensor"
    return f"{found.dtype} {wording.shape(found.shape)} {wording.extent(found.extent)}"


def inputs(birth: NonFiniteOrigin) -> list[str]:
    return [f"it was given {' and '.join(map(operand, birth.operands))}"] if birth.operands else []


def inside(birth: NonFiniteOrigin) -> str:
    return f" in {birth.module}" if birth.module else ""


def _consequence(event: NonFiniteEvent) -> str:
    what = "loss" if event.in_loss else "gradients"
    return {
        Harm.CONTAINED: f"it reached the {what}, and no weight",
        Harm.REPORTED: "it reached the loss, and the step went ahead with finite gradients",
        Harm.PERSISTENT: f"it has reached the {what} on {event.steps} steps since",
        Harm.FATAL: "the program then raised",
        Harm.POISONED: f"it has reached the weights of {wording.names(event.victims)}",
    }[event.harm]
