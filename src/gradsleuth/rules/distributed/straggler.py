"""One rank takes much longer than another to reach each backward pass, so the others wait for it on every step.

Its share of the data may be heavier, its disk or its processor slower, or it may do the logging for all. Only time on
the host, outside backward passes and collectives, is compared. This is a note.

Bad:

    import time
    model = DistributedDataParallel(model)
    for x, y in batches[rank::2] * 2:
        if rank == 1:
            time.sleep(0.08)
        train_on(x, y)

Good:

    model = DistributedDataParallel(model)
    for x, y in batches[rank::2] * 2:
        train_on(x, y)
"""

from __future__ import annotations

from dataclasses import dataclass

from gradsleuth.facts.base import on
from gradsleuth.facts.components import Component
from gradsleuth.facts.findings import PlotKind, Severity
from gradsleuth.facts.ranks import RankEventKind, SnapshotPair
from gradsleuth.rules import wording
from gradsleuth.rules.base import BoundedDict, Rule

FIRST_UPDATE = 12  # Before it, most of the time is our own measuring, and the program's warming up.
STRETCHES = 5  # In a row, between snapshots. A checkpoint or a busy machine slows one or two.
SHARE = 0.25  # Of a step's time.
SECONDS = 0.02  # For each update: more than the scheduler of a busy machine takes from one rank for long.


@dataclass
class _Lag:
    start: SnapshotPair | None = None
    latest: SnapshotPair | None = None
    stretches: int = 0
    """In a row, in which this rank was the slower."""


class Straggler(Rule):
    name = "distributed/straggler"
    uses = (Component.RANKS,)
    plots = (PlotKind.TIME_BY_RANK,)

    def start(self) -> None:
        self._lags: BoundedDict[str, _Lag] = BoundedDict(_Lag)

    def why_not_checked(self) -> str | None:
        if self.run.ranks.world > 1 and not self._lags:
            return self.run.ranks.skip_reason or f"needs more than {FIRST_UPDATE} updates in step with another rank"
        return None

    @on(SnapshotPair)
    def compared(self, fact: SnapshotPair) -> None:
        own = fact.own
        if not own.options or own.number < FIRST_UPDATE or not (own.wrapped_at or own.event(RankEventKind.REDUCE)):
            return
        lag = self._lags[own.track]
        previous, lag.latest = lag.latest, fact
        if previous is None:
            return
        behind, step = _behind(previous, fact)
        lag.start = lag.start if lag.stretches else previous
        lag.stretches = lag.stretches + 1 if behind >= max(SECONDS, SHARE * step) else 0
        # Only the slower rank speaks, so that the finding's ranks are the stragglers.
        if lag.stretches == STRETCHES and lag.start is not None and not self.has_reported(own.backward_at):
            behind, step = _behind(lag.start, fact)
            self.report(
                Severity.NOTE,
                f"rank {own.rank} holds the others up by {wording.duration(behind)} on each update",
                at=own.backward_at,
                fix="even out the ranks' data, and move work that one rank does alone out of the step",
                details=[
                    f"against rank {fact.peer.rank}, over updates {lag.start.own.number} to {own.number}, "
                    f"which took {wording.duration(step)} each"
                ],
                evidence={"rank": own.rank, "seconds_behind": behind, "seconds": step},
            )


def _behind(start: SnapshotPair, end: SnapshotPair) -> tuple[float, float]:
    """For each update: how much longer this rank was busy than the other, and how long it took in all."""
    updates = end.own.number - start.own.number
    extra = (end.own.busy - start.own.busy) - (end.peer.busy - start.peer.busy)
    return extra / updates, (end.own.elapsed - start.own.elapsed) / updates
