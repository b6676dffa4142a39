"""A learning-rate scheduler is built and has no effect.

A scheduler changes the learning rate only when its `step()` is called, and it counts from the start again each time
that it is built. A scheduler that is never stepped is reported once the program has run to its end. The finding is a
note if the file has a call of `step()` that the run did not reach.

Bad:

    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=len(batches))
    for x, y in batches:
        train_on(x, y)

Good:

    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=len(batches))
    for x, y in batches:
        train_on(x, y)
        scheduler.step()
"""

from gradsleuth.analysis.code import source
from gradsleuth.analysis.loop.schedules import Schedule
from gradsleuth.facts.loop import End, Ending, Update
from gradsleuth.facts.units import counted
from gradsleuth.rules import wording
from gradsleuth.rules.base import BoundedDict, Optimizer, PlotKind, Severity, Site, on
from gradsleuth.rules.loop.scope import SchedulerRule

UPDATES = 30  # A run with fewer updates is a smoke test, which may end inside its first epoch.
REBUILDS = 3  # Building a scheduler twice may only mean two phases of training.


class SchedulerNeverStepped(SchedulerRule):
    name = "loop/scheduler-never-stepped"
    if_absent = "no optimizer that has a scheduler has stepped"
    plots = (PlotKind.LEARNING_RATE,)
    explains = ("loop/zero-learning-rate", "update/lost-to-rounding")

    def start(self) -> None:
        self._first_updates: BoundedDict[Optimizer, Update | None] = BoundedDict(lambda: None)
        """The first update of each optimizer, or None once its learning rates have changed."""

    def why_not_checked(self) -> str | None:
        optimizers = {schedule.optimizer for schedule in self.run.schedules.all()}
        waiting = [o for o in optimizers if o.updates and self.run.schedules.latest_stepped(o) is None]
        if waiting and (self.run.ending is not Ending.COMPLETED or all(o.updates < UPDATES for o in waiting)):
            return "a scheduler has not been stepped, but the run may have ended before its first step was due"
        if optimizers and 0 < self.run.updates < REBUILDS:
            return f"only {counted(self.run.updates, 'optimizer step')} ran; train for more steps"
        return None

    def why_passed(self) -> str | None:
        count = sum(bool(schedule.steps or schedule.updates) for schedule in self.run.schedules.all())
        return f"followed the learning rate under {counted(count, 'scheduler')}" if count else None

    @on(Update)
    def on_update(self, fact: Update) -> None:
        first = self._first_updates.get(fact.optimizer, fact)
        self._first_updates[fact.optimizer] = first if first is not None and first.rates == fact.rates else None

    @on(End)
    def on_end(self, fact: End) -> None:
        for optimizer, first in self._first_updates.items() if fact.ending is Ending.COMPLETED else ():
            schedules = self.run.schedules.of(optimizer)
            if first is not None and first.rates and schedules and schedules[0].updates >= UPDATES:
                self._judge(schedules, max(first.rates), first.site)

    def _judge(self, schedules: list[Schedule], rate: float, updated_at: Site | None) -> None:
        last = schedules[-1]
        scheduler = last.scheduler
        builds = {s.updates_before for s in schedules if s.scheduler.built_at == scheduler.built_at}
        unreached = False
        if not any(schedule.steps for schedule in schedules):
            unreached = any(source.is_called(schedule.scheduler.built_at, "step") for schedule in schedules)
            message = f"this {scheduler.kind} is never stepped" + (": its step() was not reached" * unreached)
            fix = "call scheduler.step() after optimizer.step(), or after each epoch if it counts epochs"
        elif len(builds) >= REBUILDS and all(schedule.steps <= 1 and not schedule.start for schedule in schedules):
            message = f"this {scheduler.kind} was built {len(builds)} times, and never got past its first step"
            fix = "build the scheduler once, before the loop"
        else:
            return
        self.report(
            Severity.NOTE if unreached else Severity.WARNING,
            message,
            at=scheduler.built_at,
            fix=fix,
            related=[(last.site, "the scheduler is stepped here"), (updated_at, "the optimizer steps here")],
            parameters=last.optimizer.parameters,
            details=[f"the learning rate stayed at {wording.figure(rate)} for all {schedules[0].updates} updates"],
            evidence={"updates": schedules[0].updates, "rate": rate},
        )
