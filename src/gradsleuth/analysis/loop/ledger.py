"""Track which backward passes each `.grad` holds, and what became of each pass. Only measured steps are tracked."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from gradsleuth._weak import WeakKeyDictionary
from gradsleuth.facts.base import Fact, on
from gradsleuth.facts.loop import Clip, ScalerStep
from gradsleuth.facts.measurements import (
    MeasuredBackward,
    MeasuredClip,
    MeasuredUpdate,
    MeasuredZeroGrad,
    ParameterSnapshot,
    ParameterUse,
    SamplingGap,
    SkippedUpdate,
    Unscale,
)
from gradsleuth.facts.subjects import Optimizer, Parameter, Site

MAX_CONTRIBUTIONS = 16  # Backward passes remembered for one accumulated gradient: the oldest and the latest ones.
MEASURING_LIMIT = 1e6  # A clipping limit this high is the usual way to read the gradient norm without clipping.


@dataclass(eq=False)
class BackwardPass:
    """One measured backward pass, and what has become of its gradients so far."""

    step: int
    site: Site | None
    loss: float | None
    scale: float | None
    reached: dict[Parameter, ParameterUse]
    has_other_purpose: bool
    """It gave gradients to hooks, or to a tensor that belongs to no model or optimizer, such as an input."""
    differentiated: bool
    """`torch.autograd.grad` ran since the previous backward pass."""
    owners: list[Optimizer] = field(default_factory=list)
    """The optimizers that it was meant for: the next one to step, and any that follow before another backward pass."""
    used: bool = False
    """Some of its gradients were applied or read, or were rightly dropped because they were not finite."""
    applied: bool = False
    cleared_at: Site | None = None
    remaining: int = 0
    """How many parameters still hold its contribution."""

    @property
    def loss_identity(self) -> tuple[Site | None, int]:
        """A key that is equal for passes of the same loss. The line is not enough: losses may share a helper."""
        return self.site, hash(frozenset(p for p in self.reached if p.optimizers))


@dataclass(eq=False)
class Contribution:
    """The part that one backward pass added to one parameter's gradient."""

    origin: BackwardPass
    applied_by: list[Optimizer] = field(default_factory=list)
    uses: int = 0
    """How many times it has been applied or read."""
    clipped: bool = False
    unscaled: int = 0
    edited: bool = False
    cleared_at: Site | None = None


@dataclass
class GradientState:
    """What one parameter's `.grad` holds now."""

    contributions: list[Contribution] = field(default_factory=list)
    norm: float | None = 0.0
    """The norm at the latest snapshot. None if it could not be read, or if PyTorch has changed the gradient since."""
    untracked: bool = False
    """The gradient holds something that no measured backward pass put there."""
    modified: bool = False
    """The program has changed the gradient since an optimizer last stepped this parameter."""
    lost: Contribution | None = None
    """The latest contribution that was zeroed without being applied, since an optimizer last stepped this parameter."""


@dataclass(slots=True)
class AppliedGradient:
    """What a parameter's `.grad` held when an optimizer stepped. The last three fields are `GradientState`'s."""

    fresh: list[Contribution]
    """The contributions that this optimizer applies for the first time."""
    stale: list[Contribution]
    """The contributions that this optimizer has applied before."""
    untracked: bool
    modified: bool
    lost: Contribution | None

    @property
    def empty(self) -> bool:
        return not (self.fresh or self.stale or self.untracked)


@dataclass(slots=True)
class GradientsApplied(Fact):
    """An optimizer stepped, and the ledger knows which backward passes its gradients came from."""

    update: MeasuredUpdate
    gradients: dict[Parameter, AppliedGradient]
    passes: list[BackwardPass]
    """The latest backward passes since this optimizer's previous step."""

    @property
    def fresh(self) -> list[Contribution]:
        """The contributions, over all its parameters, that the optimizer applies for the first time."""
        return [contribution for gradient in self.gradients.values() for contribution in gradient.fresh]


@dataclass(slots=True)
class BackwardResolved(Fact):
    """All gradients of a backward pass have been zeroed, so it is now known whether they were used."""

    origin: BackwardPass


class GradientLedger:
    def __init__(self) -> None:
        self.clips = self.scales = False
        """Whether the program has clipped gradients, and whether it has used a GradScaler, on any step."""
        self._states: WeakKeyDictionary[Parameter, GradientState] = WeakKeyDictionary()
        self._recent: list[BackwardPass] = []
        self._unowned: list[BackwardPass] = []
        """The latest run of consecutive backward passes. An optimizer that steps now becomes one of their owners."""
        self._last_step: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()

    def state(self, parameter: Parameter) -> GradientState:
        return self._states.get(parameter) or self._states.setdefault(parameter, GradientState())

    def contributions(self, parameters: Iterable[Parameter]) -> list[Contribution]:
        return [contribution for parameter in parameters for contribution in self.state(parameter).contributions]

    @on(Clip)
    def on_clip(self, _: Fact) -> None:
        self.clips = True

    @on(ScalerStep)
    def on_scaler_step(self, _: Fact) -> None:
        self.scales = True

    @on(SamplingGap)
    def on_sampling_gap(self, _: Fact) -> None:
        self._states.clear()
        self._recent, self._unowned = [], []

    @on(MeasuredBackward)
    def on_measured_backward(self, fact: MeasuredBackward) -> list[Fact]:
        resolved = self._reconcile(fact.before)
        self.scales |= fact.scale not in (None, 1)
        for parameter in fact.before.read:
            self.state(parameter).lost = None
        reaches_inputs = any(not (p.declared or p.optimizers or p.unregistered) for p in fact.written)
        purpose = fact.has_gradient_hooks or reaches_inputs
        origin = BackwardPass(fact.step, fact.site, fact.loss, fact.scale, fact.reached, purpose, fact.differentiated)
        overflowed = any(g.norm is not None and not math.isfinite(g.norm) for g in fact.after.gradients.values())
        origin.used = overflowed or bool(fact.after.read & fact.written)
        # L-BFGS reads the gradients itself, after each call of its closure.
        origin.used |= fact.in_closure and any(o.kind == "LBFGS" for p in fact.written for o in p.optimizers)
        if self._unowned and self._unowned[0].owners:
            self._unowned = []
        self._unowned = [*self._unowned[-MAX_CONTRIBUTIONS:], origin]
        self._recent = [*self._recent[-MAX_CONTRIBUTIONS:], origin]
        for parameter in fact.after.scope:
            state, gradient = self.state(parameter), fact.after.gradients.get(parameter)
            state.norm = 0.0 if gradient is None else gradient.norm
            if state.norm == 0:  # This also covers an optimizer that steps and zeroes inside backward().
                state.contributions, state.untracked = [], False
            elif parameter in fact.written:
                if len(state.contributions) >= MAX_CONTRIBUTIONS:
                    del state.contributions[1]
                state.contributions.append(Contribution(origin))
                origin.remaining += 1
        return resolved

    @on(MeasuredZeroGrad)
    def on_measured_zero_grad(self, fact: MeasuredZeroGrad) -> list[Fact]:
        return self._reconcile(fact.after, fact.site)

    @on(MeasuredClip)
    def on_measured_clip(self, fact: MeasuredClip) -> list[Fact]:
        resolved, self.clips = self._reconcile(fact.before), True
        for parameter in fact.before.gradients:
            state = self.state(parameter)
            state.norm = None if state.norm != 0 else 0.0
            for contribution in state.contributions:
                contribution.clipped = True
                contribution.origin.used |= fact.limit >= MEASURING_LIMIT
        return resolved

    @on(Unscale)
    def on_unscale(self, fact: Unscale) -> list[Fact]:
        resolved = self._reconcile(fact.before)
        for contribution in self.contributions(fact.before.gradients):
            contribution.unscaled += 1
        self._accept(fact.after)
        return resolved

    @on(SkippedUpdate)
    def on_skipped_update(self, fact: SkippedUpdate) -> None:
        for contribution in self.contributions(fact.optimizer.parameters):
            contribution.uses += 1
            contribution.origin.used = True

    @on(MeasuredUpdate)
    def on_measured_update(self, fact: MeasuredUpdate) -> list[Fact]:
        optimizer = fact.optimizer
        resolved = self._reconcile(fact.before)
        for origin in self._unowned:
            if optimizer not in origin.owners and len(origin.owners) < MAX_CONTRIBUTIONS:
                origin.owners.append(optimizer)
        contents = {}
        for parameter in fact.changes:
            state = self.state(parameter)
            fresh = [contribution for contribution in state.contributions if optimizer not in contribution.applied_by]
            stale = [contribution for contribution in state.contributions if optimizer in contribution.applied_by]
            contents[parameter] = AppliedGradient(fresh, stale, state.untracked, state.modified, state.lost)
            state.lost, state.modified = None, False
            for contribution in fresh:
                contribution.applied_by = [*contribution.applied_by[-1:], optimizer]
                contribution.uses += 1
                contribution.origin.used = contribution.origin.applied = True
        since = self._last_step.get(optimizer, 0)
        passes = [origin for origin in self._recent if origin.step > since]
        if passes:
            self._last_step[optimizer] = passes[-1].step
        self._accept(fact.after)
        return [*resolved, GradientsApplied(fact, contents, passes), *self._reconcile(fact.after, fact.site)]

    def _accept(self, snapshot: ParameterSnapshot) -> None:
        """Forget the norms of gradients that PyTorch changed, so that the change is not taken for the program's."""
        for parameter, gradient in snapshot.gradients.items():
            if parameter not in snapshot.read and gradient.norm != 0:
                self.state(parameter).norm = None

    def _reconcile(self, snapshot: ParameterSnapshot, site: Site | None = None) -> list[Fact]:
        """Work out what the program did to the gradients since the previous snapshot. Return the passes resolved."""
        resolved: list[Fact] = []
        for parameter in snapshot.scope:
            state, gradient = self.state(parameter), snapshot.gradients.get(parameter)
            if parameter in snapshot.read or snapshot.moved.get(parameter):
                for contribution in state.contributions:
                    contribution.uses += 1
                    contribution.origin.used = True
            if gradient is None or gradient.norm == 0:
                resolved += self._clear(state, site)
                continue
            # NaN differs from itself, so an overflowed gradient counts as edited, and rules stay silent about it.
            differs = state.norm is not None and gradient.norm != state.norm
            if gradient.replaced or differs:
                state.modified = True
                state.untracked |= not state.contributions or gradient.replaced
                for contribution in state.contributions:
                    contribution.edited = True
            state.norm = gradient.norm
        return resolved

    def _clear(self, state: GradientState, site: Site | None) -> list[Fact]:
        resolved: list[Fact] = []
        for contribution in state.contributions:
            origin = contribution.origin
            if not contribution.applied_by:
                state.lost, contribution.cleared_at = contribution, site
            origin.cleared_at = origin.cleared_at or site
            origin.remaining -= 1
            if not origin.remaining:
                resolved.append(BackwardResolved(origin))
        state.contributions, state.norm, state.untracked = [], 0.0, False
        return resolved
