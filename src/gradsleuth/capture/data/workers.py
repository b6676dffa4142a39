"""Have each of a dataloader's workers report its random generators, before and after its first batch.

A forked worker inherits our patches and the memory to write to. Any other is a new Python, which gets both on its way
in, as it unpickles its arguments.
"""

from __future__ import annotations

import functools
import marshal
import mmap
import multiprocessing
import operator
import runpy
import tempfile
import weakref
from pathlib import Path
from typing import Any

from torch.utils import data
from torch.utils.data import dataloader

from gradsleuth.capture.core import generators
from gradsleuth.capture.core.boundary import ErrorBoundary
from gradsleuth.capture.core.patches import FAILED, Enter, Leave, Patches, observed
from gradsleuth.capture.data import datasets
from gradsleuth.facts.data.batches import GeneratorStates, Loader, WorkersStarted
from gradsleuth.facts.subjects import Site

SLOT_BYTES = 4096  # Each worker has this much shared memory for its report.
MAX_GENERATORS = 8  # A worker reports on at most this many generators.

_REPORTED, _FAILED = 1, 2
_WORKER_SCRIPT = str(Path(__file__).parents[2] / "inject" / "gradsleuth_worker.py")


class WorkerReports:
    """The shared memory for the reports of one epoch."""

    def __init__(self, loader: Loader, context: Any, files: set[Path]) -> None:
        """`context` is the dataloader's `multiprocessing_context`. Our file is in `files` for as long as it exists."""
        self._loader, self._files, size = loader, files, loader.workers * SLOT_BYTES
        self._path = ""
        method = (context or multiprocessing).get_start_method(allow_none=True)  # Otherwise it could not be set later.
        if (method or multiprocessing.get_all_start_methods()[0]) == "fork":
            self.memory = mmap.mmap(-1, size)
            return
        descriptor, self._path = tempfile.mkstemp(prefix="gradsleuth-workers-")
        files.add(Path(self._path))
        with open(descriptor, "r+b") as file:
            file.write(bytes(size))  # Writing to a mapped hole in a file would crash on a full disk.
            file.flush()
            self.memory = mmap.mmap(descriptor, size)

    def carried_by(self, number: int) -> int:
        """Return `number` in a form that makes a worker report here, if the worker is given it in a pickle."""
        if not self._path:
            return number
        carrier = _Carrier(number)
        carrier.path = self._path
        return carrier

    def read(self) -> WorkersStarted:
        if (path := Path(self._path)) in self._files:
            self._files.remove(path)
            path.unlink(missing_ok=True)
        slots = [self.memory[start : start + SLOT_BYTES] for start in range(0, len(self.memory), SLOT_BYTES)]
        reports = [marshal.loads(slot[1:]) for slot in slots if slot[0] == _REPORTED]
        states = [{name: GeneratorStates(before, after) for name, before, after, _ in report} for report in reports]
        made_at = {name: Site(*site) if site else None for report in reports for name, _, _, site in report}
        failure = next((marshal.loads(slot[1:]) for slot in slots if slot[0] == _FAILED), "")
        return WorkersStarted(self._loader, states, made_at, failure)


class _Carrier(int):
    """This unpickles as a plain number. The pickle names only the standard library, since a worker may not find us."""

    path: str

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((int(self), _Start(self.path)), 0)


class _Start:
    def __init__(self, path: str) -> None:
        self._path = path

    def __reduce__(self) -> tuple[Any, ...]:
        return runpy.run_path, (_WORKER_SCRIPT, {"REPORTS": self._path}, "gradsleuth_worker")


def start_in_new_python(path: str) -> None:
    """Call this in a worker that was not forked. `path` is that of its parent's `WorkerReports`."""
    with open(path, "r+b") as file:
        memory = mmap.mmap(file.fileno(), 0)
    boundary = ErrorBoundary("workers", lambda _, error: _write(memory, _FAILED, f"{type(error).__name__}: {error}"))

    def watch(fetcher: Any) -> None:
        if fetcher is not FAILED:
            observe_first_fetch(fetcher, lambda args, _: report_generators(memory, args[0].dataset), boundary)

    Patches(boundary).observe(dataloader._DatasetKind, "create_fetcher", lambda args, kwargs: watch)


def observe_first_fetch(fetcher: Any, enter: Enter, boundary: ErrorBoundary) -> None:
    def once(args: list[Any], kwargs: dict[str, Any]) -> Leave | None:
        del args[0].fetch
        return enter(args, kwargs)

    # Without the proxy, the fetcher would keep itself and its dataset alive.
    fetcher.fetch = functools.partial(observed(type(fetcher).fetch, once, boundary), weakref.proxy(fetcher))


def report_generators(memory: mmap.mmap, dataset: object) -> Leave:
    """In a worker, write the states of the generators before and after its first batch to the shared memory."""
    found = list(datasets.random_generators(dataset).items())[:MAX_GENERATORS]
    before = [generators.digest(generator) for _, (generator, _) in found]

    def leave(_: object) -> None:
        report = [
            (name, old, generators.digest(generator), site and tuple(site))
            for (name, (generator, site)), old in zip(found, before, strict=True)
        ]
        _write(memory, _REPORTED, report)

    return leave


def _write(memory: mmap.mmap, flag: int, content: Any) -> None:
    worker, payload = data.get_worker_info(), marshal.dumps(content)
    if worker is not None and len(payload) < SLOT_BYTES:
        start = worker.id * SLOT_BYTES
        memory[start + 1 : start + 1 + len(payload)] = payload
        memory[start] = flag  # The flag is set last, so that half a report is never read.
