"""Find the labels that a model's outputs are compared with, and score the outputs. Call these inside `unobserved`."""

from __future__ import annotations

import torch
from torch import Tensor

from gradsleuth.facts.data.batches import Task
from gradsleuth.facts.data.evaluations import Score

MIN_SAMPLES = 16  # Fewer samples than this give no score.
VOID = 255  # Segmentation masks mark the pixels that have no label with this number.

_EQUALITY = ("eq", "ne")
_CLASS_LOSSES = ("nll_loss", "cross_entropy_loss", "binary_cross_entropy")
_ERRORS = ("sub", "mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss")


def task_of(operator: str) -> Task | None:
    """Return the task whose metrics use this operator on predictions and labels, or None for any other operator."""
    if operator in _EQUALITY or operator.startswith(_CLASS_LOSSES):
        return Task.CLASSES
    return Task.NUMBERS if operator in _ERRORS else None


def labels_in(operator: str, first: Tensor, second: Tensor, output: Tensor) -> Tensor | None:
    """Return one operand, with a row for each sample, if the other holds the predictions of `output`.

    Values are compared, so an operand that the program has renumbered or rescaled does not count as the predictions.
    """
    for predicted, labels in ((first, second), (second, first)):
        if operator in _EQUALITY:
            predicted, labels = _first_choice(predicted, labels, len(output))
        if labels.requires_grad or not fits(output, labels):
            continue
        if operator in _ERRORS:
            is_same = predicted.numel() == labels.numel() == output.numel() and _equal(predicted, output)
        elif labels.numel() == output.numel():
            pairs = ((0.0, 0.0), (0.5, 0.0), (0.5, 0.5))  # Either may be logits or probabilities.
            is_same = any(_equal(predicted > mine, output > theirs) for mine, theirs in pairs)
        elif operator in _EQUALITY:
            is_same = _equal(predicted, output.argmax(1))
        else:
            is_same = predicted.shape == output.shape and _equal(predicted.argmax(1), output.argmax(1))
        if is_same:
            return labels.reshape(len(output), -1)
    return None


def fits(output: Tensor, labels: Tensor) -> bool:
    """Return whether there is a label for each output, or for each set of class scores along the second axis."""
    return labels.numel() == output.numel() or (output.dim() > 1 and labels.numel() * output.shape[1] == output.numel())


def _first_choice(predicted: Tensor, labels: Tensor, samples: int) -> tuple[Tensor, Tensor]:
    """Top-k accuracy compares several predictions of each sample with its one label. Return the first of them."""
    if predicted.dim() == labels.dim() == 2:
        for axis in (0, 1):
            if predicted.shape[1 - axis] == samples and (labels.shape[axis] == 1 or not labels.stride(axis)):
                return predicted.select(axis, 0), labels.select(axis, 0)
    return predicted, labels


def _equal(first: Tensor, second: Tensor) -> bool:
    same_size = first.numel() == second.numel()
    return same_size and torch.equal(first.reshape(-1).to("cpu", torch.float32), second.reshape(-1).cpu().float())


def predictions(task: Task, outputs: Tensor, labels: Tensor) -> Tensor:
    """Return the predicted classes or numbers, in the shape of `labels`."""
    if task is Task.CLASSES and outputs.numel() != labels.numel():
        outputs = outputs.argmax(1)
    elif task is Task.CLASSES:
        outputs = outputs > (0.5 if float(outputs.min()) >= 0 and float(outputs.max()) <= 1 else 0.0)
    return outputs.reshape(labels.shape).to(labels.dtype)


class Metric:
    """Scores predictions of these labels, which have a row for each sample.

    Each class has the same weight, so that a score means the same however common the classes are in a dataset.
    """

    def __init__(self, task: Task, labels: Tensor) -> None:
        self.task, self.labels = task, labels
        if task is Task.CLASSES:
            counted = (labels >= 0) & ((labels != VOID) | (labels.shape[1] == 1))
            classes, index, counts = labels.unique(return_inverse=True, return_counts=True)
            weights = counted / counts[index]
            present = round(float(weights.sum()))
            self._weights: Tensor = weights / max(present, 1)
            self._chance = 1 / max(present, 1)
            varies = present > 1 and torch.equal(classes, classes.round())
        else:
            self._weights, self._chance = 1 / (labels - labels.mean(0)).square().sum(), 0.0
            varies = bool(self._weights.isfinite())
        self.is_defined = varies and len(labels) >= MIN_SAMPLES

    def points(self, predicted: Tensor) -> Tensor:
        """Return each sample's part of the score."""
        if self.task is Task.CLASSES:
            return ((predicted == self.labels) * self._weights).sum(1)
        return -((predicted - self.labels).square() * self._weights).sum(1) + 1 / len(predicted)

    def score(self, predicted: Tensor) -> Score:
        return Score(self.task, float(self.points(predicted).sum()), self._chance, len(predicted))


def score(task: Task, outputs: Tensor, labels: Tensor) -> Score | None:
    """Return the score, or None if the labels are too few or all alike, or the outputs are not finite."""
    metric = Metric(task, labels)
    is_readable = metric.is_defined and bool(outputs.isfinite().all())
    return metric.score(predictions(task, outputs, labels)) if is_readable else None
