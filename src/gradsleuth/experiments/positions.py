"""Change some positions of one sequence, and measure what moves at the others."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from gradsleuth.experiments.base import CannotRun, Picture, Subject
from gradsleuth.interventions import operators
from gradsleuth.interventions.batch import StepBatch
from gradsleuth.interventions.operators import TracedOperator, TracedValue


@dataclass
class PositionLeak:
    size: float
    """The largest change of the outputs at a protected position, relative to how much those outputs vary."""
    changes: Tensor
    """The change of the outputs at each position."""
    operator: TracedOperator | None
    """The operator that carries the change to other positions."""

    def picture(self, changed: Tensor) -> Picture:
        marked = changed.nonzero().flatten().tolist()
        return Picture.of("Change of the output at each position", "position", self.changes.tolist(), marked)


def measure(
    subject: Subject, batch: StepBatch, index: int, row: int, changed: Tensor, protected: Tensor, valid: Tensor | None
) -> PositionLeak:
    """Alter the `changed` positions of a row of one tensor, whose sequence is its second axis by sample."""
    if not changed.any():
        raise CannotRun("the sample has no real position that could be changed")
    baseline = subject.baseline if batch.tensors is subject.batch.tensors else subject.step.run(batch, trace=True)
    where = (torch.arange(batch.size) == row)[:, None] & changed
    altered = batch.altered(index, where, valid)
    result, leaks = subject.step.run(altered), []
    for before, after in zip(baseline.outputs, result.outputs, strict=False):
        for length in (len(changed), len(changed) - 1):  # The model may be given all but the last position.
            old, new = (by_position(each.tensor, batch.size, length, batch.axes[index]) for each in (before, after))
            if old is not None and new is not None and old.shape == new.shape:
                changes, kept = (old[row] - new[row]).norm(dim=1), protected[:length]
                if _has_picked_targets(before.traced):
                    kept = kept & ~changed.roll(-1)[:length]  # The score of the next token changes with that token.
                if kept.any():  # A mask that is off by one reaches a single position, so the worst one counts.
                    typical = spread(old[row][kept], old) / int(kept.sum()) ** 0.5
                    leaks.append((float(changes[kept].max()) / typical, changes, before.traced))
                break
    if not leaks:
        raise CannotRun(f"no output of the model has a part for each of the {len(changed)} positions")
    size, changes, output = max(leaks, key=lambda each: each[0])
    if size <= subject.tolerance or output is None:
        return PositionLeak(size, changes, None)
    pairs = operators.counterparts(baseline.operators, subject.step.run(altered, trace=True).operators)
    is_confined = functools.partial(is_within, changed[: len(changes)] | ~protected[: len(changes)])
    return PositionLeak(
        size, changes, operators.spreading_operator(output, pairs, is_confined, subject.slice_tolerance)
    )


def _has_picked_targets(output: TracedValue | None) -> bool:
    earlier = operators.leading_to(output)
    return any(each.target is not None and each.name.startswith(("gather", "nll_loss")) for each in earlier)


def by_position(output: Tensor, samples: int, length: int, sample_axis: int | None) -> Tensor | None:
    """Return an output as [samples, positions, features], or None if it has no such layout."""
    if not output.ndim:
        return None
    output, leading = output.nan_to_num(0, 0, 0), (length, samples) if sample_axis else (samples, length)
    if output.shape[:2] != leading and output.shape[0] == samples * length:
        output = output.unflatten(0, leading)
    if output.shape[:2] == leading:
        output = output.transpose(0, 1) if sample_axis else output
    elif output.shape[:2] == leading[::-1]:
        output = output if sample_axis else output.transpose(0, 1)
    elif output.ndim == 3 and (output.shape[0], output.shape[2]) == (samples, length):
        output = output.transpose(1, 2)
    else:
        return None
    return output.reshape(samples, length, -1)


def spread(part: Tensor, whole: Tensor) -> float:
    """Return the norm of some rows of an output around its mean, so that a large common offset hides no change."""
    centred = float((part - whole.reshape(-1, whole.shape[-1]).mean(0)).norm())
    return max(centred, 0.1 * float(part.norm()), 1e-12)


def is_within(allowed: Tensor, shape: tuple[int, ...], changed: list[Tensor | None]) -> bool:
    """Return whether only the allowed positions have changed, along an axis that can be or hold the positions."""
    length = len(allowed)
    for each in changed:
        if each is not None and len(each) % length == 0:
            indices = each.nonzero().flatten()
            if allowed[indices % length].all() or allowed[indices // (len(each) // length)].all():
                return True
    return False
