"""Observe a module's `state_dict` and `load_state_dict`, to learn what is taken from it and what is put into it."""

from __future__ import annotations

import functools
import itertools
import sys
from collections import Counter, OrderedDict
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from gradsleuth.capture.control.bus import EventBus
from gradsleuth.capture.core import module_inspection, values
from gradsleuth.capture.core.frames import Author, caller, user_site
from gradsleuth.capture.core.identity import IdentityMap
from gradsleuth.capture.core.module_inspection import named_parameters
from gradsleuth.capture.core.patches import Leave, Patches, argument
from gradsleuth.capture.core.step_clock import StepClock
from gradsleuth.capture.model.models import Models
from gradsleuth.capture.model.registry import ParameterRegistry
from gradsleuth.facts.checkpoints import StateDictCall
from gradsleuth.facts.loop import KeysMatched, StateTaken, WeightsLoaded
from gradsleuth.facts.subjects import ParameterOrigin, Site

MAX_CALLS_PER_LINE = 64  # Published `state_dict` calls. A line may make one on every step, to keep an average.


class StateDicts:
    def __init__(self, clock: StepClock, bus: EventBus, registry: ParameterRegistry, models: Models) -> None:
        self._clock, self._bus, self._registry, self._models = clock, bus, registry, models
        self._latest_calls: IdentityMap[nn.Module, StateDictCall] = IdentityMap()
        self._origins: IdentityMap[Tensor, StateDictCall] = IdentityMap()
        """The call that returned each tensor. A shallow copy of the dict holds the same tensors."""
        self._given: IdentityMap[Tensor, bool] = IdentityMap()
        """The first tensor of each dict that has been loaded."""
        self._serials = itertools.count()
        self._calls_published: Counter[Site | None] = Counter()

    def install(self, patches: Patches) -> None:
        patches.observe(nn.Module, "state_dict", self._on_state_dict)
        patches.observe(nn.Module, "load_state_dict", self._on_load_state_dict)

    def recent(self) -> list[tuple[nn.Module, StateDictCall]]:
        """Return the modules whose `state_dict` has been called since the latest update, in the order of the calls."""
        calls = (pair for pair in self._latest_calls.items() if pair[1].updates == self._clock.updates)
        return sorted(calls, key=lambda pair: pair[1].serial)

    def origin_of(self, tensor: Tensor) -> StateDictCall | None:
        return self._origins.get(tensor)

    def _on_state_dict(self, args: list[Any], kwargs: dict[str, Any]) -> Leave | None:
        if len(args) != 1 or kwargs.get("destination") is not None:  # A call from a parent module has a destination.
            return None
        previous = self._latest_calls.get(args[0])
        call = self._latest_calls.set(args[0], StateDictCall(user_site(), self._clock.updates, next(self._serials)))
        if self._clock.step and self._calls_published[call.site] < MAX_CALLS_PER_LINE:
            self._calls_published[call.site] += 1
            with values.unobserved():
                self._publish_state_taken(args[0])
        elif self._clock.step and previous is not None and call.updates - previous.updates <= 1:
            return None
        # With `keep_vars` the tensors are the module's own, and `swap_tensors` refuses one with a weak reference.
        return None if kwargs.get("keep_vars") else functools.partial(self._note_origins, call)

    def _note_origins(self, call: StateDictCall, result: Any) -> None:
        for tensor in dict.values(result) if issubclass(type(result), dict) else ():
            if type(tensor) is Tensor:
                self._origins.set(tensor, call)

    def _publish_state_taken(self, module: nn.Module) -> None:
        track = self._registry.track
        saved = {track(tensor).parameter: None for _, tensor in named_parameters(module)}
        layers = (layer for _, layer in module_inspection.tree(module, unregistered=True))
        everything = (track(tensor).parameter for layer in layers for _, tensor, _ in module_inspection.tensors(layer))
        self._bus.publish(StateTaken(user_site(), tuple(saved), tuple(p for p in everything if p not in saved)))

    def _on_load_state_dict(self, args: list[Any], kwargs: dict[str, Any]) -> Leave | None:
        module, state = args[0], argument(args, kwargs, 1, "state_dict")
        if type(state) not in (dict, OrderedDict):  # Another mapping may load each tensor when it is accessed.
            state = dict.fromkeys(state) if isinstance(state, Mapping) else {}
        with values.unobserved():
            pairs = [(tensor, state[name]) for name, tensor in named_parameters(module) if name in state]
            group = [self._registry.track(tensor) for tensor, _ in pairs]
            onto_itself = bool(pairs) and all(_same_memory(*pair) for pair in pairs)
            origin = next(filter(None, (self.origin_of(given) for _, given in pairs)), None)
            taken_at, updates, _ = origin or self._latest_calls.get(module) or (None, self._clock.updates, 0)
            if onto_itself:
                self._models.describe(group)
        for tracked in () if onto_itself else group:
            tracked.parameter.origin = ParameterOrigin.LOADED
        parameters = tuple(tracked.parameter for tracked in group)
        first = next((given for _, given in pairs if type(given) is Tensor), None)
        duplicates = first is not None and not onto_itself and bool(origin or self._given.get(first))
        if first is not None:
            self._given.set(first, True)
        since = self._clock.updates - updates
        self._bus.publish(WeightsLoaded(user_site(), parameters, onto_itself, taken_at, since, duplicates))
        if onto_itself or caller(sys._getframe(1)) is not Author.USER:
            return None  # Libraries load one shard or one adapter at a time.
        return functools.partial(self._publish_keys, module, state)

    def _publish_keys(self, module: nn.Module, state: dict[str, Any], result: Any) -> None:
        if not hasattr(result, "unexpected_keys"):
            return
        own = dict(named_parameters(module))
        with values.unobserved():
            group = {name: self._registry.track(tensor) for name, tensor in own.items()}
            missing = {name: group[name].parameter for name in result.missing_keys if name in group}
            if missing:
                self._models.describe(group.values())
            entries = {name: state.get(name) for name in result.unexpected_keys}
            unused = {name: tuple(e.shape) if isinstance(e, Tensor) else None for name, e in entries.items()}
            loaded = {name: tracked.parameter for name, tracked in group.items() if name not in missing}
        self._bus.publish(KeysMatched(user_site(), len(state), loaded, missing, unused))


def _same_memory(own: Tensor, given: object) -> bool:
    return (
        isinstance(given, Tensor)
        and values.has_plain_storage(own)
        and values.has_plain_storage(given)
        and (own.data_ptr(), own.stride()) == (given.data_ptr(), given.stride())
    )
