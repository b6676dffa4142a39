"""The tensors that one step is given, and the changes that experiments make to them."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradsleuth.interventions import nesting


@dataclass(frozen=True, eq=False)
class StepBatch:
    variables: dict[str, Any]
    """All variables of the step, as they were when it began."""
    sources: tuple[int, ...]
    """The `id` of each object in `variables` that one of `tensors` stands for."""
    tensors: tuple[Tensor, ...]
    names: tuple[str, ...]
    """How the program refers to each tensor, such as "batch['labels']"."""
    holders: tuple[str, ...]
    """The variables that hold the tensors."""
    size: int = 0
    """The number of samples."""
    axes: tuple[int | None, ...] = ()
    """The axis of each tensor that counts the samples, if it has one."""

    def bind(self) -> tuple[dict[str, Any], list[Tensor]]:
        """Return the step's variables with fresh copies of the tensors in them, and those copies."""
        copies = [tensor.detach().clone().requires_grad_(tensor.requires_grad) for tensor in self.tensors]
        by_source = dict(zip(self.sources, copies, strict=True))

        def replace(tensor: Tensor, _: str, original: object) -> Tensor:
            return by_source.get(id(original), tensor)

        return self.variables | {name: nesting.replaced(self.variables[name], replace) for name in self.holders}, copies

    def with_tensor(self, index: int, tensor: Tensor) -> StepBatch:
        return self.with_tensors([tensor if i == index else each for i, each in enumerate(self.tensors)])

    def with_tensors(self, tensors: Sequence[Tensor]) -> StepBatch:
        sizes = (tensor.shape[axis] for tensor, axis in zip(tensors, self.axes, strict=True) if axis is not None)
        return dataclasses.replace(self, tensors=tuple(tensors), size=next(sizes, self.size))

    def with_size(self, size: int, preferred_axis: int) -> StepBatch:
        """Return the batch with the number of its samples set, and with each tensor's axis for them found."""
        order = (preferred_axis, 1 - preferred_axis)
        axes = [next((a for a in order if a < each.ndim and each.shape[a] == size), None) for each in self.tensors]
        return dataclasses.replace(self, size=size, axes=tuple(axes))

    def rows(self, chosen: Sequence[int]) -> StepBatch:
        """Return a batch of the chosen samples, in that order. A sample may be chosen twice."""
        return self.with_tensors(
            [
                tensor if axis is None else tensor.index_select(axis, torch.tensor(chosen, device=tensor.device))
                for tensor, axis in zip(self.tensors, self.axes, strict=True)
            ]
        )

    def by_sample(self, index: int) -> Tensor:
        """Return a view of one tensor with the samples along its first axis."""
        return self.tensors[index].detach().movedim(self.axes[index] or 0, 0)

    def altered(self, index: int, where: Tensor, valid: Tensor | None = None) -> StepBatch:
        """Return the batch with other values in one tensor, at the places that `where` marks in `by_sample(index)`.

        The values are taken from the places that `valid` marks, or from anywhere in the tensor, so that they stay
        within the range that the program expects. Both masks may leave out trailing axes.
        """
        tensor = self.tensors[index].detach().clone()
        view = tensor.movedim(self.axes[index] or 0, 0)
        old, pool = view[where.to(view.device)], (view if valid is None else view[valid.to(view.device)]).flatten()
        draws = torch.randint(len(pool), old.shape, generator=torch.Generator().manual_seed(0)).to(view.device)
        if tensor.is_floating_point():
            new = pool[draws]
        else:
            distinct = pool.long().unique()
            shifts = 1 + draws % max(len(distinct) - 1, 1)
            new = distinct[(torch.searchsorted(distinct, old.long().contiguous()) + shifts) % len(distinct)]
        view[where.to(view.device)] = new.to(view.dtype)
        return self.with_tensor(index, tensor.requires_grad_(self.tensors[index].requires_grad))


def is_mask(tensor: Tensor) -> bool:
    return bool(((tensor == 0) | (tensor == 1)).all())


def is_positions(tensor: Tensor) -> bool:
    """Return whether integers count up along the last axis, apart from restarts and padding."""
    if tensor.is_floating_point() or tensor.dtype is torch.bool or tensor.ndim < 2 or tensor.shape[-1] < 3:
        return False
    counts_up = tensor[..., 1:] == tensor[..., :-1] + 1
    return bool(
        (counts_up | (tensor[..., 1:] <= 1)).all() and tensor.min() == 0 and tensor.max() > 1 and counts_up.any()
    )
