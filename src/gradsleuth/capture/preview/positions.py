"""Follow which position of the input each row of a tensor belongs to, from the embedding to the loss.

A model or a loss may shift, flatten, transpose, chunk or select its predictions, so only this tells which target a
position gets. Positions are kept for each storage, and so every view of a tensor has them without further work.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradsleuth.capture.core.identity import IdentityMap

NOWHERE = -1  # This is the position of a row that belongs to no token, such as a learned prefix.

_MOVING = {"index", "index_select", "masked_select", "flip", "roll", "cat", "stack"}
_RESHAPING = {"reshape", "flatten"}  # Only under `inference_mode` do these come whole, and not as a copy and a view.


class Rows(NamedTuple):
    positions: Tensor
    """This has the tensor's shape, except that the axis of the features or classes has the size 1."""
    axis: int | None
    """That axis, or None if the tensor has one element for each position."""
    is_loss: bool = False
    """Whether the elements are the losses of their positions."""


class _Layout(NamedTuple):
    positions: Tensor
    stride: int
    width: int
    is_loss: bool

    def row_numbers(self, tensor: Tensor, axis: int | None) -> Tensor:
        """Return the number of each of a view's rows in the storage, whose rows have `width` elements at `stride`."""
        offsets = torch.tensor(tensor.storage_offset())
        for index, (size, stride) in enumerate(zip(tensor.shape, tensor.stride(), strict=True)):
            offsets = offsets[..., None] + torch.arange(1 if index == axis else size) * stride
        return offsets // (self.stride * self.width) * self.stride + offsets % self.stride


class RowPositions:
    def __init__(self) -> None:
        self._layouts: IdentityMap[object, _Layout] = IdentityMap()

    def of(self, tensor: Tensor) -> Rows | None:
        layout = self._layouts.get(tensor.untyped_storage())
        if layout is None or not tensor.numel():
            return None
        axes = (i for i in range(tensor.ndim) if tensor.stride(i) == layout.stride and tensor.shape[i] > 1)
        axis = next(axes, None) if layout.width > 1 else None
        if axis is not None and tensor.shape[axis] > layout.width:
            return None
        numbers = layout.row_numbers(tensor, axis)
        return Rows(layout.positions[numbers], axis, layout.is_loss) if numbers.max() < len(layout.positions) else None

    def set(self, tensor: Tensor, positions: Tensor, *, is_loss: bool = False) -> bool:
        """Note the positions of a tensor that fills its storage. Return False if their shape does not fit it."""
        if positions.ndim != tensor.ndim or not tensor.numel():
            return False
        axes = [i for i in range(tensor.ndim) if positions.shape[i] != tensor.shape[i]]
        elements = tensor.untyped_storage().nbytes() // tensor.element_size()
        if len(axes) > 1 or any(positions.shape[i] != 1 for i in axes) or elements != tensor.numel():
            return False
        axis = axes[0] if axes else None
        stride, width = (1, 1) if axis is None else (max(tensor.stride(axis), 1), tensor.shape[axis])
        layout = _Layout(
            torch.full((elements,) if axis is None else (elements // width,), NOWHERE), stride, width, is_loss
        )
        layout.positions[layout.row_numbers(tensor, axis)] = positions
        self._layouts.set(tensor.untyped_storage(), layout)
        return True

    def carry(self, operator: Any, args: Sequence[Any], inputs: list[Tensor], result: Tensor) -> None:
        """Give the new result of an operator the positions of its inputs."""
        known = [(each, rows) for each in inputs if (rows := self.of(each)) is not None]
        known.sort(key=lambda pair: not pair[1].is_loss)
        name = operator.overloadpacket.__name__
        if known and name in _MOVING:
            rows = known[0][1]
            with contextlib.suppress(IndexError, RuntimeError):  # It picks among the classes, and not among the rows.
                moved = operator(*(self._stand_in(each, rows) for each in args))
                if self.set(result, moved, is_loss=rows.is_loss):
                    return
        for tensor, (positions, axis, is_loss) in known:
            if name in _RESHAPING and result.ndim and axis in (None, tensor.ndim - 1):
                is_whole = axis is None or result.shape[-1] == tensor.shape[-1]
                shape = result.shape if axis is None else (*result.shape[:-1], 1)
                positions = positions.reshape(shape) if is_whole else positions
            elif axis is None and tensor.shape != result.shape:
                continue
            if self.set(result, positions, is_loss=is_loss):
                return

    def _stand_in(self, argument: Any, like: Rows) -> Any:
        """Return an operator's argument with positions in the place of values, and with its indices on the CPU."""
        if isinstance(argument, list | tuple):
            return [self._stand_in(each, like) for each in argument]
        if not isinstance(argument, Tensor):
            return argument
        if not argument.is_floating_point():
            return argument.cpu()
        if (rows := self.of(argument)) is not None and rows.is_loss == like.is_loss:
            return rows.positions
        return torch.full([1 if i == like.axis else size for i, size in enumerate(argument.shape)], NOWHERE)
