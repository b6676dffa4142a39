"""Run samples with two amounts of padding, or with two kinds of it. Two experiments judge the result."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from gradsleuth.experiments import positions
from gradsleuth.experiments.base import NO_DATA, Absent, CannotRun, Subject
from gradsleuth.interventions import operators, padding
from gradsleuth.interventions.batch import StepBatch
from gradsleuth.interventions.gaps import gap
from gradsleuth.interventions.operators import TracedValue
from gradsleuth.interventions.padding import Padding
from gradsleuth.interventions.step import StepResult

MAX_PADDINGS = 2  # A sequence-to-sequence model pads its source and its target.
_FINDING_PADDING = (
    "eq",
    "ne",
    "gt",
    "ge",
    "lt",
    "le",
    "sign",
    "isin",
    "nonzero",
    "nll_loss_forward",
    "nll_loss2d_forward",
)


@dataclass(frozen=True)
class OutputChange:
    size: float
    """How much the outputs at real positions differ, relative to how much they vary."""
    by_position: Tensor
    """The difference at each real position, if the outputs have positions."""
    is_resampled: bool = False
    """The outputs have other positions than the input, so where their real ones end is known only roughly."""


@dataclass
class PaddingTrial:
    batch: StepBatch
    """The batch with the padding, as it was run."""
    padding: Padding
    """Its padding. The mask has a row for each sample of `batch`."""
    cut: int
    """By how many positions the other batch is shorter. If by none, it has other values in its padding."""
    padded: StepResult
    other: StepResult
    change: OutputChange
    description: str
    compares_loss: bool = True
    """The losses of the two batches can be compared."""
    share: float = 0.0
    """How much of the program's own batch is padding."""
    is_meant_to_be_ignored: bool = False
    """The batch says which positions are padding, or the amount of padding depends on the other samples."""

    @property
    def name(self) -> str:
        return self.batch.names[self.padding.index]


def trials(subject: Subject) -> list[PaddingTrial] | Absent:
    """Return the trials for each padding in the batch."""
    done = _trials(subject)
    if isinstance(done, CannotRun):
        raise done
    if done:
        return done
    if subject.only_draws:
        return NO_DATA
    subject.main_input()
    if any(padding.marks_an_end(each) for each in (*subject.batch.tensors, *(t for t, _ in subject.arguments))):
        raise CannotRun("a mask marks the ends of the rows, and no tensor of the batch has one value after them")
    return Absent("no tensor of the batches is padded")


@functools.cache
def _trials(subject: Subject) -> list[PaddingTrial] | CannotRun:
    batches = [subject.batch, *(each for _, each in subject.batches if each.size)]
    batch, found = next(((each, found) for each in batches if (found := padding.paddings(each))), (subject.batch, []))
    done, failure = list[PaddingTrial](), None
    for each in found[:MAX_PADDINGS]:
        lengths = {other.by_sample(each.index).shape[each.axis :][:1] for other in batches}
        is_meant = len(lengths) > 1 or each.declared_by is not None
        if not is_meant and batch.tensors[each.index].is_floating_point() and batch.tensors[each.index].ndim == 2:
            continue  # These may be the columns of a table that are zero.
        try:
            tried, share = _try(subject, batch, each), float((~each.real).float().mean())
            done += [dataclasses.replace(trial, share=share, is_meant_to_be_ignored=is_meant) for trial in tried]
        except CannotRun as error:
            failure = error
    return done or failure or []


def _try(subject: Subject, batch: StepBatch, found: Padding) -> list[PaddingTrial]:
    """Cut the padding off. If the program does not allow that, add more, or else put other values in it."""
    done, failures = list[PaddingTrial](), []
    for method in (_alone, _beside_longest, _with_more, _with_other_values):
        try:
            done.append(method(subject, batch, found))
        except CannotRun as error:
            failures.append(error)
        has_loss = method is not _alone and any(each.compares_loss for each in done)
        if has_loss or any(each.change.size > subject.tolerance for each in done):
            break
    if not done:
        raise failures[0]
    return done


def _alone(subject: Subject, batch: StepBatch, found: Padding) -> PaddingTrial:
    row, cut, shorter = _cut(subject, batch, found)
    pair, own = batch.rows([row, row]), dataclasses.replace(found, real=found.real[[row, row]])
    padded, trimmed = _run(subject, pair), _run(subject, shorter)
    change = _outputs_change(pair, own, cut, _tensors(padded), _tensors(trimmed))
    trial = PaddingTrial(pair, own, cut, padded, trimmed, change, _described(found, cut))
    if change.size <= subject.tolerance < gap(padded.gradient(), trimmed.gradient()):
        # Two copies of one sample cancel in a loss on pairs, and leave a gradient of rounding errors.
        whole = subject.step.run(batch, gradients=True, constant_draws=True).gradient()
        trial.compares_loss = bool(padded.gradient().norm() > subject.tolerance * whole.norm())
        if found.declared_by is not None and cut > 1:
            with contextlib.suppress(CannotRun):  # The first pad token may be a target on purpose, as the end token.
                trial.other = _run(subject, found.trimmed(batch, row, cut - 1))
    return trial


def _beside_longest(subject: Subject, batch: StepBatch, found: Padding) -> PaddingTrial:
    """A model that cuts its batch to the longest sample, as unpacking does, sees padding only beside a longer one."""
    row, cut, shorter = _cut(subject, batch, found)
    rows = [int(found.real.sum(1).argmax()), row]
    pair, own = batch.rows(rows), dataclasses.replace(found, real=found.real[rows])
    other_first = own.altered(pair, own.real & torch.tensor([[True], [False]]), own.real)
    padded, control, trimmed = (_run(subject, each, gradients=False) for each in (pair, other_first, shorter))
    seconds = [_second_sample(a, b) for a, b in zip(_tensors(padded), _tensors(control), strict=False)]
    twice = dataclasses.replace(found, real=found.real[[row, row]])
    change = _outputs_change(pair, twice, cut, seconds, _tensors(trimmed))
    return PaddingTrial(pair, own, cut, padded, trimmed, change, _described(found, cut), compares_loss=False)


def _second_sample(output: Tensor, control: Tensor) -> Tensor | None:
    """Return an output with its second sample in both places. That is the half which the first sample did not move."""
    for axis in (axis for axis, size in enumerate(output.shape) if size == 2 and output.shape == control.shape):
        if [torch.equal(output.select(axis, i), control.select(axis, i)) for i in (0, 1)] == [False, True]:
            return output.index_select(axis, torch.tensor([1, 1]))
    return None


def _with_more(subject: Subject, batch: StepBatch, found: Padding) -> PaddingTrial:
    _require_absolute_lengths(batch)
    more = max(int((~found.real).sum(1).median()), 2)
    longer = found.extended(batch, more)
    if longer.tensors[found.index].shape == batch.tensors[found.index].shape:
        raise CannotRun("the padding could not be made longer")
    sides = (more, 0) if found.on_left else (0, more)
    own = dataclasses.replace(found, real=torch.nn.functional.pad(found.real, sides))
    padded, given = _run(subject, longer), _run(subject, batch)
    change = _outputs_change(longer, own, more, _tensors(padded), _tensors(given))
    description = f"a batch of {found.length} positions, with and without {more} more of padding"
    return PaddingTrial(longer, own, more, padded, given, change, description)


def _with_other_values(subject: Subject, batch: StepBatch, found: Padding) -> PaddingTrial:
    padded = _run(subject, batch)
    is_read = is_found_by_value(found, padded.loss_value, *(each.traced for each in padded.outputs))
    if found.declared_by is None or found.index not in padded.model_inputs or is_read:
        raise CannotRun("the program may know the padding by its value")
    other = _run(subject, found.altered(batch, ~found.real, found.real))
    change = _outputs_change(batch, found, 0, _tensors(padded), _tensors(other))
    return PaddingTrial(batch, found, 0, padded, other, change, "a batch with and without other values in its padding")


def is_found_by_value(found: Padding, *results: TracedValue | None) -> bool:
    """Return whether these results depend on a test of the padded tensor's values, such as `ids != pad`."""
    return any(
        (operator.name in _FINDING_PADDING or operator.outputs[0].dtype is torch.bool)
        and any(found.index in each.batch and not each.from_parameters for each in operator.inputs)
        for operator in operators.leading_to(*results)
    )


def _cut(subject: Subject, batch: StepBatch, found: Padding) -> tuple[int, int, StepBatch]:
    """Return a typical row, how many positions are cut from it, and a batch of two copies of what is left."""
    subject.require_whole_rows()
    _require_absolute_lengths(batch)
    row = found.typical_row()
    # Where only the values show the padding, its first token stays, since that may be the real end token.
    cut = int((~found.real[row]).sum()) - (found.declared_by is None)
    shorter = found.trimmed(batch, row, cut)
    if shorter.by_sample(found.index).shape[found.axis] == found.length:
        raise CannotRun("no sample has enough padding to take away")
    return row, cut, shorter


def _require_absolute_lengths(batch: StepBatch) -> None:
    lists = (each for each in batch.tensors if each.ndim == 1 and each.is_floating_point())
    if any(0 < each.min() < each.max() == 1 for each in lists):
        raise CannotRun("the batch may hold lengths as fractions of the longest, which cutting would make wrong")


def _described(found: Padding, cut: int) -> str:
    return f"a sample of {found.length - cut} positions, with and without its {cut} of padding"


def _run(subject: Subject, batch: StepBatch, *, gradients: bool = True) -> StepResult:
    result = subject.step.run(batch, gradients=gradients, constant_draws=True, trace=True)
    if result.uncontrolled:
        raise CannotRun(f"the step draws from {result.uncontrolled}, whose result may depend on the length")
    return result


def _tensors(result: StepResult) -> list[Tensor]:
    return [each.tensor for each in result.outputs]


def _outputs_change(
    batch: StepBatch, found: Padding, cut: int, padded: list[Tensor] | list[Tensor | None], other: list[Tensor]
) -> OutputChange:
    pairs = zip(padded, other, strict=False)
    compared = [_compare(found, cut, a, b, batch.axes[found.index]) for a, b in pairs if a is not None]
    if len(padded) != len(other) or not any(compared):
        raise CannotRun("the model's outputs cannot be matched between the two lengths")
    return max(filter(None, compared), key=lambda each: each.size)


def _compare(found: Padding, cut: int, padded: Tensor, other: Tensor, axis: int | None) -> OutputChange | None:
    """Compare an output at the real positions. The model may be given all but the last position."""
    samples = len(found.real)
    for length in (found.length, found.length - 1) if padded.shape != other.shape or not cut else ():
        long = positions.by_position(padded, samples, length, axis)
        short = positions.by_position(other, samples, length - cut, axis)
        if long is not None and short is not None and long.shape[2] == short.shape[2] and length > cut:
            shared = slice(cut, length) if found.on_left else slice(length - cut)
            kept, real = long[:, shared], found.real[:, shared]
            changes = (kept - short).norm(dim=2) * real
            size = float(changes.norm()) / positions.spread(kept[real], long)
            row = int(changes.sum(1).argmax())
            return OutputChange(size, changes[row][real[row]])
    if padded.shape == other.shape:
        return OutputChange(_relative(padded, other), torch.zeros(0))
    differing = [i for i, (a, b) in enumerate(zip(padded.shape, other.shape, strict=False)) if a != b]
    if found.on_left or padded.ndim != other.ndim or len(differing) != 1:
        return None
    # The model subsamples its input, or adds positions. The first half of the shortest sample is surely real.
    shortest, (time,) = int(found.real.sum(1).min()), differing
    count = min(other.shape[time] * shortest // (found.length - cut) // 2, shortest, padded.shape[time])
    if not count or padded.shape[time] < other.shape[time] or (time == 0 and samples not in padded.shape[1:-1]):
        return None
    return OutputChange(_relative(padded.narrow(time, 0, count), other.narrow(time, 0, count)), torch.zeros(0), True)


def _relative(first: Tensor, second: Tensor) -> float:
    first, second = first.nan_to_num(0, 0, 0), second.nan_to_num(0, 0, 0)
    size = max(float((first - first.mean()).norm()), 0.1 * float(first.norm()), 1e-12)
    return float((first - second).norm()) / size
