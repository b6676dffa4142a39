"""Gradient clipping never touches a gradient that is then applied.

Clipping works only between `backward()` and `step()`, and only on the tensors that it is given. A generator
such as `model.parameters()` is empty the second time that it is used, and `clamp()` returns a copy where
`clamp_()` is meant.

Bad:

    for x, y in batches:
        optimizer.zero_grad()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        loss_fn(model(x), y).backward()
        optimizer.step()

Good:

    for x, y in batches:
        optimizer.zero_grad()
        loss_fn(model(x), y).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
"""

from __future__ import annotations

from dataclasses import dataclass, field

from gradsleuth.analysis.code import source
from gradsleuth.analysis.loop.ledger import MEASURING_LIMIT, Contribution, GradientsApplied
from gradsleuth.facts.base import on
from gradsleuth.facts.components import Component
from gradsleuth.facts.findings import Severity
from gradsleuth.facts.measurements import MeasuredClip, SamplingGap
from gradsleuth.facts.subjects import Parameter, Site
from gradsleuth.facts.tape import Phase, Tape
from gradsleuth.rules import wording
from gradsleuth.rules.base import BoundedDict, Rule

CALLS = 3  # A step without gradients now and then does not come this many times running.
TAPES = 2  # On which a clamp's result must go unread.
_CLAMPS = ("clamp", "clamp_min", "clamp_max")


@dataclass
class _Line:
    idle: int = 0
    effective: int = 0
    pending: list[tuple[Contribution, int]] | None = None
    """What the latest call clipped, with how often each had been used by then."""
    scope: list[Parameter] = field(default_factory=list)
    unclipped: GradientsApplied | None = None
    """A step since then that applied gradients which nothing had clipped."""


class ClipWithoutEffect(Rule):
    name = "loop/clip-without-effect"
    requires = (Component.CLIPPING,)
    explains = ("gradient/exploding", "gradient/always-zero")
    needs_updates = CALLS + 1

    def start(self) -> None:
        self._lines: BoundedDict[Site | None, _Line] = BoundedDict(_Line)
        self._drops: BoundedDict[Site | None, int] = BoundedDict(int)

    @on(Tape)
    def taped(self, tape: Tape) -> None:
        clamps = [o for o in tape.operators if o.name in _CLAMPS and o.phase is Phase.FORWARD and o.outputs]
        if not clamps:
            return
        read = {value.storage for operator in tape.operators for value in operator.inputs}
        stepped = {value.storage for o in tape.operators if o.phase is Phase.OPTIMIZER for value in o.inputs}
        dropped = [
            clamp
            for clamp in clamps
            if (result := clamp.outputs[0].storage) is not None
            and result not in read
            and tape.storages[result].died is not None
            and clamp.inputs[0].storage in stepped
        ]
        for site in {clamp.site for clamp in dropped if not source.assigned(clamp.site)}:
            self._drops[site] += 1
            if self._drops[site] == TAPES:
                self.report(
                    Severity.ERROR,
                    "the result of this clamp is thrown away, so nothing is clipped",
                    at=site,
                    fix="use the in-place clamp_(), or nn.utils.clip_grad_value_() for gradients",
                    details=["the copy is freed unread, and the optimizer works on the original"],
                    evidence={"tensors": sum(clamp.site == site for clamp in dropped)},
                )

    @on(SamplingGap)
    def gap(self, _: SamplingGap) -> None:
        for line in self._lines.values():
            line.pending = line.unclipped = None

    @on(GradientsApplied)
    def spent(self, fact: GradientsApplied) -> None:
        fresh = [share for content in fact.contents.values() for share in content.fresh]
        if fresh and not any(share.clipped for share in fresh):
            for line in self._lines.values():
                if line.unclipped is None or not fact.contents.keys().isdisjoint(line.scope):
                    line.unclipped = fact

    @on(MeasuredClip)
    def clipped(self, fact: MeasuredClip) -> None:
        if fact.limit >= MEASURING_LIMIT:
            return
        line, ledger = self._lines[fact.site], self.run.ledger
        unknown = any(ledger.account(parameter).foreign for parameter in fact.before.gradients)
        if unknown or any(share.uses > uses for share, uses in line.pending or ()):
            line.effective, line.idle = line.effective + 1, 0
            if line.effective > 1:  # A generator lasts for one call.
                self.withdraw(fact.site)
        elif line.pending is not None and line.unclipped is not None:
            line.idle += 1
            if line.idle == CALLS and line.effective <= 1:
                self._report(fact, line.unclipped)
        unapplied = (share for share in ledger.shares(fact.before.gradients) if not share.applied_by)
        line.pending = [(share, share.uses) for share in unapplied]
        line.scope, line.unclipped = fact.before.scope, None

    def _report(self, clip: MeasuredClip, spent: GradientsApplied) -> None:
        update, scope = spent.update, clip.before.scope
        shares = self.run.ledger.shares(scope)
        fix = "clip after backward() and before step()"
        if not scope:
            message = "clipping is given no tensors"
            fix = "pass model.parameters() anew, or keep them in a list: a generator is empty after one use"
        elif spent.contents.keys().isdisjoint(scope):
            if not shares and any(parameter.optimizers for parameter in scope):
                return  # A part of the model that is resting.
            message = f"clipping is given {wording.names(scope)}, which the step that follows does not update"
            fix = "pass the parameters of the optimizer that steps next"
        elif not any(self.run.histories[parameter].nonzero for parameter in scope):
            return
        elif shares:
            message = "clipping sees only gradients that a step has already applied"
        else:
            message = f"clipping runs while none of its {len(scope)} parameters has a gradient"
        norm = wording.total(gradient.norm for gradient in update.before.gradients.values())
        self.report(
            Severity.ERROR,
            message,
            at=clip.site,
            fix=fix,
            related=[
                (spent.passes[-1].site if spent.passes else None, "the gradients are computed here"),
                (update.site, "and applied here, unclipped"),
            ],
            parameters=update.changes,
            details=[f"the limit is {wording.figure(clip.limit)}; the step applied a norm of {wording.figure(norm)}"],
            evidence={"limit": clip.limit, "applied_norm": norm, "tensors": len(scope), "calls": CALLS},
        )
