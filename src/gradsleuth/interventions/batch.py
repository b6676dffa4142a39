"""The tensors that one step is given, and the changes that experiments make to them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradsleuth.capture.core import values
from gradsleuth.interventions import nesting, ragged
from gradsleuth.interventions.ragged import SampleList


class CannotRun(Exception):
    """An experiment cannot be done on this program. The text says why, and never blames the program."""


@dataclass(frozen=True)
class Count:
    """A Python integer among the step's variables that equals a measure of one tensor, such as its length."""

    name: str
    index: int
    measure: Callable[[Tensor], int]
    is_certain: bool
    """The two changed together from batch to batch, so they are not equal by chance."""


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
    lists: tuple[SampleList, ...] = ()
    """The lists with one item for each sample. Their tensors are stacked in `tensors`."""
    counts: tuple[Count, ...] = ()
    reads: frozenset[str] = frozenset()
    """The variables that the step's statements name."""

    def copies(self) -> list[Tensor]:
        return [tensor.detach().clone().requires_grad_(tensor.requires_grad) for tensor in self.tensors]

    def bind(self, copies: Sequence[Tensor]) -> dict[str, Any]:
        """Return the step's variables with these copies of the tensors in them."""
        by_source = dict(zip(self.sources, copies, strict=True))
        if not all(each.fits(copies) for each in self.lists):
            raise CannotRun("the batch is a list of samples, whose shapes cannot be changed")
        lists = {each.source: each.unstacked(copies) for each in self.lists}

        def bound(value: object) -> object:
            whole = nesting.exchanged(value, lists) if lists else value
            new = nesting.replaced(whole, lambda tensor, _, original: by_source.get(id(original), tensor))
            return list(new) if type(new) is list else new  # The step may append its loss, with the graph.

        return self.variables | {name: bound(self.variables[name]) for name in self.holders} | self._counted()

    def _counted(self) -> dict[str, int]:
        counted = {}
        for count in self.counts:
            with values.unobserved():
                counted[count.name] = count.measure(self.tensors[count.index])
            if counted[count.name] != self.variables[count.name] and not count.is_certain:
                raise CannotRun(f"the step is given {count.name}, which may be a size of {self.names[count.index]}")
        return counted

    def stacked(self, size: int | None) -> StepBatch:
        """Return the batch with the tensors of each list of samples stacked. `size` is the dataloader's batch size."""
        held = [each for name in self.holders for each in nesting.containers_in(self.variables[name], name)]
        found = ragged.sample_lists(held, dict(zip(self.sources, self.tensors, strict=True)), size)
        taken = {id(source) for each, _, _ in found for *_, source in nesting.tensors_in(each)}
        entries = [each for each in zip(self.sources, self.tensors, self.names, strict=True) if each[0] not in taken]
        lists = []
        for container, samples, path in found:
            columns = ragged.columns(samples, path)
            places = {position: len(entries) + number for number, position in enumerate(columns)}
            lists.append(SampleList(container, tuple(samples), places))
            entries += [(0, tensor, name) for tensor, name in columns.values()]
        if not lists:
            return self
        sources, tensors, names = zip(*entries, strict=True)
        batch = StepBatch(self.variables, sources, tensors, names, self.holders, lists=tuple(lists))
        return batch.with_size(len(lists[0].samples), 0)

    def without(self, names: set[str]) -> StepBatch:
        """Return the batch with these tensors left as they are in its variables, and with no axes found yet."""
        kept = [index for index, name in enumerate(self.names) if name not in names]
        return dataclasses.replace(
            self,
            sources=tuple(self.sources[index] for index in kept),
            tensors=tuple(self.tensors[index] for index in kept),
            names=tuple(self.names[index] for index in kept),
            axes=(None,) * len(kept),
            counts=tuple(dataclasses.replace(c, index=kept.index(c.index)) for c in self.counts if c.index in kept),
        )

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
        lists = tuple(dataclasses.replace(each, samples=tuple(each.samples[i] for i in chosen)) for each in self.lists)
        return dataclasses.replace(self, lists=lists).with_tensors(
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
