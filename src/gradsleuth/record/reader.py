"""Read the record of a finished, running or killed run."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from pathlib import Path

from gradsleuth.record import lines, shapes
from gradsleuth.record.entries import FORMAT, PROCESS_FILES, RUN_FILE, Entry
from gradsleuth.record.state import FIGURES, Process, Record

_REPLACED = tuple(f'{{"kind": "{kind}"'.encode() for kind in ("status", *FIGURES))


class Reader:
    """Each call of `read` takes in what has been appended since the last."""

    def __init__(self, folder: Path) -> None:
        self.damage: list[str] = []
        """The lines that could not be understood, and were passed over."""
        self._folder = folder
        self._record = Record()
        self._processes: dict[Path, Process] = {}
        self._positions: dict[Path, tuple[int, int]] = {}

    def read(self) -> Record:
        self._follow(self._folder / RUN_FILE, self._record.apply)
        for path in sorted(self._folder.glob(PROCESS_FILES)):
            self._follow(path, self._processes.setdefault(path, Process()).apply)
        self._record.processes = list(self._processes.values())
        return self._record

    def _follow(self, path: Path, apply: Callable[[Entry], None]) -> None:
        def take(line: bytes, number: int) -> bool:
            try:
                entry = lines.parse(line, path, FORMAT)
                shapes.check(entry)
                apply(entry)
            except lines.DAMAGE:
                if not line.endswith(b"\n"):
                    return False  # Still being written, or cut by a kill.
                lines.note_damage(self.damage, path, number)
            return True

        def take_latest() -> None:
            for waiting in latest.values():
                while waiting:
                    take(*waiting.popleft())

        # Most of a long record is whole entries that later ones replace. Two of each stay, in case one is damaged.
        latest = {start: deque[tuple[bytes, int]](maxlen=2) for start in _REPLACED}
        offset, number = self._positions.get(path, (0, 0))
        for line in lines.read(path, offset):
            start = line.partition(b",")[0]
            if start in latest and line.endswith(b"}\n"):
                latest[start].append((line, number + 1))
            else:
                if line.startswith(_REPLACED):  # It may be whole, but for its line end.
                    take_latest()
                if not take(line, number + 1):
                    break
            offset, number = offset + len(line), number + line.endswith(b"\n")
        take_latest()
        self._positions[path] = (offset, number)
