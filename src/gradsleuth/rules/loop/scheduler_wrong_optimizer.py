"""A scheduler is attached to a different optimizer from the one that trains.

A scheduler stays attached to the optimizer that it was built with. If that optimizer is replaced, or the wrong one
was passed, the optimizer that trains the model keeps its first learning rate.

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

from dataclasses import dataclass

from gradsleuth.facts.loop import SchedulerStep, Update
from gradsleuth.facts.subjects import Scheduler
from gradsleuth.rules import wording
from gradsleuth.rules.base import BoundedDict, Optimizer, PlotKind, Severity, on
from gradsleuth.rules.loop.scope import SchedulerRule

STEPS = 3  # Scheduler steps in a row, each after updates by the other optimizer.


@dataclass
class _SchedulerState:
    own_updates: int = -1
    all_updates: int = 0
    was_idle: bool = False
    streak: int = 0
    rates: tuple[float, ...] = ()


class SchedulerWrongOptimizer(SchedulerRule):
    name = "loop/scheduler-wrong-optimizer"
    examines = "step of a scheduler"
    if_absent = "no scheduler is stepped"
    plots = (PlotKind.LEARNING_RATE,)

    def start(self) -> None:
        self._states: BoundedDict[Scheduler, _SchedulerState] = BoundedDict(_SchedulerState)
        self._latest: list[Update] = []
        """The latest update of each of the two optimizers that stepped last."""

    @on(Update)
    def on_update(self, fact: Update) -> None:
        others = [update for update in self._latest if update.optimizer is not fact.optimizer]
        self._latest = [*others[-1:], fact]

    @on(SchedulerStep)
    def on_scheduler_step(self, fact: SchedulerStep) -> None:
        self.examined()
        state, own = self._states[fact.scheduler], fact.drives
        idle, trained = state.own_updates == own.updates, state.all_updates != self.run.updates
        if state.was_idle and not idle:
            self.withdraw(fact.scheduler.built_at or fact.site)
        state.was_idle = idle
        state.own_updates, state.all_updates = own.updates, self.run.updates
        other = next((update for update in reversed(self._latest) if update.optimizer is not own), None)
        if other is None or not trained:
            return
        suspect = self._replaces(other.optimizer, own) if idle else self._is_duplicate(fact)
        if not suspect or self.run.schedules.of(other.optimizer) or (state.streak and other.rates != state.rates):
            state.streak = 0
            return
        state.streak, state.rates = state.streak + 1, other.rates
        if state.streak != STEPS:
            return
        problem = "no longer steps" if idle else f"already has a {fact.scheduler.kind}"
        rate = max(other.rates, default=None)
        self.report(
            Severity.WARNING,
            f"this {fact.scheduler.kind} drives an optimizer that {problem}, while another trains with no schedule",
            at=fact.scheduler.built_at or fact.site,
            fix="build the scheduler from the optimizer that trains, and again whenever that optimizer is replaced",
            related=[
                (other.optimizer.built_at, "this optimizer has no scheduler"),
                (fact.site, "the scheduler is stepped here"),
            ],
            parameters=other.optimizer.parameters,
            details=[f"the other optimizer kept lr={wording.figure(rate)} over {STEPS} scheduler steps"],
            evidence={"scheduler_steps": STEPS, "unscheduled_rate": rate},
        )

    def _replaces(self, other: Optimizer, own: Optimizer) -> bool:
        """Return whether `other` took the place of `own`. L-BFGS needs no schedule, so it does not count."""
        shared = not set(other.parameters).isdisjoint(own.parameters)
        alike = shared or [p.shape for p in other.parameters] == [p.shape for p in own.parameters]
        return other.serial > own.serial and ((alike and other.kind == own.kind) or (shared and other.kind != "LBFGS"))

    def _is_duplicate(self, fact: SchedulerStep) -> bool:
        """Return whether the optimizer already has a scheduler of this kind and length, as from a copied line."""
        this = fact.scheduler
        for schedule in self.run.schedules.of(fact.drives):
            earlier = schedule.scheduler
            if earlier is this:
                return False
            alike = (earlier.kind, earlier.horizon) == (this.kind, this.horizon) and earlier.built_at != this.built_at
            if alike and this.kind != "LambdaLR" and schedule.steps >= self.run.schedules[this].steps > 0:
                return schedule.updates_before == self.run.schedules[this].updates_before
        return False
