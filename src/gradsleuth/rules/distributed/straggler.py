"""One rank takes much longer than another to reach each backward pass, so the others wait for it on every step.

The slow rank may have heavier data, a slower disk or processor, or it may do the logging for all ranks. The rule
compares only the time on the host (the CPU) outside backward passes and collectives. The finding is a note.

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

from dataclasses import dataclass

from gradsleuth.facts.ranks import RankEventKind, SnapshotPair
from gradsleuth.rules import wording
from gradsleuth.rules.base import BoundedDict, Component, PlotKind, Severity, on
from gradsleuth.rules.distributed.several_ranks import RankRule

FIRST_UPDATE = 12  # Before this update, most of the time goes to gradsleuth's measuring and the program's warm-up.
MIN_INTERVALS = 5  # Consecutive intervals between snapshots. A checkpoint or a busy machine slows only one or two.
MIN_SHARE = 0.25  # The rank must lag by this share of a step's time.
MIN_SECONDS = 0.02  # The lag per update must exceed what a busy machine's scheduler takes from one rank for long.


@dataclass
class _Lag:
    start: SnapshotPair | None = None
    latest: SnapshotPair | None = None
    intervals: int = 0
    """The number of consecutive intervals between snapshots in which this rank was the slower one."""


class Straggler(RankRule):
    name = "distributed/straggler"
    examines = "interval between comparisons with another rank"
    if_absent = "the ranks do not average their gradients"
    uses = (Component.RANKS, Component.EXCHANGE)
    plots = (PlotKind.TIME_BY_RANK,)

    def start(self) -> None:
        self._lags: BoundedDict[str, _Lag] = BoundedDict(_Lag)
        self._averages, self._intervals = False, 0

    def why_not_checked(self) -> str | None:
        ranks = self.run.ranks
        if not ranks.compared or (self._averages and self._intervals < MIN_INTERVALS):
            return ranks.skip_reason or "too few updates could be timed on two ranks; train for more steps"
        return None

    @on(SnapshotPair)
    def on_snapshot_pair(self, fact: SnapshotPair) -> None:
        own = fact.own
        if not own.options or not (own.wrapped_at or own.event(RankEventKind.REDUCE)):
            return
        self._averages = True
        if own.number < FIRST_UPDATE:
            return
        lag = self._lags[own.track]
        previous, lag.latest = lag.latest, fact
        if previous is None:
            return
        self._intervals += 1
        self.examined()
        behind, step = _behind(previous, fact)
        lag.start = lag.start if lag.intervals else previous
        lag.intervals = lag.intervals + 1 if behind >= max(MIN_SECONDS, MIN_SHARE * step) else 0
        # Only the slower rank reports, so that the finding's ranks are the stragglers.
        if lag.intervals == MIN_INTERVALS and lag.start is not None and not self.has_reported(own.backward_at):
            behind, step = _behind(lag.start, fact)
            self.report(
                Severity.NOTE,
                f"rank {own.rank} holds the others up by {wording.duration(behind)} on each update",
                at=own.backward_at,
                fix="even out the ranks' data, and move work that one rank does alone out of the step",
                details=[
                    f"rank {own.rank} was compared with rank {fact.peer.rank} over updates {lag.start.own.number} "
                    f"to {own.number}, which took {wording.duration(step)} each"
                ],
                evidence={"rank": own.rank, "seconds_behind": behind, "seconds": step},
            )


def _behind(start: SnapshotPair, end: SnapshotPair) -> tuple[float, float]:
    """Return, in seconds per update, how much longer this rank was busy than the other, and the total time."""
    updates = end.own.number - start.own.number
    extra = (end.own.busy - start.own.busy) - (end.peer.busy - start.peer.busy)
    return extra / updates, (end.own.elapsed - start.own.elapsed) / updates
