"""Compare the loss over the run with its baseline: the loss of always predicting the same answer."""

import math
import statistics
from collections import Counter, deque
from dataclasses import dataclass, field

from gradsleuth.analysis.graph import paths, terms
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
MIN_TARGETS = 8  # The entropy of fewer labels than this says little about that of all labels.
MAX_CLASSES = 100_000
MAX_UNSEEN = 0.1  # The share of labels that were seen only once estimates the share of those not seen yet.
TAIL = 16  # The end of a run is judged on this many losses, which evens out the batches.
LEARNT = 0.7  # A model has clearly learnt something once its loss is below this fraction of the baseline.
FALLING = 0.9  # A loss is still falling fast if one quarter of the run takes it below this fraction.
MAIN_SHARE = 2 / 3  # A term stands for the total if it is at least this share of it, on every recent step.


@dataclass
class LossCurve:
    """The values over time of one term of the loss behind one line's backward passes."""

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
    """The term divided by the loss that is backpropagated, on the latest steps where both are known."""
    _stride: int = 1
    _small_batches: int = 0
    _baseline_sum: float = 0.0
    _loss_sum: float = 0.0
    """The sum of the losses of the batches whose baselines are in `_baseline_sum`."""
    _classes: Counter[float] = field(default_factory=Counter)
    _weights: dict[float, float] = field(default_factory=dict)
    """The weight of each class in the loss, where it is not 1."""

    @property
    def baseline(self) -> float:
        """The loss of the best constant prediction: the entropy of all labels seen, or else the batches' mean."""
        counts = [count * self._weights.get(label, 1.0) for label, count in self._classes.items()]
        if not (total := sum(counts)):
            mean = self._baseline_sum / self.training_batches
            # The entropy of a few tokens is far below that of their text, which the first loss bounds from above.
            is_low = self.task is Task.CLASSES and self.losses and self._small_batches > self.training_batches / 2
            return min(max(mean, self.first) if is_low else mean, self._flat_level())
        return -sum(count / total * math.log(count / total) for count in counts if count > 0)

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
        if not self.no_better_than_guessing or self.recent < LEVEL * max(self.baseline, statistics.fmean(earlier)):
            return False
        return self.best >= LEARNT * self.baseline  # A loss that has fallen and risen again is not flat.

    @property
    def is_main(self) -> bool:
        """Whether the term is the whole loss, or has only small terms such as a penalty added to it."""
        if self.latest is not None and self.latest.alone:
            return True
        return bool(self.factors) and all(MAIN_SHARE <= factor <= 1 for factor in self.factors)

    @property
    def has_steady_factor(self) -> bool:
        """Whether the total says how large the term is. A sum over a varying number of tokens does not."""
        sizes = [*map(abs, self.factors)]
        return bool(sizes) and min(sizes) >= MAIN_SHARE * max(sizes)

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
        is_back = statistics.median(self.tail) >= (1 + NEAR) / 2 * baseline
        is_back |= self.recent >= LEVEL * baseline and statistics.fmean(self.tail) >= NEAR * baseline
        return is_back and self.best < LEARNT * self.baseline

    @property
    def at_chance(self) -> bool:
        """Whether the run ends no better than the baseline, and is not just passing it on the way down."""
        # With many rare classes, as in a vocabulary, the entropy of the labels seen so far is well below the true one.
        if sum(count == 1 for count in self._classes.values()) > MAX_UNSEEN * self._classes.total():
            return self.recent >= max(self.baseline, LEVEL * self.first)
        earlier = self.losses[len(self.losses) // 2 : -max(len(self.losses) // 4, 1)] or self.losses
        flat = self.recent >= max(LEVEL * self.baseline, FALLING * statistics.fmean(earlier))
        return self.fell_back or (flat and statistics.fmean(self.tail) >= NEAR * self.baseline)

    def _flat_level(self) -> float:
        """Return the level of a flat loss that has not beaten guessing on the few batches whose targets were read.

        So few batches give only a rough baseline, and the true one is no higher than this.
        """
        quarter = len(self.losses) // 4
        if 4 * self.training_batches > self.steps or not quarter or self._loss_sum < LEVEL * self._baseline_sum:
            return math.inf
        is_flat = self.recent >= FALLING * statistics.fmean(self.losses[:quarter])
        return self.recent if is_flat else math.inf

    def add(self, loss_targets: LossTargets) -> None:
        self.training_batches, self.latest = self.training_batches + 1, loss_targets
        self._loss_sum += loss_targets.loss
        self._small_batches += loss_targets.targets < MIN_TARGETS
        # The mean of a small batch fits that batch better than any one constant fits them all.
        samples = loss_targets.targets if self.task is Task.NUMBERS else 0
        self._baseline_sum += loss_targets.baseline * (samples / (samples - 1) if samples > 1 else 1)
        if self.task is Task.CLASSES and len(self._classes) < MAX_CLASSES:
            self._classes.update(loss_targets.labels)
            self._weights.update(zip(loss_targets.labels, loss_targets.weights, strict=False))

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
        """The curve of each line whose loss has just one term with a known baseline."""
        self.terms: dict[Site | None, list[LossCurve]] = {}
        """For any other line, the curve of each such term. These have only the steps that were traced."""
        self._step = 0
        """The step of the latest training batch that was added to a curve."""
        self._model_steps: dict[Site | None, int] = {}
        """For each line, how many traced steps in a row have trained its curve's model."""

    def of(self, site: Site | None) -> list[LossCurve]:
        """Return the curves of all the terms that are known for a line."""
        return [self.curves[site]] if site in self.curves else self.terms.get(site, [])

    def all(self) -> dict[Site | None, list[LossCurve]]:
        return {site: self.of(site) for site in (*self.curves, *self.terms)}

    @on(TrainingBatch)
    def on_training_batch(self, fact: TrainingBatch) -> None:
        model, curve = fact.batches[-1].model if fact.batches else None, self.curves.get(fact.site)
        if fact.terms and (fact.site in self.terms or len(self.terms) < MAX_LINES):
            self._add_terms(fact, model)
        if curve is not None and model is not None and model is not curve.model:
            if self._model_steps.pop(fact.site, 0) >= TAIL // 2:  # The line has gone on to a new model, as in a search.
                del self.curves[fact.site]
            curve.model = model
        loss_targets = fact.loss_targets
        if loss_targets is not None and (curve := self._add(fact.site, fact.step, loss_targets)) is not None:
            curve.model, self._step = model or curve.model, fact.step
            self._model_steps[fact.site] = self._model_steps.get(fact.site, 0) + 1

    def _add_terms(self, fact: TrainingBatch, model: Model | None) -> None:
        curves = self.terms.get(fact.site, [])
        if [(curve.task, curve.model) for curve in curves] != [(term.task, model) for term in fact.terms]:
            curves = [LossCurve(term.task, model, first_step=fact.step, last_step=fact.step) for term in fact.terms]
        if all(math.isfinite(term.loss + term.baseline) for term in fact.terms):
            self.terms[fact.site] = curves
            for curve, term in zip(curves, fact.terms, strict=True):
                curve.add(term)
                curve.add_loss(term.loss)

    @on(Flow)
    def on_flow(self, flow: Flow) -> None:
        """Read an L1 loss, or an error that is written by hand, from the tape. No graph node saves their targets."""
        tape = flow.tape
        total = tape.roots[0].extent if len(tape.roots) == 1 and paths.size(tape.roots[0]) == 1 else None
        if tape.step == self._step or tape.site in self.terms or not total or not total.low:
            return
        errors = list(terms.errors(flow))
        if len(errors) != 1 or any(loss.input is not errors[0].prediction for loss in paths.losses(flow)):
            return
        error, contents, shape = errors[0], errors[0].target.contents, errors[0].target.shape
        if not (contents and shape and error.power and error.mean is not None and all(map(math.isfinite, contents))):
            return
        width, middle = len(contents) // shape[0], statistics.median if error.power == 1 else statistics.fmean
        guesses = [middle(contents[column::width]) for column in range(width)] * shape[0]
        baseline = statistics.fmean([abs(a - b) ** error.power for a, b in zip(contents, guesses, strict=True)])
        alone = error.is_whole(flow)
        known = self.curves.get(tape.site)
        counted = known is not None and bool(known.factors) and known.is_main
        loss_targets = LossTargets(Task.NUMBERS, error.mean, baseline, shape[0], math.nan, (), alone)
        if (curve := self._add(tape.site, tape.step, loss_targets, with_loss=not counted)) is not None:
            calls = paths.training_calls(flow)
            curve.model = calls[-1].batch.model if calls and calls[-1].batch else None
            curve.factors.append(error.mean / total.low)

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
        for curve in self.of(fact.site):
            curve.passes, curve.last_step = curve.passes + 1, fact.step
        self._extend(fact)

    def _extend(self, fact: Backward | LateLoss) -> None:
        """Extend the curve on steps that are not traced, if the loss is about a fixed multiple of the term."""
        curve = self.curves.get(fact.site)
        if curve is None or curve.latest is None or not fact.loss or not math.isfinite(fact.loss):
            return
        if fact.step == self._step:
            curve.factors.append(curve.latest.loss / fact.loss)
        elif curve.is_main and curve.has_steady_factor:
            curve.add_loss(curve.factors[-1] * fact.loss)
