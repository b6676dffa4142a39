"""Recognise the padding in a batch from its values, and cut it off, lengthen it or give it other values."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from gradsleuth.interventions.batch import StepBatch, is_mask, is_positions

MIN_LENGTH = 3  # A shorter axis is no sequence.
MIN_REPEATS = 2  # One row can end in the same token twice by chance.


@dataclass(frozen=True, eq=False)
class Padding:
    index: int
    """The position in the batch of the tensor that is padded."""
    axis: int
    """The axis of its sequence, in `StepBatch.by_sample`."""
    real: Tensor
    """For each sample and position, whether it is real."""
    on_left: bool
    declared_by: int | None
    """The mask, lengths or labels that say which positions are real. Without one, only the values do."""

    @property
    def length(self) -> int:
        return self.real.shape[1]

    def typical_row(self) -> int:
        """Return the padded sample whose padding is the median of all that have some."""
        counts = (~self.real).sum(1)
        padded = [row for row in counts.argsort().tolist() if counts[row] > (self.declared_by is None)]
        return int(padded[len(padded) // 2]) if padded else int(counts.argmax())

    def trimmed(self, batch: StepBatch, row: int, cut: int) -> StepBatch:
        """Return a batch of two copies of one sample, with `cut` columns of its padding taken away."""
        pair, tensors = batch.rows([row, row]), []
        for index, tensor in enumerate(pair.tensors):
            axis = self._aligned_axis(batch, index, row, cut)
            if axis is not None:
                view = pair.by_sample(index)
                view = view.narrow(axis, cut if self.on_left else 0, view.shape[axis] - cut)
                tensor = view.movedim(0, pair.axes[index] or 0).contiguous()
            tensors.append(tensor)
        return pair.with_tensors(tensors)

    def extended(self, batch: StepBatch, more: int) -> StepBatch:
        """Return the whole batch with more columns of padding. Its other tensors need no row for each sample."""
        row, tensors = int(self.real.sum(1).argmin()), list(batch.tensors)
        for index, sample_axis in enumerate(batch.axes):
            axis = None if sample_axis is None else self._aligned_axis(batch, index, row, 1)
            if axis is not None:
                view = batch.by_sample(index).movedim(axis, 1)
                fill = view[row, 0 if self.on_left else -1].expand(len(view), more, *view.shape[2:])
                longer = torch.cat([fill, view] if self.on_left else [view, fill], 1)
                tensors[index] = longer.movedim(1, axis).movedim(0, sample_axis or 0).contiguous()
        return batch.with_tensors(tensors)

    def altered(self, batch: StepBatch, where: Tensor, real: Tensor) -> StepBatch:
        """Return the batch with other real values at some positions. Both masks are [samples, positions]."""
        shape = batch.by_sample(self.index).shape
        spread = [size if axis in (0, self.axis) else 1 for axis, size in enumerate(shape)]
        return batch.altered(self.index, where.reshape(spread).expand(shape), real.reshape(spread).expand(shape))

    def _aligned_axis(self, batch: StepBatch, index: int, row: int, cut: int) -> int | None:
        """Return the axis along which a tensor is padded in the same places. Shifted labels are one shorter."""
        view = batch.by_sample(index)
        for axis in dict.fromkeys((self.axis, 1, view.ndim - 1)):
            if 0 < axis < view.ndim and abs(view.shape[axis] - self.length) <= 1 and cut < view.shape[axis]:
                columns = view.movedim(axis, 1) if not self.on_left else view.movedim(axis, 1).flip(1)
                padded_rows = ((~self.real).sum(1) >= cut).to(view.device)
                tail = columns[padded_rows][:, columns.shape[1] - cut :]
                if is_positions(view) or bool((tail == columns[row, -1]).all()):
                    return axis
        return None


def with_other_samples(batch: StepBatch, index: int, rows: Tensor) -> StepBatch:
    """Return the batch with other values in some rows of one tensor. Their padding stays as it is."""
    found = padding_of(batch, index)
    return batch.altered(index, rows) if found is None else found.altered(batch, rows[:, None] & found.real, found.real)


def padding_of(batch: StepBatch, index: int) -> Padding | None:
    view = batch.by_sample(index)
    if batch.axes[index] is None or view.ndim < 2 or is_mask(view) or is_positions(view):
        return None
    return next((each for axis in dict.fromkeys((1, view.ndim - 1)) for each in _candidates(batch, index, axis)), None)


def marks_an_end(tensor: Tensor) -> bool:
    """Return whether a tensor is a mask whose rows are ones and then zeros, as that of padding is."""
    if tensor.ndim != 2 or tensor.shape[1] < MIN_LENGTH or not is_mask(tensor):
        return False
    return bool(tensor[:, 0].all() and not tensor.all() and (tensor[:, 1:] <= tensor[:, :-1]).all())


def paddings(batch: StepBatch) -> list[Padding]:
    """Return each different padding of the batch's tensors, such as that of the source and that of the target."""
    found: list[Padding] = []
    order = sorted(
        range(len(batch.tensors)),
        key=lambda index: bool((batch.tensors[index] < 0).any()) and not batch.tensors[index].is_floating_point(),
    )
    for index in order:
        padding = padding_of(batch, index)
        if padding is not None and not any(_is_alike(padding, other) for other in found):
            found.append(padding)
    return found


def _is_alike(first: Padding, second: Padding) -> bool:
    differences = (~first.real).sum(1) - (~second.real).sum(1)
    return abs(first.length - second.length) <= 1 and bool(differences.abs().max() <= 1)


def _candidates(batch: StepBatch, index: int, axis: int) -> Iterator[Padding]:
    columns = batch.by_sample(index).movedim(axis, 1).cpu()
    columns = columns.reshape(*columns.shape[:2], -1)
    if columns.shape[1] < MIN_LENGTH:
        return
    for declared_by, real in _declared_masks(batch, index, columns.shape[1]):
        on_left = not bool(real[:, 0].all())
        ordered = real.flip(1) if on_left else real
        is_padding = bool(ordered[:, 0].all() and (ordered[:, 1:] <= ordered[:, :-1]).all()) and int((~real).sum()) > 1
        if is_padding and bool((columns[~real] == columns[~real][0]).all()):
            yield Padding(index, axis, real, on_left, declared_by)
    is_tokens = not columns.is_floating_point() and columns.shape[2] == 1
    if not is_tokens and batch.tensors[index].ndim > 3:
        return  # An image may have a blank border.
    for on_left in (False, True):
        ordered = columns.flip(1) if on_left else columns
        is_fill = (ordered == (_pad_token(ordered[..., 0]) if is_tokens else 0)).all(2)
        real = ~is_fill.flip(1).cumprod(1).flip(1).bool()
        counts = (~real).sum(1)
        # A pad token stands nowhere else, except as the start token or as the first of ignored labels.
        stands_inside = bool((is_fill & real)[:, 1:].any()) and bool(ordered[~real].ge(0).all())
        repeats = int((counts - 1).clamp(min=0).sum())
        if real[:, 0].all() and repeats >= MIN_REPEATS and len(counts.unique()) > 1 and not stands_inside:
            yield Padding(index, axis, real.flip(1) if on_left else real, on_left, None)


def _pad_token(tokens: Tensor) -> Tensor:
    """Return the commonest of the tokens that are repeated at the end of a row."""
    repeated = tokens[:, -1][tokens[:, -1] == tokens[:, -2]]
    return (repeated if len(repeated) else tokens[:, -1]).mode().values


def _declared_masks(batch: StepBatch, padded: int, length: int) -> Iterator[tuple[int, Tensor]]:
    """Yield what each other tensor would say about the real positions, if it were a mask, lengths or labels."""
    views = [(i, batch.by_sample(i).cpu()) for i, axis in enumerate(batch.axes) if axis is not None and i != padded]
    for index, view in views:
        if view.numel() == batch.size * length and length in view.shape[1:] and is_mask(view):
            yield from ((index, view.reshape(batch.size, length) == value) for value in (1, 0))
    for index, view in views:
        if view.ndim == 1 and not view.is_floating_point() and view.min() >= 1 and view.max() <= length:
            yield index, torch.arange(length) < view[:, None]
    for index, view in views:
        if view.shape == (batch.size, length) and not view.is_floating_point() and view.dtype is not torch.bool:
            yield index, (view >= 0).flip(1).cummax(1).values.flip(1)
