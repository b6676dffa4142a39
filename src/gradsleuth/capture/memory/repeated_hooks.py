"""Notice hooks that pile up. Every `register_*_hook` in PyTorch makes a `RemovableHandle`, so one patch sees all."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from gradsleuth.capture.control.bus import EventBus
from gradsleuth.capture.core.boundary import ErrorBoundary
from gradsleuth.capture.core.frames import Author, authors, definition, global_name, user_stack
from gradsleuth.capture.core.identity import IdentityMap
from gradsleuth.capture.core.patches import Patches
from gradsleuth.capture.core.step_clock import StepClock
from gradsleuth.capture.model.models import Models
from gradsleuth.capture.model.registry import ParameterRegistry
from gradsleuth.facts.retention import RepeatedHooks
from gradsleuth.facts.subjects import Site

MIN_HOOKS = 3  # On one object, before any is looked at.
EVERY_ONE = 32  # Registrations that are each told of. After that, every power of two.


@dataclass
class _Pile:
    handles: dict[int, tuple[int, int]] = field(default_factory=dict)
    """The moment at which each was made."""
    told: int = 0


class HookCounter:
    def __init__(
        self,
        clock: StepClock,
        bus: EventBus,
        registry: ParameterRegistry,
        models: Models,
        model_calls: Callable[[], int],
        boundary: ErrorBoundary,
    ) -> None:
        self._clock, self._bus, self._registry, self._models, self._boundary = clock, bus, registry, models, boundary
        self._model_calls = model_calls
        self._piles: IdentityMap[dict[int, Any], dict[Site, _Pile]] = IdentityMap()

    def install(self, patches: Patches) -> None:
        patches.observe(RemovableHandle, "__init__", self._registering)

    def _registering(self, args: list[Any], _: dict[str, Any]) -> None:
        if len(args) > 1 and isinstance(args[1], dict) and len(args[1]) >= MIN_HOOKS - 1:
            self._boundary.run(self._note, args[1], RemovableHandle.next_id)

    def _note(self, hooks: dict[int, Any], handle: int) -> None:
        if len(hooks) > EVERY_ONE and len(hooks) & (len(hooks) + 1):
            return
        method, stack = _registering_frame(), user_stack()
        if method is None or not stack or type(hooks) is dict or not self._clock.on_training_thread():
            return
        piles = self._piles.get(hooks) or self._piles.set(hooks, {})
        pile = piles.setdefault(stack[0], _Pile())
        pile.handles = {each: moment for each, moment in pile.handles.items() if each in hooks}
        pile.handles[handle] = (self._clock.step, self._model_calls())
        given = method.f_locals
        hook: Any = given.get("hook")
        alike = 1 + sum(_code(each) is _code(hook) for each in hooks.values())
        # The first few went by unseen.
        occasions = min(len(set(pile.handles.values())) + MIN_HOOKS - 1, alike)
        if occasions > MIN_HOOKS and alike > pile.told:
            pile.told = alike
            defined = definition(hook) if hasattr(type(hook), "__code__") or hasattr(type(hook), "__func__") else None
            owner = self._name(given.get("self"))
            self._bus.publish(RepeatedHooks(stack, method.f_code.co_name, owner, alike, occasions, defined))

    def _name(self, owner: object) -> str:
        if isinstance(owner, nn.Module):
            return self._models.name_of(owner)
        tracked = self._registry.find(owner) if isinstance(owner, Tensor) else None
        if tracked is not None and tracked.parameter.name:
            return tracked.parameter.name
        return "every module" if owner is None else global_name(owner) or f"one {type(owner).__name__}"


def _registering_frame() -> FrameType | None:
    """PyTorch's method that makes the handle, unless it is gradsleuth that called it."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and authors[frame.f_code.co_filename] is Author.GRADSLEUTH:
        frame = frame.f_back
    return frame if frame is not None and frame.f_code.co_name.startswith("register_") else None


def _code(hook: Any) -> object:
    """What two hooks share if the same code made them."""
    for name in ("hook", "func", "__func__"):  # PyTorch's wrapper, a partial, a bound method.
        if name in vars(type(hook)) or (type(hook).__name__ == "_WrappedHook" and name == "hook"):
            hook = getattr(hook, name)
    return hook.__code__ if "__code__" in vars(type(hook)) else type(hook)
