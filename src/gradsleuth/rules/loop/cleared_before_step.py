"""Gradients are cleared before any step has used them.

A `zero_grad()` between `backward()` and `step()` leaves the step nothing to apply. Inside an accumulation
loop, it keeps only the last batch. Passes whose gradients are read, or that serve an input or a hook, are
left alone.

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

from __future__ import annotations

from dataclasses import dataclass

from gradsleuth.analysis.loop.ledger import BackwardPass, BackwardResolved, GradientsApplied
from gradsleuth.facts.base import on
from gradsleuth.facts.findings import PlotKind, Severity
from gradsleuth.facts.loop import End, Ending
from gradsleuth.facts.subjects import Optimizer, Parameter, Site
from gradsleuth.rules import wording
from gradsleuth.rules.base import BoundedDict, Rule

UPDATES = 3  # Dropping a bad batch now and then does not empty this many steps in a row.
ROUNDS = 2  # One step after many lost passes may be the first of a run that began with a timing loop.
WASTED_SHARE = 0.45  # Accumulating two passes, the fewest, loses half of them.
FIX = "call zero_grad() only after step(), or before the first backward() that the step is to use"


@dataclass
class _Line:
    settled: int = 0
    wasted: int = 0
    rounds: int = 0
    """Optimizer steps that came after a wasted pass."""
    latest: BackwardResolved | None = None
    judged: tuple[BackwardPass, GradientsApplied, list[Parameter]] | None = None
    """The latest wasted pass that a step followed, that step, and the parameters that they share."""
    cleared_at: Site | None = None


class ClearedBeforeStep(Rule):
    name = "loop/cleared-before-step"
    plots = (PlotKind.UPDATES,)
    explains = ("loop/clip-without-effect", "gradient/unused-parameters", "loop/missing-step")
    needs_updates = UPDATES

    def start(self) -> None:
        self._empty: BoundedDict[Optimizer, int] = BoundedDict(int)
        self._lines: BoundedDict[Site | None, _Line] = BoundedDict(_Line)

    @on(BackwardResolved)
    def settled(self, fact: BackwardResolved) -> None:
        origin, line = fact.origin, self._lines[fact.origin.site]
        line.settled += 1
        # A step that followed it and holds nothing that it reached is another fault's symptom.
        astray = bool(origin.owners) and all(origin.reached.keys().isdisjoint(o.parameters) for o in origin.owners)
        if not (origin.used or origin.has_other_purpose or astray) and any(p.training for p in origin.reached):
            line.wasted, line.latest = line.wasted + 1, fact
        elif line.cleared_at is not None and line.wasted < WASTED_SHARE / 2 * line.settled:
            self.withdraw(line.cleared_at)

    @on(GradientsApplied)
    def spent(self, fact: GradientsApplied) -> None:
        if not self._judge_empty_step(fact):
            for site, line in self._lines.items():
                self._judge_line(fact, site, line)

    def _judge_empty_step(self, fact: GradientsApplied) -> bool:
        update = fact.update
        lost = {p: content for p, content in fact.contents.items() if content.lost is not None}
        shares = [content.lost for content in lost.values() if content.lost is not None]
        meant_for_it = any(update.optimizer in share.origin.owners for share in shares)
        if not meant_for_it or not all(content.empty for content in fact.contents.values()):
            self._empty[update.optimizer] = 0
            return False
        self._empty[update.optimizer] += 1
        if self._empty[update.optimizer] == UPDATES and not any(update.before.moved.values()):
            backward_at = shares[0].origin.site
            norm = wording.total(self.run.histories[p].norm for p in lost)
            self.report(
                Severity.ERROR,
                f"the gradients of {wording.names(lost)} are cleared between backward() and step()",
                at=next(iter(lost.values())).lost_at or update.site,
                fix=FIX,
                related=[(backward_at, "they are computed here"), (update.site, "this finds none")],
                parameters=lost,
                details=[f"gradient norm {wording.figure(norm)} after backward, and 0 at {UPDATES} steps running"],
                evidence={"empty_updates": UPDATES, "gradient_norm": norm},
            )
        return True

    def _judge_line(self, fact: GradientsApplied, site: Site | None, line: _Line) -> None:
        if line.latest is None:
            return
        origin, update = line.latest.origin, fact.update
        held = [p for p in update.changes if p in origin.reached]
        if not held:
            return
        line.latest, line.rounds = None, line.rounds + 1
        line.judged = (origin, fact, held)
        if line.rounds >= (ROUNDS if _feeds(site, fact) else UPDATES):
            self._report_line(site, line)

    @on(End)
    def ended(self, fact: End) -> None:
        for site, line in self._lines.items() if fact.ending is Ending.COMPLETED else ():
            if line.judged is not None and line.judged[1].update.optimizer.updates == 1 and line.wasted > UPDATES:
                self._report_line(site, line)  # The only step came after the loop.

    def _report_line(self, site: Site | None, line: _Line) -> None:
        if line.judged is None or line.wasted < WASTED_SHARE * line.settled or line.cleared_at is not None:
            return
        origin, fact, held = line.judged
        update = fact.update
        line.cleared_at = origin.cleared_at or site
        self.report(
            Severity.ERROR if _feeds(site, fact) else Severity.WARNING,
            f"the gradients of {line.wasted} of {line.settled} backward passes were cleared before any step",
            at=line.cleared_at,
            fix=FIX,
            related=[(site, "they are computed here"), (update.site, "this sees only what came after")],
            parameters=held,
            details=["nothing read them or applied them in between"],
            evidence={"wasted_passes": line.wasted, "passes": line.settled},
        )


def _feeds(site: Site | None, fact: GradientsApplied) -> bool:
    return any(share.origin.site == site for content in fact.contents.values() for share in content.fresh)
