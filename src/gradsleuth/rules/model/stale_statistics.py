"""Batch normalisation is evaluated with running statistics that do not fit the weights.

An average of the weights copies the parameters and leaves the buffers behind, so its statistics stay at their initial
mean 0 and variance 1. Or the model's own statistics lag far behind, because the momentum is tiny or other data has
passed through it in train mode. Training looks fine, since it uses the statistics of each batch.

The evaluation is replayed on copies with the trained model's buffers, or with the statistics of the batch. The finding
is a warning if that brings the score back. Statistics that do move lag early in any run, so for those it is a note
unless the run ends that way or has gone on for long.

Bad:

    model.insert(1, nn.BatchNorm1d(16, affine=False))
    average = copy.deepcopy(model).eval()
    for x, y in batches[:30] * 3:
        train_on(x + 4, y)
    for mine, trained in zip(average.parameters(), model.parameters()):
        mine.data.copy_(trained)
    with torch.no_grad():
        accuracy = (average(inputs[480:] + 4).argmax(1) == labels[480:]).float().mean().item()

Good:

    model.insert(1, nn.BatchNorm1d(16, affine=False))
    average = copy.deepcopy(model).eval()
    for x, y in batches[:30] * 3:
        train_on(x + 4, y)
    average.load_state_dict(model.state_dict())
    with torch.no_grad():
        accuracy = (average(inputs[480:] + 4).argmax(1) == labels[480:]).float().mean().item()
"""

from gradsleuth.analysis.code import preparation, source
from gradsleuth.facts.data.evaluations import Correction, EvaluationComparison
from gradsleuth.facts.units import counted
from gradsleuth.rules import comparisons
from gradsleuth.rules.base import Severity, Site
from gradsleuth.rules.comparisons import ComparisonRule, EvaluationFault

SETTLED_STEPS = 2000  # By this step, even a momentum of 0.003 has forgotten the initial statistics.

_CHANGES = {
    Correction.TRAINED_BUFFERS: "the trained model's buffers",
    Correction.BATCH_STATISTICS: "the batch's statistics",
}
_COPY_BUFFERS = (
    "copy or average buffers() along with parameters(), or call torch.optim.swa_utils.update_bn() before evaluating"
)


class StaleStatistics(ComparisonRule):
    name = "model/stale-statistics"
    if_absent = "no trained model is evaluated with running statistics"

    def applies_to(self, comparison: EvaluationComparison) -> bool:
        return comparison.norm_layers > 0

    def judge(self, comparison: EvaluationComparison) -> EvaluationFault | None:
        is_confirmed = _is_confirmed(comparison)
        effect = (
            f": {comparisons.comeback(comparison)} with {_CHANGES[comparison.recovery.change]}"
            if comparison.recovery and is_confirmed
            else ""
        )
        name, unmoved = comparison.batch.model.name, comparison.unmoved_layers
        if unmoved and comparison.held_out and (is_confirmed or not (comparison.recovery or comparison.replayed)):
            return EvaluationFault(
                Severity.WARNING if is_confirmed else Severity.NOTE,
                f"{name} is a copy of the trained model whose batch-norm running statistics were never updated{effect}",
                _COPY_BUFFERS,
                _places_of_copy(comparison),
                [f"running_mean is still 0 and running_var still 1 in {counted(len(unmoved), 'layer')}"],
                {"unmoved_layers": len(unmoved)},
            )
        view = self.run.comparisons
        # The statistics of the batch also help on shifted data, and then the same module scores well on other data.
        if not is_confirmed or view.has_sound_beside(comparison, same_module=True):
            return None
        previous = view.previous(comparison)
        lasts = previous is not None and previous.batch.step >= SETTLED_STEPS and _is_confirmed(previous)
        files = {site.file for site in (*comparison.batch.stack, *comparison.training_batch.stack)}
        momenta = [
            site
            for file in sorted(files)
            for site in source.calls_to(file, r"(Sync)?BatchNorm(\dd)?")
            if "momentum" in source.line(site)
        ]
        return EvaluationFault(
            Severity.WARNING if lasts or view.is_final(comparison, self.run.step) else Severity.NOTE,
            f"the batch-norm running statistics of {name} are far from those of its batches{effect}",
            _COPY_BUFFERS
            if comparison.is_copy
            else "check the momentum, which in PyTorch is the weight of the new batch (0.1 by default), and pass only "
            "training data through the model in train mode; torch.optim.swa_utils.update_bn() computes them afresh",
            _places_of_copy(comparison)
            if comparison.is_copy
            else [(site, "the momentum is set here") for site in momenta[:1]],
            evidence={"layers": comparison.norm_layers},
        )


def _is_confirmed(comparison: EvaluationComparison) -> bool:
    return comparison.recovery is not None and comparison.recovery.change in _CHANGES


def _places_of_copy(comparison: EvaluationComparison) -> list[tuple[Site | None, str]]:
    stack = (*comparison.batch.stack, *comparison.training_batch.stack)
    update = preparation.copies_parameters(dict.fromkeys(site.file for site in stack))
    return [
        (update, "only parameters are copied here"),
        (preparation.makes_copy(comparison.batch.stack), "the copy is made here"),
    ]
