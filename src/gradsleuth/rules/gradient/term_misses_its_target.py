"""A term of the loss is cut off from the network that is stepped, and reaches only one that is not.

The usual case is a generator's adversarial term that is given `fake.detach()`, as the discriminator's rightly
is. The term still has a graph, so nothing raises, and the generator learns from its other terms alone.

Bad:

    critic = nn.Linear(3, 1)
    critic_optimizer = torch.optim.SGD(critic.parameters(), lr=0.01)
    for x, y in batches:
        fake = model(x)
        critic_optimizer.zero_grad()
        critic(fake.detach()).square().mean().backward()
        critic_optimizer.step()
        optimizer.zero_grad()
        (loss_fn(fake, y) - critic(fake.detach()).mean()).backward()
        optimizer.step()

Good:

    critic = nn.Linear(3, 1)
    critic_optimizer = torch.optim.SGD(critic.parameters(), lr=0.01)
    for x, y in batches:
        fake = model(x)
        critic_optimizer.zero_grad()
        critic(fake.detach()).square().mean().backward()
        critic_optimizer.step()
        optimizer.zero_grad()
        (loss_fn(fake, y) - critic(fake).mean()).backward()
        optimizer.step()
"""

from __future__ import annotations

from dataclasses import dataclass

from gradsleuth.analysis.graph import terms
from gradsleuth.analysis.graph.flow import UNSEEN, Cut, Flow
from gradsleuth.analysis.loop.ledger import BackwardResolved, Contribution
from gradsleuth.facts.base import on
from gradsleuth.facts.findings import PlotKind, Severity
from gradsleuth.facts.subjects import Parameter, Site
from gradsleuth.rules import wording
from gradsleuth.rules.base import BoundedDict, Rule
from gradsleuth.rules.framework_locations import FrameworkSetting

PASSES = 2  # As for a term with no graph at all.
MAX_TERMS = 8  # Followed on one tape.


@dataclass
class _Suspect:
    cut: Cut
    hidden: list[Parameter]
    reached: list[Parameter]
    shares: list[Contribution]
    """What the pass gave to the parameters that the term does reach."""


class TermMissesItsTarget(Rule):
    name = "gradient/term-misses-its-target"
    plots = (PlotKind.GRADIENTS,)
    framework_settings = (FrameworkSetting.LOSS,)
    needs_tapes = PASSES

    def start(self) -> None:
        self._suspects: BoundedDict[int, list[_Suspect]] = BoundedDict(list)
        self._strikes: BoundedDict[Site | None, int] = BoundedDict(int)
        self._several_optimizers = False

    def why_not_checked(self) -> str | None:
        if self._several_optimizers and 0 < self.run.deep_steps < 2 * PASSES:
            return f"needs {PASSES} deep steps for each of two losses"
        return super().why_not_checked()

    @on(Flow)
    def taped(self, flow: Flow) -> None:
        roots, step = flow.tape.roots, flow.tape.step
        if len(roots) != 1 or not terms.is_scalar(roots[0]):
            return
        values = [
            t.value for t in terms.split(flow, roots[0]) if t.value and t.added_by and not terms.is_muted(flow, t)
        ]
        whole = flow.live_of(roots[0])
        for value in [value for value in values if flow.depends_of(value) & whole & ~flow.live_of(value)][:MAX_TERMS]:
            live = flow.live_of(value)
            found = next(((cut, mask) for cut, mask in flow.cuts([value]) if mask & whole & ~live), None)
            if live and not live & UNSEEN and found is not None:
                reached = flow.parameters(live)
                shares = [share for share in self.run.ledger.shares(reached) if share.origin.step == step]
                self._suspects[step].append(_Suspect(found[0], flow.parameters(found[1] & ~live), reached, shares))

    @on(BackwardResolved)
    def settled(self, fact: BackwardResolved) -> None:
        owners = fact.origin.owners
        self._several_optimizers |= any(optimizer.updates < self.run.updates for optimizer in owners)
        for suspect in self._suspects.pop(fact.origin.step, ()):
            wasted = bool(suspect.shares) and not any(share.uses for share in suspect.shares)
            stepped = [p for p in suspect.hidden if any(optimizer in owners for optimizer in p.optimizers)]
            if not wasted or not stepped or any(o in owners for p in suspect.reached for o in p.optimizers):
                continue
            cut = suspect.cut
            self._strikes[cut.site] += 1
            if self._strikes[cut.site] == PASSES:
                self.report(
                    Severity.WARNING,
                    f"{wording.culprit(cut)} cuts a term of the loss off from {wording.names(stepped)}",
                    at=cut.site,
                    fix=wording.REPAIRS[cut.kind],
                    related=[(cut.used_at, "the values go on without a graph"), (fact.origin.site, "this is the loss")],
                    parameters=stepped,
                    details=[
                        f"the term reaches only {wording.names(suspect.reached)}, whose gradients are cleared unused"
                    ],
                    evidence={"operator": cut.name, "passes": PASSES},
                )
