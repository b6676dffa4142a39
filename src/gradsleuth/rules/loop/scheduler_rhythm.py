"""A scheduler is stepped far more often, or far less often, than its arguments plan for.

A scheduler counts its own calls, and does not know whether they are batches or epochs. One laid out in
epochs and stepped per batch is over at once. One laid out in batches and stepped per epoch never gets going,
which is reported when the program has run to its end.

Bad:

    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=2, gamma=0.1)
    for epoch in range(4):
        for x, y in batches:
            train_on(x, y)
            scheduler.step()

Good:

    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=2, gamma=0.1)
    for epoch in range(4):
        for x, y in batches:
            train_on(x, y)
        scheduler.step()
"""

from __future__ import annotations

import math
import re

from gradsleuth.analysis.code import frameworks, naming, source
from gradsleuth.analysis.loop.schedules import Schedule
from gradsleuth.facts.base import on
from gradsleuth.facts.findings import PlotKind, Severity
from gradsleuth.facts.loop import End, Ending, SchedulerStep
from gradsleuth.facts.subjects import Scheduler
from gradsleuth.rules import wording
from gradsleuth.rules.base import BoundedDict, Rule
from gradsleuth.rules.framework_locations import FrameworkSetting

UPDATES = 30  # Fewer cannot show a rhythm.
SPENT = 0.9e-3  # Of the peak rate. Three cuts by ten are the deepest of the usual recipes.
LAPS = {
    "T_max": 3,  # Some run one lap down and one up on purpose.
    "milestones": 10,  # Recipes put the last at 60 to 90% of the run.
}
OVERRUN = 1.5  # Of the planned length, where a rounding error would give a step or two.
PATIENCE = 20  # A longer one is meant for batches.
SWING = 0.005  # Of the loss. With the rate used up, only a change of batch moves it this much.
EARLY = 0.1  # Of the run. A full-batch fit that uses up its rate any later has had time to converge.
LONGEST_WARM_UP = 25  # In epochs.
SLOW = 4  # Updates for each scheduler step, at the least, if it is stepped per epoch.


class SchedulerRhythm(Rule):
    name = "loop/scheduler-rhythm"
    plots = (PlotKind.LEARNING_RATE,)
    framework_settings = (FrameworkSetting.SCHEDULER_INTERVAL,)
    explains = ("loop/zero-learning-rate", "update/lost-to-rounding", "update/not-applied")

    def start(self) -> None:
        self._alive_until: BoundedDict[Scheduler, int] = BoundedDict(int)
        self._spent: set[Scheduler] = set()

    def why_not_checked(self) -> str | None:
        slow = any(s.steps and s.updates >= SLOW * s.steps for s in self.run.schedules.all())
        if slow and self.run.ending is not Ending.COMPLETED:
            return "whether a scheduler is stepped too seldom shows only when the run is complete"
        return None

    @on(SchedulerStep)
    def stepped(self, fact: SchedulerStep) -> None:
        scheduler, schedule = fact.scheduler, self.run.schedules[fact.scheduler]
        updates, position = schedule.updates, schedule.start + schedule.steps
        if schedule.rate >= SPENT * schedule.peak:
            self._alive_until[scheduler] = updates
            if scheduler in self._spent:
                self._spent.remove(scheduler)
                self.withdraw(fact.site)
        if updates < UPDATES or schedule.steps < 0.9 * updates or self.has_reported(fact.site):
            return
        if scheduler.patience is not None and (
            scheduler.patience > PATIENCE or not _swings(list(self.run.last_losses))
        ):
            return  # On a true plateau, the rate is meant to run out.
        horizon, argument = scheduler.horizon, scheduler.horizon_argument
        laps = position / horizon if horizon and fact.argument is None else 0.0
        alive = self._alive_until[scheduler]
        if laps >= OVERRUN and schedule.steps >= 1.9 * updates:
            message = f"is stepped {schedule.steps / updates:.0f} times for each update, and is past its end"
            self._report(schedule, message, "step it only when the optimizer steps")
        elif laps >= LAPS.get(argument, math.inf) and schedule.has_fallen and "len(" not in _arguments(scheduler):
            message = f"is laid out over {horizon} steps, and has been stepped {position} times, once per update"
            self._report(schedule, message, f"step it once per epoch, or give {argument} in updates")
        elif updates >= 2 * alive and updates - alive >= UPDATES and schedule.peak > 0:
            if alive > EARLY * updates and not _swings(list(self.run.last_losses)):
                return
            self._spent.add(scheduler)
            message = f"is stepped on every update, and had used up the rate after {alive + 1} of {updates}"
            self._report(schedule, message, "step it once per epoch, or lay its schedule out in updates")

    @on(End)
    def ended(self, fact: End) -> None:
        for schedule in self.run.schedules.all() if fact.ending is Ending.COMPLETED else ():
            scheduler, updates, steps = schedule.scheduler, schedule.updates, schedule.steps
            if not steps or updates < max(UPDATES, SLOW * steps) or schedule.start or scheduler.mode:
                continue
            if self.run.schedules.latest_stepped(schedule.optimizer) is not schedule:
                continue
            if scheduler.horizon and 0.8 <= updates / scheduler.horizon <= 1.25 and not _counts_epochs(scheduler):
                message = f"is laid out over {scheduler.horizon} steps, and was stepped only {steps} times"
            elif _warm_up_length(schedule) > max(LONGEST_WARM_UP, 2 * steps):
                message = f"was stepped only {steps} times, and never finished its warm-up"
            else:
                continue
            self._report(schedule, message, "step it after every optimizer.step(), not once per epoch")

    def _report(self, schedule: Schedule, message: str, fix: str) -> None:
        scheduler = schedule.scheduler
        full = max(scheduler.base_rate or 0.0, schedule.peak)
        if frameworks.hands_over(schedule.site, self.run.backward_at):
            fix = "lay its schedule out over all the updates of the run"
            if naming.function_name(scheduler.built_at) == "configure_optimizers":
                interval = "step" if schedule.updates >= SLOW * schedule.steps else "epoch"
                fix = f'return it as {{"scheduler": scheduler, "interval": "{interval}"}}, or change its length to suit'
        self.report(
            Severity.WARNING,
            f"{scheduler.kind} {message}",
            at=schedule.site,
            fix=fix,
            related=[(scheduler.built_at, "its schedule is set here")],
            details=[
                f"after {schedule.updates} updates the rate is {wording.figure(schedule.rate)}, "
                f"against a full rate of {wording.figure(full)}"
            ],
            evidence={"scheduler_steps": schedule.steps, "updates": schedule.updates, "rate": schedule.rate},
        )


def _swings(losses: list[float]) -> bool:
    return bool(losses) and max(losses) - min(losses) > SWING * abs(max(losses))


def _arguments(scheduler: Scheduler) -> str:
    return source.arguments(scheduler.built_at, scheduler.kind)


def _counts_epochs(scheduler: Scheduler) -> bool:
    """A run that stops early may have made as many updates as it planned epochs, by chance."""
    text = _arguments(scheduler)
    in_updates = scheduler.horizon_argument in ("total_steps", "num_training_steps") or "*" in text
    return not in_updates and bool(re.search(rf"epoch|\b{scheduler.horizon}\b", text, re.IGNORECASE))


def _warm_up_length(schedule: Schedule) -> float:
    """The steps that it would take to reach the full rate, at its latest slope. 0 if it is no warm-up."""
    slope, full = schedule.rate - schedule.previous_rate, schedule.scheduler.base_rate or 0.0
    if schedule.has_fallen or schedule.steps < 2 or slope <= 0:
        return 0.0
    return schedule.steps + (full - schedule.rate) / slope
