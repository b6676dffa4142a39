"""Measure how far apart the results of two passes are."""

import math

from torch import Tensor

from gradsleuth.interventions.step import StepResult


def gap(first: Tensor, second: Tensor) -> float:
    """Return the size of the difference between two tensors, relative to the larger of them."""
    first, second = first.double().nan_to_num(0, 0, 0), second.double().nan_to_num(0, 0, 0)
    size = max(float(first.norm()), float(second.norm()))
    return float((first - second).norm()) / size if size else 0.0


def direction_gap(first: Tensor, second: Tensor) -> float:
    """Return the gap between two vectors once both have length 1."""
    return gap(first / (first.norm() or 1), second / (second.norm() or 1))


def outputs_gap(first: StepResult, second: StepResult) -> float:
    if [each.tensor.shape for each in first.outputs] != [each.tensor.shape for each in second.outputs]:
        return math.inf
    return max((gap(a.tensor, b.tensor) for a, b in zip(first.outputs, second.outputs, strict=True)), default=0.0)
