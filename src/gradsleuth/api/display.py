"""Show the findings of a `watch()` block, on stderr or in a notebook's cell."""

from __future__ import annotations

import contextlib
import sys
from typing import Any

from gradsleuth.facts.findings import Finding
from gradsleuth.record import stderr
from gradsleuth.record.state import Record
from gradsleuth.reports import notebook, text


class Display:
    def __init__(self, record: Record) -> None:
        self._record = record
        self._shown: list[Finding] = []
        self._output: Any = None

    def announce(self, finding: Finding) -> None:
        if finding.severity != "note":
            self._shown.append(finding)
            self._show([*text.diagnostic(finding, self._record.directory), []], running=True)

    def close(self) -> None:
        self._show(text.report(self._record, self._shown), running=False)

    def _show(self, lines: list[text.Line], *, running: bool) -> None:
        """Show these lines. IPython and tqdm are used only if the program has imported them."""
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
