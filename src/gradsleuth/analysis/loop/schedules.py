"""Track how each learning-rate scheduler has been stepped, compared with its optimizer's updates."""

from dataclasses import dataclass

from gradsleuth._weak import WeakKeyDictionary
from gradsleuth.facts.base import on
from gradsleuth.facts.loop import SchedulerBuilt, SchedulerRestored, SchedulerStep
from gradsleuth.facts.subjects import Optimizer, Scheduler, Site

MAX_SCHEDULES = 64  # A hyperparameter sweep builds one scheduler after another, so only the latest are kept.


@dataclass(eq=False)
class Schedule:
    scheduler: Scheduler
    optimizer: Optimizer
    updates_before: int
    """How many updates the optimizer had made when the scheduler was built."""
    start: int = 0
    """The `last_epoch` at which the scheduler was built or restored."""
    restored_at: Site | None = None
    steps: int = 0
    site: Site | None = None
    """The line of the latest `scheduler.step()`."""
    rate: float = 0.0
    """The highest learning rate of any parameter group after the latest `scheduler.step()`."""
    previous_rate: float = 0.0
    peak: float = 0.0
    has_fallen: bool = False
    stepped_after: int = 0
    """The value of `updates` at the latest `scheduler.step()`."""
    ended_after: int | None = None
    """The value of `updates` when the scheduler reached its `horizon`."""

    @property
    def updates(self) -> int:
        return self.optimizer.updates - self.updates_before


class Schedules:
    def __init__(self) -> None:
        self._schedules: dict[Scheduler, Schedule] = {}
        self._stepped: WeakKeyDictionary[Optimizer, Scheduler] = WeakKeyDictionary()

    def __getitem__(self, scheduler: Scheduler) -> Schedule:
        if scheduler not in self._schedules:
            if len(self._schedules) >= MAX_SCHEDULES:
                dropped = self._schedules.pop(next(iter(self._schedules)))
                if self._stepped.get(dropped.optimizer) is dropped.scheduler:
                    del self._stepped[dropped.optimizer]
            self._schedules[scheduler] = Schedule(scheduler, scheduler.optimizer, scheduler.optimizer.updates)
        return self._schedules[scheduler]

    def all(self) -> list[Schedule]:
        return list(self._schedules.values())

    def of(self, optimizer: Optimizer) -> list[Schedule]:
        return [schedule for schedule in self._schedules.values() if schedule.optimizer is optimizer]

    def latest_stepped(self, optimizer: Optimizer) -> Schedule | None:
        scheduler = self._stepped.get(optimizer)
        return None if scheduler is None else self._schedules.get(scheduler)

    @on(SchedulerBuilt, SchedulerRestored)
    def on_scheduler_built_or_restored(self, fact: SchedulerBuilt | SchedulerRestored) -> None:
        self[fact.scheduler].start = max(fact.position, 0)
        if isinstance(fact, SchedulerRestored):
            self[fact.scheduler].restored_at = fact.site

    @on(SchedulerStep)
    def on_scheduler_step(self, fact: SchedulerStep) -> None:
        schedule = self[fact.scheduler]
        if fact.drives is not schedule.optimizer:
            schedule.optimizer, schedule.updates_before = fact.drives, 0
        self._stepped[fact.drives] = fact.scheduler
        schedule.steps += 1
        schedule.site, schedule.stepped_after = fact.site, schedule.updates
        if schedule.start + schedule.steps == fact.scheduler.horizon and fact.argument is None:
            schedule.ended_after = schedule.updates
        schedule.previous_rate, schedule.rate = schedule.rate, max(fact.rates, default=schedule.rate)
        schedule.has_fallen |= schedule.rate < schedule.previous_rate
        schedule.peak = max(schedule.peak, schedule.rate)
