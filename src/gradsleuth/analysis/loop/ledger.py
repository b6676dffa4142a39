"""Which backward passes each `.grad` holds, and what became of every pass. Kept on measured steps."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from gradsleuth.facts.base import Fact, on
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

MAX_SHARES = 16  # Remembered of one accumulated gradient: the oldest, and the latest ones.
MEASURING_LIMIT = 1e6  # Clipping to this or more is the usual way to read the norm without clipping.


@dataclass(eq=False)
class BackwardPass:
    step: int
    site: Site | None
    loss: float | None
    scale: float | None
    reached: dict[Parameter, ParameterUse]
    has_other_purpose: bool
    """It fed hooks, or a tensor that is neither a model's nor an optimizer's, such as an input."""
    differentiated: bool
    """`torch.autograd.grad` ran on the way to it."""
    owners: list[Optimizer] = field(default_factory=list)
    """The optimizers that stepped next after it, with no other pass between them."""
    used: bool = False
    """Some of its gradients were applied or read, or were not finite and so rightly dropped."""
    applied: bool = False
    cleared_at: Site | None = None
    remaining: int = 0

    @property
    def loss_identity(self) -> tuple[Site | None, int]:
        """Equal for passes of one loss. Several losses may go through one helper's line."""
        return self.site, hash(frozenset(p for p in self.reached if p.optimizers))


@dataclass(eq=False)
class Contribution:
    """One pass's part of one parameter's gradient."""

    origin: BackwardPass
    applied_by: list[Optimizer] = field(default_factory=list)
    uses: int = 0
    """How many times it has been applied or read."""
    clipped: bool = False
    unscaled: int = 0
    edited: bool = False


@dataclass
class GradientState:
    shares: list[Contribution] = field(default_factory=list)
    norm: float | None = 0.0
    """At the latest look. None if it could not be read, or PyTorch has changed it since."""
    foreign: bool = False
    """It holds something that no measured pass put there."""
    touched: bool = False
    """The program has changed it since an optimizer last stepped this parameter."""
    lost: Contribution | None = None
    """The latest share that was cleared unused since an optimizer last stepped this parameter."""
    lost_at: Site | None = None


@dataclass(slots=True)
class AppliedGradient:
    """One gradient as an optimizer found it."""

    fresh: list[Contribution]
    stale: list[Contribution]
    """This optimizer has applied them before."""
    foreign: bool
    touched: bool
    lost: Contribution | None
    lost_at: Site | None

    @property
    def empty(self) -> bool:
        return not (self.fresh or self.stale or self.foreign)


@dataclass(slots=True)
class GradientsApplied(Fact):
    """An optimizer stepped, on gradients of known origin."""

    update: MeasuredUpdate
    contents: dict[Parameter, AppliedGradient]
    passes: list[BackwardPass]
    """The latest ones since its previous step."""


@dataclass(slots=True)
class BackwardResolved(Fact):
    """Nothing is left of a pass's gradients."""

    origin: BackwardPass


class GradientLedger:
    def __init__(self) -> None:
        self._accounts: WeakKeyDictionary[Parameter, GradientState] = WeakKeyDictionary()
        self._recent: list[BackwardPass] = []
        self._unowned: list[BackwardPass] = []
        self._stepped_on: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()

    def account(self, parameter: Parameter) -> GradientState:
        account = self._accounts.get(parameter)
        if account is None:
            account = self._accounts[parameter] = GradientState()
        return account

    def shares(self, parameters: Iterable[Parameter]) -> list[Contribution]:
        return [share for parameter in parameters for share in self.account(parameter).shares]

    @on(SamplingGap)
    def gap(self, _: Fact) -> list[Fact]:
        self._accounts.clear()
        self._recent, self._unowned = [], []
        return []

    @on(MeasuredBackward)
    def backward(self, fact: MeasuredBackward) -> list[Fact]:
        settled = self._reconcile(fact.before)
        for parameter in fact.before.read:
            self.account(parameter).lost = None
        inputs = any(not (p.declared or p.optimizers or p.unregistered) for p in fact.written)
        origin = BackwardPass(
            fact.step,
            fact.site,
            fact.loss,
            fact.scale,
            fact.reached,
            fact.tapped or inputs,
            fact.differentiated,
        )
        overflowed = any(g.norm is not None and not math.isfinite(g.norm) for g in fact.after.gradients.values())
        origin.used = overflowed or bool(fact.after.read & fact.written)
        # L-BFGS reads the gradients itself, after each call of its closure.
        origin.used |= fact.in_closure and any(o.kind == "LBFGS" for p in fact.written for o in p.optimizers)
        if self._unowned and self._unowned[0].owners:
            self._unowned = []
        self._unowned = [*self._unowned[-MAX_SHARES:], origin]
        self._recent = [*self._recent[-MAX_SHARES:], origin]
        for parameter in fact.after.scope:
            account, gradient = self.account(parameter), fact.after.gradients.get(parameter)
            account.norm = 0.0 if gradient is None else gradient.norm
            if account.norm == 0:  # Also an optimizer that steps and clears inside backward.
                account.shares, account.foreign = [], False
            elif parameter in fact.written:
                if len(account.shares) >= MAX_SHARES:
                    del account.shares[1]
                account.shares.append(Contribution(origin))
                origin.remaining += 1
        return settled

    @on(MeasuredZeroGrad)
    def clear(self, fact: MeasuredZeroGrad) -> list[Fact]:
        return self._reconcile(fact.after, fact.site)

    @on(MeasuredClip)
    def clip(self, fact: MeasuredClip) -> list[Fact]:
        settled = self._reconcile(fact.before)
        for parameter in fact.before.gradients:
            account = self.account(parameter)
            account.norm = None if account.norm != 0 else 0.0
            for share in account.shares:
                share.clipped = True
                share.origin.used |= fact.limit >= MEASURING_LIMIT
        return settled

    @on(Unscale)
    def unscale(self, fact: Unscale) -> list[Fact]:
        settled = self._reconcile(fact.before)
        for share in self.shares(fact.before.gradients):
            share.unscaled += 1
        self._accept(fact.after)
        return settled

    @on(SkippedUpdate)
    def skip(self, fact: SkippedUpdate) -> list[Fact]:
        for share in self.shares(fact.optimizer.parameters):
            share.uses += 1
            share.origin.used = True
        return []

    @on(MeasuredUpdate)
    def update(self, fact: MeasuredUpdate) -> list[Fact]:
        optimizer = fact.optimizer
        settled = self._reconcile(fact.before)
        for origin in self._unowned:
            if optimizer not in origin.owners and len(origin.owners) < MAX_SHARES:
                origin.owners.append(optimizer)
        contents = {}
        for parameter in fact.changes:
            account = self.account(parameter)
            fresh = [share for share in account.shares if optimizer not in share.applied_by]
            stale = [share for share in account.shares if optimizer in share.applied_by]
            contents[parameter] = AppliedGradient(
                fresh, stale, account.foreign, account.touched, account.lost, account.lost_at
            )
            account.lost, account.touched = None, False
            for share in fresh:
                share.applied_by = [*share.applied_by[-1:], optimizer]
                share.uses += 1
                share.origin.used = share.origin.applied = True
        since = self._stepped_on.get(optimizer, 0)
        passes = [origin for origin in self._recent if origin.step > since]
        if passes:
            self._stepped_on[optimizer] = passes[-1].step
        self._accept(fact.after)
        return [*settled, GradientsApplied(fact, contents, passes), *self._reconcile(fact.after, fact.site)]

    def _accept(self, look: ParameterSnapshot) -> None:
        """PyTorch changed these gradients, which is no edit by the program."""
        for parameter, gradient in look.gradients.items():
            if parameter not in look.read and gradient.norm != 0:
                self.account(parameter).norm = None

    def _reconcile(self, look: ParameterSnapshot, site: Site | None = None) -> list[Fact]:
        """Work out what the program did to the gradients since the previous look."""
        settled: list[Fact] = []
        for parameter in look.scope:
            account, gradient = self.account(parameter), look.gradients.get(parameter)
            if parameter in look.read or look.moved.get(parameter):
                for share in account.shares:
                    share.uses += 1
                    share.origin.used = True
            if gradient is None or gradient.norm == 0:
                settled += self._empty(account, site)
                continue
            # NaN differs from itself, so an overflowed gradient counts as edited: nothing is said of it.
            differs = account.norm is not None and gradient.norm != account.norm
            if gradient.replaced or differs:
                account.touched = True
                account.foreign |= not account.shares or gradient.replaced
                for share in account.shares:
                    share.edited = True
            account.norm = gradient.norm
        return settled

    def _empty(self, account: GradientState, site: Site | None) -> list[Fact]:
        settled: list[Fact] = []
        for share in account.shares:
            origin = share.origin
            if not share.applied_by:
                account.lost, account.lost_at = share, site
            origin.cleared_at = origin.cleared_at or site
            origin.remaining -= 1
            if not origin.remaining:
                settled.append(BackwardResolved(origin))
        account.shares, account.norm, account.foreign = [], 0.0, False
        return settled
