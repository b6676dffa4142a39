"""A scheduler drives another optimizer than the one that trains.

A scheduler stays bound to the optimizer that it was built with. When that one is replaced, or the wrong
one was passed, the optimizer at work keeps its first rate.

Bad:

    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for x, y in batches:
        train_on(x, y)
        scheduler.step()

Good:

    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
    for x, y in batches:
        train_on(x, y)
        scheduler.step()
"""

from __future__ import annotations

from dataclasses import dataclass

from gradsleuth.facts.base import on
from gradsleuth.facts.findings import PlotKind, Severity
from gradsleuth.facts.loop import SchedulerStep, Update
from gradsleuth.facts.subjects import Optimizer, Scheduler
from gradsleuth.rules import wording
from gradsleuth.rules.base import BoundedDict, Rule

STEPS = 3  # Of the scheduler, each after updates by the other optimizer.


@dataclass
class _Watch:
    own_updates: int = -1
    all_updates: int = 0
    was_idle: bool = False
    strikes: int = 0
    rates: tuple[float, ...] = ()


class SchedulerWrongOptimizer(Rule):
    name = "loop/scheduler-wrong-optimizer"
    plots = (PlotKind.LEARNING_RATE,)

    def start(self) -> None:
        self._watches: BoundedDict[Scheduler, _Watch] = BoundedDict(_Watch)
        self._latest: list[Update] = []
        """Of the two optimizers that stepped last."""

    @on(Update)
    def updated(self, fact: Update) -> None:
        if self._latest and self._latest[-1].optimizer is fact.optimizer:
            self._latest[-1] = fact
        else:
            self._latest = [*self._latest[-1:], fact]

    @on(SchedulerStep)
    def stepped(self, fact: SchedulerStep) -> None:
        watch, own = self._watches[fact.scheduler], fact.drives
        idle, trained = watch.own_updates == own.updates, watch.all_updates != self.run.updates
        if watch.was_idle and not idle:
            self.withdraw(fact.scheduler.built_at or fact.site)
        watch.was_idle = idle
        watch.own_updates, watch.all_updates = own.updates, self.run.updates
        other = next((update for update in reversed(self._latest) if update.optimizer is not own), None)
        if other is None or not trained:
            return
        suspect = self._succeeds(other.optimizer, own) if idle else self._has_twin(fact)
        if not suspect or self.run.schedules.of(other.optimizer) or (watch.strikes and other.rates != watch.rates):
            watch.strikes = 0
            return
        watch.strikes, watch.rates = watch.strikes + 1, other.rates
        if watch.strikes != STEPS:
            return
        state = "no longer steps" if idle else f"already has a {fact.scheduler.kind}"
        rate = max(other.rates, default=None)
        self.report(
            Severity.WARNING,
            f"this {fact.scheduler.kind} drives an optimizer that {state}, while another trains with no schedule",
            at=fact.scheduler.built_at or fact.site,
            fix="build the scheduler from the optimizer that it is meant for, again whenever that is replaced",
            related=[
                (other.optimizer.built_at, "this optimizer has no scheduler"),
                (fact.site, "the scheduler is stepped here"),
            ],
            details=[f"the rate of the other stayed at {wording.figure(rate)} over {STEPS} scheduler steps"],
            evidence={"scheduler_steps": STEPS, "unscheduled_rate": rate},
        )

    def _succeeds(self, other: Optimizer, own: Optimizer) -> bool:
        """A switch to L-BFGS, which finds its own step size, leaves the schedule behind on purpose."""
        shared = not set(other.parameters).isdisjoint(own.parameters)
        twin = shared or _sizes(other) == _sizes(own)
        return other.serial > own.serial and ((twin and other.kind == own.kind) or (shared and other.kind != "LBFGS"))

    def _has_twin(self, fact: SchedulerStep) -> bool:
        """Chained schedulers differ in kind or length. Two alike are a copied line."""
        this = fact.scheduler
        for schedule in self.run.schedules.of(fact.drives):
            twin = schedule.scheduler
            if twin is this:
                return False
            alike = (twin.kind, twin.horizon) == (this.kind, this.horizon) and twin.built_at != this.built_at
            if alike and this.kind != "LambdaLR" and schedule.steps >= self.run.schedules[this].steps > 0:
                return schedule.updates_before == self.run.schedules[this].updates_before
        return False


def _sizes(optimizer: Optimizer) -> list[tuple[int, ...]]:
    return [parameter.shape for parameter in optimizer.parameters]
