"""Keep the ledger of each dataloader, from the indices that its sampler yields and the batches that it delivers.

The main process draws all indices, also for the workers. They are only copied for each batch, and counted in bulk.
"""

from __future__ import annotations

import collections
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch

from gradsleuth.capture.control.bus import EventBus
from gradsleuth.capture.core import module_inspection, statistics, values
from gradsleuth.capture.core.identity import IdentityMap
from gradsleuth.capture.core.patches import FAILED
from gradsleuth.capture.core.step_clock import StepClock
from gradsleuth.capture.core.values import has_ranks
from gradsleuth.capture.data import origins, samplers
from gradsleuth.facts.base import on
from gradsleuth.facts.data.batches import Loader
from gradsleuth.facts.data.epochs import DatasetIdentity, EpochCounted, EpochEnded, RankEpoch
from gradsleuth.facts.data.ledger import SampleCounts, SampleLedger
from gradsleuth.facts.data.recent_batches import Epoch, RecentBatches
from gradsleuth.facts.loop import End
from gradsleuth.facts.subjects import Site

COUNTED_EPOCHS = 3  # The samples of this many whole epochs of each dataloader are also counted epoch by epoch.
MAX_WAITING = 4096  # Indices are counted once there are this many.
MAX_OPEN = 32  # Unfinished iterations that are remembered. An older one is counted only when it ends.
MAX_FACTS = 256  # Epochs that are published in all. Each ends the fast path, and an epoch may be a single step.
MAX_DIGESTED = 1024  # Batches in one epoch of a stream that are read, which takes about a tenth of a second in all.
MAX_ROWS = 4096  # A longer batch of a stream is not read.


@dataclass(eq=False)
class Iteration:
    """One iteration over a dataloader."""

    loader: Loader
    ledger: SampleLedger
    iterator: weakref.ref[Any]
    dataset: weakref.ref[Any] | None
    """This is None for a list."""
    first_step: int
    expected: int | None
    """The number of batches in a whole epoch. Some loops take just that many, and never see the iterator end."""
    epoch: SampleCounts | None
    """All its samples. This is None if they are not wanted, or some could not be read."""
    timing: Epoch
    workers: list[SampleCounts] = field(default_factory=list)
    drawn: collections.deque[list[int] | None] = field(default_factory=collections.deque)
    """The batches that the sampler has yielded and the dataloader has not, since workers fetch ahead."""
    exhausted: bool = False
    waiting: list[int] = field(default_factory=list)
    waiting_origins: list[int] = field(default_factory=list)
    resolved: int = 0
    """The number of waiting indices whose origins are in `waiting_origins`."""
    untrained: tuple[SampleCounts, SampleCounts] | None = None
    """The indices and the origins that were counted before any backward pass had run."""
    delivered: int = 0
    first_batch: int = 0
    closed: bool = False

    def forget_indices(self) -> None:
        """The iterator starts over before it has delivered anything."""
        self.drawn.clear()
        self.exhausted = False

    def note_indices(self, indices: object) -> None:
        if indices is FAILED:
            self.exhausted = True
        elif self.ledger.sampler is not None:
            self.drawn.append(origins.integers(indices))


class Ledgers:
    def __init__(self, clock: StepClock, bus: EventBus, built_at: IdentityMap[Any, Site | None]) -> None:
        """`built_at` has the line that built each sampler."""
        self._clock, self._bus, self._built_at = clock, bus, built_at
        self._origins = origins.SampleOrigins()
        self._by_dataloader: IdentityMap[Any, SampleLedger] = IdentityMap()
        self._datasets: IdentityMap[SampleLedger, weakref.ref[Any] | None] = IdentityMap()
        self._published = 0
        self._open: collections.deque[Iteration] = collections.deque(maxlen=MAX_OPEN)
        self._recent = RecentBatches()

    def begin(self, iterator: Any, dataloader: Any, loader: Loader) -> Iteration:
        if not self._recent.is_published:
            self._recent.is_published = True
            self._bus.publish(self._recent)
        for earlier_iteration in list(self._open):
            if earlier_iteration.closed or earlier_iteration.iterator() is None:
                self.close(earlier_iteration)
                self._open.remove(earlier_iteration)
        self.count_all()
        dataset, index_sampler = dataloader.dataset, dataloader._index_sampler
        size = None if loader.iterable else origins.length(dataset)
        setup = None if loader.iterable else samplers.describe(index_sampler, size, self._built_at)
        held = weakref.ref(dataset) if type(dataset).__weakrefoffset__ else None
        ledger = self._by_dataloader.get(dataloader)
        if ledger is None and loader.ledger is not None and not (setup and setup.selects):
            # A dataloader that is rebuilt for each epoch goes on with its ledger, unless it may select other samples.
            earlier = self._datasets.get(loader.ledger)
            ledger = loader.ledger if earlier is not None and earlier() is dataset else None
        if ledger is None or (ledger.size, ledger.sampler) != (size, setup):
            ledger = SampleLedger(size, setup, underlying=0 if loader.iterable else origins.underlying_size(dataset))
            self._datasets.set(ledger, held)
        loader.ledger = self._by_dataloader.set(dataloader, ledger)
        if loader.iterable:  # Only copies of a stream can repeat each other, and reading its samples takes time.
            counted = loader.passes <= COUNTED_EPOCHS and not ledger.epochs and (loader.workers > 1 or has_ranks())
        else:
            counted = ledger.epochs < COUNTED_EPOCHS
        expected = None if loader.iterable else samplers.batches(index_sampler)
        loader.batches = expected
        epoch = SampleCounts() if counted and self._published < MAX_FACTS else None
        iteration = Iteration(
            loader, ledger, weakref.ref(iterator), held, self._clock.step, expected, epoch, Epoch(loader)
        )
        if counted and loader.iterable and loader.workers > 1:
            iteration.workers = [SampleCounts() for _ in range(loader.workers)]
        self._open.append(iteration)
        return iteration

    def deliver(self, iteration: Iteration, batch: object, traced: bool) -> None:
        """Note what the iterator has returned. `batch` is FAILED at the end, and if the dataset has raised."""
        ledger = iteration.ledger
        if batch is FAILED:
            # `check` ends an epoch early, and then the sampler has more. A stream's sampler never ends.
            if ledger.sampler is None or (iteration.exhausted and not iteration.drawn):
                self.close(iteration, finished=True)
            elif iteration.drawn:
                iteration.drawn.popleft()
                iteration.epoch = None
            return
        iteration.delivered += 1
        indices = iteration.drawn.popleft() if iteration.drawn else None
        self._recent.add(iteration.timing, self._clock.step, iteration.delivered, indices)
        if ledger.sampler is None:
            if iteration.epoch is not None:
                _count_digests(iteration, iteration.epoch, batch)
            return
        ledger.latest = ()
        if indices is None:
            iteration.epoch = None
            return
        if iteration.delivered == 1:
            iteration.first_batch = hash(tuple(indices))
        if traced:
            self._resolve(iteration)
        iteration.waiting += indices
        if traced:
            ledger.latest = self._resolve(iteration)
        if iteration.delivered == iteration.expected and self._clock.step > iteration.first_step:
            self.close(iteration, finished=True)
        elif len(iteration.waiting) >= MAX_WAITING:
            self._count(iteration)

    def close(self, iteration: Iteration, *, finished: bool = False) -> None:
        if iteration.closed:
            return
        self._count(iteration)
        iteration.closed, loader, ledger = True, iteration.loader, iteration.ledger
        if self._clock.step == iteration.first_step or not iteration.delivered:
            return
        finished |= iteration.delivered == iteration.expected
        if finished:
            ledger.epochs += 1
        else:
            ledger.restarts, ledger.longest = ledger.restarts + 1, max(ledger.longest, iteration.delivered)
        number = ledger.epochs if finished else ledger.restarts
        if not loader.trains or self._published >= MAX_FACTS or (number > COUNTED_EPOCHS and number & (number - 1)):
            return
        self._published += 1
        fact = EpochEnded(loader, ledger, finished, torch.distributed.get_rank() if has_ranks() else 0)
        if finished and iteration.epoch is not None:
            dataset = getattr(iteration.iterator(), "_dataset", iteration.dataset and iteration.dataset())
            identity = origins.identity(dataset) if has_ranks() and not loader.iterable else DatasetIdentity()
            fact.samples = RankEpoch(iteration.epoch, ledger.size, iteration.first_batch, identity)
            fact.workers = iteration.workers
        self._bus.publish(fact)
        if fact.samples is not None and not has_ranks():
            self._bus.publish(EpochCounted(loader, ledger, [fact.samples]))

    @on(End)
    def count_all(self, _: End | None = None) -> None:
        """Bring every ledger up to date."""
        for iteration in self._open:
            self._count(iteration)

    def _resolve(self, iteration: Iteration) -> list[int]:
        """Return the origins of the indices that have come since the last call."""
        indices, iteration.resolved = iteration.waiting[iteration.resolved :], len(iteration.waiting)
        ledger = iteration.ledger
        if ledger.epochs >= COUNTED_EPOCHS and ledger.sampler is not None and not ledger.sampler.selects:
            return []  # Further epochs have the same samples.
        found = self._origins.of(iteration.dataset(), indices) if iteration.dataset is not None else []
        iteration.waiting_origins += found
        return found

    def _count(self, iteration: Iteration) -> None:
        if not (iteration.waiting or iteration.untrained):
            return
        self._resolve(iteration)
        ledger, indices, found = iteration.ledger, iteration.waiting, iteration.waiting_origins
        iteration.waiting, iteration.waiting_origins, iteration.resolved = [], [], 0
        if iteration.epoch is not None:
            iteration.epoch.add(indices)
        if self._clock.step == iteration.first_step:
            counts = iteration.untrained = iteration.untrained or (SampleCounts(), SampleCounts())
        else:
            counts = (ledger.trained, ledger.origins)
            for whole, earlier in zip(counts, iteration.untrained or (), strict=False):
                whole.merge(earlier)
            iteration.untrained = None
        counts[0].add(indices)
        counts[1].add(found)


def _count_digests(iteration: Iteration, epoch: SampleCounts, batch: object) -> None:
    """Count the rows of a stream's batch. Workers deliver in turn for as long as all of them have samples left."""
    with values.unobserved():
        tensors = [t for t in module_inspection.tensors_of(batch) if statistics.is_plain(t) and t.is_cpu and t.dim()]
        if not tensors or len(tensors[0]) > MAX_ROWS or iteration.delivered > MAX_DIGESTED:
            iteration.epoch = None
            return
        parts = [statistics.digests(statistics.rows(each)) for each in tensors if len(each) == len(tensors[0])]
    digests = list(map(hash, zip(*parts, strict=True)))
    epoch.add(digests)
    if iteration.delivered == 1:
        iteration.first_batch = hash(tuple(digests))
    if iteration.workers:
        iteration.workers[(iteration.delivered - 1) % len(iteration.workers)].add(digests)
