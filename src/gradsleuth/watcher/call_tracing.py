"""Choose when model calls are followed, which is cheaper than measuring and so goes on for longer."""

from __future__ import annotations

from collections import Counter

from gradsleuth.capture.core import clock
from gradsleuth.facts.batches import TrainingBatch
from gradsleuth.facts.subjects import Site
from gradsleuth.watcher.step_time import StepTime

OPENING_SECONDS = 0.4  # For the first steps, which are followed without a break.
OPENING_STEPS = 640  # Some epochs of a small dataset.
UNLABELLED_STEPS = 20  # In place of those, of a slow model whose samples have no labels to study over an epoch.
EPOCHS, REPEATED_STEPS = 3, 256  # Likewise, once the samples have come round so many times.
MAX_ROWS = 50_000
SHARE = 0.003  # Of the run's time. Slow steps are followed for as long as that pays for it.
EVALUATION_SECONDS = 0.03  # For each evaluation that is followed: a few hundred batches.
EVALUATIONS = 3  # Followed from one line, and after that every one whose number is a power of two.
MAX_LINES = 64


class CallTracingPolicy:
    def __init__(self, pace: StepTime) -> None:
        self.on_device = self._labelled = False
        self._rows: set[int] = set()
        self._samples = 0
        self._pace = pace
        self._age = clock.Age()
        self._spent = 0.0
        self._opening = True
        self._evaluation = 0.0
        """What is left for the evaluation under way."""
        self._evaluations: Counter[Site | None] = Counter()

    def wants_step(self, step: int) -> bool:
        self._evaluation = 0.0
        self._pace.step_ended(step)
        if self._opening:
            steps = UNLABELLED_STEPS if self._pace.is_slow and not self._labelled else OPENING_STEPS
            if self._samples >= EPOCHS * len(self._rows) > 0:
                steps = min(steps, REPEATED_STEPS)
            self._opening = self._spent < self._allowance(OPENING_SECONDS * (step < steps))
            self._opening &= step < steps or not self.on_device  # Following a step waits for the device.
        return self._opening

    def learnt(self, training_batch: TrainingBatch) -> None:
        self._labelled |= training_batch.loss_targets is not None and bool(training_batch.loss_targets.labels)
        for batch in training_batch.batches[-1:] if self._opening and len(self._rows) < MAX_ROWS else ():
            self._rows.update(batch.rows)
            self._samples += len(batch.rows)

    def wants_guard(self, step: int) -> bool:
        """It costs next to nothing, and stands in for the rest of the opening."""
        return not self._opening and step < OPENING_STEPS

    def wants_evaluation(self, site: Site | None) -> bool:
        if site not in self._evaluations and len(self._evaluations) >= MAX_LINES:
            return False
        count = self._evaluations[site] = self._evaluations[site] + 1
        if count > EVALUATIONS and count & (count - 1):
            return False
        self._evaluation = EVALUATION_SECONDS
        return True

    def charge(self, seconds: float) -> bool:
        """Returns whether following may go on."""
        self._spent += seconds
        self._evaluation -= seconds
        self._opening = self._opening and self._spent < self._allowance(OPENING_SECONDS)
        return self._opening or self._evaluation > 0

    def spent(self) -> float:
        return self._spent

    def _allowance(self, fixed: float) -> float:
        return fixed + SHARE * self._age()
