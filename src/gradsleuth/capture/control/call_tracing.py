"""Choose when the calls of models are traced. Tracing is cheaper than measuring, so it goes on for longer."""

from __future__ import annotations

from collections import Counter

from gradsleuth.capture.control.step_time import StepTime
from gradsleuth.capture.core.budget import Budget, Work
from gradsleuth.facts.base import on
from gradsleuth.facts.data.batches import TrainingBatch
from gradsleuth.facts.loop import Backward
from gradsleuth.facts.subjects import Site

OPENING_STEPS = 640  # The budget's fixed seconds may be spent up to this step: some epochs of a small dataset.
UNLABELLED_STEPS = 20  # The same limit for a slow model whose samples have no labels to study over an epoch.
REPEATED_STEPS, EPOCHS = 256, 3  # The same limit once each sample has been seen this many times.
MAX_ROWS = 50_000  # Distinct samples that are remembered in order to count epochs.
FIRST_EVALUATIONS = 3  # A line's first evaluations are all traced, and then those whose number is a power of two.
MAX_LINES = 64  # Lines whose evaluations are counted.


class CallTracingPolicy:
    """Steps are traced without a break until the budget first runs out. After that, only evaluations are."""

    def __init__(self, step_time: StepTime) -> None:
        self.budget = Budget(Work.CALL_TRACING)
        self._step_time = step_time
        self._on_device = self._labelled = False
        self._rows: set[int] = set()
        self._samples = 0
        self._opening = True
        self._evaluation: Budget | None = None
        self._evaluations: Counter[Site | None] = Counter()

    @on(Backward)
    def on_backward(self, fact: Backward) -> None:
        self._on_device = fact.on_device

    @on(TrainingBatch)
    def on_training_batch(self, fact: TrainingBatch) -> None:
        self._labelled |= fact.loss_targets is not None and bool(fact.loss_targets.labels)
        for batch in fact.batches[-1:] if self._opening and len(self._rows) < MAX_ROWS else ():
            self._rows.update(batch.rows)
            self._samples += len(batch.rows)

    def wants_next_step(self, step: int) -> bool:
        """Return whether to trace the step after `step`, which has just ended."""
        self._evaluation = None
        self._step_time.step_ended(step)
        if self._opening:
            steps = UNLABELLED_STEPS if self._step_time.is_slow and not self._labelled else OPENING_STEPS
            if self._samples >= EPOCHS * len(self._rows) > 0:
                steps = min(steps, REPEATED_STEPS)
            self._opening = self.budget.has_room(fixed_factor=step < steps)
            self._opening &= step < steps or not self._on_device  # Tracing makes the host wait for the device.
        return self._opening

    def wants_new_calls_detected(self, step: int) -> bool:
        """Detecting new calls costs almost nothing, and stands in for tracing when that has ended early."""
        return not self._opening and step < OPENING_STEPS

    def wants_evaluation(self, site: Site | None, *, needed: bool = False) -> bool:
        """Return whether to trace the evaluation on this line. One that is `needed` is traced out of turn."""
        if site not in self._evaluations and len(self._evaluations) >= MAX_LINES:
            return False
        count = self._evaluations[site] = self._evaluations[site] + 1
        if count > FIRST_EVALUATIONS and count & (count - 1) and not needed:
            return False
        self._evaluation = Budget(Work.EVALUATION_TRACING)
        return True

    def charge(self, seconds: float) -> bool:
        """Charge the time that tracing has taken, and return whether it may go on."""
        self.budget.charge(seconds)
        if self._evaluation is not None:
            self._evaluation.charge(seconds)
        self._opening = self._opening and self.budget.has_room()
        return self._opening or (self._evaluation is not None and self._evaluation.has_room())
