"""The model is evaluated on inputs that are prepared differently from those that it was trained on.

A normalisation, a division by 255, an order of channels or a transposition is applied on one side only, or a scaler is
fitted again on the test set. The model is fine, and its reported score is not.

The mean and the standard deviation of each channel or feature are compared. If the evaluation also scores worse than
training, its forward pass is replayed on copies with each likely difference undone, and the finding is a warning if the
score comes back. It is a note if that cannot be tried, or if another held-out dataset scores well, since the shift may
then be deliberate. A factor of 255 is a warning in either case.

Bad:

    for x, y in batches[:30] * 3:
        train_on(x, y)
    with torch.no_grad():
        accuracy = (model(inputs[480:] + 4).argmax(1) == labels[480:]).float().mean().item()

Good:

    for x, y in batches[:30] * 3:
        train_on(x, y)
    with torch.no_grad():
        accuracy = (model(inputs[480:]).argmax(1) == labels[480:]).float().mean().item()
"""

import math
import re
from typing import NamedTuple

from gradsleuth.analysis.code import preparation
from gradsleuth.facts.data.batches import Task
from gradsleuth.facts.data.evaluations import Correction, EvaluationComparison, InputDifference
from gradsleuth.rules import comparisons, wording
from gradsleuth.rules.base import Evidence, Severity, Site
from gradsleuth.rules.comparisons import ComparisonRule, EvaluationFault

PIXEL_RANGE, PIXEL_TOLERANCE = 255, 1.35  # Spreads that differ by 255, give or take this factor, are no domain shift.
LAG = 0.15  # A score lags if it is this much below the training score, on the scale from chance to perfect.


class _Cause(NamedTuple):
    difference: str
    undone: str
    fix: str
    source: re.Pattern[str]
    """This matches the code that is likely to make such a difference."""


_SCALES = re.compile(r"(?i)normali[sz]|standardi[sz]|scale|fit|\bmean\b|\bstd\b|255|/ ?\d")
_FITS = re.compile(r"fit_transform|\.fit\(|\.(mean|min|amin|aminmax)\(")
_LAYOUT = re.compile(r"transpose|permute|swapaxes|moveaxis|\.m?T\b|reshape|view\(")
_ORDER = re.compile(r"flip|::-1|BGR|imread|\[2, 1, 0\]|columns|sorted")
_SAME_STEPS = "apply the same scaling and normalisation on both sides, with the statistics of the training set"
_CAUSES = {
    Correction.SCALE: _Cause("are on another scale than", "they are rescaled to match", _SAME_STEPS, _SCALES),
    Correction.CHANNEL_SCALES: _Cause(
        "are normalised differently from", "each channel or feature is rescaled to match", _SAME_STEPS, _SCALES
    ),
    Correction.INVERSION: _Cause(
        "are inverted against",
        "they are inverted back",
        "invert the inputs on both sides or on neither",
        re.compile(r"invert|\d -"),
    ),
    Correction.CHANNEL_ORDER: _Cause(
        "have their channels or features in another order than",
        "they are reordered",
        "use one order on both sides; OpenCV reads images as BGR, and PIL as RGB",
        _ORDER,
    ),
    Correction.TRANSPOSITION: _Cause(
        "are transposed against",
        "their rows and columns are swapped",
        "give the axes the same order on both sides",
        _LAYOUT,
    ),
    Correction.AXIS_ORDER: _Cause(
        "have their elements in another order than",
        "their axes are rearranged",
        "move the axes with permute() on both sides, since reshape() and view() scramble them",
        _LAYOUT,
    ),
    Correction.FLIP: _Cause(
        "are mirrored against", "they are flipped back", "flip the inputs on both sides or on neither", _ORDER
    ),
}


class EvaluationInputsDiffer(ComparisonRule):
    name = "data/evaluation-inputs-differ"
    if_absent = "no trained model is evaluated on floating-point inputs"

    def applies_to(self, comparison: EvaluationComparison) -> bool:
        return comparison.compared_inputs or comparison.recovery is not None

    def judge(self, comparison: EvaluationComparison) -> EvaluationFault | None:
        recovery, inputs = comparison.recovery, comparison.inputs
        if recovery is not None and recovery.change not in _CAUSES:
            return None
        beside = self.run.comparisons.has_sound_beside(comparison)
        if beside and recovery is not None and recovery.change is Correction.FLIP:
            return None  # This is test-time augmentation.
        is_pixels = inputs is not None and _is_pixel_range(inputs)
        # A model that scores as well as in training may be rescaling its own input.
        is_pixels &= recovery is not None or _lags(comparison) or (comparison.score is None and _is_suspect(comparison))
        if comparison.own_scaling and (recovery is None or _CAUSES[recovery.change].source is _SCALES):
            return self._refitted(comparison, is_alone=not beside)
        if recovery is None and not (is_pixels or (not beside and _is_suspect(comparison))):
            return None
        cause = _CAUSES[Correction.SCALE if recovery is None else recovery.change]
        message = f"the inputs that {comparison.batch.model.name} is evaluated on {cause.difference} those of training"
        details, evidence = _figures(inputs)
        if inputs is not None and is_pixels:
            side = "training" if inputs.evaluation.std < inputs.training.std else "evaluation"
            message += f", as if the division by 255 were missing in {side}"
        if recovery is not None:
            message += f": {comparisons.comeback(comparison)} when {cause.undone}"
        else:
            details.append("it could not be confirmed that undoing the difference brings the score back")
        if beside and not is_pixels:
            details.append("the model is evaluated on other held-out data too, so this difference may be deliberate")
        is_certain = is_pixels or (recovery is not None and not beside and not self._may_be_augmentation(comparison))
        severity = Severity.WARNING if is_certain else Severity.NOTE
        return EvaluationFault(severity, message, cause.fix, _places(comparison, cause.source), details, evidence)

    def _may_be_augmentation(self, comparison: EvaluationComparison) -> bool:
        """A model that has only begun to learn may gain from inputs that look as augmented as those of training."""
        inputs, recovery, view = comparison.inputs, comparison.recovery, self.run.comparisons
        if inputs is None or inputs.is_far or recovery is None or _CAUSES[recovery.change].source is not _SCALES:
            return False
        previous = view.previous(comparison)
        lasts = view.is_final(comparison, self.run.step) or (previous is not None and previous.recovery is not None)
        return inputs.is_only_narrower or not lasts

    def _refitted(self, comparison: EvaluationComparison, *, is_alone: bool) -> EvaluationFault | None:
        if comparison.score is not None and comparison.recovery is None and not _lags(comparison, 0.0):
            return None  # These may be the training samples, without their augmentation.
        # No experiment can recover the shift that such a scaler has removed from the inputs of a regression.
        is_regression = comparison.score is not None and comparison.score.task is Task.NUMBERS
        is_harmful = comparison.recovery is not None or (is_regression and _lags(comparison))
        comeback = comparisons.comeback(comparison)
        effect = comeback and f": {comeback} when they are scaled as in training"
        return EvaluationFault(
            Severity.WARNING if is_harmful and is_alone else Severity.NOTE,
            f"the inputs that {comparison.batch.model.name} is evaluated on are scaled by their own statistics, "
            f"and not by those of training{effect}",
            "fit the scaler on the training set only, and call transform() in place of fit_transform() on other data",
            [
                *_places(comparison, _FITS)[:1],
                (preparation.for_both(comparison.batch, comparison.training_batch, _FITS), "statistics are taken here"),
            ],
            [f"features of this held-out data have exactly {comparison.own_scaling}"],
            {"samples": comparison.samples},
        )


def _is_pixel_range(inputs: InputDifference) -> bool:
    ratios = (inputs.ratio, inputs.evaluation.std / inputs.training.std)
    return all(
        each > 0 and abs(abs(math.log(each)) - math.log(PIXEL_RANGE)) < math.log(PIXEL_TOLERANCE) for each in ratios
    )


def _lags(comparison: EvaluationComparison, margin: float = LAG) -> bool:
    score, goal = comparison.score, comparison.training_score
    return score is not None and goal is not None and score.above_chance < goal.above_chance - margin


def _is_suspect(comparison: EvaluationComparison) -> bool:
    """A model without a training score may be a generator, whose inputs in sampling are meant to differ."""
    return comparison.inputs is not None and comparison.inputs.is_far and comparison.training_score is not None


def _figures(inputs: InputDifference | None) -> tuple[list[str], Evidence]:
    if inputs is None:
        return [], {}
    ours, theirs = ([wording.figure(number) for number in each] for each in (inputs.training, inputs.evaluation))
    details = [
        f"the inputs have mean {ours[0]} and standard deviation {ours[1]} in training, and {theirs[0]} and {theirs[1]} "
        f"in evaluation; {inputs.differing:,} of {inputs.channels:,} channels or features differ"
    ]
    evidence: Evidence = {"training_mean": inputs.training.mean, "training_std": inputs.training.std}
    return details, evidence | {"evaluation_mean": inputs.evaluation.mean, "evaluation_std": inputs.evaluation.std}


def _places(comparison: EvaluationComparison, pattern: re.Pattern[str]) -> list[tuple[Site | None, str]]:
    batch, training = comparison.batch, comparison.training_batch
    own = preparation.only_for_evaluation(batch, training, pattern)
    other = preparation.only_for_training(batch, training, pattern)
    prepared = "the evaluation's inputs are prepared here"
    places: list[tuple[Site | None, str]] = [(site, prepared) for site in own[:1]]
    return [
        *places,
        (other, "the training inputs are prepared here") if other else (own[1] if own[1:] else None, prepared),
    ]
