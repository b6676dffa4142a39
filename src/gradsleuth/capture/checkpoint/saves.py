"""Publish what each save holds, and what an evaluation uses that a save should have held."""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch

from gradsleuth.capture.checkpoint.contents import contents_of, memory_of
from gradsleuth.capture.checkpoint.running_state import RunningStates
from gradsleuth.capture.checkpoint.state_dicts import StateDicts
from gradsleuth.capture.checkpoint.weights import TrainedWeights
from gradsleuth.capture.control.bus import BusStage, EventBus
from gradsleuth.capture.control.hooks import LoopHooks
from gradsleuth.capture.core import module_inspection, saving, values
from gradsleuth.capture.core.boundary import ErrorBoundary
from gradsleuth.capture.core.frames import user_site
from gradsleuth.capture.core.identity import IdentityMap
from gradsleuth.capture.core.patches import FAILED, Leave, Patches
from gradsleuth.capture.core.step_clock import StepClock
from gradsleuth.capture.model.models import Models
from gradsleuth.capture.model.registry import ParameterRegistry
from gradsleuth.facts.base import on
from gradsleuth.facts.checkpoints import CopyEvaluated, Saved, TensorsPickled
from gradsleuth.facts.data.batches import Batch, Model
from gradsleuth.facts.tape import Operator

TEACHER_STEPS = 3  # A model that is called again within this many steps is a teacher, and is not being evaluated.


class Saves:
    def __init__(
        self,
        clock: StepClock,
        bus: EventBus,
        hooks: LoopHooks,
        registry: ParameterRegistry,
        models: Models,
        state_dicts: StateDicts,
        show_operators: Callable[[], None],
        boundary: ErrorBoundary,
    ) -> None:
        """`show_operators` has the inspectors see the model call whose `Batch` is being published."""
        self._clock, self._bus, self._hooks, self._registry = clock, bus, hooks, registry
        self._state_dicts, self._show_operators, self._boundary = state_dicts, show_operators, boundary
        self._weights = TrainedWeights(registry, models)
        self._running = RunningStates(bus, models, self._weights)
        self._active = 0
        self._has_pickled = False
        self._called_on: IdentityMap[Model, int] = IdentityMap()
        """The step on which each model that is not trained was last called."""

    def install(self, patches: Patches) -> None:
        run = self._boundary.run
        saving.observe_saves(patches, functools.partial(run, self._on_save))
        self._running.install(patches)
        self._bus.subscribe(BusStage.ANALYSIS, self, self._boundary)
        self._hooks.before_pass.append(lambda site, roots: run(self._end_evaluation))
        self._hooks.after_pass.append(lambda: run(self._note_new, False))
        self._hooks.before_update.append(lambda optimizer: run(self._before_update, optimizer))
        self._hooks.inspectors.append(lambda *call: run(self._inspect, *call) if self._running.evaluating else None)

    def finish(self) -> None:
        self._boundary.run(self._end_evaluation)

    def _before_update(self, optimizer: torch.optim.Optimizer) -> None:
        fact = self._registry.optimizers.get(optimizer)
        # A distributed checkpoint steps the optimizer before it loads the weights, only to create the state.
        if self._clock.step or values.in_backward():
            self._note_new(fact is None or not fact.updates)

    def _note_new(self, is_due: bool) -> None:
        if is_due or self._active != len(self._registry.active):
            self._active = len(self._registry.active)
            with values.unobserved():
                for top in self._weights.note_new():
                    self._running.note_model(top)

    @on(Batch)
    def on_batch(self, batch: Batch) -> list[CopyEvaluated]:
        self._end_evaluation()
        if not self._clock.updates or (batch.grad_enabled and batch.mode.training):
            return []
        with values.unobserved():
            if any(parameter.optimizers for parameter in batch.model.parameters):
                rows = batch.shape[0] if batch.shape else 0
                if not batch.mode.training and self._running.begin_evaluation(batch.step, rows):
                    self._show_operators()
                return []
            latest = self._called_on.get(batch.model)
            self._called_on.set(batch.model, batch.step)
            if latest is not None and batch.step - latest <= TEACHER_STEPS:
                return []
            progress = self._weights.progress_of(batch.model.parameters)
        return [CopyEvaluated(batch.model.name, batch.site, progress)] if progress else []

    def _inspect(self, entry: Operator, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        with values.unobserved():
            self._running.inspect(entry, operator, args, kwargs)

    def _end_evaluation(self) -> None:
        if self._running.evaluating:
            with values.unobserved():
                self._running.end_evaluation()

    def _on_save(self, thing: object, path: str | None) -> Leave | None:
        if not (self._clock.step or self._clock.updates) or not values.is_real_run():
            return None
        if type(thing) in (torch.TypedStorage, torch.UntypedStorage):
            if not self._has_pickled:
                self._has_pickled = True
                self._bus.publish(TensorsPickled())
            return None
        with values.unobserved():
            fact = self._describe(thing, path)
        return lambda result: None if result is FAILED else self._bus.publish(fact)

    def _describe(self, thing: object, path: str | None) -> Saved:
        found, distributed = contents_of(thing), torch.distributed
        is_first_rank = not (distributed.is_available() and distributed.is_initialized() and distributed.get_rank())
        fact = Saved(user_site(), path, len(found.tensors), found.parts, found.has_empty_dict, is_first_rank)
        fact.is_empty = type(thing) in (dict, OrderedDict) and not thing
        if type(thing) in (dict, OrderedDict) and isinstance(thing, dict) and found.has_empty_dict:
            entries = (each for each in thing.items() if type(each[1]) in (dict, OrderedDict) and not each[1])
            fact.empty_entries = [key for key, _ in entries if type(key) is str]
        taken = [(module, call) for module, call in self._state_dicts.recent() if self._weights.trained_in(module)]
        fact.taken = taken[-1][1] if taken else None
        other_sizes = self._weights.match(found, fact, [module for module, _ in taken])
        fact.running = self._running.held_by(found, other_sizes)
        state = {memory_of(tensor) for tensor in found.optimizer_tensors} - {None}
        for optimizer, known in self._registry.optimizers.items() if state else ():
            own = module_inspection.tensors_of(vars(optimizer).get("state"))
            if not state.isdisjoint(map(memory_of, own)):
                fact.optimizers.add(known)
        if fact.held:
            self._note_shared_memory(found.tensors, fact)
        return fact

    def _note_shared_memory(self, tensors: list[torch.Tensor], fact: Saved) -> None:
        origins = ((tensor, self._state_dicts.origin_of(tensor)) for tensor in tensors)
        old = [(tensor, call) for tensor, call in origins if call and 0 < call.updates < self._clock.updates]
        trained = self._weights.memory() if old else set()
        if call := next((call for tensor, call in old if memory_of(tensor) in trained), None):
            fact.shares_memory_since, fact.updates_since = call, self._clock.updates - call.updates
