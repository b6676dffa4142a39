"""The one thread that talks to the store, so that a slow rank or a dead store never holds up the training."""

from __future__ import annotations

import collections
import json
import threading
import time
from collections.abc import Sequence

from gradsleuth.capture.core.boundary import ErrorBoundary
from gradsleuth.capture.distributed.store import Membership, StoreClient
from gradsleuth.facts.ranks import RankSnapshot, RankStatus, SnapshotPair
from gradsleuth.record.entries import decode_nested, encode
from gradsleuth.watcher.watchdog import Watchdog

MAX_SNAPSHOTS = 128  # Kept in the store for ranks that lag, and here for a rank that leads.
CLOSING_SECONDS = 2.0  # For the last words, which take milliseconds unless the store has frozen.


class Exchange:
    """Every rank compares itself with the first of its group, and that one with the second.

    So two ranks of a group write, and each reads one: the work of a rank does not depend on how many there are.
    """

    def __init__(self, membership: Membership, store: StoreClient, watchdog: Watchdog, boundary: ErrorBoundary) -> None:
        self.arrived: collections.deque[SnapshotPair] = collections.deque(maxlen=MAX_SNAPSHOTS)
        self.store = store
        self._rank, self._watchdog = membership.rank, watchdog
        self._posted: collections.deque[tuple[RankSnapshot, Sequence[int]]] = collections.deque(maxlen=MAX_SNAPSHOTS)
        self._unmatched: collections.deque[tuple[RankSnapshot, int]] = collections.deque(maxlen=MAX_SNAPSHOTS)
        self._written: collections.deque[str] = collections.deque()
        self._farewell: RankStatus | None = None
        self._has_matched = False
        self._wake = threading.Event()
        self._thread = threading.Thread(target=boundary.run, args=(self._work,), name="gradsleuth", daemon=True)
        self._thread.start()

    def post(self, snapshot: RankSnapshot, ranks: Sequence[int]) -> None:
        if len(ranks) > 1:
            self._posted.append((snapshot, ranks[:2]))
            self._wake.set()

    def close(self, farewell: RankStatus) -> bool:
        """Whether the thread has ended."""
        self._farewell = farewell
        self._wake.set()
        return self.join()

    def join(self) -> bool:
        self._thread.join(CLOSING_SECONDS)
        return not self._thread.is_alive()

    def _work(self) -> None:
        try:
            self.store.open(self._rank)
            due = time.monotonic()
            while True:
                self._wake.wait(max(due - time.monotonic(), 0))
                self._wake.clear()
                farewell = self._farewell
                beats = farewell is None and time.monotonic() >= due
                self._write()
                # PyTorch logs a read from a store that has closed, as rank 0's does about now.
                if farewell is None or self.store.lasts or not self._has_matched:
                    self._read()
                if farewell is not None:
                    self._watchdog.end(farewell)
                    return
                if beats:
                    self._watchdog.beat()
                    due = time.monotonic() + self._watchdog.interval
        finally:
            self.store.close()

    def _write(self) -> None:
        while self._posted:
            snapshot, (first, second) = self._posted.popleft()
            self._unmatched.append((snapshot, second if self._rank == first else first))
            if self._rank in (first, second):
                self._written.append(_key(snapshot, self._rank))
                self.store.put(self._written[-1], json.dumps(encode(snapshot)))
            if len(self._written) > MAX_SNAPSHOTS:
                self.store.discard(self._written.popleft())

    def _read(self) -> None:
        behind = set()
        for _ in range(len(self._unmatched)):
            own, peer = entry = self._unmatched.popleft()
            key = _key(own, peer)
            text = None if own.track in behind else self.store.fetch([key]).get(key)
            if text is None:
                behind.add(own.track)
                self._unmatched.append(entry)
            else:
                self._has_matched = True
                self.arrived.append(SnapshotPair(own, decode_nested(RankSnapshot, json.loads(text))))


def _key(snapshot: RankSnapshot, rank: int) -> str:
    return f"snapshot/{rank}/{snapshot.track}/{snapshot.number}"
