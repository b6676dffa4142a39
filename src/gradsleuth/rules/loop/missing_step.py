"""Gradients are computed, and no optimizer step applies them.

`backward()` only fills in `.grad`. Without `step()` the weights stay as they are, and the loss wanders
with the batches. Passes whose gradients are read, or that serve an input or a hook, are left alone.

Bad:

    for x, y in batches:
        optimizer.zero_grad()
        loss_fn(model(x), y).backward()

Good:

    for x, y in batches:
        optimizer.zero_grad()
        loss_fn(model(x), y).backward()
        optimizer.step()
"""

from __future__ import annotations

from dataclasses import dataclass, field

from gradsleuth.analysis.loop.ledger import BackwardResolved
from gradsleuth.facts.base import on
from gradsleuth.facts.findings import PlotKind, Severity
from gradsleuth.facts.loop import Backward, End, Ending, Update
from gradsleuth.facts.measurements import MeasuredBackward, MeasuredZeroGrad
from gradsleuth.facts.subjects import Optimizer, Parameter, Site
from gradsleuth.rules import wording
from gradsleuth.rules.base import BoundedDict, Rule

WASTED_PASSES = 20  # More than anyone runs to warm up or to time a model.
PASSES_AT_END = 5  # Fewer is a smoke test.
LONGEST_ACCUMULATION = 4096  # Passes. No one accumulates more into one step.


@dataclass
class _Line:
    """The passes that start from one line."""

    passes: int = 0
    wasted: int = 0
    cleared_at: Site | None = None
    parameters: set[Parameter] = field(default_factory=set)
    optimizers: set[Optimizer] = field(default_factory=set)
    useful: bool = False


class MissingStep(Rule):
    name = "loop/missing-step"
    plots = (PlotKind.LOSS,)
    explains = ("loop/clip-without-effect", "gradient/unused-parameters", "loop/scheduler-wrong-optimizer")
    needs_steps = PASSES_AT_END

    def start(self) -> None:
        self._lines: BoundedDict[Site | None, _Line] = BoundedDict(_Line)
        self._idle: BoundedDict[Optimizer, tuple[Site | None, Site | None]] = BoundedDict(lambda: (None, None))
        """Optimizers that have had gradients and no step, each with its backward and its own zero_grad."""
        self._stepped_at: Site | None = None
        self._suspects = False

    def why_not_checked(self) -> str | None:
        if self.run.ending is not Ending.COMPLETED and self.run.step and not self.run.updates:
            return "the run ended before any step, and its passes may have been accumulating"
        return super().why_not_checked()

    @on(Backward)
    def passed(self, fact: Backward) -> None:
        line = self._lines[fact.site]
        line.passes += 1
        if line.passes == LONGEST_ACCUMULATION:
            self._judge(fact.site, line)

    @on(MeasuredBackward)
    def measured(self, fact: MeasuredBackward) -> None:
        line = self._lines[fact.site]
        for optimizer in {o for p in fact.written for o in p.optimizers if not o.updates}:
            self._idle[optimizer] = (fact.site, self._idle[optimizer][1])
        if line.useful:
            return
        line.parameters |= fact.written
        line.optimizers.update(o for p in fact.written for o in p.optimizers)
        self._suspects = True
        shares = self.run.ledger.shares(fact.written)
        moved = line.passes > 1 and any(fact.before.moved.get(p) for p in line.parameters)
        if moved or not shares or any(s.origin.has_other_purpose or s.origin.used for s in shares):
            self._acquit(fact.site, line)

    @on(MeasuredZeroGrad)
    def cleared(self, fact: MeasuredZeroGrad) -> None:
        for optimizer, (backward_at, _) in list(self._idle.items()):
            if fact.after.scope == optimizer.parameters:
                self._idle[optimizer] = (backward_at, fact.site)

    @on(BackwardResolved)
    def settled(self, fact: BackwardResolved) -> None:
        site, line = fact.origin.site, self._lines[fact.origin.site]
        if fact.origin.used:
            self._acquit(site, line)
        elif not line.useful:
            line.wasted, line.cleared_at = line.wasted + 1, fact.origin.cleared_at
            if line.wasted == WASTED_PASSES:
                self._judge(site, line)

    @on(Update)
    def updated(self, fact: Update) -> None:
        self._stepped_at = fact.site
        if self._idle:
            self._idle.pop(fact.optimizer, None)
        if self._suspects:
            for site, line in self._lines.items():
                if not line.useful and not line.parameters.isdisjoint(fact.optimizer.parameters):
                    self._acquit(site, line)
            self._suspects = any(line.parameters for line in self._lines.values())

    @on(End)
    def ended(self, fact: End) -> None:
        for site, line in self._lines.items():
            if line.wasted >= PASSES_AT_END or (fact.ending is Ending.COMPLETED and line.passes >= PASSES_AT_END):
                self._judge(site, line)
        if fact.ending is Ending.COMPLETED:
            for optimizer, (backward_at, cleared_at) in self._idle.items():
                if not any(
                    optimizer in line.optimizers for site, line in self._lines.items() if self.has_reported(site)
                ):
                    self._judge_optimizer(optimizer, backward_at, cleared_at)

    def _acquit(self, site: Site | None, line: _Line) -> None:
        line.useful, line.parameters, line.optimizers = True, set(), set()
        self.withdraw(site)

    def _judge(self, site: Site | None, line: _Line) -> None:
        histories = self.run.histories
        held = [p for p in line.parameters if histories[p].held]
        if line.useful or not held:
            return
        never = [optimizer for optimizer in line.optimizers if not optimizer.updates]
        if never:
            held = [p for p in held if any(p in optimizer.parameters for optimizer in never)]
        if never and all(histories[p].moved for p in held) and line.wasted < WASTED_PASSES:
            return
        if not never and (
            line.passes < WASTED_PASSES or not all(p.training for p in held) or any(p.gradient_read for p in held)
        ):
            return  # A trained model is being explained or timed.
        optimizer = min(never or line.optimizers, key=lambda optimizer: optimizer.serial)
        norm = wording.total(histories[p].norm for p in held)
        self.report(
            Severity.ERROR if never else Severity.WARNING,
            f"backward() has run {line.passes} times here and no optimizer step has used its gradients",
            at=site,
            fix="call optimizer.step() after backward() and before zero_grad()",
            related=[
                (optimizer.built_at, f"this {optimizer.kind} holds the parameters"),
                (line.cleared_at, "the gradients are thrown away here"),
                (self._stepped_at, "this steps another optimizer" if never else "it was last stepped here"),
            ],
            parameters=held,
            details=[f"gradient norm {wording.figure(norm)} on {wording.names(held)}; no weight has changed"],
            evidence={"passes": line.passes, "optimizer_steps": optimizer.updates, "gradient_norm": norm},
        )

    def _judge_optimizer(self, optimizer: Optimizer, backward_at: Site | None, cleared_at: Site | None) -> None:
        """The pass was of use to another optimizer. Clearing this one shows that it was meant to step."""
        histories = self.run.histories
        waiting = [p for p in optimizer.parameters if histories[p].nonzero and histories[p].passes >= PASSES_AT_END]
        waiting = [p for p in waiting if not any(other.updates for other in p.optimizers)]  # As under a wrapper.
        if not waiting or any(histories[p].moved for p in waiting):
            return
        self.report(
            Severity.WARNING if cleared_at else Severity.NOTE,
            f"this {optimizer.kind} never stepped, so {wording.names(waiting)} had gradients and never changed",
            at=optimizer.built_at or backward_at,
            fix="call its step() too, or freeze these parameters with requires_grad_(False)",
            related=[
                (self._stepped_at, "another optimizer steps here"),
                (backward_at, "the gradients are computed here"),
                (cleared_at, "and thrown away here"),
            ],
            parameters=waiting,
            details=[f"other optimizers stepped {self.run.updates} times"],
            evidence={"optimizer_steps": 0, "other_steps": self.run.updates},
        )
