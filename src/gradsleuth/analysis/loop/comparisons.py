"""Keep how each evaluation last compared with training, and say what the others beside it show."""

from dataclasses import dataclass

from gradsleuth.facts.base import on
from gradsleuth.facts.data.batches import Model
from gradsleuth.facts.data.evaluations import EvaluationComparison, EvaluationsCompared
from gradsleuth.facts.loop import End, Ending
from gradsleuth.facts.subjects import Site

MAX_EVALUATIONS = 64  # The latest comparison is kept of this many evaluations.
MARGIN = 0.1  # One score is better than another if it is this much higher, on the scale from chance to perfect.
LAST_PART = 0.85  # An evaluation after this share of a completed run's steps shows the run's result.


@dataclass
class _History:
    latest: EvaluationComparison
    previous: EvaluationComparison | None


class EvaluationHistory:
    def __init__(self) -> None:
        self._histories: dict[tuple[Model, tuple[Site, ...], int], _History] = {}
        self._completed = False

    @on(EvaluationsCompared)
    def on_compared(self, fact: EvaluationsCompared) -> None:
        lines = [(each.batch.model, each.batch.stack) for each in fact.comparisons]
        for index, (line, new) in enumerate(zip(lines, fact.comparisons, strict=True)):
            key = (*line, lines[:index].count(line))  # One line may evaluate several datasets in turn.
            old = self._histories[key].latest if key in self._histories else None
            if old is None or not _is_less_informed(new, old):
                self._histories[key] = _History(new, old)
        for key in list(self._histories)[:-MAX_EVALUATIONS]:
            del self._histories[key]

    @on(End)
    def on_end(self, fact: End) -> None:
        self._completed = fact.ending is Ending.COMPLETED

    @property
    def latest(self) -> list[EvaluationComparison]:
        return [history.latest for history in self._histories.values()]

    def previous(self, comparison: EvaluationComparison) -> EvaluationComparison | None:
        return next(history.previous for history in self._histories.values() if history.latest is comparison)

    def is_final(self, comparison: EvaluationComparison, step: int) -> bool:
        """Return whether the run, which is at `step`, has completed soon after this evaluation."""
        return self._completed and comparison.batch.step >= LAST_PART * step

    def has_sound_beside(self, comparison: EvaluationComparison, *, same_module: bool = False) -> bool:
        """Return whether the model may also be evaluated on other held-out data, without this evaluation's trouble.

        Such a program may be testing the model on shifted data on purpose.
        """
        others = (each for each in self._of_same_model(comparison) if each.held_out and each.recovery is None)
        others = (each for each in others if each.batch.model is comparison.batch.model or not same_module)
        is_unsure = comparison.fits_one_batch or comparison.others_missed
        return is_unsure or any(_is_sounder(each, comparison) for each in others)

    def scores_original_too(self, copy: EvaluationComparison) -> bool:
        """Return whether the trained weights are evaluated on the same data, so that the copy is a baseline.

        They may be loaded into the copy itself, as in a sweep over checkpoints or over blends of two models.
        """
        batch = copy.batch

        def has_them(other: EvaluationComparison) -> bool:
            is_reloaded = other.batch.step == batch.step and other.weights_sum != copy.weights_sum
            return other.batch.model is not batch.model or (is_reloaded and other.recovery is None)

        others = (each.batch for each in self._of_same_model(copy) if has_them(each))
        return any(each.digest == batch.digest or each.loader is batch.loader is not None for each in others)

    def _of_same_model(self, comparison: EvaluationComparison) -> list[EvaluationComparison]:
        model = comparison.training_batch.model
        return [each for each in self.latest if each is not comparison and each.training_batch.model is model]


def _is_sounder(other: EvaluationComparison, suspect: EvaluationComparison) -> bool:
    if other.score is not None and suspect.score is not None:
        if other.score.above_chance > suspect.score.above_chance + MARGIN:
            return True
        if other.batch.step == suspect.batch.step and suspect.inputs is None:
            return False
    if suspect.inputs is not None:
        return other.compared_inputs and other.inputs is None
    # The other one may have been sampled when the model had not yet learned much.
    return other.score is not None and other.batch.step < suspect.batch.step and not _lags(other)


def _lags(comparison: EvaluationComparison) -> bool:
    score, goal = comparison.score, comparison.training_score
    return score is not None and goal is not None and score.above_chance < goal.above_chance - MARGIN


def _is_less_informed(new: EvaluationComparison, old: EvaluationComparison) -> bool:
    """Return whether `new` shows the same trouble as `old`, but there was no time to confirm its cause again."""
    if old.recovery is None or new.recovery is not None or new.replayed:
        return False
    return new.score is None or _lags(new)
