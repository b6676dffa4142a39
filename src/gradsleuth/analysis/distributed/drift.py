"""Why two replicas parted, from the snapshots on either side of the moment when they did."""

from __future__ import annotations

import enum
import re
from dataclasses import dataclass, field
from functools import cached_property

from gradsleuth.analysis.code import branches, source
from gradsleuth.facts.ranks import DdpMembership, ParameterReplica, RankEvent, RankEventKind, RankSnapshot, SnapshotPair
from gradsleuth.facts.subjects import Site

SAME = 1e-12  # Relative. Equal tensors give equal sketches, but for float64 rounding on unlike processors.
OTHER_GRADIENT = 1e-5  # Relative. A sum over ranks in another order differs by some float32 roundings.

_MEANT_LOCAL = re.compile(r"local(?!_?rank)|personal|private|expert|shard|per.?rank|client|probe", re.IGNORECASE)
_INITIALISES = r"\binit\.\w+_\(|reset_parameters\(|\.apply\(|\.(normal|uniform)_\(|init_weights\("
_EDITS_GRADIENT = r"\.grad(\.data)?(\.(?!zero_)\w+_\(| [-+*/]?= (?!None))"
_THAWS = r"requires_grad = (?!False)|requires_grad_\((?!False)"
_SPLITS_DATA = r"\[[^\]]*rank(\(\))?::|\.(chunk|tensor_split)\(.*\)\[.*rank"


class DriftKind(enum.Enum):
    ADDED = enum.auto()
    THAWED = enum.auto()
    MOVED = enum.auto()
    OUTSIDE = enum.auto()
    NO_SYNC = enum.auto()
    BYPASS = enum.auto()
    EXTRA_PASS = enum.auto()
    HOOK = enum.auto()
    CLIP = enum.auto()
    GRADIENT = enum.auto()
    LOAD = enum.auto()
    LOAD_STATE = enum.auto()
    START = enum.auto()
    SKIP = enum.auto()
    OPTION = enum.auto()
    EDIT = enum.auto()
    MISSED = enum.auto()
    UNREDUCED = enum.auto()
    ALONE = enum.auto()


@dataclass(frozen=True)
class DriftCause:
    kind: DriftKind
    site: Site | None
    names: list[str]
    may_be_meant: bool = False
    what: str = ""
    """The values that differ."""
    step: int | None = None
    """On which it first happened, where that is known."""


def pairs(fact: SnapshotPair) -> dict[str, tuple[ParameterReplica, ParameterReplica]]:
    theirs = {replica.name: replica for replica in fact.peer.replicas}
    return {own.name: (own, theirs[own.name]) for own in fact.own.replicas if own.name in theirs}


def gaps(fact: SnapshotPair) -> dict[str, float]:
    """Of the parameters whose weights differ at all."""
    every = {name: own.weights.gap(peer.weights) for name, (own, peer) in pairs(fact).items()}
    return {name: gap for name, gap in every.items() if gap > SAME}


@dataclass
class ReplicaDivergence:
    before: SnapshotPair | None
    """The last comparison in which these parameters agreed."""
    at: SnapshotPair
    """The first in which they did not."""
    names: list[str]
    later: list[SnapshotPair] = field(default_factory=list)

    @cached_property
    def replicas(self) -> dict[str, tuple[ParameterReplica, ParameterReplica]]:
        return pairs(self.at)

    @property
    def moments(self) -> list[SnapshotPair]:
        return [each for each in (self.before, self.at, *self.later) if each is not None]

    @property
    def sides(self) -> list[RankSnapshot]:
        """In an order that both ranks agree on."""
        return sorted((self.at.own, self.at.peer), key=lambda side: side.rank)

    def event(self, kind: RankEventKind) -> RankEvent | None:
        every = (side.event(kind) for each in self.moments for side in (each.own, each.peer))
        return min(filter(None, every), key=lambda event: (event.step, event.site or ("", 0)), default=None)

    def gradients(self, *, differing: bool) -> list[str]:
        """As they were when the ranks parted. Later, other weights would set them apart anyway."""
        moment = self.at if self.before is None or self.at.own.number - self.before.own.number > 1 else self.before
        return [
            name
            for name, (own, peer) in pairs(moment).items()
            if own.gradient and peer.gradient and (own.gradient.norm or peer.gradient.norm)
            if (own.gradient.gap(peer.gradient) > OTHER_GRADIENT) == differing
        ]


def cause(parting: ReplicaDivergence) -> DriftCause | None:
    """None where nothing shows that the parameters were meant to be replicas."""
    if parting.at.own.wrapped_at is None:
        return _by_hand(parting)
    if all(parting.replicas[name][0].tie is DdpMembership.OUTSIDE for name in parting.names):
        return _outside(parting, parting.names)
    return _load(parting) or _unheld(parting) or _wrapped(parting)


def _wrapped(parting: ReplicaDivergence) -> DriftCause:
    names, own = parting.names, parting.at.own
    if parting.before is None and own.updates == parting.at.peer.updates <= 1:
        return _start(parting, names)
    differing = parting.gradients(differing=True)
    # A program may go round the wrapper and average the gradients itself.
    for event_kind, kind in ((RankEventKind.NO_SYNC, DriftKind.NO_SYNC), (RankEventKind.BYPASS, DriftKind.BYPASS)):
        if (event := parting.event(event_kind)) and (differing or not parting.event(RankEventKind.REDUCE)):
            return DriftCause(kind, event.site, names, step=event.step)
    if found := _optimizer(parting):
        return found
    if not set(differing) & set(names):
        return _edit(parting)
    edits = [*branches.matching(own.backward_at, _EDITS_GRADIENT)]
    for event_kind, kind in (
        (RankEventKind.EDIT_GRADIENT, DriftKind.GRADIENT),
        (RankEventKind.EXTRA_PASS, DriftKind.EXTRA_PASS),
        (RankEventKind.CLIP, DriftKind.CLIP),
        (RankEventKind.HOOK, DriftKind.HOOK),
    ):
        if event := parting.event(event_kind):
            return DriftCause(kind, event.site, names)
    return DriftCause(DriftKind.GRADIENT, edits[0] if len(edits) == 1 else own.step_at, names)


def _unheld(parting: ReplicaDivergence) -> DriftCause | None:
    """Through the norm, clipping spreads the gradient of one parameter that is not averaged to all the others."""
    suspects = list(gaps(parting.at)) if parting.event(RankEventKind.CLIP) else parting.names
    agreeing = set(parting.gradients(differing=False))
    for tie, kind in (
        (DdpMembership.ADDED, DriftKind.ADDED),
        (DdpMembership.MOVED, DriftKind.MOVED),
        (DdpMembership.THAWED, DriftKind.THAWED),
    ):
        names = [name for name in suspects if parting.replicas[name][0].tie is tie]
        if names and agreeing.issuperset(names):
            return _start(parting, names) if parting.before is None else None
        if names:
            site = parting.replicas[names[0]][0].tie_at
            if tie is DdpMembership.THAWED:
                site = next(branches.matching(parting.at.own.wrapped_at, _THAWS), parting.at.own.wrapped_at)
            return DriftCause(kind, site, names, tie is DdpMembership.ADDED and _looks_local(parting, names))
    outside = [
        name for name in suspects if parting.replicas[name][0].tie is DdpMembership.OUTSIDE and name not in agreeing
    ]
    found = _outside(parting, outside) if outside else None
    return None if found is None or found.may_be_meant else found


def _outside(parting: ReplicaDivergence, names: list[str]) -> DriftCause | None:
    if set(parting.gradients(differing=False)).issuperset(names) and parting.event(RankEventKind.REDUCE):
        return _by_hand(parting)
    return DriftCause(DriftKind.OUTSIDE, parting.replicas[names[0]][0].tie_at, names, _looks_local(parting, names))


def _looks_local(parting: ReplicaDivergence, names: list[str]) -> bool:
    words = " ".join([*names, source.line(parting.replicas[names[0]][0].tie_at).partition("#")[0]])
    return parting.event(RankEventKind.SPLIT_MODEL) is not None or _MEANT_LOCAL.search(words) is not None


def _by_hand(parting: ReplicaDivergence) -> DriftCause | None:
    if parting.event(RankEventKind.SPLIT_MODEL):
        return None
    names, reduce, broadcast = (
        parting.names,
        parting.event(RankEventKind.REDUCE),
        parting.event(RankEventKind.BROADCAST),
    )
    agreeing, own = parting.gradients(differing=False), parting.at.own
    if reduce is None:
        sampler = parting.event(RankEventKind.SPLIT_DATA)
        splits = sampler is not None or any(branches.matching(own.backward_at, _SPLITS_DATA))
        alike = parting.before is not None and own.options == parting.at.peer.options
        if (
            not (splits or (alike and (broadcast or parting.event(RankEventKind.WRAP))))
            or own.options != parting.at.peer.options
        ):
            return None
        site = parting.replicas[names[0]][0].tie_at
        return DriftCause(DriftKind.ALONE, site, names, _looks_local(parting, names) or not (alike or sampler))
    if parting.before is None:
        started = [name for name in names if name in agreeing]
        return (_load(parting) or _start(parting, started)) if started else None
    missed = [name for name in parting.gradients(differing=True) if name in names]
    if missed and not agreeing and (clip := parting.event(RankEventKind.CLIP)) and _is_by_rank(clip.site):
        return DriftCause(DriftKind.CLIP, clip.site, names)
    if found := _load(parting) or _optimizer(parting):
        return found
    if missed:
        return DriftCause(
            DriftKind.MISSED if agreeing else DriftKind.UNREDUCED, reduce.site, missed, _looks_local(parting, missed)
        )
    return _edit(parting) if set(agreeing) & set(names) else None


def _is_by_rank(site: Site | None) -> bool:
    return branches.BY_RANK.search(source.line(site) + source.line(branches.guard(site))) is not None


def _load(parting: ReplicaDivergence) -> DriftCause | None:
    """One that came since they last agreed. DDP's constructor undoes those before it."""
    since = 0 if parting.before is None else min(parting.before.own.step, parting.before.peer.step)
    loads = {name: [r.loaded for r in parting.replicas[name] if r.loaded] for name in parting.names}
    loads = {name: recent for name, events in loads.items() if (recent := [e for e in events if e.step >= since])}
    if not loads:
        return None
    events = next(iter(loads.values()))
    event = max(events, key=lambda event: (event.step, event.site or ("", 0)))
    wrapped_at = parting.at.own.wrapped_at
    if not event.step and event.site and wrapped_at and event.site.file == wrapped_at.file and len(events) == 2:
        return None  # Every rank loaded before training, which says nothing about what came after.
    return DriftCause(
        DriftKind.LOAD, event.site, list(loads), what="both" if len(events) == 2 else "", step=event.step or None
    )


def _start(parting: ReplicaDivergence, names: list[str]) -> DriftCause:
    wrapped_at, made_at = parting.at.own.wrapped_at, parting.replicas[names[0]][0].tie_at
    later = next(branches.matching(wrapped_at, _INITIALISES), None)
    if wrapped_at is not None and parting.replicas[names[0]][0].tie is DdpMembership.HELD:
        return DriftCause(DriftKind.START, later if later and later.line > wrapped_at.line else wrapped_at, names)
    return DriftCause(DriftKind.START, made_at, names)


def _optimizer(parting: ReplicaDivergence) -> DriftCause | None:
    names, (first, second) = parting.names, parting.sides
    if (first.updates, first.rhythm) != (second.updates, second.rhythm):
        before = parting.before
        late = before is not None and before.own.passes != before.peer.passes
        step = min(before.own.step, before.peer.step) if before is not None and late else None
        return DriftCause(DriftKind.SKIP, first.step_at or second.step_at, names, step=step)
    for moment in parting.moments:
        sides = sorted((moment.own, moment.peer), key=lambda side: side.rank)
        groups = zip(sides[0].options, sides[1].options, strict=False)
        for ours, theirs in (pair for one, other in groups for pair in zip(one, other, strict=False)):
            if ours != theirs:
                events = [
                    side.event(kind) for kind in (RankEventKind.LOAD_STATE, RankEventKind.SCHEDULE) for side in sides
                ]
                site = next((event.site for event in events if event), None) if moment.own.number > 1 else None
                if moment.own.number > 1 and site is None:
                    site = next(branches.matching(first.step_at, rf"\['{ours.partition('=')[0]}'\] [*/]?="), None)
                what = f"{ours} on rank {sides[0].rank} and {theirs} on rank {sides[1].rank}"
                return DriftCause(DriftKind.OPTION, site or first.built_at, names, what=what)
    states = [event for side in (first, second) if (event := side.event(RankEventKind.LOAD_STATE))]
    return DriftCause(DriftKind.LOAD_STATE, states[0].site, names) if len(states) == 1 else None


def _edit(parting: ReplicaDivergence) -> DriftCause:
    event = parting.event(RankEventKind.EDIT)
    return DriftCause(DriftKind.EDIT, event.site if event else parting.at.own.step_at, parting.names)
