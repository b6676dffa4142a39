"""Gradient clipping never touches a gradient that is then applied.

Clipping works only between `backward()` and `step()`, and only on the tensors that it is given. A generator
such as `model.parameters()` is empty the second time that it is used, and `clamp()` returns a copy, whereas
`clamp_()` works in place.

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

from dataclasses import dataclass, field

from gradsleuth.analysis.code import source
from gradsleuth.analysis.loop.ledger import MEASURING_LIMIT, Contribution, GradientsApplied
from gradsleuth.facts.measurements import MeasuredClip, SamplingGap
from gradsleuth.facts.tape import Phase, Tape
from gradsleuth.rules import wording
from gradsleuth.rules.base import BoundedDict, Parameter, Severity, Site, on
from gradsleuth.rules.loop.scope import ClippingRule

CALLS = 3  # An occasional step without gradients does not happen this many times in a row.
TAPES = 2  # A clamp's result must go unread on this many tapes.
_CLAMPS = ("clamp", "clamp_min", "clamp_max")


@dataclass
class _ClipLine:
    ineffective: int = 0
    effective: int = 0
    pending: list[tuple[Contribution, int]] | None = None
    """The contributions that the latest call clipped, each with how often it had been used by then."""
    scope: list[Parameter] = field(default_factory=list)
    unclipped: GradientsApplied | None = None
    """An update since the latest call that applied gradients which nothing had clipped."""


class ClipWithoutEffect(ClippingRule):
    name = "loop/clip-without-effect"
    examines = "call of gradient clipping"
    explains = ("gradient/exploding", "gradient/always-zero")
    needs_updates = CALLS + 1
    needs_tapes = TAPES

    def start(self) -> None:
        self._lines: BoundedDict[Site | None, _ClipLine] = BoundedDict(_ClipLine)
        self._dropped_clamps: BoundedDict[Site | None, int] = BoundedDict(int)

    def why_not_applicable(self) -> str | None:
        return super().why_not_applicable() if self.run.deep_steps >= TAPES else None

    @on(Tape)
    def on_tape(self, tape: Tape) -> None:
        clamps = [o for o in tape.operators if o.name in _CLAMPS and o.phase is Phase.FORWARD and o.outputs]
        if not clamps:
            return
        read = {value.storage for operator in tape.operators for value in operator.inputs}
        stepped = {value.storage for o in tape.operators if o.phase is Phase.OPTIMIZER for value in o.inputs}
        freed_unread = {index for index, storage in enumerate(tape.storages) if storage.freed_before is not None} - read
        dropped = [o for o in clamps if o.outputs[0].storage in freed_unread and o.inputs[0].storage in stepped]
        for site, clamp in {clamp.site: clamp for clamp in dropped}.items():
            self._dropped_clamps[site] += 1
            if self._dropped_clamps[site] == TAPES:
                # A forward pass may compute a bounded copy of a weight, and then have no use for it.
                may_be_unneeded = clamp.grad_enabled and clamp.inputs[0].requires_grad and source.assigned(site)
                self.report(
                    Severity.NOTE if may_be_unneeded else Severity.ERROR,
                    "the result of this clamp is thrown away, so nothing is clipped",
                    at=site,
                    fix="use the in-place clamp_(), or nn.utils.clip_grad_value_() for gradients",
                    parameters=[p for each in dropped if each.site == site and (p := each.inputs[0].parameter)],
                    details=["the clamped copy is freed without being read, and the optimizer uses the original"],
                    evidence={"tensors": sum(each.site == site for each in dropped)},
                )

    @on(SamplingGap)
    def on_sampling_gap(self, _: SamplingGap) -> None:
        for line in self._lines.values():
            line.pending = line.unclipped = None

    @on(GradientsApplied)
    def on_gradients_applied(self, fact: GradientsApplied) -> None:
        if fact.fresh and not any(each.clipped for each in fact.fresh):
            for line in self._lines.values():
                if line.unclipped is None or not fact.gradients.keys().isdisjoint(line.scope):
                    line.unclipped = fact

    @on(MeasuredClip)
    def on_measured_clip(self, fact: MeasuredClip) -> None:
        self.examined()
        if fact.limit >= MEASURING_LIMIT:
            return
        line, ledger = self._lines[fact.site], self.run.ledger
        unknown = any(ledger.state(parameter).untracked for parameter in fact.before.gradients)
        if unknown or any(contribution.uses > uses for contribution, uses in line.pending or ()):
            line.effective, line.ineffective = line.effective + 1, 0
            if line.effective > 1:  # One effective call proves nothing, since a generator lasts for one call.
                self.withdraw(fact.site)
        elif line.pending is not None and line.unclipped is not None:
            line.ineffective += 1
            if line.ineffective == CALLS and line.effective <= 1:
                self._report(fact, line.unclipped)
        unapplied = (each for each in ledger.contributions(fact.before.gradients) if not each.applied_by)
        line.pending = [(each, each.uses) for each in unapplied]
        line.scope, line.unclipped = fact.before.scope, None

    def _report(self, clip: MeasuredClip, applied: GradientsApplied) -> None:
        update, scope = applied.update, clip.before.scope
        contributions = self.run.ledger.contributions(scope)
        fix = "clip after backward() and before step()"
        if not scope:
            message = "clipping is given no tensors"
            fix = "call model.parameters() each time, or keep it as a list: a generator is empty after one use"
        elif applied.gradients.keys().isdisjoint(scope):
            if not contributions and any(parameter.optimizers for parameter in scope):
                return  # This part of the model is not being trained at the moment.
            message = f"clipping is given {wording.names(scope)}, which the step that follows does not update"
            fix = "pass the parameters of the optimizer that steps next"
        elif not any(self.run.histories[parameter].nonzero for parameter in scope):
            return
        elif contributions:
            message = "clipping sees only gradients that a step has already applied"
        else:
            message = f"clipping runs while none of its {len(scope)} parameter tensors has a gradient"
        norm = wording.total_norm(gradient.norm for gradient in update.before.gradients.values())
        self.report(
            Severity.ERROR,
            message,
            at=clip.site,
            fix=fix,
            related=[
                (applied.passes[-1].site if applied.passes else None, "the gradients are computed here"),
                (update.site, "the gradients are applied here, unclipped"),
            ],
            parameters=update.changes,
            details=[f"the limit is {wording.figure(clip.limit)}; the step applied a norm of {wording.figure(norm)}"],
            evidence={"limit": clip.limit, "applied_norm": norm, "tensors": len(scope), "calls": CALLS},
        )
