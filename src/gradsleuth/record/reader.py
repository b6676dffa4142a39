"""Read the record of a finished, running or killed run."""

from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated

import msgspec

from gradsleuth.facts.findings import Finding, InternalError, NotChecked, RuleCoverage, Status, Summary
from gradsleuth.record import lines
from gradsleuth.record.entries import FORMAT, PROCESS_FILES, RUN_FILE, Entry
from gradsleuth.record.state import FIGURES, Process, Record

# These are the first bytes of the entries that a later entry of the same kind replaces.
_REPLACEABLE = tuple(f'{{"kind": "{kind}"'.encode() for kind in ("status", *FIGURES))


class _RunEntry(msgspec.Struct):
    command: list[str]
    directory: str | None
    rules: list[str]
    skipped_rules: list[str]
    profiled: bool = False


class _ExitEntry(msgspec.Struct):
    status: int
    peak_resident: int | None = None
    oom_kills: int | None = None


class _RankEntry(msgspec.Struct):
    rank: Annotated[int, msgspec.Meta(ge=0, le=lines.MAX_RANKS)]
    world: Annotated[int, msgspec.Meta(ge=0, le=lines.MAX_RANKS)]


class _StatusEntry(msgspec.Struct):
    summary: Summary
    not_checked: list[NotChecked]
    checked: list[RuleCoverage] | None = None
    """The first release listed only the rules that were not checked."""


class Reader:
    """Follows the record in one folder. Each call of `read` parses only what has been appended since the last."""

    def __init__(self, folder: Path) -> None:
        self.damage: list[str] = []
        """The places of the lines that could not be understood, and were skipped."""
        self._folder = folder
        self._record = Record()
        self._processes: dict[Path, Process] = {}
        self._positions: dict[Path, tuple[int, int]] = {}
        """The number of bytes and the number of lines that have been read from each file."""

    def read(self) -> Record:
        self._follow(self._folder / RUN_FILE, partial(_apply_to_run, self._record))
        for path in sorted(self._folder.glob(PROCESS_FILES)):
            self._follow(path, partial(_apply_to_process, self._processes.setdefault(path, Process())))
        self._record.processes = list(self._processes.values())
        return self._record

    def _follow(self, path: Path, apply: Callable[[Entry], None]) -> None:
        def consume(line: bytes, number: int) -> bool:
            """Apply one line. Return False if it is incomplete: still being written, or cut by a kill."""
            try:
                apply(lines.parse(line, path, FORMAT))
            except lines.DAMAGE:
                if not line.endswith(b"\n"):
                    return False
                lines.note_damage(self.damage, path, number)
            return True

        def consume_latest() -> None:
            for waiting in latest.values():
                while waiting:
                    consume(*waiting.popleft())

        # Most of a long record is entries that later ones replace, so only the last two of each kind are parsed. The
        # earlier of the two counts if the later is damaged.
        latest = {start: deque[tuple[bytes, int]](maxlen=2) for start in _REPLACEABLE}
        offset, number = self._positions.get(path, (0, 0))
        for line in lines.read(path, offset):
            start = line.partition(b",")[0]
            if start in latest and line.endswith(b"}\n"):
                latest[start].append((line, number + 1))
            else:
                if line.startswith(_REPLACEABLE):  # This entry may lack only its line end, so it must be applied last.
                    consume_latest()
                if not consume(line, number + 1):
                    break
            offset, number = offset + len(line), number + line.endswith(b"\n")
        consume_latest()
        self._positions[path] = (offset, number)


def _apply_to_run(record: Record, entry: Entry) -> None:
    """Copy each field of a `run` or `exit` entry to the field of `record` with the same name."""
    schemas: dict[str, type[msgspec.Struct]] = {"run": _RunEntry, "exit": _ExitEntry}
    if entry["kind"] in schemas:
        vars(record).update(msgspec.structs.asdict(lines.convert(entry, schemas[entry["kind"]])))


def _apply_to_process(process: Process, entry: Entry) -> None:
    kind = entry["kind"]
    if kind == "finding":
        process.findings[entry["key"]] = lines.convert(entry, Finding)
    elif kind == "withdrawal":
        process.findings.pop(entry["key"], None)
    elif kind == "process":
        process.rank = lines.check_rank(entry["rank"]) if str(entry.get("rank")).isdecimal() else None
    elif kind == "rank":
        process.rank, process.world = msgspec.structs.astuple(lines.convert(entry, _RankEntry))
    elif kind == "status":
        for name in ("first_loss", "last_loss"):
            if entry["summary"].get(name) in ("nan", "inf", "-inf"):
                entry["summary"][name] = float(entry["summary"][name])
        status = lines.convert(entry, _StatusEntry)
        missed = [RuleCoverage(each.rule, Status.NOT_CHECKED, each.reason) for each in status.not_checked]
        process.summary, process.coverage = status.summary, missed + (status.checked or [])
        process.lists_checked_rules = status.checked is not None
    elif kind == "internal_error":
        process.internal_errors.append(lines.convert(entry, InternalError))
    elif kind in FIGURES:
        setattr(process, kind, lines.convert(entry, FIGURES[kind]))
