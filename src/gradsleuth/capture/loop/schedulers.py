"""Learning-rate schedulers: what they were built for, and each outermost call of `step`."""

from __future__ import annotations

from typing import Any

from torch.optim import lr_scheduler
from torch.optim.lr_scheduler import LRScheduler

from gradsleuth.capture.control.bus import EventBus
from gradsleuth.capture.control.instrumentation import Instrumentation
from gradsleuth.capture.core import values
from gradsleuth.capture.core.frames import construction_site, user_site
from gradsleuth.capture.core.identity import IdentityMap
from gradsleuth.capture.core.patches import FAILED, Leave, Patches
from gradsleuth.capture.loop.optimizers import Optimizers, TorchOptimizer, rates_of
from gradsleuth.facts.loop import SchedulerBuilt, SchedulerRestored, SchedulerStep
from gradsleuth.facts.subjects import Scheduler


class Schedulers:
    def __init__(self, bus: EventBus, instrumentation: Instrumentation, optimizers: Optimizers) -> None:
        self._bus, self._instrumentation, self._optimizers = bus, instrumentation, optimizers
        self._known: IdentityMap[LRScheduler, Scheduler] = IdentityMap()
        self._observed: IdentityMap[type, bool] = IdentityMap()
        self._busy = False

    def install(self, patches: Patches) -> None:
        self._patches = patches
        kinds: list[type] = [LRScheduler]
        for kind in kinds:
            kinds += type.__subclasses__(kind)
            self._observe(kind)

    def _observe(self, kind: type) -> None:
        if self._observed.get(kind) or not issubclass(kind, LRScheduler):
            return
        self._observed.set(kind, True)
        for name, enter in (
            ("__init__", self._building),
            ("step", self._stepping),
            ("load_state_dict", self._restoring),
        ):
            if name in vars(kind):
                self._patches.observe_method(kind, name, enter)

    def _outermost(self, scheduler: LRScheduler, then: Any) -> Leave | None:
        """Schedulers step themselves as they are built, and step each other."""
        if self._busy:
            return None
        self._busy = True

        def leave(result: object) -> None:
            self._busy = False
            if result is not FAILED and isinstance(getattr(scheduler, "optimizer", None), TorchOptimizer):
                then()

        return leave

    def _building(self, args: list[Any], _: dict[str, Any]) -> Leave | None:
        scheduler = args[0]
        for kind in type(scheduler).__mro__:
            self._observe(kind)

        def built() -> None:
            fact = self._fact(scheduler)
            fact.built_at = construction_site(scheduler)
            self._bus.publish(SchedulerBuilt(fact, _position(scheduler)))

        return self._outermost(scheduler, built)

    def _restoring(self, args: list[Any], _: dict[str, Any]) -> Leave | None:
        def restored() -> None:
            fact = self._fact(args[0])
            fact.horizon, fact.horizon_argument = _horizon(args[0])
            self._bus.publish(SchedulerRestored(fact, user_site(), _position(args[0])))

        return self._outermost(args[0], restored)

    def _stepping(self, args: list[Any], kwargs: dict[str, Any]) -> Leave | None:
        scheduler, given = args[0], next(iter((*args[1:], *kwargs.values())), None)

        def stepped() -> None:
            rates = rates_of(scheduler.optimizer, anywhere=self._instrumentation.measuring)
            drives = self._optimizers.driven_by(scheduler.optimizer)
            argument = values.number(given, anywhere=True)
            self._bus.publish(SchedulerStep(self._fact(scheduler), user_site(), argument, rates, drives))

        return self._outermost(scheduler, stepped)

    def _fact(self, scheduler: LRScheduler) -> Scheduler:
        optimizer = self._optimizers.held(scheduler.optimizer).fact
        fact = self._known.get(scheduler)
        if fact is None:
            mode = scheduler.mode if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau) else None
            fact = Scheduler(type(scheduler).__name__, None, optimizer, *_horizon(scheduler), mode)
            fact.patience = scheduler.patience if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau) else None
            fact.base_rate = _base_rate(scheduler.optimizer)
            self._known.set(scheduler, fact)
        fact.optimizer = optimizer
        return fact


def _base_rate(optimizer: TorchOptimizer) -> float | None:
    given = (group.get("max_lr", group.get("initial_lr")) for group in optimizer.param_groups)
    return max((values.number(rate, anywhere=True) or 0.0 for rate in given), default=0.0) or None


def _position(scheduler: LRScheduler) -> int:
    position = getattr(scheduler, "last_epoch", 0)
    return position if isinstance(position, int) else 0


def _horizon(scheduler: Any) -> tuple[int | None, str]:
    """The number of calls that the schedule is laid out over, and the argument that says so."""
    kind = type(scheduler)
    length, name = None, ""
    if kind is lr_scheduler.CosineAnnealingLR:
        length, name = scheduler.T_max, "T_max"
    elif kind is lr_scheduler.OneCycleLR:
        length, name = scheduler.total_steps, "total_steps"
    elif kind is lr_scheduler.PolynomialLR or (
        kind is lr_scheduler.LinearLR and scheduler.end_factor < scheduler.start_factor
    ):
        length, name = scheduler.total_iters, "total_iters"
    elif kind is lr_scheduler.MultiStepLR and scheduler.milestones:
        length, name = max(scheduler.milestones), "milestones"
    elif kind is lr_scheduler.LambdaLR and scheduler.lr_lambdas:
        # The schedules of transformers are partial functions.
        name = "num_training_steps"
        length = getattr(scheduler.lr_lambdas[0], "keywords", {}).get(name)
    elif kind is lr_scheduler.SequentialLR and hasattr(scheduler, "_schedulers") and vars(scheduler).get("_milestones"):
        length, name = _horizon(scheduler._schedulers[-1])
        length = None if length is None else length + scheduler._milestones[-1]
    number = values.number(length, anywhere=True)
    return (int(number), name) if number is not None and 1 <= number < 1e18 else (None, "")
