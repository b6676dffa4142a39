"""Compare the loss over the run with its baseline: the loss of always predicting the same answer."""

import math
import statistics
from collections import Counter, deque
from dataclasses import dataclass, field

from gradsleuth.analysis.graph import paths
from gradsleuth.analysis.graph.flow import Flow
from gradsleuth.facts.base import on
from gradsleuth.facts.data.batches import LossTargets, Model, Task, TrainingBatch
from gradsleuth.facts.loop import Backward, LateLoss, LateLosses
from gradsleuth.facts.subjects import Site

MAX_LOSSES = 1024  # Losses kept for one curve. Beyond this, every second one is dropped.
MAX_LINES = 16
MIN_STEPS = 40  # A loss that is flat for fewer steps than this means nothing.
NEAR = 0.9  # A loss above this fraction of the baseline is no better than it. Batches differ by about this much.
LEVEL = 0.98  # The loss is flat if its last quarter is above this fraction of the baseline and of its second quarter.
MAX_CLASSES = 100_000
MAX_UNSEEN = 0.1  # The share of labels that were seen only once estimates the share of those not seen yet.
TAIL = 16  # The end of a run is judged on this many losses, which evens out the batches.
LEARNT = 0.7  # A model has clearly learnt something once its loss is below this fraction of the baseline.
FALLING = 0.9  # A loss is still falling fast if one quarter of the run takes it below this fraction.
MAIN_SHARE = 2 / 3  # A built-in loss stands for the total if it is at least this share of it, on every recent step.


@dataclass
class LossCurve:
    """The values over time of the built-in PyTorch loss behind one line's backward passes."""

    task: Task
    model: Model | None = None
    """The model that the latest traced step called last."""
    steps: int = 0
    first_step: int = 0
    last_step: int = 0
    passes: int = 0
    """The line's backward passes from `first_step` to `last_step`, including those whose loss is not known."""
    training_batches: int = 0
    latest: LossTargets | None = None
    losses: list[float] = field(default_factory=list)
    tail: deque[float] = field(default_factory=lambda: deque(maxlen=TAIL))
    """The latest losses. `losses` is thinned out in a long run."""
    factors: deque[float] = field(default_factory=lambda: deque(maxlen=TAIL))
    """The built-in loss divided by the loss that is backpropagated, on the latest steps where both are known."""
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

    @property
    def is_main(self) -> bool:
        """Whether the built-in loss is the whole loss, or has only small terms such as a penalty added to it."""
        if self.latest is not None and self.latest.alone:
            return True
        return bool(self.factors) and all(MAIN_SHARE <= factor <= 1 for factor in self.factors)

    @property
    def takes_turns(self) -> bool:
        """Whether other lines call backward between this line's steps, as in a GAN."""
        return self.passes < NEAR * (self.last_step - self.first_step + 1)

    @property
    def best(self) -> float:
        """The lowest mean of a stretch of consecutive losses."""
        starts = range(0, max(len(self.losses) - TAIL, 0) + 1, TAIL // 2)
        return min(statistics.fmean(self.losses[start : start + TAIL]) for start in starts)

    @property
    def fell_back(self) -> bool:
        """Whether the loss was once well below the baseline, and is now back at it. Targets may have grown since."""
        baseline = max(self.baseline, self.latest.baseline if self.latest else 0.0)
        return statistics.median(self.tail) >= (1 + NEAR) / 2 * baseline and self.best < LEARNT * self.baseline

    @property
    def at_chance(self) -> bool:
        """Whether the run ends no better than the baseline, and is not just passing it on the way down."""
        # With many rare classes, as in a vocabulary, the entropy of the labels seen so far is well below the true one.
        if sum(count == 1 for count in self._classes.values()) > MAX_UNSEEN * self._classes.total():
            return self.recent >= max(self.baseline, LEVEL * self.first)
        earlier = self.losses[len(self.losses) // 2 : -max(len(self.losses) // 4, 1)] or self.losses
        flat = self.recent >= max(LEVEL * self.baseline, FALLING * statistics.fmean(earlier))
        return self.fell_back or (flat and statistics.fmean(self.tail) >= NEAR * self.baseline)

    def add(self, loss_targets: LossTargets) -> None:
        self.training_batches, self.latest = self.training_batches + 1, loss_targets
        # The mean of a small batch fits that batch better than any one constant fits them all.
        samples = loss_targets.targets if self.task is Task.NUMBERS else 0
        self._baseline_sum += loss_targets.baseline * (samples / (samples - 1) if samples > 1 else 1)
        if self.task is Task.CLASSES and len(self._classes) < MAX_CLASSES:
            self._classes.update(loss_targets.labels)

    def add_loss(self, loss: float) -> None:
        self.tail.append(loss)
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
        self._model_steps: dict[Site | None, int] = {}
        """For each line, how many traced steps in a row have trained its curve's model."""

    @on(TrainingBatch)
    def on_training_batch(self, fact: TrainingBatch) -> None:
        model, curve = fact.batches[-1].model if fact.batches else None, self.curves.get(fact.site)
        if curve is not None and model is not None and model is not curve.model:
            if self._model_steps.pop(fact.site, 0) >= TAIL // 2:  # The line has gone on to a new model, as in a search.
                del self.curves[fact.site]
            curve.model = model
        loss_targets = fact.loss_targets
        if loss_targets is not None and (curve := self._add(fact.site, fact.step, loss_targets)) is not None:
            curve.model, self._step = model or curve.model, fact.step
            self._model_steps[fact.site] = self._model_steps.get(fact.site, 0) + 1

    @on(Flow)
    def on_flow(self, flow: Flow) -> None:
        """Read an L1 loss from the tape. It has no graph node of its own, so a training batch lacks its targets."""
        losses, tape = paths.losses(flow), flow.tape
        loss = losses[0] if len(losses) == 1 and losses[0].name == "l1_loss" and tape.step != self._step else None
        total = tape.roots[0].extent if len(tape.roots) == 1 and paths.size(tape.roots[0]) == 1 else None
        if loss is None or loss.target is None or not loss.target.contents or not total or not total.low:
            return
        contents, shape = loss.target.contents, loss.target.shape
        plain = loss.options.get("reduction") == "mean" and not loss.options.get("weighted")
        if not (plain and shape and loss.input.shape == shape and (value := flow.operators[loss.last].values)):
            return
        width = len(contents) // shape[0]
        medians = [statistics.median(contents[column::width]) for column in range(width)]
        baseline = statistics.fmean(abs(target - medians[at % width]) for at, target in enumerate(contents))
        alone = len(paths.sources(flow, tape.roots[0])) == 1
        known = self.curves.get(tape.site)
        counted = known is not None and bool(known.factors) and known.is_main
        loss_targets = LossTargets(Task.NUMBERS, value[0], baseline, shape[0], math.nan, (), alone)
        if (curve := self._add(tape.site, tape.step, loss_targets, with_loss=not counted)) is not None:
            calls = paths.training_calls(flow)
            curve.model = calls[-1].batch.model if calls and calls[-1].batch else None
            curve.factors.append(value[0] / total.low)

    def _add(self, site: Site | None, step: int, targets: LossTargets, *, with_loss: bool = True) -> LossCurve | None:
        if not math.isfinite(targets.loss + targets.baseline):
            return None
        if site not in self.curves and len(self.curves) < MAX_LINES:
            self.curves[site] = LossCurve(targets.task, first_step=step, last_step=step)
        if (curve := self.curves.get(site)) is not None:
            curve.add(targets)
            if with_loss:
                curve.add_loss(targets.loss)
        return curve

    @on(LateLosses)
    def on_late_losses(self, fact: LateLosses) -> None:
        for each in fact.losses:
            self._extend(each)

    @on(Backward)
    def on_backward(self, fact: Backward) -> None:
        if (curve := self.curves.get(fact.site)) is not None:
            curve.passes, curve.last_step = curve.passes + 1, fact.step
            self._extend(fact)

    def _extend(self, fact: Backward | LateLoss) -> None:
        """Extend the curve on steps that are not traced, if the loss is about a fixed multiple of the built-in one."""
        curve = self.curves.get(fact.site)
        if curve is None or curve.latest is None or not fact.loss or not math.isfinite(fact.loss):
            return
        if fact.step == self._step:
            curve.factors.append(curve.latest.loss / fact.loss)
        elif curve.factors and curve.is_main:
            curve.add_loss(curve.factors[-1] * fact.loss)
