"""The optimizer holds different tensors from those that the model computes with.

An optimizer keeps the tensors that it was given. If they belong to another model, or if the model has since been
rebuilt, copied or had a layer replaced, the optimizer updates tensors that the model does not use.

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

from gradsleuth.analysis.loop.ledger import GradientsApplied
from gradsleuth.analysis.loop.orphans import orphans
from gradsleuth.rules import wording
from gradsleuth.rules.base import BoundedDict, Optimizer, Parameter, PlotKind, Rule, Severity, Site, on

UPDATES = 3  # Within this many updates, another optimizer or a manual update would have had its turn.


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
        self._counts: BoundedDict[tuple[Optimizer, Site | None], int] = BoundedDict(int)

    @on(GradientsApplied)
    def on_gradients_applied(self, fact: GradientsApplied) -> None:
        optimizer, histories = fact.update.optimizer, self.run.histories
        fits_inputs = not any(parameter.declared for parameter in fact.gradients)  # The optimizer holds plain tensors.
        reached = {parameter for origin in fact.passes for parameter in origin.reached}
        unheld = [
            p
            for p in orphans(fact, histories, inputs_too=fits_inputs)
            if not p.made_in_forward and p not in fact.update.before.read
        ]
        unheld = [p for p in unheld if histories[p].held or not histories[p].moved]
        idle = [p for p, c in fact.gradients.items() if not (c.fresh or c.modified or p in reached)]
        if not unheld or not idle:
            return
        replaced_at = {parameter.replaced_at for parameter in idle} - {None}
        replacements = [parameter for parameter in unheld if parameter.attached_at in replaced_at]
        if replacements:
            site = replacements[0].attached_at
            self._counts[optimizer, site] += 1
            if self._counts[optimizer, site] == UPDATES:
                self._report_stale(optimizer, site, replacements, [p for p in idle if p.replaced_at is not None])
            return
        other_model = self._other_model(fact, idle, unheld)
        if other_model:
            self._counts[optimizer, None] += 1
            if self._counts[optimizer, None] == UPDATES:
                self._report_other_model(fact, other_model, idle)

    def _other_model(self, fact: GradientsApplied, idle: list[Parameter], unheld: list[Parameter]) -> list[Parameter]:
        """Return the model that gets the gradients, if this optimizer's is unused and no other applied the loss."""
        latest = fact.passes[-1]
        if len(idle) < len(fact.gradients) or any(
            p.optimizers and p.optimizers[0] in latest.owners for p in latest.reached
        ):
            return []
        shapes = [parameter.shape for parameter in idle]
        others = any(parameter.optimizers for parameter in latest.reached)
        # If the loss also reaches other optimizers' parameters, only tensors of matching shapes count as this model.
        return [p for p in unheld if p.shape in shapes or (p.declared and idle[0].declared and not others)]

    def _report_stale(
        self, optimizer: Optimizer, site: Site | None, replacements: list[Parameter], stale: list[Parameter]
    ) -> None:
        if not any(parameter.training for parameter in replacements):
            return
        self.report(
            Severity.ERROR,
            f"{wording.names(replacements)} took the place of tensors that the optimizer still holds",
            at=site,
            fix="build the optimizer after this line, or copy new values into the existing parameters",
            related=[
                (optimizer.built_at, "the optimizer was built with the old tensors"),
                (replacements[0].made_at, "the new tensors are made here"),
            ],
            parameters=[*replacements, *stale],
            details=[self._detail(replacements, stale, optimizer)],
            evidence={"unheld": len(replacements), "stale": len(stale), "updates": UPDATES},
        )

    def _report_other_model(self, fact: GradientsApplied, unheld: list[Parameter], idle: list[Parameter]) -> None:
        optimizer = fact.update.optimizer
        self.report(
            Severity.ERROR,
            f"this {optimizer.kind} holds none of the parameters that the loss reaches",
            at=optimizer.built_at or fact.update.site,
            fix="build the optimizer from the model that is trained, after any rebuilding or copying of it",
            related=[
                (min(unheld, key=lambda p: p.serial).made_at, "the model that gets the gradients is made here"),
                (fact.update.site, "this step does not change that model"),
            ],
            parameters=[*unheld, *idle],
            details=[self._detail(unheld, idle, optimizer)],
            evidence={"unheld": len(unheld), "stale": len(idle), "updates": UPDATES},
        )

    def _detail(self, unheld: list[Parameter], idle: list[Parameter], optimizer: Optimizer) -> str:
        norm = wording.total_norm(self.run.histories[parameter].norm for parameter in unheld)
        return (
            f"gradient norm {wording.figure(norm)} on {wording.names(unheld)}, which no optimizer holds; "
            f"{len(idle)} tensors in {optimizer.kind} got no gradient in {UPDATES} updates"
        )
