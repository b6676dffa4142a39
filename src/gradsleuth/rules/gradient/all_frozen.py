"""A loss is backpropagated for an optimizer whose parameters are all frozen.

PyTorch raises no error as long as anything else in the loss requires a gradient. The usual cause is a
network that is frozen for another's turn and never thawed. An optimizer that idles while others apply the
same loss is left alone.

Bad:

    model.requires_grad_(False)
    for x, y in batches:
        train_on(x.clone().requires_grad_(), y)

Good:

    model.requires_grad_(True)
    for x, y in batches:
        train_on(x.clone().requires_grad_(), y)
"""

from __future__ import annotations

from gradsleuth.analysis.code import frameworks, source
from gradsleuth.analysis.loop.ledger import GradientsApplied
from gradsleuth.facts.base import on
from gradsleuth.facts.findings import PlotKind, Severity
from gradsleuth.facts.measurements import MeasuredBackward, SamplingGap
from gradsleuth.facts.subjects import Optimizer
from gradsleuth.rules import wording
from gradsleuth.rules.base import BoundedDict, Rule
from gradsleuth.rules.framework_locations import FrameworkSetting

UPDATES = 3  # Once may be the seam between two phases of training.


class AllFrozen(Rule):
    name = "gradient/all-frozen"
    plots = (PlotKind.GRADIENTS,)
    framework_settings = (FrameworkSetting.LOSS,)
    explains = ("update/not-in-optimizer", "loop/clip-without-effect")
    needs_updates = UPDATES + 1

    def start(self) -> None:
        self._suspects: list[GradientsApplied] = []
        self._strikes: BoundedDict[Optimizer, int] = BoundedDict(int)

    @on(SamplingGap)
    def gap(self, _: SamplingGap) -> None:
        self._suspects = []

    @on(GradientsApplied)
    def spent(self, fact: GradientsApplied) -> None:
        changes = fact.update.changes.values()
        if fact.passes and not any(change.trainable or change.moved for change in changes):
            self._suspects = [*self._suspects[-UPDATES:], fact]

    @on(MeasuredBackward)
    def passed(self, _: MeasuredBackward) -> None:
        """By the next pass, every optimizer has had its turn with the last."""
        suspects, self._suspects = self._suspects, []
        for fact in suspects:
            update, origin = fact.update, fact.passes[-1]
            if origin.owners != [update.optimizer] or origin.used:
                continue
            self._strikes[update.optimizer] += 1
            if self._strikes[update.optimizer] == UPDATES:
                files = [site.file for site in (update.site, update.optimizer.built_at) if site is not None]
                frozen_at = source.freeze(files, "requires_grad", calls_too=True)
                loaded_at = None if frozen_at else frameworks.frozen_adapter(files)
                what = f"{wording.names(update.changes)} are all frozen" if update.changes else "it has no parameters"
                self.report(
                    Severity.WARNING,
                    f"this step can change nothing: {what}",
                    at=loaded_at or update.site,
                    fix=wording.THAW_ADAPTER
                    if loaded_at
                    else "call requires_grad_(True) on them before the forward pass",
                    related=[
                        (frozen_at, "this freezes parameters"),
                        (update.site, "the optimizer steps here"),
                        (origin.site, "this loss reaches none of them"),
                    ],
                    parameters=update.changes,
                    details=[f"no other optimizer applied that loss, on any of {UPDATES} steps"],
                    evidence={"parameters": len(update.changes), "updates": UPDATES},
                )
