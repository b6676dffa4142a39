"""Compare what an optimizer did to a parameter with what the optimizer's formula prescribes."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradsleuth.capture.core import values
from gradsleuth.capture.core.readings import Readout
from gradsleuth.facts.measurements import Change

# Below this size, the square of Adam's first moment underflows in float32, and the update is nil anyway.
NEGLIGIBLE_MOMENT = 1e-15
CLEAR_GRADIENT = 1e-4  # Adam's first moment gets a tenth of the gradient, and a tenth of this is not 0 in any dtype.
MAX_ELEMENTS = 1 << 15  # This many elements of samples are compared at a time, which keeps the copies small.

_ADAMS = (torch.optim.Adam, torch.optim.AdamW)
_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer")


class State(NamedTuple):
    """What is read of an optimizer's state for one parameter."""

    moments: dict[str, Readout[Tensor | None]]
    steps: Readout[float | None] | None
    other_lengths: set[int]
    """For a 16-bit parameter, the lengths that samples of the state's other tensors would have."""


@dataclass(slots=True)
class Sampled:
    """The samples of one parameter around an update, and the `change` that they are to describe."""

    change: Change
    before: Tensor
    after: Tensor
    gradient: Tensor | None
    state: State
    has_zeros: bool = True
    """This is false if the gradient's sample is known to hold no zero."""


def read_state(optimizer: torch.optim.Optimizer, parameter: Tensor) -> State:
    state = optimizer.state.get(parameter)
    if not isinstance(state, dict):
        return State({}, None, set())
    tensors = {name: each for name, each in state.items() if isinstance(each, Tensor)}
    wanted = ("momentum_buffer",) if type(optimizer) is torch.optim.SGD else ("exp_avg", "exp_avg_sq")
    moments = {name: values.read_sample(tensors[name]) for name in wanted if name in tensors}
    lengths = set()
    if parameter.element_size() < 4 and not type(optimizer).__module__.startswith("torch.optim"):
        others = (values.readable(each) for name, each in tensors.items() if name not in _MOMENTS)
        lengths = {min(each.numel(), values.SAMPLE_SIZE) for each in others if each is not None}
    return State(moments, values.read_number(state.get("step")) if type(optimizer) in _ADAMS else None, lengths)


def assess(
    optimizer: torch.optim.Optimizer, group: Mapping[str, Any], rate: float | None, members: Iterable[Sampled]
) -> None:
    """Fill in the changes of one group's parameters. Those that are alike are computed as the rows of one table."""
    alike: dict[tuple[Any, ...], list[Sampled]] = defaultdict(list)
    for each in members:
        shape, state = each.before.shape, each.state
        each.change.may_compensate = shape[0] in state.other_lengths
        found = [("gradient", each.gradient), *((name, moment.get()) for name, moment in state.moments.items())]
        names = tuple(name for name, sample in found if sample is not None and sample.shape == shape)
        alike[shape[0], each.before.dtype, names, state.steps and state.steps.get()].append(each)
    betas = [values.number(beta, anywhere=True) for beta in group["betas"]] if type(optimizer) in _ADAMS else []
    for (length, _, names, count), same in alike.items():
        for start in range(0, len(same), MAX_ELEMENTS // length):
            rows = same[start : start + MAX_ELEMENTS // length]
            tables = {name: _table(rows, name) for name in names} if "gradient" in names else {}
            if type(optimizer) is torch.optim.SGD:
                direction = tables.get("momentum_buffer" if group["momentum"] else "gradient")
            else:
                direction = _adam_direction(group, betas, count, tables)
            _assess_state(rows, tables)
            _assess_move(rows, None if direction is None or rate is None else direction * rate)


def _table(rows: list[Sampled], name: str) -> Tensor:
    samples: list[Any] = [row.gradient if name == "gradient" else row.state.moments[name].get() for row in rows]
    return torch.stack(samples).double()


def _adam_direction(
    group: Mapping[str, Any], betas: list[float | None], count: float | None, tables: dict[str, Tensor]
) -> Tensor | None:
    mean, square, (beta1, beta2) = tables.get("exp_avg"), tables.get("exp_avg_sq"), betas or (None, None)
    if mean is None or square is None or not count or beta1 is None or beta2 is None or group.get("amsgrad"):
        return None
    direction: Tensor = mean / (1 - beta1**count) / ((square / (1 - beta2**count)).sqrt() + group["eps"])
    return direction


def _assess_state(rows: list[Sampled], tables: dict[str, Tensor]) -> None:
    gradient, mean, square = map(tables.get, ("gradient", "exp_avg", "exp_avg_sq"))
    if gradient is None:
        return
    for row, is_dense in zip(rows, gradient.all(1).tolist(), strict=True):
        row.has_zeros = not is_dense
    if mean is None or square is None:
        return
    moving = mean.abs() > NEGLIGIBLE_MOMENT
    impossible = (moving & (square <= 0)).sum(1).double() / moving.sum(1).clamp_min(1)
    blank = (gradient.abs().amax(1) > CLEAR_GRADIENT) & ~(mean.any(1) | square.any(1))
    for row, share, is_blank in zip(rows, impossible.tolist(), blank.tolist(), strict=True):
        row.change.has_moments, row.change.impossible_state, row.change.blank_state = True, share, is_blank


def _assess_move(rows: list[Sampled], intended: Tensor | None) -> None:
    before = torch.stack([row.before for row in rows])
    old, length = before.double(), before.shape[1]
    distance = torch.stack([row.after for row in rows]).double() - old
    sizes, distances = (
        (torch.linalg.vector_norm(each, dim=1) / math.sqrt(length)).tolist() for each in (old, distance)
    )
    for row, size, moved in zip(rows, sizes, distances, strict=True):
        row.change.size, row.change.distance = size, moved
    if intended is None:
        return
    amounts = intended.abs()
    lost = amounts * (distance == 0)
    # Even a quarter of the step must change the weight, so that weight decay or a near tie is not the cause.
    large_enough = (old - intended / 4).to(before.dtype) != before
    sums = torch.stack((amounts, lost * large_enough, lost * ~large_enough)).sum(2).t()
    for row, (total, ignored, rounded_away) in zip(rows, sums.tolist(), strict=True):
        if 0 < total < math.inf:
            change = row.change
            change.intended, change.ignored, change.rounded_away = total / length, ignored / total, rounded_away / total
