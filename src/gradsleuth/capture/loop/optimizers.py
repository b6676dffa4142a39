"""Optimizers: how they are built, stepped, cleared and restored."""

from __future__ import annotations

import sys
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from gradsleuth.capture.control.bus import EventBus
from gradsleuth.capture.control.call_cache import CallCache
from gradsleuth.capture.control.hooks import LoopHooks
from gradsleuth.capture.control.instrumentation import Instrumentation
from gradsleuth.capture.control.stopwatch import Stopwatch
from gradsleuth.capture.core import values
from gradsleuth.capture.core.frames import OWN_FRAMES, construction_site, definition, user_site
from gradsleuth.capture.core.identity import IdentityMap
from gradsleuth.capture.core.patches import FAILED, Leave, Patches, argument, as_hook
from gradsleuth.capture.core.step_clock import StepClock
from gradsleuth.capture.core.values import in_backward
from gradsleuth.capture.loop import changes
from gradsleuth.capture.loop.changes import UpdateMeasurer
from gradsleuth.capture.model.models import Models
from gradsleuth.capture.model.registry import ParameterRegistry, TrackedParameter
from gradsleuth.capture.numerics.guard import NanGuard
from gradsleuth.facts.loop import OptimizerBuilt, StateLoaded, Update, ZeroGrad
from gradsleuth.facts.measurements import MeasuredUpdate, MeasuredZeroGrad
from gradsleuth.facts.subjects import Optimizer, Site
from gradsleuth.facts.timing import StepPart

TorchOptimizer = torch.optim.Optimizer

FULL_UPDATES = 4  # Of each optimizer, that never coast.

_STEP_WRAPPER = TorchOptimizer.profile_hook_step(print).__code__


@dataclass(eq=False)
class TrackedOptimizer:
    """What we keep about one optimizer."""

    fact: Optimizer
    group: list[TrackedParameter] = field(default_factory=list)
    step: int = -1
    """The clock at its latest update."""
    sequence: int = -1
    """Autograd's node counter at its latest update."""
    wraps_another: bool = False
    simple: bool = True
    """No step has ever begun inside one of its own, nor one of its own inside another."""


@dataclass
class _Stepping:
    held: TrackedOptimizer
    frame: int
    site: Site | None
    step: int
    state_was_empty: bool
    sequence: int
    has_closure: bool
    opened_aside: bool = False
    before: changes.Before | None = None


class Optimizers:
    def __init__(
        self,
        clock: StepClock,
        bus: EventBus,
        hooks: LoopHooks,
        cache: CallCache,
        instrumentation: Instrumentation,
        stopwatch: Stopwatch,
        registry: ParameterRegistry,
        models: Models,
        measurer: UpdateMeasurer,
        guard: NanGuard,
    ) -> None:
        self.in_scaler_step = False
        self._clock, self._bus, self._hooks, self._cache = clock, bus, hooks, cache
        self._instrumentation, self._stopwatch, self._registry = instrumentation, stopwatch, registry
        self._models, self._measurer, self._guard = models, measurer, guard
        self._held: IdentityMap[TorchOptimizer, TrackedOptimizer] = IdentityMap(lambda held: _hold(held, []))
        self._stepping: list[_Stepping] = []
        self._coasting: tuple[TrackedOptimizer, Site | None, bool] | None = None
        """The step under way that is only noted, and whether its optimizer's state was empty."""

    def install(self, patches: Patches) -> None:
        patches.observe(TorchOptimizer, "__init__", self._building)
        for owner in (TorchOptimizer, torch.nn.Module):
            self._cache.observe_zero_grad(patches, owner, self._clearing)
        patches.observe(TorchOptimizer, "load_state_dict", self._loading)
        hooks = self._cache.step_hooks(
            as_hook(self._step_begins, patches.boundary), as_hook(self._step_ends, patches.boundary)
        )
        patches.on_undo(register_optimizer_step_pre_hook(hooks[0]).remove)
        patches.on_undo(register_optimizer_step_post_hook(hooks[1]).remove)

    @property
    def in_step(self) -> bool:
        return bool(self._stepping) and self._stepping[-1].frame in _step_frames(everything=True)

    def held(self, optimizer: TorchOptimizer, built_at: Site | None = None) -> TrackedOptimizer:
        """One that was unpickled, or built before we came, is first seen when it is used."""
        held = self._held.get(optimizer)
        if held is None:
            fact = Optimizer(next(self._registry.serials), type(optimizer).__name__, built_at)
            fact.step_at = definition(type(optimizer).step)
            held = self._held.set(optimizer, TrackedOptimizer(fact))
            self._registry.optimizers.set(optimizer, fact)
            self.refresh(optimizer, held)
        return held

    def driven_by(self, optimizer: TorchOptimizer) -> Optimizer:
        """The optimizer that steps with these groups. Wrappers share theirs with the one that they wrap."""
        own = self.held(optimizer).fact
        if not own.updates and optimizer.param_groups:
            for other, held in self._held.items():
                if held.fact.updates and any(g is optimizer.param_groups[0] for g in other.param_groups):
                    return held.fact
        return own

    def refresh_all(self) -> None:
        for optimizer, held in self._held.items():
            self.refresh(optimizer, held)

    def refresh(self, optimizer: TorchOptimizer, held: TrackedOptimizer) -> None:
        groups = getattr(optimizer, "param_groups", ())
        _hold(held, [self._registry.activate(p) for group in groups for p in group["params"]])
        held.fact.decays = any(values.number(group.get("weight_decay"), anywhere=True) for group in groups)

    def _building(self, args: list[Any], _: dict[str, Any]) -> Leave:
        def leave(result: object) -> None:
            if result is not FAILED:
                held = self.held(args[0], construction_site(args[0]))
                with values.unobserved():
                    self._models.note_frozen_siblings(held.group)
                self._instrumentation.note_optimizer_built()
                self._bus.publish(OptimizerBuilt(held.fact))

        return leave

    def _loading(self, args: list[Any], _: dict[str, Any]) -> Leave:
        def leave(result: object) -> None:
            if result is not FAILED:
                entries = _entries(args[0])
                self._bus.publish(
                    StateLoaded(self.held(args[0]).fact, user_site(), entries, rates_of(args[0], anywhere=True))
                )

        return leave

    def _clearing(self, args: list[Any], _: dict[str, Any]) -> Leave | None:
        if self._clock.is_fast():
            self._bus.publish(fact := ZeroGrad(user_site(sys._getframe(OWN_FRAMES))))
            self._cache.add(fact)
            return None
        if in_backward() or not self._clock.is_training_call():
            return None
        ours = self._stopwatch.interlude(StepPart.OURS) if self._stopwatch.running else None
        site = user_site()
        self._bus.publish(ZeroGrad(site))
        if ours is not None:
            ours(None)
        if not self._instrumentation.measuring:
            return None

        def leave(_: object) -> None:
            with self._instrumentation.measurement():
                group = self.held(args[0]).group if isinstance(args[0], TorchOptimizer) else None
                look = self._instrumentation.snapshot(group)
                for tracked in list(self._registry.active) if group is None else group:
                    tracked.note_if_cleared(look)
                self._bus.publish(MeasuredZeroGrad(site, look))

        return leave

    def _step_begins(self, optimizer: TorchOptimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        interrupted, self._coasting = self._coasting, None
        held = self._held.get(optimizer)
        bare = len(args) == 1 and (not kwargs or kwargs == {"closure": None}) and "found_inf" not in vars(optimizer)
        if held is not None and held.simple and bare and not (interrupted or self._stepping) and self._clock.is_fast():
            count = held.fact.updates + 1
            # The first updates, and each whose number is a power of two, are of interest to the audit.
            if count > FULL_UPDATES and count & (count - 1) and held.step != self._clock.step:
                self._coasting = (held, user_site(sys._getframe(OWN_FRAMES)), not _has_state(optimizer))
                return
        if self._clock.is_training_call():
            self._begin_fully(optimizer, argument(list(args), kwargs, 1, "closure"))
            for each in self._hooks.before_update:
                each(optimizer)

    def _begin_fully(self, optimizer: TorchOptimizer, closure: object) -> None:
        held = self.held(optimizer)
        frames = _step_frames(everything=bool(self._stepping))
        if self._stepping:  # An outer step is under way, or one has ended in an exception.
            self._stepping = [stepping for stepping in self._stepping if stepping.frame in frames[1:]]
        for outer in self._stepping:
            outer.held.simple = held.simple = False
        if any(stepping.held is held for stepping in self._stepping) or self._is_skipped(optimizer):
            return  # A subclass calls `super().step()`, or a fused kernel has been told to do nothing.
        if self._stopwatch.running:
            self._stopwatch.mark(StepPart.OURS)
        for outer in self._stepping:
            outer.held.wraps_another |= not in_backward()
        if held.step == self._clock.step and closure is None and not in_backward() and not self._stepping:
            self._instrumentation.begin_step()  # No backward pass moves the clock in this loop.
            self._instrumentation.close_tape()
        empty = not _has_state(optimizer)
        stepping = _Stepping(
            held, frames[0], user_site(), self._clock.step, empty, values.nodes_made(), closure is not None
        )
        self._stepping.append(stepping)
        wanted = self._hooks.wants_update(held.fact)
        if wanted and self._instrumentation.recorder is None and closure is None and not in_backward():
            self._instrumentation.open_standalone_tape()
            stepping.opened_aside = True
        if self._instrumentation.recorder is not None:
            self._instrumentation.recorder.in_optimizer = True
        if self._instrumentation.measuring and not held.wraps_another:
            with self._instrumentation.measurement():
                self.refresh(optimizer, held)
                stepping.before = self._measurer.before(held.group)
        for each in self._hooks.around_update:
            each(stepping.site, False)
        if self._stopwatch.running:
            self._stopwatch.mark(StepPart.OPTIMIZER)

    def _is_skipped(self, optimizer: TorchOptimizer) -> bool:
        overflow = vars(optimizer).get("found_inf") if self.in_scaler_step else None
        return bool(values.number(overflow, anywhere=self._instrumentation.measuring))

    def _step_ends(self, optimizer: TorchOptimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        coasting, self._coasting = self._coasting, None
        if coasting is not None:
            fact = self._tell_update(optimizer, *coasting)
            self._finish(optimizer, coasting[0], coasting[1])
            is_steady = not (fact.state_was_empty and fact.keeps_state) and self._guard.is_at_ease
            if is_steady and type(optimizer).__module__.startswith("torch.optim"):
                self._cache.add(fact, (coasting[0], id(optimizer), bool(optimizer.state)))
            return
        if not self._stepping or self._stepping[-1].frame != _step_frames(everything=False)[0]:
            return
        stepping = self._stepping.pop()
        held = stepping.held
        if stepping.opened_aside and self._instrumentation.standalone:
            self._instrumentation.close_tape()
        if self._instrumentation.recorder is not None:
            self._instrumentation.recorder.in_optimizer = bool(self._stepping)
        if held.wraps_another:
            self._resume_timing()
            return
        if self._stopwatch.running:
            self._stopwatch.mark(StepPart.OURS)
        self._tell_update(optimizer, held, stepping.site, stepping.state_was_empty)
        if self._instrumentation.measuring and (stepping.before is not None or stepping.step != self._clock.step):
            with self._instrumentation.measurement():
                self._bus.publish(self._measure(optimizer, stepping))
        self._finish(optimizer, held, stepping.site)
        for each in self._hooks.around_update:
            each(stepping.site, True)
        if self._stopwatch.running:
            self._resume_timing()

    def _tell_update(
        self, optimizer: TorchOptimizer, held: TrackedOptimizer, site: Site | None, was_empty: bool
    ) -> Update:
        with_gradient, trainable, gradient_of = 0, 0, values.gradient_of
        held.fact.updates += 1
        self._clock.updates += 1
        with torch._C.DisableTorchFunction():
            for group in optimizer.param_groups:
                for tensor in group["params"]:
                    if tensor.is_leaf:
                        with_gradient += gradient_of(tensor) is not None
                        trainable += tensor.requires_grad
        rates, keeps_state = rates_of(optimizer, anywhere=self._instrumentation.measuring), not was_empty
        keeps_state = keeps_state or _has_state(optimizer)
        self._bus.publish(fact := Update(held.fact, site, rates, with_gradient, trainable, was_empty, keeps_state))
        return fact

    def _finish(self, optimizer: TorchOptimizer, held: TrackedOptimizer, site: Site | None) -> None:
        self._guard.updated(optimizer, held.fact, held.group, site)
        held.step, held.sequence = self._clock.step, values.nodes_made()

    def _resume_timing(self) -> None:
        self._stopwatch.mark(
            StepPart.BACKWARD if in_backward() else StepPart.OPTIMIZER if self._stepping else StepPart.OTHER
        )

    def _measure(self, optimizer: TorchOptimizer, stepping: _Stepping) -> MeasuredUpdate:
        held = stepping.held
        before = stepping.before
        if before is None or stepping.step != self._clock.step:
            before = self._measurer.after_closure(held.group, before)
        after = self._instrumentation.snapshot(dict.fromkeys(held.group), weights=True)
        found = self._measurer.since(optimizer, before, after)
        forward_ran = (values.nodes_made() if stepping.has_closure else stepping.sequence) != held.sequence
        bystanders = (
            self._measurer.bystanders(held.group) if self._instrumentation.recorder and not in_backward() else {}
        )
        return MeasuredUpdate(
            held.fact, stepping.site, before.look, after, found, forward_ran, self.in_scaler_step, bystanders
        )


def rates_of(optimizer: TorchOptimizer, *, anywhere: bool) -> tuple[float, ...]:
    rates = []
    for group in optimizer.param_groups:
        rate = group.get("lr")
        if type(rate) is float or (rate := values.number(rate, anywhere=anywhere)) is not None:
            rates.append(rate)
    return tuple(rates)


def _is_filled(state: object) -> bool:
    """A hand-written optimizer may keep a tensor here, which has no truth value."""
    return bool(state) if isinstance(state, dict) else state is not None


def _entries(optimizer: TorchOptimizer) -> int:
    return sum(map(_is_filled, optimizer.state.values()))


def _has_state(optimizer: TorchOptimizer) -> bool:
    return any(map(_is_filled, optimizer.state.values()))


def _hold(held: TrackedOptimizer, group: list[TrackedParameter]) -> None:
    if group == held.group:
        return
    for tracked in set(held.group) - set(group):
        tracked.parameter.optimizers.remove(held.fact)
    for tracked in set(group) - set(held.group):
        tracked.parameter.optimizers.append(held.fact)
    held.group = group
    if group:
        held.fact.parameters = [tracked.parameter for tracked in group]


def _step_frames(*, everything: bool) -> list[int]:
    """The identities of the `step` calls on the stack, innermost first."""
    found: list[int] = []
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and (everything or not found):
        if frame.f_code is _STEP_WRAPPER:
            found.append(id(frame))
        frame = frame.f_back
    return found or [0]
