"""Decide whether a claimed gradient is the true derivative. Every gradient check takes its verdict from here.

The true derivative is a central difference along a direction, wherever the function can be called again. On a tape
it cannot, so there the true derivative comes from autograd, applied to the recorded operators.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

# Each tolerance is the relative error from which a gradient counts as wrong.
TOLERANCE = 0.02  # In `check_gradients`, correct gradients agree to about 1e-6 in float64, and to 1e-3 in float32.
GROUP_TOLERANCE = 0.005  # The errors of several parameters that move together can partly cancel, so this is lower.
KERNEL_TOLERANCE = 0.1  # The kernel audit uses one fixed step for every operator, and does not estimate the noise.
TRAINING_TOLERANCE = 0.15  # Approximations that people train with, such as a coarse ODE adjoint, stay below this.

FLOAT64_DEVICES = ("cpu", "cuda")  # MPS has no float64, and other accelerators may lack it too.

NOISE_MARGIN = 8  # Rounding alone does not cause a gap of this many times the noise.
EPSILON_MARGIN = 32  # Rounding can build up over a sum to this many epsilons of the coarsest dtype.
KINK_MARGIN = 16  # An operator's error counts only if it is this many times the difference between its two sides.
SHORT_STEP = 0.25  # At this fraction of the usual step, a wrong gradient is just as wrong, but a kink or noise is not.
MAX_DRIFT = 0.2  # The results at the two step sizes may differ by this fraction of the gap.
# Each pair is a relative step that is long enough for a kind of hidden rounding, and the epsilon of that rounding.
# The first is for a large offset that cancels, and the second is for a stage that computes in float32.
COARSE_STEPS = ((1e-5, 1e-11), (1e-3, 2.0**-23))


class FiniteDifference(NamedTuple):
    """The change of a function per unit step along one direction, as its gradient predicts and as measured."""

    predicted: float
    measured: float
    bend: float = 0.0
    """The disagreement between the two one-sided differences, which curvature or a kink causes."""

    @property
    def gap(self) -> float:
        return abs(self.measured - self.predicted)


@dataclass
class Rounding:
    """How precisely a loss can be computed."""

    loss: float
    epsilon: float
    noise: float = 0.0
    """The amount by which rounding alone changes the loss."""


class Agreement(enum.Enum):
    AGREES = enum.auto()
    AGREES_COARSELY = enum.auto()
    """The gradient agrees only at a longer step. The check must start again with the raised `Rounding.epsilon`."""
    DIFFERS = enum.auto()
    UNCLEAR = enum.auto()


def judge_parameter(
    measure: Callable[[float], FiniteDifference], signal: float, relative_step: float, rounding: Rounding
) -> tuple[Agreement, FiniteDifference]:
    """Return the verdict on one parameter's gradient, and the difference that supports it.

    `measure` takes a multiple of the usual step, which is `relative_step` times the size of the parameter. `signal`
    is the change of the loss that the usual step typically causes.
    """
    usual, allowed, noise = measure(1.0), TOLERANCE * signal, rounding.noise
    if usual.gap <= allowed + NOISE_MARGIN * noise:
        return Agreement.AGREES, usual
    short = measure(SHORT_STEP)
    if short.gap <= allowed + noise / SHORT_STEP:
        return Agreement.AGREES, short
    for step, epsilon in COARSE_STEPS:
        if rounding.epsilon < epsilon:
            coarse = measure(step / relative_step)
            if coarse.gap <= min(allowed, MAX_DRIFT * usual.gap):
                rounding.epsilon = epsilon
                return Agreement.AGREES_COARSELY, coarse
    # In a chaotic model the gap dwarfs any drift, so the drift must also be small beside the measured change.
    capped_noise = min(noise, math.sqrt(rounding.epsilon) * abs(rounding.loss))
    limit = MAX_DRIFT * abs(usual.measured) + NOISE_MARGIN * capped_noise / SHORT_STEP
    drift = abs(usual.measured - short.measured)
    if drift <= min(MAX_DRIFT * usual.gap, limit) and short.bend <= min(short.gap, limit):
        return Agreement.DIFFERS, usual
    shortest = measure(SHORT_STEP**2)  # A step this short may stay clear of a kink.
    return Agreement.AGREES if shortest.gap <= allowed + noise / SHORT_STEP**2 else Agreement.UNCLEAR, usual


def function_differs(usual: FiniteDifference, short: FiniteDifference, noise: float) -> bool:
    """Return whether a custom Function's backward is wrong, by the same amount at both step sizes."""
    drift = abs((short.predicted - short.measured) - (usual.predicted - usual.measured))
    allowed = TOLERANCE * max(abs(usual.measured), abs(usual.predicted)) + NOISE_MARGIN * noise
    return drift <= MAX_DRIFT * usual.gap and usual.gap > allowed


def operator_differs(rows: Sequence[Sequence[float]], tolerance: float = KERNEL_TOLERANCE) -> bool:
    """Return whether an operator's gradient is wrong, over several directions together.

    Each row holds one direction's predicted change and its differences to the right and left. Where the two sides
    disagree, the operator has a kink, a jump or a wave shorter than the step, and is not judged.
    """
    gap = math.hypot(*(predicted - (right + left) / 2 for predicted, right, left in rows))
    bend = math.hypot(*(right - left for _, right, left in rows))
    size = math.hypot(*(right for _, right, _ in rows))
    return bend < KERNEL_TOLERANCE * size and gap > max(tolerance * size, KINK_MARGIN * bend)


def rounding_tolerance(epsilon: float) -> float:
    """Return the relative error that rounding explains, for a backward that ran in a dtype of this epsilon."""
    return max(TOLERANCE, EPSILON_MARGIN * epsilon)
