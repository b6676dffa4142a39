"""Observe dataloaders: epochs, samplers and batches, workers' generators, and datasets that change when read."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.utils import data
from torch.utils.data import dataloader

from gradsleuth._weak import removed_with
from gradsleuth.capture.control.bus import BusStage, EventBus
from gradsleuth.capture.control.instrumentation import Instrumentation
from gradsleuth.capture.control.stopwatch import Stopwatch
from gradsleuth.capture.core import internals, module_inspection, statistics, values
from gradsleuth.capture.core.boundary import ErrorBoundary
from gradsleuth.capture.core.frames import construction_site, definition, user_site
from gradsleuth.capture.core.identity import IdentityMap
from gradsleuth.capture.core.patches import FAILED, Leave, Patches
from gradsleuth.capture.core.step_clock import StepClock
from gradsleuth.capture.data import datasets, samplers, workers
from gradsleuth.capture.data.ledgers import Iteration, Ledgers
from gradsleuth.facts.components import Component
from gradsleuth.facts.data.batches import DatasetChanged, Loader
from gradsleuth.facts.ranks import SamplerStarted
from gradsleuth.facts.subjects import Site

EXAMINED_EPOCHS = 3  # The first batch is examined in this many epochs of each dataloader.
MAX_LABELS = 1 << 16  # The labels of a longer batch are not copied.


@dataclass
class Delivery:
    """The latest batch that a dataloader has yielded."""

    step: int = -1
    loader: Loader | None = None
    other_loader: Loader | None = None
    sizes: list[tuple[int, int]] = field(default_factory=list)
    """The numbers of rows and of elements in each tensor."""
    graphs: int = 0
    labels: list[Tensor] = field(default_factory=list)
    """Copies of the tensors that have one number for each sample, and so may be its label."""


@dataclass
class _Epoch:
    loader: Loader
    reports: workers.WorkerReports | None = None
    delivered: int = 0
    iteration: Iteration | None = None


@dataclass(eq=False)
class Loaders:
    _clock: StepClock
    _bus: EventBus
    _instrumentation: Instrumentation
    _stopwatch: Stopwatch
    _boundary: ErrorBoundary
    _loaders: IdentityMap[Any, Loader] = field(default_factory=IdentityMap)
    _by_line_and_dataset: dict[tuple[Site | None, int], tuple[Loader, object]] = field(default_factory=dict)
    """Each entry holds the weak reference that removes it, since a new dataset may get a freed one's `id`."""
    _epochs: IdentityMap[Any, _Epoch] = field(default_factory=IdentityMap)
    _samplers_built_at: IdentityMap[Any, Site | None] = field(default_factory=IdentityMap)
    _files: set[Path] = field(default_factory=set)
    """The files of the workers' reports that have not been read."""
    _starting: _Epoch | None = None
    _latest: Delivery = field(default_factory=Delivery)
    _digest: int | None = None
    repeated_size: tuple[int, int] | None = None
    """The numbers of rows and of elements in a model's input, for as long as that input stays the same."""

    def __post_init__(self) -> None:
        self._ledgers = Ledgers(self._clock, self._bus, self._samplers_built_at)
        self._counting = self._boundary.sibling(Component.LOADERS.value)
        self._bus.subscribe(BusStage.SAMPLING, self._ledgers, self._counting)

    def install(self, patches: Patches) -> None:
        patches.observe_return(data.DataLoader, "__init__", self._after_init)
        patches.observe(data.DataLoader, "__iter__", self._on_iter)
        for sampler in samplers.STANDARD:
            patches.observe(sampler, "__init__", self._on_sampler_init)
        if not internals.is_available("loaders", patches.boundary):
            return
        patches.on_undo(self._remove_files)
        patches.observe(dataloader._BaseDataLoaderIter, "__init__", self._on_iterator_init)
        patches.observe(dataloader._BaseDataLoaderIter, "_reset", self._on_reset)
        patches.observe(dataloader._BaseDataLoaderIter, "_next_index", self._on_next_index)
        patches.observe(dataloader._BaseDataLoaderIter, "__next__", self._on_next)
        patches.observe(dataloader._DatasetKind, "create_fetcher", lambda args, kwargs: self._watch_first_fetch)

    def latest(self, step: int) -> Delivery:
        """Return the latest delivery, or an empty one unless it came during `step` and its epoch is still running."""
        return self._latest if self._latest.step == step else Delivery()

    def _after_init(self, args: list[Any], _: dict[str, Any]) -> None:
        self._describe(args[0], construction_site(args[0]))

    def _on_sampler_init(self, args: list[Any], _: dict[str, Any]) -> None:
        self._samplers_built_at.set(args[0], construction_site(args[0]))

    def _on_iter(self, args: list[Any], _: dict[str, Any]) -> None:
        """Publish the start of each epoch whose order comes from a `DistributedSampler`."""
        loader = vars(args[0])
        sampler = getattr(loader.get("batch_sampler"), "sampler", loader.get("sampler"))
        if not isinstance(sampler, data.DistributedSampler) or not self._clock.on_training_thread():
            return
        state = vars(sampler)
        order = tuple(state.get(name) for name in ("seed", "epoch", "total_size"))
        # A subclass may shuffle by other means, and so may a batch sampler of the program's own.
        is_standard = (
            type(sampler).__iter__ is data.DistributedSampler.__iter__
            and type(loader.get("batch_sampler")).__module__.startswith(("torch.", "builtins"))
            and all(type(part) is int for part in order)
        )
        numbers = tuple(int(part or 0) for part in order) if is_standard and state.get("shuffle") else None
        fact, built_at = self._describe(args[0]), self._samplers_built_at.get(sampler)
        self._bus.publish(SamplerStarted(fact, user_site(), built_at, numbers, state.get("num_replicas", 1)))

    def _describe(self, loader: Any, site: Site | None = None) -> Loader:
        """Return the `Loader` for `loader`. Dataloaders that one line builds on one dataset count as the same."""
        fact = self._loaders.get(loader)
        if fact is None:
            dataset, sampler = loader.dataset, getattr(loader.batch_sampler, "sampler", loader.sampler)
            iterable = isinstance(dataset, data.IterableDataset)
            inner = dataset.dataset if type(dataset) is data.Subset else dataset
            fetch = getattr(type(inner), "__iter__" if iterable else "__getitem__", None)
            fact = Loader(
                site,
                loader.num_workers,
                isinstance(sampler, data.RandomSampler | data.SubsetRandomSampler | data.WeightedRandomSampler),
                getattr(sampler, "generator", None) is not None,
                iterable,
                type(inner).__name__,
                definition(fetch) if fetch is not None else None,
                definition(loader.worker_init_fn) if loader.worker_init_fn is not None else None,
            )
            if len(self._by_line_and_dataset) > 64:
                self._by_line_and_dataset.clear()
            known, key = self._by_line_and_dataset, (site, id(dataset))
            link = removed_with(dataset, known, key) if type(dataset).__weakrefoffset__ else None
            fact = self._loaders.set(loader, known.setdefault(key, (fact, link))[0])
        return fact

    def _on_iterator_init(self, args: list[Any], _: dict[str, Any]) -> Leave | None:
        loader = self._describe(args[1])
        self._starting = epoch = self._epochs.set(args[0], _Epoch(loader))
        loader.passes, loader.iterated_at = loader.passes + 1, user_site()
        self._begin_iteration(epoch, args[0], args[1])
        if loader.passes == 1:
            loader.stored = datasets.lengths(args[1].dataset)
        if not loader.workers or loader.passes > EXAMINED_EPOCHS or loader.iterable:
            return None
        return functools.partial(
            self._counting.run, self._ask_for_reports, epoch, args[0], args[1].multiprocessing_context
        )

    def _ask_for_reports(self, epoch: _Epoch, iterator: Any, context: Any, result: object) -> None:
        """Call this just before the workers start."""
        if result is not FAILED:
            epoch.reports = workers.WorkerReports(epoch.loader, context, self._files)
            iterator._dataset_kind = epoch.reports.carried_by(iterator._dataset_kind)

    def _remove_files(self) -> None:
        while self._files:
            self._files.pop().unlink(missing_ok=True)

    def _on_reset(self, args: list[Any], _: dict[str, Any]) -> None:
        epoch = self._epochs.get(args[0])
        if epoch is not None and epoch.delivered:
            epoch.loader.passes, epoch.delivered = epoch.loader.passes + 1, 0
            self._begin_iteration(epoch, args[0], args[1])
        elif epoch is not None and epoch.iteration is not None:
            epoch.iteration.forget_indices()

    def _begin_iteration(self, epoch: _Epoch, iterator: Any, loader: Any) -> None:
        earlier, epoch.iteration = epoch.iteration, None
        if self._clock.on_training_thread():
            if earlier is not None:  # Persistent workers keep their iterator from one epoch to the next.
                self._counting.run(self._ledgers.close, earlier)
            epoch.iteration = self._counting.run(self._ledgers.begin, iterator, loader, epoch.loader)

    def _on_next_index(self, args: list[Any], _: dict[str, Any]) -> Leave | None:
        epoch = self._epochs.get(args[0])
        if epoch is None or epoch.iteration is None:
            return None
        return functools.partial(self._counting.run, epoch.iteration.note_indices)

    def _on_next(self, args: list[Any], _: dict[str, Any]) -> Leave | None:
        epoch = self._epochs.get(args[0])
        if epoch is None:
            return None
        if not self._clock.on_training_thread():
            epoch.iteration = None  # The ledger would lack the batches that this thread takes.
            return None
        timed = self._stopwatch.loading(epoch.loader, first=not epoch.delivered) if self._stopwatch.running else None

        def leave(result: object) -> None:
            if timed is not None:
                timed(result)
            loader = epoch.loader
            if epoch.iteration is not None:
                self._counting.run(self._ledgers.deliver, epoch.iteration, result, self._instrumentation.active)
            if result is FAILED:
                loader.finished_passes += 1
                self._latest = Delivery()
                return
            epoch.delivered, loader.delivered = epoch.delivered + 1, loader.delivered + 1
            if epoch.reports is not None and epoch.delivered == loader.workers:
                reports, epoch.reports = epoch.reports, None
                self._bus.publish(reports.read())
            if self._instrumentation.active:
                with values.unobserved():
                    tensors = module_inspection.tensors_of(result)
                    sizes = [(len(t), t.numel()) for t in tensors if values.has_plain_storage(t) and t.dim()]
                    if self.repeated_size in sizes:
                        self._note_change(loader, tensors)
                    small = (t for t in tensors if statistics.is_plain(t) and t.is_cpu and t.dim())
                    labels = [t.clone() for t in small if t is not tensors[0] and t.numel() == len(t) <= MAX_LABELS]
                earlier = self.latest(self._clock.step)
                other = earlier.loader if earlier.loader is not loader else None
                self._latest = Delivery(self._clock.step, loader, other, sizes + (earlier.sizes[-4:] if other else []))
                self._latest.graphs, self._latest.labels = module_inspection.graphs_in(result), labels

        return leave

    def _note_change(self, loader: Loader, tensors: list[Tensor]) -> None:
        """Find out whether the dataloader itself repeats the batch that the model gets again and again."""
        alike = (t for t in tensors if statistics.is_plain(t) and t.dim() and (len(t), t.numel()) == self.repeated_size)
        digest = hash(tuple(statistics.digests(statistics.rows(tensor)) for tensor in alike))
        loader.changes, self._digest = loader.changes + (digest != self._digest), digest

    def _watch_first_fetch(self, fetcher: Any) -> None:
        epoch, self._starting = self._starting, None
        if epoch is None or fetcher is FAILED or epoch.loader.iterable or epoch.loader.passes > EXAMINED_EPOCHS:
            return
        worker = data.get_worker_info()

        def enter(args: list[Any], kwargs: dict[str, Any]) -> Leave | None:
            if worker is None:
                return self._compare_dataset(epoch.loader, args[0].dataset)
            return None if epoch.reports is None else workers.report_generators(epoch.reports.memory, args[0].dataset)

        workers.observe_first_fetch(fetcher, enter, self._boundary)

    def _compare_dataset(self, loader: Loader, dataset: object) -> Leave:
        before = datasets.checksums(dataset)

        def leave(_: object) -> None:
            after = datasets.checksums(dataset) if before else {}
            changed = next((key[0] for key, checksum in before.items() if after.get(key, checksum) != checksum), None)
            if changed is not None and self._clock.on_training_thread():
                self._bus.publish(DatasetChanged(loader, changed))

        return leave
