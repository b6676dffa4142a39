"""A learning-rate scheduler is built and has no effect.

A scheduler changes the learning rate only when its `step()` is called, and it counts from the start again each time
that it is built. A scheduler that is never stepped is reported once the program has run to its end. The finding is a
note if the file has a call of `step()` that the run did not reach.

Each scheduler is judged by itself, unless another one holds it, as `SequentialLR` does. Beside a schedule that works,
one that is never stepped is a warning if the learning rate shows the harm: it was warmed up and then stayed at its peak
for most of the run, or it never rose from where an unused warm-up had put it. Otherwise it is a note.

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

from dataclasses import dataclass

from gradsleuth.analysis.code import source
from gradsleuth.analysis.loop.schedules import Schedule
from gradsleuth.facts.loop import End, Ending, Update
from gradsleuth.facts.units import counted
from gradsleuth.rules import wording
from gradsleuth.rules.base import BoundedDict, Optimizer, PlotKind, Severity, Site, on
from gradsleuth.rules.loop.scope import SchedulerRule

UPDATES = 30  # A run with fewer updates is a smoke test, which may end inside its first epoch.
REBUILDS = 3  # Building a scheduler twice may only mean two phases of training.
LOWERED = 0.5  # A warm-up starts below this fraction of the learning rate. PyTorch's default is a third.


@dataclass
class _Rates:
    """The learning rates at which one optimizer has stepped."""

    latest: tuple[float, ...] = ()
    updated_at: Site | None = None
    changes: int = 0
    """How often they have been set, counting the first update."""
    unchanged: int = 0
    """How many updates have used the latest rates."""
    has_fallen: bool = False


class SchedulerNeverStepped(SchedulerRule):
    name = "loop/scheduler-never-stepped"
    if_absent = "no optimizer that has a scheduler has stepped"
    plots = (PlotKind.LEARNING_RATE,)
    explains = ("loop/zero-learning-rate", "update/lost-to-rounding")

    def start(self) -> None:
        self._rates: BoundedDict[Optimizer, _Rates] = BoundedDict(_Rates)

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
        seen = self._rates[fact.optimizer]
        if fact.rates != seen.latest:
            seen.has_fallen |= max(fact.rates, default=0.0) < max(seen.latest, default=0.0)
            seen.latest, seen.updated_at = fact.rates, fact.site
            seen.changes, seen.unchanged = seen.changes + 1, 0
        seen.unchanged += 1

    @on(End)
    def on_end(self, fact: End) -> None:
        for optimizer, seen in self._rates.items() if fact.ending is Ending.COMPLETED else ():
            schedules = self.run.schedules.of(optimizer)
            if not (seen.latest and schedules and schedules[0].updates >= UPDATES):
                continue
            if seen.changes == 1:
                self._judge(schedules, max(seen.latest), seen.updated_at)
            if seen.changes > 1 or any(schedule.steps for schedule in schedules):
                for schedule in schedules:
                    if not (schedule.steps or schedule.scheduler.nested) and schedule.updates >= UPDATES:
                        self._judge_beside_others(schedule, [each for each in schedules if each.steps], seen)

    def _judge_beside_others(self, idle: Schedule, stepped: list[Schedule], seen: _Rates) -> None:
        """Judge a scheduler that is never stepped, while other schedulers or the program itself set the rate."""
        scheduler, rate, peak = idle.scheduler, max(seen.latest), self.run.peak_rate(idle.optimizer)
        # A scheduler that is built again, or that a setting chooses from several, is not meant to be stepped.
        names, others = source.assigned(scheduler.built_at), [each.scheduler.built_at for each in stepped]
        replaced = scheduler.built_at in others or any(names & source.assigned(site) for site in others)
        may_be_spare = replaced or not names or source.is_an_alternative(scheduler.built_at)
        unreached = source.is_called(scheduler.built_at, "step")
        if scheduler.lowers_rate and peak < LOWERED * (scheduler.base_rate or 0.0):
            effect, certain = "the learning rate never rises from where it put it", not may_be_spare
            detail = f"the learning rate peaked at {wording.figure(peak)}, of {wording.figure(scheduler.base_rate)}"
        elif not seen.has_fallen and seen.changes > 1 and seen.unchanged >= max(UPDATES, idle.updates / 2):
            # A run that ends before its decay is due has stopped stepping its warm-up.
            still_warming = any(idle.updates - each.stepped_after < seen.unchanged / 2 for each in stepped)
            effect = "the learning rate is warmed up and never decays"
            certain = not may_be_spare and scheduler.kind != "SWALR" and (still_warming or not unreached)
            detail = f"the learning rate stayed at {wording.figure(rate)} for the last {seen.unchanged} updates"
        elif not (may_be_spare or unreached):
            effect, certain = "it has no part in the learning rate", False
            detail = f"the learning rate ended at {wording.figure(rate)}"
        else:
            return
        fix = "check the condition that leads to its step()" if unreached else "call its step() when its turn comes"
        self.report(
            Severity.WARNING if certain else Severity.NOTE,
            f"this {scheduler.kind} is never stepped, so {effect}",
            at=scheduler.built_at,
            fix=f"{fix}, or join the schedulers with SequentialLR",
            related=[(each.site, f"this {each.scheduler.kind} is stepped instead") for each in stepped[-1:]],
            parameters=idle.optimizer.parameters,
            details=[detail],
            evidence={"updates": idle.updates, "rate": rate},
        )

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
