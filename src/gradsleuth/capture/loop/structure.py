"""Observe how the user's code puts modules together: which fill several slots, and which are built and then lost."""

from __future__ import annotations

import itertools
import sys
import weakref
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.nn.modules import module as module_hooks

from gradsleuth.capture.control.bus import BusStage, EventBus
from gradsleuth.capture.control.hooks import LoopHooks
from gradsleuth.capture.core import module_inspection
from gradsleuth.capture.core.frames import Author, authors, outward
from gradsleuth.capture.core.identity import IdentityMap
from gradsleuth.capture.core.patches import Patches, as_hook
from gradsleuth.capture.model.registry import ParameterRegistry
from gradsleuth.facts.base import on
from gradsleuth.facts.data.batches import Batch
from gradsleuth.facts.structure import LayerDiscarded, LayerRepeated
from gradsleuth.facts.subjects import Parameter, Site

MAX_MODULES = 2048  # This many modules are followed from one backward pass to the next.
MAX_FRAMES = 16  # A module's constructor is within this many frames of our hook.
MAX_SLOTS = 256  # A longer container is not searched for a module that it already holds.

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


@dataclass(eq=False)
class _Built:
    module: weakref.ref[nn.Module]
    kind: str
    site: Site | None
    """The line that called its constructor, if that is the user's own."""
    calls: int
    """How many model calls had been seen when it was built."""
    has_parameters: bool = False
    attached: bool = False
    successor: _Built | None = None
    """The module that was assigned over it."""
    repeated_at: Site | None = None
    slots: int = 1
    in_dict: bool = False


class Structure:
    def __init__(self, bus: EventBus, hooks: LoopHooks, registry: ParameterRegistry) -> None:
        self._bus, self._hooks, self._registry = bus, hooks, registry
        self._built: list[_Built] = []
        self._known: IdentityMap[nn.Module, _Built] = IdentityMap()
        self._calls = 0

    def install(self, patches: Patches) -> None:
        for hooks, hook in (
            (module_hooks._global_parameter_registration_hooks, self._on_parameter_registered),
            (module_hooks._global_module_registration_hooks, self._on_layer_registered),
        ):
            patches.add_hook(hooks, as_hook(hook, patches.boundary))
        self._bus.subscribe(BusStage.SAMPLING, self, patches.boundary)
        self._hooks.before_pass.append(self._publish)

    @on(Batch)
    def on_batch(self, _: Batch) -> None:
        self._calls += 1

    def _on_parameter_registered(self, module: nn.Module, name: str, tensor: object) -> None:
        if tensor is not None and (built := self._follow(module)) is not None:
            built.has_parameters = True

    def _on_layer_registered(self, module: nn.Module, name: str, child: Any) -> None:
        parent, old = self._follow(module), module._modules.get(name)
        if parent is None or child is old or not issubclass(type(child), nn.Module):
            return
        if (built := self._follow(child, is_new=False)) is None:
            return
        built.attached = True
        parent.has_parameters |= built.has_parameters
        if old is not None and (replaced := self._known.get(old)) is not None:
            replaced.successor = built
        if issubclass(type(module), _CONTAINERS) and len(module._modules) < MAX_SLOTS:
            slots = 1 + sum(each is child for each in module._modules.values())
            if slots > built.slots:
                built.slots, built.repeated_at = slots, built.repeated_at or _users_call()
                built.in_dict = issubclass(type(module), nn.ModuleDict)

    def _follow(self, module: nn.Module, *, is_new: bool = True) -> _Built | None:
        built = self._known.get(module)
        if built is None and len(self._built) < MAX_MODULES:
            site = _constructed_at(module) if is_new else None
            built = self._known.set(module, _Built(weakref.ref(module), type(module).__name__, site, self._calls))
            self._built.append(built)
        return built

    def _publish(self, site: Site | None, roots: Sequence[Any]) -> None:
        if not self._built:
            return
        modules, self._built = self._built, []
        self._known.clear()
        latest = {(each.site, each.kind): each for each in modules}
        lost: Counter[tuple[Site, str, _Built]] = Counter()
        for built in modules:
            module = built.module()
            if module is not None and built.repeated_at is not None and (parameters := self._parameters(module)):
                buffers = (each for _, layer in module_inspection.tree(module) for each in layer._buffers.items())
                averages = any(name == "running_mean" and buffer is not None for name, buffer in buffers)
                self._bus.publish(
                    LayerRepeated(
                        built.kind, built.site, built.repeated_at, built.slots, parameters, averages, built.in_dict
                    )
                )
            if module is None and built.has_parameters and built.site is not None:
                # A whole model that is dropped takes its layers with it, so those have no successor.
                last = latest[built.site, built.kind]
                successor = built.successor or (None if built.attached else last)
                if successor is not None and successor.site == built.site:
                    successor = last
                if successor is not None and successor.attached and successor.calls == built.calls:
                    lost[built.site, built.kind, successor] += 1
        for (built_at, kind, successor), count in lost.items():
            if (module := successor.module()) is not None and successor.site is not None:
                self._bus.publish(LayerDiscarded(kind, built_at, count, successor.site, self._parameters(module)))

    def _parameters(self, module: nn.Module) -> list[Parameter]:
        return [self._registry.track(tensor).parameter for tensor in module_inspection.parameters(module)]


def _constructed_at(module: nn.Module) -> Site | None:
    """Return the line that is running the module's constructor, if there is one and it is the user's own."""
    constructors = [getattr(vars(kind).get("__init__"), "__code__", None) for kind in type(module).__mro__]
    inside = False
    for frame in itertools.islice(outward(sys._getframe(1)), MAX_FRAMES):
        code = frame.f_code
        if code.co_name == "__init__" and any(code is each for each in constructors):
            inside = True
        elif inside:
            return Site(code.co_filename, frame.f_lineno) if authors[code.co_filename] is Author.USER else None
    return None


def _users_call() -> Site | None:
    """Return the line that has called into PyTorch, unless it is an installed package's."""
    for frame in outward(sys._getframe(1)):
        author = authors[frame.f_code.co_filename]
        if author in (Author.USER, Author.PACKAGE):
            return Site(frame.f_code.co_filename, frame.f_lineno) if author is Author.USER else None
    return None
