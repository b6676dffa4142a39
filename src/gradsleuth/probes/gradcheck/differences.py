"""Compare gradients with central differences along a direction, and bisect for the parameter at fault.

Each parameter takes a step of its own size, chosen so that all change the loss about equally. A small one then
weighs as much in the sum as a large one.
"""

from __future__ import annotations

import enum
import math
import random
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gradsleuth.probes.gradcheck.replica import Move, ParameterCopy, RepeatableLoss, pieces, real
from gradsleuth.probes.gradcheck.stops import Stop

WRONG = 0.02  # Of one parameter's gradient. Correct ones agree to about 1e-6 in float64, and to 1e-3 in float32.
SUSPECT = 0.005  # Of one parameter's share in a group: below WRONG, since errors can partly cancel.
NOISES = 8  # Times the rounding noise: a difference that rounding alone does not make.
SIGNAL = -0.4  # A step changes the loss by the noise times epsilon to this power: 2e6 in float64.
LONGEST = 1 / 3  # No relative step exceeds epsilon to this power, the usual best for central differences.
SHORTER = 0.25  # The second step size. A wrong gradient is as wrong there, and a kink or noise is not.
STEADY = 0.2  # Of the disagreement: the most that the two step sizes may differ by.
FAINT = 1000  # Times the noise: the least change of the loss that shows an error of 1%.
FAINT_STEP = 1e-3  # Relative. A parameter with a tiny gradient may step this far to make that change.
# Relative steps that show through rounding that we cannot see, with the epsilon that such rounding amounts to:
# first a large offset that cancels, then a stage in float32.
COARSER = ((1e-5, 1e-11), (1e-3, 2.0**-23))
NOISE_STEP = 1e-3  # Of the usual step: enough to round differently, and too little to show curvature.


@dataclass(frozen=True)
class DirectionPart:
    """One parameter's part in a direction, for a step of 1 in each element."""

    signs: Tensor
    slope: float
    """The change of the loss that the gradient predicts."""
    size: float
    """How large such a change typically is."""
    weight: float


@dataclass(frozen=True)
class LossChange:
    """Changes of the loss, scaled to the usual step."""

    measured: float
    predicted: float
    bend: float
    """Curvature and kinks: how much the two one-sided differences differ."""

    @property
    def gap(self) -> float:
        return abs(self.measured - self.predicted)


class Agreement(enum.Enum):
    AGREES = enum.auto()
    AGREES_COARSELY = enum.auto()
    """At a longer step only. The direction's `epsilon` is now the one to start again with."""
    DIFFERS = enum.auto()
    UNCLEAR = enum.auto()


class Direction:
    def __init__(
        self, replica: RepeatableLoss, centre: float, gradients: dict[ParameterCopy, Tensor], *, aligned: bool
    ) -> None:
        """The gradient's own signs show a wrong size best. Random signs show any other error, and missing parts."""
        self.replica, self.aligned, self._centre = replica, aligned, centre
        weights = random.Random(aligned)  # Unequal, so that opposite errors in two parameters do not cancel.
        self.shares = {c: self._share(c, real(gradients[c]), weights.uniform(1, 2)) for c in replica.copies}
        self.epsilon = torch.finfo(replica.dtype).eps
        self.noise = 0.0

    def estimate_noise(self, epsilon: float, floor: float) -> float:
        """From rounding the loss and every weight, or as measured if that is more. For the random direction."""
        spread = math.hypot(*(copy.scale * share.size for copy, share in self.shares.items()))
        self.epsilon, self.noise = epsilon, max(epsilon * (abs(self._centre) + spread), floor)
        bend = self.read(self.replica.copies, NOISE_STEP).bend * NOISE_STEP
        return max(self.noise, bend) if math.isfinite(bend) else self.noise

    def move(self, group: Sequence[ParameterCopy], factor: float) -> Move:
        return {copy: (self.shares[copy].signs, factor * self._step(copy)) for copy in group}

    def read(
        self, group: Sequence[ParameterCopy], factor: float = 1.0, held: Collection[Stop] | None = None
    ) -> LossChange:
        ahead, behind = (self.replica.loss(self.move(group, sign * factor), held) for sign in (1, -1))
        predicted = math.fsum(self._step(copy) * self.shares[copy].slope for copy in group)
        return LossChange((ahead - behind) / (2 * factor), predicted, abs(ahead + behind - 2 * self._centre) / factor)

    def signal(self, copy: ParameterCopy) -> float:
        return self._step(copy) * self.shares[copy].size

    def resolves(self, copy: ParameterCopy) -> bool:
        """Whether an error of a few times WRONG in this gradient would stand out from the noise."""
        return 4 * WRONG * self.signal(copy) > NOISES * self.noise

    def tolerance(self, group: Sequence[ParameterCopy]) -> float:
        least = min((self.signal(copy) for copy in group if self.resolves(copy)), default=0.0)
        return max(SUSPECT * least, NOISES * self.noise)

    def suspects(self, group: Sequence[ParameterCopy]) -> Iterator[ParameterCopy]:
        """Those that disagree, in the order of `group`. A group that agrees costs two passes, however large."""
        if self.read(group).gap <= self.tolerance(group):
            return
        if len(group) == 1:
            yield group[0]
        else:
            yield from self.suspects(group[: len(group) // 2])
            yield from self.suspects(group[len(group) // 2 :])

    def judge(self, copy: ParameterCopy) -> tuple[Agreement, LossChange]:
        usual, allowed = self.read([copy]), WRONG * self.signal(copy)
        if usual.gap <= allowed + NOISES * self.noise:
            return Agreement.AGREES, usual
        short = self.read([copy], SHORTER)
        if short.gap <= allowed + self.noise / SHORTER:
            return Agreement.AGREES, short
        for step, epsilon in COARSER:
            if self.epsilon < epsilon:
                coarse = self.read([copy], step * copy.scale / self._step(copy))
                if coarse.gap <= min(allowed, STEADY * usual.gap):
                    self.epsilon = epsilon
                    return Agreement.AGREES_COARSELY, coarse
        if self._is_steady(usual, short):
            return Agreement.DIFFERS, usual
        shortest = self.read([copy], SHORTER**2)  # It may pass a kink by.
        return Agreement.AGREES if shortest.gap <= allowed + self.noise / SHORTER**2 else Agreement.UNCLEAR, usual

    def _is_steady(self, usual: LossChange, short: LossChange) -> bool:
        """Beside the disagreement, and beside its own size too: in a chaotic model the gradient dwarfs anything."""
        noise = min(self.noise, math.sqrt(self.epsilon) * abs(self._centre))
        limit = STEADY * abs(usual.measured) + NOISES * noise / SHORTER
        drift = abs(usual.measured - short.measured)
        return drift <= min(STEADY * usual.gap, limit) and short.bend <= min(short.gap, limit)

    def _step(self, copy: ParameterCopy) -> float:
        share, longest = self.shares[copy], copy.scale * self.epsilon**LONGEST
        if not share.size:
            return float(share.weight * longest)
        usual = min(self.noise * self.epsilon**SIGNAL / share.size, longest)
        return float(share.weight * max(usual, min(FAINT * self.noise / share.size, FAINT_STEP * copy.scale)))

    def _share(self, copy: ParameterCopy, gradient: Tensor, weight: float) -> DirectionPart:
        if self.aligned:
            signs = torch.cat([piece.sign().to(torch.int8) for piece in pieces(gradient)]).view(gradient.shape)
        else:
            bits = torch.randint(2, gradient.shape, dtype=torch.int8, device="cpu", generator=self.replica.generator)
            signs = bits.mul_(2).sub_(1).to(gradient.device)
        if copy.overwritten is not None:
            signs.masked_fill_(copy.overwritten, 0)
        slope = norm = 0.0
        for part, piece in zip(pieces(signs), pieces(gradient), strict=True):
            terms = part.to(piece.dtype).mul_(piece)
            slope, norm = slope + float(terms.sum()), math.hypot(norm, torch.linalg.vector_norm(terms))
        return DirectionPart(signs, slope, slope if self.aligned else norm, weight)
