"""The classes are numbered differently in evaluation than in training.

Each dataset builds its own mapping from classes to indices: from a set, from the order of its rows, or from a list of
folders in which one class is missing. The model tells the classes apart, and is marked wrong all the same.

Each label is paired with one predicted class on half of the evaluated samples, and the pairing is tested on the other
half. The finding is a warning if that brings the score back. It is a note if the metric is computed outside PyTorch,
where the program may translate the predictions, or if there are just two classes and another held-out dataset scores
well, as in a test for a spurious correlation.

Bad:

    for x, y in batches[:30] * 3:
        train_on(x, y)
    test_labels = (labels[480:] + 1) % 3
    with torch.no_grad():
        accuracy = (model(inputs[480:]).argmax(1) == test_labels).float().mean().item()

Good:

    for x, y in batches[:30] * 3:
        train_on(x, y)
    test_labels = labels[480:]
    with torch.no_grad():
        accuracy = (model(inputs[480:]).argmax(1) == test_labels).float().mean().item()
"""

import re

from gradsleuth.analysis.code import preparation
from gradsleuth.facts.data.batches import Task
from gradsleuth.facts.data.evaluations import Correction, EvaluationComparison
from gradsleuth.rules import comparisons
from gradsleuth.rules.base import Severity, Site
from gradsleuth.rules.comparisons import ComparisonRule, EvaluationFault

_NUMBERS_CLASSES = re.compile(
    r"enumerate|\bset\(|unique|factorize|fit_transform|listdir|\.index\(|\.codes|fromkeys|ImageFolder|setdefault"
)


class EvaluationLabelsDiffer(ComparisonRule):
    name = "data/evaluation-labels-differ"
    if_absent = "no trained model is evaluated against class labels"

    def applies_to(self, comparison: EvaluationComparison) -> bool:
        return comparison.score is not None and comparison.score.task is Task.CLASSES

    def judge(self, comparison: EvaluationComparison) -> EvaluationFault | None:
        recovery = comparison.recovery
        if recovery is None or recovery.change is not Correction.LABELS:
            return None
        classes, details = round(1 / recovery.after.chance), []
        if not comparison.saw_metric:
            details.append("the metric was not seen, so this is no fault if the program translates the predictions")
        if comparison.training_score is None:
            details.append("the labels of training were not seen, so the model may have numbered its classes itself")
        if classes == 2 and self.run.comparisons.has_sound_beside(comparison):
            details.append("another held-out dataset scores well, so this one may be reversed on purpose")
        batches = comparison.batch, comparison.training_batch
        own = preparation.only_for_evaluation(*batches, _NUMBERS_CLASSES)
        places: list[tuple[Site | None, str]] = [(site, "the evaluation's data is prepared here") for site in own[:1]]
        return EvaluationFault(
            Severity.NOTE if details else Severity.WARNING,
            f"the labels that {comparison.batch.model.name} is evaluated against number the classes differently from "
            f"those of training: {comparisons.comeback(comparison)} when they are renumbered",
            "build the mapping from classes to indices once, on the training set, and give it to every other dataset",
            [*places, (preparation.for_both(*batches, _NUMBERS_CLASSES), "the classes are numbered here")],
            details,
            {"classes": classes},
        )
