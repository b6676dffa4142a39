"""The logic that the Lightning and Trainer callbacks share: watch one training, and pass its results to a logger."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable
from typing import Any

import torch  # noqa: F401  torch comes first, because under `gradsleuth run` importing it also imports the watcher.

from gradsleuth.api.watch import Watch, watch
from gradsleuth.capture.core.boundary import ErrorBoundary
from gradsleuth.facts.findings import Finding
from gradsleuth.reports import dashboard
from gradsleuth.watcher import process
from gradsleuth.watcher.watcher import Watcher

Send = Callable[[dict[str, float], dict[str, str]], None]
"""A function that logs figures and texts, each by its tag."""


class CallbackWatch:
    """Opens a `watch()` block for the length of a training, unless the process is watched already."""

    def __init__(self, select: str | Iterable[str], ignore: str | Iterable[str], deep: bool, quiet: bool) -> None:
        select, ignore = ((names,) if isinstance(names, str) else tuple(names) for names in (select, ignore))
        watch(select=select, ignore=ignore)  # An unknown rule is refused now, not when the training starts.
        self._options = (select, ignore, deep, quiet)
        self.findings: list[Finding] = []
        self._block: Watch | None = None
        self._watcher: Watcher | None = None
        self._logger: Callable[[bool], object] | None = None
        self._logged = dashboard.FindingLog()

    def __reduce__(self) -> tuple[Any, ...]:
        """Copy only the options, so that a copy, such as a spawned process gets, starts idle."""
        return CallbackWatch, self._options

    def begin(self, send: Send, *, main: bool) -> None:
        """Start to watch. Only the `main` rank prints, and logs through `send`."""
        select, ignore, deep, quiet = self._options
        if self._watcher is None:
            if process.current() is None:
                self._block = watch(select=select, ignore=ignore, deep=deep, quiet=quiet or not main)
                self._block.__enter__()
            self._watcher, self._logged, self.findings = process.current(), dashboard.FindingLog(), []
        if main and self._watcher is not None:
            boundary = ErrorBoundary("logging", self._watcher.note_error)
            self._logger = functools.partial(boundary.run, self._log, self._watcher, send)

    def log(self, *, figures: bool) -> None:
        """Send the findings that are new or withdrawn and, if `figures` is set, the latest health figures."""
        if self._watcher is None:
            return
        self.findings = sorted(self._watcher.writer.process.findings.values(), key=lambda f: (f.severity.rank, f.step))
        if self._logger is not None:
            self._logger(figures)

    def end(self, error: BaseException | None = None) -> None:
        block, self._block = self._block, None
        try:
            if block is not None:
                block.__exit__(None if error is None else type(error), error, None)
            self.log(figures=True)
        finally:
            self._watcher = self._logger = None

    def _log(self, watcher: Watcher, send: Send, with_figures: bool) -> None:
        texts = self._logged.texts(self.findings, os.getcwd())
        if with_figures or texts:
            health = watcher.take_health() if with_figures else {}
            send(
                dashboard.counts(self.findings) | {dashboard.PREFIX + name: each for name, each in health.items()},
                texts,
            )
