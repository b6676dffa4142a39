"""Gradients are computed, and no optimizer step applies them.

`backward()` only fills in `.grad`. Without `step()` the weights stay as they are, and the loss changes only with the
batch. A backward pass is not reported if the program reads its gradients, or if it computes them for an input or a
hook.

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

from dataclasses import dataclass, field

from gradsleuth.analysis.loop.ledger import BackwardResolved
from gradsleuth.facts.loop import Backward, End, Ending, Update
from gradsleuth.facts.measurements import MeasuredBackward, MeasuredZeroGrad
from gradsleuth.rules import wording
from gradsleuth.rules.base import BoundedDict, Optimizer, Parameter, PlotKind, Rule, Severity, Site, on

WASTED_PASSES = 20  # This is more backward passes than anyone runs to warm up or to time a model.
PASSES_AT_END = 5  # A run with fewer backward passes is a smoke test.
LONGEST_ACCUMULATION = 4096  # No one accumulates more backward passes than this into one update.


@dataclass
class _BackwardLine:
    passes: int = 0
    wasted: int = 0
    cleared_at: Site | None = None
    parameters: set[Parameter] = field(default_factory=set)
    optimizers: set[Optimizer] = field(default_factory=set)
    useful: bool = False


class MissingStep(Rule):
    name = "loop/missing-step"
    examines = "backward pass"
    plots = (PlotKind.LOSS,)
    explains = ("loop/clip-without-effect", "gradient/unused-parameters", "loop/scheduler-wrong-optimizer")
    needs_steps = PASSES_AT_END

    def start(self) -> None:
        self._lines: BoundedDict[Site | None, _BackwardLine] = BoundedDict(_BackwardLine)
        self._unstepped: BoundedDict[Optimizer, tuple[Site | None, Site | None]] = BoundedDict(lambda: (None, None))
        """Optimizers that have had gradients and no step, each with the lines of its backward() and its zero_grad()."""
        self._stepped_at: Site | None = None
        self._has_suspects = False

    def why_not_checked(self) -> str | None:
        run = self.run
        if not run.optimizers_seen and not run.histories.moved:
            return "the program has no torch.optim optimizer, and no nn.Parameter was seen to change"
        if run.ending is not Ending.COMPLETED and run.step and not run.updates and not run.histories.moved:
            return "the run ended before any optimizer step, and it may still have been accumulating gradients"
        return super().why_not_checked()

    @on(Backward)
    def on_backward(self, fact: Backward) -> None:
        line = self._lines[fact.site]
        line.passes += 1
        if line.passes == LONGEST_ACCUMULATION:
            self._judge(fact.site, line)

    @on(MeasuredBackward)
    def on_measured_backward(self, fact: MeasuredBackward) -> None:
        line = self._lines[fact.site]
        self.examined()
        for optimizer in {o for p in fact.written for o in p.optimizers if not o.updates}:
            self._unstepped[optimizer] = (fact.site, self._unstepped[optimizer][1])
        if line.useful:
            return
        line.parameters |= fact.written
        line.optimizers.update(o for p in fact.written for o in p.optimizers)
        self._has_suspects = True
        contributions = self.run.ledger.contributions(fact.written)
        moved = line.passes > 1 and any(fact.before.moved.get(p) for p in line.parameters)
        if moved or not contributions or any(c.origin.has_other_purpose or c.origin.used for c in contributions):
            self._mark_useful(fact.site, line)

    @on(MeasuredZeroGrad)
    def on_measured_zero_grad(self, fact: MeasuredZeroGrad) -> None:
        for optimizer, (backward_at, _) in list(self._unstepped.items()):
            if fact.after.scope == optimizer.parameters:
                self._unstepped[optimizer] = (backward_at, fact.site)

    @on(BackwardResolved)
    def on_backward_resolved(self, fact: BackwardResolved) -> None:
        site, line = fact.origin.site, self._lines[fact.origin.site]
        if fact.origin.used:
            self._mark_useful(site, line)
        elif not line.useful:
            line.wasted, line.cleared_at = line.wasted + 1, fact.origin.cleared_at
            if line.wasted == WASTED_PASSES:
                self._judge(site, line)

    @on(Update)
    def on_update(self, fact: Update) -> None:
        self._stepped_at = fact.site
        self._unstepped.pop(fact.optimizer, None)
        if self._has_suspects:
            for site, line in self._lines.items():
                if not line.useful and not line.parameters.isdisjoint(fact.optimizer.parameters):
                    self._mark_useful(site, line)
            self._has_suspects = any(line.parameters for line in self._lines.values())

    @on(End)
    def on_end(self, fact: End) -> None:
        for site, line in self._lines.items():
            if line.wasted >= PASSES_AT_END or (fact.ending is Ending.COMPLETED and line.passes >= PASSES_AT_END):
                self._judge(site, line)
        if fact.ending is Ending.COMPLETED:
            for optimizer, (backward_at, cleared_at) in self._unstepped.items():
                reported = (line for site, line in self._lines.items() if self.has_reported(site))
                if not any(optimizer in line.optimizers for line in reported):
                    self._judge_optimizer(optimizer, backward_at, cleared_at)

    def _mark_useful(self, site: Site | None, line: _BackwardLine) -> None:
        line.useful, line.parameters, line.optimizers = True, set(), set()
        self.withdraw(site)

    def _judge(self, site: Site | None, line: _BackwardLine) -> None:
        histories = self.run.histories
        held = [p for p in line.parameters if histories[p].held]
        if line.useful or not held:
            return
        unstepped = [optimizer for optimizer in line.optimizers if not optimizer.updates]
        if unstepped:
            held = [p for p in held if any(p in optimizer.parameters for optimizer in unstepped)]
            if all(histories[p].moved for p in held) and line.wasted < WASTED_PASSES:
                return
        elif line.passes < WASTED_PASSES or any(p.gradient_read or not p.training for p in held):
            return  # A trained model is being explained or timed.
        optimizer = min(unstepped or line.optimizers, key=lambda optimizer: optimizer.serial)
        norm = wording.total_norm(histories[p].norm for p in held)
        self.report(
            Severity.ERROR if unstepped else Severity.WARNING,
            f"backward() has run {line.passes} times here and no optimizer step has used its gradients",
            at=site,
            fix="call optimizer.step() after backward() and before zero_grad()",
            related=[
                (optimizer.built_at, f"this {optimizer.kind} holds the parameters"),
                (line.cleared_at, "the gradients are thrown away here"),
                (self._stepped_at, "this steps another optimizer" if unstepped else "the last step ran here"),
            ],
            parameters=held,
            details=[f"gradient norm {wording.figure(norm)} on {wording.names(held)}; no weight has changed"],
            evidence={"passes": line.passes, "optimizer_steps": optimizer.updates, "gradient_norm": norm},
        )

    def _judge_optimizer(self, optimizer: Optimizer, backward_at: Site | None, cleared_at: Site | None) -> None:
        """Report an optimizer that never stepped while others did. Its own zero_grad() shows that it was meant to."""
        histories = self.run.histories
        waiting = [p for p in optimizer.parameters if histories[p].nonzero and histories[p].passes >= PASSES_AT_END]
        # Another optimizer, such as a wrapper around this one, may be stepping the same parameters.
        waiting = [p for p in waiting if not any(other.updates for other in p.optimizers)]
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
                (cleared_at, "the gradients are thrown away here"),
            ],
            parameters=waiting,
            details=[f"other optimizers stepped {self.run.updates} times"],
            evidence={"optimizer_steps": 0, "other_steps": self.run.updates},
        )
