"""Describe the state of the optimizers, schedulers and scalers, and work out the rates that a scheduler will give."""

from __future__ import annotations

import copy
import functools
import gc
import itertools
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from gradsleuth.capture.core import values
from gradsleuth.capture.core.boundary import ErrorBoundary
from gradsleuth.capture.core.frames import construction_site
from gradsleuth.capture.core.identity import IdentityMap
from gradsleuth.capture.core.patches import Patches, argument
from gradsleuth.facts.restarts import StateItem, StateKind
from gradsleuth.facts.subjects import Site
from gradsleuth.interventions.restarts import digests

FORECAST_STEPS = 256  # A scheduler's rates are worked out this far ahead, which covers any schedule by epochs.
MAX_STATES = 32  # The state of this many parameters goes into an optimizer's digest.

_KINDS = (Optimizer, LRScheduler, torch.amp.GradScaler)


class OptimizerStates:
    def __init__(self) -> None:
        self._built: IdentityMap[object, tuple[int, Site | None]] = IdentityMap()
        self._serials = itertools.count()
        self._keys: IdentityMap[object, str] = IdentityMap()
        self._told_the_epoch: IdentityMap[object, bool] = IdentityMap()
        self._live: list[Any] = []

    def install(self, patches: Patches) -> None:
        schedulers = torch.optim.lr_scheduler
        for kind in (*_KINDS, ReduceLROnPlateau, schedulers.SequentialLR, schedulers.ChainedScheduler):
            patches.observe(kind, "__init__", self._on_build)
        for scheduler in (LRScheduler, schedulers.CosineAnnealingWarmRestarts):
            patches.observe(scheduler, "step", self._on_scheduler_step)

    def _on_scheduler_step(self, args: list[Any], kwargs: dict[str, Any]) -> None:
        if argument(args, kwargs, 1, "epoch") is not None:
            self._told_the_epoch.set(args[0], True)

    def _on_build(self, args: list[Any], _: dict[str, Any]) -> None:
        self._built.set(args[0], (next(self._serials), construction_site(args[0])))

    def refresh(self) -> set[int]:
        """Find those that exist now, even if they were unpickled. Return the `id` of each parameter that they hold."""
        gc.collect()
        found = [each for each in gc.get_objects() if issubclass(type(each), _KINDS)]
        # A framework's wrapper derives from Optimizer too, but is never initialised as one.
        own = (each for each in found if not isinstance(each, Optimizer) or "param_groups" in vars(each))
        self._live = sorted(own, key=lambda each: -(self._built.get(each) or (-1,))[0])
        return {id(tensor) for each in self._live if isinstance(each, Optimizer) for tensor in _parameters(each)}

    def key(self, optimizer: Any) -> str:
        return self._keys.get(optimizer) or _plain_key(optimizer)

    def items(self, names: Mapping[int, str]) -> Iterator[StateItem]:
        live, self._live, counts = self._live, [], Counter[str]()
        inner = {id(part) for each in live for part in vars(each).get("_schedulers", ())}
        for each in live:
            if id(each) in inner or self._told_the_epoch.get(each) or vars(each).get("_enabled") is False:
                continue
            counts[plain := _plain_key(each)] += 1
            key, kind = self._keys.set(each, plain + "'" * (counts[plain] - 1)), type(each).__name__
            site = (self._built.get(each) or (0, None))[1]
            state_kind, digest, numbers = _state(each)
            name = names.get(id(each), "")
            yield StateItem(state_kind, key, name, digest, values=numbers, built_at=site, type_name=kind)


def rates(optimizer: Any) -> tuple[float, ...]:
    return tuple(values.number(group.get("lr"), anywhere=True) or 0.0 for group in optimizer.param_groups)


def _parameters(optimizer: Any) -> list[Tensor]:
    return [tensor for group in getattr(optimizer, "param_groups", ()) for tensor in group["params"]]


def _plain_key(thing: Any) -> str:
    optimizer = thing if isinstance(thing, Optimizer) else vars(thing).get("optimizer")
    return f"{type(thing).__name__}:{digests.of_text([tuple(each.shape) for each in _parameters(optimizer)])}"


def _state(thing: Any) -> tuple[StateKind, int, tuple[float, ...]]:
    if isinstance(thing, Optimizer):
        states = [state for each in _parameters(thing) if (state := thing.state.get(each))][:MAX_STATES]
        tensors = [item for state in states for _, item in sorted(state.items()) if isinstance(item, Tensor)]
        # A distributed checkpoint fills a new optimizer with zeros, which is no state at all.
        moments = [each for each in map(digests.sample, tensors) if each is not None and len(each) > 1 and each.any()]
        steps = max((values.number(state.get("step"), anywhere=True) or 0.0 for state in states), default=0.0)
        parts = [*map(digests.of_sample, moments)]
        return StateKind.OPTIMIZER, digests.of_text(parts) if parts else 0, (steps,)
    if isinstance(thing, ReduceLROnPlateau):
        return StateKind.SCHEDULER, digests.of_text(float(thing.best), thing.num_bad_epochs), ()
    if isinstance(thing, LRScheduler):
        return StateKind.SCHEDULER, getattr(thing, "last_epoch", 0), _coming_rates(thing)
    return StateKind.SCALER, digests.of_text(thing.get_scale()), (thing.get_scale(),)


def _coming_rates(scheduler: LRScheduler) -> tuple[float, ...]:
    """Step a copy of the scheduler on a stand-in for its optimizer. The list ends where the schedule raises."""
    found: list[float] = []

    def step_all() -> None:
        real = scheduler.optimizer
        stand_in = Optimizer.__new__(Optimizer)
        groups = [
            {name: v if name == "params" else copy.deepcopy(v) for name, v in g.items()} for g in real.param_groups
        ]
        vars(stand_in).update(param_groups=groups, defaults=dict(real.defaults), step=functools.partial(int))
        twin = _copied(scheduler, real, stand_in)
        for _ in range(FORECAST_STEPS):
            found.append(max(rates(stand_in)))
            twin.step()

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        ErrorBoundary("the program's schedule", lambda *_: None).run(step_all)  # The length of the list records it.
    return tuple(found)


def _copied(scheduler: Any, real: object, stand_in: object) -> Any:
    """A deep copy would also copy whatever a schedule's function is bound to, such as the model."""

    def part(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(part, value))
        return (
            stand_in if value is real else _copied(value, real, stand_in) if isinstance(value, LRScheduler) else value
        )

    twin = object.__new__(type(scheduler))
    vars(twin).update({name: part(value) for name, value in vars(scheduler).items() if name != "step"})
    return twin
