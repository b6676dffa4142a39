"""A GradScaler's factor is applied and removed an unequal number of times, or it skips every step.

Each loss must go through `scaler.scale()`, and each optimizer through `scaler.step()`, which removes the
factor and skips the step after an overflow. A scaler that is built anew on each step never finds a factor
that fits.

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

from __future__ import annotations

import math
from dataclasses import dataclass

from gradsleuth.analysis.loop.ledger import GradientsApplied
from gradsleuth.facts.base import on
from gradsleuth.facts.findings import Severity
from gradsleuth.facts.loop import ScalerStep
from gradsleuth.facts.measurements import MeasuredBackward, Unscale
from gradsleuth.facts.subjects import Site
from gradsleuth.rules import wording
from gradsleuth.rules.base import BoundedDict, Rule

SKIPS = 30  # Each skip halves the factor. From 65,536, this many take it far below 1.


@dataclass
class _Skips:
    running: int = 0
    scalers: int = 0


class ScalerMisuse(Rule):
    name = "loop/scaler-misuse"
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

    @on(MeasuredBackward)
    def passed(self, fact: MeasuredBackward) -> None:
        """A scaled gradient that is kept on a plain tensor may carry the factor into a later loss."""
        if (fact.scale or 1) > 1:
            self._caches_gradients = fact.differentiated or not any(p.optimizers for p in fact.written)

    @on(GradientsApplied)
    def spent(self, fact: GradientsApplied) -> None:
        update = fact.update
        if update.through_scaler or self.has_reported(update.site):
            return
        shares = [s for c in fact.contents.values() for s in c.fresh if (s.origin.scale or 1) > 1]
        norm = wording.total(gradient.norm for gradient in update.before.gradients.values())
        if shares and not any(share.unscaled or share.edited for share in shares):
            message = f"this step applies gradients that are still scaled by {shares[0].origin.scale:g}"
        elif shares and not math.isfinite(norm):
            message = "this step applies overflowed gradients, which scaler.step() would have skipped"
        else:
            return
        self.report(
            Severity.ERROR,
            message,
            at=update.site,
            fix="call scaler.step(optimizer) in place of optimizer.step(), then scaler.update()",
            related=[(shares[0].origin.site, "the scaled loss is backpropagated here")],
            parameters=update.changes,
            details=[f"gradient norm {wording.figure(norm)} at the step"],
            evidence={"scale": shares[0].origin.scale, "gradient_norm": norm},
        )

    @on(Unscale)
    def unscaled(self, fact: Unscale) -> None:
        shares = self.run.ledger.shares(fact.before.gradients) if fact.scale > 1 else []
        for share in shares:
            if share.edited or share.uses:
                continue
            if share.origin.scale == 1 and not self._caches_gradients:
                at, other = share.origin.site, (fact.site, "its gradients are divided here")
                message = f"this loss is not scaled, yet its gradients are divided by {fact.scale:g}"
                fix = "backpropagate scaler.scale(loss), as for every loss that this optimizer applies"
            elif share.unscaled > 1:
                at, other = fact.site, (share.origin.site, "they are accumulated here")
                message = f"accumulated gradients are divided by {fact.scale:g} more than once"
                fix = "call unscale_() and update() only on the passes that end in a step"
            else:
                continue
            norm = wording.total(gradient.norm for gradient in fact.after.gradients.values())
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
    def stepped(self, fact: ScalerStep) -> None:
        skips = self._skips[fact.site]
        if not fact.skipped:
            if skips.running >= SKIPS:
                self.withdraw(fact.site)
            skips.running = skips.scalers = 0
            return
        skips.running += 1
        skips.scalers += fact.first_use
        rebuilt = skips.scalers > 1
        if skips.running != SKIPS or not (rebuilt or (fact.scale or 0) < 1):
            skips.running -= skips.running == SKIPS  # Still coming down from a very high factor.
            return
        self.report(
            Severity.ERROR,
            f"the scaler has skipped {SKIPS} steps running, because the gradients are not finite",
            at=fact.site,
            fix="build one GradScaler before the loop, and keep it"
            if rebuilt
            else "no factor helps, so find the NaN or overflow in the forward pass, or use bfloat16",
            related=[(fact.scaler_built_at, "it starts afresh here" if rebuilt else "it is built here")],
            parameters=fact.optimizer.parameters,
            details=[f"its factor is {wording.figure(fact.scale)}"],
            evidence={"skipped": SKIPS, "scale": fact.scale, "scalers": max(skips.scalers, 1)},
        )
