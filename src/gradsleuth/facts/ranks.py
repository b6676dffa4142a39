"""What is known of a job with several ranks: what they tell each other of their weights, and of where they are."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from gradsleuth.facts.base import Fact
from gradsleuth.facts.batches import Loader
from gradsleuth.facts.subjects import Parameter, Site

MAX_SPANS = 6  # Of ranks, in one phrase.


@dataclass
class RankCoverage:
    """How far this rank could be compared with another."""

    world: int = 1
    compared: int = 0
    skip_reason: str = ""


class ReplicaSketch(NamedTuple):
    """A sample of a tensor, as its norm and two fixed projections, which keep distances roughly."""

    norm: float
    first: float
    second: float

    def gap(self, other: ReplicaSketch) -> float:
        """The distance to another, relative to their size."""
        distance = max(math.hypot(self.first - other.first, self.second - other.second), abs(self.norm - other.norm))
        return distance and distance / max(self.norm, other.norm)


class DdpMembership(str, enum.Enum):
    """How a parameter stands to `DistributedDataParallel`."""

    HELD = "held"
    ADDED = "added"
    THAWED = "thawed"
    MOVED = "moved"
    OUTSIDE = "outside"
    """It is in no wrapped module."""


class RankEventKind(str, enum.Enum):
    """Something that a rank did, which can explain why it differs from another."""

    NO_SYNC = "no_sync"
    BYPASS = "bypass"
    EXTRA_PASS = "extra pass"
    HOOK = "hook"
    CLIP = "clip"
    SCHEDULE = "schedule"
    LOAD = "load"
    LOAD_STATE = "load state"
    EDIT = "edit"
    EDIT_GRADIENT = "edit gradient"
    REDUCE = "reduce"
    """A collective of the program's own carried gradients."""
    BROADCAST = "broadcast"
    """One carried parameters."""
    SPLIT_MODEL = "split model"
    """One carried activations, as in tensor, pipeline and expert parallelism."""
    SPLIT_DATA = "split data"
    """A `DistributedSampler` was read."""
    WRAP = "wrap"
    """Another model is wrapped."""


class RankEvent(NamedTuple):
    kind: RankEventKind
    site: Site | None
    step: int


class ParameterReplica(NamedTuple):
    """One parameter, just before an update."""

    name: str
    weights: ReplicaSketch
    gradient: ReplicaSketch | None
    tie: DdpMembership
    tie_at: Site | None
    """The line that gave it that standing, or else made it."""
    loaded: RankEvent | None


@dataclass(frozen=True)
class RankSnapshot:
    """One set of parameters on one rank, at a moment that every rank comes to."""

    rank: int
    track: str
    """The same on every rank for the same set of parameters."""
    number: int
    """Of the update or, for the track of a wrapper, of its synchronised forward pass."""
    step: int
    updates: int
    replicas: tuple[ParameterReplica, ...]
    wrapped_at: Site | None
    step_at: Site | None
    built_at: Site | None = None
    backward_at: Site | None = None
    events: tuple[RankEvent, ...] = ()
    options: tuple[tuple[str, ...], ...] = ()
    """Such as "lr=0.1", for each group of the optimizer."""
    passes: int = 0
    rhythm: int = 0
    """A digest of how many passes went into each update so far."""
    batch: int | None = None
    """A digest of the latest batch."""
    loss: float | None = None
    busy: float = 0.0
    """The seconds so far outside backward passes and collectives, where ranks wait for each other."""
    elapsed: float = 0.0

    def event(self, kind: RankEventKind) -> RankEvent | None:
        return next((event for event in self.events if event.kind is kind), None)


@dataclass(slots=True)
class SnapshotPair(Fact):
    """Another rank's snapshot of the same moment has arrived. Those of one track come in order."""

    own: RankSnapshot
    peer: RankSnapshot


@dataclass(slots=True)
class WeightsAveraged(Fact):
    """A track's weights changed outside its optimizer in a way that averaging them over the ranks would explain."""

    track: str


@dataclass(slots=True)
class SamplerStarted(Fact):
    """A loader begins a pass in the order of a `DistributedSampler`."""

    loader: Loader
    site: Site | None
    built_at: Site | None
    order: tuple[int, ...] | None
    """All that decides its shuffle. None if it does not shuffle."""
    replicas: int


class Usage(NamedTuple):
    """A module of the user's holds a layer or a parameter under this name."""

    attribute: str
    forward_at: Site


@dataclass(slots=True)
class ReductionUnfinished(Fact):
    """`DistributedDataParallel` raised, because parameters had no gradient from the previous pass."""

    site: Site | None
    wrapped_at: Site | None
    parameters: list[Parameter]
    held: int
    usages: list[Usage]
    """Of the first of them, innermost first."""
    skipped_backward: bool
    """No backward pass has run since the previous forward pass."""
    searches: bool
    """It has `find_unused_parameters=True`."""


class RankState(str, enum.Enum):
    RUNNING = "running"
    WAITING = "waiting"
    TIMED_OUT = "timed out"
    CUT_OFF = "cut off"
    """Its wait ended because a connection closed."""
    FINISHED = "finished"
    STOPPED = "stopped"
    CRASHED = "crashed"


@dataclass(frozen=True)
class RankStatus:
    rank: int
    state: RankState
    step: int
    collectives: int
    """How many of the program's own have returned."""
    stack: tuple[Site, ...] = ()
    """The user's lines, innermost first."""
    call: str = ""
    """What it waits in."""
    seconds: float = 0.0
    """For how long it has been there."""


@dataclass(slots=True)
class HangReport(Fact):
    """This rank has waited too long, or its wait has failed."""

    own: RankStatus
    others: list[RankStatus]
    """The latest word from each."""
    silent: set[int]
    """Those that have stopped giving word, or never gave any."""
    store_lost: bool


@dataclass(slots=True)
class WaitEnded(Fact):
    """The wait of the latest roll call came to a good end."""


def phrase(ranks: Iterable[int]) -> str:
    """Such as "rank 3", or "ranks 0-2, 7"."""
    ordered = sorted(set(ranks))
    spans: list[list[int]] = []
    for rank in ordered:
        if spans and spans[-1][-1] == rank - 1:
            spans[-1].append(rank)
        else:
            spans.append([rank])
    parts = [f"{span[0]}-{span[-1]}" if len(span) > 2 else ", ".join(map(str, span)) for span in spans[:MAX_SPANS]]
    more = sum(map(len, spans[MAX_SPANS:]))
    return f"rank{'s' if len(ordered) > 1 else ''} {', '.join(parts)}" + (f" and {more} more" if more else "")
