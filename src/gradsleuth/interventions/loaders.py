"""Find the dataloader that a step's batch came from, so that other samples can be put through its `collate_fn`."""

from __future__ import annotations

import copy
import dataclasses
import itertools
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import IterableDataset, default_convert
from torch.utils.data.dataloader import _BaseDataLoaderIter

from gradsleuth.capture.core.patches import FAILED, Leave, Patches
from gradsleuth.interventions import nesting
from gradsleuth.interventions.batch import StepBatch
from gradsleuth.interventions.step import CannotRun, as_cannot_run

MAX_KEPT = 24  # The latest batches of all loaders that are kept. Trainers fetch a whole accumulation window ahead.


@dataclass
class LoaderSource:
    iterator: Any
    samples: int | None
    """The loader's batch size, if it has one."""
    places: list[int | None]
    """For each tensor of the step's batch, its position among the tensors that the loader returned."""
    count: int

    @property
    def collate(self) -> Any:
        return self.iterator._collate_fn

    def fresh_samples(self) -> list[Any]:
        """Return the samples of one batch, as the dataset gives them."""
        dataset, sampler = self.iterator._dataset, self.iterator._index_sampler
        with as_cannot_run():
            if isinstance(dataset, IterableDataset):
                samples = list(itertools.islice(dataset, self.samples)) if self.samples else next(iter(dataset))
            elif self.iterator._auto_collation:
                indices = next(iter(sampler))
                samples = (
                    dataset.__getitems__(indices)
                    if getattr(dataset, "__getitems__", None)
                    else [dataset[i] for i in indices]
                )
            else:
                samples = dataset[next(iter(sampler))]
        if not isinstance(samples, list):
            raise CannotRun("the dataset gives whole batches, and not samples")
        return samples

    def collated(self, batch: StepBatch, samples: Sequence[Any]) -> StepBatch:
        """Return the step's batch as it would be for these samples."""
        if None in self.places:
            name = batch.names[self.places.index(None)]
            raise CannotRun(f"the step is also given {name}, which does not come from the dataloader as it is")
        with as_cannot_run():
            loaded = _as_batch(self.collate(copy.deepcopy(list(samples))), len(samples) if batch.lists else None)
        tensors = loaded.tensors
        if len(tensors) != self.count:
            raise CannotRun("the batches of the dataloader differ in their structure")
        new = [tensors[place or 0].to(old) for place, old in zip(self.places, batch.tensors, strict=True)]
        lists = []
        for each in batch.lists:
            places = {position: self.places[place] for position, place in each.places.items()}
            same = next((other for other in loaded.lists if other.places == places), None)
            if same is None:
                raise CannotRun("the program rebuilds the list of samples that the dataloader gives")
            lists.append(dataclasses.replace(each, samples=same.samples))
        return dataclasses.replace(batch, lists=tuple(lists)).with_tensors(new)


class LoadedBatches:
    def __init__(self) -> None:
        self._latest: deque[tuple[Any, object]] = deque(maxlen=MAX_KEPT)

    def install(self, patches: Patches) -> None:
        patches.observe(_BaseDataLoaderIter, "__next__", self._on_next)

    def source_of(self, batch: StepBatch) -> LoaderSource | None:
        """Return the loader that gave the most of the batch's tensors, which may since have been moved or cast."""
        best = None
        for iterator, loaded in self._latest:
            tensors = _as_batch(loaded, batch.size if batch.lists else None).tensors
            places = [_place(each, tensors, index) for index, each in enumerate(batch.tensors)]
            if places.count(None) < (len(places) if best is None else best.places.count(None)):
                size = getattr(iterator._index_sampler, "batch_size", None) if iterator._auto_collation else None
                best = LoaderSource(iterator, size, places, len(tensors))
        return best

    def _on_next(self, args: list[Any], _: dict[str, Any]) -> Leave:
        def leave(result: object) -> None:
            if result is not FAILED and args[0]._collate_fn is not default_convert:  # That passes on whole batches.
                self._latest.append((args[0], nesting.replaced(result, lambda tensor, *_: tensor.detach())))

        return leave


def _as_batch(loaded: object, listed_samples: int | None) -> StepBatch:
    inside = [each for each in nesting.tensors_in(loaded) if each[0].ndim and each[0].numel()]
    sources, tensors = tuple(id(source) for *_, source in inside), tuple(tensor for tensor, *_ in inside)
    batch = StepBatch({"batch": loaded}, sources, tensors, ("",) * len(inside), ("batch",))
    return batch if listed_samples is None else batch.stacked(listed_samples)


def _place(tensor: Tensor, candidates: Sequence[Tensor], likeliest: int) -> int | None:
    equal = [
        i for i, each in enumerate(candidates) if each.shape == tensor.shape and torch.equal(each.to(tensor), tensor)
    ]
    return min(equal, key=lambda index: abs(index - likeliest), default=None)
