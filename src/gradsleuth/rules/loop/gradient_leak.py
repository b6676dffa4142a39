"""One loss's gradients end up in another optimizer's step.

A generator's loss also writes gradients to the discriminator, and an actor's loss to the critic. Unless those
gradients are zeroed before that network's own backward pass, its optimizer also trains it to help its opponent.
If the two losses merely share a trunk, the finding is a note.

Bad:

    critic = nn.Linear(3, 1)
    critic_optimizer = torch.optim.SGD(critic.parameters(), lr=0.01)
    for x, y in batches:
        critic(model(x).detach()).square().mean().backward()
        critic_optimizer.step()
        critic_optimizer.zero_grad()
        (-critic(model(x)).mean()).backward()
        optimizer.step()
        optimizer.zero_grad()

Good:

    critic = nn.Linear(3, 1)
    critic_optimizer = torch.optim.SGD(critic.parameters(), lr=0.01)
    for x, y in batches:
        critic_optimizer.zero_grad()
        critic(model(x).detach()).square().mean().backward()
        critic_optimizer.step()
        optimizer.zero_grad()
        (-critic(model(x)).mean()).backward()
        optimizer.step()
"""

from gradsleuth.analysis.loop.ledger import BackwardPass, GradientsApplied
from gradsleuth.facts.measurements import MeasuredZeroGrad
from gradsleuth.rules import wording
from gradsleuth.rules.base import BoundedDict, Optimizer, Parameter, Rule, Severity, Site, on

UPDATES = 3  # A single leak may only be the change from one phase of training to the next.


class GradientLeak(Rule):
    name = "loop/gradient-leak"
    needs_updates = UPDATES

    def start(self) -> None:
        self._leaks: BoundedDict[tuple[Optimizer, Site | None], int] = BoundedDict(int)
        self._cleared_at: BoundedDict[Parameter, Site | None] = BoundedDict(lambda: None)

    @on(MeasuredZeroGrad)
    def on_measured_zero_grad(self, fact: MeasuredZeroGrad) -> None:
        for parameter in fact.after.scope[:1]:
            self._cleared_at[parameter] = fact.site

    @on(GradientsApplied)
    def on_gradients_applied(self, fact: GradientsApplied) -> None:
        optimizer = fact.update.optimizer
        passes = dict.fromkeys(contribution.origin for contribution in fact.fresh if not contribution.edited)
        own = [origin for origin in passes if optimizer in origin.owners]
        own_losses = {origin.loss_identity for origin in own}
        leaked_passes = {o.site: o for o in passes if o.owners and o.applied and o.loss_identity not in own_losses}
        for site, leaked in leaked_passes.items() if own else ():
            others = [p for p in leaked.owners[0].parameters if p in leaked.reached and p not in fact.gradients]
            if not others:
                continue
            self._leaks[optimizer, site] += 1
            if self._leaks[optimizer, site] == UPDATES:
                self._report(fact, own[-1], leaked, others)

    def _report(self, fact: GradientsApplied, own: BackwardPass, leaked: BackwardPass, others: list[Parameter]) -> None:
        update = fact.update
        affected = [p for p, g in fact.gradients.items() if any(c.origin is leaked and not c.edited for c in g.fresh)]
        # A critic runs after the network that it scores. A loss that passes through a critic opposes the critic's own.
        uses = [leaked.reached[p].last for p in affected if p in leaked.reached]
        is_critic = min(uses, default=-1) > min(leaked.reached[p].first for p in others)
        has_critic = any(p in own.reached for p in others)
        self.report(
            Severity.WARNING if is_critic or has_critic else Severity.NOTE,
            f"this step also applies, to {wording.names(affected)}, the gradients of another optimizer's loss",
            at=update.site,
            fix=f"call this optimizer's zero_grad() just before the backward() on {wording.line(own.site)}",
            related=[
                (leaked.site, f"the gradients come from here, and are meant for {wording.names(others)}"),
                (self._cleared_at.get(update.optimizer.parameters[0]), "this zero_grad() runs too early for them"),
                (own.site, "this adds the gradients of the optimizer's own loss"),
            ],
            parameters=affected,
            details=[f"on {UPDATES} steps, this affected {len(affected)} of {len(fact.gradients)} parameter tensors"],
            evidence={"updates": UPDATES, "polluted_parameters": len(affected)},
        )
