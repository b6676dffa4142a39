"""The optimizer holds other tensors than those that the model trains with.

An optimizer keeps the tensors that it was given. If they are another model's, or the model has since been
rebuilt, copied or had a layer replaced, its steps reach nothing that matters.

Bad:

    model[2] = nn.Linear(16, 3)
    for x, y in batches:
        train_on(x, y)

Good:

    model[2] = nn.Linear(16, 3)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y in batches:
        train_on(x, y)
"""

from __future__ import annotations

from gradsleuth.analysis.loop.ledger import GradientsApplied
from gradsleuth.analysis.loop.orphans import orphans
from gradsleuth.facts.base import on
from gradsleuth.facts.findings import PlotKind, Severity
from gradsleuth.facts.subjects import Optimizer, Parameter, Site
from gradsleuth.rules import wording
from gradsleuth.rules.base import BoundedDict, Rule

UPDATES = 3  # By then another optimizer, or an update by hand, has had its turn.


class WrongParameters(Rule):
    name = "update/wrong-parameters"
    plots = (PlotKind.UPDATES, PlotKind.LOSS)
    explains = (
        "update/not-in-optimizer",
        "update/duplicate-parameters",
        "gradient/unused-parameters",
        "loop/clip-without-effect",
        "loop/gradients-not-cleared",
    )
    needs_updates = UPDATES

    def start(self) -> None:
        self._strikes: BoundedDict[tuple[Optimizer, Site | None], int] = BoundedDict(int)

    @on(GradientsApplied)
    def spent(self, fact: GradientsApplied) -> None:
        optimizer, histories = fact.update.optimizer, self.run.histories
        free = not any(parameter.declared for parameter in fact.contents)  # It fits plain tensors.
        reached = {parameter for origin in fact.passes for parameter in origin.reached}
        waiting = [
            p
            for p in orphans(fact, histories, inputs_too=free)
            if not p.made_in_forward and p not in fact.update.before.read
        ]
        waiting = [p for p in waiting if histories[p].held or not histories[p].moved]
        idle = [p for p, c in fact.contents.items() if not (c.fresh or c.touched or p in reached)]
        if not waiting or not idle:
            return
        replacements = {parameter.replaced_at for parameter in idle} - {None}
        heirs = [parameter for parameter in waiting if parameter.attached_at in replacements]
        if heirs:
            site = heirs[0].attached_at
            self._strikes[optimizer, site] += 1
            if self._strikes[optimizer, site] == UPDATES:
                self._report_stale(optimizer, site, heirs, [p for p in idle if p.replaced_at is not None])
            return
        foreign = self._foreign(fact, idle, waiting)
        if foreign:
            self._strikes[optimizer, None] += 1
            if self._strikes[optimizer, None] == UPDATES:
                self._report_foreign(fact, foreign, idle)

    def _foreign(self, fact: GradientsApplied, idle: list[Parameter], waiting: list[Parameter]) -> list[Parameter]:
        """Nothing that the optimizer holds is in use, and nothing else has applied the loss that came before."""
        latest = fact.passes[-1]
        if len(idle) < len(fact.contents) or any(
            p.optimizers and p.optimizers[0] in latest.owners for p in latest.reached
        ):
            return []
        shapes = [parameter.shape for parameter in idle]
        others = any(parameter.optimizers for parameter in latest.reached)
        # Where other optimizers have a part in the loss, only a twin of what this one holds is its model.
        return [p for p in waiting if p.shape in shapes or (p.declared and idle[0].declared and not others)]

    def _report_stale(
        self, optimizer: Optimizer, site: Site | None, heirs: list[Parameter], stale: list[Parameter]
    ) -> None:
        if not any(parameter.training for parameter in heirs):
            return
        self.report(
            Severity.ERROR,
            f"{wording.names(heirs)} took the place of tensors that the optimizer still holds",
            at=site,
            fix="build the optimizer after this line, or copy new values into the existing parameters",
            related=[
                (optimizer.built_at, "it was built with the old ones"),
                (heirs[0].made_at, "they are made here"),
            ],
            parameters=[*heirs, *stale],
            details=[self._evidence(heirs, stale, optimizer)],
            evidence={"unheld": len(heirs), "stale": len(stale), "updates": UPDATES},
        )

    def _report_foreign(self, fact: GradientsApplied, waiting: list[Parameter], idle: list[Parameter]) -> None:
        optimizer = fact.update.optimizer
        self.report(
            Severity.ERROR,
            f"this {optimizer.kind} holds none of the parameters that the loss reaches",
            at=optimizer.built_at or fact.update.site,
            fix="build the optimizer from the model that is trained, after any rebuilding or copying of it",
            related=[
                (
                    min(waiting, key=lambda p: p.serial).made_at,
                    "the model that gets the gradients is made here",
                ),
                (fact.update.site, "this step changes none of it"),
            ],
            parameters=[*waiting, *idle],
            details=[self._evidence(waiting, idle, optimizer)],
            evidence={"unheld": len(waiting), "stale": len(idle), "updates": UPDATES},
        )

    def _evidence(self, waiting: list[Parameter], idle: list[Parameter], optimizer: Optimizer) -> str:
        norm = wording.total(self.run.histories[parameter].norm for parameter in waiting)
        return (
            f"gradient norm {wording.figure(norm)} on {wording.names(waiting)}, which no optimizer holds; "
            f"{len(idle)} tensors in {optimizer.kind} got none in {UPDATES} updates"
        )
