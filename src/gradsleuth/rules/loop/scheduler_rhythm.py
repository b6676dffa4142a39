"""A scheduler is stepped far more often, or far less often, than its arguments plan for.

A scheduler counts its own calls, and does not know whether they are batches or epochs. A schedule that is given in
epochs and stepped per batch is over at once. A schedule that is given in batches and stepped per epoch barely starts,
which is reported once the program has run to its end. The finding is a note if the scheduler's arguments suggest that
its length is meant, as `T_max=len(loader)` does for a cosine that repeats.

A schedule that is given in updates also ends early if it is stepped several times for each update. That happens when it
is stepped on every accumulated batch, and under Accelerate, which steps a prepared scheduler once for each process.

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

import math
import re
from collections.abc import Collection

from gradsleuth.analysis.code import frameworks, naming, source
from gradsleuth.analysis.loop.schedules import Schedule
from gradsleuth.facts.loop import End, Ending, SchedulerStep
from gradsleuth.facts.subjects import Scheduler
from gradsleuth.rules import wording
from gradsleuth.rules.base import BoundedDict, FrameworkSetting, PlotKind, Severity, Site, on
from gradsleuth.rules.loop.scope import SchedulerRule

UPDATES = 30  # Fewer updates cannot show how often the scheduler is stepped.
EXHAUSTED = 0.9e-3  # Fraction of the peak learning rate. The usual recipes divide it by ten at most three times.
# A scheduler is reported once it has run this many times the length that the argument gives.
MAX_CYCLES = {
    "T_max": 3,  # Some programs follow the cosine down and up again on purpose.
    "milestones": 10,  # The usual recipes put the last milestone at 60 to 90% of the run.
}
OVERRUN = 1.5  # Multiple of the planned length. A rounding error would add only a step or two.
MILESTONES_OVERRUN = 2.1  # The same multiple for the last milestone, which may be meant to lie halfway through the run.
SEVERAL = 1.9  # From this many steps for each update on, a scheduler is stepped several times.
MAX_EPOCH_PATIENCE = 20  # A longer `patience` is meant to count batches.
FLUCTUATION = 0.005  # Fraction of the loss. Once the learning rate is exhausted, only a new batch moves it so much.
EARLY = 0.1  # Fraction of the run. A full-batch fit whose learning rate lasts longer has had time to converge.
MAX_WARM_UP_EPOCHS = 25  # A warm-up that needs more scheduler steps than this is meant to count batches.
MIN_UPDATES_PER_EPOCH = 4  # A scheduler with this many updates for each of its steps is stepped per epoch.


class SchedulerRhythm(SchedulerRule):
    name = "loop/scheduler-rhythm"
    counts_epochs = True
    examines = "step of a scheduler"
    if_absent = "no scheduler is stepped"
    plots = (PlotKind.LEARNING_RATE,)
    framework_settings = (FrameworkSetting.SCHEDULER_INTERVAL,)
    explains = ("loop/zero-learning-rate", "update/lost-to-rounding", "update/not-applied")

    def start(self) -> None:
        self._useful_until: BoundedDict[Scheduler, int] = BoundedDict(int)
        self._exhausted: set[Scheduler] = set()
        self._warned: set[Site | None] = set()

    def why_not_checked(self) -> str | None:
        slow = any(s.steps and s.updates >= MIN_UPDATES_PER_EPOCH * s.steps for s in self.run.schedules.all())
        if slow and self.run.ending is not Ending.COMPLETED:
            return "whether a scheduler is stepped too seldom shows only when the run is complete"
        stepped = [schedule for schedule in self.run.schedules.all() if schedule.steps]
        if stepped and all(schedule.updates < UPDATES for schedule in stepped):
            return f"how often a scheduler is stepped shows only after {UPDATES} updates; train for more steps"
        return None

    @on(SchedulerStep)
    def on_scheduler_step(self, fact: SchedulerStep) -> None:
        scheduler, schedule = fact.scheduler, self.run.schedules[fact.scheduler]
        updates, position = schedule.updates, schedule.start + schedule.steps
        self.examined()
        if schedule.rate >= EXHAUSTED * schedule.peak:
            self._useful_until[scheduler] = updates
            if scheduler in self._exhausted:
                self._exhausted.remove(scheduler)
                self._warned.discard(fact.site)
                self.withdraw(fact.site)
        if updates < UPDATES or schedule.steps < 0.9 * updates or fact.site in self._warned:
            return
        losses = self.run.last_losses
        if scheduler.patience is not None and (scheduler.patience > MAX_EPOCH_PATIENCE or not _fluctuates(losses)):
            return  # On a true plateau, the learning rate is meant to decay to nothing.
        horizon, argument = scheduler.horizon, scheduler.horizon_argument
        cycles = position / horizon if horizon and fact.argument is None else 0.0
        too_many_cycles = cycles >= MAX_CYCLES.get(argument, math.inf)
        useful_until = self._useful_until[scheduler]
        ran_out = updates - useful_until >= UPDATES and schedule.peak > 0
        if _has_ended_early(schedule) and schedule.ended_after is not None:
            self._report_early_end(schedule, schedule.ended_after)
        elif ran_out and schedule.steps >= SEVERAL * updates and updates >= OVERRUN * useful_until:
            self._exhausted.add(scheduler)
            self._report_early_end(schedule, useful_until + 1)
        elif too_many_cycles and schedule.has_fallen and not self.has_reported(fact.site):
            message = f"is set up for {horizon} steps, but has been stepped {position} times, once per update"
            self._report(
                schedule,
                message,
                f"step it once per epoch, or give {argument} in updates",
                may_be_meant="len(" in _arguments(scheduler),
            )
        elif ran_out and updates >= 2 * useful_until:
            if useful_until > EARLY * updates and not _fluctuates(losses):
                return
            self._exhausted.add(scheduler)
            message = f"is stepped per update, and its learning rate ran out at update {useful_until + 1} of {updates}"
            self._report(schedule, message, "step it once per epoch, or give its schedule in updates")

    @on(End)
    def on_end(self, fact: End) -> None:
        for schedule in self.run.schedules.all() if fact.ending is Ending.COMPLETED else ():
            scheduler, updates, steps = schedule.scheduler, schedule.updates, schedule.steps
            if _has_ended_early(schedule) and schedule.ended_after is not None and schedule.site not in self._warned:
                self._report_early_end(schedule, schedule.ended_after)  # Accelerate stops a OneCycleLR at its end.
            if not steps or updates < max(UPDATES, MIN_UPDATES_PER_EPOCH * steps) or schedule.start or scheduler.mode:
                continue
            is_latest = self.run.schedules.latest_stepped(schedule.optimizer) is schedule
            if not is_latest and updates - schedule.stepped_after > schedule.stepped_after / steps:
                continue  # It has handed over to another scheduler.
            if scheduler.horizon and 0.8 <= updates / scheduler.horizon <= 1.25:
                may_be_meant = _counts_epochs(scheduler)
                message = f"is set up for {scheduler.horizon} steps, but was stepped only {steps} times"
            elif is_latest and _warm_up_length(schedule) > max(MAX_WARM_UP_EPOCHS, 2 * steps):
                may_be_meant = False
                message = f"was stepped only {steps} times, and never finished its warm-up"
            else:
                continue
            self._report(
                schedule, message, "step it after every optimizer.step(), not once per epoch", may_be_meant=may_be_meant
            )

    def _report_early_end(self, schedule: Schedule, ended_after: int) -> None:
        horizon = schedule.scheduler.horizon if schedule.ended_after else None
        times = round((horizon - schedule.start) / ended_after if horizon else schedule.steps / schedule.updates)
        fix = f"step it once for each optimizer.step(), or make its schedule {times} times as long"
        if times == self.run.ranks.world:
            fix = (
                "Accelerate steps a prepared scheduler once for each process, so multiply its lengths by "
                "accelerator.num_processes; otherwise step it once for each optimizer.step()"
            )
        message = f"is stepped {times} times for each update, so its schedule ended at update {ended_after}"
        self._report(schedule, message, fix)

    def _report(self, schedule: Schedule, message: str, fix: str, *, may_be_meant: bool = False) -> None:
        scheduler = schedule.scheduler
        if not may_be_meant:
            self._warned.add(schedule.site)
        elif schedule.site in self._warned:
            return
        full = max(scheduler.base_rate or 0.0, schedule.peak)
        if frameworks.starts_framework(schedule.site, self.run.backward_at):
            fix = "make its schedule as long as the number of updates in the run"
            if naming.function_name(scheduler.built_at) == "configure_optimizers":
                interval = "step" if schedule.updates >= MIN_UPDATES_PER_EPOCH * schedule.steps else "epoch"
                fix = f'return it as {{"scheduler": scheduler, "interval": "{interval}"}}, or change its length to suit'
        self.report(
            Severity.NOTE if may_be_meant else Severity.WARNING,
            f"{scheduler.kind} {message}",
            at=schedule.site,
            fix=fix,
            related=[(scheduler.built_at, "the schedule is set here")],
            parameters=schedule.optimizer.parameters,
            details=[
                f"after {schedule.updates} updates the learning rate is {wording.figure(schedule.rate)}, "
                f"and its full value is {wording.figure(full)}"
            ],
            evidence={"scheduler_steps": schedule.steps, "updates": schedule.updates, "rate": schedule.rate},
        )


def _has_ended_early(schedule: Schedule) -> bool:
    """Return whether several steps for each update took the schedule to its end, and training went on long after."""
    horizon, ended = schedule.scheduler.horizon, schedule.ended_after
    if not horizon or not ended or horizon - schedule.start < SEVERAL * ended or schedule.updates < UPDATES:
        return False
    position = schedule.start + (horizon - schedule.start) * schedule.updates / ended
    return position >= horizon * (
        MILESTONES_OVERRUN if schedule.scheduler.horizon_argument == "milestones" else OVERRUN
    )


def _fluctuates(losses: Collection[float]) -> bool:
    return bool(losses) and max(losses) - min(losses) > FLUCTUATION * abs(max(losses))


def _arguments(scheduler: Scheduler) -> str:
    return source.arguments(scheduler.built_at, scheduler.kind)


def _counts_epochs(scheduler: Scheduler) -> bool:
    """Return whether the length is given in epochs. A run that stops early may make that many updates by chance."""
    text = _arguments(scheduler)
    in_updates = scheduler.horizon_argument in ("total_steps", "num_training_steps") or "*" in text
    return not in_updates and bool(re.search(rf"epoch|\b{scheduler.horizon}\b", text, re.IGNORECASE))


def _warm_up_length(schedule: Schedule) -> float:
    """Return the scheduler steps needed to reach the full learning rate at the latest slope, or 0 if not warming up."""
    slope, full = schedule.rate - schedule.previous_rate, schedule.scheduler.base_rate or 0.0
    if schedule.has_fallen or schedule.steps < 2 or slope <= 0:
        return 0.0
    return schedule.steps + (full - schedule.rate) / slope
