"""One gradient is applied to a parameter twice.

A parameter moves at twice its learning rate if an optimizer lists it twice, which easily happens to a shared layer, or
if two optimizers apply the same gradient to it. Two optimizers that each apply their own loss are not reported.

Bad:

    optimizer = torch.optim.SGD([*model.parameters(), *model[0].parameters()], lr=0.1)
    for x, y in batches:
        train_on(x, y)

Good:

    optimizer = torch.optim.SGD(dict.fromkeys([*model.parameters(), *model[0].parameters()]), lr=0.1)
    for x, y in batches:
        train_on(x, y)
"""

from collections import Counter

from gradsleuth.analysis.loop.ledger import GradientsApplied
from gradsleuth.rules import wording
from gradsleuth.rules.base import BoundedDict, Optimizer, Severity, on
from gradsleuth.rules.loop.scope import OptimizerRule

UPDATES = 3  # A single double update may only be the switch from one optimizer to the next.


class DuplicateParameters(OptimizerRule):
    name = "update/duplicate-parameters"
    examines = "optimizer step"
    needs_updates = UPDATES

    def start(self) -> None:
        self._double_updates: BoundedDict[Optimizer, int] = BoundedDict(int)

    @on(GradientsApplied)
    def on_gradients_applied(self, fact: GradientsApplied) -> None:
        self.examined()
        optimizer = fact.update.optimizer
        if self._double_updates[optimizer] >= UPDATES:
            return
        moved = {p: c for p, c in fact.gradients.items() if c.fresh and fact.update.changes[p].moved}
        repeats = [p for p, count in Counter(optimizer.parameters).items() if count > 1 and p in moved]
        shared = [p for p, g in moved.items() if all(len(each.applied_by) > 1 and not each.edited for each in g.fresh)]
        self._double_updates[optimizer] += bool(repeats or shared)
        if self._double_updates[optimizer] < UPDATES:
            return
        parameters, other = (repeats, None) if repeats else (shared, moved[shared[0]].fresh[-1].applied_by[0])
        self.report(
            Severity.WARNING,
            f"this {optimizer.kind} lists {wording.names(parameters)} more than once"
            if other is None
            else f"two optimizers apply the same gradient to {wording.names(parameters)}",
            at=optimizer.built_at or fact.update.site,
            fix="give each parameter to one optimizer, once",
            related=[
                (other.built_at if other else None, "the other optimizer is built here"),
                (fact.update.site, "the optimizer steps here"),
            ],
            parameters=parameters,
            details=[f"each tensor was updated twice from one gradient, on {UPDATES} steps"],
            evidence={"parameters": len(parameters), "updates": UPDATES},
        )
