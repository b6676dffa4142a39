"""A loss is backpropagated for an optimizer whose parameters are all frozen.

PyTorch raises no error as long as anything else in the loss requires a gradient. The usual cause is a network that
is frozen while another one trains, and is never unfrozen. An optimizer is not reported if other optimizers apply
the gradients of the same loss.

Bad:

    model.requires_grad_(False)
    for x, y in batches:
        train_on(x.clone().requires_grad_(), y)

Good:

    model.requires_grad_(True)
    for x, y in batches:
        train_on(x.clone().requires_grad_(), y)
"""

from gradsleuth.analysis.code import frameworks, source
from gradsleuth.analysis.loop.ledger import GradientsApplied
from gradsleuth.facts.measurements import MeasuredBackward, SamplingGap
from gradsleuth.rules import wording
from gradsleuth.rules.base import BoundedDict, FrameworkSetting, Optimizer, PlotKind, Rule, Severity, on

UPDATES = 3  # Updates needed for a report. A single one may be the switch between two phases of training.


class AllFrozen(Rule):
    name = "gradient/all-frozen"
    examines = "optimizer step"
    plots = (PlotKind.GRADIENTS,)
    framework_settings = (FrameworkSetting.LOSS,)
    explains = ("update/not-in-optimizer", "loop/clip-without-effect")
    needs_updates = UPDATES + 1

    def start(self) -> None:
        self._suspects: list[GradientsApplied] = []
        self._idle_updates: BoundedDict[Optimizer, int] = BoundedDict(int)

    def why_not_applicable(self) -> str | None:
        return None if self.run.optimizers_seen else "the program has no torch.optim optimizer"

    @on(SamplingGap)
    def on_sampling_gap(self, _: SamplingGap) -> None:
        self._suspects = []

    @on(GradientsApplied)
    def on_gradients_applied(self, fact: GradientsApplied) -> None:
        changes = fact.update.changes.values()
        self.examined(count=bool(fact.passes))
        if fact.passes and not any(change.trainable or change.moved for change in changes):
            self._suspects = [*self._suspects[-UPDATES:], fact]

    @on(MeasuredBackward)
    def on_measured_backward(self, _: MeasuredBackward) -> None:
        """Judge the suspect updates, now that every optimizer has had its chance to apply the previous loss."""
        suspects, self._suspects = self._suspects, []
        for fact in suspects:
            update, origin = fact.update, fact.passes[-1]
            if origin.owners != [update.optimizer] or origin.used:
                continue
            self._idle_updates[update.optimizer] += 1
            if self._idle_updates[update.optimizer] == UPDATES:
                files = [site.file for site in (update.site, update.optimizer.built_at) if site is not None]
                frozen_at = source.freeze_site(files, "requires_grad", calls_too=True)
                loaded_at = None if frozen_at else frameworks.frozen_adapter(files)
                names = wording.names(update.changes)
                what = f"{names} are all frozen" if update.changes else "the optimizer has no parameters"
                self.report(
                    Severity.WARNING,
                    f"this optimizer step can change nothing: {what}",
                    at=loaded_at or update.site,
                    fix=wording.UNFREEZE_ADAPTER
                    if loaded_at
                    else "call requires_grad_(True) on the parameters before the forward pass",
                    related=[
                        (frozen_at, "this freezes parameters"),
                        (update.site, "the optimizer steps here"),
                        (origin.site, "this loss reaches none of the optimizer's parameters"),
                    ],
                    parameters=update.changes,
                    details=[f"no other optimizer applied the gradients of that loss, on any of {UPDATES} steps"],
                    evidence={"parameters": len(update.changes), "updates": UPDATES},
                )
