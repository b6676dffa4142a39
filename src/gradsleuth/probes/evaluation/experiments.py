"""Undo one possible difference between an evaluation and training at a time, and see whether the score comes back."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from gradsleuth.capture.data import scores
from gradsleuth.capture.data.recorded_evaluation import ForwardPass
from gradsleuth.facts.data.batches import Task
from gradsleuth.facts.data.evaluations import Correction, Recovery, Score
from gradsleuth.probes.evaluation.forward import Forward
from gradsleuth.probes.evaluation.inputs import Transform
from gradsleuth.probes.executor import ReplayFailed

STANDARD_ERRORS = 3.5  # By chance, one change in 4,000 gains this much.
MIN_GAIN = 0.05  # A score has come back if it rises by this much, on the scale from chance to perfect,
GAP_SHARE = 1 / 3  # and by this share of its distance from the training score, which overfitting may inflate,
MIN_LEVEL = 0.2  # and ends at least this far above chance.
SCRAMBLED_FACTOR = 1.5  # Scrambled inputs cost more than this factor. A smaller gain may be a symmetry of the classes.
RENUMBERED_SHARE = 0.6  # With the right numbers for its classes, a model reaches this share of its training score.
TOLERANCE = 0.02  # Replayed outputs may differ by this share of their range, since half precision rounds by the batch.
REPLAYED_SAMPLES = 256  # About this many samples are replayed,
MAX_BATCHES = 64  # in at most this many batches.

_SCRAMBLINGS = (Correction.TRANSPOSITION, Correction.AXIS_ORDER, Correction.FLIP)


class ScoredSamples:
    """Some samples of an evaluation, with the predictions that the model made for them."""

    def __init__(self, task: Task, outputs: Tensor, labels: Tensor, training_score: Score | None) -> None:
        self.metric, self.outputs = scores.Metric(task, labels), outputs
        self.predicted = scores.predictions(task, outputs, labels)
        self.training_score = training_score
        self._goal = 0.0 if training_score is None else training_score.above_chance

    def recovery(self, change: Correction, predicted: Tensor) -> Recovery | None:
        """Return the recovery, if these predictions are better than the model's by far more than chance allows."""
        metric = self.metric
        before, after = metric.score(self.predicted), metric.score(predicted)
        # The error of one sample can be huge, so the test counts only whether each sample has gained or lost.
        gains = metric.points(predicted) - metric.points(self.predicted)
        gains = gains.sign() if metric.task is Task.NUMBERS else gains
        is_certain = float(gains.sum()) > STANDARD_ERRORS * float(gains.norm())
        wanted = before.above_chance + max(MIN_GAIN, GAP_SHARE * (self._goal - before.above_chance))
        if change in _SCRAMBLINGS:
            wanted = max(wanted, SCRAMBLED_FACTOR * before.above_chance)
        is_back = metric.is_defined and is_certain and after.above_chance >= max(wanted, MIN_LEVEL)
        return Recovery(change, before, after) if is_back else None

    def renumbering(self) -> Recovery | None:
        """Pair each label with one predicted class on half of the samples, and test that on the other half."""
        labels = self.metric.labels
        if self.metric.task is not Task.CLASSES or labels.shape[1] != 1:
            return None
        pairs = list(zip(self.predicted.flatten().tolist(), labels.flatten().tolist(), strict=True))
        pairings = [_pair_off(pairs[1::2]), _pair_off(pairs[::2])]
        renumbered = [pairings[index % 2].get(predicted, -1.0) for index, (predicted, _) in enumerate(pairs)]
        found = self.recovery(Correction.LABELS, torch.tensor(renumbered, dtype=labels.dtype, device="cpu").view(-1, 1))
        is_close = found is not None and found.after.above_chance >= RENUMBERED_SHARE * (self._goal or 1.0)
        return found if is_close else None


def _pair_off(pairs: list[tuple[float, float]]) -> dict[float, float]:
    """Return a label for each predicted class, taking the commonest pairs first and using no label twice."""
    found: dict[float, float] = {}
    taken = set()
    for (predicted, label), _ in collections.Counter(pairs).most_common():
        if predicted not in found and label not in taken:
            found[predicted] = label
            taken.add(label)
    return found


class Replays:
    """Raises `ReplayFailed` unless the recorded forward pass gives the outputs that the model really gave."""

    def __init__(self, recorded: ForwardPass, inputs: list[Tensor], scored: ScoredSamples) -> None:
        self._recorded, self._forward = recorded, Forward(recorded)
        size = recorded.inputs[0].shape[0]
        rows = _mixed_rows(len(inputs[0]), size)
        self._inputs, outputs = [each[rows] for each in inputs], scored.outputs[rows]
        self._scored = ScoredSamples(scored.metric.task, outputs, scored.metric.labels[rows], scored.training_score)
        error = (self._forward.outputs(self._inputs) - outputs).abs().max()
        if not float(error) <= TOLERANCE * float(outputs.max() - outputs.min()):
            raise ReplayFailed("running its operators again does not give the same outputs")

    def with_inputs(self, changes: Iterable[tuple[Correction, Transform]]) -> Iterator[Recovery | None]:
        first, *others = self._inputs
        for change, transform in changes:
            yield self._judge(change, self._forward.outputs([transform(first), *others]))

    def score_on(self, inputs: Tensor, labels: Tensor) -> Score | None:
        """Return the evaluated model's score on other samples, or None if they do not fit its forward pass."""
        if len(self._inputs) > 1 or inputs.shape[1:] != self._inputs[0].shape[1:]:
            return None
        rows = _mixed_rows(len(inputs), self._recorded.inputs[0].shape[0])
        outputs = self._forward.outputs([inputs[rows]])
        task, labels = self._scored.metric.task, labels[rows]
        return scores.score(task, outputs, labels) if scores.fits(outputs, labels) else None

    def with_batch_statistics(self) -> Recovery | None:
        return self._judge(Correction.BATCH_STATISTICS, self._forward.outputs(self._inputs, batch_statistics=True))

    def with_trained(self, change: Correction) -> Recovery | None:
        chosen = [
            each for each in self._recorded.trained_tensors if each.is_buffer or change is Correction.TRAINED_WEIGHTS
        ]
        weights = [(each.place, tensor) for each in chosen if (tensor := each.get()) is not None]
        return self._judge(change, self._forward.outputs(self._inputs, weights)) if weights else None

    def _judge(self, change: Correction, outputs: Tensor) -> Recovery | None:
        metric = self._scored.metric
        return self._scored.recovery(change, scores.predictions(metric.task, outputs.nan_to_num(), metric.labels))


def _mixed_rows(samples: int, batch_size: int) -> Tensor:
    """Return the rows to replay. Each batch takes them from all over the evaluation, which may be sorted by class."""
    batches = min(-(-min(samples, REPLAYED_SAMPLES) // batch_size), MAX_BATCHES)
    count = min(batches * batch_size, samples)
    spread = torch.arange(count, device="cpu") * samples // count
    return torch.cat([spread[start::batches] for start in range(batches)])
