"""Append to a record. Each entry is one write, so a kill can cut only the last line."""

from __future__ import annotations

import json
import os
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from gradsleuth._version import __version__
from gradsleuth.facts.findings import Finding, InternalError, NotChecked, Summary
from gradsleuth.facts.memory_profile import MemoryProfile, MemoryState
from gradsleuth.facts.timing import StepTimeline, Timing
from gradsleuth.record import stderr
from gradsleuth.record.entries import FORMAT, RUN_FILE, Entry, encode
from gradsleuth.record.state import FIGURES, Process


def append(path: Path, entry: Entry) -> None:
    """No descriptor is kept open, since the program may close or reuse any that it does not know."""
    data = json.dumps(entry).encode() + b"\n"
    with open(path, "ab", buffering=0) as file:
        while data:  # A disk that fills up takes a part without complaint, and raises when it is given the rest.
            data = data[file.write(data) :]


def begin_run(
    folder: Path, command: list[str], rules: Iterable[str], skipped_rules: Iterable[str], profiled: bool = False
) -> None:
    details = {
        "command": command,
        "directory": os.getcwd(),
        "rules": [*rules],
        "skipped_rules": [*skipped_rules],
        "profiled": profiled,
    }
    append(folder / RUN_FILE, _header("run") | details)


def end_run(folder: Path, status: int, peak_resident: int | None = None, oom_kills: int | None = None) -> None:
    append(
        folder / RUN_FILE, {"kind": "exit", "status": status, "peak_resident": peak_resident, "oom_kills": oom_kills}
    )


class Writer:
    """The record of one process: in memory, and in a file of its own if there is a folder."""

    def __init__(self, folder: Path | None, on_finding: Callable[[Finding], None] | None = None) -> None:
        self.process = Process()
        self.folder, self._on_finding = folder, on_finding
        self._path: Path | None = None
        self._keys: dict[str, set[str]] = {}
        self._lock = threading.RLock()  # A hang is written by another thread than the one that trains.

    def begin(self) -> None:
        if self.folder is not None:
            # Process numbers repeat from one container or machine to the next.
            self._path = self.folder / f"process-{os.getpid()}-{os.urandom(3).hex()}.jsonl"
            rank = os.environ.get("RANK", "")
            self._save(_header("process") | {"pid": os.getpid(), "rank": rank if rank.isdecimal() else None})

    def forked(self) -> None:
        vars(self.process).update(vars(Process()))  # In place, since a `watch()` block holds it too.
        self._path, self._keys, self._lock = None, {}, threading.RLock()

    def rank(self, rank: int, world: int) -> None:
        self._write({"kind": "rank", "rank": rank, "world": world})

    def findings(self, findings: list[Finding], source: str = "") -> None:
        """Bring the record into line with these, which are all that their source stands by."""
        known, earlier = self.process.findings, self._keys.get(source, set())
        self._keys[source] = {finding.key for finding in findings}
        for finding in findings:
            if known.get(finding.key) != finding:
                is_new = finding.key not in known
                self._write({"kind": "finding", **encode(finding)})
                if is_new and self._on_finding is not None:
                    self._on_finding(finding)
        for key in earlier - self._keys[source]:
            self._write({"kind": "withdrawal", "key": key})

    def status(self, summary: Summary, not_checked: list[NotChecked]) -> None:
        self._write({"kind": "status", "summary": encode(summary), "not_checked": [*map(encode, not_checked)]})

    def figures(self, figures: Timing | StepTimeline | MemoryState | MemoryProfile) -> None:
        kind = next(kind for kind, each in FIGURES.items() if each is type(figures))
        if getattr(self.process, kind) != figures:
            self._write({"kind": kind, **encode(figures)})

    def internal_error(self, error: InternalError) -> None:
        self._write({"kind": "internal_error", **encode(error)})

    def _write(self, entry: Entry) -> None:
        with self._lock:
            self.process.apply(entry)
            if self._path is None:
                self.begin()
            self._save(entry)

    def _save(self, entry: Entry) -> None:
        try:
            if self.folder is not None and self._path is not None:
                append(self._path, entry)
        except OSError as error:  # A full disk must not end the training.
            self.folder = None
            stderr.say(f"gradsleuth: the record stops here: {error}\n")


def _header(kind: str) -> Entry:
    return {"kind": kind, "format": FORMAT, "version": __version__, "time": time.time()}
