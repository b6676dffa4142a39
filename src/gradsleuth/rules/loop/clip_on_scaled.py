"""Gradients are clipped while they are still multiplied by a GradScaler's scale.

In effect, the clipping limit is then divided by the scale, which starts at 65,536, and the optimizer gets almost
no gradient. A limit that has been multiplied by the scale is not reported. The finding is a note if the
scale is so small that the limit still acts as 0.01 or more.

Bad:

    scaler = torch.amp.GradScaler("cpu")
    for x, y in batches:
        optimizer.zero_grad()
        scaler.scale(loss_fn(model(x), y)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()

Good:

    scaler = torch.amp.GradScaler("cpu")
    for x, y in batches:
        optimizer.zero_grad()
        scaler.scale(loss_fn(model(x), y)).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
"""

import math

from gradsleuth.facts.measurements import MeasuredClip
from gradsleuth.rules import wording
from gradsleuth.rules.base import Severity, Site, on
from gradsleuth.rules.loop.scope import ClippingRule

MIN_INTENDED_LIMIT = 0.01  # A limit for unscaled gradients. The limits in common use run from 0.1 to 100.


class ClipOnScaled(ClippingRule):
    name = "loop/clip-on-scaled-gradients"
    examines = "call of gradient clipping"
    explains = ("update/lost-to-rounding", "update/not-applied", "gradient/vanishing")
    needs_steps = 1

    def start(self) -> None:
        self._proved: set[Site | None] = set()

    def why_not_applicable(self) -> str | None:
        return (
            super().why_not_applicable() if self.run.ledger.scales else "the program scales no loss with a GradScaler"
        )

    @on(MeasuredClip)
    def on_measured_clip(self, fact: MeasuredClip) -> None:
        held = [parameter for parameter in fact.before.gradients if parameter.optimizers]
        contributions = self.run.ledger.contributions(held)
        self.examined(count=bool(contributions))
        if not contributions or any(c.unscaled or c.edited for c in contributions):
            return
        scale = min(each.origin.scale or 1.0 for each in contributions)
        norm = wording.total_norm(gradient.norm for gradient in fact.before.gradients.values())
        is_tiny = fact.limit / scale < MIN_INTENDED_LIMIT
        if scale <= 1 or fact.site in self._proved or not fact.limit < norm < math.inf:
            return
        if fact.limit > 1 and math.isclose(float(f"{fact.limit / scale:.2g}") * scale, fact.limit):
            return  # The limit is a round number that was multiplied by the scale.
        if is_tiny:
            self._proved.add(fact.site)
        elif self.has_reported(fact.site):
            return
        self.report(
            Severity.ERROR if is_tiny else Severity.NOTE,
            f"gradients are clipped while still scaled by {scale:g}",
            at=fact.site,
            fix="call scaler.unscale_(optimizer) before clipping",
            related=[(contributions[-1].origin.site, "the scaled loss is backpropagated here")],
            parameters=held,
            details=[
                f"the true gradient norm is {wording.figure(norm / scale)}; the limit of "
                f"{wording.figure(fact.limit)} acts as {wording.figure(fact.limit / scale)}"
            ],
            evidence={"scale": scale, "limit": fact.limit, "true_norm": norm / scale},
        )
