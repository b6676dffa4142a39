"""Observe learning-rate schedulers: what they were built for, and each outermost call of `step`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.optim import lr_scheduler
from torch.optim.lr_scheduler import LRScheduler

from gradsleuth.capture.control.bus import EventBus
from gradsleuth.capture.control.instrumentation import Instrumentation
from gradsleuth.capture.core import values
from gradsleuth.capture.core.frames import construction_site, user_site
from gradsleuth.capture.core.identity import IdentityMap
from gradsleuth.capture.core.object_inspection import class_tree
from gradsleuth.capture.core.patches import FAILED, Leave, Patches
from gradsleuth.capture.loop.optimizers import Optimizers, TorchOptimizer, rates_of
from gradsleuth.facts.loop import SchedulerBuilt, SchedulerRestored, SchedulerStep
from gradsleuth.facts.subjects import Scheduler


class Schedulers:
    def __init__(self, bus: EventBus, instrumentation: Instrumentation, optimizers: Optimizers) -> None:
        self._bus, self._instrumentation, self._optimizers = bus, instrumentation, optimizers
        self._known: IdentityMap[LRScheduler, Scheduler] = IdentityMap()
        self._observed: IdentityMap[type, bool] = IdentityMap()
        self._in_call: int | None = None
        """The `id` of the scheduler whose outermost call is running."""

    def install(self, patches: Patches) -> None:
        self._patches = patches
        for cls in class_tree(LRScheduler):
            self._observe(cls)

    def _observe(self, cls: type) -> None:
        if self._observed.get(cls) or not issubclass(cls, LRScheduler):
            return
        self._observed.set(cls, True)
        observers = {"__init__": self._on_init, "step": self._on_step, "load_state_dict": self._on_load_state_dict}
        observe = self._patches.observe if cls.__module__ == lr_scheduler.__name__ else self._patches.observe_method
        for name, enter in observers.items():
            if name in vars(cls):
                observe(cls, name, enter)

    def _if_outermost(self, scheduler: LRScheduler, callback: Callable[[], None]) -> Leave | None:
        """Run `callback` after an outermost call. Schedulers also step each other, and themselves when built."""
        if self._in_call is not None:
            if id(scheduler) != self._in_call and (inner := self._known.get(scheduler)) is not None:
                inner.nested = True
            return None
        self._in_call = id(scheduler)

        def leave(result: object) -> None:
            self._in_call = None
            if result is not FAILED and isinstance(getattr(scheduler, "optimizer", None), TorchOptimizer):
                callback()

        return leave

    def _on_init(self, args: list[Any], kwargs: dict[str, Any]) -> Leave | None:
        scheduler, given = args[0], (*args[1:], *kwargs.values())
        for cls in type(scheduler).__mro__:
            self._observe(cls)
        for part in (part for each in given for part in (each if type(each) in (list, tuple) else (each,))):
            if (inner := self._known.get(part)) is not None:
                inner.nested = True
        optimizer = next((each for each in given if issubclass(type(each), TorchOptimizer)), None)
        before = () if optimizer is None else rates_of(optimizer, anywhere=False)

        def built() -> None:
            fact = self._fact(scheduler)
            fact.built_at = construction_site(scheduler)
            after = rates_of(scheduler.optimizer, anywhere=False)
            fact.lowers_rate = max(after, default=0.0) < max(before, default=0.0)
            self._bus.publish(SchedulerBuilt(fact, _position(scheduler)))

        return self._if_outermost(scheduler, built)

    def _on_load_state_dict(self, args: list[Any], _: dict[str, Any]) -> Leave | None:
        def restored() -> None:
            fact = self._fact(args[0])
            fact.horizon, fact.horizon_argument = _horizon(args[0])
            self._bus.publish(SchedulerRestored(fact, user_site(), _position(args[0])))

        return self._if_outermost(args[0], restored)

    def _on_step(self, args: list[Any], kwargs: dict[str, Any]) -> Leave | None:
        scheduler, given = args[0], next(iter((*args[1:], *kwargs.values())), None)

        def stepped() -> None:
            rates = rates_of(scheduler.optimizer, anywhere=self._instrumentation.measuring)
            drives = self._optimizers.driven_by(scheduler.optimizer)
            argument = values.number(given, anywhere=True)
            self._bus.publish(SchedulerStep(self._fact(scheduler), user_site(), argument, rates, drives))

        return self._if_outermost(scheduler, stepped)

    def _fact(self, scheduler: LRScheduler) -> Scheduler:
        optimizer = self._optimizers.track(scheduler.optimizer).fact
        fact = self._known.get(scheduler)
        if fact is None:
            mode = scheduler.mode if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau) else None
            fact = Scheduler(type(scheduler).__name__, None, optimizer, *_horizon(scheduler), mode)
            fact.patience = scheduler.patience if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau) else None
            rates = (group.get("max_lr", group.get("initial_lr")) for group in scheduler.optimizer.param_groups)
            fact.base_rate = max((values.number(rate, anywhere=True) or 0.0 for rate in rates), default=0.0) or None
            self._known.set(scheduler, fact)
        fact.optimizer = optimizer
        return fact


def _position(scheduler: LRScheduler) -> int:
    position = getattr(scheduler, "last_epoch", 0)
    return position if isinstance(position, int) else 0


def _horizon(scheduler: Any) -> tuple[int | None, str]:
    """Return the number of `step` calls that the schedule spans, and the name of the argument that sets it."""
    cls = type(scheduler)
    length, name = None, ""
    decays_linearly = cls is lr_scheduler.LinearLR and scheduler.end_factor < scheduler.start_factor
    if cls is lr_scheduler.CosineAnnealingLR:
        length, name = scheduler.T_max, "T_max"
    elif cls is lr_scheduler.OneCycleLR:
        length, name = scheduler.total_steps, "total_steps"
    elif cls is lr_scheduler.PolynomialLR or decays_linearly:
        length, name = scheduler.total_iters, "total_iters"
    elif cls is lr_scheduler.MultiStepLR and scheduler.milestones:
        length, name = max(scheduler.milestones), "milestones"
    elif cls is lr_scheduler.LambdaLR and scheduler.lr_lambdas:
        # The schedules of the transformers library are `functools.partial` objects.
        name = "num_training_steps"
        length = getattr(scheduler.lr_lambdas[0], "keywords", {}).get(name)
    elif cls is lr_scheduler.SequentialLR and hasattr(scheduler, "_schedulers") and vars(scheduler).get("_milestones"):
        length, name = _horizon(scheduler._schedulers[-1])
        length = None if length is None else length + scheduler._milestones[-1]
    number = values.number(length, anywhere=True)
    return (int(number), name) if number is not None and 1 <= number < 1e18 else (None, "")
