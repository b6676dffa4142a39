"""What both callbacks do: watch one training, unless it is watched already, and gather news for a logger."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch  # noqa: F401  First: under `gradsleuth run`, importing it imports the watcher.

from gradsleuth.api.watch import Watch, watch
from gradsleuth.capture.core.boundary import ErrorBoundary
from gradsleuth.facts.findings import Finding, Severity
from gradsleuth.reports import text
from gradsleuth.watcher import process
from gradsleuth.watcher.watcher import Watcher

PREFIX = "gradsleuth/"

Send = Callable[[dict[str, float], dict[str, str]], None]
"""Takes figures and texts, each by its tag."""


class CallbackWatch:
    def __init__(self, select: str | Iterable[str], ignore: str | Iterable[str], deep: bool, quiet: bool) -> None:
        select, ignore = ((names,) if isinstance(names, str) else tuple(names) for names in (select, ignore))
        watch(select=select, ignore=ignore)  # An unknown rule is refused now, not when the training starts.
        self._options = (select, ignore, deep, quiet)
        self.findings: list[Finding] = []
        self._block: Watch | None = None
        self._watcher: Watcher | None = None
        self._boundary: ErrorBoundary | None = None
        self._told: dict[str, Finding] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, as for a spawned process, starts idle."""
        return CallbackWatch, self._options

    def begin(self, *, main: bool) -> None:
        if self._watcher is not None:
            return
        select, ignore, deep, quiet = self._options
        if process.current() is None:
            self._block = watch(select=select, ignore=ignore, deep=deep, quiet=quiet or not main)
            self._block.__enter__()
        self._watcher, self._told, self.findings = process.current(), {}, []
        self._boundary = ErrorBoundary("logging", self._watcher.fault) if main and self._watcher is not None else None

    def tell(self, send: Send, *, figures: bool) -> None:
        """Pass on the findings that are new and, if asked, the figures."""
        if self._watcher is None:
            return
        self.findings = sorted(self._watcher.writer.process.findings.values(), key=lambda f: (f.severity.rank, f.step))
        if self._boundary is not None:
            self._boundary.run(self._tell, self._watcher, send, figures)

    def end(self, send: Send, error: BaseException | None = None) -> None:
        block, self._block = self._block, None
        try:
            if block is not None:
                block.__exit__(None if error is None else type(error), error, None)
            self.tell(send, figures=True)
        finally:
            self._watcher = self._boundary = None

    def _tell(self, watcher: Watcher, send: Send, with_figures: bool) -> None:
        current, texts = {finding.key: finding for finding in self.findings}, dict[str, str]()
        news = [(f, text.plain(text.diagnostic(f, os.getcwd()))) for key, f in current.items() if key not in self._told]
        news += [(f, f"withdrawn: {f.message}\n") for key, f in self._told.items() if key not in current]
        self._told = current
        for finding, words in news:
            tag = PREFIX + finding.rule
            # Indented, which Markdown shows as it is.
            texts[tag] = texts.get(tag, "") + "".join(f"    {line}\n" for line in words.splitlines()) + "\n"
        figures: dict[str, float] = {}
        if with_figures or texts:
            counts = Counter(finding.severity for finding in self.findings)
            figures = {f"{severity}s": float(counts[severity]) for severity in Severity}
            figures |= watcher.take_health() if with_figures else {}
            send({PREFIX + name: figure for name, figure in figures.items()}, texts)
