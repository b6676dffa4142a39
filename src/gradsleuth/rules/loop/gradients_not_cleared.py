"""Gradients that a step has applied are still there at the next step.

`backward()` adds to `.grad`. Unless the gradients are zeroed after each step, every update also repeats all earlier
updates. Accumulating several backward passes into one step is not reported, and neither is decaying `.grad` by hand.

Bad:

    for x, y in batches:
        loss_fn(model(x), y).backward()
        optimizer.step()

Good:

    for x, y in batches:
        loss_fn(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()
"""

from dataclasses import dataclass

from gradsleuth.analysis.loop.ledger import GradientsApplied
from gradsleuth.facts.loop import ZeroGrad
from gradsleuth.facts.measurements import MeasuredBackward
from gradsleuth.facts.requests import MeasureMore
from gradsleuth.rules import wording
from gradsleuth.rules.base import BoundedDict, Optimizer, Parameter, PlotKind, Rule, Severity, Site, on

UPDATES = 3  # One leftover gradient, as at the turn of an epoch, does no lasting harm.
STALE_SHARE = 0.4  # Fraction of the updates. Zeroing once for every two updates leaves half of them stale.
STALE_STREAK = 8  # Stale updates in a row. After many healthy ones, the fraction would take too long to rise.


@dataclass
class _Count:
    updates: int = 0
    stale: int = 0
    streak: int = 0
    first_norm: float = 0.0


class GradientsNotCleared(Rule):
    name = "loop/gradients-not-cleared"
    examines = "update"
    plots = (PlotKind.GRADIENTS,)
    explains = (
        "gradient/exploding",
        "gradient/always-zero",
        "loop/gradient-leak",
        "loop/scaler-misuse",
        "update/frozen-moves",
    )
    needs_updates = UPDATES + 1

    def start(self) -> None:
        self._counts: BoundedDict[tuple[Optimizer, Site | None], _Count] = BoundedDict(_Count)
        self._cleared_at: Site | None = None
        self._norms: dict[Parameter, float | None] = {}
        self._stale_manual_updates = 0

    def why_not_checked(self) -> str | None:
        manual = not self.run.updates and self.run.measured_steps > UPDATES
        return None if manual else super().why_not_checked()

    @on(ZeroGrad)
    def on_zero_grad(self, fact: ZeroGrad) -> None:
        self._cleared_at = fact.site

    @on(MeasuredBackward)
    def on_measured_backward(self, fact: MeasuredBackward) -> None:
        """Check a loop with no optimizer, where an update shows as weights that moved since the last backward pass."""
        if self.run.updates:
            return
        before = fact.before
        kept = [p for p, g in before.gradients.items() if g.norm and g.norm == self._norms.get(p) and p in fact.written]
        stale = [p for p in kept if before.moved.get(p) and (p in before.read or not p.declared)]
        self._norms = {parameter: gradient.norm for parameter, gradient in fact.after.gradients.items()}
        self.examined(count=any(before.moved.values()))
        self._stale_manual_updates = self._stale_manual_updates + 1 if stale else 0
        if self._stale_manual_updates == UPDATES:
            norm = wording.total_norm(before.gradients[parameter].norm for parameter in stale)
            self.report(
                Severity.ERROR,
                f"the gradients of {wording.names(stale)} are not cleared between updates",
                at=fact.site,
                fix="set .grad to None, or call .grad.zero_(), after each update",
                parameters=stale,
                details=[f"the weights moved, and backward() adds to an old gradient of norm {wording.figure(norm)}"],
                evidence={"stale_updates": UPDATES, "old_norm": norm},
            )

    @on(GradientsApplied)
    def on_gradients_applied(self, fact: GradientsApplied) -> None:
        update = fact.update
        count = self._counts[update.optimizer, update.site]
        stale = {p: c for p, c in fact.gradients.items() if c.fresh and any(not s.edited for s in c.stale)}
        self.examined()
        count.updates += 1
        count.stale += bool(stale)
        norm = wording.total_norm(gradient.norm for gradient in update.before.gradients.values())
        count.first_norm = count.first_norm or norm
        count.streak = count.streak + 1 if stale else 0
        if not stale or self.has_reported(update.site):
            return
        if count.stale < max(UPDATES, STALE_SHARE * count.updates) and count.streak < STALE_STREAK:
            if count.streak > 1:
                self.send(MeasureMore())
            return
        applied = next(iter(stale.values()))
        oldest = applied.stale[0].origin
        self.report(
            Severity.ERROR,
            f"the gradients of {wording.names(stale)} are not cleared between steps",
            at=update.site,
            fix="call zero_grad() on this optimizer once for every step()",
            related=[
                (applied.fresh[-1].origin.site, "this backward pass adds to the old gradients"),
                (self._cleared_at, "this zero_grad() misses these parameters, or runs too seldom"),
            ],
            parameters=stale,
            details=[
                f"the update after step {self.run.step} applied the gradient of step {oldest.step} again",
                f"gradient norm {wording.figure(count.first_norm)} at first, {wording.figure(norm)} now",
            ],
            evidence={"stale_updates": count.stale, "updates": count.updates, "oldest_step": oldest.step},
        )
