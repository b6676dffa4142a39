"""`gradsleuth.watch()`: the same checks as `gradsleuth run`, around a block of code."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
import threading
from collections.abc import Iterable
from types import TracebackType
from typing import TYPE_CHECKING, Any

from gradsleuth import _project
from gradsleuth.facts.findings import Finding, InternalError, NotChecked, RuleCoverage, Verdict
from gradsleuth.facts.loop import Ending
from gradsleuth.facts.settings import Settings
from gradsleuth.record import stderr
from gradsleuth.record.state import Record
from gradsleuth.record.writer import Writer
from gradsleuth.reports import notebook, text

if TYPE_CHECKING:
    from gradsleuth.api.nested import NestedWatch
    from gradsleuth.watcher.watcher import Watcher

_entering = threading.RLock()  # Threads that each open a block must not patch PyTorch at the same time.


class Watch:
    """The context manager that `watch()` returns. Its results are up to date inside the block, and final after it."""

    _open: Watch | None = None

    def __init__(self, settings: Settings, skipped_rules: list[str], quiet: bool) -> None:
        self._settings = settings
        self._writer = Writer(None, self._announce)
        self._record = Record([self._writer.process], [], os.getcwd(), [*settings.rules], skipped_rules)
        self._quiet = quiet
        self._shown: list[Finding] = []
        self._output: Any = None  # In a notebook, this is the handle that updates the cell's output.
        self._watcher: Watcher | None = None
        self._nested: NestedWatch | None = None
        """Inside another block, this takes the place of the watcher."""

    @property
    def findings(self) -> list[Finding]:
        """The errors, then the warnings, then the notes. A symptom of another finding is listed in its `explains`."""
        return self._latest(with_status=False).findings

    @property
    def verdict(self) -> Verdict:
        """This equals "problems", "clean", "partial" or "unknown". It is never "clean" before the block has ended."""
        return self._latest().verdict

    @property
    def coverage(self) -> list[RuleCoverage]:
        """An entry for every rule, with its `rule`, its `status`, and the evidence in `detail`."""
        return self._latest().coverage

    @property
    def not_checked(self) -> list[NotChecked]:
        """The rules that could not check this run. Each entry has a `rule` and a `reason`."""
        return self._latest().not_checked

    @property
    def internal_errors(self) -> list[InternalError]:
        """The bugs that gradsleuth met in itself. Each has a `message`, and the `part` that it switched off."""
        return self._latest(with_status=False).internal_errors

    def __str__(self) -> str:
        return text.plain(text.report(self._latest()))

    def _repr_html_(self) -> str:
        return notebook.render(self._latest())

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def __enter__(self) -> Watch:
        # These imports are late, because the command line must not import torch. torch comes first, because under
        # `gradsleuth run` importing it also imports the watcher.
        importlib.import_module("torch")
        from gradsleuth.watcher import process
        from gradsleuth.watcher.watcher import Watcher

        if self._watcher is not None or self._nested is not None:
            raise RuntimeError("a watch() block cannot be entered twice; call watch() for each block")
        with _entering:
            outer = Watch._open
            if outer is not None and outer._watcher is not None:
                from gradsleuth.api.nested import NestedWatch

                self._nested = NestedWatch(outer._watcher, outer._settings.rules, self._settings, self._writer)
                self._quiet = self._quiet or not outer._quiet  # Only one block shows findings.
                return self
            watcher = Watcher(self._settings, self._writer)
            try:
                Watch._open, self._watcher = self, watcher
                self._writer.folder = process.suspend(watcher)
                watcher.start()
            except BaseException as error:  # After a Ctrl-C here, Python would not call `__exit__`.
                self._finish(Ending.STOPPED, error)
                raise
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> bool:
        failure = Ending.CRASHED if isinstance(error, Exception) else Ending.STOPPED
        with _entering:
            self._finish(Ending.COMPLETED if error is None else failure, error)
        if not self._quiet:
            self._show(text.report(self._record, self._shown), running=False)
        active = self._nested or self._watcher
        return error is not None and active is not None and error is active.stop

    def _finish(self, ending: Ending, error: BaseException | None) -> None:
        from gradsleuth.watcher import process

        self._record.status = 0
        if self._nested is not None:
            self._nested.finish(ending)
        elif self._watcher is not None and Watch._open is self:
            Watch._open = None
            try:
                self._watcher.finish(ending, error)
            finally:
                process.resume()

    def _latest(self, *, with_status: bool = True) -> Record:
        """Bring the record up to date. Asking every rule for its status takes longer than a small step does."""
        if self._nested is not None:
            self._nested.refresh()
        elif self._watcher is not None and Watch._open is self:
            (self._watcher.refresh if with_status else self._watcher.catch_up)()
        return self._record

    def _announce(self, finding: Finding) -> None:
        if not self._quiet and finding.severity != "note":
            self._shown.append(finding)
            self._show([*text.diagnostic(finding, self._record.directory), []], running=True)

    def _show(self, lines: list[text.Line], *, running: bool) -> None:
        """Show the lines in a notebook's cell or on stderr. IPython and tqdm are used only if they are imported."""
        ipython, tqdm = sys.modules.get("IPython"), sys.modules.get("tqdm.std")
        if ipython is not None and hasattr(ipython.get_ipython(), "kernel"):
            page = notebook.render(self._record, running=running)
            bundle = {"text/html": page, "text/plain": text.plain(lines if running else text.report(self._record))}
            if self._output is None:
                self._output = sys.modules["IPython.display"].display(bundle, raw=True, display_id=True)
            else:
                self._output.update(bundle, raw=True)
        elif tqdm is None or not getattr(tqdm.tqdm, "_instances", True):
            stderr.say(text.plain(lines))
        elif sys.stderr is not None:
            encoding = getattr(sys.stderr, "encoding", None) or "utf-8"
            printable = text.plain(lines).encode(encoding, "backslashreplace").decode(encoding)
            # tqdm redraws its bars below the text. Creating its lock would set multiprocessing's start method.
            with contextlib.suppress(OSError, ValueError):  # The stream is full or closed.
                tqdm.tqdm.write(printable, file=sys.stderr, end="", nolock=True)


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
        ignore: Do not run these rules or families. This and `select` default to the project's `[tool.gradsleuth]`.
        deep: Whether any step may be recorded operator by operator, which some rules need.
        deep_at: Further steps to record in that way. A step is one backward pass, and the first is step 1.
        audit: Widen the check of PyTorch's kernels: "all" checks every operator call, "compiled" lets the check
            run your own code again, and "keep-data" lets a reproducer hold your data.
        stop_on: Leave the block once a finding this severe, "error" or "warning", has stood for a dozen steps.
        quiet: Show nothing. Otherwise findings and a summary go to stderr, or to a notebook's cell.

    Raises:
        ValueError: For an unknown rule or audit, a step number below 1, or a mistake in the project's settings.
    """
    from gradsleuth.rules import catalogue

    select, ignore = ([names] if isinstance(names, str) else list(names) for names in (select, ignore))
    project = {} if select else _project.settings()
    rules = catalogue.choose(select or project.get("select", ()), ignore or project.get("ignore", ()))
    audits = (audit,) if isinstance(audit, str) else tuple(audit)
    settings = Settings(rules, steps=steps, deep=deep, deep_at=tuple(deep_at), audit=audits, stop_on=stop_on)
    return Watch(settings, [rule for rule in catalogue.manuals() if rule not in rules], quiet)
