"""Observe `state_dict`, `load_state_dict` and `torch.load`, to learn what a checkpoint holds and what was loaded."""

from __future__ import annotations

import functools
import sys
from collections import Counter, OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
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
from gradsleuth.facts.loop import KeysMatched, StateRead, StateTaken, WeightsLoaded
from gradsleuth.facts.subjects import ParameterOrigin, Site

MAX_CALLS_PER_LINE = 64  # Published `state_dict` calls. A line may make one on every step, to keep an average.


class Checkpoints:
    def __init__(self, clock: StepClock, bus: EventBus, registry: ParameterRegistry, models: Models) -> None:
        self._clock, self._bus, self._registry, self._models = clock, bus, registry, models
        self._latest_calls: IdentityMap[nn.Module, tuple[Site | None, int]] = IdentityMap()
        """The line of each module's latest `state_dict` call, and the number of updates before it."""
        self._calls_published: Counter[Site | None] = Counter()

    def install(self, patches: Patches) -> None:
        patches.observe(nn.Module, "state_dict", self._on_state_dict)
        patches.observe(nn.Module, "load_state_dict", self._on_load_state_dict)
        patches.observe_function(torch, "load", lambda args, kwargs: self._after_torch_load)

    def _after_torch_load(self, checkpoint: object) -> None:
        parts = list(checkpoint.values()) if type(checkpoint) is dict else []
        for part in (each for each in parts if type(each) is dict and each.keys() == {"state", "param_groups"}):
            if isinstance(part["state"], dict) and part["state"] and isinstance(part["param_groups"], list):
                groups = [group for group in part["param_groups"] if isinstance(group, dict)]
                rates = tuple(values.number(group.get("lr"), anywhere=True) or 0.0 for group in groups)
                self._bus.publish(StateRead(user_site(), sum(len(group.get("params", ())) for group in groups), rates))

    def _on_state_dict(self, args: list[Any], kwargs: dict[str, Any]) -> None:
        if len(args) == 1 and kwargs.get("destination") is None:  # A call from a parent module has a destination.
            with values.unobserved():
                self._latest_calls.set(args[0], (user_site(), self._clock.updates))
                if self._clock.step and self._calls_published[user_site()] < MAX_CALLS_PER_LINE:
                    self._calls_published[user_site()] += 1
                    self._publish_state_taken(args[0])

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
            taken_at, updates = self._latest_calls.get(module) or (None, self._clock.updates)
            if onto_itself:
                self._models.describe(group)
        for tracked in () if onto_itself else group:
            tracked.parameter.origin = ParameterOrigin.LOADED
        parameters = tuple(tracked.parameter for tracked in group)
        self._bus.publish(WeightsLoaded(user_site(), parameters, onto_itself, taken_at, self._clock.updates - updates))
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
