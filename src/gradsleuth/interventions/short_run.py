"""Keep the watched copy of the program short: end its epochs early, and stop it once it has evaluated and saved."""

from __future__ import annotations

import time
from typing import Any

import torch
from torch.utils.data.dataloader import _BaseDataLoaderIter

from gradsleuth.capture.core import values
from gradsleuth.capture.core.boundary import ErrorBoundary
from gradsleuth.capture.core.identity import IdentityMap
from gradsleuth.capture.core.patches import Patches, disguise
from gradsleuth.interventions import eager
from gradsleuth.watcher import process

STEPS = 640  # A quick program runs as it is for this many steps, which is as long as model calls are traced.
SECONDS = 12.0  # A slower one runs for this long after its first step,
MIN_STEPS = 12  # and for at least this many steps, which is the most that a rule needs.
DISTRIBUTED_STEPS = 64  # Ranks must all cut at the same step, so their clocks cannot decide.
BATCHES = 3  # After that, a dataloader gives this many more batches.
LAST_STEPS = 8  # The program is stopped this many steps later, by when it is in its next epoch.


class ShortRun:
    def __init__(self) -> None:
        self._steps, self._started = 0, 0.0
        self._cut_at: int | None = None
        self._given: IdentityMap[object, int] = IdentityMap()

    def install(self, patches: Patches) -> None:
        original = _BaseDataLoaderIter.__next__

        def next_batch(iterator: Any) -> Any:
            if self._cut_at is not None and self._given.set(iterator, (self._given.get(iterator) or 0) + 1) > BATCHES:
                self._given.pop(iterator)  # A loader with persistent workers uses the same iterator again.
                raise StopIteration
            return original(iterator)

        disguise(next_batch)
        patches.replace(_BaseDataLoaderIter, "__next__", next_batch)
        patches.observe(torch.autograd, "_engine_run_backward", self._before_backward)

    def _before_backward(self, _: list[Any], kwargs: dict[str, Any]) -> None:
        watcher = process.current()
        if not kwargs.get("accumulate_grad") or values.in_backward() or watcher is None:
            return
        if self._cut_at is None and self._is_long():
            self._cut_at = self._steps
            watcher.cut_short()
        if self._cut_at is not None and self._steps >= self._cut_at + LAST_STEPS:
            raise SystemExit(0)
        self._steps, self._started = self._steps + 1, self._started or time.monotonic()

    def _is_long(self) -> bool:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            return self._steps >= DISTRIBUTED_STEPS
        return self._steps >= STEPS or (self._steps >= MIN_STEPS and time.monotonic() - self._started > SECONDS)


def start(encoded_settings: str) -> None:
    """Call this in a copy of the program, once it has imported torch. The watcher's patches lie on top of ours."""

    def note_error(part: str, error: Exception) -> None:
        if (watcher := process.current()) is not None:
            watcher.note_error(part, error)

    patches = Patches(ErrorBoundary("short run", note_error))
    eager.install(patches)
    ShortRun().install(patches)
    process.start(encoded_settings)
