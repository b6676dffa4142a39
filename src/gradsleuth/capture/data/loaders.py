"""Data loaders: their passes and batches, their workers' random streams, and datasets that change when read."""

from __future__ import annotations

import contextlib
import functools
import marshal
import mmap
import weakref
from dataclasses import dataclass, field
from typing import Any

from torch.utils import data
from torch.utils.data import dataloader

from gradsleuth.capture.control.bus import EventBus
from gradsleuth.capture.control.instrumentation import Instrumentation
from gradsleuth.capture.control.stopwatch import Stopwatch
from gradsleuth.capture.core import generators, internals, module_inspection, values
from gradsleuth.capture.core.boundary import ErrorBoundary
from gradsleuth.capture.core.frames import construction_site, definition, user_site
from gradsleuth.capture.core.identity import IdentityMap
from gradsleuth.capture.core.patches import FAILED, Leave, Patches, observed
from gradsleuth.capture.core.step_clock import StepClock
from gradsleuth.capture.data import datasets
from gradsleuth.facts.batches import DatasetChanged, GeneratorStates, Loader, WorkersStarted
from gradsleuth.facts.subjects import Site

PASSES = 3  # Over one dataset, whose first batch is examined.
RESTARTS = 8
SLOT_BYTES = 4096  # For one worker's report.
MAX_GENERATORS = 8  # In one report.


@dataclass
class Delivery:
    step: int = -1
    loader: Loader | None = None
    companion: Loader | None = None
    sizes: list[tuple[int, int]] = field(default_factory=list)
    """The rows and the elements of each tensor."""
    graphs: int = 0


@dataclass
class _Pass:
    loader: Loader
    board: mmap.mmap | None = None
    """Memory that forked workers share with us, to report in."""
    delivered: int = 0


class Loaders:
    def __init__(
        self,
        clock: StepClock,
        bus: EventBus,
        instrumentation: Instrumentation,
        stopwatch: Stopwatch,
        boundary: ErrorBoundary,
    ) -> None:
        self._clock, self._bus, self._instrumentation, self._stopwatch = clock, bus, instrumentation, stopwatch
        self._boundary = boundary
        self._loaders: IdentityMap[Any, Loader] = IdentityMap()
        self._built: dict[tuple[Site | None, int], Loader] = {}
        self._passes: IdentityMap[Any, _Pass] = IdentityMap()
        self._starting: _Pass | None = None
        self._latest = Delivery()

    def install(self, patches: Patches) -> None:
        patches.observe(data.DataLoader, "__init__", self._building)
        if not internals.offered("loaders", patches.boundary):
            return
        patches.observe(dataloader._BaseDataLoaderIter, "__init__", self._iterating)
        patches.observe(dataloader._BaseDataLoaderIter, "_reset", self._restarting)
        patches.observe(dataloader._BaseDataLoaderIter, "__next__", self._delivering)
        patches.observe(dataloader._DatasetKind, "create_fetcher", lambda args, kwargs: self._watch_first_fetch)

    def latest(self, step: int) -> Delivery:
        """From a loader in mid-pass, during this step."""
        return self._latest if self._latest.step == step else Delivery()

    def _building(self, args: list[Any], _: dict[str, Any]) -> Leave:
        def leave(result: object) -> None:
            if result is not FAILED:
                self.describe(args[0], construction_site(args[0]))

        return leave

    def describe(self, loader: Any, site: Site | None = None) -> Loader:
        """One that is built anew for each epoch, on the same line and dataset, is the same loader."""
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
            if len(self._built) > 64:
                self._built.clear()
            fact = self._loaders.set(loader, self._built.setdefault((site, id(dataset)), fact))
        return fact

    def _iterating(self, args: list[Any], _: dict[str, Any]) -> None:
        loader = self.describe(args[1])
        self._starting = started = self._passes.set(args[0], _Pass(loader))
        loader.passes, loader.iterated_at = loader.passes + 1, user_site()
        if loader.passes - loader.finished_passes == RESTARTS and not loader.iterable:
            with contextlib.suppress(TypeError, NotImplementedError):  # A sampler need not have a length.
                loader.batches = len(args[1])
        if loader.workers and loader.passes <= PASSES and not loader.iterable:
            started.board = mmap.mmap(-1, loader.workers * SLOT_BYTES)

    def _restarting(self, args: list[Any], _: dict[str, Any]) -> None:
        known = self._passes.get(args[0])
        if known is not None and known.delivered:
            known.loader.passes, known.delivered = known.loader.passes + 1, 0

    def _delivering(self, args: list[Any], _: dict[str, Any]) -> Leave | None:
        known = self._passes.get(args[0])
        if known is None or not self._clock.on_training_thread():
            return None
        timed = self._stopwatch.loading(known.loader, first=not known.delivered) if self._stopwatch.running else None

        def leave(result: object) -> None:
            if timed is not None:
                timed(result)
            loader = known.loader
            if result is FAILED:
                loader.finished_passes += 1
                self._latest = Delivery()
                return
            known.delivered, loader.delivered = known.delivered + 1, loader.delivered + 1
            if known.board is not None and known.delivered == loader.workers:
                self._read_board(known, known.board)
            if self._instrumentation.active:
                with values.unobserved():
                    tensors = [
                        t for t in module_inspection.tensors_of(result) if values.has_plain_storage(t) and t.dim()
                    ]
                    sizes = [(len(tensor), tensor.numel()) for tensor in tensors]
                earlier = self.latest(self._clock.step)
                other = earlier.loader if earlier.loader is not loader else None
                self._latest = Delivery(self._clock.step, loader, other, sizes + (earlier.sizes[-4:] if other else []))
                self._latest.graphs = module_inspection.graphs_in(result)

        return leave

    def _watch_first_fetch(self, fetcher: Any) -> None:
        started, self._starting = self._starting, None
        if started is None or fetcher is FAILED or started.loader.iterable or started.loader.passes > PASSES:
            return
        worker = data.get_worker_info()

        def enter(args: list[Any], kwargs: dict[str, Any]) -> Leave | None:
            del args[0].fetch
            if worker is None:
                return self._compare_dataset(started.loader, args[0].dataset)
            return None if started.board is None else _report_streams(started.board, worker.id, args[0].dataset)

        # Through a proxy, or the fetcher would keep itself and its dataset alive.
        fetcher.fetch = functools.partial(observed(type(fetcher).fetch, enter, self._boundary), weakref.proxy(fetcher))

    def _compare_dataset(self, loader: Loader, dataset: object) -> Leave:
        before = datasets.checksums(dataset)

        def leave(_: object) -> None:
            after = datasets.checksums(dataset) if before else {}
            changed = next((key[0] for key, checksum in before.items() if after.get(key, checksum) != checksum), None)
            if changed is not None and self._clock.on_training_thread():
                self._bus.publish(DatasetChanged(loader, changed))

        return leave

    def _read_board(self, known: _Pass, board: mmap.mmap) -> None:
        known.board = None
        slots = [board[start : start + SLOT_BYTES] for start in range(0, len(board), SLOT_BYTES)]
        reports = [marshal.loads(slot[1:]) for slot in slots if slot[0]]
        streams = [{name: GeneratorStates(before, after) for name, before, after, _ in report} for report in reports]
        made_at = {name: Site(*site) if site else None for report in reports for name, _, _, site in report}
        self._bus.publish(WorkersStarted(known.loader, streams, made_at))


def _report_streams(board: mmap.mmap, worker: int, dataset: object) -> Leave:
    """Runs in a worker."""
    found = list(datasets.random_generators(dataset).items())[:MAX_GENERATORS]
    before = [generators.digest(generator) for _, (generator, _) in found]

    def leave(_: object) -> None:
        report = [
            (name, old, generators.digest(generator), site and tuple(site))
            for (name, (generator, site)), old in zip(found, before, strict=True)
        ]
        payload, start = marshal.dumps(report), worker * SLOT_BYTES
        if len(payload) < SLOT_BYTES:
            board[start + 1 : start + 1 + len(payload)] = payload
            board[start] = 1  # Last, so that half a report is never read.

    return leave
