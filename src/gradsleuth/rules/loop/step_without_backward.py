"""The optimizer steps, and no backward pass has run.

With no gradients, `step()` silently does nothing. If old gradients are still there, it applies them again. Stepping
with no forward pass, as when a schedule is plotted, is not reported.

Bad:

    for x, y in batches:
        optimizer.zero_grad()
        loss = loss_fn(model(x), y)
        optimizer.step()

Good:

    for x, y in batches:
        optimizer.zero_grad()
        loss = loss_fn(model(x), y)
        loss.backward()
        optimizer.step()
"""

from gradsleuth.analysis.code import frameworks
from gradsleuth.analysis.loop.ledger import GradientsApplied
from gradsleuth.rules.base import BoundedDict, FrameworkSetting, Optimizer, Severity, Site, on
from gradsleuth.rules.loop.scope import OptimizerRule

UPDATES = 5  # A batch that is skipped now and then is not skipped this many times in a row.


class StepWithoutBackward(OptimizerRule):
    name = "loop/step-without-backward"
    examines = "optimizer step"
    framework_settings = (FrameworkSetting.LOSS,)
    explains = ("loop/clip-without-effect", "gradient/unused-parameters", "loop/gradients-not-cleared")
    needs_updates = UPDATES

    def start(self) -> None:
        self._without_backward: BoundedDict[Site | None, int] = BoundedDict(int)
        self._with_backward: BoundedDict[Site | None, int] = BoundedDict(int)
        self._last_good_step: BoundedDict[Optimizer, Site | None] = BoundedDict(lambda: None)
        self._repeats: BoundedDict[Site | None, int] = BoundedDict(int)

    @on(GradientsApplied)
    def on_gradients_applied(self, fact: GradientsApplied) -> None:
        self.examined()
        update, gradients = fact.update, fact.gradients.values()
        site, optimizer = update.site, update.optimizer
        repeated = [each for gradient in gradients for each in gradient.stale]
        has_new_gradient = any(gradient.fresh or gradient.modified for gradient in gradients)
        moved = any(change.moved for change in update.changes.values()) or any(update.before.moved.values())
        if fact.passes or has_new_gradient or (moved and not repeated):
            self._without_backward[site], self._last_good_step[optimizer] = 0, site
            self._with_backward[site] += 1
            # A single backward pass before the loop is not enough to withdraw the finding.
            if self._with_backward[site] > 1 and self._repeats[site] < UPDATES:
                self.withdraw(site)
            return
        if repeated and not update.forward_ran and optimizer in self._last_good_step:
            self._judge_second_step(fact, self._last_good_step.pop(optimizer))
        self._without_backward[site] += update.forward_ran
        if self._without_backward[site] != UPDATES or self._with_backward[site] > 1:
            return
        effect = "applied the same old gradients again" if repeated else "found no gradient and changed nothing"
        self.report(
            Severity.ERROR,
            f"{optimizer.kind} has stepped {UPDATES} times in a row with no backward pass before it",
            at=site,
            fix="return the loss from training_step()"
            if frameworks.starts_framework(site)
            else "call loss.backward() between the forward pass and step()",
            related=[(repeated[0].origin.site if repeated else None, "the last backward pass ran here")],
            parameters=update.changes,
            details=[f"each step followed a forward pass that built a graph, and {effect}"],
            evidence={"optimizer_steps": UPDATES, "backward_passes": self.run.step},
        )

    def _judge_second_step(self, fact: GradientsApplied, first_at: Site | None) -> None:
        update = fact.update
        self._repeats[update.site] += 1
        if self._repeats[update.site] == UPDATES and update.site != first_at:
            self.report(
                Severity.WARNING,
                f"{update.optimizer.kind} steps a second time on the same gradients",
                at=update.site,
                fix="step once for each backward(); scaler.step(optimizer) already includes optimizer.step()",
                related=[(first_at, "the optimizer has just stepped here")],
                parameters=update.changes,
                details=[f"no forward or backward pass ran between the two steps, on {UPDATES} occasions"],
                evidence={"repeats": UPDATES},
            )
