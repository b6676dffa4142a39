"""One loss's gradients end up in another optimizer's step.

A generator's loss also writes gradients to the discriminator, and an actor's loss to the critic. Unless those
gradients are zeroed before that network's own backward pass, its optimizer also trains it to help its opponent.
The finding is a note if the two losses merely share a trunk. It is also a note if the network is stepped seldom, and
the gradients that it has gathered in between do not point against those of its own loss.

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

import math
from collections import Counter

from gradsleuth.analysis.loop.ledger import BackwardPass, GradientsApplied
from gradsleuth.facts.measurements import MeasuredBackward, MeasuredZeroGrad
from gradsleuth.facts.tape import Tape
from gradsleuth.rules import wording
from gradsleuth.rules.base import BoundedDict, Optimizer, Parameter, Severity, Site, on
from gradsleuth.rules.loop.scope import OptimizerRule

UPDATES = 3  # A single leak may only be the change from one phase of training to the next.
SELDOM = 1.5  # An optimizer steps seldom if another steps this many times as often.
OPPOSED = -0.3  # A cosine. Unrelated gradients are near 0, and those of a generator and its critic near -1.


class GradientLeak(OptimizerRule):
    name = "loop/gradient-leak"
    examines = "step of one of several optimizers"
    if_absent = "only one optimizer steps"
    needs_updates = UPDATES

    def start(self) -> None:
        self._leaks: BoundedDict[tuple[Optimizer, Site | None], int] = BoundedDict(int)
        self._cleared_at: BoundedDict[Parameter, Site | None] = BoundedDict(lambda: None)
        self._backward: MeasuredBackward | None = None
        self._added: tuple[int, dict[Parameter, float]] = (0, {})
        """The latest step with a tape, and the norm of what its backward pass added to each parameter's gradient."""
        self._opposed: BoundedDict[tuple[Optimizer, Site | None], bool] = BoundedDict(bool)

    @on(MeasuredBackward)
    def on_measured_backward(self, fact: MeasuredBackward) -> None:
        self._backward = fact

    @on(Tape)
    def on_tape(self, tape: Tape) -> None:
        edges = (pair for node in tape.nodes for pair in zip(node.edges, node.outgoing, strict=False))
        added = [(p, norm) for index, norm in edges if index is not None and (p := tape.nodes[index].parameter)]
        uses = Counter(parameter for parameter, _ in added)  # The norm of a sum of several gradients is not known.
        self._added = (tape.step, {parameter: norm for parameter, norm in added if uses[parameter] == 1})

    @on(MeasuredZeroGrad)
    def on_measured_zero_grad(self, fact: MeasuredZeroGrad) -> None:
        for parameter in fact.after.scope[:1]:
            self._cleared_at[parameter] = fact.site

    @on(GradientsApplied)
    def on_gradients_applied(self, fact: GradientsApplied) -> None:
        optimizer = fact.update.optimizer
        self.examined(count=optimizer.updates < self.run.updates)
        passes = dict.fromkeys(contribution.origin for contribution in fact.fresh if not contribution.edited)
        own = [origin for origin in passes if optimizer in origin.owners]
        own_losses = {origin.loss_identity for origin in own}
        leaked_passes = {o.site: o for o in passes if o.owners and o.applied and o.loss_identity not in own_losses}
        for site, leaked in leaked_passes.items() if own else ():
            others = [p for p in leaked.owners[0].parameters if p in leaked.reached and p not in fact.gradients]
            if not others:
                continue
            self._leaks[optimizer, site] += 1
            newly_opposed = not self._opposed[optimizer, site] and self._cosine(fact) < OPPOSED
            self._opposed[optimizer, site] |= newly_opposed
            if self._leaks[optimizer, site] == UPDATES or (newly_opposed and self._leaks[optimizer, site] > UPDATES):
                self._report(fact, own[-1], leaked, others)

    def _cosine(self, fact: GradientsApplied) -> float:
        """Return the cosine between what the latest pass added and the gradients that it found, or 0 if not known."""
        backward, (step, added) = self._backward, self._added
        if backward is None or backward.step != step:
            return 0.0
        old, new = backward.before.gradients, backward.after.gradients
        both = [p for p in fact.gradients if p in old and p in new and p in added]
        before, after = (wording.total_norm(norms[p].norm for p in both) for norms in (old, new))
        own = math.hypot(*(added[p] for p in both))
        return (after * after - before * before - own * own) / (2 * before * own) if before * own else 0.0

    def _report(self, fact: GradientsApplied, own: BackwardPass, leaked: BackwardPass, others: list[Parameter]) -> None:
        update = fact.update
        affected = [p for p, g in fact.gradients.items() if any(c.origin is leaked and not c.edited for c in g.fresh)]
        # A critic runs after the network that it scores. A loss that passes through a critic opposes the critic's own.
        uses = [leaked.reached[p].last for p in affected if p in leaked.reached]
        is_critic = min(uses, default=-1) > min(leaked.reached[p].first for p in others)
        has_critic = any(p in own.reached for p in others)
        seldom = leaked.owners[0].updates >= SELDOM * update.optimizer.updates
        gathers = seldom and not self._opposed[update.optimizer, leaked.site]
        self.report(
            Severity.WARNING if (is_critic or has_critic) and not gathers else Severity.NOTE,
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
