"""A term of the loss is cut off from the network that is being updated, and reaches only one that is not.

The usual case is a GAN in which the generator's adversarial term is given `fake.detach()`, which is right only for
the discriminator's loss. The term still has a graph, so PyTorch raises no error, and the generator learns from its
other terms alone.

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

from dataclasses import dataclass

from gradsleuth.analysis.graph import terms
from gradsleuth.analysis.graph.flow import UNSEEN, Cut, Flow
from gradsleuth.analysis.loop.ledger import BackwardResolved, Contribution
from gradsleuth.facts.loop import Update
from gradsleuth.rules import wording
from gradsleuth.rules.base import (
    BoundedDict,
    FrameworkSetting,
    Optimizer,
    Parameter,
    PlotKind,
    Rule,
    Severity,
    Site,
    on,
)
from gradsleuth.rules.gradient.cuts import scalar_loss, use_of

PASSES = 2  # Backward passes needed for a report, as for a term that has no graph at all.
MAX_TERMS = 8  # At most this many terms are examined on one tape.


@dataclass
class _Suspect:
    cut: Cut
    cut_off: list[Parameter]
    reached: list[Parameter]
    contributions: list[Contribution]
    """What the backward pass added to the gradients of the parameters that the term does reach."""


class TermMissesItsTarget(Rule):
    name = "gradient/term-misses-its-target"
    examines = "loss"
    plots = (PlotKind.GRADIENTS,)
    framework_settings = (FrameworkSetting.LOSS,)
    needs_tapes = PASSES

    def start(self) -> None:
        self._suspects: BoundedDict[int, list[_Suspect]] = BoundedDict(list)
        self._wasted_passes: BoundedDict[Site | None, int] = BoundedDict(int)
        self._several_optimizers = False
        self._first: Optimizer | None = None

    def why_not_applicable(self) -> str | None:
        return None if self._several_optimizers else "the program does not step two optimizers"

    def why_not_checked(self) -> str | None:
        if 0 < self.run.deep_steps < 2 * PASSES:
            return f"needs to record the operators of {PASSES} steps for each of two losses; run more steps"
        return super().why_not_checked()

    @on(Update)
    def on_update(self, fact: Update) -> None:
        self._first = self._first or fact.optimizer
        self._several_optimizers |= fact.optimizer is not self._first

    @on(Flow)
    def on_flow(self, flow: Flow) -> None:
        loss, step = scalar_loss(self, flow), flow.tape.step
        if loss is None:
            return
        added = (term for term in terms.split(flow, loss) if term.added_by and not terms.is_muted(flow, term))
        values = [term.value for term in added if term.value is not None]
        whole = flow.live_of(loss)
        for value in [value for value in values if flow.depends_of(value) & whole & ~flow.live_of(value)][:MAX_TERMS]:
            live = flow.live_of(value)
            found = next(((cut, mask) for cut, mask in flow.cuts([value]) if mask & whole & ~live), None)
            if live and not live & UNSEEN and found is not None:
                reached = flow.parameters(live)
                contributions = [each for each in self.run.ledger.contributions(reached) if each.origin.step == step]
                cut, mask = found
                self._suspects[step].append(_Suspect(cut, flow.parameters(mask & ~live), reached, contributions))

    @on(BackwardResolved)
    def on_backward_resolved(self, fact: BackwardResolved) -> None:
        owners = fact.origin.owners
        for suspect in self._suspects.pop(fact.origin.step, ()):
            wasted = bool(suspect.contributions) and not any(each.uses for each in suspect.contributions)
            stepped = [p for p in suspect.cut_off if any(optimizer in owners for optimizer in p.optimizers)]
            if not wasted or not stepped or any(o in owners for p in suspect.reached for o in p.optimizers):
                continue
            cut = suspect.cut
            self._wasted_passes[cut.site] += 1
            if self._wasted_passes[cut.site] == PASSES:
                self.report(
                    Severity.WARNING,
                    f"{wording.describe_cut(cut)} cuts a term of the loss off from {wording.names(stepped)}",
                    at=cut.site,
                    fix=wording.CUT_FIXES[cut.kind],
                    related=[use_of(cut), (fact.origin.site, "backward() runs here")],
                    parameters=stepped,
                    details=[
                        f"the term reaches only {wording.names(suspect.reached)}, whose gradients are never applied"
                    ],
                    evidence={"operator": cut.name, "passes": PASSES},
                )
