"""Weights that the program has tried to freeze keep moving.

An optimizer steps every parameter whose `.grad` is not None, so a gradient left from before the freeze keeps the
parameter moving. Setting a gradient to zero does not stop weight decay or momentum. `module.requires_grad = False`
only sets an attribute that PyTorch never reads.

Bad:

    model[0].requires_grad = False
    for x, y in batches:
        train_on(x, y)

Good:

    model[0].requires_grad_(False)
    for x, y in batches:
        train_on(x, y)
"""

from gradsleuth._weak import WeakKeyDictionary
from gradsleuth.analysis.code import source
from gradsleuth.analysis.loop.ledger import GradientsApplied
from gradsleuth.facts.measurements import MeasuredBackward
from gradsleuth.rules import wording
from gradsleuth.rules.base import Parameter, PlotKind, Severity, Site, on
from gradsleuth.rules.loop.scope import UpdateRule

UPDATES = 3  # Updates in a row. The update just after a freeze may still apply the last gradient.
MASKED_UPDATES = 8  # A mask that changes from step to step has changed within this many updates.


class FrozenMoves(UpdateRule):
    name = "update/frozen-moves"
    examines = "optimizer step"
    plots = (PlotKind.UPDATES,)
    needs_updates = UPDATES

    def start(self) -> None:
        self._streaks: WeakKeyDictionary[Parameter, int] = WeakKeyDictionary()
        self._stepped_at: WeakKeyDictionary[Parameter, Site | None] = WeakKeyDictionary()

    @on(GradientsApplied)
    def on_gradients_applied(self, fact: GradientsApplied) -> None:
        self.examined()
        update = fact.update
        leftover: list[Parameter] = []
        ineffective: list[Parameter] = []
        for parameter, change in update.changes.items():
            applied = fact.gradients[parameter]
            self._stepped_at[parameter] = update.site
            gradient = update.before.gradients.get(parameter)
            has_new_gradient = applied.fresh or applied.modified
            stale_gradient = not change.trainable and gradient is not None and not has_new_gradient
            was_frozen = parameter.frozen_when_optimizer_built or self.run.histories[parameter].seen_frozen
            never_frozen = parameter.ineffective_freeze and not was_frozen
            if not change.moved or not (stale_gradient or never_frozen):
                self._streaks.pop(parameter, None)
                continue
            self._streaks[parameter] = self._streaks.get(parameter, 0) + 1
            if self._streaks[parameter] == UPDATES:
                (leftover if stale_gradient else ineffective).append(parameter)
        for parameters in (leftover, ineffective):
            if parameters:
                self._report(fact, parameters, stale_gradient=parameters is leftover)

    @on(MeasuredBackward)
    def on_measured_backward(self, fact: MeasuredBackward) -> None:
        drifting = {p: d for p, d in fact.masked_drift.items() if d.updates >= MASKED_UPDATES and p.optimizers}
        if not drifting:
            return
        parameter, drift = next(iter(drifting.items()))
        optimizer = parameter.optimizers[0]
        site = optimizer.built_at or self._stepped_at.get(parameter)
        if self.has_reported(site):
            return
        cause = "weight decay" if optimizer.decays else "momentum"
        self.report(
            Severity.WARNING,
            f"{cause} moves the part of {wording.names(drifting)} whose gradient is set to zero",
            at=site,
            fix="set weight_decay=0 for this parameter, or restore the frozen part after each step"
            if optimizer.decays
            else "clear the optimizer's state for that part, or restore it after each step",
            related=[(self._stepped_at.get(parameter), "this step moves the frozen part")],
            parameters=drifting,
            details=[
                f"{drift.share:.0%} of its elements had their gradient zeroed on each of {drift.updates} steps, "
                f"and changed by {wording.figure(drift.relative_change)} of their size"
            ],
            evidence={"share": drift.share, "relative_change": drift.relative_change, "updates": drift.updates},
        )

    def _report(self, fact: GradientsApplied, parameters: list[Parameter], *, stale_gradient: bool) -> None:
        update, first = fact.update, parameters[0]
        attribute = "requires_grad" if stale_gradient else first.ineffective_freeze
        files = [site.file for site in (update.site, update.optimizer.built_at, first.made_at) if site is not None]
        frozen_at = source.freeze_site(files, attribute, calls_too=stale_gradient)
        if stale_gradient:
            message = f"the optimizer keeps moving {wording.names(parameters)}, despite requires_grad=False"
            fix = "set .grad to None when freezing, and keep zero_grad(set_to_none=True)"
            why = "a .grad tensor is left from before the freeze"
        else:
            message = f"setting .{attribute} = False did not freeze {wording.names(parameters)}"
            fix = "call .requires_grad_(False) on the module or the parameter"
            why = "PyTorch never reads that attribute"
        distance = update.changes[first].distance
        self.report(
            Severity.ERROR if stale_gradient else Severity.WARNING,
            message,
            at=frozen_at or update.site,
            fix=fix,
            related=[(update.site, "this step moves them"), (update.optimizer.built_at, "this optimizer holds them")],
            parameters=parameters,
            details=[f"{first.name} moves by {wording.figure(distance)} per step; {why}"],
            evidence={"distance": distance, "updates": UPDATES},
        )
