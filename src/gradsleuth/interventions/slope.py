"""Measure how the loss changes along its own gradient."""

import torch

from gradsleuth.interventions.step import RepeatableStep

SLOPE_STEP = 0.01  # The step along the gradient is to change the loss by this share of itself.


def measured_slope(step: RepeatableStep) -> float:
    """Return the measured change of the loss along its gradient, divided by the change that the gradient predicts."""
    result = step.run(gradients=True, as_written=True, keep_gradients=True)
    moved = [(each, each.grad.to_dense()) for each in step.parameters.values() if each.grad is not None]
    squared = sum(float(gradient.cpu().double().square().sum()) for _, gradient in moved)
    distance, losses = SLOPE_STEP * abs(result.loss or 0.0) / (squared or 1), list[float]()
    for move in (distance, -2 * distance, distance):
        with torch.no_grad():
            for parameter, gradient in moved:
                parameter.add_(gradient, alpha=move)
        losses += [step.run(as_written=True).loss or 0.0] if len(losses) < 2 else []
    return (losses[0] - losses[1]) / (2 * distance * squared or 1)
