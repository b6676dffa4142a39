"""The model that is evaluated is a copy that does not have the trained weights.

It was copied or built before training and never updated, its checkpoint was not loaded, or it is an average whose decay
is too slow for the length of the run. The reported score says nothing about the model that was trained.

A copy is a module with the same shapes of parameters as a trained one. Its evaluation is replayed on copies with the
trained weights, and the finding is a warning if that more than doubles its lead over chance. An average lags early in
any run, so it is reported only if the run ends that way. A copy is taken for a baseline, and is not reported, if the
trained weights are evaluated on the same data, in the trained model or in that copy.

Bad:

    best = copy.deepcopy(model)
    for x, y in batches[:30] * 3:
        train_on(x, y)
    with torch.no_grad():
        accuracy = (best(inputs[480:]).argmax(1) == labels[480:]).float().mean().item()

Good:

    for x, y in batches[:30] * 3:
        train_on(x, y)
    best = copy.deepcopy(model)
    with torch.no_grad():
        accuracy = (best(inputs[480:]).argmax(1) == labels[480:]).float().mean().item()
"""

from gradsleuth.analysis.code import preparation
from gradsleuth.facts.data.evaluations import Correction, EvaluationComparison
from gradsleuth.rules import comparisons
from gradsleuth.rules.base import Severity
from gradsleuth.rules.comparisons import ComparisonRule, EvaluationFault

WORSE = 0.5  # An earlier checkpoint may score somewhat lower, but keeps more than this share of the lead over chance.


class EvaluatesOtherWeights(ComparisonRule):
    name = "model/evaluates-other-weights"
    if_absent = "no copy of a trained model is scored"

    def applies_to(self, comparison: EvaluationComparison) -> bool:
        return comparison.is_copy and comparison.held_out and comparison.score is not None

    def judge(self, comparison: EvaluationComparison) -> EvaluationFault | None:
        view, recovery = self.run.comparisons, comparison.recovery
        if (
            recovery is None
            or recovery.change is not Correction.TRAINED_WEIGHTS
            or view.scores_original_too(comparison)
        ):
            return None
        previous = view.previous(comparison)
        is_still = previous is not None and previous.weights_sum == comparison.weights_sum
        if not view.is_final(comparison, self.run.step) and not is_still:
            return None
        details = [f"its weights have not changed since step {previous.batch.step:,}"] if previous and is_still else []
        is_far = recovery.before.above_chance < WORSE * recovery.after.above_chance
        return EvaluationFault(
            Severity.WARNING if is_far else Severity.NOTE,
            f"{comparison.batch.model.name} is evaluated, but it does not have the weights that were trained in "
            f"{comparison.training_batch.model.name}: {comparisons.comeback(comparison)} with those",
            "evaluate the trained model, or load its state_dict() into the copy first; an average needs a decay that "
            "forgets the initial weights within the run",
            [(preparation.makes_copy(comparison.batch.stack), "the copy is made here")],
            details,
        )
