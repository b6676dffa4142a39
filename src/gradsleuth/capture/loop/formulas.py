"""Compare what an optimizer did to a parameter with what the optimizer's formula prescribes."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from gradsleuth.capture.core import values
from gradsleuth.facts.measurements import Change

# Below this size, the square of Adam's first moment underflows in float32, and the update is nil anyway.
NEGLIGIBLE_MOMENT = 1e-15
CLEAR_GRADIENT = 1e-4  # Adam's first moment gets a tenth of the gradient, and a tenth of this is not 0 in any dtype.

_ADAMS = (torch.optim.Adam, torch.optim.AdamW)
_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer")


def assess(
    change: Change,
    optimizer: torch.optim.Optimizer,
    group: Mapping[str, Any],
    state: Mapping[str, Any],
    gradient: Tensor | None,
    before: Tensor,
    after: Tensor,
) -> None:
    """Fill in the figures of `change` from samples of the gradient and the weights."""
    old = before.double()
    distance = after.double() - old
    root = math.sqrt(old.numel())
    change.size, change.distance = float(old.norm()) / root, float(distance.norm()) / root
    if before.element_size() < 4 and not type(optimizer).__module__.startswith("torch.optim"):
        change.may_compensate = any(_sample(state, name, before) is not None for name in state if name not in _MOMENTS)
    if gradient is None or gradient.shape != before.shape:
        return
    exp_avg, exp_avg_sq = _sample(state, "exp_avg", before), _sample(state, "exp_avg_sq", before)
    if exp_avg is not None and exp_avg_sq is not None:
        change.has_moments, moving = True, exp_avg.abs() > NEGLIGIBLE_MOMENT
        change.impossible_state = int((moving & (exp_avg_sq <= 0)).sum()) / max(int(moving.sum()), 1)
        change.blank_state = bool(gradient.abs().max() > CLEAR_GRADIENT) and not (exp_avg.any() or exp_avg_sq.any())
    if change.rate is None:
        return
    direction = None
    if type(optimizer) is torch.optim.SGD:
        direction = _sample(state, "momentum_buffer", before) if group["momentum"] else gradient.double()
    elif type(optimizer) in _ADAMS and exp_avg is not None and exp_avg_sq is not None:
        direction = _adam_direction(group, state, exp_avg, exp_avg_sq)
    if direction is None:
        return
    intended = direction * change.rate
    total = float(intended.abs().sum())
    if not 0 < total < math.inf:
        return
    change.intended = total / old.numel()
    unchanged = distance == 0
    if unchanged.any():
        # Even a quarter of the step must change the weight, so that weight decay or a near tie is not the cause.
        large_enough = (old - intended / 4).to(before.dtype) != before
        change.ignored = float(intended[unchanged & large_enough].abs().sum()) / total
        change.rounded_away = float(intended[unchanged & ~large_enough].abs().sum()) / total


def _adam_direction(group: Mapping[str, Any], state: Mapping[str, Any], mean: Tensor, square: Tensor) -> Tensor | None:
    count = values.number(state.get("step"), anywhere=True)
    beta1, beta2 = (values.number(beta, anywhere=True) for beta in group["betas"])
    if not count or beta1 is None or beta2 is None or group.get("amsgrad"):
        return None
    denominator = (square / (1 - beta2**count)).sqrt() + group["eps"]
    direction: Tensor = mean / (1 - beta1**count) / denominator
    return direction


def _sample(state: Mapping[str, Any], name: str, like: Tensor) -> Tensor | None:
    """Return a float64 sample of `state[name]`, or None unless it has the shape of `like`."""
    tensor = state.get(name)
    sample = values.sample(tensor) if isinstance(tensor, Tensor) else None
    return sample.double() if sample is not None and sample.shape == like.shape else None
