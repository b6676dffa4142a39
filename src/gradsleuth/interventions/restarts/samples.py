"""Note which samples a copy trains on and which it evaluates, and whether it has been through its data once."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, Subset
from torch.utils.data.dataloader import _BaseDataLoaderIter

from gradsleuth.capture.core.frames import construction_site, user_site
from gradsleuth.capture.core.identity import IdentityMap
from gradsleuth.capture.core.patches import FAILED, Leave, Patches
from gradsleuth.facts.restarts import StartNotes
from gradsleuth.facts.subjects import Site
from gradsleuth.interventions.restarts import digests

MAX_EVALUATED = 20_000  # Samples.


class SeenSamples:
    def __init__(self, notes: StartNotes, steps: Callable[[], int]) -> None:
        self._notes, self._steps = notes, steps
        self.ended_pass: bool | None = None
        self._sites: IdentityMap[object, Site | None] = IdentityMap()
        self._iterators: IdentityMap[object, tuple[Site | None, int]] = IdentityMap()
        """For each iterator, the line that built its dataloader, and the step at which it gave its latest batch."""
        self._evaluated: dict[int, int] = {}
        """The step at which each sample was first evaluated, or -1 once it counts as held out."""
        self._has_batch = False

    def install(self, patches: Patches) -> None:
        patches.observe(DataLoader, "__init__", self._on_loader)
        patches.observe(_BaseDataLoaderIter, "__init__", self._on_iterator)
        patches.observe(_BaseDataLoaderIter, "__next__", self._on_next)
        patches.observe(Subset, "__init__", self._on_subset)

    def trained(self) -> None:
        self._has_batch = False

    def evaluated(self, inputs: list[Tensor]) -> None:
        """Random batches that estimate the training loss are not held out, and they never come twice."""
        is_loaded, self._has_batch = self._has_batch, False
        for sample in digests.of_rows(inputs) if len(self._evaluated) < MAX_EVALUATED else ():
            first = self._evaluated.setdefault(sample, self._steps())
            if first >= 0 and (is_loaded or first != self._steps()):
                self._evaluated[sample] = -1
                self._notes.held_out.append(sample)

    def _on_subset(self, *_: object) -> None:
        self._notes.split_at = self._notes.split_at or user_site(sys._getframe())

    def _on_loader(self, args: list[Any], _: dict[str, Any]) -> None:
        self._sites.set(args[0], construction_site(args[0]))

    def _on_iterator(self, args: list[Any], _: dict[str, Any]) -> None:
        self._iterators.set(args[0], (self._sites.get(args[1]), -1))

    def _on_next(self, args: list[Any], _: dict[str, Any]) -> Leave:
        iterator = args[0]
        site, latest = self._iterators.get(iterator) or (None, -1)
        self._iterators.set(iterator, (site, self._steps()))
        is_training = 0 <= latest < self._steps()

        def leave(batch: object) -> None:
            self._has_batch = batch is not FAILED
            if is_training:
                self._notes.loader_at = self._notes.loader_at or site
                self.ended_pass = self.ended_pass or batch is FAILED or _has_given_all(iterator)

        return leave


def _has_given_all(iterator: Any) -> bool:
    """An endless sampler never ends the iterator. A last batch may be dropped, and each rank has its share."""
    dataset, size = iterator._dataset, getattr(iterator._index_sampler, "batch_size", None) or 1
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
        return False
    return bool((iterator._num_yielded + 1) * size * getattr(iterator, "_world_size", 1) > len(dataset))
