"""Run one sample with the padding that it really has, and without it. Two experiments judge the result."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from gradsleuth.experiments import positions
from gradsleuth.experiments.base import CannotRun, Subject
from gradsleuth.interventions import padding
from gradsleuth.interventions.batch import StepBatch
from gradsleuth.interventions.padding import Padding
from gradsleuth.interventions.step import StepResult

NO_PADDING = "no tensor of the batches is padded"
MAX_PADDINGS = 2  # A sequence-to-sequence model pads its source and its target.


@dataclass
class PaddingTrial:
    batch: StepBatch
    padding: Padding
    row: int
    cut: int
    """The number of padded positions that were taken away."""
    padded: StepResult
    trimmed: StepResult
    change: float
    """How much the outputs at real positions differ, relative to how much they vary."""
    changes: Tensor
    """The difference at each real position, if the outputs have positions."""
    is_meant_to_be_ignored: bool
    """The batch says which positions are padding, or the amount of padding depends on the other samples."""

    @property
    def name(self) -> str:
        return self.batch.names[self.padding.index]

    def description(self) -> str:
        return f"a sample of {self.padding.length - self.cut} positions, with and without its {self.cut} of padding"


@functools.cache
def trials(subject: Subject) -> list[PaddingTrial] | CannotRun:
    """Return a trial for each padding in the batch, or why none could be done."""
    batches = [subject.batch, *(each for _, each in subject.batches if each.size)]
    batch, found = next(((each, found) for each in batches if (found := padding.paddings(each))), (subject.batch, []))
    done, failure = [], None
    for each in found[:MAX_PADDINGS]:
        lengths = {other.by_sample(each.index).shape[each.axis] for other in batches}
        try:
            done.append(_try(subject, batch, each, varies=len(lengths) > 1))
        except CannotRun as error:
            failure = error
    return done or failure or []


def _try(subject: Subject, batch: StepBatch, found: Padding, *, varies: bool) -> PaddingTrial:
    subject.require_whole_rows()
    if any(
        each.ndim == 1 and each.is_floating_point() and each.min() > 0 and each.max() == 1
        for each in batch.tensors
        if each.numel() > 1 and each.min() < 1
    ):
        raise CannotRun("the batch may hold lengths as fractions of the longest, which cutting would make wrong")
    row = found.typical_row()
    shorter, cut = found.trimmed(batch, row)
    if cut < 1 or shorter.tensors[found.index].shape == batch.rows([row, row]).tensors[found.index].shape:
        raise CannotRun("no sample has enough padding to take away")
    padded, trimmed = (
        subject.step.run(each, gradients=True, constant_draws=True, trace=True)
        for each in (batch.rows([row, row]), shorter)
    )
    if uncontrolled := padded.uncontrolled or trimmed.uncontrolled:
        raise CannotRun(f"the step draws from {uncontrolled}, whose result may depend on the length")
    compared = [
        _compare(found, cut, a.tensor, b.tensor, batch.axes[found.index])
        for a, b in zip(padded.outputs, trimmed.outputs, strict=False)
    ]
    if len(padded.outputs) != len(trimmed.outputs) or not any(compared):
        raise CannotRun("the model's outputs cannot be matched between the two lengths")
    change, changes = max(filter(None, compared), key=lambda each: each[0])
    return PaddingTrial(
        batch, found, row, cut, padded, trimmed, change, changes, varies or found.declared_by is not None
    )


def _compare(
    found: Padding, cut: int, padded: Tensor, trimmed: Tensor, axis: int | None
) -> tuple[float, Tensor] | None:
    """Compare an output at the positions that both have. One of another length, such as a pooled one, is left out."""
    if padded.shape == trimmed.shape:
        difference = (padded - trimmed).nan_to_num(0, 0, 0)
        size = max(
            float((padded - padded.mean()).nan_to_num(0, 0, 0).norm()),
            0.1 * float(padded.nan_to_num(0, 0, 0).norm()),
            1e-12,
        )
        return float(difference.norm()) / size, torch.zeros(0)
    for length in (found.length, found.length - 1):
        long, short = (
            positions.by_position(padded, 2, length, axis),
            positions.by_position(trimmed, 2, length - cut, axis),
        )
        if long is not None and short is not None and long.shape[2] == short.shape[2] and length > cut:
            kept = long[0, cut:] if found.on_left else long[0, : length - cut]
            # Where only the values show the padding, the one pad token that stayed is not a real position.
            real = slice(None) if found.declared_by is not None else slice(1, None) if found.on_left else slice(-1)
            changes = (kept - short[0]).norm(dim=1)[real]
            return float(changes.norm()) / positions.spread(kept[real], long), changes
    return None
