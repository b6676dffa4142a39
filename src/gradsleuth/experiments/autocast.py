"""Autocast changes the result by far more than rounding.

The step is run with autocast and without it. If the outputs or the gradients differ widely, the two passes are compared
operator by operator, to find where a rounding error in 16 bits is magnified. Positions, angles and timestamps are the
usual victims: bfloat16 cannot tell 4,096 from 4,112. A matrix product runs in 16 bits even if its operands are cast
with `.float()`.

Bad:

    rates = torch.linspace(0.1, 1, 8)[None]
    for x, y in batches:
        with torch.autocast("cpu", torch.bfloat16):
            times = 5000 + torch.arange(16.0)[:, None]
            loss = loss_fn(model(x * (times @ rates).cos()), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

Good:

    rates = torch.linspace(0.1, 1, 8)[None]
    for x, y in batches:
        with torch.autocast("cpu", torch.bfloat16):
            times = 5000 + torch.arange(16.0)[:, None]
            loss = loss_fn(model(x * (times * rates).cos()), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
"""

import contextlib
from collections.abc import Iterator

import torch

from gradsleuth.capture.core.frames import user_site
from gradsleuth.capture.core.patches import Patches
from gradsleuth.experiments.base import (
    Absent,
    CannotRun,
    Held,
    Picture,
    Result,
    Severity,
    Subject,
    broken,
    percent,
    place,
)
from gradsleuth.facts.subjects import Site
from gradsleuth.interventions import operators
from gradsleuth.interventions.gaps import direction_gap, outputs_gap
from gradsleuth.interventions.operators import TracedOperator, TracedValue
from gradsleuth.rules import wording

NAME = "numerics/autocast-changes-result"

ROUNDING = 0.03  # Values that agree this well differ only by the rounding of a few 16-bit operators.
WRONG = 0.2  # Values or gradients that differ by this much are another result.
_CANCELLING = ("add", "sub", "rsub", "sum", "mean")  # A difference of near values magnifies rounding in any program.
_SMOOTH = (
    "sin",
    "cos",
    "tan",
    "exp",
    "log",
    "sqrt",
    "rsqrt",
    "reciprocal",
    "pow",
    "div",
    "acos",
    "remainder",
    "fmod",
    "polar",
)

Pairs = dict[TracedValue, TracedValue]


def perform(subject: Subject) -> Result:
    if not subject.is_half:
        return Absent("the step computes nothing in 16 bits")
    with _autocast_off(subject) as blocks:
        exact = subject.step.run(gradients=True, trace=True, constant_draws=True)
    if not blocks:
        return Absent("the step does not use autocast")
    cast = subject.step.run(gradients=True, trace=True, constant_draws=True)
    outputs, turn = outputs_gap(exact, cast), direction_gap(exact.gradient(), cast.gradient())
    sizes = f"the outputs differ by {percent(min(outputs, 1))}, and the gradient by {percent(turn)}"
    if max(outputs, turn) < WRONG:
        return Held(f"without autocast, {sizes}")
    pairs = operators.counterparts(cast.operators, exact.operators)
    needed = operators.leading_to(cast.loss_value, *(each.traced for each in cast.outputs))
    operator = next((each for each in cast.operators if each in needed and _magnifies(each, pairs)), None)
    if operator is None:
        raise CannotRun(f"without autocast {sizes}, but no one operator causes that; near ties and depth can")
    rounded = _first_rounded(operator)
    given = operator.inputs[0].sample
    gaps = [
        (each, operators.value_gap(each.outputs[0], pairs[each.outputs[0]]))
        for each in cast.operators
        if each.outputs and each.outputs[0] in pairs
    ]
    near = [pair for pair in gaps if abs(pair[0].index - operator.index) < 40]
    return broken(
        NAME,
        Severity.NOTE if operator.name in _CANCELLING else Severity.WARNING,
        f"autocast runs {wording.operator(rounded.name)} in 16 bits, "
        f"and {wording.operator(operator.name)} then gives a wrong result",
        at=rounded.site,
        fix="compute this part inside `with torch.autocast(device, enabled=False):`, on float32 tensors",
        related=[(operator.site, "the rounding is magnified here"), (blocks[-1], "autocast is switched on here")],
        details=[
            f"{place(subject, operator)} differs from float32 by {percent(dict(gaps)[operator])}"
            + ("" if given is None else f", on values of up to {wording.figure(float(given.abs().max()))}"),
            f"for the whole step, {sizes}",
        ],
        evidence={"operator": operator.name, "output_gap": outputs, "gradient_gap": turn},
        picture=Picture(
            "Difference from float32",
            "operator",
            tuple(f"{each.index} {each.name}" for each, _ in near),
            tuple(size for _, size in near),
            tuple(i for i, pair in enumerate(near) if pair[0] is operator),
        ),
    )


@contextlib.contextmanager
def _autocast_off(subject: Subject) -> Iterator[list[Site | None]]:
    """Yield a list that gets the line of each block which would have switched autocast on."""
    blocks: list[Site | None] = []
    original, patches = torch.set_autocast_enabled, Patches(subject.step.boundary)

    def set_enabled(device: str, enabled: bool) -> None:
        blocks.extend([user_site()] if enabled and not blocks else [])
        original(device, False)

    patches.replace(torch, "set_autocast_enabled", set_enabled)
    try:
        yield blocks
    finally:
        patches.undo()


def _magnifies(operator: TracedOperator, pairs: Pairs) -> bool:
    """Return whether a smooth operator is given values that are nearly right, and returns ones that are wrong."""
    if operator.name not in (*_SMOOTH, *_CANCELLING) or not operator.outputs or operator.outputs[0] not in pairs:
        return False
    given = (operators.value_gap(each, pairs[each]) for each in operator.inputs if each in pairs)
    is_wrong = operators.value_gap(operator.outputs[0], pairs[operator.outputs[0]]) > WRONG
    return is_wrong and len(operator.outputs[0].shape) > 0 and max(given, default=1.0) < ROUNDING


def _first_rounded(operator: TracedOperator) -> TracedOperator:
    """Return the nearest earlier operator that autocast ran in 16 bits, or else the operator itself."""
    step: TracedOperator | None = operator
    while step is not None and not (step.name.endswith(("mm", "convolution")) and step.outputs[0].dtype.itemsize == 2):
        step = next((each.operator for each in step.inputs if each.operator is not None), None)
    return step or operator
