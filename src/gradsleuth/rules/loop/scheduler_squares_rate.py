"""A `LambdaLR` function returns a learning rate where a factor is expected.

The scheduler multiplies the result by the optimizer's learning rate, so 1e-3 becomes 1e-6 and training crawls.

Bad:

    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1e-3 * 0.99**step)
    for x, y in batches:
        train_on(x, y)
        scheduler.step()

Good:

    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.99**step)
    for x, y in batches:
        train_on(x, y)
        scheduler.step()
"""

from gradsleuth.facts.loop import SchedulerStep
from gradsleuth.rules import wording
from gradsleuth.rules.base import PlotKind, Rule, Severity, on

MAX_BASE_RATE = 0.02  # Above this, the square of a learning rate is itself a usual learning rate.
NEAR = 0.9  # The peak must be within this factor of the square, since a warm-up of whole steps may just miss it.


class SchedulerSquaresRate(Rule):
    name = "loop/scheduler-squares-rate"
    plots = (PlotKind.LEARNING_RATE,)
    explains = ("update/lost-to-rounding", "loop/scheduler-rhythm")

    @on(SchedulerStep)
    def on_scheduler_step(self, fact: SchedulerStep) -> None:
        scheduler, base = fact.scheduler, fact.scheduler.base_rate
        if scheduler.kind != "LambdaLR" or base is None or base > MAX_BASE_RATE:
            return
        schedule = self.run.schedules[scheduler]
        peak = max(schedule.peak, self.run.peak_rate(fact.drives))
        if peak > base**2 / NEAR:
            self.withdraw(scheduler.built_at)
        elif peak >= NEAR * base**2 and schedule.has_fallen and not self.has_reported(scheduler.built_at):
            self.report(
                Severity.WARNING,
                f"this schedule peaks at {wording.figure(peak)}, the square of the optimizer's learning rate",
                at=scheduler.built_at,
                fix="return a factor that peaks at 1, or build the optimizer with lr=1",
                related=[(fact.drives.built_at, "the learning rate that it multiplies is set here")],
                details=[f"the optimizer has lr={wording.figure(base)}, and the function returns about the same"],
                evidence={"base_rate": base, "peak_rate": peak},
            )
