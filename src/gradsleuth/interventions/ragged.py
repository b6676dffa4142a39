"""Stack the tensors of a list of samples, as detectors and PyTorch Geometric use, and take them apart again.

The experiments then see tensors with one row for each sample. A smaller sample is repeated to fill its row, so that
nothing in the row looks like padding.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradsleuth.interventions import nesting


@dataclass(frozen=True, eq=False)
class SampleList:
    container: Any
    """The list, tuple or batch of graphs in the step's variables."""
    samples: tuple[Any, ...]
    places: dict[int, int]
    """For each tensor of a sample, by its position, the tensor of the batch in which it is stacked."""

    @property
    def source(self) -> int:
        return id(self.container)

    def fits(self, tensors: Sequence[Tensor]) -> bool:
        return all(len(tensors[place]) == len(self.samples) for place in self.places.values())

    def unstacked(self, tensors: Sequence[Tensor]) -> Any:
        samples = [self._sample(row, tensors) for row in range(len(self.samples))]
        if nesting.is_graph(self.container):
            return _batch_of_graphs(self.container).from_data_list(samples)
        return type(self.container)(samples)

    def _sample(self, row: int, tensors: Sequence[Tensor]) -> Any:
        positions = itertools.count()

        def replace(tensor: Tensor, *_: object) -> Tensor:
            place = self.places.get(next(positions))
            return (tensor if place is None else tensors[place][row][tuple(map(slice, tensor.shape))]).clone()

        return nesting.replaced(self.samples[row], replace)


def sample_lists(
    containers: list[tuple[Any, str]], in_batch: dict[int, Tensor], size: int | None
) -> list[tuple[Any, list[Any], str]]:
    """Return the containers that have one item for each sample, each with those items and with its path."""
    found, taken = [], set[int]()
    for container, path in containers:
        sources = {id(source) for tensor, _, source in nesting.tensors_in(container) if tensor.ndim and tensor.numel()}
        if sources and sources <= in_batch.keys() - taken and (samples := _samples_of(container)):
            is_listed = nesting.is_graph(container) or _counts_samples(samples, sources, in_batch, size)
            found += [(container, samples, path)] if is_listed else []
            taken |= sources if is_listed else set()
    known = {len(samples) for _, samples, _ in found}
    if size is None and len(known) == 1:  # A list of images of one size is told by the list of boxes beside it.
        return sample_lists(containers, in_batch, *known)
    return found if len(known) == 1 else []


def columns(samples: list[Any], path: str) -> dict[int, tuple[Tensor, str]]:
    """Return each tensor of the samples, stacked and named. A graph's edges only move with their sample."""
    stacked = {}
    inside = [nesting.tensors_in(each, f"{path}[i]") for each in samples]
    for position, column in enumerate(zip(*inside, strict=True)):
        tensors, name = [tensor for tensor, *_ in column], column[0][1]
        shape = [max(sizes) for sizes in zip(*(each.shape for each in tensors), strict=True)]
        filler = next((each for each in tensors if each.numel()), None)
        if filler is not None and not (nesting.is_graph(samples[0]) and name.endswith("index")):
            rows = [_repeated(each if each.numel() else filler, shape) for each in tensors]
            stacked[position] = torch.stack(rows).detach(), name
    return stacked


def _repeated(tensor: Tensor, shape: list[int]) -> Tensor:
    for axis, length in enumerate(shape):
        tensor = tensor.index_select(axis, torch.arange(length, device=tensor.device) % tensor.shape[axis])
    return tensor


def _samples_of(container: Any) -> list[Any]:
    """Return the items of a container if there are several, and all hold the same kinds of tensors."""
    if nesting.is_graph(container):
        samples = container.to_data_list() if hasattr(container, "_slice_dict") else []
        is_whole = samples and set(_batch_of_graphs(container).from_data_list(samples).keys()) == set(container.keys())
        samples = samples if is_whole else []
    else:
        samples = list(container) if type(container) in (list, tuple) else []
    kinds = {(type(each), *((t.ndim, t.dtype) for t, *_ in nesting.tensors_in(each))) for each in samples}
    return samples if len(samples) > 1 and len(kinds) == 1 else []


def _counts_samples(samples: list[Any], sources: set[int], in_batch: dict[int, Tensor], size: int | None) -> bool:
    """Tell a list of samples from a list of whole batches, such as two views or a pair of inputs and targets."""
    lengths = {len(in_batch[source]) for source in sources}
    if size is not None:
        return len(samples) == size and lengths != {size}
    others = {len(tensor) for source, tensor in in_batch.items() if source not in sources}
    firsts = {next((len(t) for t, *_ in nesting.tensors_in(each) if t.ndim), 0) for each in samples}
    # Two tensors of different lengths are more often a source and its target, with the positions first.
    return (len(firsts) > 1 and len(samples) > 2) or (len(samples) in others and not lengths & others)


def _batch_of_graphs(batch: Any) -> Any:
    """PyTorch Geometric makes a class for each batch, which derives from `Batch`."""
    return next(kind for kind in type(batch).__mro__ if kind.__name__ == "Batch")
