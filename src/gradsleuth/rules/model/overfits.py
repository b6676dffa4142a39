"""The model fits its training data, and scores no better than chance in evaluation.

This is a note. It is given when no difference between the evaluation and training explains the gap: not the scale or
the layout of the inputs, the numbering of the classes, the weights, or the running statistics. What is left is ordinary
overfitting, or labels that do not belong to their inputs.

Bad:

    x, y = torch.randn(32, 8), torch.randint(3, (32,))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    for step in range(100):
        order = torch.randperm(32)
        train_on(x[order], y[order])
    with torch.no_grad():
        accuracy = (model(inputs).argmax(1) == torch.randint(3, (640,))).float().mean().item()

Good:

    for x, y in batches[:30] * 3:
        train_on(x, y)
    with torch.no_grad():
        accuracy = (model(inputs[480:]).argmax(1) == labels[480:]).float().mean().item()
"""

from gradsleuth.facts.data.batches import Task
from gradsleuth.facts.data.evaluations import EvaluationComparison
from gradsleuth.rules import comparisons
from gradsleuth.rules.base import Severity
from gradsleuth.rules.comparisons import ComparisonRule, EvaluationFault

FITS, NEAR_CHANCE = 0.7, 0.15  # These are on the scale from chance to a perfect score.
MIN_SAMPLES = 48  # With fewer, a decent model may score near chance by bad luck.


class Overfits(ComparisonRule):
    name = "model/overfits"
    if_absent = "no trained model is scored on held-out data"
    last_resort = True

    def applies_to(self, comparison: EvaluationComparison) -> bool:
        return comparison.held_out and comparison.score is not None and comparison.training_score is not None

    def judge(self, comparison: EvaluationComparison) -> EvaluationFault | None:
        score, training = comparison.score, comparison.training_score
        if score is None or training is None or score.samples < MIN_SAMPLES:
            return None
        has_gap = training.above_chance >= FITS and score.above_chance <= NEAR_CHANCE
        has_gap &= not comparison.may_be_attacked
        # A loss that has blown up since the training was scored shows that the model no longer fits its training data.
        has_gap &= not self.run.flight_recorder.is_raised_at(comparison.batch.step)
        # The program may undo a scaling of its targets before it scores them outside PyTorch.
        is_scored = comparison.saw_metric or (score.task is Task.CLASSES and comparison.batch.loader is not None)
        is_explained = comparison.recovery or comparison.own_scaling or (comparison.inputs and comparison.inputs.is_far)
        if not has_gap or not is_scored or is_explained or self.run.comparisons.has_sound_beside(comparison):
            return None
        tried = "no change to the inputs, labels or weights brings the score back"
        return EvaluationFault(
            Severity.NOTE,
            f"{comparison.batch.model.name} has {comparisons.metric(score)} {comparisons.figure(training)} in training "
            f"and {comparisons.figure(score)} in evaluation, which is near chance and looks like ordinary overfitting",
            "check that the labels belong to their inputs on both sides, and then add data or regularisation",
            [],
            [tried if comparison.replayed else "the evaluation could not be replayed to rule out other causes"],
        )
