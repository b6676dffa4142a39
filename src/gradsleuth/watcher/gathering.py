"""Bring the samples that every rank had in an epoch together on the first rank, through the process group's store."""

from __future__ import annotations

import collections
import json
import time

from gradsleuth.capture.distributed.store import StoreClient
from gradsleuth.facts.data.epochs import DatasetIdentity, EpochCounted, EpochEnded, RankEpoch
from gradsleuth.facts.data.ledger import MAX_KEPT, SampleCounts
from gradsleuth.facts.subjects import Site

MAX_EPOCHS = 24  # Epochs that one rank writes in all, which is the first three of eight dataloaders.
MIN_SAMPLES = 64  # A rank writes up to this many samples, however many ranks there are.
WAIT_SECONDS = 1.0  # The first rank waits this long for the others, if it leaves its group straight after an epoch.
POLL_SECONDS = 0.01


class EpochGathering:
    """`post` is for the training thread, and the other methods are for the thread that uses the store."""

    def __init__(self, store: StoreClient) -> None:
        self.arrived: collections.deque[EpochCounted] = collections.deque()
        self._store = store
        self._numbers: collections.Counter[Site | None] = collections.Counter()
        self._posted: collections.deque[tuple[str, EpochCounted]] = collections.deque()
        self._incomplete: dict[str, EpochCounted] = {}

    def post(self, fact: EpochEnded) -> None:
        site = fact.loader.built_at
        if fact.samples is not None and self._numbers.total() < MAX_EPOCHS:
            self._numbers[site] += 1
            key = f"epoch/{site.line if site else 0}/{self._numbers[site]}"
            self._posted.append((key, EpochCounted(fact.loader, fact.ledger, [fact.samples])))

    def exchange(self, *, waits: bool) -> None:
        store = self._store
        while self._posted:
            key, fact = self._posted.popleft()
            if store.rank == 0:
                self._incomplete[key] = fact
            else:
                store.put(f"{key}/{store.rank}", _encode(fact.ranks[0], max(MAX_KEPT // store.world, MIN_SAMPLES)))
        deadline = time.monotonic() + WAIT_SECONDS
        self._read()
        while waits and self._incomplete and not store.lost and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
            self._read()

    def _read(self) -> None:
        for key, fact in list(self._incomplete.items()):
            while len(fact.ranks) < self._store.world and (texts := self._store.fetch([f"{key}/{len(fact.ranks)}"])):
                fact.ranks += map(_decode, texts.values())
            if len(fact.ranks) == self._store.world:
                self.arrived.append(self._incomplete.pop(key))


def _encode(epoch: RankEpoch, most: int) -> str:
    counts = SampleCounts.union([epoch.counts])
    counts.thin(most)
    times = [*counts.times.items()]
    return json.dumps([times, counts.level, counts.total, epoch.size, epoch.first_batch, epoch.dataset])


def _decode(text: str) -> RankEpoch:
    times, level, total, size, first_batch, dataset = json.loads(text)
    return RankEpoch(SampleCounts(dict(times), level, total), size, first_batch, DatasetIdentity(*dataset))
