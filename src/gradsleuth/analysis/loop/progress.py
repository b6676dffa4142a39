"""Compare the loss over the run with its baseline: the loss of always predicting the same answer."""

import math
import statistics
from collections import Counter
from dataclasses import dataclass, field

from gradsleuth.facts.base import on
from gradsleuth.facts.batches import LossTargets, Task, TrainingBatch
from gradsleuth.facts.loop import Backward, LateLoss, LateLosses
from gradsleuth.facts.subjects import Site

MAX_LOSSES = 1024  # Losses kept for one curve. Beyond this, every second one is dropped.
MAX_LINES = 16
MIN_STEPS = 40  # A loss that is flat for fewer steps than this means nothing.
NEAR = 0.9  # A loss above this fraction of the baseline is no better than it. Batches differ by about this much.
LEVEL = 0.98  # The loss is flat if its last quarter is above this fraction of the baseline and of its second quarter.
MAX_CLASSES = 100_000


@dataclass
class LossCurve:
    """The values over time of the built-in PyTorch loss behind one line's backward passes."""

    task: Task
    steps: int = 0
    training_batches: int = 0
    factor: float = 0.0
    """The built-in loss divided by the loss that is backpropagated."""
    latest: LossTargets | None = None
    losses: list[float] = field(default_factory=list)
    _stride: int = 1
    _baseline_sum: float = 0.0
    _classes: Counter[float] = field(default_factory=Counter)

    @property
    def baseline(self) -> float:
        """The loss of the best constant prediction: the entropy of all labels seen, or else the batches' mean."""
        total = self._classes.total()
        if not total:
            return self._baseline_sum / self.training_batches
        return -sum(count / total * math.log(count / total) for count in self._classes.values())

    @property
    def first(self) -> float:
        """The mean of the first three losses."""
        return statistics.fmean(self.losses[:3])

    @property
    def recent(self) -> float:
        """The mean of the last quarter of the losses."""
        return statistics.fmean(self.losses[-max(len(self.losses) // 4, 1) :])

    @property
    def no_better_than_guessing(self) -> bool:
        return self.steps >= MIN_STEPS and self.recent >= NEAR * self.baseline > 0

    @property
    def stalled(self) -> bool:
        earlier = self.losses[len(self.losses) // 4 : len(self.losses) // 2]
        return self.no_better_than_guessing and self.recent >= LEVEL * max(self.baseline, statistics.fmean(earlier))

    def add(self, loss_targets: LossTargets) -> None:
        self.training_batches, self.latest = self.training_batches + 1, loss_targets
        self._baseline_sum += loss_targets.baseline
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
        self.curves: dict[Site | None, LossCurve] = {}
        self._step = 0
        """The step of the latest training batch that was added to a curve."""

    @on(TrainingBatch)
    def on_training_batch(self, fact: TrainingBatch) -> None:
        loss_targets = fact.loss_targets
        if loss_targets is None or not math.isfinite(loss_targets.loss + loss_targets.baseline):
            return
        if fact.site not in self.curves and len(self.curves) < MAX_LINES:
            self.curves[fact.site] = LossCurve(loss_targets.task)
        if fact.site in self.curves:
            self.curves[fact.site].add(loss_targets)
            self._step = fact.step

    @on(LateLosses)
    def on_late_losses(self, fact: LateLosses) -> None:
        for each in fact.losses:
            self.on_backward(each)

    @on(Backward)
    def on_backward(self, fact: Backward | LateLoss) -> None:
        """Extend the curve on steps that are not traced, if the loss is a constant multiple of the built-in loss."""
        curve = self.curves.get(fact.site)
        if curve is None or curve.latest is None or not curve.latest.alone or not fact.loss:
            return
        if fact.step == self._step:
            curve.factor = curve.latest.loss / fact.loss
        elif curve.factor and math.isfinite(fact.loss):
            curve.add_loss(curve.factor * fact.loss)
