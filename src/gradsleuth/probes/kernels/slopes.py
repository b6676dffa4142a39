"""Compare the gradient that autograd gives for an operator with the slope of the operator itself.

This finds a backward that is wrong in every form and has no formula, since it needs only the forward.
"""

from __future__ import annotations

import functools
import math
import re
from typing import Any

import torch
from torch import Tensor

from gradsleuth.facts.kernels import KernelMismatch, Symptom
from gradsleuth.probes.kernels import ambiguity, formulas
from gradsleuth.probes.kernels.calls import REFUSALS, CopiedCall, map_items
from gradsleuth.probes.kernels.host_tensors import FLOATS, HOST, HostTensor, dtype_name
from gradsleuth.probes.kernels.references import MARGIN

DIRECTIONS = 6  # The first alone settles nearly every call.
ERROR = 0.1  # Of the slopes' size, over all directions.
MAX_ELEMENTS = 1 << 17

# Their gradients differ from their slopes by design, or only add up to them together with another operator's.
_BY_DESIGN = re.compile(
    r"embedding|ctc_loss|copy|clone|batch_norm|rnn|attention|^_foreach|_like$|^new_|backward|nextafter|^cat$"
)


def slopes(operator: Any, args: list[Any], kwargs: dict[str, Any], x: Tensor, seed: int) -> list[float]:
    """Autograd's slope along one direction, then the operator's own to the right and to the left."""
    generator, step = torch.Generator().manual_seed(seed), 1e-6

    def value() -> Tensor:
        returned = operator(*args, **kwargs)
        result: Tensor = returned[0] if isinstance(returned, list | tuple) else returned
        weights = torch.randn(result.shape, generator=torch.Generator().manual_seed(~seed & 0xFFFF), dtype=x.dtype)
        return (result * weights).sum()

    start = x.detach().clone()
    direction = start * torch.randn(x.shape, generator=generator, dtype=x.dtype)  # Zeros, where kinks lie, stay put.
    with torch.enable_grad():
        x.requires_grad_()
        middle = value()
        found = [float((torch.autograd.grad(middle, x)[0] * direction).sum())]
    for side in (step, -step):
        x.requires_grad_(False).copy_(start + side * direction)
        found.append(float(value() - middle.detach()) / side)
    x.copy_(start)
    return found


def applies_to(call: CopiedCall) -> bool:
    """An operator that has a formula is one of those whose backward has one too, or is well trodden."""
    traits = call.traits
    small = sum(each.values.numel() for each in call.specimens) <= MAX_ELEMENTS
    plain = traits.ours and not traits.written and not _BY_DESIGN.search(traits.name)
    return plain and small and formulas.find(call.operator) is None and not ambiguity.is_undefined(call)


def examine(call: CopiedCall, name: str) -> KernelMismatch | None:
    """For the gradient of the argument that has this name."""
    wide = call.on_host().contiguous().widened(torch.float64)
    given = map_items(lambda _, item: item.make() if isinstance(item, HostTensor) else item, wide.arguments)
    if not isinstance(given[name], Tensor) or given[name].dtype not in FLOATS:
        return None
    measure = functools.partial(slopes, call.operator, *call.split(given), given[name])
    try:
        rows = [measure(0)]
        if not _is_off(rows, ERROR / 10):
            return None
        rows += map(measure, range(1, DIRECTIONS))
    except (*REFUSALS, MemoryError):
        return None
    if not _is_off(rows, ERROR):
        return None
    got, expected, _ = max(rows, key=lambda row: abs(row[0] - row[1]))
    wrong = sum(_is_off([row], ERROR) for row in rows)
    reference = "the operator's own slope in float64 on the CPU"
    devices = (str(HOST),)
    return KernelMismatch(
        call.traits.name,
        dtype_name(call.dtype),
        devices,
        name,
        Symptom.SLOPE,
        wrong,
        DIRECTIONS,
        got,
        expected,
        reference,
        proved=False,
    )


def _is_off(rows: list[list[float]], share: float) -> bool:
    """Where the two sides differ there is a kink, a step or a wave shorter than our own step, and no verdict."""
    error = math.hypot(*(got - (right + left) / 2 for got, right, left in rows))
    kink = math.hypot(*(right - left for _, right, left in rows))
    size = math.hypot(*(right for _, right, _ in rows))
    return kink < ERROR * size and error > max(share * size, MARGIN * kink)
