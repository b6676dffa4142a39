"""Gradients are cleared before any step has used them.

A `zero_grad()` between `backward()` and `step()` leaves the optimizer nothing to apply. Inside a gradient
accumulation loop, it keeps only the last batch. A backward pass is not reported if the program reads its gradients,
or if it computes them for an input or a hook.

Bad:

    for x, y in batches:
        loss_fn(model(x), y).backward()
        optimizer.zero_grad()
        optimizer.step()

Good:

    for x, y in batches:
        optimizer.zero_grad()
        loss_fn(model(x), y).backward()
        optimizer.step()
"""

from dataclasses import dataclass

from gradsleuth.analysis.loop.ledger import BackwardPass, BackwardResolved, GradientsApplied
from gradsleuth.facts.loop import End, Ending
from gradsleuth.rules import wording
from gradsleuth.rules.base import BoundedDict, Optimizer, Parameter, PlotKind, Severity, Site, on
from gradsleuth.rules.loop.scope import UpdateRule

UPDATES = 3  # Dropping a bad batch now and then does not leave this many updates in a row without gradients.
OWN_LINE_UPDATES = 2  # Enough if they apply the same line's gradients. Just one may only follow a timing loop.
WASTED_SHARE = 0.45  # Fraction of a line's backward passes. Accumulating just two passes already loses half.
FIX = "call zero_grad() only after step(), or before the first backward() that the step is to use"


@dataclass
class _BackwardLine:
    resolved: int = 0
    wasted: int = 0
    updates: int = 0
    """How many optimizer steps came after a wasted backward pass."""
    latest_wasted: BackwardPass | None = None
    example: tuple[BackwardPass, GradientsApplied, list[Parameter]] | None = None
    """The latest wasted pass that an update followed, that update, and the parameters that they share."""
    cleared_at: Site | None = None


class ClearedBeforeStep(UpdateRule):
    name = "loop/cleared-before-step"
    counts_epochs = True
    examines = "optimizer step"
    plots = (PlotKind.UPDATES,)
    explains = ("loop/clip-without-effect", "gradient/unused-parameters", "loop/missing-step")
    needs_updates = UPDATES

    def start(self) -> None:
        self._empty_updates: BoundedDict[Optimizer, int] = BoundedDict(int)
        self._lines: BoundedDict[Site | None, _BackwardLine] = BoundedDict(_BackwardLine)

    @on(BackwardResolved)
    def on_backward_resolved(self, fact: BackwardResolved) -> None:
        origin, line = fact.origin, self._lines[fact.origin.site]
        line.resolved += 1
        # If the next optimizer to step holds nothing that this pass reached, that is another rule's fault to report.
        misdirected = origin.owners and all(origin.reached.keys().isdisjoint(o.parameters) for o in origin.owners)
        if not (origin.used or origin.has_other_purpose or misdirected) and any(p.training for p in origin.reached):
            line.wasted, line.latest_wasted = line.wasted + 1, origin
        elif line.cleared_at is not None and line.wasted < WASTED_SHARE / 2 * line.resolved:
            self.withdraw(line.cleared_at)

    @on(GradientsApplied)
    def on_gradients_applied(self, fact: GradientsApplied) -> None:
        self.examined()
        if not self._judge_empty_step(fact):
            for site, line in self._lines.items():
                self._judge_line(fact, site, line)

    def _judge_empty_step(self, fact: GradientsApplied) -> bool:
        """Return whether this update found no gradients because they were zeroed. Report it if that keeps happening."""
        update = fact.update
        lost = {p: gradient.lost for p, gradient in fact.gradients.items() if gradient.lost is not None}
        meant_for_optimizer = any(update.optimizer in each.origin.owners for each in lost.values())
        if not meant_for_optimizer or not all(gradient.empty for gradient in fact.gradients.values()):
            self._empty_updates[update.optimizer] = 0
            return False
        self._empty_updates[update.optimizer] += 1
        if self._empty_updates[update.optimizer] == UPDATES and not any(update.before.moved.values()):
            first = next(iter(lost.values()))
            norm = wording.total_norm(self.run.histories[p].norm for p in lost)
            self.report(
                Severity.ERROR,
                f"the gradients of {wording.names(lost)} are cleared between backward() and step()",
                at=first.cleared_at or update.site,
                fix=FIX,
                related=[(first.origin.site, "the gradients are computed here"), (update.site, "this step finds none")],
                parameters=lost,
                details=[f"gradient norm {wording.figure(norm)} after backward(), and 0 at {UPDATES} steps in a row"],
                evidence={"empty_updates": UPDATES, "gradient_norm": norm},
            )
        return True

    def _judge_line(self, fact: GradientsApplied, site: Site | None, line: _BackwardLine) -> None:
        origin = line.latest_wasted
        if origin is None or not (held := [p for p in fact.update.changes if p in origin.reached]):
            return
        line.latest_wasted, line.updates = None, line.updates + 1
        line.example = (origin, fact, held)
        if line.updates >= (OWN_LINE_UPDATES if any(c.origin.site == site for c in fact.fresh) else UPDATES):
            self._report_line(site, line)

    @on(End)
    def on_end(self, fact: End) -> None:
        for site, line in self._lines.items() if fact.ending is Ending.COMPLETED else ():
            if line.example is not None and line.example[1].update.optimizer.updates == 1 and line.wasted > UPDATES:
                self._report_line(site, line)  # The only step came after the loop.

    def _report_line(self, site: Site | None, line: _BackwardLine) -> None:
        if line.example is None or line.wasted < WASTED_SHARE * line.resolved or line.cleared_at is not None:
            return
        origin, fact, held = line.example
        update = fact.update
        line.cleared_at = origin.cleared_at or site
        self.report(
            Severity.ERROR if any(c.origin.site == site for c in fact.fresh) else Severity.WARNING,
            f"the gradients of {line.wasted} of {line.resolved} backward passes were cleared before any step",
            at=line.cleared_at,
            fix=FIX,
            related=[(site, "the gradients are computed here"), (update.site, "this step sees only later gradients")],
            parameters=held,
            details=["nothing read or applied these gradients before they were cleared"],
            evidence={"wasted_passes": line.wasted, "passes": line.resolved},
        )
