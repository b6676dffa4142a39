"""Measure an evaluation against training and, if it scores worse, look for the change that brings its score back."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from gradsleuth.capture.core import timer
from gradsleuth.capture.core.budget import Budget, Work
from gradsleuth.capture.core.isolation import isolated
from gradsleuth.capture.data import scores
from gradsleuth.capture.data.model_samples import Samples
from gradsleuth.capture.data.recorded_evaluation import RecordedEvaluation
from gradsleuth.facts.data.batches import Task
from gradsleuth.facts.data.evaluations import Correction, EvaluationComparison, Recovery
from gradsleuth.probes.evaluation import inputs
from gradsleuth.probes.evaluation.experiments import MIN_GAIN, MIN_LEVEL, Replays, ScoredSamples
from gradsleuth.probes.executor import ReplayFailed

SEEN_SHARE = 0.5  # An evaluation is on the training data if this share of its samples were seen in training.
POOR, VERY_POOR = 0.85, 0.6  # A score below these shares of the training score is worth an experiment.
HUNCH_FACTOR = (
    0.02  # A poor score alone may take this share of the budget's fixed seconds, since overfitting is common.
)
COMPLETE = 0.9  # The search ends at a change that gives about this score, or that of training if that is higher.
CLEARLY_BETTER = 0.05  # Changes are tried simplest first, and a later one must score this much more to be chosen.


class Comparer:
    def __init__(self) -> None:
        self._budget = Budget(Work.EVALUATION_REPLAYS)

    def compare(self, evaluation: RecordedEvaluation, training_rows: set[int]) -> EvaluationComparison:
        with isolated():
            kept = _alike(evaluation.kept)
            found = _describe(evaluation, kept, training_rows)
            task, labelled = _labelled(evaluation, kept)
            scored = _score(found, task, labelled)
            # An attack makes the model predict one wrong class for each right one, too.
            is_suspect = _urgency(found) and not found.may_be_attacked
            renumbering = scored.renumbering() if scored is not None and is_suspect else None
            by_class = task is Task.CLASSES and renumbering is None
            distributions = _compare_inputs(found, evaluation, labelled or kept, by_class=by_class)
            if task is not None and _urgency(found):
                self._explain(found, _replay(found, evaluation, labelled, task, distributions), renumbering)
        return found

    def _explain(
        self, found: EvaluationComparison, results: Iterator[Recovery | None], renumbering: Recovery | None
    ) -> None:
        # A symmetry of the data can make a change of the inputs look like one of the labels, and the other way round.
        recoveries = [] if found.inputs else [renumbering]
        start = timer.now()
        try:
            while self._budget.has_room(_urgency(found)):
                recoveries.append(latest := next(results))
                self._budget.charge(timer.now() - start)
                start = timer.now()
                if latest is not None and latest.after.above_chance > max(_goal(found), COMPLETE) - CLEARLY_BETTER:
                    break
        except StopIteration:
            found.replayed = True
        except (ReplayFailed, RuntimeError, IndexError):  # An operator refuses to run again, or memory is short.
            self._budget.charge(timer.now() - start)
        for each in filter(None, [*recoveries, renumbering]):
            if found.recovery is None or each.after.above_chance > found.recovery.after.above_chance + CLEARLY_BETTER:
                found.recovery = each


def _alike(samples: list[Samples]) -> list[Samples]:
    """Return the calls whose samples have the same shape as those of the first. Sequences of ids need not."""
    shape = samples[0].inputs[0].shape[1:]
    return [each for each in samples if each.inputs[0].shape[1:] == shape or not _is_float(samples[0])]


def _is_float(samples: Samples) -> bool:
    return samples.inputs[0].is_floating_point()


def _describe(evaluation: RecordedEvaluation, kept: list[Samples], training_rows: set[int]) -> EvaluationComparison:
    batch, trained = evaluation.batch, evaluation.trained
    rows = [row for each in kept for row in each.batch.rows]
    is_seen = sum(row in training_rows for row in rows) >= SEEN_SHARE * len(rows)
    held_out = not is_seen and not (batch.loader is not None and batch.loader.trains)
    samples = sum(len(each.inputs[0]) for each in kept)
    found = EvaluationComparison(batch, trained.latest.batch, evaluation.is_copy, held_out, samples, trained.score())
    found.may_be_attacked = trained.has_input_gradients
    found.saw_metric, found.norm_layers = evaluation.saw_metric, evaluation.norm_layers
    found.unmoved_layers, found.weights_sum = evaluation.unmoved_layers, evaluation.weights_sum
    return found


def _labelled(evaluation: RecordedEvaluation, kept: list[Samples]) -> tuple[Task | None, list[Samples]]:
    """Return the task, and the calls that have labels."""
    task = evaluation.task if evaluation.saw_metric else _infer_labels(evaluation, kept)
    labelled = [
        (each, each.outputs, each.labels) for each in kept if each.outputs is not None and each.labels is not None
    ]
    if not labelled:
        return None, []
    first, outputs, labels = labelled[0]
    if task is Task.NUMBERS and labels.equal(first.inputs[0].reshape(len(labels), -1).float()):
        return None, []  # The output is subtracted from the input, as in a step of sampling.
    shapes = outputs.shape[1:], labels.shape[1:]
    return task, [each for each, outputs, labels in labelled if (outputs.shape[1:], labels.shape[1:]) == shapes]


def _infer_labels(evaluation: RecordedEvaluation, kept: list[Samples]) -> Task | None:
    """Give the calls the labels that a metric outside PyTorch would use: the dataloader's, or those of a variable."""
    batch, trained, task = evaluation.batch, evaluation.trained, None
    if batch.loader is None:
        found = [trained.as_labels(kept[0], each) for each in evaluation.labels_nearby if evaluation.calls == 1]
    else:  # A teacher's calls come with the labels of the training batch, and are never scored.
        found = [] if batch.loader.trains or batch.other_loader else [trained.delivered(each) for each in kept]
    for samples, inferred in zip(kept, found, strict=False):
        if inferred is not None:
            task = inferred[0]
            samples.set_labels(inferred[1])
    return task


def _joined(tensors: Iterable[Tensor | None]) -> Tensor:
    return torch.cat([each for each in tensors if each is not None])


def _score(found: EvaluationComparison, task: Task | None, labelled: list[Samples]) -> ScoredSamples | None:
    if task is None or not labelled:
        return None
    if found.training_score is not None and found.training_score.task is not task:
        found.training_score = None
    outputs, labels = _joined(each.outputs for each in labelled), _joined(each.labels for each in labelled)
    found.score = scores.score(task, outputs, labels)
    if found.score is None:
        return None
    goal = _goal(found)
    if found.batch.loader is None and len(labelled) > 1 and found.score.above_chance < POOR * goal:
        parts = (scores.score(task, _joined([each.outputs]), _joined([each.labels])) for each in labelled)
        halfway = (goal + found.score.above_chance) / 2
        found.fits_one_batch = any(
            each and each.samples >= 4 * scores.MIN_SAMPLES and each.above_chance > halfway for each in parts
        )
    return ScoredSamples(task, outputs, labels, found.training_score)


def _compare_inputs(
    found: EvaluationComparison, evaluation: RecordedEvaluation, kept: list[Samples], *, by_class: bool
) -> list[inputs.Distributions]:
    if not _is_float(kept[0]):
        return []
    batches = _alike(list(reversed(evaluation.trained.samples)))
    sizes = itertools.accumulate((len(each.inputs[0]) for each in batches), initial=0)
    enough = max(inputs.MAX_ELEMENTS // batches[0].inputs[0][0].numel(), 4 * scores.MIN_SAMPLES)
    batches = [each for each, size in zip(batches, sizes, strict=False) if size < enough]
    training, evaluated = (_joined(each.inputs[0] for each in group) for group in (batches, kept))
    if not evaluation.saw_metric and inputs.is_grid(evaluated):
        return []
    weights = None
    if by_class and all(each.labels is not None and each.labels.shape[1] == 1 for each in batches + kept):
        weights = inputs.class_weights(*(_joined(each.labels for each in group).flatten() for group in (batches, kept)))
    distributions = inputs.distributions(training, evaluated, weights)
    found.compared_inputs = bool(distributions)
    differences = filter(None, (each.difference() for each in distributions))
    found.inputs = max(differences, key=lambda each: each.differing / each.channels, default=None)
    is_whole = len(kept) == evaluation.calls and all(each.stride == 1 for each in kept)
    # A program that standardises each batch does so in training too.
    has_batches = len({each.batch.digest for each in batches}) > 1
    if found.held_out and is_whole and (scaling := inputs.own_scaling(evaluated)):
        found.own_scaling = "" if has_batches and inputs.own_scaling(batches[0].inputs[0]) else scaling
    return distributions


def _goal(found: EvaluationComparison) -> float:
    return 1.0 if found.training_score is None else found.training_score.above_chance


def _urgency(found: EvaluationComparison) -> float:
    """Return the share of the budget's fixed seconds that experiments on this evaluation may take."""
    score = 1.0 if found.score is None else found.score.above_chance
    goal = _goal(found)
    if goal < MIN_LEVEL or score > 1 - MIN_GAIN:
        return 0.0
    is_plain = found.unmoved_layers or (found.inputs and found.inputs.is_far)
    if is_plain or ((found.inputs or found.own_scaling) and score < goal):
        return 1.0
    if score < VERY_POOR * goal:
        return 1.0 if found.training_score is not None or score < MIN_LEVEL else HUNCH_FACTOR
    return HUNCH_FACTOR if score < POOR * goal else 0.0


def _replay(
    found: EvaluationComparison,
    evaluation: RecordedEvaluation,
    labelled: list[Samples],
    task: Task,
    distributions: list[inputs.Distributions],
) -> Iterator[Recovery | None]:
    """Yield the result of one experiment at a time, so that the caller can stop when its budget is spent."""
    if evaluation.forward is None:
        raise ReplayFailed("its operators were not recorded")
    shapes = [value.shape[1:] for value in evaluation.forward.inputs]
    calls = [each for each in labelled if [tensor.shape[1:] for tensor in each.inputs] == shapes]
    if not calls:
        raise ReplayFailed("no scored call has the shapes of the one that was recorded")
    given = [torch.cat(parts) for parts in zip(*(each.inputs for each in calls), strict=True)]
    outputs, labels = _joined(each.outputs for each in calls), _joined(each.labels for each in calls)
    replays = Replays(evaluation.forward, given, ScoredSamples(task, outputs, labels, found.training_score))
    blames_model = _fails_on_training_data(found, evaluation, replays)
    if found.is_copy:
        yield replays.with_trained(Correction.TRAINED_BUFFERS)
    if found.own_scaling or (found.inputs and (found.inputs.is_far or not blames_model)):
        yield from replays.with_inputs(itertools.chain.from_iterable(each.rescalings() for each in distributions))
    if given[0].is_floating_point() and not blames_model:
        yield from replays.with_inputs(inputs.rearrangements(tuple(given[0].shape)))
    # The statistics of the batch also make up for inputs that are shifted, on purpose or not.
    if found.norm_layers and (blames_model or (blames_model is None and found.inputs is None)):
        yield replays.with_batch_statistics()
    if found.is_copy:
        yield replays.with_trained(Correction.TRAINED_WEIGHTS)


def _fails_on_training_data(
    found: EvaluationComparison, evaluation: RecordedEvaluation, replays: Replays
) -> bool | None:
    """Return whether the evaluated model scores badly on training samples too, or None if that cannot be tried."""
    batches = [each for each in _alike(list(reversed(evaluation.trained.samples))) if each.labels is not None]
    if found.score is None or found.training_score is None or not batches or not _is_float(batches[0]):
        return None
    score = replays.score_on(_joined(each.inputs[0] for each in batches), _joined(each.labels for each in batches))
    halfway = (found.score.above_chance + found.training_score.above_chance) / 2
    return None if score is None else score.above_chance < halfway
