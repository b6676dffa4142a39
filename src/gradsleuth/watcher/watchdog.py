"""Give word of where this rank is, and call the roll when it has waited too long. Runs on the exchange's thread."""

from __future__ import annotations

import json
import math
import platform
import threading
import time
from collections.abc import Callable

from gradsleuth.capture.distributed import rank_position
from gradsleuth.capture.distributed.store import Membership, StoreClient
from gradsleuth.facts.base import Fact
from gradsleuth.facts.ranks import HangReport, RankState, RankStatus, WaitEnded
from gradsleuth.record.entries import decode_nested, encode

BEAT_SECONDS = 0.5
BEATS_PER_SECOND = 256  # Of all ranks together, at the most, so that the store's load has a bound.
SILENT_BEATS = 8  # That a live rank does not miss in a row, even on a busy machine.
LATER_SHARE = 0.25  # Of the wait so far, between one roll call and the next.

_PRESENT = (RankState.RUNNING, RankState.WAITING)


class Watchdog:
    def __init__(
        self,
        membership: Membership,
        store: StoreClient,
        patience: float,
        progress: Callable[[], tuple[int, int]],
        tell: Callable[[Fact], None],
    ) -> None:
        """`progress` gives the backward passes and the collectives that have returned."""
        self.interval = max(BEAT_SECONDS, membership.world / BEATS_PER_SECOND)
        self._membership, self._store, self._patience = membership, store, patience
        self._progress, self._tell = progress, tell
        self._thread = threading.get_ident()
        self._place: object = None
        self._since = self._due = 0.0
        self._calls_the_roll: bool | None = None
        self._told: tuple[int, int] | None = None
        """The progress at the latest roll call that the rule has heard of."""
        self._heard: dict[int, tuple[str | None, float]] = {}

    def beat(self) -> None:
        now, progress, position = time.monotonic(), self._progress(), rank_position.of_thread(self._thread)
        if (progress, position) != self._place:
            self._place, self._since, self._calls_the_roll = (progress, position), now, None
            self._due = max(self._patience - (SILENT_BEATS + 1) * self.interval, self.interval)
        if self._told not in (None, progress):
            self._told = None
            self._tell(WaitEnded())
        waited, state = now - self._since, RankState.WAITING if position.call else RankState.RUNNING
        own = RankStatus(self._membership.rank, state, *progress, *position, waited)
        self._give_word(own)
        if position.call and waited >= self._due:
            if self._calls_the_roll is None:
                self._calls_the_roll = self._is_chosen(own)
            # The first call is early, so that the next can tell who has been silent since.
            self._due = self._patience if waited < self._patience else waited * (1 + LATER_SHARE)
            roll = self._call_the_roll(own) if self._calls_the_roll else None
            if roll is not None and waited >= self._patience:
                self._told = progress
                self._tell(roll)

    def end(self, own: RankStatus) -> None:
        self._give_word(own)
        if own.state in (RankState.TIMED_OUT, RankState.CUT_OFF) and (self._told is not None or self._is_chosen(own)):
            self._tell(self._call_the_roll(own))
        elif self._told is not None and (own.state is RankState.FINISHED or self._told != self._progress()):
            self._tell(WaitEnded())

    def _give_word(self, own: RankStatus) -> None:
        self._store.put(f"whereabouts/{own.rank}", json.dumps(encode(own) | {"time": time.time()}))

    def _is_chosen(self, own: RankStatus) -> bool:
        """Of the ranks on one machine that wait alike, one reads about all the others."""
        return self._store.is_first(f"caller/{platform.node()}/{own.state.value}/{own.step}/{own.collectives}")

    def _call_the_roll(self, own: RankStatus) -> HangReport:
        keys = {rank: f"whereabouts/{rank}" for rank in range(self._membership.world) if rank != own.rank}
        words, now = self._store.fetch(list(keys.values())), time.monotonic()
        roll = HangReport(own, [], set(), self._store.lost)
        for rank, key in () if roll.store_lost else keys.items():
            word = words.get(key)
            earlier, since = self._heard.get(rank, (None, -math.inf))
            self._heard[rank] = word, since if word == earlier else now
            other = None if word is None else decode_nested(RankStatus, json.loads(word))
            if other is not None:
                roll.others.append(other)
            if other is None or (other.state in _PRESENT and now - self._heard[rank][1] > SILENT_BEATS * self.interval):
                roll.silent.add(rank)
        return roll
