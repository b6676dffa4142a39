"""The optimizer keeps stepping at a learning rate of zero, or below.

A schedule that has ended, or a factor that is zero through integer division, leaves every later step without effect.
A negative learning rate increases the loss. A warm-up that starts from zero is not reported, and neither is a learning
rate of zero for only some parameter groups.

Bad:

    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step // len(batches))
    for x, y in batches:
        train_on(x, y)
        scheduler.step()

Good:

    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / len(batches))
    for x, y in batches:
        train_on(x, y)
        scheduler.step()
"""

from dataclasses import dataclass

from gradsleuth.facts.loop import End, Ending, Update
from gradsleuth.rules import wording
from gradsleuth.rules.base import BoundedDict, FrameworkSetting, Optimizer, PlotKind, Severity, Site, on
from gradsleuth.rules.loop.scope import OptimizerRule

UPDATES = 20  # A schedule that ends fewer updates early than this loses nothing.
SHARE = 0.3  # Fraction of all updates. A decay that is stepped per epoch may spend its last epoch at zero.
NEGATIVE_UPDATES = 3  # A single negative learning rate may be a rounding error at the end of a decay.
FIRST_EPOCH_UPDATES = 2000  # A warm-up that is stepped per epoch spends its first epoch at zero.


@dataclass
class _Streak:
    updates: int = 0
    stuck_at_zero: bool = False
    latest: Update | None = None
    reported_at: Site | None = None


class ZeroLearningRate(OptimizerRule):
    name = "loop/zero-learning-rate"
    examines = "optimizer step"
    plots = (PlotKind.LEARNING_RATE,)
    framework_settings = (FrameworkSetting.LEARNING_RATE,)
    explains = ("update/not-applied", "gradient/always-zero", "gradient/exploding")

    def start(self) -> None:
        self._streaks: BoundedDict[Optimizer, _Streak] = BoundedDict(_Streak)

    def why_not_checked(self) -> str | None:
        if any(streak.updates == optimizer.updates for optimizer, streak in self._streaks.items()):
            return "the learning rate has been zero so far, which may be the start of a warm-up"
        return None

    @on(Update)
    def on_update(self, fact: Update) -> None:
        optimizer = fact.optimizer
        self.examined(count=bool(fact.rates))
        if not fact.rates or max(fact.rates) > 0:
            streak = self._streaks.pop(optimizer, None)
            if streak is not None and streak.reported_at is not None and not streak.stuck_at_zero:
                self.withdraw(streak.reported_at)
        elif fact.with_gradient:
            streak = self._streaks[optimizer]
            streak.updates, streak.latest = streak.updates + 1, fact
            may_be_warm_up = streak.updates == optimizer.updates and streak.updates < FIRST_EPOCH_UPDATES
            schedule = self.run.schedules.latest_stepped(optimizer)
            # A warm-up leaves zero on its first step, but one of several optimizers may be waiting for its turn.
            alone = optimizer.updates == self.run.updates
            streak.stuck_at_zero |= may_be_warm_up and alone and schedule is not None and schedule.steps >= UPDATES
            if streak.reported_at is None and (not may_be_warm_up or streak.stuck_at_zero or min(fact.rates) < 0):
                self._judge(streak, fact)

    @on(End)
    def on_end(self, fact: End) -> None:
        for streak in self._streaks.values():
            if streak.latest is not None and (fact.ending is Ending.COMPLETED or streak.reported_at):
                self._judge(streak, streak.latest)

    def _judge(self, streak: _Streak, fact: Update) -> None:
        optimizer, rate = fact.optimizer, min(fact.rates)
        if streak.updates < (NEGATIVE_UPDATES if rate < 0 else max(UPDATES, SHARE * optimizer.updates)):
            return
        schedules = self.run.schedules.of(optimizer)
        schedule = self.run.schedules.latest_stepped(optimizer) or (schedules[-1] if schedules else None)
        peak = self.run.peak_rate(optimizer)
        if schedule is None and peak <= 0 and rate == 0 and optimizer.updates < self.run.updates:
            return  # This is one of several optimizers, and its settings switch it off.
        streak.reported_at = (schedule.scheduler.built_at if schedule else optimizer.built_at) or fact.site
        self.report(
            Severity.ERROR if rate < 0 else Severity.WARNING,
            f"the learning rate has been {'negative' if rate < 0 else 'zero'} for the last "
            f"{streak.updates} of {optimizer.updates} updates",
            at=streak.reported_at,
            fix="make the schedule cover the whole run, and stay above zero"
            if schedule
            else "give the optimizer a positive learning rate, and check the code that sets param_group['lr']",
            related=[
                (schedule.site if schedule else None, "the scheduler is stepped here"),
                (fact.site, "the optimizer steps here"),
            ],
            parameters=optimizer.parameters,
            details=[f"the learning rate is {wording.figure(rate)}, and its peak was {wording.figure(peak)}"],
            evidence={"idle_updates": streak.updates, "updates": optimizer.updates, "rate": rate},
        )
