"""Recognise the padding in a batch from its values, and cut it off."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from gradsleuth.interventions.batch import StepBatch, is_mask, is_positions

MIN_LENGTH = 3  # A shorter axis is no sequence.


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

    def trimmed(self, batch: StepBatch, row: int) -> tuple[StepBatch, int]:
        """Return a batch of two copies of one sample without its padding, and the number of columns that were cut.

        Where only the values show the padding, its first token stays, since that may be the real end token.
        """
        cut = int((~self.real[row]).sum()) - (self.declared_by is None)
        pair, tensors = batch.rows([row, row]), []
        for index, tensor in enumerate(pair.tensors):
            axis = self._aligned_axis(batch, index, row, cut)
            if axis is not None:
                view = pair.by_sample(index)
                view = view.narrow(axis, cut if self.on_left else 0, view.shape[axis] - cut)
                tensor = view.movedim(0, pair.axes[index] or 0).contiguous()
            tensors.append(tensor)
        return pair.with_tensors(tensors), cut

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


def paddings(batch: StepBatch) -> list[Padding]:
    """Return each different padding of the batch's tensors, such as that of the source and that of the target."""
    found: list[Padding] = []
    order = sorted(
        range(len(batch.tensors)),
        key=lambda index: bool((batch.tensors[index] < 0).any()) and not batch.tensors[index].is_floating_point(),
    )
    for index in order:
        view = batch.by_sample(index)
        if batch.axes[index] is None or view.ndim < 2 or is_mask(view) or is_positions(view):
            continue
        candidates = (each for axis in dict.fromkeys((1, view.ndim - 1)) for each in _candidates(batch, index, axis))
        padding = next(candidates, None)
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
    if columns.is_floating_point() or columns.shape[2] > 1:
        return
    for on_left in (False, True):
        tokens = columns[..., 0].flip(1) if on_left else columns[..., 0]
        is_fill = tokens == tokens[:, -1].mode().values
        real = ~is_fill.flip(1).cumprod(1).flip(1).bool()
        counts = (~real).sum(1)
        # A pad token stands nowhere else, except as the start token or as the first of ignored labels.
        stands_inside = bool((is_fill & real)[:, 1:].any()) and bool(tokens[~real].ge(0).all())
        if real[:, 0].all() and counts.max() > 1 and len(counts.unique()) > 1 and not stands_inside:
            yield Padding(index, axis, real.flip(1) if on_left else real, on_left, None)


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
