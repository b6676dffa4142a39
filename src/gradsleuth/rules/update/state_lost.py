"""An optimizer's moments are lost: on resuming, or because it is built again for every step.

Without its moments, Adam's first updates are full-sized in every direction, and undo fine progress. The state counts
as lost if it is loaded and then dropped, if the scheduler is resumed and the optimizer is not, or if the checkpoint's
state goes unused and the loss jumps. Loading only the weights, as for fine-tuning, is not reported. A new
optimizer for every step is a note if the program also sets the weights by hand, as meta-learning does.

Bad:

    for x, y in batches:
        optimizer = torch.optim.Adam(model.parameters())
        train_on(x, y)

Good:

    optimizer = torch.optim.Adam(model.parameters())
    for x, y in batches:
        train_on(x, y)
"""

from dataclasses import dataclass

from gradsleuth.facts.loop import Backward, StateLoaded, StateRead, Update, WeightsLoaded
from gradsleuth.facts.measurements import MeasuredBackward
from gradsleuth.rules import wording
from gradsleuth.rules.base import BoundedDict, Optimizer, Severity, Site, on
from gradsleuth.rules.loop.scope import OptimizerRule

REBUILDS = 8  # The optimizer must be rebuilt or emptied this many times in a row, each time after a single update.
LOSS_JUMP = 5.0  # Multiple of the loss at the resume. Batches do not differ by this much.
LOSS_JUMP_STEPS = 10  # Empty moments do their harm within this many steps.


@dataclass
class _Resume:
    """A checkpoint held state that fits this optimizer, but the optimizer started without it."""

    read: StateRead
    optimizer: Optimizer
    step: int
    loss: float


class StateLost(OptimizerRule):
    name = "update/state-lost"
    counts_epochs = True
    examines = "step of an optimizer that keeps state"
    if_absent = "no optimizer keeps any state"

    def start(self) -> None:
        self._loaded: BoundedDict[Optimizer, StateLoaded | None] = BoundedDict(lambda: None)
        """The optimizers that have had state loaded, and have not stepped since."""
        self._lines: BoundedDict[Site | None, tuple[Optimizer | None, int]] = BoundedDict(lambda: (None, 0))
        """For each line that builds optimizers, the latest of them, and how many in a row were rebuilt."""
        self._weights_set_by_hand = False
        self._resets: BoundedDict[Optimizer, int] = BoundedDict(int)
        self._read: StateRead | None = None
        self._weights_at: Site | None = None
        self._loss: float | None = None
        self._resume: _Resume | None = None

    def why_not_checked(self) -> str | None:
        if self.run.updates <= REBUILDS and (self.why_passed() or not self.run.updates):
            return f"a lost state shows only after {REBUILDS + 1} optimizer steps; train for more steps"
        return None

    @on(StateRead)
    def on_state_read(self, fact: StateRead) -> None:
        self._read, self._weights_at = fact, None

    @on(Backward)
    def on_backward(self, fact: Backward) -> None:
        self._loss, resume = fact.loss, self._resume
        if resume is None or fact.loss is None:
            return
        if fact.step > resume.step + LOSS_JUMP_STEPS:
            self._resume = None
        elif fact.loss > LOSS_JUMP * resume.loss:
            self._resume, optimizer = None, resume.optimizer
            self.report(
                Severity.WARNING,
                f"the weights are resumed, and the checkpoint's state for {optimizer.kind} is never loaded",
                at=self._weights_at,
                fix="also call optimizer.load_state_dict() with the state in the checkpoint",
                related=[
                    (resume.read.site, "the checkpoint is read here"),
                    (optimizer.built_at, "this optimizer starts with no state"),
                ],
                parameters=optimizer.parameters,
                details=[
                    f"at the same learning rate, the loss jumped from {wording.figure(resume.loss)} "
                    f"to {wording.figure(fact.loss)} within {fact.step - resume.step} steps"
                ],
                evidence={"loss_at_resume": resume.loss, "loss": fact.loss},
            )

    @on(StateLoaded)
    def on_state_loaded(self, fact: StateLoaded) -> None:
        self._loaded[fact.optimizer] = fact

    @on(WeightsLoaded)
    def on_weights_loaded(self, fact: WeightsLoaded) -> None:
        self._weights_at = fact.site
        self._lines.clear()  # Each round of federated or meta-learning starts afresh on purpose.

    @on(MeasuredBackward)
    def on_measured_backward(self, fact: MeasuredBackward) -> None:
        self._weights_set_by_hand |= fact.step > 1 and any(fact.before.moved.values())

    @on(Update)
    def on_update(self, fact: Update) -> None:
        self.examined(count=fact.keeps_state)
        own = self._loaded.pop(fact.optimizer, None)
        if not (fact.state_was_empty and fact.keeps_state):
            return
        optimizer = fact.optimizer
        held = set(optimizer.parameters)
        earlier = (load for load in self._loaded.values() if load is not None and load.entries)
        dropped = next((load for load in earlier if _replaces(optimizer, load.optimizer)), None)
        if own is not None and own.entries:
            self._report_dropped(fact, own, own.site, "is emptied before its first step")
        elif dropped is not None:
            del self._loaded[dropped.optimizer]
            self._report_dropped(fact, dropped, optimizer.built_at, "is dropped when this optimizer replaces it")
        elif own is None and optimizer.updates == 1:
            self._judge_resume(fact)
        elif own is None:
            self._judge_reset(fact)
        previous, rebuilds = self._lines[optimizer.built_at]
        rebuilt = previous and previous is not optimizer and previous.updates == 1 and held == set(previous.parameters)
        rebuilds = rebuilds + 1 if rebuilt else 0
        self._lines[optimizer.built_at] = (optimizer, rebuilds)
        if rebuilds == REBUILDS and optimizer.kind != "LBFGS":
            self.report(
                Severity.NOTE if self._weights_set_by_hand else Severity.WARNING,
                f"this {optimizer.kind} is built again for every step, so it never gathers any state",
                at=optimizer.built_at,
                fix="build the optimizer once, before the loop",
                related=[(fact.site, "each optimizer steps once, here")],
                parameters=held,
                details=[f"{REBUILDS} optimizers in a row held the same parameters, and each began with no state"],
                evidence={"optimizers": REBUILDS},
            )

    def _report_dropped(self, fact: Update, load: StateLoaded, site: Site | None, how: str) -> None:
        self.report(
            Severity.ERROR,
            f"the state that was loaded into {load.optimizer.kind} {how}",
            at=site,
            fix="load the state last, into the optimizer that will step",
            related=[(load.site, "the state is loaded here"), (fact.site, "the first step finds none")],
            parameters=fact.optimizer.parameters,
            details=[f"state for {load.entries} parameter tensors was loaded, and none was there at the first step"],
            evidence={"loaded_entries": load.entries},
        )

    def _judge_reset(self, fact: Update) -> None:
        optimizer = fact.optimizer
        self._resets[optimizer] += 1
        if self._resets[optimizer] == REBUILDS == optimizer.updates - 1:
            self.report(
                Severity.WARNING,
                f"the state of this {optimizer.kind} is emptied after every step",
                at=fact.site,
                fix="leave optimizer.state alone when only the parameters' values change",
                related=[(optimizer.built_at, "the optimizer is built here")],
                parameters=optimizer.parameters,
                details=[f"each of its first {optimizer.updates} steps began with no state"],
                evidence={"updates": optimizer.updates},
            )

    def _judge_resume(self, fact: Update) -> None:
        optimizer, read = fact.optimizer, self._read
        fits = read is not None and (read.parameters, read.rates) == (len(optimizer.parameters), fact.rates)
        if read is not None and fits and self._weights_at is not None and self._loss is not None and self._loss > 0:
            self._read, self._resume = None, _Resume(read, optimizer, self.run.step, self._loss)
        for schedule in self.run.schedules.of(optimizer):
            if schedule.restored_at is not None and schedule.start > 0:
                self._resume = None
                self.report(
                    Severity.WARNING,
                    f"the scheduler resumes at step {schedule.start}, and {optimizer.kind} starts with no state",
                    at=schedule.restored_at,
                    fix="save optimizer.state_dict() too, and load it with optimizer.load_state_dict()",
                    related=[
                        (optimizer.built_at, "no state is loaded into this optimizer"),
                        (fact.site, "the first step runs here"),
                    ],
                    parameters=optimizer.parameters,
                    details=["the optimizer's state was empty at the first step after the resume"],
                    evidence={"scheduler_position": schedule.start},
                )


def _replaces(new: Optimizer, old: Optimizer) -> bool:
    """Return whether `new` has the class and parameters of `old`. A change of either begins a new phase on purpose."""
    return new.serial > old.serial and new.kind == old.kind and set(new.parameters) == set(old.parameters)
