"""Replicas that should hold the same weights have drifted apart.

Each rank then trains its own model on a share of the data, and the checkpoint holds only one of those models. The
finding names the cause: a bypassed wrapper, an optimizer step after `no_sync()`, a parameter that the wrapper does not
know, a hand-written reduction that misses some gradients, or weights, options, clipping or steps that differ between
ranks. The rule does not report sharded or ignored parameters, or ranks that average their weights now and then. If each
rank may be meant to have its own copy of a parameter, the finding is a note.

Bad:

    model = DistributedDataParallel(model)
    for x, y in batches[rank::2]:
        optimizer.zero_grad()
        loss_fn(model.module(x), y).backward()
        optimizer.step()

Good:

    model = DistributedDataParallel(model)
    for x, y in batches[rank::2]:
        optimizer.zero_grad()
        loss_fn(model(x), y).backward()
        optimizer.step()
"""

from dataclasses import dataclass

from gradsleuth.analysis.code import branches
from gradsleuth.analysis.distributed import drift
from gradsleuth.analysis.distributed.drift import DriftCause, DriftKind, ReplicaDivergence
from gradsleuth.facts.ranks import DdpMembership, SnapshotPair, WeightsAveraged
from gradsleuth.rules import wording
from gradsleuth.rules.base import BoundedDict, Component, Parameter, Severity, Site, on
from gradsleuth.rules.distributed.several_ranks import RankRule

MIN_GAP = 1e-5  # A relative gap. Different processors' float32 rounding adds up to this in 10,000 updates.

_ABOUT_A_PARAMETER = (DriftKind.ADDED, DriftKind.THAWED, DriftKind.MOVED, DriftKind.OUTSIDE)
_NOT_REDUCED = (DriftKind.NO_SYNC, DriftKind.BYPASS, DriftKind.MISSED, DriftKind.UNREDUCED, DriftKind.ALONE)
# These causes are part of a valid technique, such as local SGD, if the ranks average their weights now and then.
_FINE_IF_AVERAGED = (*_NOT_REDUCED, *_ABOUT_A_PARAMETER, DriftKind.HOOK, DriftKind.EDIT)
_UNEQUAL_STEPS = (DriftKind.SKIP, DriftKind.CLIP, DriftKind.OPTION, DriftKind.EDIT, DriftKind.GRADIENT)
_NEVER_INTENDED = (DriftKind.THAWED, DriftKind.MOVED)


@dataclass
class _History:
    """The comparisons of one set of parameters with another rank: when they last agreed, and how they diverged."""

    agreed: SnapshotPair | None = None
    divergence: ReplicaDivergence | None = None
    cause: DriftCause | None = None
    judged: bool = False


class ReplicasDrift(RankRule):
    name = "distributed/replicas-drift"
    examines = "comparison of weights with another rank"
    uses = (Component.RANKS, Component.EXCHANGE)
    explains = ("loop/missing-step", "loop/scheduler-never-stepped", "update/state-lost")

    def start(self) -> None:
        self._histories: BoundedDict[tuple[str, bool], _History] = BoundedDict(_History)
        self._averaged: BoundedDict[str, bool] = BoundedDict(bool)

    def why_not_checked(self) -> str | None:
        ranks = self.run.ranks
        if not ranks.compared:
            return ranks.skip_reason or "no other rank reported an update to the same parameters"
        return None

    @on(SnapshotPair)
    def on_snapshot_pair(self, fact: SnapshotPair) -> None:
        own = fact.own
        if not own.options and own.updates and fact.peer.updates:
            return  # This is a wrapper's snapshot, and its optimizers' snapshots are compared instead.
        self.examined()
        gaps, memberships = drift.gaps(fact), {replica.name: replica.tie for replica in own.replicas}
        for outside in {tie is DdpMembership.OUTSIDE for tie in memberships.values()}:
            apart = {name: gap for name, gap in gaps.items() if (memberships[name] is DdpMembership.OUTSIDE) == outside}
            self._compare(self._histories[own.track, outside], fact, apart)

    @on(WeightsAveraged)
    def on_weights_averaged(self, fact: WeightsAveraged) -> None:
        self._averaged[fact.track] = True
        for (track, _), history in self._histories.items():
            if track == fact.track and history.cause is not None and history.cause.kind in _FINE_IF_AVERAGED:
                self.withdraw(history.cause.site)

    def _compare(self, history: _History, fact: SnapshotPair, apart: dict[str, float]) -> None:
        if not apart:
            if history.cause is not None:
                self.withdraw(history.cause.site)
            self._averaged[fact.own.track] |= history.judged
            history.agreed, history.divergence, history.cause, history.judged = fact, None, None, False
        elif history.divergence is None:
            history.divergence = ReplicaDivergence(history.agreed, fact, list(apart))
        elif not history.judged and max(apart.values()) > MIN_GAP:
            history.divergence.later, history.judged = [fact], True
            history.cause = cause = drift.cause(history.divergence)
            if cause is not None and not (self._averaged[fact.own.track] and cause.kind in _FINE_IF_AVERAGED):
                self._report(cause, history.divergence, fact, max(apart.values()))

    def _report(self, cause: DriftCause, divergence: ReplicaDivergence, latest: SnapshotPair, gap: float) -> None:
        first, second = divergence.sides
        parameters = [Parameter(serial, True, name) for serial, name in enumerate(cause.names)]
        reason, fix = cause.kind.value
        if cause.kind in _ABOUT_A_PARAMETER:
            reason = f"{cause.names[0]} {reason} its gradient"
        elif cause.kind is DriftKind.LOAD and cause.what:
            reason = "the ranks load different weights"
        agreed = 0 if divergence.before is None else divergence.before.own.step
        exact = divergence.before is not None and divergence.at.own.number - divergence.before.own.number == 1
        step = cause.step or (agreed if exact else None)
        when = f"on step {step}" if step else f"between steps {agreed} and {first.step}"
        if divergence.before is None and first.updates == second.updates == 1:
            when = "before their first update"
        details = [
            f"ranks {first.rank} and {second.rank} diverged {when}, in {wording.names(parameters)}",
            f"by step {latest.own.step}, the weights differ by up to {wording.figure(gap)} of their size",
            *([cause.what] if cause.kind is DriftKind.OPTION else []),
        ]
        doubtful = cause.kind in _FINE_IF_AVERAGED and cause.kind not in _NEVER_INTENDED
        self.report(
            Severity.NOTE if cause.may_be_intended else Severity.WARNING if doubtful else Severity.ERROR,
            f"the replicas drift apart: {reason}",
            at=cause.site or first.step_at or first.wrapped_at,
            fix=fix + ("; ignore this if each rank is meant to have its own copy" if cause.may_be_intended else ""),
            related=_related(cause, divergence),
            parameters=parameters,
            details=details,
            evidence={
                "cause": cause.kind.name.lower(),
                "first_step": step or (agreed and first.step),
                "distance": gap,
                "parameters": len(parameters),
            },
        )


def _related(cause: DriftCause, divergence: ReplicaDivergence) -> list[tuple[Site | None, str]]:
    first, second = divergence.sides
    wrapped = (first.wrapped_at, "the model is wrapped here")
    stepped = (first.step_at or second.step_at, "the optimizer steps here")
    if cause.kind in (*_UNEQUAL_STEPS, DriftKind.LOAD, DriftKind.LOAD_STATE):
        return [(branches.guarding_if(cause.site), "this condition decides whether the reported line runs"), stepped]
    if cause.kind is DriftKind.ALONE:
        return [(first.built_at, "this optimizer trains the parameters"), stepped]
    if cause.kind is DriftKind.OUTSIDE:
        return [wrapped, (first.built_at, "this optimizer trains the parameters")]
    return [stepped, wrapped] if cause.kind is DriftKind.NO_SYNC else [wrapped, stepped]
