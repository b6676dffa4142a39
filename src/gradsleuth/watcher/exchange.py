"""Run the only thread that uses the store, so that a slow rank or a dead store never holds up the training."""

from __future__ import annotations

import collections
import itertools
import json
import threading
import time
from collections.abc import Sequence

from gradsleuth.capture.core.boundary import ErrorBoundary
from gradsleuth.capture.distributed.store import StoreClient
from gradsleuth.facts.data.epochs import EpochEnded
from gradsleuth.facts.ranks import RankSnapshot, RankState, RankStatus, SnapshotPair
from gradsleuth.record.entries import decode, encode
from gradsleuth.watcher.gathering import EpochGathering
from gradsleuth.watcher.watchdog import Watchdog

MAX_SNAPSHOTS = 128  # This many are kept in the store for ranks that lag, and in memory while this rank is ahead.
CLOSING_SECONDS = 2.0  # This is the wait for the last writes, which take milliseconds unless the store has frozen.


class Exchange:
    """Every rank compares itself with the first rank of its group, and the first rank with the second.

    So only two ranks of a group write, and each rank reads from one. Its work does not grow with the number of ranks.
    """

    def __init__(self, store: StoreClient, watchdog: Watchdog, boundary: ErrorBoundary) -> None:
        self.arrived: collections.deque[SnapshotPair] = collections.deque(maxlen=MAX_SNAPSHOTS)
        self.store, self.epochs = store, EpochGathering(store)
        self._rank, self._watchdog = store.rank, watchdog
        self._posted: collections.deque[tuple[RankSnapshot, Sequence[int]]] = collections.deque(maxlen=MAX_SNAPSHOTS)
        self._unmatched: collections.deque[tuple[RankSnapshot, int]] = collections.deque(maxlen=MAX_SNAPSHOTS)
        self._written: collections.deque[str] = collections.deque()
        self._final_status: RankStatus | None = None
        self._has_matched = False
        self._wake = threading.Event()
        self._thread = threading.Thread(target=boundary.run, args=(self._run,), name="gradsleuth", daemon=True)
        self._thread.start()

    def post(self, snapshot: RankSnapshot, ranks: Sequence[int]) -> None:
        if len(ranks) > 1:
            self._posted.append((snapshot, ranks[:2]))
            self._wake.set()

    def post_epoch(self, fact: EpochEnded) -> None:
        self.epochs.post(fact)
        self._wake.set()

    def close(self, final_status: RankStatus) -> bool:
        """Ask the thread to write the final status and end, and return whether it has ended."""
        self._final_status = final_status
        self._wake.set()
        return self.join()

    def join(self) -> bool:
        self._thread.join(CLOSING_SECONDS)
        return not self._thread.is_alive()

    def _run(self) -> None:
        try:
            self.store.open()
            due = time.monotonic()
            while True:
                self._wake.wait(max(due - time.monotonic(), 0))
                self._wake.clear()
                final_status = self._final_status
                heartbeat_due = final_status is None and time.monotonic() >= due
                self._write()
                # Rank 0's store may be closing by now, and PyTorch logs a read from a closed store.
                if final_status is None or self.store.outlives_peers or not self._has_matched:
                    self._read()
                self.epochs.exchange(waits=final_status is not None and final_status.state is RankState.FINISHED)
                if final_status is not None:
                    self._watchdog.end(final_status)
                    return
                if heartbeat_due:
                    self._watchdog.heartbeat()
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
        lagging_tracks = set()
        waiting: dict[str, list[tuple[RankSnapshot, int]]] = {}
        for own, peer in self._unmatched:
            entries = waiting.setdefault(own.track, [])
            entries.append((own, peer))
            if not own.extra and own.track not in lagging_tracks:
                self._match(entries)
                lagging_tracks |= {own.track} if entries else set()
        for track in waiting.keys() - lagging_tracks:
            self._match(waiting[track])
        self._unmatched.clear()
        self._unmatched.extend(sorted(itertools.chain(*waiting.values()), key=lambda entry: entry[0].step))

    def _match(self, entries: list[tuple[RankSnapshot, int]]) -> None:
        """Pair one track's snapshots with the other rank's, and remove them from `entries` up to the last that matches.

        The newest key is looked up first, so an older one that is then missing is an extra that will never be written.
        """
        keys = [_key(own, peer) for own, peer in entries]
        texts, done = self.store.fetch(keys[::-1]) if keys else {}, 0
        for count, (key, (own, _)) in enumerate(zip(keys, entries, strict=True), 1):
            if key in texts:
                self._has_matched, done = True, count
                self.arrived.append(SnapshotPair(own, decode(RankSnapshot, json.loads(texts[key]))))
        del entries[:done]


def _key(snapshot: RankSnapshot, rank: int) -> str:
    return f"snapshot/{rank}/{snapshot.track}/{snapshot.number}"
