"""Weights that the program has tried to freeze keep moving.

An optimizer steps every parameter whose `.grad` is not None, so a gradient left from before the freeze
keeps it going. A gradient that is set to zero does not stop weight decay or momentum. And
`module.requires_grad = False` sets an attribute that PyTorch never reads.

Bad:

    model[0].requires_grad = False
    for x, y in batches:
        train_on(x, y)

Good:

    model[0].requires_grad_(False)
    for x, y in batches:
        train_on(x, y)
"""

from __future__ import annotations

from weakref import WeakKeyDictionary

from gradsleuth.analysis.code import source
from gradsleuth.analysis.loop.ledger import GradientsApplied
from gradsleuth.facts.base import on
from gradsleuth.facts.findings import PlotKind, Severity
from gradsleuth.facts.measurements import MeasuredBackward
from gradsleuth.facts.subjects import Parameter, Site
from gradsleuth.rules import wording
from gradsleuth.rules.base import Rule

UPDATES = 3  # The step on which it is frozen may still apply its last gradient.
MASKED_UPDATES = 8  # A mask that changes from step to step has shown that by then.


class FrozenMoves(Rule):
    name = "update/frozen-moves"
    plots = (PlotKind.UPDATES,)
    needs_updates = UPDATES

    def start(self) -> None:
        self._strikes: WeakKeyDictionary[Parameter, int] = WeakKeyDictionary()
        self._stepped_at: WeakKeyDictionary[Parameter, Site | None] = WeakKeyDictionary()

    @on(GradientsApplied)
    def spent(self, fact: GradientsApplied) -> None:
        update = fact.update
        leftover: list[Parameter] = []
        ineffective: list[Parameter] = []
        for parameter, change in update.changes.items():
            content = fact.contents[parameter]
            self._stepped_at[parameter] = update.site
            gradient = update.before.gradients.get(parameter)
            fed = content.fresh or content.touched
            coasting = not change.trainable and gradient is not None and not fed
            was_frozen = parameter.frozen_when_optimizer_built or self.run.histories[parameter].seen_frozen
            never_frozen = parameter.ineffective_freeze and not was_frozen
            if not change.moved or not (coasting or never_frozen):
                self._strikes.pop(parameter, None)
                continue
            self._strikes[parameter] = self._strikes.get(parameter, 0) + 1
            if self._strikes[parameter] == UPDATES:
                (leftover if coasting else ineffective).append(parameter)
        for parameters in (leftover, ineffective):
            if parameters:
                self._report(fact, parameters, coasting=parameters is leftover)

    @on(MeasuredBackward)
    def passed(self, fact: MeasuredBackward) -> None:
        drifting = {p: d for p, d in fact.masked_drift.items() if d.updates >= MASKED_UPDATES and p.optimizers}
        if not drifting:
            return
        parameter, drift = next(iter(drifting.items()))
        optimizer = parameter.optimizers[0]
        site = optimizer.built_at or self._stepped_at.get(parameter)
        if self.has_reported(site):
            return
        force = "weight decay" if optimizer.decays else "momentum"
        self.report(
            Severity.WARNING,
            f"{force} moves the part of {wording.names(drifting)} whose gradient is set to zero",
            at=site,
            fix="set weight_decay=0 for it, or restore the frozen part after each step"
            if optimizer.decays
            else "clear the optimizer's state for that part, or restore it after each step",
            related=[(self._stepped_at.get(parameter), "the step moves it")],
            parameters=drifting,
            details=[
                f"{drift.share:.0%} of its elements had their gradient wiped on each of {drift.updates} steps, "
                f"and changed by {wording.figure(drift.relative_change)} of their size"
            ],
            evidence={
                "share": drift.share,
                "relative_change": drift.relative_change,
                "updates": drift.updates,
            },
        )

    def _report(self, fact: GradientsApplied, parameters: list[Parameter], *, coasting: bool) -> None:
        update, first = fact.update, parameters[0]
        attribute = "requires_grad" if coasting else first.ineffective_freeze
        files = [site.file for site in (update.site, update.optimizer.built_at, first.made_at) if site is not None]
        frozen_at = source.freeze(files, attribute, calls_too=coasting)
        if coasting:
            message = f"the optimizer keeps moving {wording.names(parameters)}, despite requires_grad=False"
            fix = "set .grad to None when freezing, and keep zero_grad(set_to_none=True)"
            why = "a .grad tensor is left from before the freeze"
        else:
            message = f"setting .{attribute} = False did not freeze {wording.names(parameters)}"
            fix = "call .requires_grad_(False) on the module or the parameter"
            why = "PyTorch never reads that attribute"
        distance = update.changes[first].distance
        self.report(
            Severity.ERROR if coasting else Severity.WARNING,
            message,
            at=frozen_at or update.site,
            fix=fix,
            related=[
                (update.site, "the step moves them"),
                (update.optimizer.built_at, "this optimizer holds them"),
            ],
            parameters=parameters,
            details=[f"{first.name} moves by {wording.figure(distance)} a step; {why}"],
            evidence={"distance": distance, "updates": UPDATES},
        )
