"""Compare the gradient that autograd gives for an operator with finite differences of the operator itself.

This needs only the forward, so it finds a backward that has no reference formula and is wrong in every configuration.
"""

from __future__ import annotations

import dataclasses
import functools
import re
from typing import Any

import torch
from torch import Tensor

from gradsleuth.facts.kernels import KernelMismatch, Symptom
from gradsleuth.probes.gradcheck.differences import KERNEL_TOLERANCE, operator_differs
from gradsleuth.probes.kernels import ambiguity, formulas
from gradsleuth.probes.kernels.calls import REFUSALS, CopiedCall
from gradsleuth.probes.kernels.host_tensors import FLOATS, HOST

DIRECTIONS = 6  # The first direction alone settles nearly every call.
MAX_ELEMENTS = 1 << 17  # A call whose tensors hold more elements than this in all is not checked.

# The gradients of these operators differ from the derivative by design, or are completed by another operator.
_BY_DESIGN = re.compile(
    r"embedding|ctc_loss|copy|clone|batch_norm|rnn|attention|^_foreach|_like$|^new_|backward|nextafter|^cat$"
)


# Reproducers include the source of this function, so it may use nothing but torch.
def slopes(operator: Any, args: list[Any], kwargs: dict[str, Any], x: Tensor, seed: int) -> list[float]:
    """Return autograd's derivative along a random direction, then the finite differences to the right and left."""
    generator, step = torch.Generator().manual_seed(seed), 1e-6

    def value() -> Tensor:
        returned = operator(*args, **kwargs)
        result: Tensor = returned[0] if isinstance(returned, list | tuple) else returned
        weights = torch.randn(result.shape, generator=torch.Generator().manual_seed(~seed & 0xFFFF), dtype=x.dtype)
        return (result * weights).sum()

    start = x.detach().clone()
    direction = start * torch.randn(x.shape, generator=generator, dtype=x.dtype)  # Zeros, often kinks, do not move.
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
    """Return whether to check this call. If an operator has a formula, its backward has one too or is widely used."""
    traits = call.traits
    small = sum(each.values.numel() for each in call.tensors) <= MAX_ELEMENTS
    plain = traits.builtin and not traits.written and not _BY_DESIGN.search(traits.name)
    return plain and small and formulas.find(call.operator) is None and not ambiguity.is_undefined(call)


def examine(call: CopiedCall, name: str) -> KernelMismatch | None:
    """Check the gradient for the argument called `name`, and return the mismatch if it is wrong."""
    given = call.on_host().contiguous().widened(torch.float64).make()
    if not isinstance(given[name], Tensor) or given[name].dtype not in FLOATS:
        return None
    measure = functools.partial(slopes, call.operator, *call.split(given), given[name])
    try:
        rows = [measure(0)]
        if not operator_differs(rows, KERNEL_TOLERANCE / 10):
            return None
        rows += map(measure, range(1, DIRECTIONS))
    except (*REFUSALS, MemoryError):
        return None
    if not operator_differs(rows):
        return None
    got, expected, _ = max(rows, key=lambda row: abs(row[0] - row[1]))
    wrong = torch.tensor([operator_differs([row]) for row in rows], device=HOST)
    reference = "finite differences of the operator in float64 on the CPU"
    mismatch = call.mismatch(name, Symptom.SLOPE, wrong, (got, expected), reference, proved=False)
    return dataclasses.replace(mismatch, devices=(str(HOST),))
