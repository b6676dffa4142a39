"""One loss's gradients end up in another optimizer's step.

A generator's loss also writes gradients to the discriminator, and an actor's to the critic. Unless they
are cleared before that network's own backward pass, its step also serves its opponent. Where the two
losses merely share a trunk, this is a note.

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

from __future__ import annotations

from gradsleuth.analysis.loop.ledger import BackwardPass, GradientsApplied
from gradsleuth.facts.base import on
from gradsleuth.facts.findings import Severity
from gradsleuth.facts.measurements import MeasuredZeroGrad
from gradsleuth.facts.subjects import Optimizer, Parameter, Site
from gradsleuth.rules import wording
from gradsleuth.rules.base import BoundedDict, Rule

UPDATES = 3  # Once may be the seam between two phases of training.


class GradientLeak(Rule):
    name = "loop/gradient-leak"
    needs_updates = UPDATES

    def start(self) -> None:
        self._leaks: BoundedDict[tuple[Optimizer, Site | None], int] = BoundedDict(int)
        self._cleared_at: BoundedDict[Parameter, Site | None] = BoundedDict(lambda: None)

    @on(MeasuredZeroGrad)
    def cleared(self, fact: MeasuredZeroGrad) -> None:
        for parameter in fact.after.scope[:1]:
            self._cleared_at[parameter] = fact.site

    @on(GradientsApplied)
    def spent(self, fact: GradientsApplied) -> None:
        optimizer = fact.update.optimizer
        origins: dict[BackwardPass, list[Parameter]] = {}
        for parameter, content in fact.contents.items():
            for share in content.fresh:
                if not share.edited:
                    origins.setdefault(share.origin, []).append(parameter)
        own = [origin for origin in origins if optimizer in origin.owners]
        own_losses = {origin.loss_identity for origin in own}
        strays = {o.site: o for o in origins if o.owners and o.applied and o.loss_identity not in own_losses}
        for site, stray in strays.items() if own else ():
            others = [p for p in stray.owners[0].parameters if p in stray.reached and p not in fact.contents]
            if not others:
                continue
            self._leaks[optimizer, site] += 1
            if self._leaks[optimizer, site] == UPDATES:
                self._report(fact, own[-1], stray, origins[stray], others)

    def _report(
        self,
        fact: GradientsApplied,
        own: BackwardPass,
        stray: BackwardPass,
        polluted: list[Parameter],
        others: list[Parameter],
    ) -> None:
        update = fact.update
        # A judge comes after what it judges. A loss that passes through the judge opposes the judge's own.
        uses = [stray.reached[p].last for p in polluted if p in stray.reached]
        is_judge = min(uses, default=-1) > min(stray.reached[p].first for p in others)
        is_judged = any(p in own.reached for p in others)
        self.report(
            Severity.WARNING if is_judge or is_judged else Severity.NOTE,
            f"this step also applies, to {wording.names(polluted)}, the gradients of another optimizer's loss",
            at=update.site,
            fix=f"call this optimizer's zero_grad() just before its own backward() on {wording.line(own.site)}",
            related=[
                (stray.site, f"they come from here, and are meant for {wording.names(others)}"),
                (
                    self._cleared_at.get(update.optimizer.parameters[0]),
                    "this clears too early to remove them",
                ),
                (own.site, "its own loss is added on top"),
            ],
            parameters=polluted,
            details=[f"seen on {UPDATES} steps; {len(polluted)} of its {len(fact.contents)} parameters are affected"],
            evidence={"updates": UPDATES, "polluted_parameters": len(polluted)},
        )
