"""Write this rank's status to the store, and report a long wait as a hang. This runs on the exchange's thread."""

from __future__ import annotations

import json
import math
import platform
import threading
import time
from collections.abc import Callable

from gradsleuth.capture.distributed import rank_position
from gradsleuth.capture.distributed.store import StoreClient
from gradsleuth.facts.base import Fact
from gradsleuth.facts.ranks import HangReport, RankState, RankStatus, WaitEnded
from gradsleuth.record.entries import decode, encode

HEARTBEAT_SECONDS = 0.5
MAX_HEARTBEATS_PER_SECOND = 256  # This caps the heartbeats of all ranks together, so that the store's load is bounded.
SILENT_HEARTBEATS = 8  # A live rank never misses this many heartbeats in a row, even on a busy machine.
REPEAT_SHARE = 0.25  # The next hang report comes when the wait has grown by this share.

_LIVE_STATES = (RankState.RUNNING, RankState.WAITING)


class Watchdog:
    def __init__(
        self,
        store: StoreClient,
        hang_after: float,
        progress: Callable[[], tuple[int, int]],
        publish: Callable[[Fact], None],
    ) -> None:
        """`progress` returns the numbers of backward passes and of collectives that have returned."""
        self.interval = max(HEARTBEAT_SECONDS, store.world / MAX_HEARTBEATS_PER_SECOND)
        self._store, self._hang_after = store, hang_after
        self._progress, self._publish = progress, publish
        self._thread = threading.get_ident()
        self._place: object = None
        self._since = self._due = 0.0
        self._is_reporter: bool | None = None
        self._reported: tuple[int, int] | None = None
        """The progress at the latest hang report that the rule has received."""
        self._last_seen: dict[int, tuple[str | None, float]] = {}
        """The latest status of each other rank, and the time at which that status was first read."""

    def heartbeat(self) -> None:
        now, progress, position = time.monotonic(), self._progress(), rank_position.of_thread(self._thread)
        if (progress, position) != self._place:
            self._place, self._since, self._is_reporter = (progress, position), now, None
            self._due = max(self._hang_after - (SILENT_HEARTBEATS + 1) * self.interval, self.interval)
        if self._reported not in (None, progress):
            self._reported = None
            self._publish(WaitEnded())
        waited, state = now - self._since, RankState.WAITING if position.call else RankState.RUNNING
        own = RankStatus(self._store.rank, state, *progress, *position, waited)
        self._write_status(own)
        if position.call and waited >= self._due:
            if self._is_reporter is None:
                self._is_reporter = self._claim_report(own)
            # The statuses are first read early, so that the next reading shows which ranks have been silent since.
            self._due = self._hang_after if waited < self._hang_after else waited * (1 + REPEAT_SHARE)
            report = self._build_report(own) if self._is_reporter else None
            if report is not None and waited >= self._hang_after:
                self._reported = progress
                self._publish(report)

    def end(self, own: RankStatus) -> None:
        self._write_status(own)
        wait_failed = own.state in (RankState.TIMED_OUT, RankState.CUT_OFF)
        if wait_failed and (self._reported is not None or self._claim_report(own)):
            self._publish(self._build_report(own))
        elif self._reported is not None and (own.state is RankState.FINISHED or self._reported != self._progress()):
            self._publish(WaitEnded())

    def _write_status(self, own: RankStatus) -> None:
        self._store.put(f"status/{own.rank}", json.dumps(encode(own) | {"time": time.time()}))

    def _claim_report(self, own: RankStatus) -> bool:
        """Return whether this rank makes the report. One rank reports for all on its machine that wait alike."""
        return self._store.is_first(f"caller/{platform.node()}/{own.state.value}/{own.step}/{own.collectives}")

    def _build_report(self, own: RankStatus) -> HangReport:
        keys = {rank: f"status/{rank}" for rank in range(self._store.world) if rank != own.rank}
        texts, now = self._store.fetch(list(keys.values())), time.monotonic()
        report = HangReport(own, [], set(), self._store.lost)
        for rank, key in () if report.store_lost else keys.items():
            text = texts.get(key)
            earlier, since = self._last_seen.get(rank, (None, -math.inf))
            since = since if text == earlier else now
            self._last_seen[rank] = text, since
            other = None if text is None else decode(RankStatus, json.loads(text))
            if other is not None:
                report.others.append(other)
            if other is None or (other.state in _LIVE_STATES and now - since > SILENT_HEARTBEATS * self.interval):
                report.silent.add(rank)
        return report
