"""A scheduler that is built after the optimizer's state is loaded overwrites the restored learning rate.

Building a scheduler sets the learning rate to the start of its schedule, and loading the scheduler's own state does not
put it back. A scheduler that computes each learning rate from the current one then stays wrong for the rest of the run.

Bad:

    schedulers = torch.optim.lr_scheduler
    scheduler = schedulers.LinearLR(optimizer, start_factor=0.01, total_iters=5)
    for x, y in batches:
        train_on(x, y)
        scheduler.step()
    saved = copy.deepcopy((optimizer.state_dict(), scheduler.state_dict()))

    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    optimizer.load_state_dict(saved[0])
    scheduler = schedulers.LinearLR(optimizer, start_factor=0.01, total_iters=5)
    scheduler.load_state_dict(saved[1])
    for x, y in batches:
        train_on(x, y)
        scheduler.step()

Good:

    schedulers = torch.optim.lr_scheduler
    scheduler = schedulers.LinearLR(optimizer, start_factor=0.01, total_iters=5)
    for x, y in batches:
        train_on(x, y)
        scheduler.step()
    saved = copy.deepcopy((optimizer.state_dict(), scheduler.state_dict()))

    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scheduler = schedulers.LinearLR(optimizer, start_factor=0.01, total_iters=5)
    optimizer.load_state_dict(saved[0])
    scheduler.load_state_dict(saved[1])
    for x, y in batches:
        train_on(x, y)
        scheduler.step()
"""

from gradsleuth.facts.loop import SchedulerBuilt, StateLoaded, Update
from gradsleuth.facts.subjects import Scheduler
from gradsleuth.rules import wording
from gradsleuth.rules.base import BoundedDict, Optimizer, PlotKind, Severity, on
from gradsleuth.rules.loop.scope import SchedulerRule

FACTOR = 2.0  # A schedule does not change the learning rate by this factor on the very step of a resume.
STEPS = 2  # Scheduler steps to wait. A scheduler with a closed formula is right again after its first step.


class RateReset(SchedulerRule):
    name = "update/rate-reset-on-resume"
    examines = "optimizer that was resumed"
    if_absent = "no optimizer steps after its state is loaded"
    plots = (PlotKind.LEARNING_RATE,)
    explains = ("loop/zero-learning-rate", "update/lost-to-rounding")

    def start(self) -> None:
        self._resumes: BoundedDict[Optimizer, tuple[StateLoaded, Scheduler | None] | None] = BoundedDict(lambda: None)
        """The loading of each optimizer's state, with the scheduler that has been built for it since."""

    def why_not_checked(self) -> str | None:
        if any(resume and resume[1] and optimizer.updates for optimizer, resume in self._resumes.items()):
            return f"the scheduler was stepped fewer than {STEPS} times after the resume"
        return None

    @on(StateLoaded)
    def on_state_loaded(self, fact: StateLoaded) -> None:
        self._resumes[fact.optimizer] = (fact, None)

    @on(SchedulerBuilt)
    def on_scheduler_built(self, fact: SchedulerBuilt) -> None:
        if resume := self._resumes.get(fact.scheduler.optimizer):
            self._resumes[fact.scheduler.optimizer] = (resume[0], fact.scheduler)

    @on(Update)
    def on_update(self, fact: Update) -> None:
        resume = self._resumes.get(fact.optimizer)
        if resume is None:
            return
        load, scheduler = resume
        saved, rate = max(load.rates, default=0.0), max(fact.rates, default=0.0)
        schedule = self.run.schedules[scheduler] if scheduler is not None else None
        if schedule is None or schedule.restored_at is None or not saved or saved / FACTOR <= rate <= saved * FACTOR:
            del self._resumes[fact.optimizer]
            self.examined()
        elif schedule.steps >= STEPS:
            del self._resumes[fact.optimizer]
            self.report(
                Severity.WARNING,
                f"building this {schedule.scheduler.kind} overwrote the learning rate that had been restored",
                at=schedule.scheduler.built_at,
                fix="build the optimizer and the scheduler first, then load the state of both",
                related=[
                    (load.site, "the learning rate is restored here"),
                    (schedule.restored_at, "loading the scheduler does not restore it"),
                ],
                parameters=fact.optimizer.parameters,
                details=[f"lr was saved as {wording.figure(saved)}; {STEPS} steps later it is {wording.figure(rate)}"],
                evidence={"saved_rate": saved, "rate": rate},
            )
