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
from gradsleuth.rules.base import BoundedDict, Component, Parameter, Rule, Severity, Site, on

MIN_GAP = 1e-5  # A relative gap. Different processors' float32 rounding adds up to this in 10,000 updates.

_THEN_WRAP = "and only then wrap the model in DistributedDataParallel"
_REASON_AND_FIX = {
    DriftKind.ADDED: (
        "was attached after the model was wrapped, so DDP never averages",
        f"finish the model first, {_THEN_WRAP}",
    ),
    DriftKind.THAWED: (
        "was frozen when the model was wrapped, so DDP never averages",
        "wrap the model in a new DistributedDataParallel after unfreezing",
    ),
    DriftKind.MOVED: (
        "was converted after the model was wrapped, so DDP no longer averages",
        f"move and cast the model first, {_THEN_WRAP}",
    ),
    DriftKind.OUTSIDE: (
        "is in no wrapped module, so nothing averages",
        "make it a part of the module that DistributedDataParallel wraps, or wrap it too",
    ),
    DriftKind.NO_SYNC: (
        "the optimizer steps after a backward pass under no_sync(), on gradients that were never averaged",
        "run the last forward and backward pass before each step outside no_sync()",
    ),
    DriftKind.BYPASS: (
        "the forward pass bypasses the DistributedDataParallel wrapper, so gradients are not averaged",
        "call the wrapper itself, not the module inside it or one of its methods",
    ),
    DriftKind.EXTRA_PASS: (
        "DDP averages only the first backward pass after a forward pass, and this is a later one",
        "add the losses up and call backward() once, or call the wrapper before each backward pass",
    ),
    DriftKind.HOOK: (
        "this communication hook returns different gradients on each rank",
        "return the result of an all_reduce of the bucket",
    ),
    DriftKind.CLIP: ("the ranks clip their gradients differently", "clip on every rank, with the same limit"),
    DriftKind.GRADIENT: (
        "the gradients are changed differently on each rank after they were averaged",
        "make the same change on every rank, or make the change a part of the loss",
    ),
    DriftKind.LOAD: ("weights are loaded on some ranks only", "load the same checkpoint on every rank"),
    DriftKind.LOAD_STATE: ("the optimizer's state is loaded on some ranks only", "load the state on every rank"),
    DriftKind.START: (
        "the ranks start from different weights",
        "initialise before wrapping in DistributedDataParallel, or broadcast the weights from rank 0 afterwards",
    ),
    DriftKind.SKIP: (
        "some ranks skip an optimizer step that others take",
        "step on every rank or on none; all_reduce the condition if it depends on the batch",
    ),
    DriftKind.OPTION: (
        "the optimizer's options differ by rank",
        "use the same options: step the scheduler on every rank, and all_reduce any metric that it follows",
    ),
    DriftKind.EDIT: (
        "the gradients agree, and the weights are changed differently on each rank",
        "make every change to the weights on all ranks, with the same random numbers",
    ),
    DriftKind.MISSED: ("this reduction leaves some gradients out", "reduce the gradient of every trained parameter"),
    DriftKind.UNREDUCED: (
        "the gradients still differ when the optimizer steps, in spite of this reduction",
        "all_reduce each .grad in place, and wait for it, between backward() and step()",
    ),
    DriftKind.ALONE: (
        "the data is split between the ranks, and nothing averages their gradients",
        "wrap the model in DistributedDataParallel, and call the wrapper",
    ),
}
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


class ReplicasDrift(Rule):
    name = "distributed/replicas-drift"
    uses = (Component.RANKS,)
    explains = ("loop/missing-step", "loop/scheduler-never-stepped", "update/state-lost")

    def start(self) -> None:
        self._histories: BoundedDict[tuple[str, bool], _History] = BoundedDict(_History)
        self._averaged: BoundedDict[str, bool] = BoundedDict(bool)

    def why_not_checked(self) -> str | None:
        ranks = self.run.ranks
        if ranks.world > 1 and not ranks.compared:
            return ranks.skip_reason or "no other rank reported an update to the same parameters"
        return None

    @on(SnapshotPair)
    def on_snapshot_pair(self, fact: SnapshotPair) -> None:
        own = fact.own
        if not own.options and own.updates and fact.peer.updates:
            return  # This is a wrapper's snapshot, and its optimizers' snapshots are compared instead.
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
        reason, fix = _REASON_AND_FIX[cause.kind]
        if cause.kind in _ABOUT_A_PARAMETER:
            reason = f"{cause.names[0]} {reason} its gradient"
        elif cause.kind is DriftKind.LOAD and cause.what:
            reason = "the ranks load different weights"
        agreed = 0 if divergence.before is None else divergence.before.own.step
        exact = divergence.before is not None and divergence.at.own.number - divergence.before.own.number == 1
        step = cause.step or (agreed if exact else None)
        when = f"on step {step}" if step else f"between steps {agreed} and {first.step}"
        when = (
            "before their first update" if divergence.before is None and first.updates == second.updates == 1 else when
        )
        details = [
            f"ranks {first.rank} and {second.rank} diverged {when}, in {wording.names(parameters)}",
            f"by step {latest.own.step}, the weights differ by up to {wording.figure(gap)} of their size",
            *([cause.what] if cause.kind is DriftKind.OPTION else []),
        ]
        self.report(
            _severity(cause),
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


def _severity(cause: DriftCause) -> Severity:
    if cause.may_be_intended:
        return Severity.NOTE
    return Severity.WARNING if cause.kind in _FINE_IF_AVERAGED and cause.kind not in _NEVER_INTENDED else Severity.ERROR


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
