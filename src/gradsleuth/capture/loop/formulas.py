"""Set what an optimizer did to a parameter against what its own formula asks for."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from gradsleuth.capture.core import values
from gradsleuth.facts.measurements import Change

# Below this a first moment's square underflows in float32 too, and the update is nil anyway.
NEGLIGIBLE_MOMENT = 1e-15
CLEAR_GRADIENT = 1e-4  # A tenth of this is not zero in any dtype.

_ADAMS = (torch.optim.Adam, torch.optim.AdamW)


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
    if gradient is None or gradient.shape != before.shape:
        return
    first, second = _sample(state, "exp_avg", before), _sample(state, "exp_avg_sq", before)
    if first is not None and second is not None:
        moving = first.abs() > NEGLIGIBLE_MOMENT
        change.impossible_state = int((moving & (second <= 0)).sum()) / max(int(moving.sum()), 1)
        change.blank_state = bool(gradient.abs().max() > CLEAR_GRADIENT) and not (first.any() or second.any())
    if change.rate is None:
        return
    if type(optimizer) is torch.optim.SGD:
        direction = _sample(state, "momentum_buffer", before) if group["momentum"] else gradient.double()
    elif type(optimizer) in _ADAMS and first is not None and second is not None:
        direction = _adam_direction(group, state, first, second)
    else:
        return
    if direction is None:
        return
    intended = direction * change.rate
    total = float(intended.abs().sum())
    if not 0 < total < math.inf:
        return
    change.intended = total / old.numel()
    unchanged = distance == 0
    if unchanged.any():
        # A quarter of the step must still show, so that weight decay or a near tie cannot explain it.
        large_enough = (old - intended / 4).to(before.dtype) != before
        change.ignored = float(intended[unchanged & large_enough].abs().sum()) / total
        change.rounded_away = float(intended[unchanged & ~large_enough].abs().sum()) / total


def _adam_direction(group: Mapping[str, Any], state: Mapping[str, Any], first: Tensor, second: Tensor) -> Tensor | None:
    count = values.number(state.get("step"), anywhere=True)
    beta1, beta2 = (values.number(beta, anywhere=True) for beta in group["betas"])
    if not count or beta1 is None or beta2 is None or group.get("amsgrad"):
        return None
    spread = (second / (1 - beta2**count)).sqrt() + group["eps"]
    direction: Tensor = first / (1 - beta1**count) / spread
    return direction


def _sample(state: Mapping[str, Any], name: str, like: Tensor) -> Tensor | None:
    tensor = state.get(name)
    sample = values.sample(tensor) if isinstance(tensor, Tensor) else None
    return sample.double() if sample is not None and sample.shape == like.shape else None
