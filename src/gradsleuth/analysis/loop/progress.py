"""How the loss compares, over the run, with always guessing the same answer."""

from __future__ import annotations

import math
import statistics
from collections import Counter
from dataclasses import dataclass, field

from gradsleuth.facts.base import on
from gradsleuth.facts.batches import LossTargets, Task, TrainingBatch
from gradsleuth.facts.loop import Backward, LateLoss, LateLosses
from gradsleuth.facts.subjects import Site

MAX_LOSSES = 1024  # Kept for one line, before every other one is dropped.
MAX_LINES = 16
MIN_STEPS = 40  # Before which a flat loss says nothing.
NEAR = 0.9  # Of the baseline. Batches differ by about this much.
LEVEL = 0.98  # The last quarter's loss, as a share of the baseline and of the second quarter's.
MAX_CLASSES = 100_000


@dataclass
class LossCurve:
    """Of the built-in loss behind one line's backward passes."""

    task: Task
    steps: int = 0
    training_batches: int = 0
    factor: float = 0.0
    """Of the built-in loss over the one that is backpropagated."""
    latest: LossTargets | None = None
    losses: list[float] = field(default_factory=list)
    _stride: int = 1
    _baselines: float = 0.0
    _classes: Counter[float] = field(default_factory=Counter)

    @property
    def baseline(self) -> float:
        """The entropy of all the classes seen, or else the mean over the batches."""
        total = self._classes.total()
        if not total:
            return self._baselines / self.training_batches
        return -sum(count / total * math.log(count / total) for count in self._classes.values())

    @property
    def first(self) -> float:
        return statistics.fmean(self.losses[:3])

    @property
    def recent(self) -> float:
        return statistics.fmean(self.losses[-max(len(self.losses) // 4, 1) :])

    @property
    def no_better_than_guessing(self) -> bool:
        return self.steps >= MIN_STEPS and self.recent >= NEAR * self.baseline > 0

    @property
    def stalled(self) -> bool:
        if not self.no_better_than_guessing or self.recent < LEVEL * self.baseline:
            return False
        return self.recent >= LEVEL * statistics.fmean(self.losses[len(self.losses) // 4 : len(self.losses) // 2])

    def add(self, loss_targets: LossTargets) -> None:
        self.training_batches, self.latest = self.training_batches + 1, loss_targets
        self._baselines += loss_targets.baseline
        if self.task is Task.CLASSES and len(self._classes) < MAX_CLASSES:
            self._classes.update(loss_targets.labels)
        self.add_loss(loss_targets.loss)

    def add_loss(self, loss: float) -> None:
        if self.steps % self._stride == 0:
            self.losses.append(loss)
        if len(self.losses) > MAX_LOSSES:
            self.losses, self._stride = self.losses[::2], 2 * self._stride
        self.steps += 1


class Progress:
    def __init__(self) -> None:
        self.courses: dict[Site | None, LossCurve] = {}
        self._step = 0
        """Of the latest lesson that was added."""

    @on(TrainingBatch)
    def training_batch(self, fact: TrainingBatch) -> None:
        loss_targets = fact.loss_targets
        if loss_targets is None or not math.isfinite(loss_targets.loss + loss_targets.baseline):
            return
        if fact.site not in self.courses and len(self.courses) < MAX_LINES:
            self.courses[fact.site] = LossCurve(loss_targets.task)
        if fact.site in self.courses:
            self.courses[fact.site].add(loss_targets)
            self._step = fact.step

    @on(LateLosses)
    def late(self, fact: LateLosses) -> None:
        for each in fact.losses:
            self.backward(each)

    @on(Backward)
    def backward(self, fact: Backward | LateLoss) -> None:
        """A step that is not followed still has a loss, in proportion to the built-in one if that is alone."""
        course = self.courses.get(fact.site)
        if course is None or course.latest is None or not course.latest.alone or not fact.loss:
            return
        if fact.step == self._step:
            course.factor = course.latest.loss / fact.loss
        elif course.factor and math.isfinite(fact.loss):
            course.add_loss(course.factor * fact.loss)
