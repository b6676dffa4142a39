"""A GradScaler's scale is not applied and removed exactly once, or the scaler skips every step.

Each loss must go through `scaler.scale()`, and each optimizer through `scaler.step()`, which unscales the gradients
and skips the step after an overflow. A scaler that is built again on each step never finds a scale that fits.

Bad:

    scaler = torch.amp.GradScaler("cpu")
    for x, y in batches:
        optimizer.zero_grad()
        scaler.scale(loss_fn(model(x), y)).backward()
        optimizer.step()

Good:

    scaler = torch.amp.GradScaler("cpu")
    for x, y in batches:
        optimizer.zero_grad()
        scaler.scale(loss_fn(model(x), y)).backward()
        scaler.step(optimizer)
        scaler.update()
"""

import math
from dataclasses import dataclass

from gradsleuth.analysis.loop.ledger import GradientsApplied
from gradsleuth.facts.loop import ScalerStep
from gradsleuth.facts.measurements import MeasuredBackward, Unscale
from gradsleuth.rules import wording
from gradsleuth.rules.base import BoundedDict, Severity, Site, on
from gradsleuth.rules.loop.scope import UpdateRule

SKIPS = 30  # Each skipped step halves the scale. From 65,536, this many take it far below 1.


@dataclass
class _Skips:
    streak: int = 0
    scalers: int = 0


class ScalerMisuse(UpdateRule):
    name = "loop/scaler-misuse"
    examines = "step with a GradScaler"
    explains = (
        "gradient/exploding",
        "gradient/always-zero",
        "update/lost-to-rounding",
        "update/not-applied",
        "loop/missing-step",
    )
    needs_steps = 1

    def start(self) -> None:
        self._skips: BoundedDict[Site | None, _Skips] = BoundedDict(_Skips)
        self._caches_gradients = False

    def why_not_applicable(self) -> str | None:
        return None if self.run.ledger.scales else "the program scales no loss with a GradScaler"

    @on(MeasuredBackward)
    def on_measured_backward(self, fact: MeasuredBackward) -> None:
        """Note whether a scaled gradient is kept on a plain tensor, from where it may carry the scale into a loss."""
        if (fact.scale or 1) > 1:
            self._caches_gradients = fact.differentiated or not any(p.optimizers for p in fact.written)

    @on(GradientsApplied)
    def on_gradients_applied(self, fact: GradientsApplied) -> None:
        update = fact.update
        self.examined(count=update.through_scaler or any(c.origin.scale not in (None, 1) for c in fact.fresh))
        if update.through_scaler or self.has_reported(update.site):
            return
        contributions = [c for g in fact.gradients.values() for c in g.fresh if (c.origin.scale or 1) > 1]
        norm = wording.total_norm(gradient.norm for gradient in update.before.gradients.values())
        if contributions and not any(each.unscaled or each.edited for each in contributions):
            message = f"this step applies gradients that are still scaled by {contributions[0].origin.scale:g}"
        elif contributions and not math.isfinite(norm):
            message = "this step applies overflowed gradients, which scaler.step() would have skipped"
        else:
            return
        self.report(
            Severity.ERROR,
            message,
            at=update.site,
            fix="call scaler.step(optimizer) in place of optimizer.step(), then scaler.update()",
            related=[(contributions[0].origin.site, "the scaled loss is backpropagated here")],
            parameters=update.changes,
            details=[f"gradient norm {wording.figure(norm)} at the step"],
            evidence={"scale": contributions[0].origin.scale, "gradient_norm": norm},
        )

    @on(Unscale)
    def on_unscale(self, fact: Unscale) -> None:
        contributions = self.run.ledger.contributions(fact.before.gradients) if fact.scale > 1 else []
        for contribution in contributions:
            if contribution.edited or contribution.uses:
                continue
            if contribution.origin.scale == 1 and not self._caches_gradients:
                at, other = contribution.origin.site, (fact.site, "its gradients are divided here")
                message = f"this loss is not scaled, yet its gradients are divided by {fact.scale:g}"
                fix = "backpropagate scaler.scale(loss), as for every loss that this optimizer applies"
            elif contribution.unscaled > 1:
                at, other = fact.site, (contribution.origin.site, "the gradients are accumulated here")
                message = f"accumulated gradients are divided by {fact.scale:g} more than once"
                fix = "call unscale_() and update() only on the iterations that end in an optimizer step"
            else:
                continue
            norm = wording.total_norm(gradient.norm for gradient in fact.after.gradients.values())
            if not self.has_reported(at):
                self.report(
                    Severity.ERROR,
                    message,
                    at=at,
                    fix=fix,
                    related=[other],
                    parameters=fact.before.gradients,
                    details=[f"gradient norm {wording.figure(norm)} after unscaling"],
                    evidence={"scale": fact.scale, "gradient_norm": norm},
                )
            return

    @on(ScalerStep)
    def on_scaler_step(self, fact: ScalerStep) -> None:
        skips = self._skips[fact.site]
        if not fact.skipped:
            if skips.streak >= SKIPS:
                self.withdraw(fact.site)
            skips.streak = skips.scalers = 0
            return
        skips.streak += 1
        skips.scalers += fact.first_use
        rebuilt = skips.scalers > 1
        if skips.streak != SKIPS or not (rebuilt or (fact.scale or 0) < 1):
            skips.streak -= skips.streak == SKIPS  # The scale may still be falling from a very high start.
            return
        self.report(
            Severity.ERROR,
            f"the scaler has skipped {SKIPS} steps in a row, because the gradients are not finite",
            at=fact.site,
            fix="build one GradScaler before the loop, and keep it"
            if rebuilt
            else "no scale helps, so find the NaN or overflow in the forward pass, or use bfloat16",
            related=[(fact.scaler_built_at, f"the scaler is built {'again ' if rebuilt else ''}here")],
            parameters=fact.optimizer.parameters,
            details=[f"the scale is {wording.figure(fact.scale)}"],
            evidence={"skipped": SKIPS, "scale": fact.scale, "scalers": max(skips.scalers, 1)},
        )
