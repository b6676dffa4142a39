"""Move a model's parameters along a direction, measure the loss, and bisect for a parameter whose gradient is wrong.

Each parameter takes a step of its own size, chosen so that all of them change the loss about equally. A small
parameter then counts as much in the sum as a large one.
"""

from __future__ import annotations

import math
import random
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gradsleuth.probes.gradcheck import differences
from gradsleuth.probes.gradcheck.differences import NOISE_MARGIN, Agreement, FiniteDifference, Rounding
from gradsleuth.probes.gradcheck.repeatable_loss import Gradients, Move, ParameterCopy, RepeatableLoss, chunks, real
from gradsleuth.probes.gradcheck.stops import Stop

SIGNAL_POWER = -0.4  # A step changes the loss by the noise times epsilon to this power, which is 2e6 in float64.
MAX_STEP_POWER = 1 / 3  # A relative step is at most epsilon to this power, the usual optimum for central differences.
MIN_SIGNAL = 1000  # The loss must change by this many times the noise for an error of 1% to show.
MAX_RELATIVE_STEP = 1e-3  # A parameter with a tiny gradient may step this far to reach MIN_SIGNAL.
NOISE_STEP = 1e-3  # This fraction of the usual step is enough to round differently, and too little to show curvature.


@dataclass(frozen=True)
class DirectionPart:
    """One parameter's part of a direction, for a step of 1 in each element."""

    signs: Tensor
    predicted: float
    """The change of the loss that the gradient predicts."""
    size: float
    """The typical size of such a change."""
    weight: float


class Direction:
    """A direction that has the gradient's own signs if it is `aligned`, and random signs otherwise.

    The gradient's own signs show a wrong magnitude best. Random signs show any other error, and missing terms.
    """

    def __init__(self, loss: RepeatableLoss, rounding: Rounding, gradients: Gradients, *, aligned: bool) -> None:
        self.loss, self.rounding, self.aligned = loss, rounding, aligned
        weights = random.Random(aligned)  # Unequal weights keep opposite errors in two parameters from cancelling.
        self._parts = {copy: self._part(copy, real(gradients[copy]), weights.uniform(1, 2)) for copy in loss.copies}

    def estimate_noise(self, floor: float) -> None:
        """Set the noise to what rounding the loss and every weight would cause, or to a larger measured value."""
        rounding = self.rounding
        spread = math.hypot(*(copy.scale * part.size for copy, part in self._parts.items()))
        rounding.noise = max(rounding.epsilon * (abs(rounding.loss) + spread), floor)
        bend = self.measure(self.loss.copies, NOISE_STEP).bend * NOISE_STEP
        if math.isfinite(bend):
            rounding.noise = max(rounding.noise, bend)

    def move(self, group: Sequence[ParameterCopy], factor: float) -> Move:
        return {copy: (self._parts[copy].signs, factor * self._step(copy)) for copy in group}

    def measure(
        self, group: Sequence[ParameterCopy], factor: float = 1.0, held: Collection[Stop] | None = None
    ) -> FiniteDifference:
        """Move `group` by `factor` usual steps to either side, and return the change of the loss per usual step."""
        ahead, behind = (self.loss.evaluate(self.move(group, sign * factor), held) for sign in (1, -1))
        predicted = math.fsum(self._step(copy) * self._parts[copy].predicted for copy in group)
        bend = abs(ahead + behind - 2 * self.rounding.loss) / factor
        return FiniteDifference(predicted, (ahead - behind) / (2 * factor), bend)

    def signal(self, copy: ParameterCopy) -> float:
        """Return the typical change of the loss when this parameter takes its usual step."""
        return self._step(copy) * self._parts[copy].size

    def resolves(self, copy: ParameterCopy) -> bool:
        """Return whether an error of a few times the tolerance in this gradient would stand out from the noise."""
        return 4 * differences.TOLERANCE * self.signal(copy) > NOISE_MARGIN * self.rounding.noise

    def allowed_gap(self, group: Sequence[ParameterCopy]) -> float:
        weakest = min((self.signal(copy) for copy in group if self.resolves(copy)), default=0.0)
        return max(differences.GROUP_TOLERANCE * weakest, NOISE_MARGIN * self.rounding.noise)

    def suspects(self, group: Sequence[ParameterCopy]) -> Iterator[ParameterCopy]:
        """Yield the parameters that disagree, in order. A group that agrees costs two forward passes at any size."""
        if self.measure(group).gap <= self.allowed_gap(group):
            return
        if len(group) == 1:
            yield group[0]
        else:
            yield from self.suspects(group[: len(group) // 2])
            yield from self.suspects(group[len(group) // 2 :])

    def judge(self, copy: ParameterCopy) -> tuple[Agreement, FiniteDifference]:
        return differences.judge_parameter(
            lambda factor: self.measure([copy], factor), self.signal(copy), self._step(copy) / copy.scale, self.rounding
        )

    def _step(self, copy: ParameterCopy) -> float:
        part, epsilon, noise = self._parts[copy], self.rounding.epsilon, self.rounding.noise
        longest = copy.scale * epsilon**MAX_STEP_POWER
        if not part.size:
            return float(part.weight * longest)
        usual = min(noise * epsilon**SIGNAL_POWER / part.size, longest)
        return float(part.weight * max(usual, min(MIN_SIGNAL * noise / part.size, MAX_RELATIVE_STEP * copy.scale)))

    def _part(self, copy: ParameterCopy, gradient: Tensor, weight: float) -> DirectionPart:
        if self.aligned:
            signs = torch.cat([chunk.sign().to(torch.int8) for chunk in chunks(gradient)]).view(gradient.shape)
        else:
            bits = torch.randint(2, gradient.shape, dtype=torch.int8, device="cpu", generator=self.loss.generator)
            signs = bits.mul_(2).sub_(1).to(gradient.device)
        if copy.overwritten is not None:
            signs.masked_fill_(copy.overwritten, 0)
        predicted = norm = 0.0
        for sign_chunk, chunk in zip(chunks(signs), chunks(gradient), strict=True):
            terms = sign_chunk.to(chunk.dtype).mul_(chunk)
            predicted, norm = predicted + float(terms.sum()), math.hypot(norm, torch.linalg.vector_norm(terms))
        return DirectionPart(signs, predicted, predicted if self.aligned else norm, weight)
