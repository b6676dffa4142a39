"""Compare what every step leaves behind. Rounding grows by degrees, so a gap that opens at once is something else."""

from __future__ import annotations

import bisect
import itertools
import math

from gradsleuth.comparison import gaps, pairing, wording
from gradsleuth.facts.comparison import ComparisonVerdict, Divergence, Stage, share
from gradsleuth.facts.run_trace import RunTrace

LEAST_GAP = 1e-4  # Of the loss, where all before was identical: a thousand times the rounding of float32.
LEAST_LATE_GAP = 2e-2  # Where rounding has been at work, which may flip a ReLU or a choice of expert.
LEAST_WEIGHT_GAP = 1e-3  # Of all the weights, while the losses show nothing.
LEAP = 1000  # Times the largest gap so far. Rounding has not been seen to grow as fast in one step.
EPSILONS = 4  # Of a coarse dtype, that a loss may be off.
SMALL_LOSS = 1e-2  # A smaller one may be what is left of terms that cancel, so gaps are measured against this.
ONSET = 3  # Steps within which a wrong update shows in the loss.
RATE_GAP = 1e-4  # Well above the float32 that rates are kept in.
MAX_DEEP = 64  # Steps that the user is asked to tape.


class Curves:
    def __init__(self, first: RunTrace, second: RunTrace) -> None:
        self._trails = first, second
        self._shared = sorted(first.readings.keys() & second.readings.keys())
        self._least = EPSILONS * gaps.run_epsilon(first, second)
        self.losses: dict[int, float] = {}
        """The gap on each step."""
        typical = 0.0  # A loss near zero, or one that changes sign, is measured against the earlier ones.
        for step in self._shared:
            a, b = first.readings[step].loss, second.readings[step].loss
            if a is not None and b is not None:
                self.losses[step] = gaps.number_gap(a, b, max(typical, SMALL_LOSS))
                typical = 0.9 * typical + 0.1 * abs(a) if math.isfinite(a) else typical
        self.weights = {
            step: gaps.overall_gap(pairing.pair_weights(first.weights[step], second.weights[step]))
            for step in sorted(first.weights.keys() & second.weights.keys())
        }
        self._steps = list(self.losses)
        self._peaks = list(itertools.accumulate(self.losses.values(), max))

    def level(self, step: int) -> float:
        """The largest gap of the losses before this step."""
        count = bisect.bisect_left(self._steps, step)
        return self._peaks[count - 1] if count else 0.0

    def rates(self) -> Divergence | None:
        """Once the losses differ much, a scheduler may be following them."""
        for step in self._shared:
            a, b = (trail.readings[step].rate for trail in self._trails)
            if self.level(step) > max(LEAST_LATE_GAP, self._least):
                break
            if a is not None and b is not None and gaps.number_gap(a, b) > RATE_GAP:
                message = f"the learning rate, summed over the groups, is {a:.4g} in A and {b:.4g} in B"
                return Divergence(
                    ComparisonVerdict.SETTINGS,
                    step - 1,
                    Stage.OPTIMIZER,
                    message,
                    wording.ADVICE[ComparisonVerdict.SETTINGS],
                )
        return None

    def leap(self, *, rounds_differently: bool) -> Divergence | None:
        """`rounds_differently` if the opening steps have shown it."""
        onset = next((step for step, gap in self.losses.items() if gap), None)
        if onset is None:
            return self._weights_leap()
        early = [self.losses.get(step, 0.0) for step in range(onset, onset + ONSET)]
        clean = onset > ONSET and not rounds_differently
        if max(early if clean else early[: onset == 1], default=0.0) > max(LEAST_GAP, self._least):
            return self._at(onset)
        for step, gap in self.losses.items():
            level = max(self.level(step), gaps.EPSILON)
            if gap > max(LEAST_LATE_GAP, self._least, LEAP * level) and (level < LEAST_LATE_GAP or math.isfinite(gap)):
                return self._at(step)
        return None

    def jump(self) -> int | None:
        """The first step whose gap is far beyond all before it, though rounding could have done that."""
        least = max(LEAST_GAP, self._least)
        return next((step for step, gap in self.losses.items() if gap > max(least, LEAP * self.level(step))), None)

    def deep_at(self, step: int) -> str:
        """The steps that hold whatever first changed this step's loss: it, and those behind the last update."""
        readings, index = self._trails[0].readings, bisect.bisect_left(self._steps, step)
        agreed = self._steps[index - 1] if index else step
        recent = range(agreed + 1, max(agreed - MAX_DEEP, 0), -1)
        updated = (each for each in recent if each in readings and readings[each].rate is not None)
        start = next(itertools.islice(updated, 1, None), agreed)
        start = max(min(start, step - 1), step - MAX_DEEP + 1, 1)
        return str(step) if start == step else f"{start}-{step}"

    def _at(self, step: int) -> Divergence:
        a, b = (trail.readings[step] for trail in self._trails)
        message = f"the loss is {a.loss:.7g} in A and {b.loss:.7g} in B"
        parting = Divergence(ComparisonVerdict.UNEXPLAINED, step, Stage.LOSS, message, gap=self.losses[step])
        if step > self._steps[0]:
            level = self.level(step)
            parting.details = [f"the losses before it {f'agree to {share(level)}' if level else 'are identical'}"]
        if self._batches_part(step):
            parting.verdict, parting.advice = ComparisonVerdict.DATA, wording.ADVICE[ComparisonVerdict.DATA]
            parting.message = f"the model is given a different batch, and {message}"
        else:
            parting.deep_at = self.deep_at(step)
        return parting

    def _batches_part(self, step: int) -> bool:
        """A digest differs for a last bit too, so it counts only if the earlier ones were equal."""
        pairs = {each: [trail.readings[each].batch for trail in self._trails] for each in self._shared if each <= step}
        unequal = [each for each, (a, b) in pairs.items() if a != b and None not in (a, b)]
        return unequal[:1] == [step]

    def _weights_leap(self) -> Divergence | None:
        """The last update shows in no loss, and some runs have no loss that can be read."""
        level, before = 0.0, None
        for step, gap in self.weights.items():
            if (
                before is not None
                and gap > max(LEAST_WEIGHT_GAP, self._least, LEAP * level)
                and (self.losses or step > ONSET)
                and not (level and self._is_unseen(step))
            ):
                message = f"the weights differ {wording.by(gap)}, and agreed after step {before:,}"
                deep_at = f"{max(before + 1, step - MAX_DEEP + 1)}-{step + 1}"
                return Divergence(ComparisonVerdict.UNEXPLAINED, step, Stage.UPDATE, message, gap=gap, deep_at=deep_at)
            level, before = max(level, gap), step
        return None

    def _is_unseen(self, step: int) -> bool:
        """By the identical losses after it. Adam makes full steps of a gradient that is all rounding, as is that
        of a bias before a normalisation."""
        return len(self._steps) - bisect.bisect_right(self._steps, step) >= ONSET
