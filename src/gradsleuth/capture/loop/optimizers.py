"""Observe optimizers as they are built, stepped and restored, and observe every call of `zero_grad`."""

from __future__ import annotations

import functools
import itertools
import sys
import weakref
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch

from gradsleuth._weak import when_freed
from gradsleuth.capture.control.bus import EventBus
from gradsleuth.capture.control.call_cache import CallCache
from gradsleuth.capture.control.hooks import LoopHooks
from gradsleuth.capture.control.instrumentation import Instrumentation
from gradsleuth.capture.control.stopwatch import Stopwatch
from gradsleuth.capture.core import pickling, values
from gradsleuth.capture.core.frames import OWN_FRAMES, construction_site, definition, user_site
from gradsleuth.capture.core.identity import IdentityMap
from gradsleuth.capture.core.patches import Leave, Patches, argument, as_hook
from gradsleuth.capture.core.step_clock import StepClock
from gradsleuth.capture.loop.changes import UpdateMeasurer, UpdateStart
from gradsleuth.capture.model.models import Models
from gradsleuth.capture.model.registry import ParameterRegistry, TrackedParameter
from gradsleuth.capture.numerics.guard import NanGuard
from gradsleuth.facts.loop import OptimizerBuilt, StateLoaded, Update, ZeroGrad
from gradsleuth.facts.measurements import MeasuredUpdate, MeasuredZeroGrad, ParameterSnapshot
from gradsleuth.facts.subjects import Optimizer, Site
from gradsleuth.facts.timing import StepPart

TorchOptimizer = torch.optim.Optimizer

FULL_UPDATES = 4  # The first updates of each optimizer never take the fast path.
MAX_STEP_COPIES = 1_000  # At most this many unpickled copies of a `step` method are observed. Each keeps 2 kB.

_STEP_WRAPPER = TorchOptimizer.profile_hook_step(print).__code__


@dataclass(eq=False)
class TrackedOptimizer:
    fact: Optimizer
    group: list[TrackedParameter] = field(default_factory=list)
    step: int = -1
    """The step count at the optimizer's latest update."""
    sequence: int = -1
    """Autograd's node counter at the optimizer's latest update."""
    wraps_another: bool = False
    never_nested: bool = True
    """No step has ever begun inside a step of this optimizer, nor a step of this optimizer inside another."""
    listed_in: list[list[Optimizer]] = field(default_factory=list)
    """The `optimizers` of each of its parameters."""
    unlisting: weakref.ref[TorchOptimizer] | None = None
    """This takes the optimizer out of those lists when it is freed."""


@dataclass
class _RunningStep:
    tracked: TrackedOptimizer
    frame: int
    site: Site | None
    step: int
    state_was_empty: bool
    sequence: int
    has_closure: bool
    opened_tape: bool = False
    before: UpdateStart | None = None


@dataclass(eq=False)
class Optimizers:
    _clock: StepClock
    _bus: EventBus
    _hooks: LoopHooks
    _cache: CallCache
    _instrumentation: Instrumentation
    _stopwatch: Stopwatch
    _registry: ParameterRegistry
    _models: Models
    _measurer: UpdateMeasurer
    _guard: NanGuard
    in_scaler_step: bool = False
    _tracked: IdentityMap[TorchOptimizer, TrackedOptimizer] = field(default_factory=IdentityMap)
    _running: list[_RunningStep] = field(default_factory=list)
    """The running steps that are not on the fast path, outermost first."""
    _fast_step: tuple[TrackedOptimizer, Site | None, bool] | None = None
    """The running step if it is on the fast path, with its line and whether the optimizer's state was empty."""

    def install(self, patches: Patches) -> None:
        pickling.install(patches)
        patches.observe_return(TorchOptimizer, "__init__", self._after_init)
        for owner in (TorchOptimizer, torch.nn.Module):
            self._cache.observe_zero_grad(patches, owner, self._on_zero_grad)
        patches.observe_return(TorchOptimizer, "load_state_dict", self._after_load_state_dict)
        hooks = self._cache.step_hooks(
            as_hook(self._step_begins, patches.boundary), as_hook(self._step_ends, patches.boundary)
        )
        scopes: dict[int, dict[str, Any]] = {}

        def add_hooks(scope: dict[str, Any]) -> None:
            if id(scope) not in scopes and len(scopes) < MAX_STEP_COPIES:
                scopes[id(scope)] = scope
                patches.add_hook(scope["_global_optimizer_pre_hooks"], hooks[0])
                patches.add_hook(scope["_global_optimizer_post_hooks"], hooks[1])

        def after_step_is_patched(args: list[Any], _: dict[str, Any]) -> None:
            """A class that cloudpickle or dill has loaded has its own copies of `step` and of the global hooks."""
            for kind in type(args[0]).__mro__:
                if getattr(step := vars(kind).get("step"), "__code__", None) == _STEP_WRAPPER:
                    add_hooks(step.__globals__)  # type: ignore[union-attr]

        add_hooks(vars(sys.modules["torch.optim.optimizer"]))
        patches.observe_return(TorchOptimizer, "_patch_step_function", after_step_is_patched)

    @property
    def in_step(self) -> bool:
        return bool(self._running) and self._running[-1].frame in _step_frames(everything=True)

    def track(self, optimizer: TorchOptimizer, built_at: Site | None = None) -> TrackedOptimizer:
        """Return what is known about `optimizer`. One that was unpickled or built earlier is first seen in use."""
        tracked = self._tracked.get(optimizer)
        if tracked is None:
            fact = Optimizer(next(self._registry.serials), type(optimizer).__name__, built_at)
            fact.step_at = definition(type(optimizer).step)
            tracked = self._tracked.set(optimizer, TrackedOptimizer(fact))
            tracked.unlisting = when_freed(optimizer, map(list.remove, tracked.listed_in, itertools.repeat(fact)))
            self._registry.optimizers.set(optimizer, fact)
            self.refresh(optimizer, tracked)
        return tracked

    def driven_by(self, optimizer: TorchOptimizer) -> Optimizer:
        """Return the optimizer that steps with these groups. A wrapper shares its groups with the one it wraps."""
        own = self.track(optimizer).fact
        if not own.updates and optimizer.param_groups:
            for other, tracked in self._tracked.items():
                if tracked.fact.updates and any(g is optimizer.param_groups[0] for g in other.param_groups):
                    return tracked.fact
        return own

    def refresh_all(self) -> None:
        for optimizer, tracked in self._tracked.items():
            self.refresh(optimizer, tracked)

    def refresh(self, optimizer: TorchOptimizer, tracked: TrackedOptimizer) -> None:
        """Read the optimizer's parameter groups again, since the program may have changed them."""
        groups = getattr(optimizer, "param_groups", ())
        _set_parameters(tracked, [self._registry.activate(p) for group in groups for p in group["params"]])
        tracked.fact.decays = any(values.number(group.get("weight_decay"), anywhere=True) for group in groups)

    def _after_init(self, args: list[Any], _: dict[str, Any]) -> None:
        tracked = self.track(args[0], construction_site(args[0]))
        with values.unobserved():
            self._models.note_frozen_siblings(tracked.group)
        self._instrumentation.note_optimizer_built(tracked.fact)
        self._bus.publish(OptimizerBuilt(tracked.fact))

    def _after_load_state_dict(self, args: list[Any], _: dict[str, Any]) -> None:
        entries = sum(map(_is_filled, args[0].state.values()))
        self._bus.publish(StateLoaded(self.track(args[0]).fact, user_site(), entries, rates_of(args[0], anywhere=True)))

    def _on_zero_grad(self, args: list[Any], _: dict[str, Any]) -> Leave | None:
        if self._clock.is_fast():
            self._bus.publish(fact := ZeroGrad(user_site(sys._getframe(OWN_FRAMES))))
            self._cache.add(fact)
            return None
        if values.in_backward() or not self._clock.is_training_call():
            return None
        end_interlude = self._stopwatch.interlude(StepPart.OURS) if self._stopwatch.running else None
        site = user_site()
        self._bus.publish(ZeroGrad(site))
        if end_interlude is not None:
            end_interlude(None)
        if not self._instrumentation.measuring:
            return None

        def leave(_: object) -> None:
            with self._instrumentation.measurement():
                group = self.track(args[0]).group if isinstance(args[0], TorchOptimizer) else None
                members = list(self._registry.active if group is None else group)
                snapshot, backlog = self._instrumentation.begin_snapshot(group), self._registry.backlog
                backlog.then(functools.partial(_note_cleared, members, snapshot))
                self._bus.publish_when_read(MeasuredZeroGrad(site, snapshot), backlog)

        return leave

    def _step_begins(self, optimizer: TorchOptimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not (self._clock.on_training_thread() or self._clock.is_training_call()):
            return
        interrupted, self._fast_step = self._fast_step, None
        tracked = self._tracked.get(optimizer)
        is_plain = len(args) == 1 and (not kwargs or kwargs == {"closure": None}) and "found_inf" not in vars(optimizer)
        is_alone = not (interrupted or self._running)
        if tracked is not None and tracked.never_nested and is_plain and is_alone and self._clock.is_fast():
            count = tracked.fact.updates + 1
            # The audit may want the first updates, and each update whose number is a power of two.
            if count > FULL_UPDATES and count & (count - 1) and tracked.step != self._clock.step:
                self._fast_step = (tracked, user_site(sys._getframe(OWN_FRAMES)), not _has_state(optimizer))
                return
        if self._clock.is_training_call():
            self._begin_full_step(optimizer, argument(list(args), kwargs, 1, "closure"))
            for hook in self._hooks.before_update:
                hook(optimizer)

    def _begin_full_step(self, optimizer: TorchOptimizer, closure: object) -> None:
        tracked = self.track(optimizer)
        frames = _step_frames(everything=bool(self._running))
        if self._running:  # An outer step is running, or an earlier step has raised an exception.
            self._running = [outer for outer in self._running if outer.frame in frames[1:]]
        for outer in self._running:
            outer.tracked.never_nested = tracked.never_nested = False
        if any(outer.tracked is tracked for outer in self._running) or self._is_skipped(optimizer):
            return  # A subclass calls `super().step()`, or a fused kernel has been told to do nothing.
        if self._stopwatch.running:
            self._stopwatch.mark(StepPart.OURS)
        for outer in self._running:
            outer.tracked.wraps_another |= not values.in_backward()
        if tracked.step == self._clock.step and closure is None and not values.in_backward() and not self._running:
            self._instrumentation.begin_step()  # This loop has no backward pass to advance the clock.
            self._instrumentation.close_tape()
        empty = not _has_state(optimizer)
        running = _RunningStep(
            tracked, frames[0], user_site(), self._clock.step, empty, values.next_sequence_number(), closure is not None
        )
        self._running.append(running)
        wanted = self._hooks.wants_update(tracked.fact)
        if wanted and self._instrumentation.recorder is None and closure is None and not values.in_backward():
            self._instrumentation.open_standalone_tape()
            running.opened_tape = True
        if self._instrumentation.recorder is not None:
            self._instrumentation.recorder.in_optimizer = True
        if self._instrumentation.measuring and not tracked.wraps_another:
            with self._instrumentation.measurement():
                self.refresh(optimizer, tracked)
                running.before = self._measurer.before(tracked.group)
        for hook in self._hooks.around_update:
            hook(running.site, False)
        if self._stopwatch.running:
            self._stopwatch.mark(StepPart.OPTIMIZER)

    def _is_skipped(self, optimizer: TorchOptimizer) -> bool:
        overflow = vars(optimizer).get("found_inf") if self.in_scaler_step else None
        return bool(values.number(overflow, anywhere=self._instrumentation.measuring))

    def _step_ends(self, optimizer: TorchOptimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        fast_step, self._fast_step = self._fast_step, None
        if fast_step is not None:
            fact = self._publish_update(optimizer, *fast_step)
            self._finish(optimizer, fast_step[0], fast_step[1])
            is_steady = not (fact.state_was_empty and fact.keeps_state) and self._guard.allows_caching
            if is_steady and type(optimizer).__module__.startswith("torch.optim"):
                self._cache.add(fact, (fast_step[0], id(optimizer), bool(optimizer.state)))
            return
        if not self._running or self._running[-1].frame != _step_frames(everything=False)[0]:
            return
        running = self._running.pop()
        tracked = running.tracked
        if running.opened_tape and self._instrumentation.standalone:
            self._instrumentation.close_tape()
        if self._instrumentation.recorder is not None:
            self._instrumentation.recorder.in_optimizer = bool(self._running)
        if tracked.wraps_another:
            self._resume_timing()
            return
        if self._stopwatch.running:
            self._stopwatch.mark(StepPart.OURS)
        self._publish_update(optimizer, tracked, running.site, running.state_was_empty)
        if self._instrumentation.measuring and (running.before is not None or running.step != self._clock.step):
            with self._instrumentation.measurement():
                self._guard.update_ends(tracked.fact, tracked.group)
                self._bus.publish(self._measure(optimizer, running))
        self._finish(optimizer, tracked, running.site)
        for hook in self._hooks.around_update:
            hook(running.site, True)
        if self._stopwatch.running:
            self._resume_timing()

    def _publish_update(
        self, optimizer: TorchOptimizer, tracked: TrackedOptimizer, site: Site | None, was_empty: bool
    ) -> Update:
        with_gradient, trainable, gradient_of = 0, 0, values.gradient_of
        tracked.fact.updates += 1
        self._clock.updates += 1
        with torch._C.DisableTorchFunction():
            for group in optimizer.param_groups:
                for tensor in group["params"]:
                    if tensor.is_leaf:
                        with_gradient += gradient_of(tensor) is not None
                        trainable += tensor.requires_grad
        rates = rates_of(optimizer, anywhere=self._instrumentation.measuring)
        keeps_state = not was_empty or _has_state(optimizer)
        self._bus.publish(fact := Update(tracked.fact, site, rates, with_gradient, trainable, was_empty, keeps_state))
        return fact

    def _finish(self, optimizer: TorchOptimizer, tracked: TrackedOptimizer, site: Site | None) -> None:
        self._guard.after_update(optimizer, tracked.fact, tracked.group, site)
        tracked.step, tracked.sequence = self._clock.step, values.next_sequence_number()

    def _resume_timing(self) -> None:
        outer = StepPart.OPTIMIZER if self._running else StepPart.OTHER
        self._stopwatch.mark(StepPart.BACKWARD if values.in_backward() else outer)

    def _measure(self, optimizer: TorchOptimizer, running: _RunningStep) -> MeasuredUpdate:
        tracked, before = running.tracked, running.before
        if before is None or running.step != self._clock.step:
            before = self._measurer.after_closure(tracked.group, before)
        after, changes = self._measurer.after(optimizer, tracked.group, before)
        forward_ran = (values.next_sequence_number() if running.has_closure else running.sequence) != tracked.sequence
        taped = self._instrumentation.recorder and not values.in_backward()
        sharing = self._measurer.sharing_memory(tracked.group) if taped else {}
        return MeasuredUpdate(
            tracked.fact, running.site, before.snapshot, after, changes, forward_ran, self.in_scaler_step, sharing
        )


def rates_of(optimizer: TorchOptimizer, *, anywhere: bool) -> tuple[float, ...]:
    """Return the groups' learning rates. A tensor on an accelerator is read only if `anywhere` is true."""
    rates = []
    for group in optimizer.param_groups:
        rate = group.get("lr")
        if type(rate) is float or (rate := values.number(rate, anywhere=anywhere)) is not None:
            rates.append(rate)
    return tuple(rates)


def _note_cleared(members: list[TrackedParameter], snapshot: ParameterSnapshot) -> None:
    for member in members:
        member.note_if_cleared(snapshot)


def _is_filled(state: object) -> bool:
    """Return whether a parameter has state. A hand-written optimizer may store a tensor, which has no truth value."""
    return bool(state) if isinstance(state, dict) else state is not None


def _has_state(optimizer: TorchOptimizer) -> bool:
    return any(map(_is_filled, optimizer.state.values()))


def _set_parameters(tracked: TrackedOptimizer, group: list[TrackedParameter]) -> None:
    if group == tracked.group:
        return
    for member in set(tracked.group) - set(group):
        member.parameter.optimizers.remove(tracked.fact)
    for member in set(group) - set(tracked.group):
        member.parameter.optimizers.append(tracked.fact)
    tracked.group = group
    tracked.listed_in[:] = [member.parameter.optimizers for member in set(group)]
    if group:
        tracked.fact.parameters = [member.parameter for member in group]


def _step_frames(*, everything: bool) -> list[int]:
    """Return the ids of the frames of `step` calls on the stack: the innermost, and with `everything` the rest."""
    found: list[int] = []
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and (everything or not found):
        if frame.f_code.co_name == "wrapper" and frame.f_code == _STEP_WRAPPER:
            found.append(id(frame))
        frame = frame.f_back
    return found or [0]
