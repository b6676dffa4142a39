"""`gradsleuth.watch()`: the same checks as `gradsleuth run`, around a block of code."""

from __future__ import annotations

import importlib
import os
import threading
from collections.abc import Iterable
from types import TracebackType
from typing import TYPE_CHECKING, Any

from gradsleuth import _project
from gradsleuth.api.display import Display
from gradsleuth.facts.findings import Finding, InternalError, NotChecked
from gradsleuth.facts.loop import Ending
from gradsleuth.facts.settings import Settings
from gradsleuth.record.state import Record
from gradsleuth.record.writer import Writer
from gradsleuth.reports import notebook, text

if TYPE_CHECKING:
    from gradsleuth.api.nested import NestedWatch
    from gradsleuth.watcher.watcher import Watcher

_entering = threading.RLock()  # Threads that each open a block must not patch PyTorch at the same time.


class Watch:
    """What `watch()` returns. Its results are up to date inside the block, and final after it."""

    _open: Watch | None = None

    def __init__(self, settings: Settings, skipped_rules: list[str], quiet: bool) -> None:
        self._settings = settings
        self._writer = Writer(None, self._announce)
        self._record = Record([self._writer.process], [], os.getcwd(), [*settings.rules], skipped_rules, 0)
        self._screen = None if quiet else Display(self._record)
        self._watcher: Watcher | None = None
        self._guest: NestedWatch | None = None
        """In place of the watcher, inside another block."""

    @property
    def findings(self) -> list[Finding]:
        """Errors, then warnings, then notes, with symptoms folded under their causes."""
        return self._latest().findings

    @property
    def not_checked(self) -> list[NotChecked]:
        """Each has a `rule` and a `reason`."""
        return self._latest().not_checked

    @property
    def internal_errors(self) -> list[InternalError]:
        """Each has the `part` that it switched off, and a `message`."""
        return self._latest().internal_errors

    def __str__(self) -> str:
        return text.plain(text.report(self._latest()))

    def _repr_html_(self) -> str:
        return notebook.render(self._latest())

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def __enter__(self) -> Watch:
        # Not at the top, since the command line must not import torch. And torch first: under
        # `gradsleuth run`, importing it imports the watcher.
        importlib.import_module("torch")
        from gradsleuth.watcher import process
        from gradsleuth.watcher.watcher import Watcher

        if self._watcher is not None or self._guest is not None:
            raise RuntimeError("a watch() block cannot be entered twice; call watch() for each block")
        with _entering:
            outer = Watch._open
            if outer is not None and outer._watcher is not None:
                from gradsleuth.api.nested import NestedWatch

                self._guest = NestedWatch(outer._watcher, outer._settings.rules, self._settings, self._writer)
                self._screen = None if outer._screen is not None else self._screen  # Nothing is shown twice.
                self._guest.start()
                return self
            watcher = Watcher(self._settings, self._writer)
            try:
                Watch._open, self._watcher = self, watcher
                self._writer.folder = process.suspend(watcher)
                watcher.start()
            except BaseException as error:  # Ctrl-C, after which Python would not call `__exit__`.
                self._finish(Ending.STOPPED, error)
                raise
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> bool:
        failure = Ending.CRASHED if isinstance(error, Exception) else Ending.STOPPED
        with _entering:
            self._finish(Ending.COMPLETED if error is None else failure, error)
        if self._screen is not None:
            self._screen.close()
        ours = self._guest or self._watcher
        return error is not None and ours is not None and error is ours.stop

    def _finish(self, ending: Ending, error: BaseException | None) -> None:
        from gradsleuth.watcher import process

        if self._guest is not None:
            self._guest.finish(ending, error)
        elif self._watcher is not None and Watch._open is self:
            Watch._open = None
            try:
                self._watcher.finish(ending, error)
            finally:
                process.resume()

    def _latest(self) -> Record:
        if self._guest is not None:
            self._guest.refresh()
        elif self._watcher is not None and Watch._open is self:
            self._watcher.catch_up()
        return self._record

    def _announce(self, finding: Finding) -> None:
        if self._screen is not None:
            self._screen.announce(finding)


def watch(
    *,
    steps: int | None = None,
    select: str | Iterable[str] = (),
    ignore: str | Iterable[str] = (),
    deep: bool = True,
    deep_at: Iterable[int] = (),
    audit: str | Iterable[str] = (),
    stop_on: str | None = None,
    quiet: bool = False,
) -> Watch:
    """Watch the training in a `with` block, and leave PyTorch as it was afterwards.

    Args:
        steps: Leave the block after this many backward passes.
        select: Run only these rules or families.
        ignore: Do not run these rules or families. Both default to the project's `[tool.gradsleuth]`.
        deep: Whether any step may be followed operator by operator.
        deep_at: Steps, counted from 1, to follow that way besides the usual ones.
        audit: "all" checks every operator call, and "compiled" lets the audit run your own code again.
        stop_on: Leave the block once an "error", or at least a "warning", has stood for a dozen steps.
        quiet: Show nothing. Otherwise findings and a summary go to stderr, or to a notebook's cell.

    Raises:
        ValueError: For an unknown rule or audit, a step number below 1, or a fault in the project's settings.
    """
    from gradsleuth.rules import catalogue

    select, ignore = ([names] if isinstance(names, str) else list(names) for names in (select, ignore))
    project = {} if select else _project.settings()
    rules = catalogue.choose(select or project.get("select", ()), ignore or project.get("ignore", ()))
    audits = (audit,) if isinstance(audit, str) else tuple(audit)
    settings = Settings(rules, steps=steps, deep=deep, deep_at=tuple(deep_at), audit=audits, stop_on=stop_on)
    return Watch(settings, [rule for rule in catalogue.manuals() if rule not in rules], quiet)
